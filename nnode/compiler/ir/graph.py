"""A function of one row, as a graph in static single assignment form.

Each node computes a vector of numbers, and each number has an id. An operand is an array of ids, from any
nodes and in any order, so slicing, stacking and broadcasting are not operations.

What the function reads besides its inputs comes from one flat vector of *constants*: the tensors that it
captured, weights included, then its Python numbers, then the graph's own literals.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnode.compiler.errors import Unsupported
from nnode.compiler.ir.ops import OPS

type Ids = np.ndarray
MAX_ELEMENTS = 2**18
MAX_NODES = 2**14


@dataclass(frozen=True, eq=False)
class Matrix:
    """The weights of a linear map, as places among the constants."""

    places: np.ndarray
    """[outputs, inputs]"""
    learned: np.ndarray
    """[outputs, inputs]: which of them get a gradient."""


@dataclass(frozen=True, eq=False)
class Node:
    """One of these operations:

    | `op` | Operands | `data` | Value |
    |---|---|---|---|
    | "input" | | | Given by the caller |
    | "constant" | | Places [1 or rows, size] | Those constants, which may differ from row to row |
    | "detach" | x | | x, with no gradient |
    | "sum" | terms | Bounds [size + 1] | The sums of consecutive runs of the terms |
    | "linear" | x, bias | (`Matrix`, transposed) | matrix·x + bias |
    | A key of `OPS` | a, b, c | | That op, elementwise |
    | "chain" | g, what the partial reads | (op, operand) | g times a partial derivative, and 0 where g is 0 |
    """

    op: str
    operands: tuple[Ids, ...]
    data: Any
    ids: Ids


class Graph:
    """Builds the nodes. Asking for the same operation twice gives the same ids."""

    def __init__(self, captured_count: int, number_count: int) -> None:
        """The counts are those of the first two kinds of constant."""
        self.nodes: list[Node] = []
        self.differentiable = np.zeros(0, bool)
        """By id, whether the number depends on something that gets a gradient."""
        self.literals: list[float] = []
        self.captured_count = captured_count
        self._constant_count = captured_count + number_count
        self._owners = np.empty(MAX_ELEMENTS, np.int32)
        """By id, the index of the node that computes the number."""
        self._known: dict[Any, Any] = {}
        self.zero_place = self.literal(0.0)

    def literal(self, value: float) -> int:
        """The place of a number among the constants."""
        key = "literal", float(value).hex()
        if key not in self._known:
            self._known[key] = self._constant_count + len(self.literals)
            self.literals.append(float(value))
        return self._known[key]

    def _add(self, op: str, operands: Sequence[Ids], data: Any, differentiable: np.ndarray) -> Ids:
        arrays = (x.tobytes() for x in (differentiable, *operands))
        key = op, data.tobytes() if isinstance(data, np.ndarray) else data, *arrays
        if key not in self._known:
            start, end = len(self.differentiable), len(self.differentiable) + len(differentiable)
            if end > MAX_ELEMENTS or len(self.nodes) > MAX_NODES:
                raise Unsupported("it has so many values for each row that torch is as fast")
            self._known[key] = ids = np.arange(start, end)
            self._owners[start:end] = len(self.nodes)
            self.nodes.append(Node(op, tuple(operands), data, ids))
            self.differentiable = np.concatenate([self.differentiable, differentiable])
        return self._known[key]

    def input(self, size: int, differentiable: bool = False) -> Ids:
        """A new vector that the caller provides."""
        return self._add("input", (), len(self.nodes), np.full(size, differentiable))

    def constant(self, places: np.ndarray, learned: np.ndarray | bool = False) -> Ids:
        """The constants at `places` [1 or rows, size]. `learned` [size] says which get a gradient."""
        return self._add("constant", (), places, np.broadcast_to(learned, places.shape[1]))

    def is_constant(self, ids: Ids, place: int) -> np.ndarray:
        """For each number, whether it is the constant at `place` in all rows."""
        nodes = [self.nodes[index] for index in self.owners(ids)]
        return np.isin(ids, [x for n in nodes if n.op == "constant" for x in n.ids[(n.data == place).all(0)]])

    def zeros(self, size: int) -> Ids:
        """A vector of zeros."""
        return self.constant(np.full((1, size), self.zero_place))

    def detach(self, x: Ids) -> Ids:
        """The same numbers, through which no gradient passes."""
        return self._add("detach", (x,), None, np.zeros(len(x), bool)) if self.differentiable[x].any() else x

    def elementwise(self, op: str, *operands: Ids) -> Ids:
        """An op of `OPS`, on operands of one length."""
        if op == "add" and (biased := self._with_bias(*operands)) is not None:
            return biased
        differentiable = np.zeros(len(operands[0]), bool)
        for operand, partial in zip(operands, OPS[op].partials, strict=True):
            if partial is not None:
                differentiable |= self.differentiable[operand]
        return self._add(op, operands, None, differentiable)

    def _with_bias(self, product: Ids, bias: Ids) -> Ids | None:
        """`product + bias` as one linear node, if that is a matrix product plus constants."""
        node = self.nodes[self.owners(product)[0]] if len(product) else None
        if node is None or node.op != "linear" or not np.array_equal(node.ids, product):
            return None
        is_constant = all(self.nodes[index].op == "constant" for index in self.owners(bias))
        if not (is_constant and self.is_constant(node.operands[1], self.zero_place).all()):
            return None
        return self.linear(node.data[0], node.operands[0], bias, node.data[1])

    def sum(self, terms: Ids, bounds: np.ndarray) -> Ids:
        """For each i, the sum of `terms[bounds[i] : bounds[i + 1]]`."""
        counts = np.concatenate([[0], np.cumsum(self.differentiable[terms])])
        return self._add("sum", (terms,), bounds, np.diff(counts[bounds]) > 0)

    def matrix(self, places: np.ndarray, learned: np.ndarray) -> Matrix:
        """The one `Matrix` with these places."""
        return self._known.setdefault(
            (places.shape, places.tobytes(), learned.tobytes()), Matrix(places, learned)
        )

    def linear(self, matrix: Matrix, x: Ids, bias: Ids | None = None, transposed: bool = False) -> Ids:
        """matrix·x + bias, or the same with the matrix transposed."""
        bias = self.zeros(matrix.places.shape[transposed]) if bias is None else bias
        through_product = self.differentiable[x].any() or matrix.learned.any()
        return self._add(
            "linear", (x, bias), (matrix, transposed), self.differentiable[bias] | through_product
        )

    def chain(self, node: Node, operand: int, g: Ids) -> Ids:
        """g times the derivative of an elementwise node by one of its operands."""
        op = OPS[node.op]
        if not callable(partial := op.partials[operand]):
            return g if partial == 1 else self.elementwise("neg", g)
        needed = [(node.ids, *node.operands)[place] for place in op.needs(operand)]
        return self._add("chain", (g, *needed), (node.op, operand), np.zeros(len(g), bool))

    def owners(self, ids: Ids) -> list[int]:
        """The indices of the nodes that compute these numbers."""
        return sorted(set(self._owners[ids].ravel().tolist()))

    def ancestors(self, results: Iterable[Ids]) -> list[Node]:
        """The nodes that the results depend on, in the order of computation."""
        needed = {index for ids in results if len(ids) for index in self.owners(ids)}
        for index in range(max(needed, default=0), -1, -1):
            if index in needed:
                needed.update(*(self.owners(x) for x in self.nodes[index].operands if len(x)))
        return [self.nodes[index] for index in sorted(needed)]
