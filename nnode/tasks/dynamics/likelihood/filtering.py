"""The continuous-discrete extended Kalman filter: m' = f(m) and P' = JP + PJᵀ + ggᵀ between observations.

The filter linearises the system at its own latest estimate, which makes it sequential. Here all intervals are
instead solved at once from a guess of those estimates, the resulting linear model is filtered, and its means
become the next guess. The fixed point is the sequential filter. Each pass makes at least one more point
exact, and a few passes usually settle all of them. States are scaled, as in `System`.

In shapes, a *row* is one member of the batch, a window under one setting of the weights. A *point* is one of
its times, and the *cells* of a point are its replicates × outputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnode.tasks.dynamics.likelihood.kalman import kalman_filter
from nnode.tasks.dynamics.likelihood.variability import Variability
from nnode.tasks.dynamics.simulation import RowWeights, first_state, integrate, observe_rows, window_features
from nnode.tasks.dynamics.systems.base import BlackBox, Field, System, Weights
from nnode.tasks.dynamics.windows import Windows

STATE_STEP = 1e-6
"""The forward difference that gives Jacobians in the state. It keeps a state of 0 from turning negative."""
BLACK_BOX_STEP = 1e-3
"""The same for a black box's field. That Jacobian is itself differentiated, and with a smaller step the
solver's error control for gradients fails on the rounding error."""
DIFFUSE_VARIANCE = 1e4
"""The prior variance of a state that is observed at the first point, where that observation is to decide."""
MIN_NOISE = 1e-20
"""Relative to an output's variance. It keeps an exact observation of a known state from dividing by zero."""
MAX_PASSES, TOLERANCE = 60, 1e-8
"""A row fails unless, within so many passes, one moves no mean by more than this, or than the
solver's tolerance."""


class Filtered(NamedTuple):
    """The result of the filter. It is NaN from where a row fails."""

    mean: Tensor
    """[points, rows, states], given the observations up to each point."""
    covariance: Tensor
    """[points, rows, states, states]"""
    residual: Tensor
    """[points, rows, cells]: each observation less its prediction from all earlier ones."""
    variance: Tensor
    """[points, rows, cells], of that residual. It is 0 where an observation only sets the start."""


def _moment_field(field: Field, diffusion: Field, axes: list[Tensor], matrices: int, step: float) -> Field:
    """Return the field of the mean, the covariance and, if `matrices` is 2, the transition matrix.

    Each matrix is stored column by column. Elementwise operations on those columns fuse.
    `axes` are the unit vectors of the state, and `step` is the forward difference for the Jacobian.
    """
    size = len(axes)
    width = size * (1 + matrices * size)

    def rates(z: Tensor) -> Tensor:
        mean, *columns = z[:, :width].split(size, 1)
        features = [z[:, width:]] if z.shape[1] > width else []
        here = torch.cat([mean, *features], 1)
        rate, intensity = field(here), diffusion(here).square()
        jacobian = [(field(torch.cat([mean + step * axis, *features], 1)) - rate) / step for axis in axes]
        changes: list[Any] = [
            sum(jacobian[j] * column[:, j : j + 1] for j in range(size)) for column in columns
        ]
        for k in range(size):
            transposed = sum(columns[j] * jacobian[j][:, k : k + 1] for j in range(size))
            changes[k] = changes[k] + transposed + intensity * axes[k]
        return torch.cat([rate, *changes], 1)

    return rates


def propagate(
    system: System,
    w: Weights,
    start: tuple[Tensor, ...],
    time: Tensor,
    signal: Tensor,
    doses: Tensor,
) -> tuple[Tensor, ...]:
    """Carry the moments of the state through `time` [points, rows], with no observation.

    Args:
        system: The equations.
        w: Their weights.
        start: The mean [rows, states], the covariance [rows, states, states] and perhaps a transition matrix.
        time: NaN past a row's end.
        signal: [points, rows, features].
        doses: [points, rows, impulses]. Those at the first time are part of `start` already.

    Returns:
        The members of `start` at each time, with a first axis of points.
    """
    mean, *matrices = start
    size, axes = system.size, list(torch.eye(system.size).to(mean))
    x = torch.cat([mean, *(matrix.mT.flatten(1) for matrix in matrices)], 1)
    jumps = None
    if system.data.impulses:
        jumps = torch.nn.functional.pad(system.jump(w, doses), (0, x.shape[1] - size))
    finite = x.isfinite().all(1, keepdim=True)
    step = BLACK_BOX_STEP if isinstance(system, BlackBox) else STATE_STEP
    field = _moment_field(system.field(w), system.diffusion(w), axes, len(matrices), step)
    states = integrate(system, field, x.where(finite, 0.0), time, signal, jumps)[0].where(finite, torch.nan)
    return states[..., :size], *states[..., size:].unflatten(2, (-1, size, size)).mT.unbind(2)


