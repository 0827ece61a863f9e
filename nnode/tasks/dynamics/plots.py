"""Pictures of a free run: against the measurements, and its residuals, hidden states and phase portrait."""

from typing import Literal

import numpy as np
import torch

from nnode.contract import Arrows, Plot, Series
from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.systems.base import System, shared
from nnode.tasks.dynamics.systems.statespace import Neural

MAX_RECORDS, MAX_OUTPUTS, MAX_STATES = 8, 4, 8
MAX_DOTS = 2000
"""More measurements than this are drawn as a line."""
ARROWS = 15
"""Along each axis of the phase portrait."""


def run_plots(system: System, records: Records, run: FreeRun, linear: FreeRun, part: str) -> list[Plot]:
    """Return the figures of `run` and of the baseline's run `linear`, over the first records of a `part`."""
    data, edges = system.data, records.edges[: MAX_RECORDS + 1]
    time_label = data.time or "time"
    if data.time and records.table.kind(data.time) == "date":
        time_label = f"{data.time_unit}s since the first training row"

    def shown(values: np.ndarray) -> np.ndarray:
        """The first records, with a gap between each two."""
        return np.insert(values[: edges[-1]], edges[1:-1], np.nan, axis=0)

    time, measured, simulated, states = map(
        shown, (records.time, records.mean_outputs, run.outputs, run.states)
    )
    dots: Literal["points", "line"] = "points" if len(time) <= MAX_DOTS else "line"
    plots = []
    for k, name in enumerate(data.outputs[:MAX_OUTPUTS]):
        lines = [
            Series("measured", time, measured[:, k], dots),
            Series("simulated", time, simulated[:, k]),
        ]
        # A baseline that ran away would flatten the rest of the picture.
        baseline = shown(linear.outputs[:, k])
        distance = np.abs(baseline - system.scales.outputs.mean[k]) / system.scales.outputs.scale[k]
        if dots == "points":
            lines.append(Series("linear baseline", time, np.where(distance < 6, baseline, np.nan), "dashed"))
        plots.append(Plot(f"Measured and simulated {name} ({part})", time_label, name, [*lines]))
    errors = [
        Series(name, time, simulated[:, k] - measured[:, k], dots)
        for k, name in enumerate(data.outputs[:MAX_STATES])
    ]
    plots.append(Plot(f"Residuals ({part})", time_label, "simulated − measured", [*errors]))
    hidden = [k for k in range(system.size) if k not in system.measured][:MAX_STATES]
    if hidden:
        lines = [Series(system.names[k], time, states[:, k]) for k in hidden]
        plots.append(Plot(f"Hidden states ({part})", time_label, "state", [*lines]))
    if system.size > 1 and np.isfinite(states).all(1).any():
        plots.append(_portrait(system, states, measured, part))
    return plots


def _portrait(system: System, states: np.ndarray, measured: np.ndarray, part: str) -> Plot:
    """Return the phase portrait of the first two of `states` [points, states], beside any measurements."""
    layers: list = [_arrows(system, states)] if system.size == 2 and not system.time_dependent else []
    names = system.names[:2]
    if isinstance(system, Neural) and system.sensor:
        names = [f"state behind {name}" if k in system.measured else name for k, name in enumerate(names)]
    elif 0 in system.measured and 1 in system.measured:
        x, y = (measured[:, system.measured[k]] for k in (0, 1))
        layers.append(Series("measured", x, y, "points"))
    layers.append(Series("simulated", states[:, 0], states[:, 1]))
    return Plot(f"Phase portrait ({part})", names[0], names[1], layers)


def _arrows(system: System, states: np.ndarray) -> Arrows:
    """The field with the inputs and covariates at their training means."""
    axes = (np.linspace(np.nanmin(column), np.nanmax(column), ARROWS) for column in states.T)
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    offset, factor = system.units()
    gap = system.constant([system.scales.gap] * len(grid))
    features = system.features(system.constant(system.scales.given.mean).expand(len(grid), -1), gap, gap)
    rates = system.field(shared)(torch.cat([(system.constant(grid) - offset) / factor, features], 1)) * factor
    return Arrows(*grid.T, *rates.cpu().numpy().T)
