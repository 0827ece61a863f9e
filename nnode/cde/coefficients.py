"""From samples x [..., length, channels], with NaN where one is missing, to the coefficients of a path.

A cubic's coefficients are [..., length − 1, 4·channels]: for each interval, the value, the slope, the second
derivative and half of the third at its start. All channels and records are computed at once, gaps or not.
"""

import warnings

import torch
from torch import Tensor

from nnode.errors import UsageError


class MissingTime(UsageError, AssertionError):
    """The time channel of a rectilinear path has a gap. torchcde's callers expect an `AssertionError`."""


def default_times(length: int, like: Tensor) -> Tensor:
    """0, 1, 2, ..., in the dtype and on the device of `like`."""
    return torch.arange(length, dtype=like.dtype, device=like.device)


def _checked_times(x: Tensor, t: Tensor | None) -> Tensor:
    """The times as a column [length, 1]."""
    if not x.is_floating_point() or x.ndim < 2 or x.shape[-2] < 2:
        found = f"{x.dtype} {list(x.shape)}"
        raise UsageError(f"x must be real numbers [..., length, channels] of length 2 or more, not {found}.")
    t = default_times(x.shape[-2], x) if t is None else t
    if t.shape != x.shape[-2:-1] or not (t.is_floating_point() and t.diff().gt(0).all()):
        raise UsageError(f"t must be {x.shape[-2]} real times that increase, one for each sample of x.")
    return t.to(x)[:, None]


def _neighbours(known: Tensor) -> tuple[Tensor, Tensor]:
    """For each sample, the index of the last known one, or -1, and of the next, or the length."""
    length = known.shape[-2]
    indices = torch.arange(length, device=known.device)[:, None]
    before = torch.where(known, indices, -1).cummax(-2).values
    return before, torch.where(known, indices, length).flip(-2).cummin(-2).values.flip(-2)


def _extended(x: Tensor) -> Tensor:
    """x with each channel's first and last value repeated out to the ends, or 0 if it has none."""
    length, (before, after) = x.shape[-2], _neighbours(~x.isnan())
    indices = torch.arange(length, device=x.device)[:, None]
    source = torch.where(before < 0, after, torch.where(after == length, before, indices))
    return torch.where(source == length, 0, x.gather(-2, source.clamp(max=length - 1)))


def _rectilinear(x: Tensor, time_channel: int) -> Tensor:
    """Each sample becomes two: time moves first, while the other channels hold their last value."""
    if not isinstance(time_channel, int) or not 0 <= time_channel < x.shape[-1]:
        raise UsageError(f"rectilinear must be the index of the time channel, below {x.shape[-1]}.")
    if x[..., time_channel].isnan().any():
        raise MissingTime(
            "The time channel has missing values. Pad a short record by repeating its last time."
        )
    if x[..., 0, :].isnan().any():
        warnings.warn("Some channels begin with a gap, which their first later value fills.", stacklevel=3)
    held = x.gather(-2, _neighbours(~x.isnan())[0].clamp(min=0)).repeat_interleave(2, -2)
    is_time = torch.arange(x.shape[-1], device=x.device) == time_channel
    return torch.where(is_time, held[..., 1:, :], held[..., :-1, :])


def linear_interpolation_coeffs(x: Tensor, t: Tensor | None = None, rectilinear: int | None = None) -> Tensor:
    """The coefficients for `LinearInterpolation`, which are x with its gaps filled in linearly.

    Args:
        x: [..., length, channels], with NaN for missing values.
        t: [length], the increasing times. Default 0, 1, 2, ...
        rectilinear: The index of a channel that holds time. The path then never looks ahead: it moves in time
            and in the other channels by turns, and has 2·length − 1 samples. Default None.
    """
    if rectilinear is not None:
        x = _rectilinear(x, rectilinear)
    times = _checked_times(x, t)[:, 0]
    if not x.isnan().any():
        return x
    x = _extended(x)
    before, after = _neighbours(~x.isnan())
    gap = torch.where(after > before, times[after] - times[before], 1)
    return x.gather(-2, before).lerp(x.gather(-2, after), (times[:, None] - times[before]) / gap)


def _hermite(
    value: Tensor, secant: Tensor, first: Tensor, last: Tensor, h: Tensor, offset: Tensor | float = 0
) -> Tensor:
    """The coefficients, at `offset` into an interval of length h, of the cubic with these end slopes."""
    quadratic, cubic = (3 * secant - 2 * first - last) / h, (first + last - 2 * secant) / (h * h)
    parts = [
        value + offset * (first + offset * (quadratic + offset * cubic)),
        first + offset * (2 * quadratic + 3 * offset * cubic),
        2 * quadratic + 6 * offset * cubic,
        3 * cubic,
    ]
    return torch.cat(parts, -1)


