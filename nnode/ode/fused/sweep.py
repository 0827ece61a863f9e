"""The reverse sweep through one recorded step: the exact transpose of what the loop computed."""

from typing import Any

from nnode.ode.clock import EVENT
from nnode.ode.fused import newton
from nnode.ode.fused.blocks import accumulate, blend, clear, combination, copy, is_nonzero
from nnode.ode.native.memory import cast
from nnode.ode.native.struct import inlined
from nnode.ode.scheme import DEGREE, STAGE


@inlined
def _take_outputs(tile: Any, lane: int) -> bool:
    """Adds the cotangents of a lane's outputs to those of their sources. Says if any was interpolated."""
    job, mark = tile.job, tile.mark(lane)
    block, lanes = job.block, job.lanes
    solution, y_bar = tile.row_bars + (tile.control.stages * block + lane), tile.y_bar + lane
    interpolated = False
    for output in range(mark.first, mark.last if job.ys_bar else 0):
        time, bar = tile.control.output_time(lane, output), job.ys_bar + tile.place(lane, output)
        interpolated |= time < mark.end
        x = (time - mark.t) / mark.h
        for d in range(job.size):
            i, value = d * lanes, bar[d]
            y_bar[i] += value
            if time < mark.end:
                for power in range(1, DEGREE + 1):
                    value *= x
                    solution[power * block + i] += value
            else:
                solution[i] += value
    if job.final_bar and mark.ending == EVENT:
        tile.add_row(y_bar, 0, job.final_bar + tile.place(lane, 0), 1.0)
        tile.add_row(solution, 0, job.final_bar + tile.place(lane, 0), 1.0)
    if job.kicks_bar and mark.landed:
        tile.write_row(job.kicks_bar + tile.place(lane, mark.stop + 1), solution, 0)
    return interpolated


@inlined
def _pull_stage(tile: Any, stage: int, cotangent: Any) -> None:
    """Carries a slope's cotangent to the state and the inputs that the slope was taken at."""
    job, control = tile.job, tile.control
    point_bar = tile.row_bars + stage * job.block
    if not is_nonzero(cotangent, job.block):
        clear(point_bar, job.block)
        return
    if control.implicit and stage:
        newton.factor(tile, tile.frame(stage), True)
        newton.solve(tile, cotangent)
    tile.pull_back(tile.frame(stage), cotangent, True)
    copy(point_bar, tile.bars, job.block)
    accumulate(tile.y_bar, point_bar, job.block)
    for lane in range(control.count if job.levels_bar else 0):
        mark = tile.mark(lane)
        first = (mark.stop * job.rows + control.row + lane) * job.channels
        for c in range(job.channels):
            bar = tile.bars[job.input_at + c * job.lanes + lane]
            job.levels_bar[first + c] += bar
            if job.slopes_bar:
                job.slopes_bar[first + c] += tile.elapsed(mark, lane, stage) * bar


@inlined
def _keep_phase(tile: Any, lane: int) -> None:
    """Scales the cotangent so that its product with the slope is the same at both ends of the step."""
    job, stages = tile.job, tile.control.stages
    before = tile.operand(job.slope_at, tile.frame(0), tile.statics)
    after = tile.operand(job.slope_at, tile.frame(stages - 1), tile.statics)
    y_bar, after_bar = tile.y_bar, tile.row_bars + stages * job.block
    defect = size = 0.0
    for d in range(job.size):
        i = d * job.lanes + lane
        defect += after_bar[i] * after[i] - y_bar[i] * before[i]
        size += abs(y_bar[i] * before[i])
    if abs(defect) < tile.control.phase_slack * size:
        for d in range(job.size):
            i = d * job.lanes + lane
            y_bar[i] *= 1 + defect / size * ((y_bar[i] * before[i] > 0) - (y_bar[i] * before[i] < 0))


@inlined
def reverse_step(tile: Any) -> None:
    """Takes `y_bar` and `carry`, the cotangents of the state and the first slope, to before the step."""
    job, control = tile.job, tile.control
    block, stages = job.block, control.stages
    copy(tile.row_bars + stages * block, tile.y_bar, block)
    clear(tile.row_bars + (stages + 1) * block, DEGREE * block)
    interpolated = False
    for lane in range(control.count):
        mark = tile.mark(lane)
        tile.set_lane(tile.taken, lane, mark.taken)
        tile.set_lane(tile.h, lane, control.sign * mark.h if mark.taken else 0.0)
        if mark.taken:
            interpolated |= _take_outputs(tile, lane)
    last_row = stages + (DEGREE if interpolated else 0)
    for stage in range(stages - 1, -1, -1):
        base, out = job.zeros, tile.k_bar
        if stage == 0:
            base = out = tile.carry
        elif control.reuses and stage == stages - 1:
            base = out
            blend(out, tile.taken, tile.carry, job.zeros, block)
            blend(tile.carry, tile.taken, job.zeros, tile.carry, block)
        weights = job.by_stage + (stage * (STAGE + stages + 1 + DEGREE) + STAGE + stage + 1)
        combination(out, base, tile.h, weights, last_row - stage, tile.row_bars + (stage + 1) * block, block)
        if stage or cast(tile.record, tile.pivots)[0]:
            _pull_stage(tile, stage, out)
            clear(out, block)
    for lane in range(control.count if control.phase_slack else 0):
        if tile.mark(lane).taken:
            _keep_phase(tile, lane)
