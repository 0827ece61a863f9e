"""The compiled passes of a program over a batch of rows, with no solve around it."""

from typing import Annotated, Any

from nnode.ode.fused.blocks import clear
from nnode.ode.fused.interpreter import run_backward, run_forward
from nnode.ode.fused.layout import Layout
from nnode.ode.native.memory import copy_bytes
from nnode.ode.native.struct import Reals, Struct, entry, struct


@struct
class Batch(Struct):
    """The layout's `y0` is the input, `final` the output and `flat_bar` the gradient of `values`."""

    TITLE = "the fused training step for {}"
    SOURCES = tuple(
        f"fused/{name}.py"
        for name in ("batches", "blocks", "dense", "elementary", "interpreter", "layout", "ops")
    )

    layout: Annotated[Any, Layout]
    values: Reals
    value_count: int
    outputs: int
    frames: Reals
    """One for each tile, kept from the forward pass for the backward one."""
    statics: Reals
    bars: Reals
    targets: Reals
    divisor: float
    total: float

    @entry
    def forward(self) -> int:
        self.tiles_forward()
        return 0

    @entry
    def backward(self) -> int:
        self.tiles_backward()
        return 0

    @entry
    def least_squares(self) -> int:
        job, total = self.layout, 0.0
        self.tiles_forward()
        for i in range(job.rows * self.outputs):
            error = job.final[i] - self.targets[i]
            total += error * error
            job.final[i] = 2 * error / self.divisor
        job.final_bar, self.total = job.final, total / self.divisor
        self.tiles_backward()
        return 0

    def tiles_forward(self) -> None:
        job, statics = self.layout, self.statics
        lanes, rows, size, outputs = job.lanes, job.rows, job.size, self.outputs
        weights, flat, index = job.weights, job.flat, job.weight_index
        copy_bytes(flat, self.values, self.value_count * job.itemsize)
        for i in range(job.weight_count):
            weights[i] = flat[index[i]]
        for register in range(job.statics // lanes):
            value = flat[job.static_index[register]]
            for lane in range(lanes):
                statics[register * lanes + lane] = value
        for tile in range((rows + lanes - 1) // lanes):
            first, frame = tile * lanes, self.frames + tile * job.frame
            for lane in range(lanes):
                row = job.y0 + min(first + lane, rows - 1) * size
                for d in range(size):
                    frame[d * lanes + lane] = row[d]
            run_forward(job.program, job.length, job.routes, lanes, weights, frame, statics)
            result = (statics if job.slope_at & 1 else frame) + (job.slope_at >> 1)
            for lane in range(min(lanes, rows - first)):
                row = job.final + (first + lane) * outputs
                for d in range(outputs):
                    row[d] = result[d * lanes + lane]

    def tiles_backward(self) -> None:
        job, bars, sums = self.layout, self.bars, self.layout.sums
        lanes, rows, outputs = job.lanes, job.rows, self.outputs
        clear(sums, job.gradient_count)
        for tile in range((rows + lanes - 1) // lanes):
            first = tile * lanes
            clear(bars, job.frame)
            result = (sums if job.slope_at & 1 else bars) + (job.slope_at >> 1)
            for lane in range(min(lanes, rows - first)):
                row = job.final_bar + (first + lane) * outputs
                for d in range(outputs):
                    result[d * lanes + lane] += row[d]
            run_backward(
                job.program,
                job.length,
                job.routes,
                lanes,
                job.weights,
                self.frames + tile * job.frame,
                self.statics,
                bars,
                sums,
                sums + job.statics,
                True,
            )
        gradient, index = job.flat_bar, job.gradient_index
        for i in range(job.gradient_count):
            if index[i] >= 0:
                gradient[index[i]] += sums[i]
