"""Pictures of where and when a rule stops."""

import numpy as np

from nnode.contract import Heatmap, Plot, Series
from nnode.tasks.stopping.rule import Rule

CELLS = 120
"""A heat map has this many cells along each axis of a state."""
LEGEND = "1 = stop, 0 = continue"


def _axis(values: np.ndarray) -> np.ndarray:
    """Return `CELLS` evenly spaced points from the 0.2% to the 99.8% quantile of `values`."""
    low, high = np.quantile(values, [0.002, 0.998])
    return np.linspace(low, high, CELLS) if high > low else low + np.linspace(-1, 1, CELLS)


def exercise_regions(rule: Rule, paths: np.ndarray) -> list[Plot]:
    """Return heat maps of where the rule stops, over the range of `paths` [dates, paths, size].

    One state is drawn against time. Of several, the first two are drawn at the middle date and at the last
    date before maturity, with the others at their medians.
    """
    names, times = rule.payoff.names, rule.payoff.times
    if len(names) == 1:
        levels = _axis(paths)
        stops = np.array([rule.decide(date, levels[:, None])[0] for date in range(rule.last)], float)
        return [Plot("Exercise region", "t", names[0], [Heatmap(stops.T, times[:-1], levels, LEGEND)])]
    plots = []
    for date in sorted({rule.last // 2, rule.last - 1}):
        x, y = _axis(paths[date, :, 0]), _axis(paths[date, :, 1])
        states = np.tile(np.median(paths[date], axis=0), (CELLS**2, 1)).astype(float)
        states[:, 0], states[:, 1] = (grid.ravel() for grid in np.meshgrid(x, y))
        stops = rule.decide(date, states)[0].reshape(CELLS, CELLS).astype(float)
        held = ", other states at their medians" if len(names) > 2 else ""
        title = f"Exercise region at t = {times[date]:.3g}{held}"
        plots.append(Plot(title, names[0], names[1], [Heatmap(stops, x, y, LEGEND)]))
    return plots


def stopping_times(rules: dict[str, Rule], paths: np.ndarray) -> Plot:
    """Return a plot of the share of `paths` that each named rule has stopped by each date."""
    layers: list = []
    for name, rule in rules.items():
        shares = np.bincount(rule.apply_to_paths(paths)[0], minlength=len(paths)).cumsum() / paths.shape[1]
        layers.append(Series(name, rule.payoff.times, shares))
    return Plot("When paths stop", "t", "share of paths that have stopped", layers)
