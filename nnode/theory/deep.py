"""Yarotsky's deep ReLU networks for squares, products and polynomials, of depth O(log 1/ε)."""

from collections.abc import Sequence
from math import ceil, inf, log2

import numpy as np
import torch
from numpy.polynomial import Polynomial

from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.theory.approximation import (
    EPSILON,
    Approximation,
    checked_error,
    checked_interval,
    grid,
    measured,
)
from nnode.theory.calculus import compose, linear_combination, pad, parallel
from nnode.theory.layers import relu_network

MAX_LEVELS = 23
"""A level is a hidden layer of the squaring network. With 23 the error is 16 times float64's precision."""
MAX_DEGREE = 100


def _square_error(levels: int) -> float:
    """Return the supremum error of `_square(levels)` on [0, 1]."""
    return 2.0 ** (-2 * levels - 2)


def _levels_for(error: float, scale: float = 1.0, rounding: float = 0.0) -> int:
    """Return the fewest levels m with scale·2^(−2m−2) + rounding ≤ error."""
    least = scale * _square_error(MAX_LEVELS) + rounding
    if checked_error(error) < least:
        raise ModelError(f"An error of {error:g} is too small to build: float64 holds this to {least:.2g}.")
    if scale / 4 + rounding <= error:
        return 0
    return min(ceil((log2(scale) - log2(error - rounding)) / 2 - 1), MAX_LEVELS)


def _square(levels: int) -> MLP:
    """Return x − Σₛ gₛ(x)/4ˢ, where gₛ is the hat function composed with itself s times.

    Three units of each layer compute the next gₛ, and the fourth holds the sum so far.
    """
    if levels == 0:
        return relu_network(([[1.0]], [0.0]))
    hat, biases = [2.0, -4.0, 2.0, 0.0], [0.0, -0.5, -1.0, 0.0]
    sums = [[-2 / 4**s, 4 / 4**s, -2 / 4**s, 1.0] for s in range(1, levels + 1)]
    middle = [([hat, hat, hat, total], biases) for total in sums[:-1]]
    return relu_network(([[1.0]] * 4, biases), *middle, ([sums[-1]], [0.0]))


def square(error: float | None = None, *, levels: int | None = None) -> Approximation:
    """Return a ReLU network of width 4 for x² on [0, 1]. Give exactly one of the two arguments.

    Args:
        error: the largest error allowed.
        levels: the number m of hidden layers, from 0 to 23. The supremum error is exactly 2^(−2m−2).
    """
    if levels is None and error is not None:
        levels = _levels_for(error)
    elif levels is None or error is not None:
        raise ModelError("Give either an error or a number of levels.")
    if not isinstance(levels, int | np.integer) or not 0 <= levels <= MAX_LEVELS:
        raise ModelError(
            f"levels must be a whole number, 0 to {MAX_LEVELS}. Past that the error is too small for float64."
        )
    # The error peaks in the middle of every piece.
    x = torch.cat([grid(0, 1, 4097), grid(0, 2.0**-levels, 3)])
    return measured(_square(levels), x[:, None], x**2, _square_error(levels))


def _affine(*rows: Sequence[float], bias: float = 0.0) -> MLP:
    """Return the affine map whose matrix has these rows, with the same `bias` on each output."""
    return relu_network((rows, [bias] * len(rows)))


def _product(levels: int) -> MLP:
    """Return the network for xy = |(x + y)/2|² − |(x − y)/2|² on [−1, 1]².

    Both squares are overestimated, so the error of their difference is at most that of one.
    """
    halves = [[0.5, 0.5], [-0.5, -0.5], [0.5, -0.5], [-0.5, 0.5]]
    absolute = relu_network((halves, [0.0] * 4), ([[1, 1, 0, 0], [0, 0, 1, 1]], [0.0] * 2))
    return compose(linear_combination([_square(levels)] * 2, [1, -1], shared_input=False), absolute)


def product(error: float, radius: float = 1.0) -> Approximation:
    """Return a ReLU network of width 8 within `error` of (x, y) ↦ xy on [−radius, radius]²."""
    if not 1e-100 < radius < 1e100:
        raise ModelError(f"The radius must lie between 1e-100 and 1e100, not {radius}.")
    scale = radius**2
    rounding = 32 * EPSILON * scale
    levels = _levels_for(error, scale, rounding)
    network = compose(_affine([scale]), _product(levels), _affine([1 / radius, 0], [0, 1 / radius]))
    x = torch.cartesian_prod(grid(-radius, radius, 101), grid(-radius, radius, 103))
    return measured(network, x, x.prod(1), scale * _square_error(levels) + rounding)


def polynomial(
    coefficients: Sequence[float], error: float, interval: Sequence[float] = (0.0, 1.0)
) -> Approximation:
    """Return a ReLU network of width 12 for a polynomial, with one product for each power past the first.

    Args:
        coefficients: those of 1, x, x², ..., up to degree 100.
        error: the largest error allowed on the interval.
        interval: its two ends, (0, 1) by default.
    """
    (low, high), given = checked_interval(interval), np.asarray(coefficients, dtype=float)
    if given.ndim != 1 or not 1 <= len(given) <= MAX_DEGREE + 1 or not np.isfinite(given).all():
        raise ModelError(f"A polynomial is 1 to {MAX_DEGREE + 1} finite coefficients, the constant first.")
    middle, radius = (low + high) / 2, (high - low) / 2
    # In u = (x − middle)/radius every power stays within [−1, 1], where the product is good.
    constant, linear, *higher = [*map(float, Polynomial(given)(Polynomial([middle, radius])).coef), 0.0]
    higher = higher[:-1]
    # The power uᵏ⁺¹ has passed through k products, so it has up to k times the error of one.
    scale = sum(products * abs(a) for products, a in enumerate(higher, start=1))
    size = float(Polynomial(np.abs(given))(max(abs(low), abs(high))))
    rounding = 32 * EPSILON * (len(given) * size + scale)
    if not rounding < inf:
        raise ModelError("The polynomial overflows float64 on this interval.")
    levels = _levels_for(error, scale, rounding)

    # The state is (u, the latest power, the sum so far).
    multiply = compose(_product(levels), _affine([1, 0, 0], [0, 1, 0]))
    carry_u, carry_sum = (pad(_affine(row), multiply.depth) for row in ([1, 0, 0], [0, 0, 1]))
    next_power = parallel([carry_u, multiply, carry_sum])
    chain = [_affine([1 / radius], bias=-middle / radius), _affine([1], [1], [linear])]
    for a in higher:
        chain += [next_power, _affine([1, 0, 0], [0, 1, 0], [0, a, 1])]
    network = compose(_affine([0, 0, 1], bias=constant), *reversed(chain))
    x = grid(low, high, 4001)
    y = torch.from_numpy(Polynomial(given)(x.numpy()))
    return measured(network, x[:, None], y, scale * _square_error(levels) + rounding)
