"""Tensors that hold, in place of each number, a code that says where the number comes from.

Slicing, stacking, indexing and writing in place are then done by torch itself, on the codes, and cost nothing
when the program runs. Arithmetic sorts the codes by row, checks that all rows do the same thing to their own
numbers, and adds one node to the graph.

| Code | Stands for |
|---|---|
| 0 | The number zero, so that torch's padding and masking work on codes |
| -1 - place | The constant at that place. With `_DETACHED` added to the place, it gets no gradient |
| (1 + id)·(rows + 1) + row | The graph's number `id` in that row. The row `rows` means "alike in all rows" |
| `_FAILED` + n | Something that could not be translated, which matters only if a result depends on it |
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler.errors import MixesRows, Unsupported
from nnode.compiler.ir.graph import Graph, Ids

MAX_CODES = 2**25
_DETACHED, _FAILED = 2**40, 2**60


class Builder:
    """Adds the operations on `Symbolic` tensors to a graph.

    Args:
        graph: The graph of one row.
        rows: The size of the batch.
        splits_constants: How to take a result that depends on no row, but has the batch as its leading axes,
            such as t times a captured matrix [rows, 3]. If True each row computes its own part, and if False
            each computes all of it.
    """

    def __init__(self, graph: Graph, rows: int, splits_constants: bool) -> None:
        self.graph, self.rows, self.splits_constants = graph, rows, splits_constants
        self.failures: list[Unsupported] = []
        self.branch_mask: Ids | None = None
        """While one of several branches is translated, the number that is 1 in the rows which take it."""

    def constants(self, first_place: int, shape: Sequence[int]) -> Tensor:
        """The codes of a tensor whose numbers are consecutive constants."""
        return (-1 - first_place - torch.arange(math.prod(shape))).view(tuple(shape))

    def lift(self, value: Any) -> Symbolic:
        """A Python number as a `Symbolic`."""
        if isinstance(value, Symbolic):
            return value
        return Symbolic(self, self.constants(self.graph.literal(value), ()))

    def arange(self, size: int) -> Symbolic:
        """The numbers 0, 1, ..., size − 1."""
        return Symbolic(self, torch.stack([self.lift(n).codes for n in range(size)]))

    def codes_of(self, ids: Ids, shared: bool) -> np.ndarray:
        """[rows, len(ids)], or [1, len(ids)] for numbers that are alike in all rows."""
        rows = np.array([[self.rows]]) if shared else np.arange(self.rows)[:, None]
        return (1 + ids) * (self.rows + 1) + rows

    def failed(self, error: Unsupported) -> int:
        """A code that raises the error when it is used."""
        if error not in self.failures:
            self.failures.append(error)
        return _FAILED + self.failures.index(error)

    def is_failed(self, codes: Tensor) -> bool:
        return bool(codes.numel()) and int(codes.max()) >= _FAILED

    def _items(self, codes: Tensor, terms: int) -> np.ndarray:
        """The codes as [items, terms]."""
        if not 0 < codes.numel() <= MAX_CODES:
            raise Unsupported(
                "its tensors are so large that torch is as fast"
                if codes.numel()
                else "it has an empty tensor"
            )
        if self.is_failed(codes):
            raise self.failures[int(codes.max()) - _FAILED]
        return codes.reshape(-1, terms).numpy()

    def _owners(self, codes: np.ndarray) -> np.ndarray:
        return np.where(codes > 0, codes % (self.rows + 1), self.rows)

    def _sort_by_row(self, shape: Sequence[int], operands: Sequence[np.ndarray]) -> tuple[np.ndarray, bool]:
        """Assign the items of a result to rows, given its operands [items, terms].

        Returns the items' indices as [rows, count], or as [1, items] if all rows compute the same, and
        whether that is so.
        """
        rows, items = self.rows, np.arange(math.prod(shape))
        if rows == 1:
            return items[None], False
        owners = [self._owners(codes) for codes in operands]
        owner = np.minimum.reduce([each.min(1) for each in owners])
        if any(((each != owner[:, None]) & (each != rows)).any() for each in owners):
            raise MixesRows
        leads = rows in np.cumprod(shape)
        if (owner == rows).all() and not (self.splits_constants and leads):
            return items[None], True
        orders = [items.reshape(rows, -1)] if leads else []
        orders += [
            np.moveaxis(items.reshape(shape), n, 0).reshape(rows, -1)
            for n, size in enumerate(shape)
            if size == rows
        ]
        for order in orders:
            if ((owner[order] == np.arange(rows)[:, None]) | (owner[order] == rows)).all():
                return order, False
        if len(items) % rows or (np.bincount(owner, minlength=rows)[:rows] != len(items) // rows).any():
            raise MixesRows
        return np.argsort(owner, kind="stable").reshape(rows, -1), False

    def _places(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For codes of constants, their places and whether they get a gradient."""
        places = np.where(codes == 0, self.graph.zero_place, (-1 - codes) % _DETACHED)
        return places, (codes != 0) & (-1 - codes < _DETACHED) & (places < self.graph.captured_count)

    def _ids(self, codes: np.ndarray) -> Ids:
        """The graph's numbers for codes [rows or 1, count], of which each column must mean the same in
        all rows."""
        constant, ids = codes[0] <= 0, codes // (self.rows + 1) - 1
        if ((codes <= 0) != constant).any() or (ids[:, ~constant] != ids[0, ~constant]).any():
            raise MixesRows
        ids = ids[0].copy()
        if constant.any():
            places, learned = self._places(codes[:, constant])
            if (learned != learned[0]).any():
                raise MixesRows
            ids[constant] = self.graph.constant(
                places if (places != places[0]).any() else places[:1], learned[0]
            )
        return ids

    def _compute(
        self,
        shape: Sequence[int],
        operands: Sequence[np.ndarray],
        emit: Callable[..., Ids],
        trailing: Sequence[int] = (),
    ) -> Symbolic:
        """A result with items of this shape, from operands [items, terms].

        `emit` gets each operand's ids for one row, as [count, terms], and returns the ids of that row's
        items. Each item has the shape `trailing`.
        """
        order, shared = self._sort_by_row(shape, operands)
        if shared and self.rows in shape:
            return self._compute_distinct(shape, operands, emit, trailing)
        by_row = [codes[order].reshape(len(order), -1) for codes in operands]
        shared = shared or (self.rows > 1 and all((codes == codes[0]).all() for codes in by_row))
        ids = emit(*(self._ids(codes).reshape(order.shape[1], -1) for codes in by_row))
        result = np.empty((order.size, math.prod(trailing)), np.int64)
        result[order] = self.codes_of(ids, shared).reshape(-1, order.shape[1], result.shape[1])
        return Symbolic(self, torch.from_numpy(result).view((*shape, *trailing)))

    def _compute_distinct(
        self,
        shape: Sequence[int],
        operands: Sequence[np.ndarray],
        emit: Callable[..., Ids],
        trailing: Sequence[int],
    ) -> Symbolic:
        """`_compute` for a result that depends on no row, with one number for all items that are equal.

        If it is repeated along the batch's axis, as the cotangent of a sum is, all rows then find the same.
        """
        _, first, inverse = np.unique(np.hstack(operands), return_index=True, return_inverse=True, axis=0)
        kept = np.sort(first)
        ids = emit(*(self._ids(codes[kept].reshape(1, -1)).reshape(len(kept), -1) for codes in operands))
        result = self.codes_of(ids, True).reshape(len(kept), -1)[np.searchsorted(kept, first[inverse])]
        return Symbolic(self, torch.from_numpy(result).view((*shape, *trailing)))

    def apply(self, op: str, *arguments: Any) -> Symbolic:
        """An elementwise op of the IR, with broadcasting."""
        tensors = torch.broadcast_tensors(*(self.lift(x).codes for x in arguments))
        if not tensors[0].numel():
            return Symbolic(self, tensors[0])
        operands = [self._items(codes, 1) for codes in tensors]
        return self._compute(
            tensors[0].shape, operands, lambda *ids: self.graph.elementwise(op, *map(np.ravel, ids))
        )

    def sum_last(self, codes: Tensor) -> Symbolic:
        """The sum over the last axis, without its terms that are the code for zero in all rows."""
        zero = self.graph.zero_place

        def emit(ids: Ids) -> Ids:
            kept = ~self.graph.is_constant(ids, zero)
            return self.graph.sum(ids[kept], np.concatenate([[0], kept.sum(1).cumsum()]))

        return self._compute(codes.shape[:-1], [self._items(codes, codes.shape[-1])], emit)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Symbolic:
        """x·weightᵀ + bias, for a weight [outputs, inputs] of constants."""
        graph, (outputs, inputs) = self.graph, weight.shape
        matrix = graph.matrix(*self._places(self._items(weight, inputs)))

        def emit(xs: Ids, biases: Ids) -> Ids:
            if self.branch_mask is not None:
                # Rows that take another branch may hold NaN here, which 0·NaN would carry into the gradient.
                masks = self.branch_mask.repeat(inputs)
                zeros = graph.zeros(inputs)
                xs = np.stack([graph.elementwise("where", masks, each, zeros) for each in xs])
            return np.concatenate([graph.linear(matrix, *pair) for pair in zip(xs, biases, strict=True)])

        operands = [self._items(x, inputs), self._items(bias.expand(*x.shape[:-1], outputs), outputs)]
        return self._compute(x.shape[:-1], operands, emit, (outputs,))

    def has_gradient(self, codes: Tensor) -> bool:
        """Whether any of the numbers depends on something that gets a gradient."""
        flat = codes.reshape(-1).numpy()
        computed = flat[(flat > 0) & (flat < _FAILED)] // (self.rows + 1) - 1
        return bool(self.graph.differentiable[computed].any() or self._places(flat[flat < 0])[1].any())

    def detach(self, codes: Tensor) -> Tensor:
        """The codes of the same numbers, without gradients."""
        if not self.has_gradient(codes):
            return codes
        flat = codes.reshape(-1).numpy().copy()
        computed = (flat > 0) & (flat < _FAILED)
        ids, inverse = np.unique(flat[computed] // (self.rows + 1) - 1, return_inverse=True)
        flat[computed] += (self.graph.detach(ids) - ids)[inverse] * (self.rows + 1)
        flat[(flat < 0) & (-1 - flat < _DETACHED)] -= _DETACHED
        return torch.from_numpy(flat).view(codes.shape)

    def row_ids(self, codes: Tensor) -> Ids:
        """The ids of a result of the function, whose first axes are the rows, or which is alike in all
        rows."""
        if codes.numel() % self.rows:
            by_row = self._items(codes, codes.numel())
            own = np.array([[self.rows]])
        else:
            by_row = self._items(codes, codes.numel() // self.rows)
            own = np.arange(self.rows)[:, None]
        owners = self._owners(by_row)
        if ((owners != own) & (owners != self.rows)).any():
            raise MixesRows
        return self._ids(by_row)

    def ids_by_row(self, codes: Tensor) -> tuple[Ids, np.ndarray]:
        """The ids of any tensor, and for each row the flat positions [rows or 1, count] of its numbers."""
        items = self._items(codes, 1)
        order, _ = self._sort_by_row(codes.shape, [items])
        return self._ids(items[order, 0]), order


def _binary(op: str, swapped: bool = False) -> Callable[[Symbolic, Any], Symbolic]:
    return lambda x, other: x.builder.apply(op, *((other, x) if swapped else (x, other)))


class Symbolic:
    """A tensor of codes, with the arithmetic of a real one. Comparisons give 0 or 1."""

    def __init__(self, builder: Builder, codes: Tensor) -> None:
        self.builder = builder
        self.codes = codes
        self.shape = codes.shape
        self.ndim = codes.ndim

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(op, True) for op in ("add", "sub", "mul", "div"))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_binary, ("lt", "le", "gt", "ge", "eq", "ne"))

    def __neg__(self) -> Symbolic:
        return self.op("neg")

    def __getitem__(self, index: Any) -> Symbolic:
        return Symbolic(self.builder, self.codes[index])

    def op(self, name: str, *others: Any) -> Symbolic:
        """An elementwise op of the IR, with this as its first operand."""
        return self.builder.apply(name, self, *others)

    def where(self, yes: Any, no: Any) -> Symbolic:
        """`yes` where this is positive, and else `no`."""
        return self.op("where", yes, no)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Symbolic:
        """The result of a torch function that only rearranges numbers."""
        return Symbolic(self.builder, move(self.codes))

    def detached(self) -> Symbolic:
        return self.moved(self.builder.detach)

    def is_constant(self) -> bool:
        """Whether no number depends on the function's arguments."""
        return bool((self.codes <= 0).all())

    def reduced(
        self, reduce: Callable[[Symbolic], Symbolic], dim: Any = None, keepdim: bool = False
    ) -> Symbolic:
        """Apply a reduction of the last axis to the axes `dim`, by default all."""
        given = [dim] if isinstance(dim, int) else dim or range(self.ndim)
        axes = sorted(axis % self.ndim for axis in given) if self.ndim else []
        kept = [axis for axis in range(self.ndim) if axis not in axes]
        result = reduce(self.moved(lambda x: x.permute(kept + axes).reshape(*(x.shape[n] for n in kept), -1)))
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        return result.moved(lambda x: x.reshape(shape)) if keepdim else result

    def sum(self, dim: Any = None, keepdim: bool = False) -> Symbolic:
        return self.reduced(
            lambda x: x[..., 0] if x.shape[-1] == 1 else self.builder.sum_last(x.codes), dim, keepdim
        )

    def mean(self, dim: Any = None, keepdim: bool = False) -> Symbolic:
        return self.reduced(lambda x: x.sum(-1) / x.shape[-1], dim, keepdim)
