"""The course of a supervised run. A subclass says what its targets are, and how they are scored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw, Loss, NetworkStage, Plot, Portable, Results, Stage, Task
from nnode.data import Table
from nnode.errors import ConfigError, DataError, ModelError
from nnode.nn.losses import Loss as LossFunction
from nnode.nn.losses import get_loss
from nnode.tasks.supervised.inputs import Examples, Inputs, Prepared, is_second_order
from nnode.tasks.verdict import verdict

SECOND_ORDER_STEPS = 300
VALIDATIONS = 150
LOGGED_SCORES = ["rmse", "mae", "accuracy", "log_loss"]
MOST_PLOTTED_TARGETS = 6
MOST_PREPARED_CELLS = 200_000
"""A table up to this size passes through the fixed layers once, and a larger one batch by batch."""


@dataclass(frozen=True)
class Part:
    x: Tensor
    truth: np.ndarray
    """[rows, targets], as `Supervised.truth` gives it."""
    rows: np.ndarray
    """Positions among the rows of the file."""


class Supervised(Task):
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
        """What is learned about the targets, as entries of `fitted`."""

    @abstractmethod
    def truth(self, table: Table) -> np.ndarray:
        """The targets of a table, in the form that `scores` takes."""

    @abstractmethod
    def objective(self, loss: LossFunction) -> "Objective": ...

    @abstractmethod
    def decoder(self) -> tuple[nn.Module, list[str]]:
        """The map from the network's outputs to the user's units or to probabilities, and their names."""

    @abstractmethod
    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def baselines(self, train: Part, part: Part) -> dict[str, np.ndarray]:
        """Predictions for `part` by simple rules fitted to `train`."""

    @abstractmethod
    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        """Predictions as users get them, each under its target's name."""

    @abstractmethod
    def truth_frame(self, truth: np.ndarray) -> pd.DataFrame: ...

    @abstractmethod
    def plots(self, part: Part, predictions: np.ndarray, name: str) -> list[Plot]: ...

    @property
    def headline(self) -> str:
        """The metric of the verdict."""
        return self.score

    @classmethod
    def from_data(cls, config: Any) -> Self:
        prepared = cls.prepare(config)
        fitted = prepared.fitted | cls.fit_targets(prepared.parts["train"].table, prepared.config)
        task = cls(prepared.config, fitted)  # type: ignore[call-arg]
        for name, examples in prepared.parts.items():
            x = torch.from_numpy(examples.x).to(task.device)
            task.parts[name] = Part(x, task.truth(examples.table), examples.table.rows)
        task.rows = len(task.parts["train"].x)
        return task

    def defaults(self) -> dict[str, Any]:
        given, budget = self.config.train, self.inputs.budget(len(self.parts["train"].x))
        if is_second_order(given):
            return {"loss": self.default_loss, "steps": SECOND_ORDER_STEPS}
        batch_size = given.batch_size if given.given("batch_size") else budget.batch_size
        batches = {
            name: 1 if batch_size == "all" else -(-len(part.x) // batch_size)
            for name, part in self.parts.items()
        }
        steps = given.steps or (given.epochs or 0) * batches["train"] or budget.steps
        # Noisy rows are fitted best within the first few dozen steps, so validations come often, but
        # never so often as to take more than about a tenth of the time.
        period = max(steps // VALIDATIONS, min(3 * batches.get("validation", 1), steps // 10), 1)
        names = {link.name for link in given.chain} if given.given("optimizer") else {"adamw"}
        return {
            "loss": self.default_loss,
            "optimizer": "adamw",
            "steps": budget.steps,
            "batch_size": budget.batch_size,
            "lr": budget.lr,
            # The other optimisers add the decay to the gradient, where this much would swamp it.
            "weight_decay": budget.weight_decay if names <= {"adamw", "lbfgs", "lm"} else 0.0,
            "warmup": 0.0 if "sgd" in names else 0.05,
            "average": 0.0 if "sgd" in names else 0.99,
            "validate_every": period,
            "patience": max(steps // (given.validate_every or period) // 2, 10),
        }

    def stages(self, train: Train) -> list[Stage]:
        choice = train.loss or self.default_loss
        try:
            loss = get_loss(choice if isinstance(choice, str) else choice.load())
        except ModelError as error:
            raise ConfigError(f"train.loss: {error}", "train.loss") from None
        return [Fit(self, self.objective(loss))]

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.network(x.to(self.device, self.dtype))
        if outputs.shape != (len(x), self.outputs):
            raise ModelError(
                f"The model must return shape {[len(x), self.outputs]}, not {list(outputs.shape)}."
            )
        return outputs

    def decode(self, outputs: Tensor) -> np.ndarray:
        return self.decoder()[0](outputs.cpu().double()).numpy()

    def portable(self) -> Portable:
        encoding, example, inputs = self.inputs.portable(self.dtype)
        decoder, outputs = self.decoder()
        module = nn.Sequential(encoding, self.network, decoder.to(self.dtype)).to(self.device)
        return Portable(module, example.to(self.device), inputs, outputs)

    def outputs_for(self, x: Tensor) -> Tensor:
        """The outputs of any number of rows, in bounded memory."""
        outputs = torch.empty(len(x), self.outputs, dtype=self.dtype, device=self.device)
        for start in range(0, len(x), self.inputs.block_rows):
            block = slice(start, start + self.inputs.block_rows)
            outputs[block] = self(x[block])
        return outputs

    def results(self) -> Results:
        predictions = {name: self.decode(self.outputs_for(part.x)) for name, part in self.parts.items()}
        metrics = {name: self.scores(part.truth, predictions[name]) for name, part in self.parts.items()}
        name = next(name for name in ("test", "validation", "train") if name in self.parts)
        part, rivals = self.parts[name], self.baselines(self.parts["train"], self.parts[name])
        metrics["baselines"] = {rival: self.scores(part.truth, guess) for rival, guess in rivals.items()}
        columns = [
            pd.DataFrame({"row": part.rows}).rename(
                columns={"row": "row_number"} if "row" in self.targets else {}
            ),
            self.truth_frame(part.truth).add_suffix("_true"),
            self.frame(predictions[name]),
        ]
        return Results(
            metrics,
            verdict(metrics[name], metrics["baselines"], self.headline, name),
            pd.concat(columns, axis=1) if name == "test" else None,
            self.plots(part, predictions[name], name),
        )

    def predict(self, source: Any) -> pd.DataFrame:
        frame = self.frame(self._predictions(self.inputs.read(source, labelled=False)))
        if isinstance(source, pd.DataFrame) and len(source) == len(frame):
            frame.index = source.index
        return frame

    def evaluate(self, source: Any) -> dict[str, Any]:
        examples = self.inputs.read(source, labelled=True)
        return self.scores(self.truth(examples.table), self._predictions(examples))

    def _predictions(self, examples: Examples) -> np.ndarray:
        x = torch.from_numpy(examples.x)
        finite = x.flatten(1).isfinite().all(1)
        if finite.all():
            outputs = self.outputs_for(x)
            finite = outputs.isfinite().all(1)
        if not finite.all():
            place = examples.table.where(int(finite.int().argmin()))
            raise DataError(f"{place}: a value is so far from the training data that the model overflows.")
        return self.decode(outputs)


class Objective(ABC):
    """A loss of the network's outputs, with the targets in the form that it needs."""

    least_squares = False

    @abstractmethod
    def encode(self, truth: np.ndarray) -> Tensor: ...

    @abstractmethod
    def __call__(self, outputs: Tensor, targets: Tensor) -> Loss: ...

    def divisor(self, targets: Tensor) -> float | None:
        """As for a `NetworkStage`."""
        return None


class Fit(NetworkStage):
    def __init__(self, task: Supervised, objective: Objective) -> None:
        self.task, self.objective = task, objective
        fixed = task.inputs.fixed_layers
        self.fixed, self.network = task.network[:fixed], task.network[fixed:] if fixed else task
        self.x = task.parts["train"].x
        if fixed and self.x.numel() <= MOST_PREPARED_CELLS:
            self.x, self.fixed = self.fixed(self.x), nn.Sequential()
        self.least_squares = objective.least_squares
        self.targets = {
            name: objective.encode(part.truth).to(task.device)
            for name, part in task.parts.items()
            if name != "test"
        }

    def parameters(self) -> Iterable[Tensor]:
        return self.task.parameters()

    def batch(self, draw: Draw) -> tuple[Tensor, Tensor]:
        rows = draw.rows(len(self.x)).to(self.x.device)
        return self.fixed(self.task.inputs.augment(self.x, rows, draw)), self.targets["train"][rows]

    def divisor(self, targets: Tensor) -> float | None:
        return self.objective.divisor(targets)

    def compare(self, outputs: Tensor, batch: tuple[Tensor, ...]) -> Loss:
        return self.objective(outputs, batch[1])

    @torch.no_grad()
    def decay(self, rate: float) -> None:
        self.task.inputs.decay(rate)

    def validate(self) -> dict[str, float]:
        if "validation" not in self.targets:
            return {}
        part = self.task.parts["validation"]
        outputs = self.task.outputs_for(part.x)
        scores = self.task.scores(part.truth, self.task.decode(outputs))
        shown = {name: scores[name] for name in LOGGED_SCORES if name in scores}
        return {"loss": self.objective(outputs, self.targets["validation"]).total.item(), **shown}
