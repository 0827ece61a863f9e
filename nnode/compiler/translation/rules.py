"""The ATen ops that compile, each written on `Symbolic` tensors. An op that is not here runs on torch.

A rule takes the op's own arguments, and serves all its overloads and its form in place. Where an op has a
kink, its rule must have torch's derivative there too.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from nnode.compiler.errors import Unsupported
from nnode.compiler.ir.ops import OPS
from nnode.compiler.translation import indexing, products, reductions
from nnode.compiler.translation.symbolic import Symbolic

Rule = Callable[..., Any]

MOVES = frozenset(
    """cat stack clone flip roll repeat rot90 tril triu diag_embed diagonal_backward select_backward
    slice_backward select_scatter slice_scatter diagonal_scatter unsafe_split unsafe_split_with_sizes
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    block_diag lift_fresh""".split()
)
"""They only rearrange numbers, or pad them with zeros, so torch runs them on the codes."""
FILLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"), lambda *_: 0),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor"), lambda *given: given[-1]),
    **dict.fromkeys(("copy", "_to_copy"), lambda x, source=None, *_: x if source is None else source),
}
"""Each gives what fills the result, which is then broadcast and converted to the result's dtype."""
DECOMPOSED = frozenset(
    """mish glu logit logaddexp lerp addcmul addcdiv deg2rad rad2deg
    trace linalg_cross arange eye silu_backward gelu_backward mish_backward glu_backward softplus_backward
    elu_backward leaky_relu_backward hardtanh_backward hardswish_backward hardsigmoid_backward
    _softmax_backward_data _log_softmax_backward_data _prelu_kernel_backward""".split()
)
"""These are translated from torch's own definition in simpler ops."""
EXACT_ON_INTEGERS = frozenset(
    """add sub rsub mul neg abs sign sum cumsum clamp clamp_min clamp_max where masked_fill maximum minimum
    max min remainder fmod floor_divide searchsorted bucketize""".split()
)
"""The ops whose result may be an integer, which a program holds as a real."""


def _is_one(factor: Any) -> bool:
    return not isinstance(factor, Symbolic) and factor == 1


def _scaled(x: Any, factor: Any) -> Any:
    return x if _is_one(factor) else x * factor


def _either(a: Any, b: Any) -> Symbolic:
    """The first of two operands as a `Symbolic`, given that one of them is."""
    return (a if isinstance(a, Symbolic) else b).builder.lift(a)


