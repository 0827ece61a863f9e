"""Rules for sums, extremes, norms and normalisations."""

import math
from collections.abc import Callable
from typing import Any

import torch

from nnode.compiler.errors import MixesRows, Unsupported
from nnode.compiler.translation.symbolic import Symbolic

Rule = Callable[..., Any]


def _joined(parts: list[Symbolic]) -> Symbolic:
    return Symbolic(parts[0].builder, torch.cat([part.codes for part in parts], -1))


def _folded(op: str, x: Symbolic) -> Symbolic:
    """Combine all numbers along the last axis with a binary op, by halves."""
    while (half := x.shape[-1] // 2) > 0:
        x = _joined([x[..., :half].op(op, x[..., half : 2 * half]), x[..., 2 * half :]])
    return x[..., 0]


def _extreme(op: str) -> Rule:
    def reduce(x: Symbolic) -> Symbolic:
        """Ties share the gradient evenly. A NaN, which equals nothing, gives 0/0."""
        ties = x.eq(_folded(op, x.detached())[..., None])
        return ties.where(x, 0).sum(-1) / ties.sum(-1)

    return lambda x, dim=None, keepdim=False: x.reduced(reduce, dim, keepdim)


def _position_of_extreme(op: str) -> Rule:
    """`argmax` and `argmin`. As in torch, the first of equal numbers wins, and so does the first NaN."""

    def reduce(x: Symbolic) -> Symbolic:
        is_extreme = x.eq(_folded(op, x)[..., None]) + x.ne(x)
        return _folded("minimum", is_extreme.where(x.builder.arange(x.shape[-1]), math.inf))

    return lambda x, dim=None, keepdim=False: x.detached().reduced(reduce, dim, keepdim)


def _first_extreme(op: str) -> Rule:
    """`max` and `min`. Along an axis, the whole gradient goes to the first of equal numbers."""

    def reduce(x: Symbolic) -> Symbolic:
        best = x[..., 0]
        for n in range(1, x.shape[-1]):
            wins = (x[..., n] > best if op == "maximum" else x[..., n] < best) + x[..., n].ne(x[..., n])
            best = wins.where(x[..., n], best)
        return best

    def rule(x: Symbolic, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return _extreme(op)(x)
        return x.reduced(reduce, dim, keepdim), _position_of_extreme(op)(x, dim, keepdim)

    return rule


def _cumulative(op: str) -> Rule:
    def rule(x: Symbolic, dim: int, dtype: Any = None) -> Symbolic:
        x, shift = x.moved(lambda codes: codes.movedim(dim, -1)), 1
        while shift < x.shape[-1]:
            x = _joined([x[..., :shift], x[..., shift:].op(op, x[..., :-shift])])
            shift = 2 * shift
        return x.moved(lambda codes: codes.movedim(-1, dim))

    return rule


def _root(x: Symbolic) -> Symbolic:
    """Like torch's norms, it has a zero gradient at zero."""
    return x.eq(0).where(0, x.op("sqrt"))


def _variance(x: Symbolic, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Symbolic:
    squares = (x - x.mean(dim, True)).op("square").sum(dim, keepdim)
    return squares / (x.codes.numel() // squares.codes.numel() - (1 if correction is None else correction))


def _vector_norm(
    x: Symbolic, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Symbolic:
    if order == 2:
        return _root(x.op("square").sum(dim, keepdim))
    if order == 1:
        return x.op("abs").sum(dim, keepdim)
    if order == math.inf:
        return _extreme("maximum")(x.op("abs"), dim, keepdim)
    raise Unsupported(f"it takes a norm of order {order}")


def _shift(x: Symbolic, dim: Any) -> Symbolic:
    """What to subtract before exp, so that nothing overflows: the largest number, if that is finite."""
    largest = x.detached().reduced(lambda each: _folded("maximum", each), dim, True)
    return (largest.op("abs") < math.inf).where(largest, 0)


def _softmax(x: Symbolic, dim: int, half_to_float: Any = False) -> Symbolic:
    powers = (x - _shift(x, dim)).op("exp")
    return powers / powers.sum(dim, True)


def _log_softmax(x: Symbolic, dim: int, half_to_float: bool = False) -> Symbolic:
    shifted = x - _shift(x, dim)
    return shifted - shifted.op("exp").sum(dim, True).op("log")


def _logsumexp(x: Symbolic, dim: Any, keepdim: bool = False) -> Symbolic:
    shift = _shift(x, dim)
    return (shift + (x - shift).op("exp").sum(dim, True).op("log")).sum(dim, keepdim)


def _standardised(x: Symbolic, dim: Any, eps: float) -> tuple[Symbolic, Symbolic, Symbolic]:
    """x with zero mean and unit variance, and the mean and the reciprocal deviation that it had."""
    mean = x.mean(dim, True)
    centred = x - mean
    reciprocal = 1 / (centred.op("square").mean(dim, True) + eps).op("sqrt")
    return centred * reciprocal, mean, reciprocal


def _affine(x: Symbolic, weight: Any, bias: Any, trailing_axes: int = 0) -> Symbolic:
    index = (..., *[None] * trailing_axes)
    x = x if weight is None else x * weight[index]
    return x if bias is None else x + bias[index]


def _layer_norm(x: Symbolic, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    result, mean, reciprocal = _standardised(x, range(-len(shape), 0), eps)
    return _affine(result, weight, bias), mean, reciprocal


def _layer_norm_backward(
    g: Symbolic,
    x: Symbolic,
    shape: Any,
    mean: Symbolic,
    reciprocal: Symbolic,
    weight: Any,
    bias: Any,
    wanted: Any,
) -> Any:
    """Return the gradient by x.

    `reciprocal` arrives as a constant, but second derivatives need its dependence on x. So it is
    rewritten as 1/√(variance + eps), which has the same value.
    """
    axes = range(-len(shape), 0)
    centred = x - x.mean(axes, True)
    variance = centred.op("square").mean(axes, True)
    reciprocal = reciprocal / (1 + reciprocal.op("square") * (variance - variance.detached())).op("sqrt")
    standard, g = centred * reciprocal, _affine(g, weight, None)
    return reciprocal * (g - g.mean(axes, True) - standard * (g * standard).mean(axes, True)), None, None


def _group_norm(
    x: Symbolic, weight: Any, bias: Any, rows: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    result, mean, reciprocal = _standardised(x.moved(lambda codes: codes.reshape(rows, groups, -1)), -1, eps)
    result = _affine(result.moved(lambda codes: codes.reshape(x.shape)), weight, bias, x.ndim - 2)
    return result, mean[..., 0], reciprocal[..., 0]


def _batch_norm(
    x: Symbolic, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float
) -> Any:
    if training:
        raise MixesRows
    index = (..., *[None] * (x.ndim - 2))
    return (
        _affine((x - mean[index]) / (variance[index] + eps).op("sqrt"), weight, bias, x.ndim - 2),
        None,
        None,
    )


RULES: dict[str, Rule] = {
    "sum": lambda x, dim=None, keepdim=False, dtype=None: x.sum(dim, keepdim),
    "mean": lambda x, dim=None, keepdim=False, dtype=None: x.mean(dim, keepdim),
    "prod": lambda x, dim=None, keepdim=False, dtype=None: x.reduced(
        lambda each: _folded("mul", each), dim, keepdim
    ),
    "any": lambda x, dim=None, keepdim=False: x.ne(0).sum(dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: x.eq(0).sum(dim, keepdim).eq(0),
    "amax": _extreme("maximum"),
    "amin": _extreme("minimum"),
    "max": _first_extreme("maximum"),
    "min": _first_extreme("minimum"),
    "argmax": _position_of_extreme("maximum"),
    "argmin": _position_of_extreme("minimum"),
    "cumsum": _cumulative("add"),
    "cumprod": _cumulative("mul"),
    "var": _variance,
    "std": lambda *arguments, **keywords: _root(_variance(*arguments, **keywords)),
    "linalg_vector_norm": _vector_norm,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
}
