"""A tile's forward steps: evaluating the field, and writing the outputs.

See `nnode.ode.stepping.executor` for what its operations must do, and `workspace` for the memory.
"""

from typing import Any

from nnode.compiler.backend.program import FORWARD
from nnode.compiler.native.struct import Ints, cast, copy_bytes, struct
from nnode.ode.fused.layout import FIRST_PATH_INPUT, STATE_INPUT, TIME_INPUT
from nnode.ode.fused.workspace import STEP_BYTES, Workspace
from nnode.ode.stepping.clock import EVENT_VALUE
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
        for lane in range(controller.count):
            self.step_sizes[lane] = controller.direction * controller.rows[lane].dt
        # The lanes of a single row are its features.
        for lane in range(controller.count, self.program.width):
            self.step_sizes[lane] = self.step_sizes[0] if self.program.lanes == 1 else 0.0

    def should_stop(self) -> bool:
        team = self.layout.team
        if self.is_caller:
            team.poll(self.controller.stages * (self.program.cost + self.layout.block))
        return team.cancelled > 0 or self.missed_lane >= 0

    def set_time(self, input: int, lane: int, time: float) -> None:
        """Rows that are coupled into one have a time each."""
        times = self.at(self.program.inputs_at[input])
        for d in range(self.layout.input_sizes[input]):
            times[d * self.program.lanes + lane] = time

    def path_offset(self, path: Any, lane: int, power: int) -> int:
        controller = self.controller
        piece = controller.rows[lane].interval * path.powers + power
        return (piece * self.program.rows + controller.first_row + lane) * path.size

    def elapsed(self, lane: int, stage: int) -> float:
        """The time at a stage since the row's last stop."""
        controller, row = self.controller, self.controller.rows[lane]
        return row.t - controller.stop_time(lane, row.interval) + controller.fractions[stage] * row.dt

    def set_inputs(self, stage: int) -> None:
        """Lanes past the last row wait at that row's start, where the field is known to be finite."""
        layout, controller, lanes = self.layout, self.controller, self.program.lanes
        last = controller.count - 1
        for lane in range(lanes if controller.needs_stage_times else 0):
            time = exact_time = controller.direction * controller.stop_time(last, 0)
            if lane <= last:
                time = controller.stage_times[stage * controller.count + lane]
                exact_time = (
                    controller.direction * controller.rows[lane].t_end
                    if stage == controller.stages - 1
                    else time
                )
            self.set_time(TIME_INPUT, lane, time)
            if controller.has_event:
                self.set_time(layout.input_count - 1, lane, exact_time)
        for n in range(layout.path_count):
            path = layout.paths[n]
            values = self.at(self.program.inputs_at[FIRST_PATH_INPUT + n])
            for lane in range(lanes):
                first = (
                    self.path_offset(path, lane, 0)
                    if lane <= last
                    else (controller.first_row + last) * path.size
                )
                self.program.read_row(values, lane, path.coefficients + first, path.size)
                for power in range(1, path.powers if lane <= last else 0):
                    weight = path_basis(self.elapsed(lane, stage), power)
                    row = path.coefficients + self.path_offset(path, lane, power)
                    for c in range(path.size):
                        values[c * lanes + lane] += weight * row[c]

    def evaluate(self, out: int, stage: int, point: int, keep: bool) -> None:
        program = self.program
        if stage == 0 and self.first_frame_is_taken:
            self.frames += self.frame_stride
            self.first_frame_is_taken = 0
        self.use_frame(stage)
        copy_bytes(self.at(program.inputs_at[STATE_INPUT]), self.slot(point), self.state_bytes())
        self.set_inputs(stage)
        program.run(FORWARD, self.segments)
        copy_bytes(self.slot(out), self.at(program.outputs_at[0]), self.state_bytes())
        self.evaluations += 1
        if self.writes_outputs and self.missed_lane < 0:
            for lane in range(self.controller.count if self.evaluations == 1 else 0):
                self.write_sample(lane)
            if self.layout.guard_output:
                self.check_guards()

    def check_guards(self) -> None:
        applies = self.at(self.program.outputs_at[self.layout.guard_output])
        for lane in range(self.controller.count):
            if not applies[lane] and self.controller.rows[lane].dt:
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

    def measure_event(self, point: int) -> None:
        controller, values = self.controller, self.at(self.program.outputs_at[1])
        for lane in range(controller.count):
            controller.measured[EVENT_VALUE * controller.count + lane] = values[lane]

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
                self.add_row(after, lane, layout.impulses + self.row_offset(row.interval + 1, lane), 1.0)
            for d in range(0 if row.accept else layout.size):
                after[d * lanes + lane] = y[d * lanes + lane]
        for power in range(DEGREE if needs_polynomial else 0):
            self.combine(
                BY_POLYNOMIAL + power, ZERO, POLYNOMIAL + power
            )  # those slots are free until the sweep
        for lane in range(controller.count if self.writes_outputs else 0):
            for output in range(controller.rows[lane].first_output, controller.rows[lane].end_output):
                self.write_output(lane, output)
        self.copy(Y, POINT)
        if self.frame_stride:
            cast(self.header, Ints)[0] = self.frames
            for lane in range(controller.count):
                copy_bytes(self.header + 8 + lane * STEP_BYTES, controller.rows[lane], STEP_BYTES)
            self.header += layout.header_bytes
            self.frames += (controller.stages - 1) * self.frame_stride
            self.first_frame_is_taken = 1
        self.steps += 1

    def write_output(self, lane: int, output: int) -> None:
        layout = self.layout
        row = self.controller.rows[lane]
        lanes = self.program.lanes
        block = self.layout.block
        time = self.controller.output_time(lane, output)
        y = self.slot(Y) + lane
        c = self.slot(BY_POLYNOMIAL) + lane
        x = (time - row.t) / row.dt
        for order in range(layout.output_orders):
            target = layout.ys + self.row_offset(output * layout.output_orders + order, lane)
            if order == 0 and time >= row.t_end:
                self.program.write_row(target, self.slot(POINT), lane, layout.size)
                continue
            w1 = dense_basis(x, row.dt, 1, order)
            w2 = dense_basis(x, row.dt, 2, order)
            w3 = dense_basis(x, row.dt, 3, order)
            w4 = dense_basis(x, row.dt, 4, order)
            for d in range(layout.size):
                i = d * lanes
                change = w1 * c[i] + w2 * c[block + i] + w3 * c[2 * block + i] + w4 * c[3 * block + i]
                target[d] = change if order else y[i] + change

    def discard(self) -> None:
        pass

    def retire(self) -> None:
        layout, program, y = self.layout, self.program, self.slot(Y)
        for lane in range(self.controller.count):
            status = self.controller.rows[lane].next_status
            if status and self.writes_outputs:
                program.write_row(layout.final + self.row_offset(0, lane), y, lane, layout.size)
                if status < NOT_FINITE and self.missed_lane < 0:
                    self.write_sample(lane)
            if status:
                program.read_row(y, lane, layout.y0 + self.row_offset(0, lane), layout.size)
