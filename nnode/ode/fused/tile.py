"""The loop's operations on one tile of rows. Feature d of lane l is at d·lanes + l."""

import math
from typing import Annotated, Any

from nnode.ode.clock import CLOCK_DOUBLES, ERROR_SLOT, MARK_BYTES
from nnode.ode.control import RELATIVE_DISTURBANCE, Control, disturbance
from nnode.ode.fused import newton
from nnode.ode.fused.blocks import accumulate, blend, clear, combination, copy, square_in_tolerances
from nnode.ode.fused.interpreter import run_backward, run_forward
from nnode.ode.fused.layout import Layout
from nnode.ode.native.memory import cast, copy_bytes
from nnode.ode.native.struct import Doubles, Ints, Reals, Struct, struct
from nnode.ode.scheme import DEGREE, PROBE, STAGE


@struct
class Tile(Struct):
    """One thread's workspace.

    A record of the tape holds a flag that says whether the step took its own first slope, the head of each
    lane's clock, and a frame for each stage. A frame begins with the state that the field was given.
    """

    job: Annotated[Any, Layout]
    control: Annotated[Any, Control]
    writing: int
    """Whether outputs are written. They are not when steps are repeated."""
    taping: int
    record: int
    """The address of the record being written."""
    steps: int
    evaluations: int
    point: Reals
    y: Reals
    after: Reals
    k: Reals
    spare: Reals
    polynomial: Reals
    h: Reals
    taken: Reals
    statics: Reals
    spare_frame: Reals
    # The reverse sweep.
    bars: Reals
    unused_bars: Reals
    sums: Reals
    y_bar: Reals
    k_bar: Reals
    carry: Reals
    row_bars: Reals
    # Newton's method.
    matrices: Doubles
    pivots: Ints

    def frame(self, stage: int) -> Any:
        if not self.taping:
            return self.spare_frame
        return cast(self.record + self.job.header_bytes, self.y) + stage * self.job.frame

    def mark(self, lane: int) -> Any:
        return cast(self.record + 8 + lane * MARK_BYTES, self.control.clocks)

    def set_fresh(self, fresh: int) -> None:
        if self.taping:
            cast(self.record, self.pivots)[0] = fresh

    def set_lane(self, vector: Any, lane: int, value: float) -> None:
        """A single row fills all lanes, since they are then its features."""
        for each in range(lane, lane + 1 if self.job.lanes > 1 else self.job.width):
            vector[each] = value

    def operand(self, operand: int, frame: Any, statics: Any) -> Any:
        return (statics if operand & 1 else frame) + (operand >> 1)

    def read_row(self, block: Any, lane: int, source: Any) -> None:
        lanes = self.job.lanes
        for d in range(self.job.size):
            block[d * lanes + lane] = source[d]

    def write_row(self, target: Any, block: Any, lane: int) -> None:
        lanes = self.job.lanes
        for d in range(self.job.size):
            target[d] = block[d * lanes + lane]

    def add_row(self, block: Any, lane: int, source: Any, factor: float) -> None:
        lanes = self.job.lanes
        for d in range(self.job.size):
            block[d * lanes + lane] += factor * source[d]

    def place(self, lane: int, index: int) -> int:
        """Of a lane's state, in an array [index, rows, size]."""
        return (index * self.job.rows + self.control.row + lane) * self.job.size

    def elapsed(self, clock: Any, lane: int, stage: int) -> float:
        return clock.t - self.control.stop_time(lane, clock.stop) + self.control.fractions[stage] * clock.h

    def begin(self) -> None:
        control = self.control
        for lane in range(control.count):
            self.set_lane(self.h, lane, control.sign * control.clocks[lane].h)

    def total(self, out: Any, row: int) -> None:
        job, stages = self.job, self.control.stages
        base = self.y if PROBE <= row <= STAGE + stages else job.zeros
        combination(out, base, self.h, job.by_row + row * stages, job.terms[row], self.k, job.block)

    def combine(self, row: int) -> None:
        stage = 1 if row == PROBE else row - STAGE
        self.point = self.frame(stage) if stage < self.control.stages else self.after
        self.total(self.point, row)

    def field(self, frame: Any, stage: int) -> Any:
        """Runs the program on the state in the frame, and returns where the slope is."""
        job, control = self.job, self.control
        lanes, channels = job.lanes, job.channels
        # Lanes past the last row wait at that row's start, where the field is known to be finite.
        for lane in range(lanes if control.timed else 0):
            frame[job.time_at + lane] = (
                control.moments[stage * control.count + lane]
                if lane < control.count
                else control.sign * control.stop_time(control.count - 1, 0)
            )
        for lane in range(lanes if channels else 0):
            first, elapsed = (control.row + control.count - 1) * channels, 0.0
            if lane < control.count:
                first = (control.clocks[lane].stop * job.rows + control.row + lane) * channels
                elapsed = self.elapsed(control.clocks[lane], lane, stage) if job.slopes else 0.0
            for c in range(channels):
                change = elapsed * job.slopes[first + c] if job.slopes else 0.0
                frame[job.input_at + c * lanes + lane] = job.levels[first + c] + change
        run_forward(job.program, job.length, job.routes, lanes, job.weights, frame, self.statics)
        self.evaluations += 1
        return self.operand(job.slope_at, frame, self.statics)

    def pull_back(self, frame: Any, cotangent: Any, learning: bool) -> None:
        """Leaves the cotangents of the frame in `bars`, and with `learning` adds those of the parameters."""
        job = self.job
        static_bars = self.sums if learning else self.unused_bars
        clear(self.bars, job.frame)
        accumulate(self.operand(job.slope_at, self.bars, static_bars), cotangent, job.block)
        run_backward(
            job.program,
            job.length,
            job.routes,
            job.lanes,
            job.weights,
            frame,
            self.statics,
            self.bars,
            static_bars,
            static_bars + job.statics,
            learning,
        )
        self.evaluations += 1

    def evaluate(self, stage: int) -> None:
        copy(self.k + stage * self.job.block, self.field(self.point, stage), self.job.block)
        if stage == 0:
            self.set_fresh(1)

    def measure(self, row: int, slot: int) -> None:
        self.total(self.spare, row)
        self.size_spare(slot)

    def size_spare(self, slot: int) -> None:
        job, squares, slots = self.job, self.spare, cast(self.control.clocks, self.matrices)
        lanes = job.lanes
        square_in_tolerances(squares, self.y, self.point, job.rtols, job.atols, job.block)
        for lane in range(self.control.count):
            worst, start = 0.0, 0
            for group in range(job.group_count):
                total, end = 0.0, job.groups[group]
                for d in range(start, end):
                    total += squares[d * lanes + lane]
                total /= end - start
                worst, start = worst if worst > total or math.isnan(worst) else total, end
            slots[lane * CLOCK_DOUBLES + slot] = math.sqrt(worst)

    def watch(self, stage: int) -> None:
        levels = self.operand(self.job.level_at, self.frame(stage), self.statics)
        for lane in range(self.control.count):
            self.control.clocks[lane].level = levels[lane]

    def disturb(self) -> None:
        """`bars` serves as the frame, and `k_bar` holds each lane's size of the disturbance."""
        job, control, frame, v, sizes = self.job, self.control, self.bars, self.spare, self.k_bar
        lanes = job.lanes
        for lane in range(control.count):
            largest = 0.0
            for d in range(job.size):
                largest = max(largest, abs(self.y[d * lanes + lane]))
                v[d * lanes + lane] = disturbance(d)
            sizes[lane] = max(RELATIVE_DISTURBANCE * largest, control.least_disturbance)
            control.clocks[lane].rate = 1.0
        for _ in range(2):
            copy(frame, self.y, job.block)
            for lane in range(control.count):
                for d in range(job.size):
                    frame[d * lanes + lane] += sizes[lane] * v[d * lanes + lane]
            slope = self.field(frame, 0)
            for lane in range(control.count):
                largest = 0.0
                for d in range(job.size):
                    largest = max(largest, abs(slope[d * lanes + lane] - self.k[d * lanes + lane]))
                for d in range(job.size):
                    v[d * lanes + lane] = (slope[d * lanes + lane] - self.k[d * lanes + lane]) / (
                        largest + 1e-37
                    )
                control.clocks[lane].rate *= math.sqrt(largest / sizes[lane])

    def report(self) -> None:
        pass

    def factor(self) -> None:
        if not self.control.fresh:
            self.combine(STAGE)
            self.evaluate(0)
        newton.factor(self, self.frame(0), False)

    def guess(self, stage: int) -> None:
        copy(self.k + stage * self.job.block, self.k + (stage - 1) * self.job.block, self.job.block)

    def correct(self, stage: int) -> None:
        block, change = self.job.block, self.spare
        k, slope = self.k + stage * block, self.field(self.point, stage)
        for i in range(block):
            change[i] = slope[i] - k[i]
        newton.solve(self, change)
        accumulate(k, change, block)
        combination(change, self.job.zeros, self.h, newton.diagonal(self), 1, change, block)
        self.size_spare(ERROR_SLOT)

    def settle(self, stage: int) -> None:
        if self.taping or self.control.watching:
            self.field(self.point, stage)

    def commit(self) -> None:
        job, control = self.job, self.control
        interpolated = False
        for lane in range(control.count):
            clock = control.clocks[lane]
            self.set_lane(self.taken, lane, clock.taken)
            interpolated |= clock.last > clock.first and control.output_time(lane, clock.first) < clock.end
            if self.taping:
                copy_bytes(self.mark(lane), clock, MARK_BYTES)
        blend(self.after, self.taken, self.point, self.y, job.block)
        for power in range(DEGREE if interpolated and self.writing else 0):
            self.total(self.polynomial + power * job.block, STAGE + control.stages + 1 + power)
        for lane in range(control.count):
            clock = control.clocks[lane]
            if job.kicks and clock.taken and clock.landed:
                self.add_row(self.after, lane, job.kicks + self.place(lane, clock.stop + 1), 1.0)
            if self.writing and clock.last > clock.first:
                self.write_outputs(lane)
        if control.reuses:
            blend(self.k, self.taken, self.k + (control.stages - 1) * job.block, self.k, job.block)
        self.y, self.after = self.after, self.y
        self.steps += 1
        self.record += job.record_bytes
        if self.steps < job.capacity:
            self.set_fresh(0)

    def write_outputs(self, lane: int) -> None:
        job, clock = self.job, self.control.clocks[lane]
        y, c, block, lanes = self.y + lane, self.polynomial + lane, job.block, job.lanes
        for output in range(clock.first, clock.last):
            time, target = self.control.output_time(lane, output), job.ys + self.place(lane, output)
            if time < clock.end:
                x = (time - clock.t) / clock.h
                for d in range(job.size):
                    i = d * lanes
                    target[d] = y[i] + x * (
                        c[i] + x * (c[block + i] + x * (c[2 * block + i] + x * c[3 * block + i]))
                    )
            else:
                self.write_row(target, self.after, lane)

    def discard(self) -> None:
        pass

    def retire(self) -> None:
        for lane in range(self.control.count):
            if self.control.clocks[lane].ending:
                if self.writing:
                    self.write_row(self.job.final + self.place(lane, 0), self.y, lane)
                self.read_row(self.y, lane, self.job.y0 + self.place(lane, 0))
