"""Runge-Kutta steps, explicit and diagonally implicit, and the loop that takes them."""

from nnode.ode.stepping import formulas
from nnode.ode.stepping.clock import (
    ERROR_SIZE,
    EVENT_VALUE,
    INNER_EVENT_VALUE,
    MOTION,
    SLOPE_SIZE,
    STATE_SIZE,
)
from nnode.ode.stepping.controller import Controller
from nnode.ode.stepping.executor import Executor
from nnode.ode.stepping.scheme import (
    ATOL,
    DIAGONAL,
    ERROR,
    EULER,
    FIRST_SLOPE,
    LAST_POINTS,
    LAST_SLOPES,
    POINT,
    RTOL,
    SLOPE_CHANGE,
    SOLUTION,
    STAGE,
    TEMP,
    TEMP2,
    ZERO,
    Y,
    slope,
)


def _set_tolerance(executor: Executor, end: int) -> None:
    executor.apply(formulas.tolerance, TEMP2, Y, end, RTOL, ATOL)


def _measure(executor: Executor, slot: int, end: int, measurement: int) -> None:
    """The error norm: the root mean square of a slot, in units of the tolerance that was last set."""
    executor.apply(formulas.error_ratio, TEMP, slot, TEMP2, end, ZERO)
    executor.measure_rms(TEMP, measurement)


def _measure_combination(executor: Executor, combination: int, end: int, measurement: int) -> None:
    executor.combine(TEMP, ZERO, combination)
    _measure(executor, TEMP, end, measurement)


def start(executor: Executor, controller: Controller) -> None:
    """Take the first slope and choose the initial step size, once the controller is initialised."""
    executor.begin_step()
    executor.evaluate(slope(0), 0, Y, True)
    if controller.has_event:
        executor.measure_event(0, Y, EVENT_VALUE)
    if controller.adaptive and not controller.first_step:
        _set_tolerance(executor, Y)
        _measure(executor, Y, Y, STATE_SIZE)
        _measure_combination(executor, FIRST_SLOPE, Y, SLOPE_SIZE)
        executor.synchronise()
        controller.propose_euler_step()
        executor.begin_step()
        executor.combine(POINT, Y, EULER)
        executor.evaluate(slope(1), 1, POINT, False)
        _set_tolerance(executor, POINT)
        _measure_combination(executor, SLOPE_CHANGE, POINT, ERROR_SIZE)
        executor.synchronise()
        controller.choose_initial_step()
    else:
        executor.synchronise()


def _newton_update(executor: Executor, stage: int, matrix: int) -> None:
    """Given the field at the stage's point in `TEMP`, correct its slope, and leave the correction there."""
    executor.apply(formulas.difference, TEMP, TEMP, slope(stage), ZERO, ZERO)
    executor.solve(matrix, TEMP, False)
    executor.apply(formulas.total, slope(stage), slope(stage), TEMP, ZERO, ZERO)


def _solve_stage(executor: Executor, controller: Controller, stage: int) -> None:
    """Solve k = f(z + h·γ·k) by Newton's method, with the Jacobian of the step's start."""
    executor.copy(slope(stage), slope(stage - 1))
    while True:
        executor.combine(POINT, Y, STAGE + stage)
        executor.evaluate(TEMP, stage, POINT, False)
        _newton_update(executor, stage, 0)
        _set_tolerance(executor, POINT)
        _measure_combination(executor, DIAGONAL, POINT, ERROR_SIZE)
        executor.synchronise()
        if not controller.newton_continues():
            break
    if controller.keeps_stages or controller.unrolls or controller.has_event:
        executor.combine(POINT, Y, STAGE + stage)
        executor.evaluate(TEMP, stage, POINT, True)
    if controller.unrolls:
        # One iteration with the true Jacobian has the derivative that the implicit function theorem gives.
        executor.factor(stage)
        _newton_update(executor, stage, stage)


def take_stages(
    executor: Executor, controller: Controller, needs_first_slope: int, keep: bool, inner_event_stage: int
) -> None:
    """Compute all slopes of the controller's step from `Y`, and leave the state at its end in `POINT`.

    The event function is measured at `inner_event_stage`, unless that is 0.
    """
    if needs_first_slope:
        executor.evaluate(slope(0), 0, Y, keep or controller.implicit > 0)
    if controller.implicit:
        executor.factor(0)
    for stage in range(1, controller.stages):
        if controller.implicit:
            _solve_stage(executor, controller, stage)
        else:
            executor.combine(POINT, Y, STAGE + stage)
            executor.evaluate(slope(stage), stage, POINT, keep)
        if stage == inner_event_stage:
            executor.measure_event(stage, POINT, INNER_EVENT_VALUE)
    if not controller.reuses_last_stage:
        executor.combine(POINT, Y, SOLUTION)


def _measure_step(executor: Executor, controller: Controller) -> None:
    if controller.has_event:
        executor.measure_event(controller.stages - 1, POINT, EVENT_VALUE)
    if controller.adaptive:
        _set_tolerance(executor, POINT)
        _measure_combination(executor, ERROR, POINT, ERROR_SIZE)
        if controller.sample_count:
            executor.apply(formulas.difference, TEMP, POINT, Y, ZERO, ZERO)
            _measure(executor, TEMP, POINT, MOTION)
        if controller.tests_stiffness:
            _measure_combination(executor, LAST_SLOPES, POINT, SLOPE_SIZE)
            _measure_combination(executor, LAST_POINTS, POINT, STATE_SIZE)
    elif controller.checks_finiteness:
        executor.measure_largest(POINT, ERROR_SIZE)
    executor.synchronise()


def advance(executor: Executor, controller: Controller, limit: int) -> None:
    """Step until every row has ended, or `limit` steps are committed. A negative limit is none."""
    while controller.running and limit and not executor.should_stop():
        controller.propose()
        executor.begin_step()
        needs_first_slope = controller.needs_first_slope or controller.implicit
        take_stages(executor, controller, needs_first_slope, True, controller.inner_event_stage)
        _measure_step(executor, controller)
        if controller.accept_or_reject():
            executor.commit()
            if controller.reuses_last_stage:
                executor.copy(slope(0), slope(controller.stages - 1))
            limit -= 1
        else:
            executor.discard()
        if controller.advance():
            executor.retire()
