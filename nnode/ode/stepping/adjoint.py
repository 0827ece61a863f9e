"""The reverse sweep through one step, with control of its error.

The gradient is the exact transpose of the steps taken, as long as that is accurate. It need not be: the
forward steps suit the solution, and a mode that is at rest has no error there however fast it is, while its
cotangent grows without bound in a step that is too long for it. So each pullback has an error estimate of its
own, and a step that fails the test is pulled back in substeps. The forward solve is the same with and without
gradients.
"""

from nnode.ode.stepping import formulas
from nnode.ode.stepping.clock import ERROR_SIZE, STATE_SIZE
from nnode.ode.stepping.controller import DERIVATIVE_SLACK, SUBSTEP_AIM, Controller
from nnode.ode.stepping.executor import SweepExecutor
from nnode.ode.stepping.scheme import (
    ATOL,
    BY_END,
    BY_START,
    COTANGENT,
    DIAGONAL,
    HAS_PHASE,
    NEW_COTANGENT,
    OVER_DIAGONAL,
    PHASE_LIMIT,
    PHASE_SLOPE,
    POINT,
    RESIDUAL,
    RTOL,
    TEMP,
    TEMP2,
    TEMP3,
    TOTAL,
    TRANSPOSED,
    TRANSPOSED_ERROR,
    ZERO,
    Y,
    point_cotangent,
)
from nnode.ode.stepping.stepper import take_stages

_TRUSTED_ESTIMATE = 0.5
"""The free estimate is within a small factor of the embedded pair's, so one below this passes unchecked."""
_BEYOND_CHANCE = 1e-3
"""An estimate below this is taken to be small for a reason."""
_SHORTEST_SUBSTEP = 2.0**-40
"""As a fraction of the step. If one so short fails, the derivative is singular, and no substep will do."""
_RELAXATIONS = 2
"""See `_discount_stiff_modes`."""
_HIGH_PASS_ORDER = 6
"""See `_lost_oscillation`. It exceeds the method's order, so that what a step resolves does not pass."""


def _pull_back_implicit_stage(executor: SweepExecutor, combination: int, stage: int, keep: bool) -> None:
    """Solve (I − h·γ·J)ᵀ·μ = ρ, where h·γ·ρ is the combination. The slope's cotangent is then κ = h·γ·μ.

    The point's cotangent Jᵀ·κ is taken from that equation, as μ − ρ. The product itself would multiply the
    rounding error of κ by h·‖J‖, and the first stage would then do so again.
    """
    executor.combine(TEMP2, ZERO, combination + OVER_DIAGONAL)
    executor.copy(TEMP, TEMP2)
    executor.solve(stage, TEMP, True)
    executor.apply(formulas.difference, point_cotangent(stage), TEMP, TEMP2, ZERO, ZERO)
    executor.combine(TEMP2, ZERO, DIAGONAL)
    executor.pull_back(TEMP3, stage, TEMP2, keep)  # for the parameters


def _pull_back_stages(executor: SweepExecutor, controller: Controller, combinations: int, keep: bool) -> None:
    for stage in range(controller.stages - 1, -1, -1):
        if controller.implicit and stage:
            _pull_back_implicit_stage(executor, combinations + stage, stage, keep)
        else:
            executor.combine(TEMP, ZERO, combinations + stage)
            executor.pull_back(point_cotangent(stage), stage, TEMP, keep)


def _discount_stiff_modes(executor: SweepExecutor) -> None:
    """Take out of the error in `TEMP` what only a disturbance in a stiff mode would meet.

    No such disturbance reaches a step, since the steps before it have damped it. So the error is pulled
    further back, through implicit Euler steps, which relax a disturbance onto the slow manifold and change a
    smooth one only in higher order. This is the transpose of the filter of Shampine and Baca (1984).
    """
    for _ in range(_RELAXATIONS):
        executor.solve(0, TEMP, True)
        executor.combine(TEMP2, ZERO, DIAGONAL)
        executor.pull_back(TEMP3, 0, TEMP2, False)  # for the parameters, which move that manifold


def _error_in_tolerances(executor: SweepExecutor, controller: Controller, fraction: float) -> float:
    """That of an error of the cotangent in `TEMP`, and of the gradient's terms as last measured."""
    executor.measure_largest(TEMP, ERROR_SIZE)
    executor.synchronise()
    return controller.cotangent_error(1.0, fraction)


