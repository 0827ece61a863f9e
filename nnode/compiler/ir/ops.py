"""The elementwise ops. Each states its value and its partial derivatives once, for both modes of autodiff.

The operands are `a`, `b` and `c`, and the value is `z`. A derivative names those that it needs as its
parameters, and only these are kept for the reverse pass. It follows torch at kinks and ties. Booleans are the
numbers 0 and 1.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nnode.compiler.backend import elementary as fn
from nnode.compiler.native.vectors import Value

Formula = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    value: Formula
    partials: tuple[Formula | int | None, ...]
    """By each operand: a formula, the constant 1 or -1, or None where no gradient passes."""
    smooth: bool = True
    """False if the first or the second derivative jumps somewhere."""

    def needs(self, operand: int) -> list[int]:
        """What the partial derivative by `operand` reads, as positions in (z, a, b, c)."""
        partial = self.partials[operand]
        return (
            ["zabc".index(name) for name in inspect.signature(partial).parameters]
            if callable(partial)
            else []
        )


def _smooth(value: Formula, *partials: Formula | int | None) -> Op:
    return Op(value, partials)


def _kinked(value: Formula, *partials: Formula | int | None) -> Op:
    return Op(value, partials, smooth=False)


def _sign(a: Value) -> Value:
    return (a > 0).select(1, (a < 0).select(-1, 0))


def _is_nan(a: Value) -> Value:
    return a.compare("ne", a)


def _tie_share(loses: Value, a: Value, b: Value) -> Value:
    return loses.select(0, a.compare("eq", b).select(0.5, 1))


def _sqrt(a: Value) -> Value:
    return a.call("sqrt")


def _normal_cdf(a: Value) -> Value:
    return 0.5 + 0.5 * fn.erf(a * math.sqrt(0.5))


def _silu_derivative(a: Value) -> Value:
    gate = fn.sigmoid(a)
    return gate * (1 + a * (1 - gate))


def _comparison(name: str) -> Op:
    return _kinked(lambda a, b: a.compare(name, b).select(1, 0), None, None)


OPS: dict[str, Op] = {
    "add": _smooth(lambda a, b: a + b, 1, 1),
    "sub": _smooth(lambda a, b: a - b, 1, -1),
    "mul": _smooth(lambda a, b: a * b, lambda b: b, lambda a: a),
    "div": _smooth(lambda a, b: a / b, lambda b: 1 / b, lambda z, b: -z / b),
    "pow": _smooth(
        fn.power,
        lambda a, b: b.compare("eq", 0).select(0, b * fn.power(a, b - 1)),
        lambda z, a, b: (a.compare("eq", 0) & (b >= 0)).select(0, z * fn.log(a)),
    ),
    "neg": _smooth(lambda a: -a, -1),
    "square": _smooth(lambda a: a * a, lambda a: 2 * a),
    "sqrt": _smooth(_sqrt, lambda z: 0.5 / z),
    "exp": _smooth(fn.exp, lambda z: z),
    "expm1": _smooth(fn.expm1, lambda z: z + 1),
    "log": _smooth(fn.log, lambda a: 1 / a),
    "log1p": _smooth(fn.log1p, lambda a: 1 / (a + 1)),
    "sin": _smooth(fn.sin, lambda a: fn.cos(a)),
    "cos": _smooth(fn.cos, lambda a: -fn.sin(a)),
    "tan": _smooth(lambda a: fn.sin(a) / fn.cos(a), lambda z: 1 + z * z),
    "asin": _smooth(lambda a: a.lanewise("asin"), lambda a: 1 / _sqrt(1 - a * a)),
    "acos": _smooth(lambda a: a.lanewise("acos"), lambda a: -1 / _sqrt(1 - a * a)),
    "atan": _smooth(lambda a: a.lanewise("atan"), lambda a: 1 / (1 + a * a)),
    "asinh": _smooth(lambda a: a.lanewise("asinh"), lambda a: 1 / _sqrt(1 + a * a)),
    "atanh": _smooth(lambda a: a.lanewise("atanh"), lambda a: 1 / (1 - a * a)),
    "atan2": _smooth(
        lambda a, b: a.lanewise("atan2", b),
        lambda a, b: b / (a * a + b * b),
        lambda a, b: -a / (a * a + b * b),
    ),
    "erf": _smooth(fn.erf, lambda a: 2 / math.sqrt(math.pi) * fn.exp(-a * a)),
    "tanh": _smooth(fn.tanh, lambda z: 1 - z * z),
    "sigmoid": _smooth(fn.sigmoid, lambda z: z * (1 - z)),
    "silu": _smooth(lambda a: a / (1 + fn.exp(-a)), _silu_derivative),
    "gelu": _smooth(
        lambda a: a * _normal_cdf(a),
        lambda a: _normal_cdf(a) + a * fn.exp(-0.5 * a * a) / math.sqrt(2 * math.pi),
    ),
    # b is the threshold above which torch takes the function to be linear.
    "softplus": _smooth(
        lambda a, b: (a > b).select(a, fn.softplus(a)), lambda a, b: (a > b).select(1, fn.sigmoid(a)), None
    ),
    "round_to_float32": _smooth(Value.rounded_to_float32, 1),
    "abs": _kinked(abs, _sign),
    "relu": _kinked(lambda a: (a < 0).select(0, a), lambda z: (z <= 0).select(0, 1)),
    "leaky_relu": _kinked(
        lambda a, b: (a > 0).select(a, a * b),
        lambda a, b: (a > 0).select(1, b),
        lambda a: (a > 0).select(0, a),
    ),
    "elu": _kinked(
        lambda a, b: (a > 0).select(a, b * fn.expm1(a)), lambda z, a, b: (a > 0).select(1, z + b), None
    ),
    "fmod": _kinked(lambda a, b: a.lanewise("fmod", b), 1, lambda z, a, b: (z - a) / b),
    "maximum": _kinked(
        lambda a, b: ((a > b) | _is_nan(a)).select(a, b),
        lambda a, b: _tie_share(a < b, a, b),
        lambda a, b: _tie_share(a > b, a, b),
    ),
    "minimum": _kinked(
        lambda a, b: ((a < b) | _is_nan(a)).select(a, b),
        lambda a, b: _tie_share(a > b, a, b),
        lambda a, b: _tie_share(a < b, a, b),
    ),
    "clamp_min": _kinked(
        lambda a, b: ((a < b) | _is_nan(b)).select(b, a),
        lambda a, b: (a >= b).select(1, 0),
        lambda a, b: (a < b).select(1, 0),
    ),
    "clamp_max": _kinked(
        lambda a, b: ((a > b) | _is_nan(b)).select(b, a),
        lambda a, b: (a <= b).select(1, 0),
        lambda a, b: (a > b).select(1, 0),
    ),
    "where": _kinked(lambda a, b, c: (a > 0).select(b, c), None, lambda a: a, lambda a: 1 - a),
    "sign": _kinked(_sign, None),
    "floor": _kinked(lambda a: a.call("floor"), None),
    "ceil": _kinked(lambda a: a.call("ceil"), None),
    "trunc": _kinked(lambda a: a.call("trunc"), None),
    "round": _kinked(lambda a: a.call("rint"), None),
    **{name: _comparison(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}
