"""Training the network of a supervised task, or all networks of its ensemble side by side."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, nn

from nnode.contract import Draw, Loss, NetworkStage
from nnode.tasks.supervised.ensemble import Ensemble

if TYPE_CHECKING:
    from nnode.tasks.supervised.task import Supervised

LOGGED_SCORES = ["rmse", "mae", "accuracy", "log_loss"]
MAX_PRECOMPUTED_CELLS = 30_000_000
"""If the weightless input layers give at most so many numbers in all, they run once, not for each batch."""


class TargetLoss(ABC):
    """A loss of the network's outputs, together with the encoding of the targets that it needs."""

    least_squares = False

    @abstractmethod
    def encode(self, truth: np.ndarray) -> Tensor:
        """Return `truth`, `[rows, targets]`, as the tensor from which a batch takes its `targets`."""

    @abstractmethod
    def __call__(self, outputs: Tensor, targets: Tensor) -> Loss:
        """Return the loss of a batch."""

    def of_members(self, outputs: Tensor, targets: Tensor) -> Loss:
        """Return the mean loss of an ensemble's members, from their `outputs`, `[members, rows, outputs]`."""
        each = [self(one, targets) for one in outputs]
        residuals = [loss.residuals / math.sqrt(len(each)) for loss in each if loss.residuals is not None]
        total = torch.stack([loss.total for loss in each]).mean()
        return Loss(total, residuals=torch.stack(residuals, 1) if residuals else None)

    def divisor(self, targets: Tensor) -> float | None:
        """Return d if the loss is exactly sum((outputs − targets)²) / d, and otherwise None."""
        return None


class SupervisedStage(NetworkStage):
    """The batches and the validation of `task`. A batch holds each member's inputs, and then the targets.

    Input layers without weights are applied in making a batch.
    """

    def __init__(self, task: Supervised, target_loss: TargetLoss) -> None:
        self.task, self.target_loss, self.least_squares = task, target_loss, target_loss.least_squares
        self.fixed = [member[: task.inputs.fixed_layers] for member in task.members]
        self.trained = [member[task.inputs.fixed_layers :] for member in task.members]
        self.targets = {
            name: target_loss.encode(part.truth).to(task.device)
            for name, part in task.parts.items()
            if name != "test"
        }
        self._uses_adamw = any(entry.name == "adamw" for entry in task.config.train.chain)
        self._precomputed: list[Tensor] = []
        x = task.parts["train"].x
        cells = len(x) * sum(layers(x[:1]).numel() for layers in self.fixed)
        self._precomputes = task.inputs.fixed_layers > 0 and cells <= MAX_PRECOMPUTED_CELLS

    def parameters(self) -> Iterable[Tensor]:
        return self.task.parameters()

    def batch(self, draw: Draw) -> tuple[Tensor, ...]:
        x = self.task.parts["train"].x
        rows = draw.rows(len(x)).to(x.device)
        if not self._precomputes:
            x = self.task.inputs.augment(x, rows, draw)
            return *(layers(x) for layers in self.fixed), self.targets["train"][rows]
        self._precomputed = self._precomputed or [
            torch.cat([*map(layers, x.split(4096))]) for layers in self.fixed
        ]
        return *(inputs.index_select(0, rows) for inputs in self._precomputed), self.targets["train"][rows]

    def divisor(self, targets: Tensor) -> float | None:
        """Return c if a network's loss is ‖outputs − targets‖²/c, and otherwise None."""
        return self.target_loss.divisor(targets)

    @torch.no_grad()
    def proximal_step(self, lr: float) -> None:
        """Under AdamW, apply the penalty of `task.inputs`, such as a lasso, scaled by the weight decay."""
        train = self.task.config.train
        if train.weight_decay and self._uses_adamw:
            self.task.inputs.decay(lr * train.weight_decay)

    def end(self) -> None:
        self._precomputed = []

    def _validation_scores(self, outputs: Tensor) -> dict[str, float]:
        """Return the `LOGGED_SCORES` of the `outputs` for the validation rows."""
        scores = self.task.scores(self.task.parts["validation"].truth, self.task.decode(outputs))
        return {name: scores[name] for name in LOGGED_SCORES if name in scores}

    def _validation_loss(self, outputs: Tensor) -> float:
        return self.target_loss(outputs, self.targets["validation"]).total.item()


class SingleStage(SupervisedStage):
    """Trains a lone network."""

    def __init__(self, task: Supervised, target_loss: TargetLoss) -> None:
        super().__init__(task, target_loss)
        # The user's own module has no fixed layers. The task checks the shape of its outputs.
        self.network = self.trained[0] if task.inputs.fixed_layers else task

    def compare(self, outputs: Tensor, batch: tuple[Tensor, ...]) -> Loss:
        """Return the loss of the network's `outputs` against the batch's targets."""
        return self.target_loss(outputs, batch[1])

    def validate(self) -> dict[str, float]:
        if "validation" not in self.targets:
            return {}
        outputs = self.task.outputs_for(self.task.parts["validation"].x)
        return {"loss": self._validation_loss(outputs), **self._validation_scores(outputs)}


class EnsembleStage(SupervisedStage):
    """Trains all members on the same batches, each on its own loss.

    The members overfit at different times, so each ends on the weights that validated best for it. Those
    and their loss are kept in the task's `scratch`, which is part of a checkpoint.
    """

    def __init__(self, task: Supervised, target_loss: TargetLoss) -> None:
        super().__init__(task, target_loss)
        self.network = nn.ModuleList(self.trained)

    def loss(self, batch: tuple[Tensor, ...]) -> Loss:
        return self.compare(torch.stack([one(x) for one, x in zip(self.trained, batch, strict=False)]), batch)

    def compare(self, outputs: Tensor, batch: tuple[Tensor, ...]) -> Loss:
        """Return the mean loss of the members, from their `outputs`, `[members, rows, outputs]`."""
        return self.target_loss.of_members(outputs, batch[-1])

    def validate(self) -> dict[str, float]:
        """Return the scores of the members' mean output, and as `loss` the mean of their least losses.

        So `train.patience` stops training when no member improves any more.
        """
        if "validation" not in self.targets:
            return {}
        scratch, outputs, least = self.task.scratch, self._validation_outputs(), []
        for k, member in enumerate(self.task.members):
            loss = self._validation_loss(outputs[k])
            if loss < scratch.get(f"loss {k}", math.inf):
                scratch[f"loss {k}"] = torch.tensor(loss, dtype=torch.float64)
                scratch |= {f"best {k}.{name}": value.clone() for name, value in member.named_parameters()}
            least.append(float(scratch.get(f"loss {k}", math.inf)))
        return {"loss": sum(least) / len(least), **self._validation_scores(torch.stack(outputs).mean(0))}

    def end(self) -> None:
        """Restore each member's best weights, and choose its share in the ensemble's average."""
        super().end()
        if "validation" in self.targets:
            for k, member in enumerate(self.task.members):
                for name, value in member.named_parameters():
                    value.copy_(self.task.scratch.get(f"best {k}.{name}", value))
            cast(Ensemble, self.task.network).weigh(self._validation_outputs(), self._validation_loss)

    def _validation_outputs(self) -> list[Tensor]:
        return [self.task.outputs_for(self.task.parts["validation"].x, one) for one in self.task.members]
