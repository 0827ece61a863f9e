"""Pictures of a density: the function itself in one or two dimensions, and samples beside the data."""

from collections.abc import Callable

import numpy as np

from nnode.contract import Heatmap, Plot, Series

MAX_MARGINALS = 4
"""Only the first columns get a histogram of their own."""


def _axis(values: np.ndarray, count: int) -> np.ndarray:
    """Return `count` evenly spaced points that span `values`, without outliers and with a margin."""
    low, high = np.quantile(values, [0.002, 0.998])
    margin = 0.15 * (high - low) or 1.0
    return np.linspace(low - margin, high + margin, count)


def _histogram(label: str, values: np.ndarray, edges: np.ndarray, bars: bool) -> Series:
    heights = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
    return Series(label, (edges[:-1] + edges[1:]) / 2, heights, "bars" if bars else "line")


def plots(
    names: list[str], points: np.ndarray, samples: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray]
) -> list[Plot]:
    """Return plots of the density in one or two dimensions, and of samples beside the data in two or more.

    Args:
        names: the columns.
        points: rows of the data, [rows, columns].
        samples: rows drawn from the model, [samples, columns].
        log_density: maps such rows to ln p.
    """
    if len(names) == 1:
        x = _axis(points[:, 0], 400)
        data = _histogram("data", points[:, 0], _axis(points[:, 0], 41), bars=True)
        return [
            Plot("Density", names[0], "density", [data, Series("model", x, np.exp(log_density(x[:, None])))])
        ]
    figures = []
    if len(names) == 2:
        x, y = (_axis(column, 80) for column in points.T)
        values = np.exp(log_density(np.stack(np.meshgrid(x, y), -1).reshape(-1, 2))).reshape(len(y), len(x))
        figures.append(Plot("Density", names[0], names[1], [Heatmap(values, x, y, "density")]))
    shown = min(len(points), len(samples))
    clouds = {"data": points[:: len(points) // shown], "samples": samples[:shown]}
    layers = [Series(label, cloud[:, 0], cloud[:, 1], "points") for label, cloud in clouds.items()]
    figures.append(Plot("Samples beside the data", names[0], names[1], list(layers)))
    for name, seen, drawn in zip(names[:MAX_MARGINALS], points.T, samples.T, strict=False):
        edges = _axis(seen, 41)
        layers = [_histogram("data", seen, edges, bars=True), _histogram("samples", drawn, edges, bars=False)]
        figures.append(Plot(f"Distribution of {name}", name, "density", list(layers)))
    return figures
