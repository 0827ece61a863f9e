"""Training one network of a supervised task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from nnode.contract import Draw, Loss, NetworkStage
from nnode.tasks.supervised.ensemble import Ensemble

if TYPE_CHECKING:
    from nnode.tasks.supervised.task import Supervised

LOGGED_SCORES = ["rmse", "mae", "accuracy", "log_loss"]
MAX_PRECOMPUTED_CELLS = 200_000
"""A table up to this size passes through the weightless input layers once, not in every batch."""


class TargetLoss(ABC):
    """A loss of the network's outputs, together with the encoding of the targets that it needs."""

    least_squares = False

    @abstractmethod
    def encode(self, truth: np.ndarray) -> Tensor:
        """Return `truth`, `[rows, targets]`, as the tensor from which a batch takes its `targets`."""

    @abstractmethod
    def __call__(self, outputs: Tensor, targets: Tensor) -> Loss:
        """Return the loss of a batch."""

    def divisor(self, targets: Tensor) -> float | None:
        """Return d if the loss is exactly sum((outputs − targets)²) / d, and otherwise None."""
        return None


class SupervisedStage(NetworkStage):
    """Trains the network number `member`. Input layers without weights are applied in making a batch."""

    def __init__(self, task: Supervised, target_loss: TargetLoss, member: int) -> None:
        self.task, self.target_loss, self.number = task, target_loss, member
        layers, fixed = task.members[member], task.inputs.fixed_layers
        # A lone network is called through the task, which checks the shape of its outputs.
        self.member: nn.Module = layers if len(task.members) > 1 else task
        if len(task.members) > 1:
            self.name = f"member {member + 1}"
        self.fixed, self.network = layers[:fixed], layers[fixed:] if fixed else self.member
        self.least_squares = target_loss.least_squares
        self.targets = {
            name: target_loss.encode(part.truth).to(task.device)
            for name, part in task.parts.items()
            if name != "test"
        }
        self._uses_adamw = any(entry.name == "adamw" for entry in task.config.train.chain)
        self._precomputed: Tensor | None = None

    def parameters(self) -> Iterable[Tensor]:
        return self.member.parameters()

    def batch(self, draw: Draw) -> tuple[Tensor, Tensor]:
        x = self.task.parts["train"].x
        rows = draw.rows(len(x)).to(x.device)
        if not len(self.fixed) or x.numel() > MAX_PRECOMPUTED_CELLS:
            return self.fixed(self.task.inputs.augment(x, rows, draw)), self.targets["train"][rows]
        if self._precomputed is None:
            self._precomputed = self.fixed(x)
        return self._precomputed[rows], self.targets["train"][rows]

    def divisor(self, targets: Tensor) -> float | None:
        """Return c if the loss is ‖outputs − targets‖²/c, and otherwise None."""
        return self.target_loss.divisor(targets)

    def compare(self, outputs: Tensor, batch: tuple[Tensor, ...]) -> Loss:
        """Return the loss of the network's `outputs` against the batch's targets."""
        return self.target_loss(outputs, batch[1])

    @torch.no_grad()
    def proximal_step(self, lr: float) -> None:
        """Apply the inputs' own penalty, which goes with AdamW's weight decay and is as strong."""
        train = self.task.config.train
        if train.weight_decay and self._uses_adamw:
            self.task.inputs.decay(lr * train.weight_decay, self.number)

    def validate(self) -> dict[str, float]:
        if "validation" not in self.targets:
            return {}
        part = self.task.parts["validation"]
        outputs = self.task.outputs_for(part.x, self.member)
        scores = self.task.scores(part.truth, self.task.decode(outputs))
        shown = {name: scores[name] for name in LOGGED_SCORES if name in scores}
        return {"loss": self._validation_loss(outputs), **shown}

    def end(self) -> None:
        """After the last member of an ensemble, weigh them all."""
        task, self._precomputed = self.task, None
        is_last = self.number == len(task.members) - 1
        if isinstance(task.network, Ensemble) and is_last and "validation" in self.targets:
            outputs = [task.outputs_for(task.parts["validation"].x, member) for member in task.members]
            task.network.weigh(outputs, self._validation_loss)

    def _validation_loss(self, outputs: Tensor) -> float:
        return self.target_loss(outputs, self.targets["validation"]).total.item()
