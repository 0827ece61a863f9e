"""The elementwise ops of a program. Each has its value, and its derivative by each operand.

A derivative takes the value z and then the operands, and follows torch at kinks and ties. None means zero.
"""

import math
from collections.abc import Callable
from typing import Any

from nnode.ode.fused import elementary as fn
from nnode.ode.native.vectors import Value

Rule = Callable[..., Any]


def _op(name: str, x: Any, *others: Any) -> Any:
    """Another op of the table. A derivative is taken of vectors, and of the symbols of `pullback`."""
    return OPS[name][0](x, *others) if isinstance(x, Value) else x.named(name, x, *others)  # type: ignore[misc]


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, 0))


def _is_nan(x: Value) -> Value:
    return x.compare("ne", x)


def _share(loses: Value, a: Value, b: Value) -> Value:
    return loses.select(0, a.compare("eq", b).select(0.5, 1))


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * _op("erf", x * math.sqrt(0.5))


def _silu_slope(_: Value, x: Value) -> Value:
    gate = _op("sigmoid", x)
    return gate * (1 + x * (1 - gate))


def _comparison(name: str) -> tuple[Rule, None, None]:
    return lambda a, b: a.compare(name, b).select(1, 0), None, None


OPS: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda a, b: a + b, lambda *_: 1, lambda *_: 1),
    "sub": (lambda a, b: a - b, lambda *_: 1, lambda *_: -1),
    "mul": (lambda a, b: a * b, lambda z, a, b: b, lambda z, a, b: a),
    "div": (lambda a, b: a / b, lambda z, a, b: 1 / b, lambda z, a, b: -z / b),
    "pow": (
        fn.power,
        lambda z, a, b: b.compare("eq", 0).select(0, b * _op("pow", a, b - 1)),
        lambda z, a, b: (a.compare("eq", 0) & (b >= 0)).select(0, z * _op("log", a)),
    ),
    "neg": (lambda x: -x, lambda *_: -1),
    "abs": (abs, lambda z, x: _sign(x)),
    "square": (lambda x: x * x, lambda z, x: 2 * x),
    "sqrt": (lambda x: x.call("sqrt"), lambda z, x: 0.5 / z),
    "exp": (fn.exp, lambda z, x: z),
    "expm1": (fn.expm1, lambda z, x: z + 1),
    "log": (fn.log, lambda z, x: 1 / x),
    "log1p": (fn.log1p, lambda z, x: 1 / (x + 1)),
    "sin": (fn.sin, lambda z, x: _op("cos", x)),
    "cos": (fn.cos, lambda z, x: -_op("sin", x)),
    "tan": (lambda x: fn.sin(x) / fn.cos(x), lambda z, x: 1 + z * z),
    "asin": (lambda x: x.each("asin"), lambda z, x: 1 / _op("sqrt", 1 - x * x)),
    "acos": (lambda x: x.each("acos"), lambda z, x: -1 / _op("sqrt", 1 - x * x)),
    "atan": (lambda x: x.each("atan"), lambda z, x: 1 / (1 + x * x)),
    "asinh": (lambda x: x.each("asinh"), lambda z, x: 1 / _op("sqrt", 1 + x * x)),
    "atanh": (lambda x: x.each("atanh"), lambda z, x: 1 / (1 - x * x)),
    "atan2": (
        lambda a, b: a.each("atan2", b),
        lambda z, a, b: b / (a * a + b * b),
        lambda z, a, b: -a / (a * a + b * b),
    ),
    "fmod": (lambda a, b: a.each("fmod", b), lambda *_: 1, lambda z, a, b: (z - a) / b),
    "erf": (fn.erf, lambda z, x: 2 / math.sqrt(math.pi) * _op("exp", -x * x)),
    "tanh": (fn.tanh, lambda z, x: 1 - z * z),
    "sigmoid": (fn.sigmoid, lambda z, x: z * (1 - z)),
    "silu": (lambda x: x / (1 + fn.exp(-x)), _silu_slope),
    "gelu": (
        lambda x: x * _normal_cdf(x),
        lambda z, x: _normal_cdf(x) + x * _op("exp", -0.5 * x * x) / math.sqrt(2 * math.pi),
    ),
    "relu": (lambda x: (x < 0).select(0, x), lambda z, x: (x <= 0).select(0, 1)),
    "leaky_relu": (
        lambda x, slope: (x > 0).select(x, x * slope),
        lambda z, x, slope: (x > 0).select(1, slope),
        lambda z, x, slope: (x > 0).select(0, x),
    ),
    "elu": (
        lambda x, alpha: (x > 0).select(x, alpha * fn.expm1(x)),
        lambda z, x, alpha: (x > 0).select(1, alpha * _op("exp", x)),
        None,
    ),
    "softplus": (
        lambda x, threshold: (x > threshold).select(x, fn.softplus(x)),
        lambda z, x, threshold: (x > threshold).select(1, _op("sigmoid", x)),
        None,
    ),
    "maximum": (
        lambda a, b: ((a > b) | _is_nan(a)).select(a, b),
        lambda z, a, b: _share(a < b, a, b),
        lambda z, a, b: _share(a > b, a, b),
    ),
    "minimum": (
        lambda a, b: ((a < b) | _is_nan(a)).select(a, b),
        lambda z, a, b: _share(a > b, a, b),
        lambda z, a, b: _share(a < b, a, b),
    ),
    "clamp_min": (
        lambda x, low: ((x < low) | _is_nan(low)).select(low, x),
        lambda z, x, low: (x >= low).select(1, 0),
        lambda z, x, low: (x < low).select(1, 0),
    ),
    "clamp_max": (
        lambda x, high: ((x > high) | _is_nan(high)).select(high, x),
        lambda z, x, high: (x <= high).select(1, 0),
        lambda z, x, high: (x > high).select(1, 0),
    ),
    "where": (
        lambda mask, a, b: (mask > 0).select(a, b),
        None,
        lambda z, mask, a, b: mask,
        lambda z, mask, a, b: 1 - mask,
    ),
    "detach": (lambda x: x, None),
    "sign": (_sign, None),
    "floor": (lambda x: x.call("floor"), None),
    "ceil": (lambda x: x.call("ceil"), None),
    "trunc": (lambda x: x.call("trunc"), None),
    "round": (lambda x: x.call("rint"), None),
    **{name: _comparison(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}
OPCODES = {name: code for code, name in enumerate(OPS)}
GATHER, LINEAR = len(OPS), len(OPS) + 1
