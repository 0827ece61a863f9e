"""One objective, optimised for a number of steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from nnode.contract.draw import Draw
from nnode.leastsq import LocalModel


@dataclass(slots=True)
class Loss:
    total: Tensor
    """The scalar to minimise: a mean over the batch."""
    terms: dict[str, Tensor] = field(default_factory=dict)
    """Named scalars, for the log."""
    residuals: Tensor | None = None
    """For least squares: any shape, scaled so that its squares sum to `total`. Only `lm` reads it."""
    count: float | None = None
    """What the mean divides by, if not the rows: observed cells, say. It weighs the processes."""


class Stage(ABC):
    """A task has one stage per horizon, restart, date or refit. Each starts with a fresh optimiser.

    For exact resume, whatever a stage changes must live in the task's parameters, buffers or `scratch`.
    """

    name: str = "fit"
    share: float = 1.0
    """Each optimiser's steps are divided among its stages in proportion to this. All get at least one."""
    optimizers: Literal["all", "first", "last"] = "all"
    """Which links of a chain such as `[adam, lm]` run in this stage. A single optimiser runs in all."""
    lr_scale: float = 1.0
    """Multiplies the learning rate."""
    goal: float = -math.inf
    """The stage is over once its validation loss is this low."""
    least_squares: bool = False
    """Whether `lm` may run: `loss` gives residuals, or `jacobian` gives a gradient and a curvature."""
    starts_fitted: bool = False
    """Whether the initial weights are a model already, so that keeping them is no cause for a warning."""
    rowwise: bool = False
    """Whether a batch is a tuple of tensors with a row for each example, which `loss` treats one by one and
    whose residuals come in that order. The trainer then splits it for `lm`."""
    may_fail: bool = False
    """Whether training goes on to `end` and the next stage if this one diverges, as a restart may."""

    @abstractmethod
    def parameters(self) -> Iterable[Tensor]:
        """What this stage trains. Change these in place only: the trainer keeps them in one flat vector."""

    @abstractmethod
    def batch(self, draw: Draw) -> Any:
        """The step's batch. Called once per step, in order."""

    @abstractmethod
    def loss(self, batch: Any) -> Loss:
        """Second-order optimisers call this several times per batch, some under `no_grad`.

        A non-finite total or a `SolverError` makes the trainer step back and try again.
        """

    def jacobian(self, batch: Any) -> LocalModel | None:
        """Linearise the loss for `lm`. The default, None, leaves it to autograd, which is slower.

        Yield pairs (residuals [n], Jacobian [n, weights]) that together cover `Loss.residuals`, with columns
        that follow `parameters()`, each flattened. A loss that is no sum of squares has no residuals, and
        yields its gradient and curvature as `nnode.leastsq.Quadratic`s. A `nnode.leastsq.StepLimit` among
        the parts bounds the step.
        """
        return None

    def decay(self, rate: float) -> None:  # noqa: B027
        """Shrink weights in place, beyond what `adamw` does before each update, at lr × weight_decay."""

    def validate(self) -> dict[str, float]:
        """Scores on validation data, under `no_grad` and in eval mode; empty where there is none.

        The stage ends on the weights with the least `"loss"`, those that it began with included.
        Without that key it ends on its last weights, and the other scores are only logged.
        """
        return {}

    def begin(self) -> None:  # noqa: B027
        """Called once, under `no_grad`, before the first step. It is not called again on resume."""

    def end(self) -> None:  # noqa: B027
        """Called once, under `no_grad` and in eval mode, after the best weights are restored."""


class NetworkStage(Stage):
    """A loss of one network's outputs, on batches of (inputs, targets). A small one then trains fused."""

    rowwise = True
    network: nn.Module

    @abstractmethod
    def compare(self, outputs: Tensor, batch: tuple[Tensor, ...]) -> Loss:
        """The loss, given the network's outputs."""

    def divisor(self, targets: Tensor) -> float | None:
        """If the loss is the summed squares of outputs − targets over a number, that number."""
        return None

    def loss(self, batch: tuple[Tensor, ...]) -> Loss:
        return self.compare(self.network(batch[0]), batch)