def hermite_cubic_coefficients_with_backward_differences(x: Tensor, t: Tensor | None = None) -> Tensor:
    """The coefficients for `CubicSpline` whose slope at each sample is that of the line from the one before.

    Args:
        x: [..., length, channels], with NaN for missing values, which are filled in linearly.
        t: [length], the increasing times. Default 0, 1, 2, ...
    """
    h, x = _checked_times(x, t).diff(dim=0), linear_interpolation_coeffs(x, t)
    secant = x.diff(dim=-2) / h
    first = torch.cat([secant[..., :1, :], secant[..., :-1, :]], -2)
    return _hermite(x[..., :-1, :], secant, first, secant, h)


def _solve_tridiagonal(coupling: Tensor, diagonal: Tensor, right: Tensor) -> Tensor:
    """Solve symmetric, diagonally dominant systems along the second last axis, by cyclic reduction.

    `coupling` joins each unknown to the next, and is 0 for the last. Each round removes the odd unknowns, so
    it takes log₂ n rounds, where elimination in order would take n.
    """
    length = right.shape[-2]
    if length == 1:
        return right / diagonal
    if length % 2:
        padding = (0, 0, 0, 1)
        coupling, right = (torch.nn.functional.pad(x, padding) for x in (coupling, right))
        diagonal = torch.nn.functional.pad(diagonal, padding, value=1)
    to_odd, to_even = coupling[..., ::2, :], coupling[..., 1::2, :]
    pivot, odd_right = diagonal[..., 1::2, :], right[..., 1::2, :]
    # The last coupling is 0, so what `roll` carries round adds nothing.
    even = _solve_tridiagonal(
        -to_odd * to_even / pivot,
        diagonal[..., ::2, :] - to_odd * to_odd / pivot - (to_even * to_even / pivot).roll(1, -2),
        right[..., ::2, :] - to_odd * odd_right / pivot - (to_even * odd_right / pivot).roll(1, -2),
    )
    odd = (odd_right - to_odd * even - to_even * even.roll(-1, -2)) / pivot
    return torch.stack([even, odd], -2).flatten(-3, -2)[..., :length, :]


def _natural_cubic(x: Tensor, times: Tensor) -> Tensor:
    """The natural spline through each channel's known samples, which include its first and its last."""
    known = ~x.isnan()
    # Move each channel's known samples to its front. The equations for the rest then say that they are 0.
    order = (~known).to(torch.uint8).argsort(dim=-2, stable=True)
    ranks = known.cumsum(-2) - 1
    has_next = torch.arange(len(times), device=x.device)[:, None] < ranks[..., -1:, :]
    values, knots = x.where(known, 0).gather(-2, order), times[:, 0][order]
    h = torch.where(has_next, knots.roll(-1, -2) - knots, 1)
    secant, coupling = (values.roll(-1, -2) - values) / h, has_next / h
    # The second derivative is continuous at each knot, and 0 at both ends.
    diagonal, right = 2 * (coupling + coupling.roll(1, -2)), 3 * secant * coupling
    slopes = _solve_tridiagonal(coupling, diagonal.where(diagonal > 0, 1), right + right.roll(1, -2))
    value, secant, first, last, h, start = (
        part.gather(-2, ranks[..., :-1, :])
        for part in (values, secant, slopes, slopes.roll(-1, -2), h, knots)
    )
    return _hermite(value, secant, first, last, h, times[:-1] - start)


def natural_cubic_coeffs(x: Tensor, t: Tensor | None = None) -> Tensor:
    """The coefficients for `CubicSpline` of the natural cubic spline through the samples.

    Args:
        x: [..., length, channels], with NaN for missing values. Before a channel's first value and after its
            last, each sample takes that value.
        t: [length], the increasing times. Default 0, 1, 2, ...
    """
    times = _checked_times(x, t)
    return _natural_cubic(_extended(x), times)


def natural_cubic_spline_coeffs(x: Tensor, t: Tensor | None = None) -> Tensor:
    """As `natural_cubic_coeffs`, but beyond a channel's values only the outermost sample is filled in."""
    times, filled = _checked_times(x, t), _extended(x)
    return _natural_cubic(torch.cat([filled[..., :1, :], x[..., 1:-1, :], filled[..., -1:, :]], -2), times)
