"""A tile's forward steps: evaluating the field, and writing the outputs.

See `nnode.ode.stepping.executor` for what its operations must do, and `workspace` for the memory.
"""

from typing import Any

from nnode.compiler.backend.program import FORWARD
from nnode.compiler.native.struct import Ints, cast, copy_bytes, real, struct
from nnode.ode.fused import linear
from nnode.ode.fused.layout import FIRST_PATH_INPUT, STATE_INPUT, TIME_INPUT
from nnode.ode.fused.workspace import STEP_BYTES, Workspace
from nnode.ode.stepping.formulas import dense_basis, path_basis
from nnode.ode.stepping.rows import NOT_FINITE
from nnode.ode.stepping.scheme import (
    BY_POLYNOMIAL,
    DEGREE,
    POINT,
    POLYNOMIAL,
    ZERO,
    Y,
)


@struct
class ForwardTile(Workspace):
    def begin_step(self) -> None:
        controller = self.controller
        for index in range(controller.count):
            self.step_sizes[index] = controller.direction * controller.rows[index].dt
        if controller.count == 1:  # the lanes are rows in lockstep, or the features of a single row
            linear.spread_first(self.step_sizes)
        for lane in range(self.count, self.program.lanes):
            self.step_sizes[lane] = 0.0

    def should_stop(self) -> bool:
        team = self.layout.team
        if self.is_caller:
            team.poll(self.controller.stages * (self.program.cost + self.layout.block))
        return team.cancelled > 0 or self.missed_lane >= 0

    def set_time(self, input: int, first_lane: int, end_lane: int, time: float) -> None:
        """Rows that are coupled into one have a time each."""
        times = self.at(self.program.inputs_at[input])
        for d in range(self.layout.input_sizes[input]):
            for lane in range(first_lane, end_lane):
                times[d * self.program.lanes + lane] = time

    def path_offset(self, path: Any, lane: int, power: int) -> int:
        controller = self.controller
        piece = controller.rows[lane].interval * path.powers + power
        return (piece * self.program.rows + controller.first_row + lane) * path.size

    def elapsed(self, lane: int, stage: int) -> float:
        """The time at a stage since the row's last stop."""
        controller, row = self.controller, self.controller.rows[lane]
        return row.t - controller.stop_time(lane, row.interval) + controller.fractions[stage] * row.dt

    def set_times(self, stage: int) -> None:
        """Idle lanes wait at the last row's start, where the field is known to be finite."""
        controller, event_input = self.controller, self.layout.input_count - 1
        for index in range(controller.count):
            time = controller.stage_times[stage * controller.count + index]
            self.set_time(TIME_INPUT, index, index + self.span, time)
            if controller.has_event:
                end = controller.direction * controller.rows[index].t_end
                self.set_time(event_input, index, index + 1, end if stage == controller.stages - 1 else time)
        start = controller.direction * controller.stop_time(controller.count - 1, 0)
        self.set_time(TIME_INPUT, self.count, self.program.lanes, start)
        if controller.has_event:
            self.set_time(event_input, self.count, self.program.lanes, start)

    def set_path(self, n: int, stage: int) -> None:
        """Idle lanes get the last row's first value."""
        path, controller = self.layout.paths[n], self.controller
        values = self.at(self.program.inputs_at[FIRST_PATH_INPUT + n])
        for index in range(controller.count):
            self.read_rows(values, index, path.coefficients + self.path_offset(path, index, 0), path.size)
            elapsed = self.elapsed(index, stage) if path.powers > 1 else 0.0
            for power in range(1, path.powers if elapsed else 0):
                rows = path.coefficients + self.path_offset(path, index, power)
                self.add_rows(values, index, rows, path.size, path_basis(elapsed, power))
        for lane in range(self.count, self.program.lanes):
            first = (controller.first_row + self.count - 1) * path.size
            self.program.read_row(values, lane, path.coefficients + first, path.size)

    def evaluate(self, out: int, stage: int, point: int, keep: bool) -> None:
        program = self.program
        if stage == 0 and self.first_frame_is_taken:
            self.frames += self.frame_stride
            self.first_frame_is_taken = 0
        self.use_frame(stage)
        copy_bytes(self.at(program.inputs_at[STATE_INPUT]), self.slot(point), self.state_bytes())
        if self.controller.needs_stage_times:
            self.set_times(stage)
        for n in range(self.layout.path_count):
            self.set_path(n, stage)
        program.run(FORWARD, self.segments)
        copy_bytes(self.slot(out), self.at(program.outputs_at[0]), self.state_bytes())
        self.evaluations += 1
        if self.writes_outputs and self.missed_lane < 0:
            for lane in range(self.count if self.evaluations == 1 else 0):
                self.write_sample(lane)
            if self.layout.guard_output:
                self.check_guards()

    def check_guards(self) -> None:
        applies = self.at(self.program.outputs_at[self.layout.guard_output])
        for lane in range(self.count):
            if not applies[lane] and self.controller.rows[lane if self.span == 1 else 0].dt:
                self.missed_lane = lane
                self.write_sample(lane)
                return

    def write_sample(self, lane: int) -> None:
        """Keep the last evaluation of a lane, at which Python can call the real field."""
        layout, program, samples = self.layout, self.program, self.layout.samples
        for n in range(layout.input_count + 1):
            is_input = n < layout.input_count
            size = layout.input_sizes[n] if is_input else layout.size
            address = program.inputs_at[n] if is_input else program.outputs_at[0]
            program.write_row(
                samples + (self.controller.first_row + lane) * size, self.at(address), lane, size
            )
            samples += program.rows * size

    def measure_event(self, stage: int, point: int, measurement: int) -> None:
        controller, values = self.controller, self.at(self.program.outputs_at[1])
        for lane in range(controller.count):
            controller.measured[measurement * controller.count + lane] = values[lane]

    def commit(self) -> None:
        layout, controller, lanes = self.layout, self.controller, self.program.lanes
        y = self.slot(Y)
        after = self.slot(POINT)
        needs_polynomial = False
        for lane in range(controller.count):
            row = controller.rows[lane]
            if row.first_output < row.end_output and self.writes_outputs:
                needs_polynomial |= (
                    layout.output_orders > 1 or controller.output_time(lane, row.first_output) < row.t_end
                )
            if layout.impulses and row.accept and row.ends_on_stop:
                jumps = layout.impulses + self.row_offset(row.interval + 1, lane)
                self.add_rows(after, lane, jumps, layout.size, 1.0)
            for d in range(0 if row.accept else layout.size):
                after[d * lanes + lane] = y[d * lanes + lane]
        for power in range(DEGREE if needs_polynomial else 0):
            self.combine(
                BY_POLYNOMIAL + power, ZERO, POLYNOMIAL + power
            )  # those slots are free until the sweep
        for index in range(controller.count if self.writes_outputs else 0):
            if controller.rows[index].first_output < controller.rows[index].end_output:
                for order in range(layout.output_orders):
                    self.write_outputs(index, order)
        self.copy(Y, POINT)
        if self.frame_stride:
            cast(self.header, Ints)[0] = self.frames
            for lane in range(controller.count):
                copy_bytes(self.header + 8 + lane * STEP_BYTES, controller.rows[lane], STEP_BYTES)
            self.header += layout.header_bytes
            self.frames += (controller.stages - 1) * self.frame_stride
            self.first_frame_is_taken = 1
        self.steps += 1

    def write_outputs(self, index: int, order: int) -> None:
        """Write the outputs that a row's step covers, or their derivatives of that order by time."""
        layout, row = self.layout, self.controller.rows[index]
        size, lanes, block = layout.size, self.program.lanes, layout.block
        stride = layout.output_orders * self.program.rows * size
        for lane in range(index, index + self.span):
            y, c = self.slot(Y) + lane, self.slot(BY_POLYNOMIAL) + lane
            targets = layout.ys + self.row_offset(order, lane)
            for output in range(row.first_output, row.end_output):
                time, target = self.controller.output_time(index, output), targets + output * stride
                if order == 0 and time >= row.t_end:
                    self.program.write_row(target, self.slot(POINT), lane, size)
                    continue
                x = (time - row.t) / row.dt
                w1, w2 = real(dense_basis(x, row.dt, 1, order)), real(dense_basis(x, row.dt, 2, order))
                w3, w4 = real(dense_basis(x, row.dt, 3, order)), real(dense_basis(x, row.dt, 4, order))
                for d in range(size):
                    i = d * lanes
                    change = w1 * c[i] + w2 * c[block + i] + w3 * c[2 * block + i] + w4 * c[3 * block + i]
                    target[d] = change if order else y[i] + change

    def discard(self) -> None:
        pass

    def retire(self) -> None:
        layout, y = self.layout, self.slot(Y)
        for index in range(self.controller.count):
            status = self.controller.rows[index].next_status
            if status and self.writes_outputs:
                self.write_rows(layout.final + self.row_offset(0, index), y, index)
                for n in range(self.span if status < NOT_FINITE and self.missed_lane < 0 else 0):
                    self.write_sample(index + n)
            if status:
                self.read_rows(y, index, layout.y0 + self.row_offset(0, index), layout.size)
