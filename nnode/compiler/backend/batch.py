"""Runs an executable over a whole batch, forwards and backwards."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any

import torch
from torch import Tensor

from nnode.compiler.backend.interpreter import (
    CONSTANTS,
    COTANGENTS,
    FRAME,
    GRADIENT,
    SCRATCH,
    SEGMENTS,
    SOURCES,
    WEIGHTS,
)
from nnode.compiler.backend.lowering import Executable, native
from nnode.compiler.backend.program import ACCUMULATE, FORWARD, REVERSE, TANGENT, Program
from nnode.compiler.native.struct import Ints, Reals, Struct, cast, clear_bytes, copy_bytes, entry, struct


@struct
class Passes(Struct):
    """Arrays of rows are [rows, size], and contiguous."""

    TITLE = "the {} passes over a batch"
    SOURCES = SOURCES

    program: Annotated[Any, Program]
    segments: Ints
    frames: int
    """One for each tile, kept from the forward pass for the backward one."""
    input_count: int
    input_sizes: Ints
    inputs: Ints
    input_cotangents: Ints
    """The address of each input's array, and of its cotangent's or else 0."""
    output_size: int
    output: Reals
    flat: Reals
    flat_gradient: Reals
    varying_gradient: Reals
    source_count: int
    sources: Ints
    """[source_count, 4]: the address of a tensor and of its gradient or 0, and its place and size in
    `flat`."""
    # The arguments and the result of `squared_error`.
    targets: Reals
    divisor: float
    loss: float

    def enter_tile(self, first_row: int) -> int:
        """Point the segments at a tile, and return how many rows it has."""
        program = self.program
        self.segments[FRAME] = (
            self.frames + first_row // program.lanes * program.frame_size * program.itemsize
        )
        program.load_varying(cast(self.segments[CONSTANTS], Reals), self.flat, first_row)
        return min(program.lanes, program.rows - first_row)

    def read_rows(self, address: int, rows: Any, size: int, first_row: int, count: int) -> None:
        """Lanes past the last row repeat it, since zeros might not be in the function's domain."""
        program = self.program
        for lane in range(program.lanes):
            row = rows + (first_row + min(lane, count - 1)) * size
            program.read_row(program.locate(address, self.segments), lane, row, size)

    def write_rows(self, rows: Any, address: int, size: int, first_row: int, count: int) -> None:
        program = self.program
        for lane in range(count):
            program.write_row(
                rows + (first_row + lane) * size, program.locate(address, self.segments), lane, size
            )

    @entry
    def forward(self) -> None:
        program = self.program
        for n in range(self.source_count):
            source = self.sources + 4 * n
            copy_bytes(self.flat + source[2], source[0], source[3] * program.itemsize)
        program.pack_weights(cast(self.segments[WEIGHTS], Reals), self.flat, program.reverse_weights_size)
        program.load_constants(cast(self.segments[CONSTANTS], Reals), self.flat)
        for first in range(0, program.rows, program.lanes):
            count = self.enter_tile(first)
            for n in range(self.input_count):
                self.read_rows(
                    program.inputs_at[n], cast(self.inputs[n], Reals), self.input_sizes[n], first, count
                )
            program.run(FORWARD, self.segments)
            self.write_rows(self.output, program.outputs_at[0], self.output_size, first, count)

    @entry
    def forward_from(self, first_input: int) -> None:
        self.inputs[0] = first_input
        self.forward()

    @entry
    def tangent(self, change: int, result: int) -> None:
        program = self.program
        for first in range(0, program.rows, program.lanes):
            count = self.enter_tile(first)
            self.read_rows(program.input_tangent_at, cast(change, Reals), self.input_sizes[0], first, count)
            program.run(TANGENT, self.segments)
            self.write_rows(cast(result, Reals), program.output_tangent_at, self.output_size, first, count)

    @entry
    def backward(self, cotangent: int) -> None:
        program, size = self.program, self.output_size
        gradient = cast(self.segments[GRADIENT], Reals)
        clear_bytes(gradient, program.gradient_size * program.itemsize)
        for first in range(0, program.rows, program.lanes):
            count = self.enter_tile(first)
            seed = program.locate(program.output_cotangent_at, self.segments)
            if count < program.lanes:
                clear_bytes(seed, size * program.lanes * program.itemsize)
            for lane in range(count):
                program.read_row(seed, lane, cast(cotangent, Reals) + (first + lane) * size, size)
            program.run(REVERSE, self.segments)
            program.run(ACCUMULATE, self.segments)
            program.take_varying_gradient(gradient, self.varying_gradient, first)
            for n in range(self.input_count):
                if self.input_cotangents[n]:
                    rows = cast(self.input_cotangents[n], Reals)
                    self.write_rows(rows, program.input_cotangents_at[n], self.input_sizes[n], first, count)
        program.scatter_gradient(self.flat_gradient, gradient, self.varying_gradient)
        for n in range(self.source_count):
            source = self.sources + 4 * n
            total, part = cast(source[1], Reals), self.flat_gradient + source[2]
            for i in range(source[3] if total else 0):
                total[i] += part[i]
                part[i] = 0

    @entry
    def squared_error(self, first_input: int) -> None:
        """Set `loss` to Σ(output − targets)² / divisor, and pull back its gradient."""
        self.forward_from(first_input)
        total, output = 0.0, self.output
        for i in range(self.program.rows * self.output_size):
            error = output[i] - self.targets[i]
            total += error * error
            output[i] = 2 * error / self.divisor
        self.backward(cast(output, int))
        self.loss = total / self.divisor


