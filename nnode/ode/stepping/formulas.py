"""Elementwise formulas. Compiled code applies them to numbers, and the torch executor to tensors and arrays.

Those that `Executor.apply` takes have four operands, of which they may ignore some.
"""

from typing import Any

import torch


def maximum(a: Any, b: Any) -> Any:
    return torch.maximum(a, b)


maximum.scalar_form = max  # type: ignore[attr-defined]


def tolerance(start: Any, end: Any, rtol: Any, atol: Any) -> Any:
    """The error that a step between two states may have."""
    return maximum(abs(start), abs(end)) * rtol + atol


def error_ratio(error: Any, allowed: Any, end: Any, _: Any) -> Any:
    """The error in units of the tolerance. It is NaN where the step's end is not finite."""
    return error / allowed + (end - end)


def total(a: Any, b: Any, _: Any, __: Any) -> Any:
    return a + b


def difference(a: Any, b: Any, _: Any, __: Any) -> Any:
    return a - b


def product(a: Any, b: Any, _: Any, __: Any) -> Any:
    return a * b


def magnitude(a: Any, _: Any, __: Any, ___: Any) -> Any:
    return abs(a)


def product_size(a: Any, b: Any, _: Any, __: Any) -> Any:
    return abs(a * b)


def phase_margin(product: Any, size: Any, noise: Any, limit: Any) -> Any:
    """Positive if a step's motion is accurate enough to correct the cotangent by.

    `product` is that of the motion with the cotangent, and `size` the sum of its terms' magnitudes. `noise`
    is that sum with the tolerance in place of the motion. The relative noise must be below the `limit` of a
    correction. Where the terms nearly cancel, the gradient is lost without one, so a hundred times more will
    do.
    """
    return size * limit * (1 + 99 * (10 * abs(product) < size)) - noise


def bounded_quotient(a: Any, b: Any, limit: Any, applies: Any) -> Any:
    """a / b where `applies` is positive and its size is below the limit, and else 0. b is not negative."""
    within = (abs(a) < limit * b) * (applies > 0)
    return within * a / (b + (b == 0))


def stretched(x: Any, direction: Any, change: Any, _: Any) -> Any:
    """x, larger by the factor 1 + change where `direction` is positive, and smaller where it is negative."""
    return x + x * change * ((direction > 0) * 1 - (direction < 0) * 1)


def dense_basis(x: Any, h: Any, power: int, derivative: int) -> Any:
    """The weight of a step's coefficient of x^power, in the solution or one of its derivatives by time.

    `x` is the output's place in the step as a fraction, and `h` the signed step size.
    """
    weight = 0.0 * x + 1.0
    for n in range(derivative):
        weight = weight * (power - n) / h
    for _ in range(power - derivative):
        weight = weight * x
    return weight


def path_basis(elapsed: Any, power: int) -> Any:
    """The weight of a path's coefficient of that power, at the time `elapsed` since its piece began."""
    return dense_basis(elapsed, 1.0, power, 0)
