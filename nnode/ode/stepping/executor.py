"""What the stepper and the adjoint ask of an executor. Slots and combinations are those of `scheme`."""

from collections.abc import Callable
from typing import Any, Protocol


class Executor(Protocol):
    """Holds the slots of a batch of rows, and evaluates the field on them."""

    def begin_step(self) -> None:
        """Read each row's step size and stage times from the controller."""

    def should_stop(self) -> bool:
        """Whether to give up, as after Ctrl-C."""

    def copy(self, out: int, source: int) -> None: ...

    def combine(self, out: int, base: int, combination: int) -> None:
        """Set the slot `out` to the slot `base` plus a combination."""

    def apply(self, formula: Callable[..., Any], out: int, a: int, b: int, c: int, d: int) -> None:
        """Set the slot `out` to one of `formulas`, of four slots."""

    def sum_features(self, slot: int) -> None:
        """Replace each number by the sum over its row."""

    def evaluate(self, out: int, stage: int, point: int, keep: bool) -> None:
        """Set `out` to the field at a stage's time and at the slot `point`.

        With `keep`, it may later be asked for the derivatives of this evaluation.
        """

    def measure_rms(self, slot: int, measurement: int) -> None:
        """Give the controller each row's root mean square, or that of its worst member if it is a tuple."""

    def measure_largest(self, slot: int, measurement: int) -> None:
        """Give the controller each row's largest magnitude."""

    def measure_event(self, stage: int, point: int, measurement: int) -> None:
        """Give the controller the event function at a stage, where the field was last evaluated."""

    def synchronise(self) -> None:
        """Wait until the controller has all measurements."""

    def factor(self, stage: int) -> None:
        """Factor I − h·γ·J, for the Jacobian J of a stage's kept evaluation."""

    def solve(self, stage: int, slot: int, transposed: bool) -> None:
        """Multiply a slot by the inverse of that stage's matrix, or of its transpose."""

    def commit(self) -> None:
        """Move the rows whose step was accepted to `POINT`, apply their impulses and write their outputs."""

    def discard(self) -> None:
        """No row accepted the step."""

    def retire(self) -> None:
        """Keep the last state of the rows that have ended, and put them back at their start."""


class SweepExecutor(Executor, Protocol):
    """One that can also run the reverse sweep. It has the kept evaluations of one step."""

    def load_start(self) -> None:
        """Set `Y` to the state at the start of the recorded step.

        Later evaluations replace the step's own.
        """

    def load_point(self, out: int, stage: int) -> None:
        """Set `out` to the state of a kept evaluation."""

    def load_slope(self, out: int, stage: int) -> None:
        """Set `out` to the result of a kept evaluation."""

    def load_cotangents(self) -> None:
        """Set `BY_START`, `BY_END` and `BY_POLYNOMIAL` from `COTANGENT` and the cotangents of the outputs."""

    def pull_back(self, out: int, stage: int, cotangent: int, keep: bool) -> None:
        """Set `out` to Jᵀ·cotangent.

        With `keep`, hold the cotangents of parameters and inputs for `accumulate`.
        """

    def propagate(self, stage: int, slot: int) -> None:
        """Multiply a slot by the transpose of exp(h·J), for the Jacobian J of a stage that was factored."""

    def measure_gradient_terms(self, weighted: bool) -> None:
        """Give the controller the error and the size of the terms of the gradient, from the last pullbacks.

        The error is their sum over the stages, with the weights of `RESIDUAL` if `weighted`.
        """

    def accumulate(self) -> None:
        """Add what was kept to the gradients of the parameters and inputs, and `BY_END` to that of an
        impulse."""
