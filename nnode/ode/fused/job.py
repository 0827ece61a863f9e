"""The compiled entry points: lay out the arena, and share the tiles among threads.

Tiles are grouped into chunks, each with its own gradient sums, which are added in order at the end. So the
result does not depend on the number of threads.
"""

import ctypes
from typing import Annotated, Any

from nnode.ode.clock import MARK_BYTES
from nnode.ode.fused.blocks import accumulate, clear
from nnode.ode.fused.layout import Layout, Trail
from nnode.ode.fused.passes import CLOCK_BYTES, CONTROL_BYTES, backward_pass, forward_pass
from nnode.ode.fused.tile import Tile
from nnode.ode.native.memory import cast, claim, copy_bytes, release
from nnode.ode.native.struct import Ints, Struct, entry, struct
from nnode.ode.scheme import DEGREE, STAGE

TAPE_BUDGET = 256 * 2**20
_LIGHT_TAPE_BUDGET = 32 * 2**20
"""With few weights, repeating steps in the cache is as fast as reading their activations back from memory."""
_STRETCH_BYTES = 2**19
_MOST_CHUNKS = 32
_COMPILED = "blocks dense elementary interpreter job layout newton ops passes sweep tile".split()
_TILE_BYTES, _TRAIL_BYTES = ctypes.sizeof(Tile), ctypes.sizeof(Trail)


