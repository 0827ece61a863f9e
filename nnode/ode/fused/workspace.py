"""One thread's memory, and arithmetic on the states of a tile of rows within it.

Feature d of lane l is at d·lanes + l. A tape is a header for each step, and then a run of frames. A header
holds the address of the step's first frame, and the controller's `Step`s. A step's frames follow one another,
and its last is the next step's first if the method reuses that slope.
"""

import math
from ctypes import sizeof
from typing import Annotated, Any

from nnode.compiler.backend.interpreter import COTANGENTS, FRAME
from nnode.compiler.backend.program import TANGENT, Program, copy_vector
from nnode.compiler.native.struct import Doubles, Ints, Reals, Struct, clear_bytes, copy_bytes, real, struct
from nnode.ode.fused import linear
from nnode.ode.fused.layout import Layout
from nnode.ode.stepping.controller import Controller
from nnode.ode.stepping.rows import Step
from nnode.ode.stepping.scheme import (
    TOTAL,
)

STEP_BYTES = sizeof(Step)


@struct
class Workspace(Struct):
    """The methods that `nnode.ode.stepping.executor` names do what it says there."""

    layout: Annotated[Any, Layout]
    program: Annotated[Any, Program]
    controller: Annotated[Any, Controller]
    count: int
    """The tile's rows. Lanes past them are idle."""
    span: int
    """The controller's row n serves the lanes from n up to n + span. That is 1, or all in lockstep."""
    is_caller: int
    """Whether this is the thread that must look for signals."""
    writes_outputs: int
    """It does not when steps are taken again."""
    evaluations: int
    missed_lane: int
    """The first lane for which no branch of the program applied, or -1."""
    segments: Ints
    slots: Reals
    step_sizes: Reals
    ones: Reals
    by_lane: Reals
    """Each one vector. The step sizes are signed, and `by_lane` is scratch."""
    # The tape.
    header: int
    steps: int
    frames: int
    """The address of the present step's first frame."""
    frame_stride: int
    """In bytes. It is 0 if no frame is kept."""
    first_frame_is_taken: int
    """Whether that frame is also the last of the step before."""
    spare_frames: int
    recorded_frames: int
    # The reverse sweep.
    cotangent_frames: int
    """One for each stage, and one more for a pullback that is not kept."""
    pulled_stages: int
    """A bit for each stage whose kept cotangent is not zero."""
    projections: Reals
    """[stages, the program's projections, lanes], summed over the pullbacks since they were last measured."""
    # Newton's method: [stages + 2, lanes, size, size], of which two are scratch, and [stages, lanes, size].
    matrices: Doubles
    pivots: Ints

    # Memory.

    def slot(self, index: int) -> Reals:
        return self.slots + index * self.layout.block

    def state_bytes(self) -> int:
        return self.layout.size * self.program.lanes * self.program.itemsize

    def at(self, address: int) -> Reals:
        """An address of the program, in the segments as they are now."""
        return self.program.locate(address, self.segments)

    def use_frame(self, stage: int) -> None:
        self.segments[FRAME] = self.frames + stage * self.frame_stride

    def use_cotangents(self, index: int) -> None:
        self.segments[COTANGENTS] = (
            self.cotangent_frames + index * self.program.cotangents_size * self.program.itemsize
        )

    def row_offset(self, index: int, lane: int) -> int:
        """Of a lane's state, in an array [index, rows, size]."""
        return (index * self.program.rows + self.controller.first_row + lane) * self.layout.size

    def read_rows(self, slot: Any, first_lane: int, rows: Any, size: int) -> None:
        """Copy consecutive rows of `size` numbers into the `span` lanes from `first_lane` on."""
        lanes, span = self.program.lanes, self.span
        if size == 1 and span == self.program.width:
            copy_vector(slot, rows)
            return
        for d in range(size):
            for n in range(span):
                slot[d * lanes + first_lane + n] = rows[n * size + d]

    def add_rows(self, slot: Any, first_lane: int, rows: Any, size: int, weight: float) -> None:
        """Like `read_rows`, but add them, times a weight."""
        lanes, span, factor = self.program.lanes, self.span, real(weight)
        for d in range(size):
            for n in range(span):
                slot[d * lanes + first_lane + n] += factor * rows[n * size + d]

    def write_rows(self, rows: Any, slot: Any, first_lane: int) -> None:
        """The inverse of `read_rows`, for states."""
        size = self.layout.size
        for n in range(self.span):
            self.program.write_row(rows + n * size, slot, first_lane + n, size)

    # Arithmetic.

    def copy(self, out: int, source: int) -> None:
        copy_bytes(self.slot(out), self.slot(source), self.state_bytes())

    def combine(self, out: int, base: int, combination: int) -> None:
        layout = self.layout
        first = layout.term_bounds[combination]
        factor = self.step_sizes if combination < TOTAL else self.ones
        indices = layout.term_slots + first
        weights = layout.real_weights + first
        count = layout.term_bounds[combination + 1] - first
        linear.linear_combination(
            self.slot(out), self.slot(base), factor, self.slots, indices, weights, count, layout.block
        )

    def apply(self, formula: Any, out: int, a: int, b: int, c: int, d: int) -> None:
        result = self.slot(out)
        first = self.slot(a)
        second = self.slot(b)
        third = self.slot(c)
        fourth = self.slot(d)
        for i in range(self.layout.size * self.program.lanes):
            result[i] = formula(first[i], second[i], third[i], fourth[i])

    def sum_features(self, slot: int) -> None:
        values, lanes = self.slot(slot), self.program.lanes
        for lane in range(lanes):
            total = 0.0
            for d in range(self.layout.size):
                total += values[d * lanes + lane]
            for d in range(self.layout.size):
                values[d * lanes + lane] = total

    def measure_rms(self, slot: int, measurement: int) -> None:
        layout = self.layout
        controller = self.controller
        values = self.slot(slot)
        lanes = self.program.lanes
        for lane in range(controller.count):
            worst, first = 0.0, 0
            for group in range(layout.group_count):
                total, end = 0.0, layout.group_ends[group]
                for d in range(first, end):
                    total += float(values[d * lanes + lane]) * values[d * lanes + lane]
                total /= end - first
                worst = worst if worst > total or math.isnan(worst) else total
                first = end
            controller.measured[measurement * controller.count + lane] = math.sqrt(worst)

    def measure_largest(self, slot: int, measurement: int) -> None:
        controller, values, lanes = self.controller, self.slot(slot), self.program.lanes
        largest = self.by_lane
        if lanes > 1:
            linear.largest_by_lane(largest, values, self.layout.size)
        for index in range(controller.count):
            numbers = largest + index if lanes > 1 else values
            worst = nan_if_any = 0.0
            for n in range(self.span if lanes > 1 else self.layout.size):
                worst = max(worst, abs(numbers[n]))
                nan_if_any += 0 * numbers[n]
            controller.measured[measurement * controller.count + index] = worst + nan_if_any

    def synchronise(self) -> None:
        pass

    def matrix(self, index: int, lane: int) -> Doubles:
        return self.matrices + (index * self.program.lanes + lane) * self.layout.size * self.layout.size

    def set_jacobians(self, index: int, stage: int, factor: float) -> None:
        """Set each lane's matrix of that index to factor·h·J. Forward mode gives one column at a time."""
        program, size, lanes = self.program, self.layout.size, self.program.lanes
        self.use_frame(stage)
        change = self.at(program.input_tangent_at)
        derivatives = self.at(program.output_tangent_at)
        for column in range(size):
            clear_bytes(change, self.state_bytes())
            for lane in range(lanes):
                change[column * lanes + lane] = 1
            program.run(TANGENT, self.segments)
            for lane in range(self.controller.count):
                matrix, scale = self.matrix(index, lane), self.step_sizes[lane] * factor
                for row in range(size):
                    # An infinite derivative, as of √y at 0, is left to the iteration.
                    derivative = derivatives[row * lanes + lane]
                    matrix[row * size + column] = scale * derivative if abs(derivative) < math.inf else 0.0

    def factor(self, stage: int) -> None:
        size = self.layout.size
        self.set_jacobians(stage, stage, -self.layout.diagonal)
        for lane in range(self.controller.count):
            matrix = self.matrix(stage, lane)
            for d in range(size):
                matrix[d * size + d] += 1
            linear.decompose(matrix, self.pivots + (stage * self.program.lanes + lane) * size, size)

    def solve(self, stage: int, slot: int, transposed: bool) -> None:
        size, lanes = self.layout.size, self.program.lanes
        for lane in range(self.controller.count):
            matrix = self.matrix(stage, lane)
            pivots = self.pivots + (stage * lanes + lane) * size
            if transposed:
                linear.substitute_transposed(matrix, pivots, size, self.slot(slot) + lane, lanes)
            else:
                linear.substitute(matrix, pivots, size, self.slot(slot) + lane, lanes)
