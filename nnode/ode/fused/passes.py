"""A tile's whole solve, forwards and backwards.

A tape holds a stretch of steps. When it is full, a snapshot is taken and it is written over. The reverse
sweep repeats each stretch that it needs from its snapshot, which gives the same numbers again.
"""

import ctypes
import math
from typing import Any

from nnode.ode.clock import Clock
from nnode.ode.control import Control
from nnode.ode.fused.blocks import clear, copy
from nnode.ode.fused.sweep import reverse_step
from nnode.ode.loop import advance, start
from nnode.ode.native.memory import allocate, cast, copy_bytes
from nnode.ode.native.struct import inlined

CLOCK_BYTES, CONTROL_BYTES = ctypes.sizeof(Clock), ctypes.sizeof(Control)


@inlined
def _load(tile: Any, index: int) -> None:
    """Turns to the rows of a tile."""
    job, control = tile.job, tile.control
    control.row = index * job.lanes
    control.count = min(job.lanes, job.rows - control.row)
    clear(tile.h, job.width)
    clear(tile.taken, job.width)
    for lane in range(job.lanes):
        first = (control.row + min(lane, control.count - 1)) * job.own_count
        for own in range(job.own_count):
            tile.statics[job.own_at[own] + lane] = job.flat[job.own_index[first + own]]
    tile.evaluations = 0


@inlined
def _rewind(tile: Any, tape: int) -> None:
    tile.record, tile.steps = tape, 0
    tile.set_fresh(0)


@inlined
def _begin(tile: Any) -> None:
    job, control = tile.job, tile.control
    clear(cast(control.clocks, tile.y), job.lanes * CLOCK_BYTES // job.itemsize)
    clear(tile.y, job.block)
    for lane in range(job.lanes):
        tile.read_row(tile.y, lane, job.y0 + tile.place(min(lane, control.count - 1), 0))
    if control.wind():
        start(tile, control)


@inlined
def _exchange(tile: Any, snapshot: Any, saving: bool) -> None:
    job, control = tile.job, tile.control
    numbers = cast(snapshot + 1, tile.pivots)
    clocks = cast(numbers + 3, control.clocks)
    y = cast(clocks + job.lanes, tile.y)
    if saving:
        numbers[0], numbers[1], numbers[2] = control.running, control.fresh, control.trials
        copy_bytes(clocks, control.clocks, job.lanes * CLOCK_BYTES)
        copy(y, tile.y, job.block)
        copy(y + job.block, tile.k, job.block)
    else:
        control.running, control.fresh, control.trials = numbers[0], numbers[1], numbers[2]
        copy_bytes(control.clocks, clocks, job.lanes * CLOCK_BYTES)
        copy(tile.y, y, job.block)
        copy(tile.k, y + job.block, job.block)


@inlined
def forward_pass(tile: Any, index: int, tape: int) -> int:
    """Returns the number of steps."""
    job, control, trail = tile.job, tile.control, tile.job.trails[index]
    tile.writing, tile.taping = 1, job.keeping
    _load(tile, index)
    _rewind(tile, tape)
    _begin(tile)
    for lane in range(control.count):
        tile.write_row(job.final + tile.place(lane, 0), tile.y, lane)
        for output in range(control.clocks[lane].first):
            tile.write_row(job.ys + tile.place(lane, output), tile.y, lane)
    steps = 0
    while True:
        advance(tile, control, job.capacity if job.taping else -1)
        steps += tile.steps
        if not control.running:
            break
        size = 32 + job.lanes * CLOCK_BYTES + 2 * job.block * job.itemsize
        snapshot = cast(allocate(size), trail.snapshot)
        snapshot.previous, trail.snapshot = trail.snapshot, snapshot
        _exchange(tile, snapshot, True)
        _rewind(tile, tape)
    trail.steps, trail.held = tile.steps, job.keeping
    copy_bytes(job.clocks + control.row, control.clocks, control.count * CLOCK_BYTES)
    for lane in range(control.count):
        for output in range(control.clocks[lane].first, control.output_count):
            for d in range(job.size):
                job.ys[tile.place(lane, output) + d] = math.nan
    return steps


@inlined
def backward_pass(tile: Any, index: int, tape: int) -> None:
    job, control, trail = tile.job, tile.control, tile.job.trails[index]
    tile.writing, tile.taping = 0, 1
    _load(tile, index)
    clear(tile.y_bar, job.block)
    clear(tile.carry, job.block)
    snapshot, steps, held = trail.snapshot, trail.steps, trail.held
    while True:
        if not held:
            trail.held = 0
            _rewind(tile, tape)
            if snapshot:
                _exchange(tile, snapshot, False)
            else:
                _begin(tile)
            advance(tile, control, job.capacity)
            steps = tile.steps
        for step in range(steps - 1, -1, -1):
            tile.record = tape + step * job.record_bytes
            reverse_step(tile)
        if not snapshot:
            break
        snapshot, held = snapshot.previous, 0
    for lane in range(control.count if job.y0_bar else 0):
        output = 0
        while job.ys_bar and control.output_time(lane, output) == control.stop_time(lane, 0):
            tile.add_row(tile.y_bar, lane, job.ys_bar + tile.place(lane, output), 1.0)
            output += 1
        tile.write_row(job.y0_bar + tile.place(lane, 0), tile.y_bar, lane)
    for own in range(job.own_count):
        for lane in range(job.lanes):
            if lane < control.count:
                job.own_bar[(control.row + lane) * job.own_count + own] = tile.sums[job.own_at[own] + lane]
            tile.sums[job.own_at[own] + lane] = 0
