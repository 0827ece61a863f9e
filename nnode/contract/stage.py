"""A stage: one objective, optimised for a number of steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from nnode.config.train import OptimizerSpec
from nnode.contract.draw import Draw
from nnode.leastsq import LocalModel


@dataclass(slots=True)
class Loss:
    """What `Stage.loss` returns. Only `total` is needed: `Loss(error.square().mean())`.

    Attributes:
        total: The scalar to minimise, a mean over the batch.
        terms: Named scalars to log as `train/NAME`. Default: none.
        residuals: For `lm`: a tensor of any shape whose squares sum to `total`. Default: None.
        count: What the mean divides by, such as the observed cells. The losses of several processes are
            weighted by it. The default, None, weights them by their rows.
    """

    total: Tensor
    terms: dict[str, Tensor] = field(default_factory=dict)
    residuals: Tensor | None = None
    count: float | None = None


class Stage(ABC):
    """One objective of a task, such as that of one horizon, restart, exercise date or refit.

    A subclass needs `parameters`, `batch` and `loss`. The trainer calls `begin`; then `batch` and `loss` for
    each step, and `validate` now and then; then `end`. Each stage starts with a fresh optimiser.
    For exact resume, whatever a stage changes must live in the task's parameters, buffers or `scratch`.

    Attributes:
        name: Shown in the progress bar and in errors. Default: "fit".
        share: Each optimiser's steps are divided among its stages in proportion to this. Default: 1.
        optional: Whether the task has a usable model even if this stage achieves nothing, as with one of
            several restarts, or a network that corrects a fitted linear model. Its divergence is then an
            error only if no stage follows, and the user is not warned if no step improves on the weights
            that it began with. Default: False.
        least_squares: Whether `lm` may run: `loss` gives residuals, or `jacobian` gives a gradient and a
            curvature. Default: False.
        rowwise: Whether a batch is a tuple of tensors with a row for each example, which `loss` treats one by
            one and whose residuals come in that order. `lm` then splits it, which is faster. Default: False.
    """

    name: str = "fit"
    share: float = 1.0
    optional: bool = False
    least_squares: bool = False
    rowwise: bool = False

    @abstractmethod
    def parameters(self) -> Iterable[Tensor]:
        """Return the tensors to train. Change them in place only: they are views of one flat vector."""

    @abstractmethod
    def batch(self, draw: Draw) -> Any:
        """Return a step's batch, in any form that `loss` takes, with all of its randomness from `draw`.

        It is called once for each step, in order.
        """

    @abstractmethod
    def loss(self, batch: Any) -> Loss:
        """Return the loss on `batch`. Second-order optimisers call it several times, some under `no_grad`.

        A total that is not finite, or a `SolverError`, makes the trainer step back and try again.
        """

    def jacobian(self, batch: Any) -> LocalModel | None:
        """Linearise the loss for `lm`. The default, None, leaves it to autograd, which is slower.

        Yield pairs (residuals [n], Jacobian [n, weights]) that together cover `Loss.residuals`, with columns
        that follow `parameters()`, each flattened. A loss that is no sum of squares has no residuals, and
        yields its gradient and curvature as `nnode.leastsq.Quadratic`s. A `nnode.leastsq.StepLimit` among
        the parts bounds the step.
        """
        return None

    def optimizers(self, chain: list[OptimizerSpec]) -> list[OptimizerSpec]:
        """Return the optimisers that run in this stage. The default is all of `chain`.

        `chain` has the entries of `train.optimizer`, such as `[adam, lm]`, each with its `lr` filled in. A
        stage may leave out entries at its end, as in `chain[:1]`, or change their rates with `scaled`.
        """
        return chain

    def proximal_step(self, lr: float) -> None:  # noqa: B027
        """Apply in place the proximal operator of a penalty that `loss` leaves out, such as a lasso.

        `sgd`, `adam` and `adamw` call it in each step, between the gradient and the update, with the step's
        learning rate. The default does nothing.
        """

    def validate(self) -> dict[str, float]:
        """Return scores on validation data, or the default, {}. It runs under `no_grad` and in eval mode.

        The stage ends on the weights with the least `"loss"`, those that it began with included.
        Without that key it ends on its last weights, and the other scores are only logged.
        """
        return {}

    def converged(self, validation_loss: float) -> bool:
        """Return whether to skip the stage's remaining steps. By default it takes them all.

        `validation_loss` is the least `"loss"` of `validate` so far, or infinity. This is asked after every
        step, so it must be cheap, and it must give the same answer on every process.
        """
        return False

    def begin(self) -> None:  # noqa: B027
        """Prepare the first step, under `no_grad`. It is not called again on resume."""

    def end(self) -> None:  # noqa: B027
        """Use the result, under `no_grad` and in eval mode, after the best weights have been restored."""


class NetworkStage(Stage):
    """A loss of the outputs of one `network`, on batches of (inputs, targets).

    A subclass sets `network` and writes `compare` in place of `loss`. The trainer can then run the passes of
    a small network as compiled code. If `network` is a `ModuleList`, it compiles each member of that
    ensemble.
    """

    rowwise = True
    network: nn.Module

    @abstractmethod
    def compare(self, outputs: Tensor, batch: tuple[Tensor, ...]) -> Loss:
        """Return the loss, given the network's `outputs` [rows, ...] for `batch`."""

    def divisor(self, targets: Tensor) -> float | None:
        """Return c if the loss is ‖outputs − targets‖²/c, which is then compiled too. The default is None."""
        return None

    def table(self) -> tuple[Tensor, ...] | None:
        """Return (inputs, targets), each [rows, ...], if a batch is just their `draw.rows`. Default: None.

        With that and a `divisor`, the trainer can take many steps in one call of compiled code. It then calls
        neither `batch` nor `proximal_step`, and asks `converged` only after the last of them.
        """
        return None

    def loss(self, batch: tuple[Tensor, ...]) -> Loss:
        return self.compare(self.network(batch[0]), batch)
