"""Levenberg-Marquardt: solve (JᵀJ + λI)δ = −Jᵀr, with λ steered by the gain ratio as in Nielsen (1999).

A step that lowers the loss by less than predicted is corrected for the curvature of the valley, as in
geodesic acceleration (Transtrum and Sethna 2012). What the linear model missed at the trial point stands in
for the second derivative of the residuals.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nnode.leastsq.normal import NormalEquations

MAX_TRIALS = 10
"""Trial k multiplies the damping by 2ᵏ, so ten of them raise it by 2⁵⁵, the whole range of float64."""
INITIAL_DAMPING, MIN_DAMPING = 1e-3, 1e-16
"""Relative to the largest curvature."""
GOOD_GAIN = 0.9
"""A step that achieves this part of its predicted decrease needs no correction."""
MAX_CORRECTIONS, MIN_CORRECTION_GAIN = 5, 0.03
"""Corrections go on while each lowers the loss by this part."""
MAX_CORRECTION = 0.5
"""The longest correction, as a part of the step. Beyond it the second-order expansion does not hold."""


def levenberg_marquardt_step(
    equations: NormalEquations,
    loss: float,
    loss_after: Callable[[Tensor], float],
    damping: float = math.nan,
    *,
    project_residuals: Callable[[], Tensor] | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, float] | None:
    """Find a step that lowers the loss, raising the damping until one does.

    Args:
        equations: The normal equations at the present weights θ.
        loss: The loss at θ.
        loss_after: Gives the loss at θ + δ for a step δ [weights], or infinity if it cannot be computed.
        damping: What the previous step returned. The default, NaN, starts from `INITIAL_DAMPING`.
        project_residuals: Gives J(θ)ᵀr(θ + δ) [weights] for the δ that `loss_after` last received.
            The default, None, turns geodesic acceleration off.
        dtype: The precision of the loss. No decrease below its rounding error is sought.

    Returns:
        The step [weights] and the damping for the next call, or None if no step lowers the loss.
    """
    if not (scale := equations.largest_curvature):
        return None
    initial = equations.initial_damping or INITIAL_DAMPING
    damping = initial * scale if math.isnan(damping) else max(damping, MIN_DAMPING * scale)
    for trial in range(1, MAX_TRIALS + 1):
        while (definite := equations.factor(damping)) and _exceeds_limit(equations):
            damping *= 2
        if definite:
            step = -equations.solve(equations.gradient)
            predicted = step.dot(damping * step - equations.gradient).item()
            if predicted <= torch.finfo(dtype).eps * loss and trial > 1:
                break
            reached = loss_after(equations.to_weights(step))
            if project_residuals and -math.inf < loss - reached < GOOD_GAIN * predicted:
                step, reached = _accelerate(equations, step, reached, damping, loss_after, project_residuals)
            if (decrease := loss - reached) > 0:
                gain = decrease / max(predicted, decrease)
                return equations.to_weights(step), damping * max(1 / 3, 1 - (2 * gain - 1) ** 3)
        damping *= 2**trial
    return None


def _exceeds_limit(equations: NormalEquations) -> bool:
    """Whether the step at the damping that was last factored leaves the trust region."""
    limit = equations.max_step
    return limit is not None and bool(
        (equations.to_weights(equations.solve(equations.gradient)).abs() > limit).any()
    )


def _accelerate(
    equations: NormalEquations,
    step: Tensor,
    loss: float,
    damping: float,
    loss_after: Callable[[Tensor], float],
    project_residuals: Callable[[], Tensor],
) -> tuple[Tensor, float]:
    """Correct the step just tried for as long as that lowers its `loss`. Return both, corrected."""
    longest = MAX_CORRECTION * step.norm()
    for _ in range(MAX_CORRECTIONS):
        # The right-hand side is Jᵀ(r(θ + δ) − r − Jδ), in which Jᵀ(r + Jδ) = −λδ.
        correction = -equations.solve(equations.from_weights(project_residuals()) + damping * step)
        if not correction.norm() <= longest:
            break
        corrected, before = loss_after(equations.to_weights(step + correction)), loss
        if corrected < loss:
            step, loss = step + correction, corrected
        if corrected > (1 - MIN_CORRECTION_GAIN) * before:
            break
    return step, loss
