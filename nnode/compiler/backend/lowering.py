"""Lowers a graph and its derivatives to the interpreter's instructions, and gives each value an address."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nnode.compiler.backend.dense import gradient_order, packed
from nnode.compiler.backend.interpreter import (
    CONSTANTS,
    COTANGENTS,
    FRAME,
    GRADIENT,
    OPCODES,
    SCRATCH,
    SEGMENTS,
    WEIGHTS,
    WORDS,
    Interpreter,
)
from nnode.compiler.backend.program import ACCUMULATE, FORWARD, PROJECT, REVERSE, TANGENT, Program
from nnode.compiler.errors import Unsupported
from nnode.compiler.ir.autodiff import Pullback, jvp, projections, vjp
from nnode.compiler.ir.graph import Graph, Ids, Matrix, Node
from nnode.compiler.ir.ops import OPS
from nnode.compiler.native.library import address_of, host_processor, load
from nnode.compiler.native.struct import Struct
from nnode.compiler.native.vectors import VECTOR_BYTES

DTYPE_NAMES = {torch.float32: "float32", torch.float64: "float64"}


@dataclass(eq=False)
class Executable:
    """A function that the interpreter can run."""

    program: Program
    tables: dict[str, np.ndarray]
    """What the program points to."""
    dtype: torch.dtype
    input_sizes: list[int]
    output_sizes: list[int]
    """For one row."""
    literals: list[float]
    used_inputs: list[bool]
    smooth: bool
    """Whether all ops that the gradient passes through have two continuous derivatives."""
    interpreter: int
    """The address of the compiled `Interpreter.interpret`."""
    results: dict[int, list[int]]
    """For each routine, the addresses of the values that its caller reads."""
    runs: int = 0
    """The evaluations of a tile so far, as `unrolling` counts them."""
    engines: list[object] = field(default_factory=list)
    """They own the code that `unrolling` made."""

    def for_rows(self, rows: int) -> Executable:
        """The same instructions for a batch of another size, which has the same `batch_kind`."""
        program = Program.from_buffer_copy(self.program)
        program.rows = rows
        return replace(self, program=program)


def native(cls: type[Struct], dtype: torch.dtype) -> SimpleNamespace:
    """The compiled entries of a struct. Raises `Unsupported` if this host cannot run compiled code."""
    if functions := load(cls, DTYPE_NAMES[dtype]):
        return functions
    raise Unsupported("compiled code does not run on this machine")


def max_weight_bytes(rows: int) -> int:
    """Weights past 1 MiB leave a core's own cache, and torch's products on many rows are then faster.

    Not so on AMD's processors, where MKL reaches half the speed of these kernels.
    """
    return 2**22 if rows <= 32 or host_processor()[0].startswith("znver") else 2**20


def tile_rows(rows: int, itemsize: int) -> int:
    """The rows in a tile of a batch: one in each lane of a vector, unless most lanes would be idle."""
    return VECTOR_BYTES // itemsize if rows > 2 else 1


def batch_kind(rows: int, dtype: torch.dtype) -> tuple[int, int]:
    """All that lowering takes from the size of the batch."""
    return tile_rows(rows, dtype.itemsize), max_weight_bytes(rows)


def lower(
    graph: Graph,
    inputs: Sequence[Ids],
    outputs: Sequence[Ids],
    rows: int,
    dtype: torch.dtype,
    tangent: bool = False,
) -> Executable:
    """Lower the function from `inputs` to `outputs`, with the derivatives of its first output.

    Args:
        graph: Its nodes, to which those of the derivatives are added.
        inputs: The graph's "input" nodes.
        outputs: Any numbers of the graph.
        rows: The size of the batch.
        dtype: float32 or float64.
        tangent: Whether to include the routine `TANGENT`. Default False.
    """
    interpreter = address_of(native(Interpreter, dtype).interpret)
    primal = graph.ancestors(outputs)
    output_cotangent = graph.input(len(outputs[0]))
    input_tangent = graph.input(len(inputs[0]))
    pullback = vjp(graph, outputs[0], output_cotangent, inputs)
    output_tangent = jvp(graph, outputs[0], inputs[0], input_tangent) if tangent else input_tangent
    others = [
        g for x, g in zip(inputs[1:], pullback.inputs[1:], strict=True) if graph.differentiable[x].any()
    ]
    projected = projections(graph, pullback, others)
    terms = [g for _, g in pullback.constants] + [x for use in pullback.matrices for x in use[1:]]

    code = _Assembler(graph, rows, dtype.itemsize)
    needs = {FORWARD: outputs, TANGENT: [output_tangent], REVERSE: [*pullback.inputs, *terms]}
    needs |= {PROJECT: [projected], ACCUMULATE: terms}
    code.plan(needs, kept=pullback.inputs)
    for x in inputs:
        code.allocate(x, FRAME)
    code.allocate(output_cotangent, COTANGENTS)
    code.allocate(input_tangent, SCRATCH)
    outputs_at = code.routine(FORWARD, outputs)
    forward_weights, forward_cost = code.sizes[WEIGHTS], code.cost
    if forward_weights * dtype.itemsize > max_weight_bytes(rows):
        raise Unsupported("it is so wide that torch is faster")
    (output_tangent_at,) = code.routine(TANGENT, [output_tangent])
    input_cotangents_at = code.routine(REVERSE, pullback.inputs, COTANGENTS)
    reverse_weights = code.sizes[WEIGHTS]
    (projections_at,) = code.routine(PROJECT, [projected])
    code.accumulate(pullback)

    lists = code.tables() | {
        "inputs_at": [code.addresses[x[0]] for x in inputs],
        "outputs_at": outputs_at,
        "input_cotangents_at": input_cotangents_at,
    }
    tables = {name: np.ascontiguousarray(table, np.int64) for name, table in lists.items()}
    first = tables["instructions"].ctypes.data
    spans = [code.spans[routine] for routine in sorted(code.spans)]
    tables["routines"] = np.array(
        [(interpreter, first + 8 * WORDS * x.start, len(x)) for x in spans], np.int64
    )
    program = Program(
        **{name: table.ctypes.data for name, table in tables.items() if name != "instructions"},
        lanes=code.lanes,
        itemsize=dtype.itemsize,
        width=code.width,
        rows=rows,
        cost=forward_cost,
        constants_size=code.padded_size(CONSTANTS),
        weights_size=code.sizes[WEIGHTS],
        forward_weights_size=forward_weights,
        reverse_weights_size=reverse_weights,
        frame_size=code.padded_size(FRAME),
        scratch_size=code.padded_size(SCRATCH),
        cotangents_size=code.padded_size(COTANGENTS),
        gradient_size=code.sizes[GRADIENT],
        output_cotangent_at=code.addresses[output_cotangent[0]],
        input_tangent_at=code.addresses[input_tangent[0]],
        output_tangent_at=output_tangent_at,
        projections_at=projections_at,
        projection_count=len(projected),
        varying_count=tables["varying_offsets"].size // 2,
    )
    used = {node.ids[0] for node in primal}
    kinked = [node for node in primal if node.op in OPS and not OPS[node.op].smooth]
    return Executable(
        program,
        tables,
        dtype,
        list(map(len, inputs)),
        list(map(len, outputs)),
        graph.literals,
        [x[0] in used for x in inputs],
        not any(graph.differentiable[node.ids].any() for node in kinked),
        interpreter,
        code.results,
    )


def _runs(places: np.ndarray, width: int) -> np.ndarray:
    """Whole vectors of places as evenly spaced runs, [runs, 3]: the first place, stride and length."""
    vectors = places.reshape(-1, width)
    strides = np.diff(vectors, axis=1, append=0)
    begins_run = np.zeros(vectors.shape, bool)
    begins_run[:, 0] = True
    for lane in range(2, width):  # a run's second place sets its stride
        begins_run[:, lane] = ~begins_run[:, lane - 1] & (strides[:, lane - 1] != strides[:, lane - 2])
    starts = np.flatnonzero(begins_run)
    return np.column_stack([places[starts], strides.ravel()[starts], np.diff(starts, append=len(places))])


def _with_blocks(runs: np.ndarray, width: int) -> np.ndarray:
    """Merge the runs that are `width` neighbouring columns of a matrix into one of length width²."""
    first, stride, length = runs.T
    is_column = (length == width) & (stride > 1)
    follows = is_column[1:] & is_column[:-1] & (np.diff(first) == 1) & (np.diff(stride) == 0)
    edges = np.flatnonzero(np.concatenate([[True], ~follows, [True]])).tolist()
    merged, is_kept = runs.copy(), np.ones(len(runs), bool)
    for low, high in pairwise(edges):
        for start in range(low, high - width + 1, width):
            merged[start, 2] = width * width
            is_kept[start + 1 : start + width] = False
    return merged[is_kept]


class _Assembler:
    """Emits the routines one after the other. Offsets and sizes count reals."""

    def __init__(self, graph: Graph, rows: int, itemsize: int) -> None:
        self.graph, self.rows, self.width = graph, rows, VECTOR_BYTES // itemsize
        self.lanes = tile_rows(rows, itemsize)
        self.addresses = np.full(len(graph.differentiable), -1)
        self.sizes = [0] * SEGMENTS
        self.instructions: list[list[int]] = []
        self.routes: list[int] = []
        self.spans: dict[int, range] = {}
        """For each routine, the positions of its instructions."""
        self.results: dict[int, list[int]] = {ACCUMULATE: []}
        self.cost = 100
        self.places: dict[int, list[np.ndarray]] = {CONSTANTS: [], WEIGHTS: [], GRADIENT: []}
        """For each of these segments, where its numbers are among the flat constants."""
        self.varying: dict[Node, list[int]] = {}
        """For constants that differ from row to row, their offsets in `CONSTANTS` and `GRADIENT`."""
        self.matrices: dict[tuple[Matrix, bool | None], int] = {}
        self.gathered: dict[bytes, int] = {}

    def plan(self, needs: dict[int, Sequence[Ids]], kept: Sequence[Ids]) -> None:
        """Give each node to the first routine that needs it, and find those that a later one reads."""
        graph = self.graph
        self.outlives_routine: set[Node] = set()
        primal = set(graph.ancestors(needs[FORWARD]))
        reverse_results = set(graph.ancestors(needs[REVERSE]))
        self.nodes = {routine: graph.ancestors(results) for routine, results in needs.items()}
        for routine in (FORWARD, REVERSE, TANGENT, PROJECT):
            shared = primal if routine in (REVERSE, TANGENT) else primal | reverse_results
            own = [n for n in self.nodes[routine] if routine == FORWARD or n not in shared]
            self.nodes[routine] = own
        self.nodes[ACCUMULATE] = []
        for routine, nodes in self.nodes.items():
            own_nodes = set(nodes)
            read = [*(x for node in nodes for x in node.operands), *needs[routine]]
            self.outlives_routine |= {
                node for x in read for node in self._sources(x) if node not in own_nodes
            }
        self.outlives_routine |= {node for x in kept for node in self._sources(x)}

    def _sources(self, ids: Ids) -> list[Node]:
        """The nodes whose memory holds these numbers. A "detach" has none of its own."""
        owners = [self.graph.nodes[index] for index in self.graph.owners(ids)] if len(ids) else []
        return [
            n for node in owners for n in (self._sources(node.operands[0]) if node.op == "detach" else [node])
        ]

    def reserve(self, segment: int, size: int) -> int:
        """The address of room for `size` reals, in whole vectors."""
        offset = self.sizes[segment]
        self.sizes[segment] += size + -size % self.width
        return offset << 3 | segment

    def padded_size(self, segment: int) -> int:
        """Whole vectors, and whole blocks of them in `outer`, are read past the last value."""
        return self.sizes[segment] + self.width * self.lanes

    def allocate(self, ids: Ids, segment: int) -> int:
        address = self.reserve(segment, len(ids) * self.lanes)
        self.addresses[ids] = address + 8 * self.lanes * np.arange(len(ids))
        return address

    def emit(self, opcode: object, count: int, *words: int) -> None:
        self.instructions.append([OPCODES[opcode], count, *words, *[0] * (WORDS - 2 - len(words))])
        self.cost += 4 + 4 * count // self.width

    def emit_sum(self, out: int, terms: Ids, bounds: np.ndarray) -> None:
        self.emit("sum", len(bounds) - 1, out, len(self.routes))
        self.routes += [*bounds.tolist(), *self.addresses[terms].tolist()]
        self.cost += 2 * len(terms)

    def operand(self, ids: Ids, segment: int = SCRATCH) -> int:
        """The address at which the numbers lie side by side, after copying them there if need be."""
        addresses = self.addresses[ids]
        if (np.diff(addresses) == 8 * self.lanes).all():
            return int(addresses[0]) if len(ids) else segment
        key = addresses.tobytes() + bytes([segment])
        if key not in self.gathered:
            self.gathered[key] = self.reserve(segment, len(ids) * self.lanes)
            self.emit_sum(self.gathered[key], ids, np.arange(len(ids) + 1))
        return self.gathered[key]

    def _add_places(self, segment: int, places: np.ndarray, reals_each: int, padding: int) -> int:
        address = self.reserve(segment, len(places) * reals_each)
        missing = -len(places) * reals_each % self.width // reals_each
        self.places[segment].append(np.pad(places, (0, missing), constant_values=padding))
        return address

    def _constant(self, node: Node) -> None:
        address = self._add_places(CONSTANTS, node.data[0], self.lanes, self.graph.zero_place)
        self.addresses[node.ids] = address + 8 * self.lanes * np.arange(len(node.ids))
        if len(node.data) > 1:
            self.varying[node] = [address >> 3, -1]

    def _linear(self, node: Node, segment: int) -> None:
        (matrix, transposed), (x, bias) = node.data, node.operands
        if node.data not in self.matrices:
            places = packed(
                matrix.places.T if transposed else matrix.places, self.width, self.graph.zero_place
            )
            self.matrices[node.data] = self._add_places(WEIGHTS, places, 1, self.graph.zero_place)
        operands = self.operand(x), self.operand(bias), self.matrices[node.data], len(x)
        self.emit("linear", len(node.ids), self.allocate(node.ids, segment), *operands)
        self.cost += matrix.places.size * self.lanes // self.width

    def end(self, routine: int) -> None:
        """The routine consists of the instructions since the last one's end."""
        start = max((span.stop for span in self.spans.values()), default=0)
        self.spans[routine] = range(start, len(self.instructions))
        self.gathered.clear()

    def routine(self, routine: int, results: Sequence[Ids], result_segment: int = SCRATCH) -> list[int]:
        """Emit a routine, and return the addresses of its results."""
        lasting = FRAME if routine == FORWARD else COTANGENTS if routine == REVERSE else SCRATCH
        for node in self.nodes[routine]:
            segment = lasting if node in self.outlives_routine else SCRATCH
            if node.op == "constant" and self.addresses[node.ids[0]] < 0:
                self._constant(node)
            elif node.op == "detach":
                self.addresses[node.ids] = self.addresses[node.operands[0]]
            elif node.op == "sum":
                self.emit_sum(self.allocate(node.ids, segment), node.operands[0], node.data)
            elif node.op == "linear":
                self._linear(node, segment)
            elif node.op not in ("input", "constant"):
                operands = [self.operand(x) for x in node.operands]
                out = self.allocate(node.ids, segment)
                self.emit(node.data or node.op, len(node.ids) * self.lanes, out, *operands)
        addresses = [self.operand(x, result_segment) for x in results]
        self.results[routine] = [
            first + 8 * self.lanes * n
            for first, x in zip(addresses, results, strict=True)
            for n in range(len(x))
        ]
        self.end(routine)
        return addresses

    def accumulate(self, pullback: Pullback) -> None:
        """Emit the routine that sums the gradient of the constants."""
        for node, g in pullback.constants:
            learned = self.graph.differentiable[node.ids] & (node not in self.varying)
            total = self._add_places(GRADIENT, np.where(learned, node.data[0], -1).repeat(self.lanes), 1, -1)
            if node in self.varying:
                self.varying[node][1] = total >> 3
            self.emit("add", len(g) * self.lanes, total, total, self.operand(g))
        for matrix, g, x in pullback.matrices:
            if (matrix, None) not in self.matrices:
                places = gradient_order(np.where(matrix.learned, matrix.places, -1), self.width, self.lanes)
                self.matrices[matrix, None] = self._add_places(GRADIENT, places, 1, -1)
            self.emit(
                "outer", len(g), self.matrices[matrix, None], self.operand(g), self.operand(x), 0, len(x)
            )
        self.end(ACCUMULATE)

    def tables(self) -> dict[str, Any]:
        """The program's tables that follow from the instructions."""
        self.places[CONSTANTS].append(np.full(self.width, self.graph.zero_place))
        constants, weights, gradient = (np.concatenate([[], *parts]) for parts in self.places.values())
        offsets: list[list[int]] = [[], []]
        for node, (value, total) in self.varying.items():
            steps = self.lanes * np.arange(len(node.ids))
            offsets[0] += (value + steps).tolist()
            offsets[1] += (
                np.where(self.graph.differentiable[node.ids], total + steps, -1).tolist()
                if total >= 0
                else [-1] * len(steps)
            )
        return {
            "instructions": self.instructions,
            "routes": self.routes,
            "constant_places": constants,
            "weight_runs": _with_blocks(_runs(weights, self.width), self.width),
            "gradient_runs": _runs(np.where(gradient < 0, self.graph.zero_place, gradient), self.width),
            "varying_places": np.concatenate([np.zeros((self.rows, 0)), *(n.data for n in self.varying)], 1),
            "varying_offsets": offsets,
        }
