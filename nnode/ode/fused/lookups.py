"""Rules for finding a value in a short table, as an interpolated input does. Every entry is compared."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from nnode.ode.fused.builder import Builder, Unfusable

_LONGEST_TABLE = 1024


def _checked(table: Tensor) -> Tensor:
    if table.shape[-1] > _LONGEST_TABLE:
        raise Unfusable(f"it searches a table of more than {_LONGEST_TABLE} entries; solve's inputs fuse")
    return table


def _searchsorted(b: Builder, edges: Tensor, x: Tensor, right: bool = False, side: Any = None) -> Tensor:
    edges = _checked(edges if edges.ndim == 1 else edges[..., None, :])
    return b.total(b.apply("le" if right or side == "right" else "lt", edges, x[..., None]))


def look_up(b: Builder, x: Tensor, index: tuple[Any, ...], place: int) -> Tensor:
    """x[index], where index[place] is computed. Out of range, it gives NaN."""
    before, chosen, after = index[:place], index[place], index[place + 1 :]
    if any(isinstance(each, Tensor | list) for each in before + after):
        raise Unfusable("it has a second tensor beside an index that depends on t or y")
    axis = x[(*before, slice(0), *after)].shape.index(0)
    table = _checked(x[(*before, slice(None), *after)].movedim(axis, -1))
    length, trailing = table.shape[-1], table.ndim - 1 - axis
    table = table[(*[slice(None)] * axis, *[None] * chosen.ndim)]
    chosen = b.apply("where", b.apply("lt", chosen, 0), b.apply("add", chosen, length), chosen)
    matches = b.apply("eq", chosen[(..., *[None] * (trailing + 1))], list(range(length)))
    return b.apply("div", b.total(b.apply("where", matches, table, 0)), b.total(matches))


RULES: dict[str, Callable[..., Any]] = {
    "searchsorted": _searchsorted,
    "bucketize": lambda b, x, boundaries, right=False: _searchsorted(b, boundaries, x, right),
}
