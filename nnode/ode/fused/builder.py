"""Builds a program from operations on tensors of codes.

A tensor of the field is stood in for by an integer tensor of the same shape, which says where each element
is. So indexing, stacking, reshaping and writing in place are done by torch itself, and cost nothing at run
time. A code below zero is a place in the flat vector of captured numbers. Any other is
register·(rows + 1) + row, where the row past the last stands for every row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.ode.fused.dense import THIN
from nnode.ode.fused.interpreter import WORDS
from nnode.ode.fused.ops import GATHER, LINEAR, OPCODES, OPS

MOST_REGISTERS = 2**15
MOST_INSTRUCTIONS = 4096
MOST_CODES = 2**25
BATCH_TOTAL = 2**62
"""The code of a sum over the batch, which may only be differentiated."""


class Unfusable(Exception):
    """Completes the sentence "The field does not fuse because ..."."""


class MixesRows(Unfusable):
    def __init__(self) -> None:
        super().__init__("it mixes the rows of the batch")


class Builder:
    def __init__(self, rows: int, lanes: int, width: int, learned: np.ndarray, claims: bool) -> None:
        """`learned` says which captured numbers need a gradient.

        With `claims`, a value that depends on no row but has the batch as its first axis is split by row.
        """
        self.rows, self.lanes, self.width, self.claims = rows, lanes, width, claims
        self.learned, self.literals = np.append(learned, False), [0.0]
        self.zero = len(learned)
        self.instructions: list[list[int]] = []
        self.routes: list[int] = []
        self.live = np.zeros(0, bool)
        """For each register, whether it needs a gradient."""
        self.read: set[int] = set()
        self.static_index: list[int] = []
        self.own: list[tuple[int, np.ndarray]] = []
        self.weight_index: list[np.ndarray] = []
        self.gradient_index: list[np.ndarray] = []
        self.products = 0
        self.trace: list[tuple[str, list[np.ndarray], np.ndarray, Any]] = []
        """For `pullback`: each op on rows, with its operands [rows, count], its registers and any weight."""
        self._known: dict[Any, Any] = {}

    def registers(self, count: int, live: bool) -> np.ndarray:
        first = len(self.live)
        self.live = np.append(self.live, np.full(count + -count % (self.width // self.lanes), live))
        if (
            len(self.live) + len(self.static_index) > MOST_REGISTERS
            or len(self.instructions) > MOST_INSTRUCTIONS
        ):
            raise Unfusable("it has too many values for each row, so torch is faster")
        return first + np.arange(count)

    def codes(self, registers: np.ndarray, shared: bool = False) -> np.ndarray:
        """[rows, registers]"""
        return registers * (self.rows + 1) + (
            np.array([[self.rows]]) if shared else np.arange(self.rows)[:, None]
        )

    def lift(self, value: Any) -> Tensor:
        """The codes of a Python number, or of a list of tensors and numbers."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, tuple | list):
            return torch.stack(
                [self.lift(each).squeeze() if isinstance(each, Tensor) else self.lift(each) for each in value]
            )
        if value not in self.literals:
            self.literals.append(float(value))
        return torch.tensor(-1 - self.zero - self.literals.index(value))

    def _arrange(self, shape: Sequence[int], operands: Sequence[np.ndarray]) -> tuple[np.ndarray, bool]:
        """Sorts the items of operands [items, terms] into [rows, count]. Says if all rows share them."""
        rows, items = self.rows, np.arange(int(np.prod(shape)))
        if rows == 1:
            return items[None], False
        owners = [np.where(codes < 0, rows, codes % (rows + 1)) for codes in operands]
        owner = np.minimum.reduce([each.min(1) for each in owners])
        if any(((each != owner[:, None]) & (each != rows)).any() for each in owners):
            raise MixesRows
        if (owner == rows).all() and not (self.claims and tuple(shape[:1]) == (rows,)):
            return items[None], True
        for axis in np.flatnonzero(np.array(shape) == rows):
            order = np.moveaxis(items.reshape(shape), axis, 0).reshape(rows, -1)
            if ((owner[order] == np.arange(rows)[:, None]) | (owner[order] == rows)).all():
                return order, False
        if len(items) % rows or (np.bincount(owner, minlength=rows)[:rows] != len(items) // rows).any():
            raise MixesRows
        return np.argsort(owner, kind="stable").reshape(rows, -1), False

    def _addresses(self, codes: np.ndarray) -> tuple[np.ndarray, bool]:
        """For each column of [rows, count], its operand; and whether any needs a gradient."""
        registers, static = codes[0] // (self.rows + 1), codes[0] < 0
        if ((codes < 0) != static).any() or (
            codes[:, ~static] // (self.rows + 1) != registers[~static]
        ).any():
            raise MixesRows
        addresses, index = 2 * self.lanes * registers, -1 - codes[:, static]
        self.read.update(registers[~static].tolist())
        if static.any():
            key = "static", index.shape, index.tobytes()
            if key not in self._known:
                self._known[key] = first = len(self.static_index)
                varies = (index != index[0]).any(0)
                self.own += [(first + column, index[:, column]) for column in np.flatnonzero(varies).tolist()]
                self.static_index += np.where(varies, self.zero, index[0]).tolist()
                self.static_index += [self.zero] * (-index.shape[1] % (self.width // self.lanes))
            addresses[static] = 2 * self.lanes * (self._known[key] + np.arange(index.shape[1])) + 1
        return addresses, bool(self.live[registers[~static]].any() or self._is_learned(index))

    def _is_learned(self, index: np.ndarray) -> bool:
        return bool(self.learned[np.minimum(index, self.zero)].any())

    def _emit(self, op: int, count: int, live: bool, *words: int) -> np.ndarray:
        out = self.registers(count, live)
        self.instructions.append([op, int(out[0]) * self.lanes, *words, *[0] * (WORDS - 2 - len(words))])
        return out

    def _gather(self, addresses: np.ndarray, live: bool, terms: int) -> np.ndarray:
        key = "gather", terms, addresses.tobytes()
        if key not in self._known:
            count = len(addresses) // terms
            self._known[key] = self._emit(GATHER, count, live, len(self.routes), 0, 0, count, live, terms)
            self.routes += addresses.tolist()
        return self._known[key]

    def operand(self, codes: np.ndarray) -> tuple[int, bool]:
        """Where the columns of [rows, count] lie side by side, after moving them there if need be."""
        addresses, live = self._addresses(codes)
        if (np.diff(addresses) == 2 * self.lanes).all():
            return int(addresses[0]), live
        return 2 * self.lanes * int(self._gather(addresses, live, 1)[0]), live

    def by_row(self, codes: Tensor) -> np.ndarray:
        """A result of the field as [rows, count], whose row r must belong to row r of the state."""
        matrix = self._items(codes, codes.numel() // self.rows)
        if (
            (matrix >= 0)
            & (matrix % (self.rows + 1) != np.arange(self.rows)[:, None])
            & (matrix % (self.rows + 1) != self.rows)
        ).any():
            raise MixesRows
        return matrix

    def _result(self, registers: np.ndarray, order: np.ndarray, shared: bool, shape: Sequence[int]) -> Tensor:
        """`registers` is [count·width], and the result has the given shape of items, each of that width."""
        result = np.empty((order.size, len(registers) // order.shape[1]), np.int64)
        result[order] = self.codes(registers, shared).reshape(*order.shape, -1)
        return torch.from_numpy(result).view(tuple(shape))

    @staticmethod
    def _items(codes: Tensor, terms: int) -> np.ndarray:
        if not 0 < codes.numel() <= MOST_CODES:
            raise Unfusable(
                "its tensors are so large that torch is as fast"
                if codes.numel()
                else "it has an empty tensor"
            )
        if codes.max() == BATCH_TOTAL:
            raise MixesRows
        return codes.reshape(-1, terms).numpy()

    def arranged(self, *arguments: Any) -> tuple[list[np.ndarray], np.ndarray, bool, Sequence[int]]:
        """The broadcast arguments as [rows, count], their order, if all rows share them, and their shape."""
        tensors = torch.broadcast_tensors(*map(self.lift, arguments))
        operands, shape = [self._items(codes, 1) for codes in tensors], tensors[0].shape
        order, shared = self._arrange(shape, operands)
        return [codes[order, 0] for codes in operands], order, shared, shape

    def apply(self, name: str, *arguments: Any) -> Tensor:
        """An op of the table, with broadcasting."""
        operands, order, shared, shape = self.arranged(*arguments)
        places, needs = [0, 0, 0], 0
        for n, (codes, slope) in enumerate(zip(operands, OPS[name][1:], strict=True)):
            places[n], live = self.operand(codes)
            needs |= (live and slope is not None) << n
        out = self._emit(
            OPCODES[name], order.shape[1], needs > 0, *places, order.shape[1] * self.lanes, needs
        )
        self.trace.append((name, operands, out, None))
        return self._result(out, order, shared, shape)

    def total(self, codes: Tensor) -> Tensor:
        """The sum over the last axis."""
        items = self._items(codes, codes.shape[-1])
        order, shared = self._arrange(codes.shape[:-1], [items])
        terms = items[order].reshape(len(order), -1)
        out = self._gather(*self._addresses(terms), codes.shape[-1])
        if not any(out is entry[2] for entry in self.trace):  # the same sum again has the same registers
            self.trace.append(("total", [terms], out, None))
        return self._result(out, order, shared, codes.shape[:-1])

    def _matrix(self, index: np.ndarray) -> tuple[int, int]:
        """Where a weight [outputs, inputs] and its gradient are kept."""
        key = "matrix", index.shape, index.tobytes()
        if key not in self._known:
            (outputs, inputs), width = index.shape, self.width
            at, bar_at = (sum(map(len, parts)) for parts in (self.weight_index, self.gradient_index))
            for matrix in (index.T, index):
                padding = (0, 0), (0, -matrix.shape[1] % width)
                panels = np.pad(matrix, padding, constant_values=self.zero).reshape(len(matrix), -1, width)
                self.weight_index.append(panels.transpose(1, 0, 2).ravel())
            if not self._is_learned(index):
                bar_at = -1
            elif self.lanes > 1 and min(index.shape) <= THIN:
                self.gradient_index.append(index.T.repeat(width))
            else:
                blocks = np.pad(index, ((0, 0), (0, -inputs % width)), constant_values=-1)
                self.gradient_index.append(blocks.reshape(outputs, -1, width).transpose(1, 0, 2).ravel())
            self._known[key] = at, bar_at
        return self._known[key]

    def linear(self, x: Tensor, weight: Tensor, bias: Any = 0) -> Tensor:
        """x·weightᵀ + bias, for a weight [outputs, inputs]."""
        outputs, inputs = weight.shape
        if (weight >= 0).any():
            return self.apply("add", self.total(self.apply("mul", x[..., None, :], weight)), bias)
        shape = (*x.shape[:-1], outputs)
        xs, biases = self._items(x, inputs), self._items(self.lift(bias).expand(shape), outputs)
        order, shared = self._arrange(x.shape[:-1], [xs, biases])
        at, bar_at = self._matrix((-1 - weight).numpy())
        out = []
        for items in order.T:
            (place, needs), (bias_place, bias_live) = self.operand(xs[items]), self.operand(biases[items])
            live = needs or bias_live or bar_at >= 0
            out.append(
                self._emit(LINEAR, outputs, live, place, bias_place, 0, inputs, needs, outputs, at, bar_at)
            )
            self.trace.append(("linear", [xs[items], biases[items]], out[-1], weight))
            self.products += inputs * outputs
        return self._result(np.concatenate(out), order, shared, shape)
