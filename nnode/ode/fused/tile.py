"""A tile's reverse sweep, which completes the fused executor.

See `nnode.ode.stepping.executor` for what its operations must do, and `workspace` for the memory.
"""

from nnode.compiler.backend.interpreter import FRAME
from nnode.compiler.backend.program import ACCUMULATE, FORWARD, PROJECT, REVERSE
from nnode.compiler.native.struct import clear_bytes, copy_bytes, real, struct
from nnode.ode.fused import linear
from nnode.ode.fused.forward import ForwardTile
from nnode.ode.fused.layout import FIRST_PATH_INPUT, STATE_INPUT
from nnode.ode.stepping.formulas import dense_basis, path_basis
from nnode.ode.stepping.rows import EVENT
from nnode.ode.stepping.scheme import (
    BY_END,
    BY_POLYNOMIAL,
    BY_START,
    COTANGENT,
    DEGREE,
    Y,
)


@struct
class Tile(ForwardTile):
    def load_start(self) -> None:
        self.segments[FRAME] = self.recorded_frames
        copy_bytes(self.slot(Y), self.at(self.program.inputs_at[STATE_INPUT]), self.state_bytes())
        self.frames, self.first_frame_is_taken = self.spare_frames, 0

    def load_point(self, out: int, stage: int) -> None:
        self.use_frame(stage)
        copy_bytes(self.slot(out), self.at(self.program.inputs_at[STATE_INPUT]), self.state_bytes())

    def load_slope(self, out: int, stage: int) -> None:
        """A frame does not keep the slope, so this evaluates it again from the frame's inputs."""
        self.use_frame(stage)
        self.program.run(FORWARD, self.segments)
        copy_bytes(self.slot(out), self.at(self.program.outputs_at[0]), self.state_bytes())

    def load_cotangents(self) -> None:
        layout, controller = self.layout, self.controller
        self.copy(BY_START, COTANGENT)
        self.copy(BY_END, COTANGENT)
        clear_bytes(self.slot(BY_POLYNOMIAL), DEGREE * layout.block * self.program.itemsize)
        self.pulled_stages = 0
        for lane in range(controller.count):
            row = controller.rows[lane]
            if layout.ys_cotangent and row.first_output < row.end_output:
                for order in range(layout.output_orders):
                    self.load_output_cotangents(lane, order)
            if layout.final_cotangent and row.next_status == EVENT:
                cotangent = layout.final_cotangent + self.row_offset(0, lane)
                self.add_rows(self.slot(BY_START), lane, cotangent, layout.size, 1.0)
                self.add_rows(self.slot(BY_END), lane, cotangent, layout.size, 1.0)

    def load_output_cotangents(self, index: int, order: int) -> None:
        """The transpose of `write_outputs`."""
        layout, row = self.layout, self.controller.rows[index]
        size, lanes, block = layout.size, self.program.lanes, layout.block
        stride = layout.output_orders * self.program.rows * size
        for lane in range(index, index + self.span):
            by_start, by_end = self.slot(BY_START) + lane, self.slot(BY_END) + lane
            c, cotangents = (
                self.slot(BY_POLYNOMIAL) + lane,
                layout.ys_cotangent + self.row_offset(order, lane),
            )
            for output in range(row.first_output, row.end_output):
                time, cotangent = self.controller.output_time(index, output), cotangents + output * stride
                if order == 0 and time >= row.t_end:
                    for d in range(size):
                        by_start[d * lanes] += cotangent[d]
                        by_end[d * lanes] += cotangent[d]
                    continue
                x = (time - row.t) / row.dt
                w1, w2 = real(dense_basis(x, row.dt, 1, order)), real(dense_basis(x, row.dt, 2, order))
                w3, w4 = real(dense_basis(x, row.dt, 3, order)), real(dense_basis(x, row.dt, 4, order))
                for d in range(size):
                    i, value = d * lanes, cotangent[d]
                    by_start[i] += 0.0 if order else value
                    c[i] += w1 * value
                    c[block + i] += w2 * value
                    c[2 * block + i] += w3 * value
                    c[3 * block + i] += w4 * value

    def pull_back(self, out: int, stage: int, cotangent: int, keep: bool) -> None:
        program = self.program
        seed = self.slot(cotangent)
        count = self.controller.term_count
        projections, is_zero = self.projections + stage * count, True
        for i in range(self.layout.size * program.lanes):
            if seed[i]:
                is_zero = False
                break
        if is_zero:
            clear_bytes(self.slot(out), self.state_bytes())
            return
        self.use_frame(stage)
        self.use_cotangents(stage if keep else self.controller.stages)
        copy_bytes(self.at(program.output_cotangent_at), seed, self.state_bytes())
        program.run(REVERSE, self.segments)
        copy_bytes(self.slot(out), self.at(program.input_cotangents_at[STATE_INPUT]), self.state_bytes())
        if count and (self.controller.residual_power or not keep):
            program.run(PROJECT, self.segments)
            found = self.at(program.projections_at)
            for n in range(count):
                projections[n] += found[n]
        self.pulled_stages |= keep << stage
        self.evaluations += 1

    def propagate(self, stage: int, slot: int) -> None:
        spare, lanes = self.controller.stages, self.program.lanes
        self.set_jacobians(spare, stage, 1.0)
        for lane in range(self.controller.count):
            matrix, scratch = self.matrix(spare, lane), self.matrix(spare + 1, lane)
            linear.apply_exponential(matrix, scratch, self.layout.size, self.slot(slot) + lane, lanes)

    def measure_gradient_terms(self, weighted: bool) -> None:
        layout = self.layout
        terms = self.controller.terms
        count = self.controller.term_count
        scale = 1 / (layout.solution_weight_sum if weighted else layout.error_weight_sum)
        clear_bytes(terms, 16 * count)
        for stage in range(self.controller.stages):
            weight = layout.residual_weights[stage] if weighted else 1.0
            projections = self.projections + stage * count
            for n in range(count):
                terms[n] += weight * projections[n]
                terms[count + n] += scale * abs(projections[n])
                projections[n] = 0

    def accumulate(self) -> None:
        layout, controller, program = self.layout, self.controller, self.program
        for stage in range(controller.stages):
            if self.pulled_stages >> stage & 1:
                self.use_frame(stage)
                self.use_cotangents(stage)
                program.run(ACCUMULATE, self.segments)
                for n in range(layout.path_count):
                    self.accumulate_path(n, stage)
        for lane in range(controller.count if layout.impulse_gradient else 0):
            row = controller.rows[lane]
            if row.ends_on_stop:
                target = layout.impulse_gradient + self.row_offset(row.interval + 1, lane)
                self.write_rows(target, self.slot(BY_END), lane)

    def accumulate_path(self, n: int, stage: int) -> None:
        """The transpose of `set_path`."""
        path, lanes = self.layout.paths[n], self.program.lanes
        cotangents = self.at(self.program.input_cotangents_at[FIRST_PATH_INPUT + n])
        for lane in range(self.controller.count if path.gradient else 0):
            for power in range(path.powers):
                weight = path_basis(self.elapsed(lane, stage), power)
                row = path.gradient + self.path_offset(path, lane, power)
                for k in range(self.span):
                    for c in range(path.size):
                        row[k * path.size + c] += weight * cotangents[c * lanes + lane + k]
