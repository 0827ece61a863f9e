"""The torch functions that fuse, each written in the builder's operations. Anything else stays on torch.

A rule takes the builder and then the function's own arguments, so an unknown keyword is refused.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnode.ode.fused import lookups, products, reductions
from nnode.ode.fused.builder import Builder, Unfusable
from nnode.ode.fused.ops import OPS

Rule = Callable[..., Any]

MOVES = set(
    """__getitem__ T mT t transpose permute movedim moveaxis swapaxes view view_as reshape reshape_as
    flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to broadcast_tensors repeat
    tile repeat_interleave cat concat concatenate stack hstack vstack column_stack dstack unbind split
    split_with_sizes chunk tensor_split hsplit narrow select index_select gather take flip fliplr flipud
    roll diagonal contiguous clone atleast_1d atleast_2d positive unfold""".split()
)
"""They only move elements about, so torch runs them on the codes."""
CASTS = {"to", "type", "type_as", "float", "double", "bool", "long", "int", "cpu", "as_tensor"}
_ALIASES = {
    "__radd__": "add", "__rmul__": "mul", "multiply": "mul", "subtract": "sub", "divide": "div",
    "true_divide": "div", "__truediv__": "div", "__itruediv__": "div_", "__idiv__": "div_",
    "__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__pow__": "pow", "__ipow__": "pow_",
    "__matmul__": "matmul", "__eq__": "eq", "__rdiv__": "__rtruediv__", "__rsub__": "rsub",
    "negative": "neg", "absolute": "abs", "clip": "clamp", "clip_": "clamp_", "arcsin": "asin",
    "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "arcsinh": "asinh", "arctanh": "atanh",
    "sgn": "sign", "special_expit": "sigmoid", "special_erf": "erf", "special_expm1": "expm1",
    "special_log1p": "log1p", "data": "detach", "__mod__": "remainder", "greater": "gt", "less": "lt",
    "__and__": "logical_and", "__or__": "logical_or", "__invert__": "logical_not",
    "_threshold": "threshold", "_pad": "pad",
}  # fmt: skip


def _scaled(b: Builder, x: Any, factor: Any) -> Any:
    return x if type(factor) in (int, float) and factor == 1 else b.apply("mul", x, factor)


def _power(b: Builder, x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent * 2 % 1 or not 0 < abs(exponent) <= 16:
        return b.apply("pow", x, exponent)
    if exponent < 0:
        return b.apply("div", 1, _power(b, x, -exponent))
    if exponent % 1:
        return b.apply("sqrt", x) if exponent == 0.5 else b.apply("pow", x, exponent)
    if exponent == 1:
        return x.clone()
    even = b.apply("square", _power(b, x, exponent // 2))
    return b.apply("mul", even, x) if exponent % 2 else even


def _clamp(b: Builder, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else b.apply("clamp_min", x, min)
    return x if max is None else b.apply("clamp_max", x, max)


def _hardtanh(b: Builder, x: Tensor, min_val: Any = -1, max_val: Any = 1) -> Tensor:
    below = b.apply("where", b.apply("ge", x, max_val), max_val, x)
    return b.apply("where", b.apply("le", x, min_val), min_val, below)


def _hardsigmoid(b: Builder, x: Tensor) -> Tensor:
    return b.apply("div", b.apply("add", _hardtanh(b, x, -3, 3), 3), 6)


def _softplus(b: Builder, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return _scaled(b, b.apply("softplus", _scaled(b, x, beta), threshold), 1 / beta)


def _gelu(b: Builder, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return b.apply("gelu", x)
    cubic = b.apply("add", x, b.apply("mul", _power(b, x, 3), 0.044715))
    return b.apply("mul", x, b.apply("sigmoid", b.apply("mul", cubic, 2 * math.sqrt(2 / math.pi))))


def _prelu(b: Builder, x: Tensor, weight: Tensor) -> Tensor:
    return b.apply("leaky_relu", x, weight.view(-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else weight.view(()))


def _glu(b: Builder, x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return b.apply("mul", value, b.apply("sigmoid", gate))


def _dropout(b: Builder, x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if training and p:
        raise Unfusable("it draws random numbers, in dropout")
    return x


def _filled(b: Builder, shape: Any, value: Any) -> Tensor:
    return b.lift(value).expand(shape).clone()


def _size(sizes: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return (
        keywords["size"] if "size" in keywords else sizes[0] if isinstance(sizes[0], tuple | list) else sizes
    )


def _set(b: Builder, x: Tensor, index: Any, value: Any) -> None:
    x[index] = b.lift(value).clone()


def _pad(b: Builder, x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    fill = int(b.lift(0 if value is None else value)) if mode == "constant" else None
    return torch.nn.functional.pad(x, pad, mode, fill)


def _diff(b: Builder, x: Tensor, dim: int = -1) -> Tensor:
    return b.apply("sub", x.narrow(dim, 1, x.shape[dim] - 1), x.narrow(dim, 0, x.shape[dim] - 1))


def _remainder(b: Builder, x: Any, other: Any) -> Tensor:
    rest = b.apply("fmod", x, other)
    opposed = b.apply("lt", b.apply("mul", b.apply("sign", rest), other), 0)
    return b.apply("where", opposed, b.apply("add", rest, other), rest)


def _op(name: str) -> Rule:
    return lambda b, *operands: b.apply(name, *operands)


def _same(b: Builder, x: Any, *_: Any, **__: Any) -> Tensor:
    """A cast. The result's dtype is checked for every rule."""
    return b.lift(x)


