"""One tile's whole solve, forwards and backwards.

A tape holds a segment of steps. When it is full, a snapshot is taken and it is written over. The reverse
sweep takes each segment that it needs again from its snapshot, which gives the same numbers.
"""

import math
from ctypes import sizeof
from typing import Any

from nnode.compiler.backend.interpreter import CONSTANTS, GRADIENT
from nnode.compiler.native.struct import Ints, Reals, call, cast, clear_bytes, copy_bytes
from nnode.compiler.native.threads import OUT_OF_MEMORY
from nnode.ode.fused.layout import Snapshot
from nnode.ode.stepping import adjoint
from nnode.ode.stepping.rows import Row, Step
from nnode.ode.stepping.scheme import ATOL, COTANGENT, RTOL, Y
from nnode.ode.stepping.stepper import advance, start

ROW_BYTES = sizeof(Row)


def _enter(tile: Any, index: int) -> None:
    """Turn to the rows of a tile."""
    layout, controller, program = tile.layout, tile.controller, tile.program
    controller.first_row = index * program.lanes
    tile.count = min(program.lanes, program.rows - controller.first_row)
    tile.span = tile.count if layout.in_lockstep else 1
    controller.count = tile.count // tile.span
    program.load_varying(cast(tile.segments[CONSTANTS], Reals), layout.flat, controller.first_row)
    for lane in range(tile.count if layout.tolerances else 0):
        program.read_row(tile.slot(RTOL), lane, layout.tolerances + tile.row_offset(0, lane), layout.size)
        program.read_row(tile.slot(ATOL), lane, layout.tolerances + tile.row_offset(1, lane), layout.size)
    tile.evaluations, tile.missed_lane = 0, -1


def _rewind(tile: Any, tape: int) -> None:
    """Begin a segment. Without a tape, all evaluations use one frame."""
    layout = tile.layout
    tile.header, tile.steps, tile.first_frame_is_taken = tape, 0, 0
    tile.frames = tape + layout.capacity * layout.header_bytes if tape else tile.spare_frames
    tile.frame_stride = tile.program.frame_size * tile.program.itemsize if tape else 0
    tile.controller.needs_first_slope = 1


def _start(tile: Any) -> None:
    layout, controller, program = tile.layout, tile.controller, tile.program
    clear_bytes(controller.rows, controller.count * ROW_BYTES)
    for lane in range(program.lanes):
        program.read_row(
            tile.slot(Y), lane, layout.y0 + tile.row_offset(0, min(lane, tile.count - 1)), layout.size
        )
    controller.initialise()
    start(tile, controller)


def _take_snapshot(tile: Any, checkpoints: Any) -> None:
    controller = tile.controller
    team = tile.layout.team
    row_bytes = tile.controller.count * ROW_BYTES
    snapshot = cast(call(team.allocate, SNAPSHOT_BYTES + row_bytes + tile.state_bytes()), Snapshot)
    if not snapshot:
        team.cancelled = team.cancelled or OUT_OF_MEMORY
        return
    snapshot.previous = cast(checkpoints.snapshot, int)
    snapshot.running = controller.running
    snapshot.trials = controller.trials
    copy_bytes(snapshot + 1, controller.rows, row_bytes)
    copy_bytes(cast(snapshot + 1, int) + row_bytes, tile.slot(Y), tile.state_bytes())
    checkpoints.snapshot = snapshot


def _restore_snapshot(tile: Any, snapshot: Any) -> None:
    controller, row_bytes = tile.controller, tile.controller.count * ROW_BYTES
    controller.running, controller.trials = snapshot.running, snapshot.trials
    copy_bytes(controller.rows, snapshot + 1, row_bytes)
    copy_bytes(tile.slot(Y), cast(snapshot + 1, int) + row_bytes, tile.state_bytes())


SNAPSHOT_BYTES = sizeof(Snapshot)


def _fill_outputs(tile: Any, lane: int, first: int, end: int, value: float) -> None:
    layout = tile.layout
    for index in range(first * layout.output_orders, end * layout.output_orders):
        target = layout.ys + tile.row_offset(index, lane)
        for d in range(tile.span * layout.size):
            target[d] = value


