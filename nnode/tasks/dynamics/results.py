"""The scores, tables, verdict and figures of a finished fit."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from nnode.contract import Results
from nnode.data import Table
from nnode.tasks.dynamics.checks import check_plots
from nnode.tasks.dynamics.diagnostics import warn_of_failures, warn_of_ranges
from nnode.tasks.dynamics.fit import Fit, Split
from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.intervals import coverage
from nnode.tasks.dynamics.likelihood.fit import LikelihoodFit
from nnode.tasks.dynamics.plots import run_plots
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.settings import Data
from nnode.tasks.dynamics.simulator import Simulator
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.uncertainty import parameter_estimates
from nnode.tasks.dynamics.verdicts import dynamics_verdict, parameter_warnings
from nnode.tasks.metrics import regression_metrics

log = logging.getLogger(__name__)

HELD_OUT: tuple[Split, ...] = ("validation", "test")


def scores(
    records: Records, outputs: np.ndarray, system: System, limits: np.ndarray | None = None
) -> dict[str, Any]:
    """Score `outputs` [points, outputs] after the warm-up, with the `coverage` of any `limits`."""
    names, scale = system.data.outputs, np.array(system.scales.outputs.scale)
    truth, simulated = records.outputs[records.scored], outputs[records.scored][:, None]
    if found := regression_metrics(truth, simulated, names):
        found["standardized_mse"] = regression_metrics(truth / scale, simulated / scale, names)["mse"]
    if limits is not None:
        found["coverage"], each = coverage(records, limits, names)
        for name, own in found.get("per_output", {}).items():
            own |= {"coverage": each[name]} if own else {}
    return found


def row_keys(table: Table, data: Data) -> pd.DataFrame:
    """Return the table's group and time columns, which identify its rows."""
    return table.frame([name for name in (data.group, data.time) if name and name in table])


def results(fit: Fit, simulator: Simulator) -> Results:
    """Score a free run on each split, compare the last with the baselines, and calibrate `simulator`."""
    system = fit.system
    uncertainty, residuals = fit.uncertainty(), fit.residuals()
    runs: dict[Split, tuple[Records, FreeRun]] = {"train": fit.scored_run("train")}
    fit.set_typical_start(runs["train"][1])
    runs |= {part: fit.scored_run(part) for part in HELD_OUT if len(getattr(fit.splits.parts, part))}
    trained = fit.with_training_warmup(fit.train), runs["train"][1]
    simulator.calibrate(uncertainty, residuals, runs.get("validation", trained) if fit.flexible else None)

    part, (records, run) = list(runs.items())[-1]
    limits = simulator.bounds(records, run) if part == "test" else None
    metrics: dict[str, Any] = {
        name: scores(own, simulated.outputs, system, limits if name == "test" else None)
        for name, (own, simulated) in runs.items()
    }
    linear = fit.baseline_run(records, part)
    baselines = {
        "linear": linear.outputs,
        "mean": np.broadcast_to(system.scales.outputs.mean, run.outputs.shape),
        "last_value": _last_values(records, system.scales.outputs.mean),
    }
    metrics["baselines"] = {name: scores(records, outputs, system) for name, outputs in baselines.items()}
    mechanistic, tables = isinstance(system, EquationSystem), {}
    if isinstance(system, EquationSystem) and uncertainty and system.unknowns.unknowns:
        metrics["parameters"] = parameter_estimates(system.unknowns, uncertainty)
    if isinstance(fit, LikelihoodFit):
        metrics["train"]["minus_2_log_likelihood"], metrics["noise"] = fit.likelihood(), fit.noise_sizes()
        if fit.variability.varying:
            for name, spread in fit.spreads().items():
                metrics["parameters"][name]["spread"] = spread
            tables = {"individuals": fit.individuals()}

    warn_of_failures(system, records, run)
    if part == "test":
        warn_of_ranges(system, fit.splits.encoding, records)
    for remark in parameter_warnings(metrics.get("parameters", {})):
        log.warning(remark)
    words = dynamics_verdict(metrics, part, mechanistic, system.stochastic)
    plots = run_plots(simulator, trained[0] if part == "train" else records, run, linear, part, limits)
    plots += check_plots(simulator, fit.train, trained[1], residuals)
    predictions = _predictions(records, run, getattr(fit.splits.parts, part), system.data)
    return Results(metrics, words, predictions, plots, tables)


def _last_values(records: Records, default: list[float]) -> np.ndarray:
    """Return the `last_value` baseline: each record's last observation before the scored points."""
    values, point = records.mean_outputs, np.arange(len(records.time))[:, None]
    first = records.edges[:-1][records.record, None]
    usable = ~np.isnan(values) & (~records.scored[:, None] | (point == first))
    latest = np.maximum.accumulate(np.where(usable, point, -1))
    return np.where(latest >= first, np.take_along_axis(values, latest, 0), default)


def _predictions(records: Records, run: FreeRun, part: Table, data: Data) -> pd.DataFrame:
    """Return predictions.csv: the rows of a `part`, with each simulated output beside the observed one."""
    own = np.isin(records.table.rows, part.rows) & records.in_file
    table, point = records.table.take(own), records.point[own]
    columns = {} if data.time else {"time": records.time[point]}
    for k, name in enumerate(data.outputs):
        columns |= {f"{name}_true": table.values(name, missing=True), name: run.outputs[point, k]}
    columns["warmup"] = ~records.scored[point]
    return pd.concat([row_keys(table, data), pd.DataFrame(columns)], axis=1)