def linearised(
    system: System, variability: Variability, w: Weights, states: Tensor, signal: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the transformed outputs at `states` [points, rows, states], and their Jacobian in those."""

    def observe(x: Tensor) -> Tensor:
        return variability.transform(observe_rows(system, w, x, signal))

    outputs = observe(states)
    moved = [observe(states + STATE_STEP * axis) for axis in torch.eye(states.shape[-1]).to(states)]
    return outputs, (torch.stack(moved, -1) - outputs[..., None]) / STATE_STEP


def prior(system: System, w: Weights, windows: Windows, signal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first state's mean and covariance, and a mask [rows, outputs] of the outputs that set it.

    The mean is [rows, states], and the covariance [rows, states, states] is diagonal. A state that an
    `initial` formula gives has variance 0. Any other has variance 1 in scaled units, or `DIFFUSE_VARIANCE` if
    it is observed at the first point. The likelihood is then conditional on that observation.
    """
    first, free = windows.outputs[0, :, 0], system.fitted_entries(windows)
    variance, sets_start = free.to(first), torch.zeros_like(first, dtype=torch.bool)
    for state, output in system.measured.items():
        sets_start[:, output] = free[:, state] & ~first[:, output].isnan()
        variance[sets_start[:, output], state] = DIFFUSE_VARIANCE
    return (
        first_state(system, w, windows, system.states_from(first), signal),
        variance.diag_embed(),
        sets_start,
    )


def extended_filter(
    system: System, variability: Variability, windows: Windows, w: RowWeights, log_noise: Tensor
) -> Filtered:
    """Filter each window, under its own weights `w` and noise `log_noise` [rows, components]."""
    signal, replicates = window_features(system, windows), windows.outputs.shape[2]
    observed = variability.transform(windows.outputs).flatten(2)
    seen, ends = ~observed.isnan(), windows.inside[1:]
    first, first_covariance, sets_start = prior(system, w, windows, signal)
    least_noise = MIN_NOISE * system.constant(system.scales.outputs.scale).square()

    # Each interval between two points is one row of a single solve.
    time, inputs, doses = (
        torch.stack([part[:-1][ends], part[1:][ends]]) for part in (windows.time, signal, windows.doses)
    )
    by_interval = w.take(ends.nonzero()[:, 1])
    identity = torch.eye(system.size).to(first).expand(len(by_interval.values), -1, -1)
    guess = _first_guess(system, windows, first)
    for _ in range(MAX_PASSES):
        predicted, transition = guess.clone(), guess.new_zeros(*guess.shape, system.size)
        process = torch.zeros_like(transition)
        predicted[0], process[0] = first, first_covariance
        if ends.any():
            moments = propagate(
                system, by_interval, (guess[:-1][ends], 0 * identity, identity), time, inputs, doses
            )
            predicted[1:][ends], process[1:][ends], transition[1:][ends] = (part[1] for part in moments)
        outputs, sensor = linearised(system, variability, w, predicted, signal)
        noise = (
            (variability.variance(outputs, log_noise) + least_noise)
            .tile(replicates)
            .where(seen, 1.0)
            .diag_embed()
        )
        sensor = sensor.tile(replicates, 1).where(seen[..., None], 0.0)
        error = (observed - outputs.tile(replicates)).where(seen, 0.0)[..., None]

        # The linear model is that of the state's distance from the guess.
        offset = (predicted - guess)[..., None]
        shift, covariance = kalman_filter(transition, offset, process, sensor, error + sensor @ offset, noise)
        mean = guess + shift[..., 0]
        settled = shift.nan_to_num(0.0).abs().amax((0, 2, 3)) < max(
            TOLERANCE, system.options.get("rtol", 0.0)
        )
        if settled.all():
            break
        guess = mean.where(mean.isfinite(), guess)

    before = transition @ covariance.roll(1, 0).nan_to_num(0.0) @ transition.mT + process
    error = error - sensor @ transition @ shift.roll(1, 0).nan_to_num(0.0)
    # Cholesky's factor takes the observations of one point in turn, each given those before it.
    factor, indefinite = torch.linalg.cholesky_ex(sensor @ before @ sensor.mT + noise)
    deviation = factor.diagonal(dim1=2, dim2=3)
    residual = torch.linalg.solve_triangular(factor, error, upper=False)[..., 0] * deviation
    failed = (~settled | (indefinite > 0) | mean.isnan().any(2))[..., None]
    variance = deviation.square().masked_fill(failed, torch.nan)
    # An exact observation of a start that is known exactly says nothing either.
    exact = variance[0] <= 2 * least_noise.tile(replicates)
    exact[:, : sets_start.shape[1]] |= sets_start
    residual[0][exact], variance[0][exact] = 0.0, 0.0
    return Filtered(mean.masked_fill(failed, torch.nan), covariance, residual, variance)


def _first_guess(system: System, windows: Windows, first: Tensor) -> Tensor:
    """Return [points, rows, states]: each measured state's latest observation, and otherwise `first`."""
    guess, point = first.repeat(len(windows.time), 1, 1), torch.arange(len(windows.time), device=first.device)
    offset, factor = system.units()
    for state, output in system.measured.items():
        values = (windows.outputs[:, :, 0, output] - offset[state]) / factor[state]
        values = values.gather(0, (point[:, None] * ~values.isnan()).cummax(0).values)
        guess[..., state] = values.where(~values.isnan(), first[:, state])
    return guess
