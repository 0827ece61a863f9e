"""Forward and reverse mode, as transforms that add nodes to a graph."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nnode.compiler.ir.graph import Graph, Ids, Matrix, Node
from nnode.compiler.ir.ops import OPS

_NO_TANGENT = -1
_PROJECTION = np.random.default_rng(0).uniform(0.5, 1, 61) * np.where(np.arange(61) ** 2 % 61 < 31, 1, -1)
"""Irregular weights of both signs, so that no symmetry of a function hides a component from a projection."""


def jvp(graph: Graph, outputs: Ids, inputs: Ids, tangent: Ids) -> Ids:
    """Forward mode: the change of `outputs` when `inputs` change by `tangent`, and all else stays fixed."""
    nodes = graph.ancestors([outputs])
    tangents = np.full(len(graph.differentiable), _NO_TANGENT)
    tangents[inputs] = tangent

    def of(ids: Ids) -> Ids:
        return np.where(tangents[ids] == _NO_TANGENT, graph.zeros(len(ids)), tangents[ids])

    for node in nodes:
        moving = [n for n, operand in enumerate(node.operands) if (tangents[operand] != _NO_TANGENT).any()]
        if not moving or node.op == "detach":
            continue
        if node.op == "sum":
            tangents[node.ids] = graph.sum(of(node.operands[0]), node.data)
        elif node.op == "linear":
            matrix, transposed = node.data
            tangents[node.ids] = graph.linear(matrix, of(node.operands[0]), of(node.operands[1]), transposed)
        elif moving := [n for n in moving if OPS[node.op].partials[n] is not None]:
            total, *others = (graph.chain(node, n, of(node.operands[n])) for n in moving)
            for other in others:
                total = graph.elementwise("add", total, other)
            tangents[node.ids] = total
    return of(outputs)


@dataclass
class Pullback:
    """The results of reverse mode. Cotangents of constants are left as terms, to be summed over the rows."""

    inputs: list[Ids] = field(default_factory=list)
    """The cotangent of each input."""
    constants: list[tuple[Node, Ids]] = field(default_factory=list)
    """Each learned "constant" node, with its cotangent."""
    matrices: list[tuple[Matrix, Ids, Ids]] = field(default_factory=list)
    """(matrix, g, x) for each use of a learned matrix, whose gradient is the outer product g·xᵀ."""


def vjp(graph: Graph, outputs: Ids, cotangent: Ids, inputs: Sequence[Ids]) -> Pullback:
    """Reverse mode: carry the `cotangent` of `outputs` back to the `inputs` and the learned constants."""
    result, nodes = Pullback(), graph.ancestors([outputs])
    terms: dict[Node, list[tuple[np.ndarray, Ids]]] = defaultdict(list)
    """For each node, parts of its cotangent: positions in the node, and the numbers to add there."""

    def contribute(targets: Ids, values: Ids) -> None:
        wanted = graph.differentiable[targets]
        for index in graph.owners(targets[wanted]) if wanted.any() else ():
            owner = graph.nodes[index]
            mine = wanted & (targets >= owner.ids[0]) & (targets <= owner.ids[-1])
            terms[owner].append((targets[mine] - owner.ids[0], values[mine]))

    contribute(outputs, cotangent)
    found: dict[int, Ids] = {}
    for node in reversed(nodes):
        if node not in terms:
            continue
        g = _total(graph, len(node.ids), terms.pop(node))
        if node.op == "input":
            found[node.ids[0]] = g
        elif node.op == "constant":
            result.constants.append((node, g))
        elif node.op == "sum":
            contribute(node.operands[0], g.repeat(np.diff(node.data)))
        elif node.op == "linear":
            (matrix, _), (x, bias) = node.data, node.operands
            contribute(bias, g)
            if graph.differentiable[x].any():
                contribute(x, graph.linear(matrix, g, transposed=True))
            if matrix.learned.any():
                result.matrices.append((matrix, g, x))
        else:
            for n, operand in enumerate(node.operands):
                if OPS[node.op].partials[n] is not None and graph.differentiable[operand].any():
                    contribute(operand, graph.chain(node, n, g))
    result.inputs = [found[x[0]] if x[0] in found else graph.zeros(len(x)) for x in inputs]
    return result


def _total(graph: Graph, size: int, parts: list[tuple[np.ndarray, Ids]]) -> Ids:
    """Add up the parts of a cotangent. Those that cover the whole vector are added as vectors."""
    whole, scattered = [], []
    for positions, values in parts:
        if len(positions) == size and len(np.unique(positions)) == size:
            whole.append(values[np.argsort(positions)])
        else:
            scattered.append((positions, values))
    if scattered:
        positions, values = (np.concatenate(each) for each in zip(*scattered, strict=True))
        order = np.argsort(positions, kind="stable")
        whole.append(graph.sum(values[order], np.searchsorted(positions[order], np.arange(size + 1))))
    total, *others = whole
    for other in others:
        total = graph.elementwise("add", total, other)
    return total


def projections(graph: Graph, pullback: Pullback, inputs: Sequence[Ids]) -> Ids:
    """One number for each term of the gradient, and for each of these input cotangents.

    Each is a fixed linear function of its term, so it varies as the term does, at a fraction of the cost: an
    outer product g·xᵀ is projected as (r·g)(r·x).
    """

    def projected(x: Ids) -> Ids:
        if len(x) == 1:
            return x
        places = np.resize([graph.literal(weight) for weight in _PROJECTION[: len(x)]], (1, len(x)))
        return graph.linear(graph.matrix(places, np.zeros(places.shape, bool)), x)

    parts = [projected(g) for g in (*inputs, *(g for _, g in pullback.constants))]
    if pullback.matrices:
        left = np.concatenate([projected(g) for _, g, _ in pullback.matrices])
        right = np.concatenate([projected(x) for _, _, x in pullback.matrices])
        parts.append(graph.elementwise("mul", left, right))
    return np.concatenate([np.zeros(0, int), *parts])
