"""The two kinds of target, a label and a number: their losses, scores, baselines and predictions."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.contract import Plot
from nnode.data import Scaler, Table
from nnode.errors import ConfigError, DataError
from nnode.nn import losses
from nnode.nn.standardize import Standardize
from nnode.tasks.classification.classes import Classes, original_labels
from nnode.tasks.classification.logistic import logistic_probabilities
from nnode.tasks.classification.plots import calibration, confusion
from nnode.tasks.metrics import classification_metrics, regression_metrics
from nnode.tasks.regression.plots import fit_plots
from nnode.tasks.training import DIFFERENCE_LOSSES

log = logging.getLogger(__name__)

SMOOTHING_RECORDS, MAX_SMOOTHING = 5, 0.02
"""Label smoothing acts like this many records with random labels, so it fades as the data grows."""
RIDGE_PENALTIES = np.logspace(-3, 4, 15)
"""The linear baseline chooses among these by leave-one-out error, as it may have few records to fit."""

Objective = Callable[[Tensor, Tensor], Tensor]
"""(the network's outputs [records, outputs], the truth [records]) ↦ the loss"""


class Target(ABC):
    """What the task needs to know of its target. The truth is [records]: class indices, or numbers."""

    default_loss: ClassVar[str]
    verdict_metric: ClassVar[str]
    name: str
    outputs: list[str]
    """The name of each output of the network, once it has been decoded."""

    @abstractmethod
    def truth(self, record_rows: Table) -> np.ndarray:
        """Return the truth of a table with a row for each record."""

    @abstractmethod
    def objective(self, loss: losses.Loss, truth: np.ndarray) -> Objective:
        """Return `loss` adapted to this target. Raise if it does not suit it, or the training `truth`."""

    @abstractmethod
    def decoder(self) -> nn.Module:
        """Return the module from the network's outputs to predictions: probabilities, or the user's units."""

    @abstractmethod
    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return the metrics of `predictions` [records, outputs]. A sweep minimises their `loss`."""

    @abstractmethod
    def baselines(self, train_x: np.ndarray, truth: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
        """Return each baseline's predictions for the summaries `x`, fitted to `train_x` and its `truth`."""

    @abstractmethod
    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        """Return `predictions` as the columns that users get."""

    @abstractmethod
    def plots(self, truth: np.ndarray, predictions: np.ndarray, part: str) -> list[Plot]:
        """Return the report's figures of the errors on the records of `part`."""


class Label(Target):
    """One of several classes. The network has a logit for each."""

    default_loss, verdict_metric = "cross_entropy", "accuracy"

    def __init__(self, classes: Classes) -> None:
        self.classes, self.name = classes, classes.target
        self.outputs = [f"probability_{label}" for label in classes.labels]

    def truth(self, record_rows: Table) -> np.ndarray:
        """Return the class indices. Labels that training lacked follow the known classes."""
        indices, unknown = self.classes.indices(record_rows)
        if unknown:
            self.classes.check_spelling(record_rows)
            place = record_rows.where(int(np.argmax(indices >= len(self.outputs))), self.name)
            log.warning(
                f"{place}: {unknown[0]!r} is not a class of the training records, so it counts as a mistake."
            )
        return indices

    def objective(self, loss: losses.Loss, truth: np.ndarray) -> Objective:
        """A loss such as `mse` compares probabilities with one-hot rows. The user's own gets the logits."""
        if loss is losses.log_mse:
            raise ConfigError("train.loss: log_mse needs positive numbers. Use cross_entropy.", "train.loss")
        smoothing = min(SMOOTHING_RECORDS / len(truth), MAX_SMOOTHING)

        def objective(logits: Tensor, classes: Tensor) -> Tensor:
            known = classes < len(self.outputs)
            logits, classes = logits[known], classes[known]
            if loss in (losses.cross_entropy, losses.kl):
                return F.cross_entropy(logits, classes, label_smoothing=smoothing)
            if loss in DIFFERENCE_LOSSES:
                return loss(logits.softmax(1), F.one_hot(classes, len(self.outputs)).to(logits))
            return loss(logits, classes)

        return objective

    def decoder(self) -> nn.Module:
        return nn.Softmax(1)

    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        scores = classification_metrics(truth, predictions)
        return scores | {"loss": scores["log_loss"]}

    def baselines(self, train_x: np.ndarray, truth: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
        counts = np.array(self.classes.counts)
        return {
            "majority": np.tile(counts / counts.sum(), (len(x), 1)),
            "linear": logistic_probabilities(train_x, truth, np.ones(len(counts)), x),
        }

    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        frame = pd.DataFrame(predictions, columns=self.outputs)
        frame.insert(0, self.name, original_labels(self.classes.labels)[predictions.argmax(1)])
        return frame

    def plots(self, truth: np.ndarray, predictions: np.ndarray, part: str) -> list[Plot]:
        return [draw(truth, predictions, self.classes, part) for draw in (confusion, calibration)]


class Number(Target):
    """A number, which the network predicts standardised."""

    default_loss, verdict_metric = "mse", "rmse"

    def __init__(self, name: str, scaler: Scaler) -> None:
        self.name, self.scaler, self.outputs = name, scaler, [name]

    def truth(self, record_rows: Table) -> np.ndarray:
        return record_rows.numbers([self.name])[:, 0]

    def objective(self, loss: losses.Loss, truth: np.ndarray) -> Objective:
        """A loss of the error alone, such as `mse`, gets standardised values, and others the user's units."""
        if loss in (losses.cross_entropy, losses.kl):
            raise ConfigError(
                f"train.loss: {loss.__name__} compares probabilities. Use mse, or data.target_kind: label.",
                "train.loss",
            )
        if loss is losses.log_mse and (truth <= 0).any():
            raise ConfigError("train.loss: log_mse needs targets above zero. Use mse.", "train.loss")
        (mean,), (scale,) = self.scaler.mean, self.scaler.scale

        def objective(outputs: Tensor, numbers: Tensor) -> Tensor:
            if loss in DIFFERENCE_LOSSES:
                return loss(outputs, ((numbers[:, None] - mean) / scale).to(outputs))
            return loss(outputs * scale + mean, numbers[:, None].to(outputs))

        return objective

    def decoder(self) -> nn.Module:
        return Standardize(self.scaler.mean, self.scaler.scale, inverse=True)

    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        scores = regression_metrics(truth[:, None], predictions, [self.name])
        return scores | {"loss": scores["mse"]}

    def baselines(self, train_x: np.ndarray, truth: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
        from sklearn.linear_model import RidgeCV

        linear = RidgeCV(RIDGE_PENALTIES).fit(train_x, truth).predict(x)
        return {"mean": np.full((len(x), 1), truth.mean()), "linear": linear[:, None]}

    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(predictions, columns=self.outputs)

    def plots(self, truth: np.ndarray, predictions: np.ndarray, part: str) -> list[Plot]:
        return fit_plots(truth, predictions[:, 0], self.name, part)


def fit_target(record_rows: Table, name: str, kind: str) -> dict[str, Any]:
    """Return what `restore_target` needs, learned from a row of each training record."""
    if kind == "number":
        if record_rows.kind(name) == "text":
            raise DataError(
                f"{record_rows.where(0, name)}: the target holds labels. Leave out data.target_kind."
            )
        return {"scaler": Scaler.fit(record_rows.numbers([name])).model_dump()}
    labels = len(record_rows.codes(name)[1])
    if labels > max(20, len(record_rows) / 2):
        raise DataError(
            f"{record_rows.source}, column {name} has {labels:,} different values in "
            f"{len(record_rows):,} training records, which is too many classes. To predict a number, set "
            "data.target_kind: number."
        )
    return {"classes": Classes.fit(record_rows, name).model_dump()}


def restore_target(name: str, fitted: dict[str, Any]) -> Target:
    """Return the target of the column `name`, from what `fit_target` learned."""
    if "classes" in fitted:
        return Label(Classes.model_validate(fitted["classes"]))
    return Number(name, Scaler.model_validate(fitted["scaler"]))
