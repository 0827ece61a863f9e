"""What regression and classification share. A subclass says what its targets are, and how they are scored."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Plot, Portable, Results, Stage, Task
from nnode.data import Table
from nnode.errors import DataError, ModelError
from nnode.nn.losses import Loss as LossFunction
from nnode.tasks.importance import importance_plot, permutation_importance
from nnode.tasks.intervals import coverage_sentence, unused
from nnode.tasks.supervised.ensemble import Ensemble
from nnode.tasks.supervised.identifiers import id_frame
from nnode.tasks.supervised.inputs import Examples, Inputs, Prepared, is_second_order
from nnode.tasks.supervised.stage import EnsembleStage, SingleStage, TargetLoss
from nnode.tasks.training import chosen_loss, default_weight_decay, optimizer_names
from nnode.tasks.trees import Rows, fit_trees
from nnode.tasks.verdict import metric_name, verdict

SECOND_ORDER_STEPS = 300
VALIDATIONS = 150
"""How often a run is validated by default, if its validation rows are few."""
MAX_PLOTTED_TARGETS = 6


@dataclass(frozen=True)
class Part:
    """The training, validation or test rows: the network's inputs `x`, and the targets."""

    x: Tensor
    truth: np.ndarray
    """[rows, targets], as `Supervised.truth` gives it."""
    rows: np.ndarray
    """Positions among the rows of the file."""
    ids: pd.DataFrame | None = None
    """The ID columns of the test rows."""

    @property
    def inputs(self) -> np.ndarray:
        """`x` as an array `[rows, inputs]`."""
        return self.x.flatten(1).cpu().numpy()


