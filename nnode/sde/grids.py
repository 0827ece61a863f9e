"""The times at which the steps of `sdeint` end."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import SolverError, UsageError
from nnode.ode.options import MAX_GRID
from nnode.ode.packing import members

_SAFETY, _MIN_SHRINKAGE, _MAX_GROWTH = 0.9, 0.2, 1.4
_REJECTION_EXPONENT, _INTEGRAL_EXPONENT, _PROPORTIONAL_EXPONENT = 1 / 1.5, 1 / 4.5, 0.13
"""A proportional-integral controller with torchsde's constants, so that both take the same steps."""
_TINY = 1e-7


def fixed_grid(start: np.floating, end: np.floating, dt: float, accumulates: bool) -> np.ndarray:
    """Steps of size dt, and a last one that is cut short, in float64.

    With `accumulates`, each time is the one before plus dt, rounded to the dtype of `start`, as in torchsde.
    A Brownian motion moves by the square root of such a rounding error, so only then do both see the same
    one.
    """
    steps = (float(end) - float(start)) / dt
    if not steps <= MAX_GRID:
        raise UsageError(f"dt={dt:g} would take more than {MAX_GRID:,} steps.")
    if accumulates:
        terms = np.full(math.ceil(1.1 * steps) + 2, dt, start.dtype)
        terms[0] = start
        times = terms.cumsum()
        # Where dt is near the spacing of the dtype's numbers, the sums are useless.
        if times[-1] >= end and (times < end).sum() > 0.9 * steps:
            return np.append(times[times < end], end).astype(np.float64)
    rounding = 2 * np.finfo(start.dtype).eps * max(abs(float(start)), abs(float(end))) / dt
    count = max(math.ceil(steps - min(rounding, 0.5)), 1)
    return np.append(float(start) + dt * np.arange(count), float(end))


def _error_ratio(coarse: Tensor, fine: Tensor, rtol: float, atol: float) -> float:
    allowed = (rtol * torch.maximum(coarse.abs(), fine.abs()) + atol).clamp(min=_TINY)
    return max(((coarse - fine) / allowed).square().mean().sqrt().item(), _TINY)


def adaptive_grid(
    step: Callable[[Any, Any, Any], Any],
    state: Any,
    span: tuple[np.floating, np.floating],
    dt: float,
    dt_min: float,
    tolerances: tuple[float, float],
) -> np.ndarray:
    """Choose steps by comparing each with two half steps. Returns the ends of the half steps, in float64.

    Args:
        step: `step(ta, tb, state)` gives the state at tb.
        state: That at the start. If it is a tuple, the error is that of its first member.
        span: The start and the end.
        dt: The first step to try.
        dt_min: A step of this size is accepted whatever its error.
        tolerances: rtol and atol.
    """
    (t, end), previous = span, None
    times = [t]
    while t < end:
        later = min(t + dt, end)
        middle = (t + later) / 2
        if not t < middle < later:
            if later < end:
                raise SolverError(f"At t = {t:g}, the step {dt:g} is too short for the dtype of ts.")
            times[-1] = end  # only a rounding error is left
            break
        coarse, fine = step(t, later, state), step(middle, later, step(t, middle, state))
        error = _error_ratio(members(coarse)[0], members(fine)[0], *tolerances)
        if math.isnan(error):
            raise SolverError(f"The solution is not finite after t = {t:g}.")
        ratio = _SAFETY / error
        previous = previous or ratio
        if error > 1:
            dt *= max(ratio**_REJECTION_EXPONENT, _MIN_SHRINKAGE)
        else:
            factor = ratio**_INTEGRAL_EXPONENT * (ratio / previous) ** _PROPORTIONAL_EXPONENT
            dt, previous = dt * min(max(factor, 1), _MAX_GROWTH), ratio
        if dt < dt_min:
            warnings.warn("The step size has reached dt_min, so the tolerance is not met.", stacklevel=2)
            dt, previous = dt_min, None
        if error <= 1 or dt <= dt_min:
            times += [middle, later]
            t, state = later, fine
    return np.array(times, np.float64)
