"""Classification: the network has an output for each class of each target."""

import logging
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.contract import Loss, Plot
from nnode.data import Table
from nnode.errors import ConfigError
from nnode.nn import losses
from nnode.tasks.classification.classes import (
    EMPTY,
    Classes,
    check_has_classes,
    class_weights,
    original_labels,
    with_one_spelling,
)
from nnode.tasks.classification.images import arrays, sources
from nnode.tasks.classification.images.pixels import ImageInputs
from nnode.tasks.classification.logistic import logistic_probabilities
from nnode.tasks.classification.plots import calibration, confusion
from nnode.tasks.metrics import classification_metrics
from nnode.tasks.supervised.columns import ColumnInputs
from nnode.tasks.supervised.identifiers import without_dropped
from nnode.tasks.supervised.inputs import Prepared, read_training_table
from nnode.tasks.supervised.stage import TargetLoss
from nnode.tasks.supervised.task import MAX_PLOTTED_TARGETS, Part, Supervised
from nnode.tasks.training import DIFFERENCE_LOSSES

log = logging.getLogger(__name__)

SMOOTHING_ROWS, MAX_SMOOTHING = 5, 0.02
"""Default label smoothing acts like this many rows with random labels, so it fades as the table grows."""


def _logits(outputs: Tensor, ends_on_sigmoid: bool) -> Tensor:
    """Return the network's outputs as logits. Those of a final sigmoid are unnormalised probabilities."""
    return outputs.clamp(min=1e-30).log() if ends_on_sigmoid else outputs


class Probabilities(nn.Module):
    """A softmax over the classes of each target. `sizes` holds the number of classes of each.

    Outputs of a sigmoid (`ends_on_sigmoid`) are divided by their sum instead.
    """

    def __init__(self, sizes: list[int], ends_on_sigmoid: bool) -> None:
        super().__init__()
        self.sizes, self.ends_on_sigmoid = sizes, ends_on_sigmoid

    def forward(self, outputs: Tensor) -> Tensor:
        heads = _logits(outputs, self.ends_on_sigmoid).split(self.sizes, 1)
        return torch.cat([head.softmax(1) for head in heads], 1)


