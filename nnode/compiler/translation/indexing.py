"""Rules for gathers, scatters and searches.

A captured index arrives as a real tensor, and torch applies it to the codes. An index that depends on the
function's arguments arrives as a `Symbolic`, and selects among all entries of the table.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler.errors import Unsupported
from nnode.compiler.translation.symbolic import MAX_CODES, Symbolic

MAX_TABLE = 1024


def look_up(table: Symbolic, index: Symbolic) -> Symbolic:
    """`table[..., index]`, with the index broadcast against the other axes. Out of range, it gives NaN."""
    size = table.shape[-1]
    if size > MAX_TABLE:
        raise Unsupported(f"it looks up a table of more than {MAX_TABLE} entries")
    chosen = (index < 0).where(index + size, index)[..., None].eq(table.builder.arange(size))
    return chosen.where(table, 0).sum(-1) + (chosen.sum(-1) > 0).where(0, math.nan)


def _select(table: Symbolic, dim: int, index: Symbolic) -> Symbolic:
    """The axis `dim` of the table is replaced by the axes of the index."""
    dim %= table.ndim
    after = table.ndim - 1 - dim
    spread = table.moved(lambda codes: codes.movedim(dim, -1)[(*[slice(None)] * dim, *[None] * index.ndim)])
    return look_up(spread, index[(..., *[None] * after)])


def _is_computed(index: Any) -> bool:
    return isinstance(index, Symbolic)


def _index(x: Symbolic, indices: Any) -> Symbolic:
    given = [axis for axis, index in enumerate(indices) if index is not None]
    if not any(map(_is_computed, indices)):
        return x.moved(lambda codes: torch.ops.aten.index(codes, list(indices)))
    if len(given) == 1:
        return _select(x, given[0], indices[given[0]])
    if given == [0, 1] and not _is_computed(indices[0]) and x.ndim == 2:  # x[arange(rows), index]
        return look_up(x[indices[0]], indices[1])
    raise Unsupported("it indexes several axes by values that depend on its arguments")


def _gather(x: Symbolic, dim: int, index: Any, sparse_grad: bool = False) -> Symbolic:
    if not _is_computed(index):
        return x.moved(lambda codes: codes.gather(dim, index))
    dim %= x.ndim
    x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    return look_up(x.moved(lambda codes: codes.movedim(dim, -1).unsqueeze(dim)), index)


def _index_select(x: Symbolic, dim: int, index: Any) -> Symbolic:
    if _is_computed(index):
        return _select(x, dim, index.moved(torch.atleast_1d))
    return x.moved(lambda codes: codes.index_select(dim, index))


def _captured(*indices: Any) -> None:
    if any(map(_is_computed, indices)):
        raise Unsupported("it writes at positions that depend on its arguments")


def _added(x: Symbolic, positions: Callable[[Tensor], Tensor], source: Symbolic) -> Symbolic:
    """x with each number of `source` added where `positions`, applied to x's flat positions, says."""
    targets = positions(torch.arange(x.codes.numel()).view(x.shape))
    values = source.codes.expand(targets.shape).reshape(-1).numpy()
    flat = targets.reshape(-1).numpy()
    order = np.argsort(flat, kind="stable")
    ranks = np.arange(len(flat)) - np.searchsorted(flat[order], flat[order])
    if x.codes.numel() * (2 + ranks.max(initial=0)) > MAX_CODES:
        raise Unsupported("its tensors are so large that torch is as fast")
    terms = np.zeros((x.codes.numel(), 2 + ranks.max(initial=0)), np.int64)
    terms[:, 0] = x.codes.reshape(-1).numpy()
    terms[flat[order], 1 + ranks] = values[order]
    return Symbolic(x.builder, torch.from_numpy(terms).view(*x.shape, -1)).sum(-1)


def _index_put(
    x: Symbolic, indices: Any, values: Symbolic, accumulate: bool = False, unsafe: bool = False
) -> Symbolic:
    _captured(*indices)
    if accumulate:
        return _added(x, lambda positions: torch.ops.aten.index(positions, list(indices)), values)
    return x.moved(lambda codes: torch.ops.aten.index_put(codes, list(indices), values.codes))


def _index_add(x: Symbolic, dim: int, index: Any, source: Symbolic, alpha: float = 1) -> Symbolic:
    _captured(index)
    return _added(
        x, lambda positions: positions.index_select(dim, index), source if alpha == 1 else source * alpha
    )


def _scatter_add(x: Symbolic, dim: int, index: Any, source: Symbolic) -> Symbolic:
    _captured(index)
    return _added(x, lambda positions: positions.gather(dim, index), source[tuple(map(slice, index.shape))])


def _scatter(x: Symbolic, dim: int, index: Any, source: Any) -> Symbolic:
    _captured(index)
    values = source.codes if isinstance(source, Symbolic) else int(x.builder.lift(source).codes)
    return x.moved(lambda codes: codes.scatter(dim, index, values))


def _index_copy(x: Symbolic, dim: int, index: Any, source: Symbolic) -> Symbolic:
    _captured(index)
    return x.moved(lambda codes: codes.index_copy(dim, index, source.codes))


def _search(
    edges: Symbolic, x: Any, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Symbolic:
    """How many edges lie below x. As in torch, NaN comes after them all."""
    if edges.shape[-1] > MAX_TABLE:
        raise Unsupported(f"it searches a table of more than {MAX_TABLE} entries")
    x = edges.builder.lift(x)[..., None]
    edges = edges if edges.ndim == 1 else edges[..., None, :]
    return edges.shape[-1] - (x < edges if right or side == "right" else x <= edges).sum(-1)


RULES: dict[str, Callable[..., Any]] = {
    "index": _index,
    "index_select": _index_select,
    "embedding": lambda table, index, *_: _select(table, 0, index),
    "gather": _gather,
    "take": lambda x, index: _index(x.moved(torch.flatten), [index]),
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "index_add": _index_add,
    "index_copy": _index_copy,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "searchsorted": _search,
    "bucketize": lambda x, edges, **keywords: _search(edges, x, **keywords),
}