RULES: dict[str, Rule] = {
    **{name: _op(name) for name in OPS},
    **dict.fromkeys(CASTS, _same),
    **lookups.RULES,
    **products.RULES,
    **reductions.RULES,
    "add": lambda b, x, other, alpha=1: b.apply("add", x, _scaled(b, other, alpha)),
    "sub": lambda b, x, other, alpha=1: b.apply("sub", x, _scaled(b, other, alpha)),
    "rsub": lambda b, x, other: b.apply("sub", other, x),
    "__rtruediv__": lambda b, x, other: b.apply("div", other, x),
    "pow": _power,
    "__rpow__": lambda b, x, base: b.apply("pow", base, x),
    "reciprocal": lambda b, x: b.apply("div", 1, x),
    "rsqrt": lambda b, x: _power(b, x, -0.5),
    "remainder": _remainder,
    "addcmul": lambda b, x, p, q, value=1: b.apply("add", x, _scaled(b, b.apply("mul", p, q), value)),
    "addcdiv": lambda b, x, p, q, value=1: b.apply("add", x, _scaled(b, b.apply("div", p, q), value)),
    "lerp": lambda b, x, end, weight: b.apply("add", x, b.apply("mul", b.apply("sub", end, x), weight)),
    "hypot": lambda b, x, y: b.apply("sqrt", b.apply("add", b.apply("square", x), b.apply("square", y))),
    "diff": _diff,
    "log2": lambda b, x: b.apply("div", b.apply("log", x), math.log(2)),
    "log10": lambda b, x: b.apply("div", b.apply("log", x), math.log(10)),
    "exp2": lambda b, x: b.apply("pow", 2, x),
    "sinh": lambda b, x: _scaled(
        b, b.apply("sub", b.apply("expm1", x), b.apply("expm1", b.apply("neg", x))), 0.5
    ),
    "cosh": lambda b, x: _scaled(
        b, b.apply("add", b.apply("exp", x), b.apply("exp", b.apply("neg", x))), 0.5
    ),
    "clamp": _clamp,
    "clamp_min": lambda b, x, min: _clamp(b, x, min),
    "clamp_max": lambda b, x, max: _clamp(b, x, None, max),
    "masked_fill": lambda b, x, mask, value: b.apply("where", mask, value, x),
    "heaviside": lambda b, x, values: b.apply("where", b.apply("eq", x, 0), values, b.apply("gt", x, 0)),
    "isnan": lambda b, x: b.apply("ne", x, x),
    "logical_and": lambda b, x, y: b.apply("mul", b.apply("ne", x, 0), b.apply("ne", y, 0)),
    "logical_or": lambda b, x, y: b.apply("add", b.apply("ne", x, 0), b.apply("ne", y, 0)),
    "logical_not": lambda b, x: b.apply("eq", x, 0),
    # Activations.
    "leaky_relu": lambda b, x, negative_slope=0.01: b.apply("leaky_relu", x, negative_slope),
    "prelu": _prelu,
    "elu": lambda b, x, alpha=1: b.apply("elu", x, alpha),
    "celu": lambda b, x, alpha=1: b.apply("mul", b.apply("elu", b.apply("div", x, alpha), 1), alpha),
    "selu": lambda b, x: b.apply("mul", b.apply("elu", x, 1.6732632423543772), 1.0507009873554805),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda b, x: b.apply("mul", x, b.apply("tanh", _softplus(b, x, 1, math.inf))),
    "log_sigmoid": lambda b, x: _softplus(b, x, -1, math.inf),
    "hardtanh": _hardtanh,
    "relu6": lambda b, x: _hardtanh(b, x, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda b, x: b.apply("mul", x, _hardsigmoid(b, x)),
    "threshold": lambda b, x, threshold, value: b.apply("where", b.apply("le", x, threshold), value, x),
    "softsign": lambda b, x: b.apply("div", x, b.apply("add", b.apply("abs", x), 1)),
    "tanhshrink": lambda b, x: b.apply("sub", x, b.apply("tanh", x)),
    "glu": _glu,
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "alpha_dropout"), _dropout),
    # New tensors, and writing into them.
    **dict.fromkeys(("zeros", "empty"), lambda b, *size, **k: _filled(b, _size(size, k), 0)),
    **dict.fromkeys(("new_zeros", "new_empty"), lambda b, _, *size, **k: _filled(b, _size(size, k), 0)),
    **dict.fromkeys(("zeros_like", "empty_like", "zero"), lambda b, x, **_: _filled(b, x.shape, 0)),
    "new_ones": lambda b, _, *size, **k: _filled(b, _size(size, k), 1),
    "new_full": lambda b, _, size, fill_value, **k: _filled(b, size, fill_value),
    "ones_like": lambda b, x, **_: _filled(b, x.shape, 1),
    "full_like": lambda b, x, fill_value, **_: b.apply("detach", fill_value).expand(x.shape).clone(),
    "full": lambda b, size, fill_value, **_: b.apply("detach", fill_value).expand(size).clone(),
    "tensor": lambda b, data, **_: b.apply("detach", data),
    "fill": lambda b, x, value: _filled(b, x.shape, value),
    "copy": lambda b, x, source: source.expand(x.shape).clone(),
    "__setitem__": _set,
    "pad": _pad,
}


def rule_for(name: str) -> tuple[Rule | None, bool]:
    """The rule, and whether its result is written into its first argument."""
    name = _ALIASES.get(name, name)
    in_place = name.endswith("_") and not name.endswith("__")
    return RULES.get(name[:-1] if in_place else name), in_place