def _lost_oscillation(executor: SweepExecutor, controller: Controller, fraction: float) -> float:
    """The part of the cotangent that an implicit step damps though the flow does not, in tolerances.

    An L-stable step damps every mode that is too fast for it, and `_discount_stiff_modes` forgives them all.
    That is wrong for an oscillation that hardly decays. So the fast part of the cotangent is picked out by
    the high-pass filter I − (I − h·γ·J)⁻ᵀ, and carried through the step by the exponential of the Jacobian.
    What is left of it then is lost in the step. Most steps have no fast part, and need no exponential.
    """
    last = controller.stages - 1
    executor.copy(TEMP, BY_END)
    for _ in range(_HIGH_PASS_ORDER):
        executor.copy(TEMP2, TEMP)
        executor.solve(last, TEMP2, True)
        executor.apply(formulas.difference, TEMP, TEMP, TEMP2, ZERO, ZERO)
    fast = _error_in_tolerances(executor, controller, fraction)
    if fast <= 1:
        return 0.0
    executor.propagate(last, TEMP)
    return min(fast, _error_in_tolerances(executor, controller, fraction))


def _embedded_error(executor: SweepExecutor, controller: Controller, fraction: float) -> float:
    """Pull the cotangent back through the embedded pair's error estimate, which gives that of the
    pullback."""
    is_damped = controller.implicit and not controller.starts_afresh
    if is_damped:
        executor.solve(controller.stages - 1, BY_START, True)
    _pull_back_stages(executor, controller, TRANSPOSED_ERROR, False)
    executor.combine(TEMP, ZERO, TOTAL)
    if is_damped:
        _discount_stiff_modes(executor)
    executor.measure_gradient_terms(False)
    error = _error_in_tolerances(executor, controller, fraction)
    if is_damped and error <= 1:
        return max(error, _lost_oscillation(executor, controller, fraction))
    return error


def _try_pullback(executor: SweepExecutor, controller: Controller, fraction: float) -> float:
    """Compute `NEW_COTANGENT` for the selected part of the step, and return its error in tolerances."""
    executor.load_cotangents()
    for stage in range(controller.stages if controller.implicit else 0):
        executor.factor(stage)
    _pull_back_stages(executor, controller, TRANSPOSED, True)
    executor.combine(NEW_COTANGENT, BY_START, TOTAL)
    if not controller.cotangent_rtol and not controller.cotangent_atol:
        return 0.0
    executor.measure_largest(BY_START, STATE_SIZE)
    if not controller.residual_power:
        return _embedded_error(executor, controller, fraction)
    # This estimate costs no evaluation. It is too large if the step has outputs within it.
    executor.combine(TEMP, ZERO, RESIDUAL)
    executor.measure_largest(TEMP, ERROR_SIZE)
    executor.measure_gradient_terms(True)
    executor.synchronise()
    estimate = controller.cotangent_error(controller.residual_power, fraction)
    # A step at rest may be far too long for either estimate. One of them may then be small by chance, but
    # hardly both.
    needs_both = controller.has_resting_row() and estimate > _BEYOND_CHANCE
    if not needs_both and estimate <= (_TRUSTED_ESTIMATE if fraction == 1 else SUBSTEP_AIM):
        return estimate
    error = _embedded_error(executor, controller, fraction)
    if needs_both and not controller.has_inner_output():
        return max(error, estimate / DERIVATIVE_SLACK)
    return error


def _find_rows_with_phase(executor: SweepExecutor, last_stage: int) -> None:
    """Set `PHASE_SLOPE` to the slope at the step's end, and `HAS_PHASE` to `formulas.phase_margin`.

    A slope is only known to within the tolerance divided by the step size. Near rest that is all there is to
    it, and to match its product with the cotangent would feed noise into the gradient.
    """
    executor.load_slope(PHASE_SLOPE, last_stage)
    executor.load_point(HAS_PHASE, last_stage)
    executor.apply(formulas.tolerance, HAS_PHASE, HAS_PHASE, HAS_PHASE, RTOL, ATOL)
    executor.apply(formulas.product_size, HAS_PHASE, HAS_PHASE, BY_END, ZERO, ZERO)
    executor.sum_features(HAS_PHASE)
    executor.copy(TEMP, PHASE_SLOPE)
    executor.combine(TEMP2, ZERO, DIAGONAL)
    executor.apply(formulas.product, TEMP, TEMP2, BY_END, ZERO, ZERO)
    executor.apply(formulas.product_size, TEMP2, TEMP2, BY_END, ZERO, ZERO)
    executor.sum_features(TEMP)
    executor.sum_features(TEMP2)
    executor.apply(formulas.phase_margin, HAS_PHASE, TEMP, TEMP2, HAS_PHASE, PHASE_LIMIT)


