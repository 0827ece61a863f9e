"""Many Adam steps of a compiled network in one call, with no Python between them.

A step does what `PhaseRunner.step` does with `Adam`, to within rounding, and on the same state.
"""

import ctypes
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler.backend.batch import Passes
from nnode.compiler.backend.lowering import native
from nnode.compiler.native.struct import (
    Doubles,
    Ints,
    Reals,
    Struct,
    cast,
    clear_bytes,
    copy_bytes,
    entry,
    real,
    struct,
)
from nnode.compiler.native.vectors import Code, Integer, Pointer, kernel
from nnode.contract import Draw
from nnode.training.fusing import CompiledNetwork, Fusing
from nnode.training.optimizer import BETA1, BETA2, EPSILON, Adam, Optimizer

_GAIN1, _GAIN2 = 1 - BETA1, 1 - BETA2
_NEGLIGIBLE = 1e-30
"""A moment below this is set to zero. That of a dead unit would else stay subnormal, which is slow."""


@kernel
def _add_squares(code: Code, sums: Pointer, x: Pointer, size: Integer) -> None:
    """Add the squares of the whole vectors among `size` numbers to the vector `sums`, lane by lane."""
    total = code.variable(sums.load())
    for i in code.loop(size - (code.lanes - 1), code.lanes):
        total.store(0, total.load() + x.load(i) * x.load(i))
    sums.store(0, total.load())


@struct
class _Step(Struct):
    passes: Annotated[Any, Passes]
    """Of the network that was compiled for this step's number of rows."""
    divisor: float


@struct
class _Steps(Struct):
    TITLE = "the {} training steps"
    SOURCES = (*Passes.SOURCES, Path(__file__).parent)

    # The table, [rows, size], and room for a batch of it.
    inputs: Reals
    targets: Reals
    batch_inputs: Reals
    batch_targets: Reals
    # One entry for each step. `rows` has the indices of one batch after the other.
    steps: Ints
    """The address of its `_Step`."""
    rows: Ints
    rates: Doubles
    averaging_weights: Doubles
    losses: Doubles
    # Vectors of `size` weights. `decayed` and `average` may be null.
    size: int
    values: Reals
    gradient: Reals
    mean: Reals
    square: Reals
    decayed: Reals
    average: Reals
    last_good: Reals
    # The optimiser.
    count: int
    clip: float
    weight_decay: float
    decoupled_decay: int
    gradient_norm: float

    def differentiate(self, step: Any, rows: Any) -> float:
        """Return the loss of the batch with these rows, and set `gradient` and `gradient_norm`."""
        passes, program = step.passes, step.passes.program
        inputs, outputs = passes.input_sizes[0], passes.output_size
        for n in range(program.rows):
            copy_bytes(
                self.batch_inputs + n * inputs, self.inputs + rows[n] * inputs, inputs * program.itemsize
            )
            copy_bytes(
                self.batch_targets + n * outputs, self.targets + rows[n] * outputs, outputs * program.itemsize
            )
        clear_bytes(self.gradient, self.size * program.itemsize)
        passes.targets, passes.divisor = self.batch_targets, step.divisor
        passes.squared_error(cast(self.batch_inputs, int))
        sums, total = self.batch_inputs, 0.0  # the batch is no longer needed
        clear_bytes(sums, program.width * program.itemsize)
        _add_squares(sums, self.gradient, self.size)
        for lane in range(program.width):
            total += sums[lane]
        for i in range(self.size & -program.width, self.size):
            total += self.gradient[i] * self.gradient[i]
        self.gradient_norm = math.sqrt(total)
        return passes.loss

    def clip_and_decay(self, rate: float) -> None:
        values, gradient, decayed = self.values, self.gradient, self.decayed
        if 0 < self.clip < self.gradient_norm:
            factor = real(self.clip / self.gradient_norm)
            for i in range(self.size):
                gradient[i] *= factor
        changed = values if self.decoupled_decay else gradient
        factor = real(self.weight_decay * (-rate if self.decoupled_decay else 1.0))
        for i in range(self.size if decayed else 0):
            changed[i] += factor * values[i] * decayed[i]

    def update(self, rate: float) -> None:
        values, gradient, mean, square = self.values, self.gradient, self.mean, self.square
        self.count += 1
        step_size = real(rate / (1 - BETA1**self.count))
        correction = real(1 / math.sqrt(1 - BETA2**self.count))
        for i in range(self.size):
            first = BETA1 * mean[i] + _GAIN1 * gradient[i]
            second = BETA2 * square[i] + _GAIN2 * gradient[i] * gradient[i]
            mean[i] = first if abs(first) > _NEGLIGIBLE else 0.0
            square[i] = second if second > _NEGLIGIBLE else 0.0
            values[i] -= step_size * first / (correction * math.sqrt(second) + EPSILON)

    @entry
    def run(self, count: int) -> int:
        """Take so many steps, and return how many were taken. One whose gradient is not finite ends them."""
        rows, values, average = self.rows, self.values, self.average
        for n in range(count):
            step = cast(self.steps[n], _Step)
            program = step.passes.program
            self.losses[n] = self.differentiate(step, rows)
            if not self.losses[n] + self.gradient_norm < math.inf:
                return n
            copy_bytes(self.last_good, values, self.size * program.itemsize)
            self.clip_and_decay(self.rates[n])
            self.update(self.rates[n])
            if average:
                weight = real(self.averaging_weights[n])
                for i in range(self.size):
                    average[i] += weight * (values[i] - average[i])
            rows += program.rows
        return count


