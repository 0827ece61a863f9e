"""The compiled entry points: lay out the arena, and share the tiles among threads.

Tiles are grouped into chunks, each with a gradient of its own, and those are added in order at the end. So
the result does not depend on the number of threads.
"""

import math
from ctypes import sizeof
from pathlib import Path
from typing import Annotated, Any

from nnode.compiler.backend.interpreter import CONSTANTS, GRADIENT, SCRATCH, SEGMENTS, SOURCES, WEIGHTS
from nnode.compiler.native.struct import (
    Doubles,
    Ints,
    Reals,
    call,
    cast,
    clear_bytes,
    copy_bytes,
    entry,
    struct,
)
from nnode.ode.fused.layout import Checkpoints, Layout, Snapshot
from nnode.ode.fused.passes import ROW_BYTES, backward_pass, forward_pass
from nnode.ode.fused.tile import Tile
from nnode.ode.fused.workspace import STEP_BYTES
from nnode.ode.stepping.clock import BINS, MEASUREMENTS
from nnode.ode.stepping.controller import Controller
from nnode.ode.stepping.rows import Row
from nnode.ode.stepping.scheme import ATOL, PHASE_LIMIT, RESIDUAL, RTOL, point_cotangent

TAPE_BUDGET = 256 * 2**20
_LIGHT_TAPE_BUDGET = 32 * 2**20
"""With few weights, taking steps again within the cache is as fast as reading their frames back from
memory."""
_SEGMENT_BYTES = 2**19
"""Of a tape that is to stay within a core's cache."""
_MAX_CHUNKS = 32
_TILE_BYTES = sizeof(Tile)
_CHECKPOINT_BYTES = sizeof(Checkpoints)
_CONTROLLER_BYTES = sizeof(Controller)