def _power(x: Any, exponent: Any) -> Symbolic:
    """Small whole exponents become products, which are faster and more accurate."""
    if isinstance(exponent, Symbolic) or exponent * 2 % 1 or not 0 < abs(exponent) <= 16:
        return _either(x, exponent).op("pow", exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent % 1:
        return x.op("sqrt") if exponent == 0.5 else x.op("pow", exponent)
    if exponent == 1:
        return x
    even = _power(x, exponent // 2).op("square")
    return even * x if exponent % 2 else even


def _remainder(x: Any, other: Any) -> Symbolic:
    rest = _either(x, other).op("fmod", other)
    return (rest.op("sign") * other < 0).where(rest + other, rest)


def _divide(x: Any, other: Any, rounding_mode: str | None = None) -> Symbolic:
    x = _either(x, other)
    if rounding_mode == "floor":
        return ((x - _remainder(x, other)) / other).op("round")
    return x / other if rounding_mode is None else (x / other).op("trunc")


@cache
def _slope_at_bound(bound_is_tensor: bool) -> float:
    """The derivative of torch's `clamp` exactly at a bound: 1, ½ or 0, depending on its version.

    States at rest lie exactly there, so the choice matters.
    """
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        bound: Any = torch.zeros(1) if bound_is_tensor else 0
        return torch.autograd.grad(x.clamp(min=bound), x)[0].item()


def _clamp(x: Symbolic, low: Any = None, high: Any = None, *, by_tensors: bool = False) -> Symbolic:
    slope = _slope_at_bound(by_tensors)
    for bound, clamp, extreme in ((low, "clamp_min", "maximum"), (high, "clamp_max", "minimum")):
        if bound is not None:
            # At a tie, the IR's clamps pass the gradient to their first operand, and its extremes share it.
            operands = (x, bound) if slope else (bound, x)
            x = x.builder.apply(extreme if slope == 0.5 else clamp, *operands)
    return x


def _hardtanh(x: Symbolic, low: Any = -1, high: Any = 1) -> Symbolic:
    return (x <= low).where(low, (x >= high).where(high, x))


def _hardsigmoid(x: Symbolic) -> Symbolic:
    return (_hardtanh(x, -3, 3) + 3) / 6


def _softplus(x: Symbolic, beta: float = 1, threshold: float = 20) -> Symbolic:
    return _scaled(_scaled(x, beta).op("softplus", threshold), 1 / beta)


def _elu(x: Symbolic, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Symbolic:
    if input_scale != 1:
        return (x > 0).where(x, alpha * (x * input_scale).op("expm1")) * scale
    return _scaled(x.op("elu", alpha), scale)


def _gelu(x: Symbolic, approximate: str = "none") -> Symbolic:
    if approximate == "none":
        return x.op("gelu")
    return x * ((x + 0.044715 * _power(x, 3)) * (2 * math.sqrt(2 / math.pi))).op("sigmoid")


def _pad(x: Symbolic, widths: Any, value: float = 0) -> Symbolic:
    fill = int(x.builder.lift(value).codes)
    return x.moved(lambda codes: torch.constant_pad_nd(codes, widths, fill))


def _round(x: Symbolic, decimals: int = 0) -> Symbolic:
    if decimals:
        raise Unsupported("it rounds to decimals")
    return x.op("round")


def _primitive(name: str) -> Rule:
    return lambda x, *others: x.op(name, *others)


def _both(a: Symbolic, b: Any) -> Symbolic:
    return a.ne(0) * _either(b, a).ne(0)


RULES: dict[str, Rule] = {
    **{name: _primitive(name) for name in OPS},
    **indexing.RULES,
    **products.RULES,
    **reductions.RULES,
    "add": lambda x, other, alpha=1: x + _scaled(other, alpha),
    "sub": lambda x, other, alpha=1: x - _scaled(other, alpha),
    "rsub": lambda x, other, alpha=1: other - _scaled(x, alpha),
    "mul": lambda x, other: x * other,
    "div": _divide,
    "floor_divide": lambda x, other: _divide(x, other, "floor"),
    "remainder": _remainder,
    "frac": lambda x: x - x.op("trunc"),
    "pow": _power,
    "sinh": lambda x: (x.op("expm1") - (-x).op("expm1")) / 2,
    "cosh": lambda x: (x.op("exp") + (-x).op("exp")) / 2,
    "exp2": lambda x: _power(2, x),
    "log2": lambda x: x.op("log") / math.log(2),
    "log10": lambda x: x.op("log") / math.log(10),
    "hypot": lambda a, b: (a.op("square") + b.op("square")).op("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.op("sqrt"),
    "sgn": _primitive("sign"),
    "round": _round,
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    **dict.fromkeys(("clamp.Tensor", "clamp_min.Tensor"), partial(_clamp, by_tensors=True)),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "clamp_max.Tensor": lambda x, high: _clamp(x, None, high, by_tensors=True),
    "constant_pad_nd": _pad,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "heaviside": lambda x, values: x.eq(0).where(values, x > 0),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.op("abs").eq(math.inf),
    # The translation allows the bitwise ops on booleans only, and turns a boolean result into 0 or 1.
    **dict.fromkeys(("logical_and", "bitwise_and"), _both),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: a.ne(0) + _either(b, a).ne(0)),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: a.ne(0).ne(_either(b, a).ne(0))),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: x.eq(0)),
    # Activations.
    "leaky_relu": lambda x, slope=0.01: x.op("leaky_relu", slope),
    "_prelu_kernel": _primitive("leaky_relu"),
    "elu": _elu,
    "celu": lambda x, alpha=1: _scaled(_scaled(x, 1 / alpha).op("elu", 1), alpha),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (_softplus(x, -1, math.inf), (-x.op("abs")).op("exp")),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "threshold": lambda x, threshold, value: (x <= threshold).where(value, x),
    # The commonest ops of a backward pass, for functions that call autograd themselves.
    "tanh_backward": lambda g, z: g * (1 - z.op("square")),
    "sigmoid_backward": lambda g, z: g * (z * (1 - z)),
    "log_sigmoid_backward": lambda g, x, buffer: g * (-x).op("sigmoid"),
    "threshold_backward": lambda g, x, threshold: (x <= threshold).where(0, g),
}
"""By the name of an op, or by that and the name of one overload."""