@struct
class Job(Struct):
    TITLE = "the fused solver for {}"
    SOURCES = ("clock.py", "control.py", "loop.py", "scheme.py", *(f"fused/{name}.py" for name in _COMPILED))

    layout: Annotated[Any, Layout]
    threads: int
    steps: int
    """Going in, the steps to expect, or 0. Coming out, those of the slowest tile, like `evaluations`."""
    evaluations: int
    arena: int
    cursor: int
    tiles: int
    chunks: int
    counters: Ints
    """The next thread and the next chunk, and then each chunk's steps and evaluations."""
    workspaces: Annotated[Any, Tile]
    reversing: int

    def carve(self, size: int) -> int:
        address = self.cursor
        self.cursor += (size + 63) & -64
        return address

    def reals(self, count: int) -> Any:
        return cast(self.carve(count * self.layout.itemsize), self.layout.flat)

    def lay_out(self) -> None:
        """With no arena, this only counts the bytes."""
        job, stages = self.layout, self.layout.control.stages
        self.cursor = (self.arena + 63) & -64
        self.counters = cast(self.carve(16 + 16 * self.chunks), self.counters)
        self.workspaces = cast(self.carve(self.threads * _TILE_BYTES), self.workspaces)
        job.trails = cast(self.carve(self.tiles * _TRAIL_BYTES), job.trails)
        job.weights = self.reals(job.weight_count)
        job.by_row = self.reals((STAGE + stages + 1 + DEGREE) * stages)
        job.by_stage = self.reals((STAGE + stages + 1 + DEGREE) * stages)
        job.rtols, job.atols, job.zeros = self.reals(job.block), self.reals(job.block), self.reals(job.block)
        job.own_bar = self.reals(job.taping * job.rows * job.own_count)
        job.sums = self.reals(job.taping * self.chunks * job.gradient_count)
        for thread in range(self.threads):
            coupled = job.lanes * job.size * job.control.implicit
            blocks = self.reals((2 * stages + 2 * DEGREE + 7) * job.block + 2 * job.width)
            frames = self.reals(2 * job.frame + 2 * job.statics)
            newton = self.carve(8 * coupled * (job.size + 1))
            control = self.carve(CONTROL_BYTES + job.lanes * 8 * stages)
            clocks = self.carve(job.lanes * CLOCK_BYTES)
            if self.arena:
                self.equip(self.workspaces[thread], blocks, frames, newton, control, clocks)
        job.tapes = self.carve(
            (self.tiles if job.keeping else self.threads) * job.capacity * job.record_bytes
        )

    def equip(self, tile: Any, blocks: Any, frames: Any, newton: int, control: int, clocks: int) -> None:
        job, block, stages = self.layout, self.layout.block, self.layout.control.stages
        tile.job, tile.control = job, cast(control, job.control)
        copy_bytes(tile.control, job.control, CONTROL_BYTES)
        tile.control.moments = cast(control + CONTROL_BYTES, tile.matrices)
        tile.control.clocks = cast(clocks, job.clocks)
        tile.y, tile.after, tile.spare = blocks, blocks + block, blocks + 2 * block
        tile.y_bar, tile.k_bar, tile.carry = blocks + 3 * block, blocks + 4 * block, blocks + 5 * block
        tile.k = blocks + 6 * block
        tile.polynomial = tile.k + stages * block
        tile.row_bars = tile.polynomial + DEGREE * block
        tile.h = tile.row_bars + (stages + 1 + DEGREE) * block
        tile.taken = tile.h + job.width
        tile.spare_frame, tile.bars, tile.statics = frames, frames + job.frame, frames + 2 * job.frame
        tile.unused_bars = tile.statics + job.statics
        tile.matrices = cast(newton, tile.matrices)
        tile.pivots = cast(tile.matrices + job.lanes * job.size * job.size, tile.pivots)

    @entry
    def plan(self) -> int:
        """Decides on the tapes, and returns the bytes that the arena needs."""
        job = self.layout
        self.tiles = (job.rows + job.lanes - 1) // job.lanes
        self.chunks = min(self.tiles, _MOST_CHUNKS, max(2**20 // (job.gradient_count + 1), 8))
        self.threads = min(self.threads, self.chunks)
        job.header_bytes = (8 + job.lanes * MARK_BYTES + 63) & -64
        job.record_bytes = job.header_bytes + job.control.stages * job.frame * job.itemsize
        wanted = 4 if self.steps else 1024
        while wanted < 3 * self.steps // 2:
            wanted *= 2
        budget = TAPE_BUDGET if job.weight_count * job.lanes > 128 * job.frame else _LIGHT_TAPE_BUDGET
        job.capacity = min(wanted, budget // (self.tiles * job.record_bytes))
        job.keeping = job.taping and job.capacity >= max(self.steps, 1)
        if not job.keeping:
            job.capacity = job.taping * max(_STRETCH_BYTES // job.record_bytes, 8)
        self.arena = 0
        self.lay_out()
        return self.cursor + 64

    @entry
    def prepare(self) -> int:
        """Fills the arena with what all tiles share."""
        job, stages = self.layout, self.layout.control.stages
        self.lay_out()
        weights, flat, index = job.weights, job.flat, job.weight_index
        for i in range(job.weight_count):
            weights[i] = flat[index[i]]
        rows = STAGE + stages + 1 + DEGREE
        for row in range(rows):
            for stage in range(stages):
                weight = job.scheme[row * stages + stage]
                job.by_row[row * stages + stage] = job.by_stage[stage * rows + row] = weight
        for i in range(job.block):
            feature = min(i // job.lanes, job.size - 1) * job.tolerance_stride
            job.rtols[i], job.atols[i], job.zeros[i] = job.rtol[feature], job.atol[feature] + 1e-37, 0
        for tile in range(self.tiles):
            job.trails[tile].snapshot = cast(0, job.trails[tile].snapshot)
        self.counters[0] = self.counters[1] = self.reversing = 0
        return 0

    @entry
    def work(self) -> int:
        """Every thread runs this, taking chunks until none is left."""
        job = self.layout
        thread = claim(self.counters)
        tile = self.workspaces[thread]
        statics, flat, lanes = tile.statics, job.flat, job.lanes
        for register in range(job.statics // lanes):
            value = flat[job.static_index[register]]
            for lane in range(lanes):
                statics[register * lanes + lane] = value
        while True:
            chunk = claim(self.counters + 1)
            if chunk >= self.chunks:
                return 0
            tile.sums, steps, evaluations = job.sums + chunk * job.gradient_count, 0, 0
            clear(tile.sums, self.reversing * job.gradient_count)
            for index in range(chunk * self.tiles // self.chunks, (chunk + 1) * self.tiles // self.chunks):
                tape = job.tapes + (index if job.keeping else thread) * job.capacity * job.record_bytes
                if self.reversing:
                    backward_pass(tile, index, tape)
                else:
                    steps = max(steps, forward_pass(tile, index, tape))
                evaluations = max(evaluations, tile.evaluations)
            self.counters[2 + 2 * chunk], self.counters[3 + 2 * chunk] = steps, evaluations

    @entry
    def gather(self) -> int:
        """Collects what the chunks found, and readies the next pass, which is a reverse sweep."""
        job = self.layout
        self.steps = self.evaluations = 0
        for chunk in range(self.chunks):
            self.steps = max(self.steps, self.counters[2 + 2 * chunk])
            self.evaluations = max(self.evaluations, self.counters[3 + 2 * chunk])
        if self.reversing:
            sums, flat_bar, index = job.sums, job.flat_bar, job.gradient_index
            for chunk in range(1, self.chunks):
                accumulate(sums, sums + chunk * job.gradient_count, job.gradient_count)
            for i in range(job.gradient_count):
                if index[i] >= 0:
                    flat_bar[index[i]] += sums[i]
            for i in range(job.rows * job.own_count):
                flat_bar[job.own_index[i]] += job.own_bar[i]
        self.counters[0] = self.counters[1] = 0
        self.reversing = 1
        worst = 0
        for row in range(job.rows):
            worst = max(worst, job.clocks[row].status)
        return worst

    @entry
    def forget(self) -> int:
        """Frees the snapshots."""
        for tile in range(self.tiles):
            trail = self.layout.trails[tile]
            while trail.snapshot:
                snapshot = trail.snapshot
                trail.snapshot = snapshot.previous
                release(snapshot)
        return 0