@struct
class Job(Layout):
    TITLE = "the {} solver"
    SOURCES = (*SOURCES, Path(__file__).parent, *Controller.SOURCES)

    worker: int
    """The address of the compiled `work`."""
    steps: int
    """Going in, the steps to expect, or 0. Coming out, those of the slowest tile, like `evaluations`."""
    evaluations: int
    arena: int
    cursor: int
    tile_count: int
    tiles: Annotated[Any, Tile]
    """One workspace for each thread."""
    chunk_results: Ints
    """[chunks, 3]: its most steps, its most evaluations, and its first row that missed a branch."""
    reversing: int

    def reserve(self, size: int) -> int:
        """The address of so many bytes of the arena, on a cache line of their own."""
        address = self.cursor
        self.cursor += (size + 63) & -64
        return address

    def reserve_reals(self, count: int) -> int:
        return self.reserve(count * self.program.itemsize)

    def lay_out(self) -> None:
        """With no arena, this only counts the bytes."""
        program, team, keeps = self.program, self.team, self.controller.keeps_stages
        self.cursor = (self.arena + 63) & -64
        self.chunk_results = cast(self.reserve(24 * team.tasks), Ints)
        self.tiles = cast(self.reserve((team.size + 1) * _TILE_BYTES), Tile)
        self.checkpoints = cast(self.reserve(self.tile_count * _CHECKPOINT_BYTES), Checkpoints)
        self.weights = cast(self.reserve_reals(program.weights_size), Reals)
        self.real_weights = cast(self.reserve_reals(self.term_bounds[RESIDUAL + 1]), Reals)
        self.varying_gradient = cast(self.reserve_reals(keeps * program.rows * program.varying_count), Reals)
        self.chunk_gradients = cast(self.reserve_reals(keeps * team.tasks * program.gradient_size), Reals)
        for thread in range(team.size):
            self.lay_out_tile(self.tiles[thread])
        self.tapes = self.reserve(
            (self.tile_count if self.tape_for_each_tile else team.size) * self.tape_bytes
        )

    def lay_out_tile(self, tile: Any) -> None:
        program = self.program
        lanes = self.program.lanes
        stages = self.controller.stages
        keeps, term_count = self.controller.keeps_stages, self.controller.term_count
        coupled = self.controller.implicit * (stages + 2) * lanes * self.size
        first = self.cursor
        controller = cast(self.reserve(_CONTROLLER_BYTES), Controller)
        rows = self.reserve(lanes * ROW_BYTES)
        doubles = cast(
            self.reserve(8 * ((stages + MEASUREMENTS + 1) * lanes + 2 * BINS + 3 * term_count)), Doubles
        )
        segments = cast(self.reserve(8 * SEGMENTS), Ints)
        vectors = cast(self.reserve_reals(3 * program.width), Reals)
        slots = self.reserve_reals(point_cotangent(stages) * self.block)
        zeroed = self.cursor
        constants = self.reserve_reals(program.constants_size)
        scratch = self.reserve_reals(program.scratch_size)
        spare_frames = self.reserve_reals((stages if keeps else 1) * program.frame_size)
        cotangent_frames = self.reserve_reals(keeps * (stages + 1) * program.cotangents_size)
        projections = self.reserve_reals(stages * term_count)
        matrices = self.reserve(8 * coupled * self.size)
        pivots = self.reserve(8 * coupled)
        if not self.arena:
            return
        clear_bytes(first, zeroed - first)
        clear_bytes(projections, stages * term_count * program.itemsize)
        copy_bytes(controller, self.controller, _CONTROLLER_BYTES)
        controller.rows = cast(rows, Row)
        controller.stage_times = doubles
        controller.measured = doubles + stages * lanes
        controller.largest_cotangents = controller.measured + MEASUREMENTS * lanes
        controller.step_profile = controller.largest_cotangents + lanes
        controller.terms = controller.step_profile + 2 * BINS
        tile.layout = cast(self, Layout)
        tile.program = program
        tile.controller = controller
        tile.segments = segments
        segments[CONSTANTS] = constants
        segments[SCRATCH] = scratch
        segments[WEIGHTS] = cast(self.weights, int)
        tile.slots = cast(slots, Reals)
        tile.step_sizes = vectors
        tile.ones = vectors + program.width
        tile.by_lane = vectors + 2 * program.width
        tile.spare_frames = spare_frames
        tile.cotangent_frames = cotangent_frames
        tile.projections = cast(projections, Reals)
        tile.matrices = cast(matrices, Doubles)
        tile.pivots = cast(pivots, Ints)
        for lane in range(program.width):
            tile.ones[lane] = 1
        for i in range(self.size * lanes):
            tile.slot(RTOL)[i] = self.rtol
            tile.slot(ATOL)[i] = self.atol + self.smallest_normal
            tile.slot(PHASE_LIMIT)[i] = self.phase_limit
        program.load_constants(cast(constants, Reals), self.flat)

    @entry
    def plan(self) -> int:
        """Decide on the chunks and the tapes, and return the bytes that the arena needs."""
        program, team, keeps = self.program, self.team, self.controller.keeps_stages
        self.block = (self.size * program.lanes + program.width - 1) & -program.width
        self.tile_count = (program.rows + program.lanes - 1) // program.lanes
        team.tasks = min(self.tile_count, _MAX_CHUNKS, max(2**20 // (program.gradient_size + 1), 8))
        team.size = min(team.size, team.tasks)
        self.header_bytes = (8 + (1 if self.in_lockstep else program.lanes) * STEP_BYTES + 63) & -64
        step_bytes = self.header_bytes + self.controller.stages * program.frame_size * program.itemsize
        wanted = 4 if self.steps else 1024
        while wanted < 3 * self.steps // 2:
            wanted *= 2
        is_heavy = program.forward_weights_size * program.lanes > 64 * program.frame_size
        self.capacity = min(
            wanted, (TAPE_BUDGET if is_heavy else _LIGHT_TAPE_BUDGET) // (self.tile_count * step_bytes)
        )
        self.tape_for_each_tile = keeps and self.capacity >= max(self.steps, 1)
        if not self.tape_for_each_tile:
            self.capacity = keeps * max(_SEGMENT_BYTES // step_bytes, 8)
        self.tape_bytes, self.arena = self.capacity * step_bytes, 0
        self.lay_out()
        return self.cursor + 64

    @entry
    def work(self) -> None:
        """Every thread runs this, and takes chunks until none is left."""
        team, program = self.team, self.program
        thread = team.join()
        tile, chunk = self.tiles[thread], team.take_task()
        tile.is_caller = team.is_caller()
        while chunk < team.tasks:
            results = self.chunk_results + 3 * chunk
            gradient = self.chunk_gradients + chunk * program.gradient_size
            results[0] = 0
            results[1] = 0
            results[2] = program.rows
            tile.segments[GRADIENT] = cast(gradient, int)
            clear_bytes(gradient, self.reversing * program.gradient_size * program.itemsize)
            for index in range(
                chunk * self.tile_count // team.tasks, (chunk + 1) * self.tile_count // team.tasks
            ):
                if team.cancelled:
                    break
                tape = self.tapes + (index if self.tape_for_each_tile else thread) * self.tape_bytes
                if self.reversing:
                    backward_pass(tile, index, tape)
                else:
                    results[0] = max(results[0], forward_pass(tile, index, tape))
                results[1] = max(results[1], tile.evaluations)
                if tile.missed_lane >= 0:
                    results[2] = min(results[2], index * program.lanes + tile.missed_lane)
            team.finish_task()
            chunk = team.take_task()
        team.leave()

    def run_chunks(self) -> None:
        self.team.run(self.worker, self)
        self.steps, self.evaluations, self.missed_row = 0, 0, self.program.rows
        for chunk in range(self.team.tasks):
            results = self.chunk_results + 3 * chunk
            self.steps = max(self.steps, results[0])
            self.evaluations = max(self.evaluations, results[1])
            self.missed_row = min(self.missed_row, results[2])

    @entry
    def forward(self) -> int:
        """Solve, and return the worst status of any row."""
        program = self.program
        self.lay_out()
        clear_bytes(self.checkpoints, self.tile_count * _CHECKPOINT_BYTES)
        is_differentiated = self.controller.keeps_stages or self.controller.implicit
        program.pack_weights(
            self.weights,
            self.flat,
            program.weights_size if is_differentiated else program.forward_weights_size,
        )
        for n in range(self.term_bounds[RESIDUAL + 1]):
            self.real_weights[n] = self.term_weights[n]
        self.reversing = worst = 0
        self.run_chunks()
        for row in range(0 if self.team.cancelled else program.rows):
            worst = max(worst, self.rows[row].status)
        for n in range(2 * BINS if self.step_profile else 0):
            for thread in range(self.team.size):
                self.step_profile[n] = max(
                    self.step_profile[n], self.tiles[thread].controller.step_profile[n]
                )
        return worst

    @entry
    def backward(self) -> None:
        """Pull the cotangents back, and add up the gradient."""
        size, total = self.program.gradient_size, self.chunk_gradients
        self.reversing, self.exhausted = 1, 0
        self.run_chunks()
        for chunk in range(1, self.team.tasks):
            part = total + chunk * size
            for i in range(size):
                total[i] += part[i]
        self.program.scatter_gradient(self.flat_gradient, total, self.varying_gradient)

    @entry
    def sampled_slope_error(self, expected: int) -> float:
        """How far the sampled slopes are from those at the address `expected`, relative to the largest of
        these."""
        found, count = self.samples, self.program.rows * self.size
        for n in range(self.input_count):
            found += self.program.rows * self.input_sizes[n]
        largest = error = 0.0
        for i in range(count):
            ours, theirs = found[i], cast(expected, Reals)[i]
            if ours - ours == 0 and theirs - theirs == 0:
                largest = max(largest, abs(theirs))
                error = max(error, abs(ours - theirs))
            elif ours - ours == 0 or theirs - theirs == 0:  # only one of them is finite
                return math.inf
        return error / largest if error else 0.0

    @entry
    def free_snapshots(self) -> None:
        for index in range(self.tile_count):
            checkpoints = self.checkpoints[index]
            while checkpoints.snapshot:
                snapshot = checkpoints.snapshot
                checkpoints.snapshot = cast(snapshot.previous, Snapshot)
                call(self.team.free, snapshot)