class ClassificationLoss(TargetLoss):
    """The mean over the targets of a loss on the rows that have a known class.

    A loss of differences compares probabilities with one-hot rows. The user's own gets logits and
    class indices.
    """

    def __init__(self, loss: losses.Loss, task: Classification) -> None:
        self.loss, self.task, self.smoothing = loss, task, task.smoothing
        self.weights = [torch.tensor(own, dtype=task.dtype, device=task.device) for own in task.weights]

    def encode(self, truth: np.ndarray) -> Tensor:
        """Return the class indices [rows, targets] as a tensor, with `EMPTY` for unseen labels."""
        return torch.from_numpy(np.where(truth < self.task.sizes, truth, EMPTY))

    def __call__(self, outputs: Tensor, targets: Tensor) -> Loss:
        heads = zip(outputs.split(self.task.sizes, 1), targets.unbind(1), self.weights, strict=True)
        terms = [self._term(*head) for head in heads]
        return Loss(terms[0] if len(terms) == 1 else torch.stack(terms).mean())

    def of_members(self, outputs: Tensor, targets: Tensor) -> Loss:
        """The cross-entropy is a mean over the rows, so one call serves all members."""
        if self.loss is not losses.cross_entropy:
            return super().of_members(outputs, targets)
        return self(outputs.flatten(0, 1), targets.repeat(len(outputs), 1))

    def _term(self, outputs: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
        """Return one target's loss, from `outputs` [rows, classes], class indices [rows] and weights."""
        # From a one-hot row, the Kullback-Leibler divergence is the cross-entropy.
        if self.loss in (losses.cross_entropy, losses.kl):
            total = F.cross_entropy(
                _logits(outputs, self.task.ends_on_sigmoid),
                classes,
                weights,
                ignore_index=EMPTY,
                label_smoothing=self.smoothing,
                reduction="sum",
            )
            # Divided by all rows, so that each label counts equally, however few of them a target has.
            return total / len(classes)
        known = classes != EMPTY
        outputs, classes = outputs[known], classes[known]
        if not len(classes):
            return outputs.sum()  # zero, as part of the graph
        if self.loss not in DIFFERENCE_LOSSES:
            return self.loss(_logits(outputs, self.task.ends_on_sigmoid), classes)
        scores = outputs if self.task.ends_on_sigmoid else outputs.softmax(1)
        return self.loss(scores, F.one_hot(classes, len(weights)))


class Classification(Supervised):
    """`task: classification`, of columns or images.

    The baselines are the class frequencies, logistic regression and boosted trees.
    """

    score = "log_loss"
    default_loss = "cross_entropy"

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        classes = [Classes.model_validate(one) for one in fitted["classes"]]
        sizes = [len(one.labels) for one in classes]
        super().__init__(
            config, fitted, (ImageInputs if "pixels" in fitted else ColumnInputs)(config, fitted), sum(sizes)
        )
        if (getattr(config.model, "members", None) or 1) > len(self.members):
            raise ConfigError("model.members is for tables. Images train one network.", "model.members")
        self.classes, self.sizes = classes, sizes
        self.weights = class_weights(config.data.class_weights, classes)
        self.ends_on_sigmoid: bool = config.ends_on_sigmoid
        default = min(SMOOTHING_ROWS / sum(classes[0].counts), MAX_SMOOTHING)
        self.smoothing = default if config.data.smoothing is None else config.data.smoothing
        self.labels = [list(one.labels) for one in classes]
        """Each target's classes, and after them the labels that only held-out rows have."""

    @classmethod
    def for_checkpoint(cls, config: Any, names: Collection[str]) -> Self:
        """A run whose config lacks `data.merge_spellings` has a class for each spelling."""
        if "merge_spellings" not in config.data.model_fields_set:
            config = config.model_copy(
                update={"data": config.data.model_copy(update={"merge_spellings": False})}
            )
        return cls.from_data(config)

    @classmethod
    def prepare(cls, config: Any) -> Prepared:
        """Read and split the data, as images if they are configured or recognised, and else as columns."""
        if arrays.image_arrays(config.data.file):
            return ImageInputs.prepare(
                config.model_copy(update={"data": sources.for_arrays(config.data)}), None
            )
        if config.data.labels is not None:
            raise ConfigError(
                "data.labels is for arrays of images. In a table, set data.target.", "data.labels"
            )
        config, table = read_training_table(config)
        undropped = table.only(without_dropped(table, config.data))
        if data := sources.for_table(undropped, config.data):
            return ImageInputs.prepare(config.model_copy(update={"data": data}), undropped)
        if config.data.jitter:
            raise ConfigError(
                "data.jitter moves images. For images in a table, set data.image.", "data.jitter"
            )
        for target in config.data.target or []:
            table = with_one_spelling(table, target) if config.data.merge_spellings else table
            check_has_classes(table, target)
        return ColumnInputs.prepare(config, table, stratified=True)

    @classmethod
    def fit_targets(cls, train: Table, config: Any) -> dict[str, Any]:
        """Return the `classes` of each target, from the training rows."""
        return {"classes": [Classes.fit(train, name).model_dump() for name in config.data.target]}

    @property
    def verdict_metric(self) -> str:
        """The metric by which the report compares the model with the baselines."""
        return "balanced_accuracy" if self.config.data.class_weights else "accuracy"

    def truth(self, table: Table) -> np.ndarray:
        """Return the class indices [rows, targets]. Labels unseen in training follow the known classes."""
        columns = []
        for k, classes in enumerate(self.classes):
            numbers, unknown = classes.indices(table)
            # The test rows are read last, so theirs are the labels that predictions.csv needs.
            self.labels[k] = classes.labels + unknown
            if unknown:
                classes.check_spelling(table)
                place = table.where(int(np.argmax(numbers >= len(classes.labels))), classes.target)
                log.warning(
                    f"{place}: {unknown[0]!r} is not a class of the training rows, so it counts as a mistake."
                )
            columns.append(numbers)
        return np.stack(columns, axis=1)

    def target_loss(self, loss: losses.Loss) -> TargetLoss:
        if loss is losses.log_mse:
            raise ConfigError("train.loss: log_mse needs positive numbers. Use cross_entropy.", "train.loss")
        if self.config.data.class_weights and loss not in (losses.cross_entropy, losses.kl):
            raise ConfigError("data.class_weights needs train.loss: cross_entropy.", "data.class_weights")
        return ClassificationLoss(loss, self)

    def decoder(self) -> tuple[nn.Module, list[str]]:
        """Return the module that maps the network's outputs to probabilities, and the names of those."""
        return Probabilities(self.sizes, self.ends_on_sigmoid), self.probability_names

    def _heads(self, probabilities: np.ndarray) -> list[np.ndarray]:
        """Split `[rows, all classes]` into the probabilities of each target."""
        return np.split(probabilities, np.cumsum(self.sizes)[:-1], axis=1)

    def _labelled(
        self, truth: np.ndarray, probabilities: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Classes]]:
        """Yield for each target with labelled rows their true classes, probabilities and `Classes`."""
        for column, head, classes in zip(truth.T, self._heads(probabilities), self.classes, strict=True):
            if (rows := column != EMPTY).any():
                yield column[rows], head[rows], classes

    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return the metrics of probabilities [rows, all classes], pooled if there are several targets."""
        heads = list(self._labelled(truth, predictions))
        each = [classification_metrics(column, head) for column, head, _ in heads]
        if len(self.classes) == 1 or not each:
            return each[0] if each else {}
        counts = [len(column) for column, _, _ in heads]
        pooled = {
            name: float(np.average([one[name] for one in each], weights=counts))
            for name in each[0]
            if all(name in one for one in each)
        }
        return pooled | {"per_output": {head[2].target: one for head, one in zip(heads, each, strict=True)}}

    def baselines(self, part: Part) -> dict[str, np.ndarray]:
        """Return each baseline's probabilities [rows, all classes] for `part`."""
        shares = np.concatenate([np.array(one.counts) / sum(one.counts) for one in self.classes])
        train_x, x = self.parts["train"].inputs, part.inputs
        linear = [
            logistic_probabilities(train_x, y, own, x)
            for y, own in zip(self.parts["train"].truth.T, self.weights, strict=True)
        ]
        baselines = {"majority": np.broadcast_to(shares, (len(x), len(shares))), "linear": np.hstack(linear)}
        # Trees take as long on pixels as the network does, and are no rival there.
        if self.inputs.columns() and (trees := self.boosted_trees(self.weights)):
            baselines["trees"] = trees(x)
        return baselines

    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        """Return a table of each target's likeliest label, followed by the probabilities `predictions`."""
        heads = zip(self.classes, self._heads(predictions), strict=True)
        labels = pd.DataFrame(
            {one.target: original_labels(one.labels)[head.argmax(1)] for one, head in heads}
        )
        return pd.concat([labels, pd.DataFrame(predictions, columns=self.probability_names)], axis=1)

    @property
    def probability_names(self) -> list[str]:
        """The names of the columns of probabilities, one for each class of each target."""
        prefixes = (
            [f"probability_{name}_" for name in self.targets] if len(self.targets) > 1 else ["probability_"]
        )
        return [
            prefix + label for prefix, one in zip(prefixes, self.classes, strict=True) for label in one.labels
        ]

    def truth_frame(self, truth: np.ndarray) -> pd.DataFrame:
        """Return the class indices `truth` [rows, targets] as a table of labels."""
        columns = zip(self.targets, self.labels, truth.T, strict=True)
        return pd.DataFrame(
            {name: np.array([*labels, None], dtype=object)[column] for name, labels, column in columns}
        )

    def plots(self, part: Part, predictions: np.ndarray, name: str) -> list[Plot]:
        heads = list(self._labelled(part.truth, predictions))[:MAX_PLOTTED_TARGETS]
        return [draw(*head, name) for head in heads for draw in (confusion, calibration)]


TASK = Classification
