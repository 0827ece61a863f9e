"""The stepping loop. Python runs it over the torch executor, and Numba compiles it over the fused one."""

from typing import Protocol

from nnode.ode.clock import ERROR_SLOT, GAP_SLOT, SPREAD_SLOT
from nnode.ode.control import Control
from nnode.ode.native.struct import inlined
from nnode.ode.scheme import BEND, ERROR, GAP, PROBE, SLOPE, SPREAD, STAGE


class Executor(Protocol):
    """Holds the state y, the slopes k and one more state, the point. A `row` is one of the scheme's."""

    def begin(self) -> None:
        """Reads each row's step and stage times from the clocks."""

    def combine(self, row: int) -> None:
        """Sets the point."""

    def evaluate(self, stage: int) -> None:
        """Sets a slope to the field at the point."""

    def measure(self, row: int, slot: int) -> None:
        """Puts the size of a row's sum, in tolerances, into each clock."""

    def watch(self, stage: int) -> None:
        """Puts the event function at the point, which `stage` was just evaluated at, into each clock."""

    def disturb(self) -> None:
        """Puts √(|J²v|/|v|) into each clock, by differences, for the Jacobian J at y and a fixed vector v."""

    def report(self) -> None:
        """Waits until the clocks hold all that was asked for."""

    def factor(self) -> None:
        """Factors I − h·γ·J at the start of the step."""

    def guess(self, stage: int) -> None:
        """Starts an implicit stage from the slope before it."""

    def correct(self, stage: int) -> None:
        """Improves it by one Newton iteration, and measures the change as the error."""

    def settle(self, stage: int) -> None:
        """Makes it differentiable, by the implicit function theorem."""

    def commit(self) -> None:
        """Moves the rows whose step is taken to the point, and writes their outputs."""

    def discard(self) -> None:
        """No row takes the step."""

    def retire(self) -> None:
        """Keeps the last state of the rows that ended, and puts them back at their start."""


@inlined
def start(executor: Executor, control: Control) -> None:
    """Takes the first slope and chooses the first step, once the clocks are wound."""
    executor.begin()
    executor.combine(STAGE)
    executor.evaluate(0)
    if control.watching:
        executor.watch(0)
    if control.adaptive and not control.first_step:
        executor.measure(STAGE, GAP_SLOT)
        executor.measure(SLOPE, SPREAD_SLOT)
        executor.report()
        control.probe()
        executor.begin()
        executor.combine(PROBE)
        executor.evaluate(1)
        executor.measure(BEND, ERROR_SLOT)
        executor.report()
        control.size_up()
    else:
        executor.report()


@inlined
def _solve_stage(executor: Executor, control: Control, stage: int) -> None:
    executor.guess(stage)
    while True:
        executor.combine(STAGE + stage)
        executor.correct(stage)
        executor.report()
        if not control.iterate():
            break
    executor.combine(STAGE + stage)
    executor.settle(stage)


@inlined
def _try_step(executor: Executor, control: Control) -> None:
    stages = control.stages
    if control.fresh:
        executor.combine(STAGE)
        executor.evaluate(0)
    if control.implicit:
        executor.factor()
    for stage in range(1, stages):
        if control.implicit:
            _solve_stage(executor, control, stage)
        else:
            executor.combine(STAGE + stage)
            executor.evaluate(stage)
    if not control.reuses:
        executor.combine(STAGE + stages)
    if control.adaptive or control.checked:
        executor.measure(ERROR if control.adaptive else STAGE + stages, ERROR_SLOT)
    if control.suspicious:
        executor.measure(SPREAD, SPREAD_SLOT)
        executor.measure(GAP, GAP_SLOT)
    if control.watching:
        executor.watch(stages - 1)
    executor.report()
    if control.guarded and control.doubt():
        executor.disturb()
        executor.report()


@inlined
def advance(executor: Executor, control: Control, limit: int) -> None:
    """Steps until every row has ended, or `limit` steps are committed."""
    while control.running and limit:
        control.propose()
        executor.begin()
        _try_step(executor, control)
        if control.judge():
            executor.commit()
            limit -= 1
        else:
            executor.discard()
        if control.move():
            executor.retire()