def forward_pass(tile: Any, index: int, tape: int) -> int:
    """Solve for the tile's rows, and return the number of steps."""
    layout = tile.layout
    controller = tile.controller
    checkpoints = tile.layout.checkpoints[index]
    tile.writes_outputs, tape = 1, tape if layout.tape_for_each_tile else 0
    _enter(tile, index)
    _rewind(tile, tape)
    _start(tile)
    for lane in range(controller.count):
        tile.write_rows(layout.final + tile.row_offset(0, lane), tile.slot(Y), lane)
        _fill_outputs(tile, lane, 0, controller.rows[lane].first_output, 0.0)
        for output in range(controller.rows[lane].first_output):
            target = layout.ys + tile.row_offset(output * layout.output_orders, lane)
            tile.write_rows(target, tile.slot(Y), lane)
    steps = 0
    while True:
        advance(tile, controller, layout.capacity or -1)
        steps += tile.steps
        if not controller.running or tile.should_stop():
            break
        _take_snapshot(tile, checkpoints)
        _rewind(tile, tape)
    checkpoints.steps, checkpoints.on_tape = tile.steps, layout.tape_for_each_tile
    for lane in range(tile.count):
        copy_bytes(layout.rows + controller.first_row + lane, controller.rows[lane // tile.span], ROW_BYTES)
    for lane in range(controller.count):
        _fill_outputs(tile, lane, controller.rows[lane].first_output, controller.output_count, math.nan)
    return steps


def _pull_back_segment(tile: Any, tape: int, steps: int) -> None:
    layout, controller = tile.layout, tile.controller
    tile.frame_stride = tile.program.frame_size * tile.program.itemsize
    for step in range(steps - 1, -1, -1):
        if tile.should_stop():
            return
        header = tape + step * layout.header_bytes
        tile.frames = tile.recorded_frames = cast(header, Ints)[0]
        controller.recorded = cast(header + 8, Step)
        fraction = controller.first_substep(adjoint.pull_back_whole_step(tile, controller))
        if fraction == 1:
            adjoint.accept_pullback(tile, controller)
        elif not adjoint.pull_back_substeps(tile, controller, fraction):
            layout.exhausted = 1


def backward_pass(tile: Any, index: int, tape: int) -> None:
    """Pull the cotangents of the tile's rows back to their start."""
    layout, controller, program = tile.layout, tile.controller, tile.program
    checkpoints, cotangent = layout.checkpoints[index], tile.slot(COTANGENT)
    tile.writes_outputs, controller.substep_limit = 0, 0.0
    _enter(tile, index)
    clear_bytes(cotangent, tile.state_bytes())
    clear_bytes(controller.terms, 24 * controller.term_count)
    clear_bytes(controller.largest_cotangents, 8 * program.lanes)
    snapshot = checkpoints.snapshot
    steps = checkpoints.steps
    on_tape = checkpoints.on_tape
    while not (layout.exhausted or tile.should_stop()):
        if not on_tape:
            checkpoints.on_tape = 0
            _rewind(tile, tape)
            if snapshot:
                _restore_snapshot(tile, snapshot)
            else:
                _start(tile)
            advance(tile, controller, layout.capacity)
            steps = tile.steps
        _pull_back_segment(tile, tape, steps)
        if not snapshot:
            break
        snapshot, on_tape = cast(snapshot.previous, Snapshot), 0
    for lane in range(controller.count if layout.y0_gradient else 0):
        output = 0
        while layout.ys_cotangent and controller.output_time(lane, output) == controller.stop_time(lane, 0):
            rows = layout.ys_cotangent + tile.row_offset(output * layout.output_orders, lane)
            tile.add_rows(cotangent, lane, rows, layout.size, 1.0)
            output += 1
        tile.write_rows(layout.y0_gradient + tile.row_offset(0, lane), cotangent, lane)
    program.take_varying_gradient(
        cast(tile.segments[GRADIENT], Reals), layout.varying_gradient, controller.first_row
    )