def _match_phase(executor: SweepExecutor, cotangent: int, stage: int, previous: int) -> None:
    """Rescale a cotangent so that its product with a stage's slope equals that of `previous` with
    `PHASE_SLOPE`.

    For a field that ignores t, that product is the gradient by a delay, which the flow conserves. A step
    conserves it only to within the tolerance of its terms, and in the jump of a relaxation oscillator those
    are a million times their sum. Uncorrected, that spoils the whole gradient. `PHASE_SLOPE` becomes the
    stage's.
    """
    executor.apply(formulas.product, TEMP, previous, PHASE_SLOPE, ZERO, ZERO)
    executor.load_slope(PHASE_SLOPE, stage)
    executor.combine(TEMP3, ZERO, DIAGONAL)  # the factor h leaves the rows alone that take no step
    executor.apply(formulas.product, TEMP, cotangent, PHASE_SLOPE, ZERO, ZERO)
    executor.combine(TEMP2, ZERO, DIAGONAL)
    executor.apply(formulas.difference, TEMP3, TEMP3, TEMP2, ZERO, ZERO)
    executor.sum_features(TEMP3)
    executor.apply(formulas.magnitude, TEMP, TEMP2, ZERO, ZERO, ZERO)
    executor.sum_features(TEMP)
    executor.apply(formulas.bounded_quotient, TEMP, TEMP3, TEMP, PHASE_LIMIT, HAS_PHASE)
    executor.apply(formulas.stretched, cotangent, cotangent, TEMP2, TEMP, ZERO)


def accept_pullback(executor: SweepExecutor, controller: Controller) -> None:
    """Make the last pullback count."""
    if controller.conserves_phase:
        _match_phase(executor, NEW_COTANGENT, 0, BY_END)
    executor.accumulate()
    executor.copy(COTANGENT, NEW_COTANGENT)
    controller.accept_terms()


def retake(executor: SweepExecutor, controller: Controller, low: float, high: float) -> None:
    """Take the part of the recorded step between two fractions of it as one step, and keep its stages.

    Its start comes from one step over the part before it, which is at least as accurate as the whole step
    was. So the substeps follow the solution that was returned, and need no memory.
    """
    executor.load_start()
    if low:
        controller.select(0.0, low)
        executor.begin_step()
        take_stages(executor, controller, 1, False, 0)
        executor.copy(Y, POINT)
    controller.select(low, high)
    executor.begin_step()
    take_stages(executor, controller, 1, True, 0)


def pull_back_whole_step(executor: SweepExecutor, controller: Controller) -> float:
    """Try the recorded step as it was taken.

    Returns the error in tolerances, for `Controller.first_substep`.
    """
    controller.select(0.0, 1.0)
    executor.begin_step()
    error = _try_pullback(executor, controller, 1.0)
    if controller.conserves_phase:
        _find_rows_with_phase(executor, controller.stages - 1)
    return error


def pull_back_substeps(executor: SweepExecutor, controller: Controller, size: float) -> bool:
    """Pull back through the recorded step from its end, in substeps of their own control.

    `size` is the first one's fraction of it. Returns False if it needs more than the budget of steps.
    """
    high, trials = 1.0, 0
    while high > 0 and not executor.should_stop():
        singular = size < _SHORTEST_SUBSTEP
        low = 0.0 if singular or size > 0.8 * high else high - size
        size = high - low
        retake(executor, controller, low, high)
        if controller.conserves_phase:  # the substep ends a little way from where the next begins
            _match_phase(executor, COTANGENT, controller.stages - 1, COTANGENT)
        error = _try_pullback(executor, controller, size)
        if error <= 1 or singular:
            accept_pullback(executor, controller)
            high = low
        if high:  # the last may be a mere sliver
            size = controller.next_substep(size, error)
        trials += 1
        if trials > controller.max_steps:
            return False
    return True