class CompiledAdam:
    """Takes steps of `optimizer` on the squared error of a stage whose batches are rows of `table`."""

    def __init__(self, optimizer: Adam, fusing: Fusing, table: tuple[Tensor, ...]) -> None:
        self.optimizer, self.fusing, self.table = optimizer, fusing, table
        self.by_size: dict[int, tuple[CompiledNetwork, _Step]] = {}
        self.batch = [torch.empty(0), torch.empty(0)]
        train, state = optimizer.train, optimizer.state
        self.steps = _Steps(
            inputs=table[0].data_ptr(),
            targets=table[1].data_ptr(),
            size=len(optimizer.values),
            values=optimizer.values.data_ptr(),
            gradient=optimizer.gradient.data_ptr(),
            mean=state["mean"].data_ptr(),
            square=state["square"].data_ptr(),
            decayed=None if optimizer.decayed is None else optimizer.decayed.data_ptr(),
            clip=train.clip,
            weight_decay=train.weight_decay,
            decoupled_decay=optimizer.decoupled_decay,
        )

    def _step_for(self, rows: np.ndarray) -> int:
        """The address of the `_Step` for batches of as many rows, or 0 if they must go through Python."""
        index = torch.from_numpy(rows)
        network = self.fusing.network_for(self.table[0].index_select(0, index))
        if network is None:
            return 0
        if self.by_size.get(len(rows), (None,))[0] is not network:
            batch = [x[index] for x in self.table]
            divisor = network.matches(batch[1]) and self.fusing.stage.divisor(batch[1])
            if not divisor:
                return 0
            self.by_size[len(rows)] = network, _Step(network.batch.address, divisor)
            room = network.batch.executable.program.width  # `differentiate` keeps one vector there
            self.batch = [
                new.new_empty(max(len(x), new.numel(), room))
                for x, new in zip(self.batch, batch, strict=True)
            ]
            self.steps.batch_inputs, self.steps.batch_targets = (x.data_ptr() for x in self.batch)
        return ctypes.addressof(self.by_size[len(rows)][1])

    def run(
        self, draw: Draw, rates: list[float], last_good: Tensor, average: Tensor | None, weights: list[float]
    ) -> list[float] | None:
        """Take a step for each learning rate. Return the losses until one fails, or None if none is compiled.

        Args:
            draw: That of the first step.
            rates: The learning rates.
            last_good: [weights], which is left with the weights before the last step that succeeded.
            average: [weights], the running average to update, or None.
            weights: For each step, the weight of its result in that average.
        """
        count, steps, objective = len(self.table[0]), self.steps, self.optimizer.objective
        batches = [draw.unsharded_rows(count, draw.batch_size, draw.step + n) for n in range(len(rates))]
        examples = {len(rows): rows for rows in batches}
        addresses = {size: self._step_for(rows) for size, rows in examples.items()}
        if not all(addresses.values()):
            return None
        arrays = {
            "steps": np.array([addresses[len(rows)] for rows in batches]),
            "rows": np.concatenate(batches),
            "rates": np.array(rates),
            "averaging_weights": np.array(weights),
            "losses": np.empty(len(rates)),
        }
        for name, array in arrays.items():
            setattr(steps, name, array.ctypes.data)
        steps.last_good = last_good.data_ptr()
        steps.average = None if average is None else average.data_ptr()
        steps.count = int(self.optimizer.state["count"])
        taken = native(_Steps, last_good.dtype).run(ctypes.addressof(steps), len(rates))
        self.optimizer.state["count"].fill_(steps.count)
        objective.fused, objective.gradient_norm = True, steps.gradient_norm
        return arrays["losses"][:taken].tolist()


def compiled_adam(optimizer: Optimizer) -> CompiledAdam | None:
    """Return a `CompiledAdam` for the optimiser, or None if its stage or its settings rule one out."""
    fusing = optimizer.objective.fusing
    if not isinstance(optimizer, Adam) or fusing is None or optimizer.objective.processes.count > 1:
        return None
    table = fusing.stage.table()
    if table is None or len(table) != 2 or not all(x.is_cpu and x.is_contiguous() for x in table):
        return None
    return CompiledAdam(optimizer, fusing, table) if fusing.stage.divisor(table[1]) else None
