"""Rules for sums, extremes and normalisations over the features of a row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnode.ode.fused.builder import Builder, Unfusable

Rule = Callable[..., Any]


def _over(reduce: Callable[[Builder, Tensor], Tensor]) -> Rule:
    """A reduction of the last axis, as one over any axes."""

    def rule(
        b: Builder,
        x: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        axis: Any = None,
        keepdims: bool = False,
    ) -> Tensor:
        dim = axis if dim is None else dim
        axes = [d % max(x.ndim, 1) for d in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]
        kept = [d for d in range(x.ndim) if d not in axes]
        result = reduce(b, x.permute(kept + axes[: x.ndim]).reshape(*(x.shape[d] for d in kept), -1))
        return (
            result.view([1 if d in axes else n for d, n in enumerate(x.shape)])
            if keepdim or keepdims
            else result
        )

    return rule


def _folded(b: Builder, op: str, x: Tensor) -> Tensor:
    while (half := x.shape[-1] // 2) > 0:
        x = torch.cat([b.apply(op, x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :]], -1)
    return x[..., 0].clone()


def _extreme(op: str) -> Rule:
    def reduce(b: Builder, x: Tensor) -> Tensor:
        """Ties share the gradient evenly. A NaN, which equals nothing, gives 0/0."""
        ties = b.apply("eq", x, _folded(b, op, x)[..., None])
        return b.apply("div", b.total(b.apply("where", ties, x, 0)), b.total(ties))

    return _over(reduce)


def _max_or_min(op: str) -> Rule:
    def rule(b: Builder, x: Tensor, other: Any = None) -> Tensor:
        if isinstance(other, int):
            raise Unfusable("it takes the index of an extreme; amax and amin fuse")
        return _extreme(op)(b, x) if other is None else b.apply(op, x, other)

    return rule


_sum = _over(Builder.total)
_mean = _over(lambda b, x: b.apply("mul", b.total(x), 1 / x.shape[-1]))
_largest = _over(lambda b, x: b.apply("detach", _folded(b, "maximum", x)))


def _variance(
    b: Builder,
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Tensor:
    squares = _sum(b, b.apply("square", b.apply("sub", x, _mean(b, x, dim, True))), dim, keepdim)
    return b.apply(
        "div", squares, x.numel() // squares.numel() - (unbiased if correction is None else correction)
    )


def _root(b: Builder, x: Tensor) -> Tensor:
    """Like torch's norms, it has a zero gradient at zero."""
    return b.apply("where", b.apply("eq", x, 0), 0, b.apply("sqrt", x))


def _norm(
    b: Builder,
    x: Tensor,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: None = None,
) -> Tensor:
    if p not in (None, "fro", 1, 2):
        raise Unfusable(f"it takes a norm of order {p}")
    return (
        _sum(b, b.apply("abs", x), dim, keepdim)
        if p == 1
        else _root(b, _sum(b, b.apply("square", x), dim, keepdim))
    )


def _linalg_norm(b: Builder, x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor:
    if ord is not None and not isinstance(dim, int) and x.ndim > 1:
        raise Unfusable("it takes a matrix norm")
    return _norm(b, x, ord, dim, keepdim)


def _normalize(
    b: Builder, x: Tensor, p: Any = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return b.apply("div", x, b.apply("clamp_min", _norm(b, x, p, dim, True), eps))


def _softmax(b: Builder, x: Tensor, dim: int, _stacklevel: int = 0, dtype: None = None) -> Tensor:
    powers = b.apply("exp", b.apply("sub", x, _largest(b, x, dim + 0, True)))
    return b.apply("div", powers, _sum(b, powers, dim, True))


def _logsumexp(b: Builder, x: Tensor) -> Tensor:
    top = _largest(b, x, -1)
    return b.apply("add", top, b.apply("log", b.total(b.apply("exp", b.apply("sub", x, top[..., None])))))


def _log_softmax(b: Builder, x: Tensor, dim: int, _stacklevel: int = 0, dtype: None = None) -> Tensor:
    return b.apply("sub", x, _over(_logsumexp)(b, x, dim + 0, True))


def _affine(b: Builder, x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else b.apply("mul", x, weight)
    return x if bias is None else b.apply("add", x, bias)


def _rms_norm(b: Builder, x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    squares = _mean(b, b.apply("square", x), range(-len(normalized_shape), 0), True)
    eps = torch.finfo(torch.float32 if b.width == 16 else torch.float64).eps if eps is None else eps
    return _affine(
        b, b.apply("mul", x, b.apply("div", 1, b.apply("sqrt", b.apply("add", squares, eps)))), weight, None
    )


def _layer_norm(
    b: Builder, x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    centred = b.apply("sub", x, _mean(b, x, range(-len(normalized_shape), 0), True))
    return _affine(b, _rms_norm(b, centred, normalized_shape, None, eps), weight, bias)


def _by_channel(x: Tensor, *tensors: Any) -> list[Any]:
    return [None if each is None else each.view(-1, *[1] * (x.ndim - 2)) for each in tensors]


def _group_norm(
    b: Builder, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    normal = _layer_norm(b, x.reshape(len(x), num_groups, -1), (0,), eps=eps).view(x.shape)
    return _affine(b, normal, *_by_channel(x, weight, bias))


def _batch_norm(
    b: Builder,
    x: Tensor,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0,
    eps: Any = 1e-5,
) -> Tensor:
    if training:
        raise Unfusable("BatchNorm in training mode mixes the rows of the batch")
    mean, variance, weight, bias = (
        None if c is None else c.expand(x.shape) for c in _by_channel(x, mean, variance, weight, bias)
    )
    spread = b.apply("sqrt", b.apply("add", variance, eps))
    return _affine(b, b.apply("div", b.apply("sub", x, mean), spread), weight, bias)


def _cumsum(b: Builder, x: Tensor, dim: int) -> Tensor:
    sums = list(x.unbind(dim))
    for index in range(1, len(sums)):
        sums[index] = b.apply("add", sums[index - 1], sums[index])
    return torch.stack(sums, dim)


RULES: dict[str, Rule] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _over(lambda b, x: _folded(b, "mul", x)),
    "cumsum": _cumsum,
    "amax": _extreme("maximum"),
    "amin": _extreme("minimum"),
    "max": _max_or_min("maximum"),
    "min": _max_or_min("minimum"),
    "var": _variance,
    "std": lambda b, *args, **keywords: _root(b, _variance(b, *args, **keywords)),
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": lambda b, x, ord=2, dim=None, keepdim=False: _norm(b, x, ord, dim, keepdim),
    "normalize": _normalize,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _over(_logsumexp),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}