class Batch:
    """An executable with the memory to run it on all of its rows, in one thread.

    Args:
        executable: What to run. Only its first output is computed.
        flat: Its constants, which each forward pass reads afresh.

    Attributes:
        flat_gradient: Like `flat`. Each backward pass adds to it.
        output: [rows, size], which each forward pass writes over.
        passes, address: Its `Passes` and their address, through which compiled code can run it.
        native: Their compiled entries.
    """

    def __init__(self, executable: Executable, flat: Tensor) -> None:
        program, count = executable.program, len(executable.input_sizes)
        self.executable = executable
        self.flat = flat
        self.flat_gradient = torch.zeros_like(flat)
        self.output = flat.new_empty(program.rows, executable.output_sizes[0])
        sizes = [0] * SEGMENTS
        sizes[CONSTANTS], sizes[WEIGHTS] = program.constants_size, program.weights_size
        sizes[SCRATCH] = program.scratch_size
        sizes[COTANGENTS] = program.cotangents_size
        sizes[FRAME] = -(-program.rows // program.lanes) * program.frame_size
        sizes[GRADIENT] = program.gradient_size
        self._memory = [flat.new_zeros(size) for size in (*sizes, program.rows * program.varying_count)]
        self._segments = (ctypes.c_int64 * SEGMENTS)(*(x.data_ptr() for x in self._memory[:SEGMENTS]))
        self._sizes = (ctypes.c_int64 * count)(*executable.input_sizes)
        self._inputs = (ctypes.c_int64 * count)()
        self._cotangents = (ctypes.c_int64 * count)()
        self.passes = Passes(
            program=ctypes.addressof(program),
            segments=ctypes.addressof(self._segments),
            frames=self._segments[FRAME],
            input_count=count,
            input_sizes=ctypes.addressof(self._sizes),
            inputs=ctypes.addressof(self._inputs),
            input_cotangents=ctypes.addressof(self._cotangents),
            output_size=executable.output_sizes[0],
            output=self.output.data_ptr(),
            flat=flat.data_ptr(),
            flat_gradient=self.flat_gradient.data_ptr(),
            varying_gradient=self._memory[-1].data_ptr(),
        )
        self.address = ctypes.addressof(self.passes)
        self.native = native(Passes, executable.dtype)

    def follow(self, captured: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """From now on, read the captured tensors afresh in each forward pass, and add to these gradients of
        them.

        A tensor that is not contiguous or has another dtype must have no gradient, and keeps its present
        values.
        """
        places = accumulate((x.numel() for x in captured), initial=0)
        sources = [
            (x.data_ptr(), 0 if gradient is None else gradient.data_ptr(), place, x.numel())
            for x, gradient, place in zip(captured, gradients, places, strict=False)
            if x.is_contiguous() and x.dtype == self.flat.dtype
        ]
        self._followed = [x.detach() for x in captured], gradients, torch.tensor(sources, dtype=torch.int64)
        self.passes.sources = self._followed[2].data_ptr()
        self.passes.source_count = len(sources)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return `output`, for contiguous inputs [rows, ...]."""
        self._inputs[:] = [x.data_ptr() for x in inputs]
        self.native.forward(self.address)
        return self.output

    def tangent(self, change: Tensor) -> Tensor:
        """The change of the last output for a contiguous `change` of the first input."""
        result = torch.empty_like(self.output)
        self.native.tangent(self.address, change.data_ptr(), result.data_ptr())
        return result

    def backward(self, cotangent: Tensor, input_cotangents: Sequence[Tensor] = ()) -> None:
        """Pull back the last output's contiguous `cotangent`, and fill in `input_cotangents` if given."""
        self._cotangents[:] = [x.data_ptr() for x in input_cotangents] or [0] * len(self._cotangents)
        self.native.backward(self.address, cotangent.data_ptr())
