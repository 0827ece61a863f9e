"""Rules for matrix products. One with a captured matrix is a linear layer; any other multiplies and sums."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnode.ode.fused.builder import Builder, Unfusable


def _is_matrix(x: Tensor) -> bool:
    return x.ndim == 2 and bool((x < 0).all())


def _matmul(b: Builder, x: Tensor, other: Tensor) -> Tensor:
    if x.ndim == 1:
        return _matmul(b, x[None], other).squeeze(-2 if other.ndim > 1 else -1)
    if other.ndim == 1:
        return _matmul(b, x, other[:, None]).squeeze(-1)
    if _is_matrix(other):
        return b.linear(x, other.T)
    if _is_matrix(x):
        return b.linear(other.mT, x).mT.contiguous()
    return b.total(b.apply("mul", x[..., :, None, :], other.mT[..., None, :, :]))


def _linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return b.linear(x, weight, 0 if bias is None else bias)


def _einsum(b: Builder, equation: str, *operands: Any) -> Tensor:
    tensors = operands[0] if isinstance(operands[0], tuple | list) else operands
    given, arrow, kept = equation.replace(" ", "").partition("->")
    if not arrow or ("..." in given and not kept.startswith("...")):
        raise Unfusable("its einsum does not name its result's axes, with any ... first")
    kept = kept.removeprefix("...")
    letters = kept + "".join(sorted(set(given) - set(kept + ".,")))
    result = None
    for subscripts, x in zip(given.split(","), tensors, strict=True):
        x = torch.einsum(f"{subscripts}->...{''.join(c for c in letters if c in subscripts)}", x)
        x = x[(..., *(slice(None) if c in subscripts else None for c in letters))]
        result = x if result is None else b.apply("mul", result, x)
    assert result is not None
    return b.total(result.flatten(len(kept) - len(letters))) if letters != kept else result


def _cross(b: Builder, x: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    forward, backward = (b.apply("mul", x.roll(n, dim), other.roll(-n, dim)) for n in (-1, 1))
    return b.apply("sub", forward, backward)


def _gru_cell(
    b: Builder, x: Tensor, hidden: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Tensor:
    (xr, xz, xn), (hr, hz, hn) = (
        _linear(b, x, w_x, b_x).chunk(3, -1),
        _linear(b, hidden, w_h, b_h).chunk(3, -1),
    )
    reset, update = (b.apply("sigmoid", b.apply("add", *pair)) for pair in ((xr, hr), (xz, hz)))
    new = b.apply("tanh", b.apply("add", xn, b.apply("mul", reset, hn)))
    return b.apply("add", new, b.apply("mul", update, b.apply("sub", hidden, new)))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    "__rmatmul__": lambda b, x, other: _matmul(b, other, x),
    "linear": _linear,
    **dict.fromkeys(
        ("addmm", "addmv", "baddbmm"), lambda b, bias, x, y: b.apply("add", bias, _matmul(b, x, y))
    ),
    "outer": lambda b, x, y: b.apply("mul", x[:, None], y),
    "einsum": _einsum,
    "linalg_cross": _cross,
    "cross": lambda b, x, other, dim: _cross(b, x, other, dim),
    "gru_cell": _gru_cell,
}