class Supervised(Task):
    """A network from `inputs` (columns or images) to `outputs` numbers, trained on labelled rows."""

    default_loss: ClassVar[str]

    def __init__(self, config: Any, fitted: dict[str, Any], inputs: Inputs, outputs: int) -> None:
        super().__init__(config, fitted)
        self.targets: list[str] = config.data.target
        self.inputs = inputs
        self.network = inputs.network(outputs).to(self.dtype)
        self.parts: dict[str, Part] = {}
        self.outputs = outputs

    @classmethod
    @abstractmethod
    def prepare(cls, config: Any) -> Prepared:
        """Read and split the data, and learn the encoding of its inputs."""

    @classmethod
    @abstractmethod
    def fit_targets(cls, train: Table, config: Any) -> dict[str, Any]:
        """Return what is learned about the targets from the training rows, as entries of `fitted`."""

    @abstractmethod
    def truth(self, table: Table) -> np.ndarray:
        """Return the targets of `table` as `[rows, targets]`: numbers, or class indices."""

    @abstractmethod
    def target_loss(self, loss: LossFunction) -> TargetLoss:
        """Return `loss` adapted to this task's targets, or raise if it does not suit them."""

    @abstractmethod
    def decoder(self) -> tuple[nn.Module, list[str]]:
        """Return the module that decodes the network's outputs, and the names of its results.

        It gives the user's units, or probabilities.
        """

    @abstractmethod
    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return the metrics of decoded `predictions` against `truth`."""

    @abstractmethod
    def baselines(self, part: Part) -> dict[str, np.ndarray]:
        """Return the predictions for `part` of each baseline, fitted to the training rows."""

    @abstractmethod
    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        """Return decoded `predictions` as the table that users get."""

    @abstractmethod
    def truth_frame(self, truth: np.ndarray) -> pd.DataFrame:
        """Return `truth` as a table with a column for each target."""

    @abstractmethod
    def plots(self, part: Part, predictions: np.ndarray, name: str) -> list[Plot]:
        """Return the report's figures for the part called `name`."""

    @property
    def verdict_metric(self) -> str:
        """The metric by which the verdict compares the model with the baselines."""
        return self.score

    @property
    def error_metric(self) -> str:
        """The metric, lower for a better model, by which the importance of a column is measured."""
        return self.score

    def calibrate(self, predictions: dict[str, np.ndarray]) -> None:
        """Store in `fitted` what intervals need, given each part's `predictions`. The default has none."""

    def interval_scores(self, x: Tensor, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return the scores of the intervals around the `predictions` for `x`. The default has none."""
        return {}

    @classmethod
    def from_data(cls, config: Any) -> Self:
        prepared = cls.prepare(config)
        fitted = prepared.fitted | cls.fit_targets(prepared.parts["train"].table, prepared.config)
        task = cls(prepared.config, fitted)  # type: ignore[call-arg]
        for name, examples in prepared.parts.items():
            x = torch.from_numpy(examples.x).to(task.device)
            ids = task.ids(examples.table) if name == "test" else None
            task.parts[name] = Part(x, task.truth(examples.table), examples.table.rows, ids)
        task.rows = len(task.parts["train"].x)
        return task

    def defaults(self) -> dict[str, Any]:
        given, defaults = self.config.train, self.inputs.training_defaults(len(self.parts["train"].x))
        if is_second_order(given):
            return {"loss": self.default_loss, "steps": SECOND_ORDER_STEPS}
        batch_size = given.batch_size if given.given("batch_size") else defaults.batch_size
        batches = {
            name: 1 if batch_size == "all" else -(-len(part.x) // batch_size)
            for name, part in self.parts.items()
        }
        steps = given.steps or (given.epochs or 0) * batches["train"] or defaults.steps
        # Noisy rows are fitted best within the first few dozen steps, so validations come often, but
        # never so often as to take more than about a tenth of the time.
        period = max(steps // VALIDATIONS, min(3 * batches.get("validation", 1), steps // 10), 1)
        is_plain_sgd = "sgd" in optimizer_names(given)
        return {
            "loss": self.default_loss,
            "optimizer": "adamw",
            "steps": defaults.steps,
            "batch_size": defaults.batch_size,
            "lr": defaults.lr,
            "weight_decay": default_weight_decay(given, defaults.weight_decay),
            "warmup": 0.0 if is_plain_sgd else 0.05,
            "average": 0.0 if is_plain_sgd else 0.99,
            "validate_every": period,
            "patience": max(steps // (given.validate_every or period) // 2, 10),
        }

    def stages(self, train: Train) -> list[Stage]:
        loss = self.target_loss(chosen_loss(train, self.default_loss))
        return [(EnsembleStage if len(self.members) > 1 else SingleStage)(self, loss)]

    @property
    def members(self) -> list[nn.Sequential]:
        """The networks of the ensemble, or else the only one."""
        network = self.network
        return (
            cast(list[nn.Sequential], list(network.members)) if isinstance(network, Ensemble) else [network]
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the network's outputs `[rows, outputs]` for encoded inputs `x`."""
        outputs = self.network(x.to(self.device, self.dtype))
        if outputs.shape != (len(x), self.outputs):
            raise ModelError(
                f"The model must return shape {[len(x), self.outputs]}, not {list(outputs.shape)}."
            )
        return outputs

    def decode(self, outputs: Tensor) -> np.ndarray:
        """Return the network's `outputs` in the user's units, or as probabilities."""
        return self.decoder()[0](outputs.cpu().double()).numpy()

    def portable(self) -> Portable:
        """Return the input encoding, the network and the decoder as one module for export."""
        encoding, example, inputs = self.inputs.portable(self.dtype)
        decoder, outputs = self.decoder()
        module = nn.Sequential(encoding, self.network, decoder.to(self.dtype)).to(self.device)
        return Portable(module, example.to(self.device), inputs, outputs)

    def outputs_for(self, x: Tensor, member: nn.Module | None = None) -> Tensor:
        """Return `self(x)`, or the outputs of one `member`, in blocks of rows to bound the memory."""
        outputs = torch.empty(len(x), self.outputs, dtype=self.dtype, device=self.device)
        for start in range(0, len(x), self.inputs.block_rows):
            block = slice(start, start + self.inputs.block_rows)
            outputs[block] = self(x[block]) if member is None else member(x[block])
        return outputs

    def results(self) -> Results:
        """Score each part, and compare the model with the baselines.

        The comparison is on the test rows or, failing those, the validation rows, or else the training rows.
        """
        predictions = {name: self.decode(self.outputs_for(part.x)) for name, part in self.parts.items()}
        metrics = {name: self.scores(part.truth, predictions[name]) for name, part in self.parts.items()}
        name = next(name for name in ("test", "validation", "train") if name in self.parts)
        part = self.parts[name]
        self.calibrate(predictions)
        if name == "test":
            metrics[name] |= self.interval_scores(part.x, part.truth, predictions[name])
        metrics["baselines"] = {
            baseline: self.scores(part.truth, predicted)
            for baseline, predicted in self.baselines(part).items()
        }
        plots = self.plots(part, predictions[name], name)
        if importance := permutation_importance(part.x, part.truth, self.inputs.columns(), self._error):
            metrics["importance"] = importance
            plots.append(importance_plot(importance, metric_name(self.error_metric), name))
        columns = [part.ids, self.truth_frame(part.truth).add_suffix("_true"), self.frame(predictions[name])]
        table = pd.concat(columns, axis=1)
        table.insert(0, unused("row_number", list(table)) if "row" in table else "row", part.rows)
        sentences = verdict(metrics[name], metrics["baselines"], self.verdict_metric, name)
        return Results(
            metrics,
            sentences + coverage_sentence(metrics[name], name),
            table if name == "test" else None,
            plots,
        )

    def boosted_trees(
        self, class_weights: list[np.ndarray] | None = None
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        """Fit trees to each target. Return their predictions' function, or None if they cost too much.

        A classifier gives the `class_weights` of each target.
        """

        def rows(part: Part, k: int) -> Rows:
            y = part.truth[:, k].astype(np.float64)
            if class_weights:
                y[(y < 0) | (y >= len(class_weights[k]))] = np.nan
            return part.inputs, y

        fits = []
        for k in range(len(self.targets)):
            fit = fit_trees(
                rows(self.parts["train"], k),
                rows(self.parts["validation"], k) if "validation" in self.parts else None,
                class_weights=class_weights[k] if class_weights else None,
                share=1 / len(self.targets),
            )
            if fit is None:
                return None
            fits.append(fit)
        return lambda x: np.column_stack([fit(x) for fit in fits])

    def ids(self, table: Table) -> pd.DataFrame:
        """Return the ID columns of `table`, which go into its predictions."""
        return id_frame(table, [*self.targets, *self.inputs.columns()])

    def predict(self, source: Any) -> pd.DataFrame:
        """Return a row of predictions for each row of a file or DataFrame, whose IDs and index it keeps."""
        examples = self.inputs.read(source, labelled=False)
        return self.identified(self.frame(self.predictions(examples)), examples.table, source)

    def identified(self, frame: pd.DataFrame, table: Table, source: Any) -> pd.DataFrame:
        """Return the predictions `frame` with the IDs of `table`, and the index of its `source`."""
        frame = pd.concat([self.ids(table), frame], axis=1)
        if isinstance(source, pd.DataFrame) and len(source) == len(frame):
            indexed = [name for name in source.index.names if name not in self.targets]
            frame = frame.drop(columns=indexed, errors="ignore").set_axis(source.index)
        return frame

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the scores on the labelled rows of a file or DataFrame."""
        examples = self.inputs.read(source, labelled=True)
        truth, predictions = self.truth(examples.table), self.predictions(examples)
        return self.scores(truth, predictions) | self.interval_scores(
            torch.from_numpy(examples.x), truth, predictions
        )

    def _error(self, x: Tensor, truth: np.ndarray) -> float:
        return self.scores(truth, self.decode(self.outputs_for(x))).get(self.error_metric, math.nan)

    def predictions(self, examples: Examples) -> np.ndarray:
        """Return the decoded outputs for `examples`, or raise if a value overflows the model."""
        x = torch.from_numpy(examples.x)
        finite = x.flatten(1).isfinite().all(1)
        if finite.all():
            outputs = self.outputs_for(x)
            finite = outputs.isfinite().all(1)
        if not finite.all():
            place = examples.table.where(int(finite.int().argmin()))
            raise DataError(f"{place}: a value is so far from the training data that the model overflows.")
        return self.decode(outputs)
