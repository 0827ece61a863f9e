"""A lowered function as machine code sees it, with the steps that every user of one takes."""

from typing import Any

from nnode.compiler.backend.dense import transposed
from nnode.compiler.backend.interpreter import Interpreter
from nnode.compiler.native.struct import Ints, Reals, call, cast, struct
from nnode.compiler.native.vectors import Code, Integer, Pointer, kernel

FORWARD, TANGENT, REVERSE, PROJECT, ACCUMULATE = range(5)
"""The routines. All but the first read the frame that `FORWARD` filled.

| Routine | Computes |
|---|---|
| `FORWARD` | The outputs |
| `TANGENT` | The first output's change for a change of the first input |
| `REVERSE` | The inputs' cotangents, from the first output's |
| `PROJECT` | After `REVERSE`, a few numbers that are linear in the constants' gradient |
| `ACCUMULATE` | After `REVERSE`, that gradient, which it adds to the segment `GRADIENT` |
"""


@kernel
def copy_vector(code: Code, target: Pointer, source: Pointer) -> None:
    """Copy one vector, without the call that `copy_bytes` makes."""
    target.store(0, source.load())


@kernel
def _copy_transposed(code: Code, target: Pointer, source: Pointer, stride: Integer) -> None:
    """Copy the columns of a square block, whose rows are vectors that lie `stride` apart."""
    for n, column in enumerate(transposed([source.load(stride * n) for n in range(code.lanes)])):
        target.store(n * code.lanes, column)


@kernel
def _add_vector(code: Code, target: Pointer, source: Pointer) -> None:
    target.store(0, target.load() + source.load())


@kernel
def _add_lanes(code: Code, target: Pointer, source: Pointer) -> None:
    """Add the sum of a vector's lanes to one number."""
    total = source.load()
    for shift in range(code.lanes.bit_length() - 2, -1, -1):
        total = total + total.shuffle(total, [lane ^ 1 << shift for lane in range(code.lanes)])
    target[0] = target[0] + code.variable(total)[0]


@struct
class Program(Interpreter):
    """Sizes count reals. A name that ends in `_at` is an address in a segment, or a table of them."""

    routines: Ints
    """[routines, 3]: the address of the function that runs each, that of its first instruction, and their
    count. The function is `Interpreter.interpret`, until `unrolling` replaces it."""
    itemsize: int
    width: int
    """The reals in a vector."""
    rows: int
    cost: int
    """Roughly, the vector operations in one evaluation of a tile."""
    constants_size: int
    weights_size: int
    forward_weights_size: int
    reverse_weights_size: int
    """The matrices that `FORWARD` needs come first, and those that only `PROJECT` needs come last."""
    frame_size: int
    scratch_size: int
    cotangents_size: int
    gradient_size: int
    inputs_at: Ints
    outputs_at: Ints
    input_cotangents_at: Ints
    output_cotangent_at: int
    input_tangent_at: int
    output_tangent_at: int
    projections_at: int
    projection_count: int
    # Where each number of a segment is in the flat vector of constants.
    constant_places: Ints
    weight_runs: Ints
    gradient_runs: Ints
    """[runs, 3]: the first place, the stride and the length of each evenly spaced run of places. A run of
    weights that is longer than a vector stands for the columns of a square block."""
    # The constants that differ from row to row.
    varying_count: int
    varying_places: Ints
    """[rows, varying_count]"""
    varying_offsets: Ints
    """[2, varying_count]: in the segment `CONSTANTS`, and in `GRADIENT` or else -1."""

    def run(self, routine: int, segments: Any) -> None:
        """`segments` holds the address of each segment."""
        entry = self.routines + 3 * routine
        call(entry[0], self, entry[1], entry[2], segments)

    def locate(self, address: int, segments: Any) -> Reals:
        return cast(segments[address & 7], Reals) + (address >> 3)

    def pack_weights(self, weights: Any, flat: Any, count: int) -> None:
        """Fill at least the first `count` numbers of the segment `WEIGHTS`."""
        run = self.weight_runs
        while count > 0:
            source, stride, length = flat + run[0], run[1], run[2]
            if stride == 1 and length == self.width:
                copy_vector(weights, source)
            elif length > self.width:
                _copy_transposed(weights, source, stride)
            else:
                for i in range(length):
                    weights[i] = source[i * stride]
            weights, run, count = weights + length, run + 3, count - length

    def load_constants(self, constants: Any, flat: Any) -> None:
        """Fill the segment with those that all rows share."""
        lanes = self.lanes
        for number in range(self.constants_size // lanes):
            value = flat[self.constant_places[number]]
            for lane in range(lanes):
                constants[number * lanes + lane] = value

    def load_varying(self, constants: Any, flat: Any, first_row: int) -> None:
        """Fill in the constants of a tile's own rows. Lanes past the last row repeat it."""
        for lane in range(self.lanes if self.varying_count else 0):
            places = self.varying_places + min(first_row + lane, self.rows - 1) * self.varying_count
            for n in range(self.varying_count):
                constants[self.varying_offsets[n] + lane] = flat[places[n]]

    def take_varying_gradient(self, gradient: Any, by_row: Any, first_row: int) -> None:
        """Move a tile's gradient of its own rows' constants to `by_row` [rows, varying_count]."""
        for n in range(self.varying_count):
            offset = self.varying_offsets[self.varying_count + n]
            for lane in range(self.lanes):
                if first_row + lane < self.rows:
                    by_row[(first_row + lane) * self.varying_count + n] = (
                        gradient[offset + lane] if offset >= 0 else 0
                    )
                if offset >= 0:
                    gradient[offset + lane] = 0

    def scatter_gradient(self, flat_gradient: Any, gradient: Any, by_row: Any) -> None:
        """Add the segment `GRADIENT`, and what was taken from it, to the gradient of the flat constants.

        Padding is added to the entry of the literal zero, which nobody reads.
        """
        run, count = self.gradient_runs, self.gradient_size
        while count > 0:
            target, stride, length = flat_gradient + run[0], run[1], run[2]
            if stride == 1 and length == self.width:
                _add_vector(target, gradient)
            elif stride == 0 and length == self.width:
                _add_lanes(target, gradient)
            else:
                for i in range(length):
                    target[i * stride] += gradient[i]
            gradient, run, count = gradient + length, run + 3, count - length
        for i in range(self.rows * self.varying_count):
            flat_gradient[self.varying_places[i]] += by_row[i]

    def read_row(self, tile: Any, lane: int, row: Any, size: int) -> None:
        """Copy `size` consecutive numbers into one lane."""
        lanes = self.lanes
        for d in range(size):
            tile[d * lanes + lane] = row[d]

    def write_row(self, row: Any, tile: Any, lane: int, size: int) -> None:
        """Copy one lane into `size` consecutive numbers."""
        lanes = self.lanes
        for d in range(size):
            row[d] = tile[d * lanes + lane]
