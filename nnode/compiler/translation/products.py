"""Rules for matrix products and small linear systems."""

from collections.abc import Callable
from typing import Any

import torch

from nnode.compiler.errors import Unsupported
from nnode.compiler.translation.symbolic import Symbolic

_MAX_UNKNOWNS = 8


def _transposed(x: Symbolic) -> Symbolic:
    return x.moved(lambda codes: codes.mT)


def matmul(x: Symbolic, other: Symbolic, bias: Any = 0) -> Symbolic:
    """x @ other + bias. With a captured matrix it is a linear layer, and else it multiplies and sums."""
    builder = x.builder
    if other.ndim == 2 and other.is_constant():
        return builder.linear(x.codes, other.codes.T, builder.lift(bias).codes)
    if x.ndim == 2 and x.is_constant():
        product = _transposed(matmul(_transposed(other), _transposed(x)))
    elif (
        x.ndim == 3
        and (x.is_constant() or other.is_constant())
        and _is_repeated(other if other.is_constant() else x)
    ):
        product = (
            matmul(x, other[0])
            if other.is_constant()
            else _transposed(matmul(_transposed(other), _transposed(x[0])))
        )
    else:
        product = (x[..., :, None, :] * _transposed(other)[..., None, :, :]).sum(-1)
    return product + bias if isinstance(bias, Symbolic) else product


def _is_repeated(matrices: Symbolic) -> bool:
    return bool((matrices.codes == matrices.codes[0]).all())


def _added_product(
    bias: Symbolic, x: Symbolic, other: Symbolic, beta: float = 1, alpha: float = 1
) -> Symbolic:
    if beta == alpha == 1:
        return matmul(x, other, bias)
    return alpha * matmul(x, other) + beta * bias if beta else alpha * matmul(x, other)


def _solve(matrix: Symbolic, right: Symbolic) -> Symbolic:
    """matrix⁻¹·right, for `right` [..., n, columns], by Gauss-Jordan elimination with partial pivoting."""
    size = matrix.shape[-1]
    if size > _MAX_UNKNOWNS:
        raise Unsupported(f"it solves a linear system of more than {_MAX_UNKNOWNS} unknowns")
    batch = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    parts = [x.codes.expand(*batch, *x.shape[-2:]) for x in (matrix, right)]
    rows = [Symbolic(matrix.builder, codes) for codes in torch.cat(parts, -1).unbind(-2)]
    for k in range(size):  # each round drops the column that it has eliminated
        for i in range(k + 1, size):
            swap = rows[i][..., :1].op("abs") > rows[k][..., :1].op("abs")
            rows[k], rows[i] = swap.where(rows[i], rows[k]), swap.where(rows[k], rows[i])
        pivot = rows[k][..., 1:] / rows[k][..., :1]
        rows = [pivot if i == k else row[..., 1:] - row[..., :1] * pivot for i, row in enumerate(rows)]
    return Symbolic(matrix.builder, torch.stack([row.codes for row in rows], -2))


def _linalg_solve(matrix: Symbolic, right: Symbolic, left: bool = True, check_errors: bool = False) -> Any:
    """The results are the solution, the factors, the pivots and a status. None has no translation."""
    if not left:
        raise Unsupported("it solves a linear system from the right")
    is_vector = right.ndim == 1 or right.shape == matrix.shape[:-1]
    return _solve(matrix, right[..., None])[..., 0] if is_vector else _solve(matrix, right), None, None, None


def _inverse(matrix: Symbolic, check_errors: bool = False) -> Any:
    one = matrix.builder.lift(1)
    return _solve(matrix, one.moved(lambda code: code * torch.eye(matrix.shape[-1], dtype=torch.int64))), None


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm"), matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _added_product),
    "mv": lambda x, vector: matmul(x, vector[:, None])[:, 0],
    "addmv": lambda bias, x, vector, **scales: _added_product(bias[..., None], x, vector[:, None], **scales)[
        :, 0
    ],
    "dot": lambda x, other: (x * other).sum(),
    "_linalg_solve_ex": _linalg_solve,
    "linalg_inv_ex": _inverse,
}
