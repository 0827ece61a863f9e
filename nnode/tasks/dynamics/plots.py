"""Pictures of a free run: against the measurements, and its residuals, hidden states and phase portrait."""

from itertools import product
from typing import Literal

import numpy as np
import torch

from nnode.contract import Arrows, Band, Plot, Series
from nnode.methods import METHODS
from nnode.tasks.dynamics.free_run import FreeRun, start_nodes
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.resampling import first_records, with_points_between
from nnode.tasks.dynamics.settings import Data
from nnode.tasks.dynamics.simulator import Simulator
from nnode.tasks.dynamics.systems.base import System, shared
from nnode.tasks.dynamics.systems.encoded import EncodedSystem
from nnode.tasks.dynamics.systems.statespace import Neural

MAX_RECORDS, MAX_OUTPUTS, MAX_STATES = 8, 4, 8
MAX_FITS = 6
"""The most figures of one output in one record."""
VIEW = 4.0
"""In standard deviations of an output: how far a band or a baseline may stretch its figure."""
MAX_DOTS = 2000
"""More measurements than this are drawn as a line."""
ARROWS = 15
"""Along each axis of the phase portrait."""


def time_label(records: Records, data: Data) -> str:
    """Return the label of a time axis."""
    if data.time and records.table.kind(data.time) == "date":
        return f"{data.time_unit}s since the first training row"
    return data.time or "time"


def run_plots(
    simulator: Simulator,
    records: Records,
    run: FreeRun,
    linear: FreeRun,
    part: str,
    limits: np.ndarray | None,
) -> list[Plot]:
    """Return the figures of the first records of a split.

    Args:
        simulator: The trained model.
        records: The records of the split, with the warm-up that `run` has seen.
        run: The model's free run.
        linear: That of the baseline.
        part: The split's name.
        limits: [2, points, outputs], the 90% interval along `run`, or None if it is yet to be computed.
    """
    system, data = simulator.system, simulator.system.data
    curves = records = first_records(records, MAX_RECORDS)
    count, label = len(records.time), time_label(records, data)
    smooth = run = FreeRun(run.outputs[:count], run.states[:count])
    # Fixed steps and encoders depend on the rows' spacing, so such models are drawn from row to row.
    if (
        not (system.discrete or isinstance(system, EncodedSystem))
        and METHODS[system.options["method"]].adaptive
    ):
        curves = with_points_between(records, bool(system.holds))
    if len(curves.time) > count:
        smooth, limits = simulator.run(curves, start_nodes(system, records, run).nan_to_num(0.0)), None
    limits = simulator.bounds(curves, smooth) if limits is None else limits

    dots: Literal["points", "line"] = "points" if count <= MAX_DOTS else "line"
    groups = records.table.labels(data.group) if data.group and len(records) > 1 else None
    plots = []
    for record, (k, name) in list(product(range(len(records)), enumerate(data.outputs[:MAX_OUTPUTS])))[
        :MAX_FITS
    ]:
        own, fine = (slice(*one.edges[record : record + 2]) for one in (records, curves))
        band = _within_view(system, limits[:, fine, k], k, smooth.outputs[fine, k])
        is_whole = np.array_equal(band, limits[:, fine, k], equal_nan=True)
        layers: list = [
            Series("measured", records.time[own], records.mean_outputs[own, k], dots),
            Series("simulated", curves.time[fine], smooth.outputs[fine, k]),
            Band("90% interval" if is_whole else "90% interval, wider than drawn", curves.time[fine], *band),
        ]
        if dots == "points" and len(records) == 1:
            baseline = _within_view(system, linear.outputs[own, k], k, records.mean_outputs[own, k])
            layers.append(Series("linear baseline", records.time[own], baseline, "dashed"))
        which = (
            ""
            if groups is None
            else f", {data.group} {groups[np.argmax(records.record[records.point] == record)]}"
        )
        plots.append(Plot(f"Measured and simulated {name} ({part}{which})", label, name, layers))

    def joined(values: np.ndarray, of: Records = records) -> np.ndarray:
        """The records one after another, with a gap between each two."""
        return np.insert(values, of.edges[1:-1], np.nan, axis=0)

    time, measured, simulated = map(joined, (records.time, records.mean_outputs, run.outputs))
    states = joined(smooth.states, curves)
    errors = [
        Series(name, time, simulated[:, k] - measured[:, k], dots)
        for k, name in enumerate(data.outputs[:MAX_STATES])
    ]
    plots.append(Plot(f"Residuals ({part})", label, "simulated − measured", [*errors]))
    hidden = [k for k in range(system.size) if k not in system.measured][:MAX_STATES]
    if hidden:
        lines = [Series(system.names[k], joined(curves.time, curves), states[:, k]) for k in hidden]
        plots.append(Plot(f"Hidden states ({part})", label, "state", [*lines]))
    if system.size > 1 and np.isfinite(states).all(1).any():
        plots.append(_portrait(system, states, measured, part))
    return plots


def _within_view(system: System, values: np.ndarray, output: int, main: np.ndarray) -> np.ndarray:
    """Return `values` of an output, cut off where they are so far from `main` that they would flatten it."""
    mean, margin = system.scales.outputs.mean[output], VIEW * system.scales.outputs.scale[output]
    shown = np.append(main[np.isfinite(main)], mean)
    return values.clip(shown.min() - margin, shown.max() + margin)


def _portrait(system: System, states: np.ndarray, measured: np.ndarray, part: str) -> Plot:
    """Return the phase portrait of the first two of `states` [points, states], beside any measurements."""
    layers: list = [_arrows(system, states)] if system.size == 2 and not system.time_dependent else []
    names = system.names[:2]
    if isinstance(system, Neural) and system.sensor:
        # Each output is a nonlinear function of its state, so measurements cannot be drawn on these axes.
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
