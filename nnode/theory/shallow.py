"""Networks with one hidden layer that approximate a given function."""

from collections.abc import Sequence
from math import ceil, inf, log, sqrt

import numpy as np
import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP, Activation
from nnode.nn.activations import ActivationLike
from nnode.theory.approximation import (
    EPSILON,
    Approximation,
    Function,
    checked_error,
    checked_interval,
    grid,
    measured,
    values_of,
)

MAX_UNITS = 100_000
MAX_SAMPLED_UNITS = 4096
_SAMPLES = 2**18 + 1
"""The grid points on which a function's slope and curvature are estimated."""


def _interpolant(knots: Tensor, values: Tensor) -> MLP:
    """Return the ReLU network that interpolates linearly: each knot's unit adds the change of slope there."""
    slopes = values.diff() / knots.diff()
    slope_changes = slopes.diff(prepend=slopes.new_zeros(1))
    return MLP.from_weights(
        [torch.ones_like(slope_changes)[:, None], slope_changes[None]], [-knots[:-1], values[:1]], "relu"
    )


def _staircase(knots: Tensor, values: Tensor) -> MLP:
    """Return the sigmoid network in which a steep unit between each two knots adds the function's rise.

    The output is the mean of f at the knot nearest to x + ξ, for logistic noise ξ. At steepness c the mean of
    |ξ| is 2·ln 2/c, which is h/10 here, so the error is at most Lip·(h/2 + h/10).
    """
    middles = (knots[:-1] + knots[1:]) / 2
    steepness = torch.full_like(middles, 20 * log(2) / (knots[1] - knots[0]).item())
    return MLP.from_weights(
        [steepness[:, None], values.diff()[None]], [-steepness * middles, values[:1]], "sigmoid"
    )


