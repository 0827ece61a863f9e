"""Pictures that test a model's assumptions: a predictive check, its residuals' memory, and its networks."""

import numpy as np
import torch
from torch import Tensor

from nnode.contract import Band, Plot, Series
from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.plots import MAX_DOTS, MAX_OUTPUTS, time_label
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.resampling import first_records
from nnode.tasks.dynamics.simulator import Simulator
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.uncertainty import autocorrelation

MAX_LAG, MIN_PAIRS = 30, 0.25
"""A lag is drawn if it has this part of the pairs of lag 1."""
MIN_RECORDS, MAX_POINTS = 5, 5000
"""A predictive check needs so many records, and uses as many as have about so many points."""
BINS, MIN_IN_BIN, REPLICATES = 10, 10, 256
PERCENTILES = (5, 50, 95)


def check_plots(simulator: Simulator, train: Records, run: FreeRun, residuals: Tensor) -> list[Plot]:
    """Return the figures for the `train` records, their free `run`, and the fit's `residuals`."""
    system = simulator.system
    plots = [*_predictive_checks(simulator, train), _autocorrelation(residuals, system.data.outputs)]
    return plots + (_network_terms(system, train, run) if isinstance(system, EquationSystem) else [])


def _autocorrelation(residuals: Tensor, names: list[str]) -> Plot:
    correlations, pairs = autocorrelation(residuals[..., :MAX_OUTPUTS], MAX_LAG)
    lags, usable = np.arange(1, MAX_LAG + 1), pairs > MIN_PAIRS * pairs[0]
    limit = 2 / np.sqrt(np.where(usable.any(1), pairs.max(1), np.nan))
    curves = [
        Series(name, lags, one)
        for name, one in zip(names, np.where(usable, correlations, np.nan).T, strict=False)
    ]
    band = Band("range for independent noise", lags, -limit, limit)
    return Plot(
        "Autocorrelation of the residuals (train)", "lag, in observations", "correlation", [band, *curves]
    )


def _predictive_checks(simulator: Simulator, train: Records) -> list[Plot]:
    """Compare percentiles of the observations over time with those of studies that the model simulates."""
    count = int(np.searchsorted(train.edges, MAX_POINTS, "right")) - 1
    if count < MIN_RECORDS:
        return []
    records, data = first_records(train, count), simulator.system.data
    simulated = np.empty((REPLICATES, len(records.time), len(data.outputs)))
    for mixture in simulator.mixtures(records, simulator.run(records)):
        simulated[:, mixture.points] = mixture.sample(REPLICATES)
    plots = []
    for k, name in enumerate(data.outputs[:MAX_OUTPUTS]):
        points = np.flatnonzero(~np.isnan(records.outputs[:, 0, k]))
        if len(points) < 2 * MIN_IN_BIN:
            continue
        time, observed = records.time[points], records.outputs[points, 0, k]
        edges = np.quantile(time, np.linspace(0, 1, min(BINS, len(time) // MIN_IN_BIN), endpoint=False))
        bins = np.searchsorted(edges, time, "right")
        members = [bins == one for one in np.unique(bins)]
        middles = [np.median(time[inside]) for inside in members]
        seen = np.array([np.percentile(observed[inside], PERCENTILES) for inside in members]).T
        studies = np.array(
            [np.percentile(simulated[:, points[inside], k], PERCENTILES, axis=1) for inside in members]
        )
        low, high = np.percentile(studies, (2.5, 97.5), axis=2).transpose(0, 2, 1)
        layers: list = [Series("measured", time, observed, "points")]
        for line, *limits in zip(seen, low, high, strict=True):
            layers += [
                Band("simulated, 95% range", middles, *limits),
                Series("5th, 50th, 95th percentile", middles, line),
            ]
        plots.append(Plot(f"Predictive check of {name} (train)", time_label(records, data), name, layers))
    return plots


def _network_terms(system: EquationSystem, train: Records, run: FreeRun) -> list[Plot]:
    """Draw each network's value against each of its arguments, at the states that the training run visits."""
    finite = np.flatnonzero(np.isfinite(run.states).all(1))
    if not (len(system.terms) and len(finite)):
        return []
    points, plots = finite[:: 1 + len(finite) // MAX_DOTS], []
    z = torch.cat([system.constant(run.states[points]) / system.scale, system.features_of(train)[points]], 1)
    for name, (arguments, values) in system.network_values(z).items():
        for k, argument in enumerate(arguments.T[:MAX_OUTPUTS].cpu().numpy()):
            dots = Series("at the training rows", argument, values.cpu().numpy(), "points")
            plots.append(Plot(f"The learned term {name}", f"argument {k + 1} of {name}", name, [dots]))
    return plots
