"""A system as one step from row to row, in the user's units, for export."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from nnode import ode
from nnode.contract import Portable
from nnode.errors import RunError
from nnode.methods import METHODS
from nnode.tasks.dynamics.records import ColumnEncoding
from nnode.tasks.dynamics.systems.base import System, shared

STEPS_PER_TIME_SCALE, MAX_STEPS = 8, 32
"""The RK4 steps that replace an adaptive solver, for each time scale and at most for each row."""


class Step(nn.Module):
    """Advances `system` from one row of a record to the next."""

    def __init__(self, system: System) -> None:
        super().__init__()
        self.system, scales = system, system.scales
        self.method, self.steps = system.options["method"], system.options.get("steps", 1)
        if METHODS[self.method].adaptive:
            _, longest_gap = scales.gaps
            needed = math.ceil(STEPS_PER_TIME_SCALE * longest_gap / scales.time)
            self.method, self.steps = "rk4", min(needed, MAX_STEPS)
        self.interpolates = not (system.discrete or system.holds)

    def forward(self, rows: Tensor, exact: bool = False) -> Tensor:
        """Return [rows, states + outputs]: the next state and its outputs.

        Each of `rows` holds the state, the inputs and covariates, the next row's inputs and doses, the time
        and dt. With `exact`, the run's own solver takes the step in place of a fixed one.
        """
        system, data = self.system, self.system.data
        sizes = [system.size, len(system.scales.ranges), len(data.inputs), len(data.impulses), 1, 1]
        state, given, coming, doses, time, gap = rows.split(sizes, 1)
        later = torch.cat([coming, given[:, len(data.inputs) :]], 1)
        offset, factor = system.units()
        field, span = system.field(shared), 1.0 if system.discrete else gap / system.scales.time

        def rate(part: Tensor, x: Tensor) -> Tensor:
            """Return the derivative of x in `part`, the fraction of the step from 0 to 1."""
            now = given + part * (later - given) if self.interpolates else given
            return span * field(torch.cat([x, system.features(now, (time + part * gap)[:, 0], gap[:, 0])], 1))

        x = (state - offset) / factor
        if exact:
            x = ode.solve(rate, x, x.new_tensor([0, 1]), executor="torch", **system.options).ys[-1]
        for index in range(0 if exact else self.steps):
            x = ode.step(rate, torch.full_like(gap, index / self.steps), x, 1 / self.steps, self.method)
        if data.impulses:
            x = x + system.jump(shared, doses)
        outputs = system.observe(shared, x, system.features(later, (time + gap)[:, 0], gap[:, 0]))
        return torch.cat([x * factor + offset, outputs], 1)


def as_step(system: System, encoding: ColumnEncoding) -> Portable:
    """Return the system's `Step` with the names of its columns and example rows."""
    data, scales = system.data, system.scales
    if METHODS[system.options["method"]].diagonal:
        raise RunError("A model on an implicit solver has no fixed-step form to export. Use nnode.load.")
    offset, factor = system.units()
    row = (
        (system.centre * factor + offset).tolist() + scales.given.mean + scales.given.mean[: len(data.inputs)]
    )
    row += [*scales.doses, scales.span[0], scales.gap]
    inputs = [*system.names, *data.inputs, *encoding.covariates]
    inputs += [f"next {name}" for name in (*data.inputs, *data.impulses.values())]
    outputs = [*(f"next {name}" for name in system.names), *(f"output {name}" for name in data.outputs)]
    example = system.constant([row]) * system.constant([[0.99], [1.0], [1.01], [1.02]])
    # The centre is often at rest, where any number of steps is exact. Moving up keeps amounts positive.
    example[:, : system.size] += factor * system.constant([[0.0], [0.3], [0.6], [1.0]])
    step = Step(system)
    exact = partial(step, exact=True) if METHODS[system.options["method"]].adaptive else None
    return Portable(step, example, [*inputs, "time", "dt"], outputs, exact)