def approximate(
    function: Function,
    error: float,
    interval: Sequence[float] = (0.0, 1.0),
    *,
    activation: str = "relu",
    lipschitz: float | None = None,
    curvature: float | None = None,
) -> Approximation:
    """Return a network with one hidden layer that is within `error` of `function` on all of `interval`.

    With pieces of length h, the error bound for `relu` is the lesser of h²·curvature/8 and lipschitz·h/2. For
    `sigmoid` it is 0.6·lipschitz·h. If no constant that applies is given, both are estimated from
    262,145 samples, which can miss a narrower feature. More than 100,000 units raise `ModelError`.

    Args:
        function: a function of one variable, written with torch, NumPy or `math`.
        error: the largest error allowed.
        interval: its two ends, (0, 1) by default.
        activation: `"relu"`, the default, interpolates linearly. `"sigmoid"` builds a smoothed staircase.
        lipschitz: an upper bound on |f'|.
        curvature: an upper bound on |f''|. Only `relu` uses it.
    """
    (low, high), error = checked_interval(interval), checked_error(error)
    if activation not in ("relu", "sigmoid"):
        raise ModelError(
            f"The constructions are for relu and sigmoid, not {activation}. Try sample_features."
        )
    if not all(0 <= constant < inf for constant in (lipschitz, curvature) if constant is not None):
        raise ModelError(
            "lipschitz and curvature bound absolute values, so they must be finite and not negative."
        )
    length, x = high - low, grid(low, high, _SAMPLES)
    y = values_of(function, x)
    is_relu = activation == "relu"
    estimated = lipschitz is None and (curvature is None or not is_relu)
    if estimated:
        # A finite difference is the derivative's mean between samples, so 1% is added to cover its peak.
        lipschitz, curvature = (
            1.01 * y.diff(n=order).abs().max().item() / (length / (_SAMPLES - 1)) ** order for order in (1, 2)
        )
    # At n pieces the error is at most first/n, and at most second/n².
    first = inf if lipschitz is None else (0.5 if is_relu else 0.6) * lipschitz * length
    second = inf if curvature is None or not is_relu else curvature * length**2 / 8

    steepest = y.diff().abs().max().item() * (_SAMPLES - 1) / length
    # Rounding of the values, and of the knots times the slope, with a margin for the sum over the units.
    rounding = 64 * EPSILON * (y.abs().max().item() + steepest * max(abs(low), abs(high)))
    if error <= 2 * rounding:
        raise ModelError(
            f"An error of {error:g} is too small to build: rounding alone may reach {rounding:.1g}."
        )
    needed = min(first / (error - rounding), sqrt(second / (error - rounding)))
    if needed > MAX_UNITS:
        raise ModelError(
            f"An error of {error:g} is too small to build: it needs {needed:,.0f} units, and the limit is "
            f"{MAX_UNITS:,}. Allow a larger error. "
            "If the function jumps, no network comes within half the jump."
        )
    units = max(ceil(needed), 1)
    bound = min(first / units, second / units**2) + rounding
    knots = grid(low, high, units + 1)
    values = values_of(function, knots)
    network = _interpolant(knots, values) if is_relu else _staircase(knots, values)

    # Evaluating the network at every sample would take minutes. Take evenly spaced ones, and those at which
    # linear interpolation is worst.
    interpolation_error = (y - torch.from_numpy(np.interp(x, knots, values))).abs()
    stride = max(15, units // 200) | 1  # odd, so that it does not fall on the knots of a power of two
    checked = torch.cat([torch.arange(0, _SAMPLES, stride), interpolation_error.topk(32).indices])
    result = measured(network, x[checked, None], y[checked], bound, estimated)
    if result.error > bound:
        cause = "rougher than its samples showed" if estimated else "rougher than lipschitz or curvature says"
        raise ModelError(
            f"The error is {result.error:.3g}, above the bound {bound:.3g}: the function is {cause}."
        )
    return result


def sample_features(
    function: Function,
    domain: Sequence[Sequence[float]],
    units: int,
    *,
    activation: ActivationLike = "tanh",
    seed: int = 0,
) -> Approximation:
    """Return a random-feature network, with one hidden layer, for a function of several variables.

    Each hidden unit has a random direction and is centred on a random point. Least squares gives the output
    weights, and held-out points choose among three scales of the hidden ones. There is no error bound; the
    error is measured on 10,000 new points.

    Args:
        function: takes [points, inputs], or an argument for each input.
        domain: a (low, high) interval for each input.
        units: the number of hidden units, at most 4,096.
        activation: theirs, `"tanh"` by default.
        seed: for the units and the points, 0 by default.
    """
    if not len(domain) or not 1 <= units <= MAX_SAMPLED_UNITS:
        raise ModelError(f"This takes one interval or more and 1 to {MAX_SAMPLED_UNITS} units, not {units}.")
    low, high = torch.tensor([checked_interval(side) for side in domain], dtype=torch.float64).T
    generator, phi = torch.Generator().manual_seed(seed), Activation(activation)

    def points(count: int) -> Tensor:
        return low + (high - low) * torch.rand(count, len(low), generator=generator, dtype=torch.float64)

    directions = torch.randn(units, len(low), generator=generator, dtype=torch.float64)
    weight = 2 * directions / directions.norm(dim=1, keepdim=True) / (high - low)
    bias = -(weight * points(units)).sum(1)
    x, held_out, fresh = points(max(2000, 6 * units)), points(2000), points(10_000)
    y, held_out_y = values_of(function, x), values_of(function, held_out)

    def fitted(steepness: float) -> MLP:
        hidden = phi(steepness * (x @ weight.T + bias))
        design = torch.column_stack([hidden, torch.ones_like(y)])
        outer = torch.linalg.lstsq(design, y[:, None], rcond=1e-12, driver="gelsd").solution.T
        return MLP.from_weights([steepness * weight, outer[:, :-1]], [steepness * bias, outer[:, -1]], phi)

    candidates = [fitted(steepness) for steepness in (0.5, 1.5, 5.0)]
    best = min(candidates, key=lambda network: measured(network, held_out, held_out_y, None).rmse)
    return measured(best, fresh, values_of(function, fresh), None)
