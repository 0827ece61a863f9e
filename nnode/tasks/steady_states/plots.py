"""The phase diagram, and the branches of states along one parameter."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnode.contract import Plot, Series
from nnode.tasks.steady_states.observations import StateSets

CELLS = 60
BRANCH_POINTS = 200
MOST_PLOTTED_STATES = 4

Find = Callable[[np.ndarray], StateSets]


def _sweep(train: StateSets, column: int, count: int) -> np.ndarray:
    return np.linspace(train.parameters[:, column].min(), train.parameters[:, column].max(), count)


def _held(train: StateSets, count: int) -> np.ndarray:
    """Copies of a typical point that has states."""
    return np.tile(np.median(train.parameters[train.counts > 0], axis=0), (count, 1))


def phase_diagram(find: Find, train: StateSets, data: Any) -> Plot:
    """The regions of the first two parameters, by their numbers of states and of stable ones."""
    grid = _held(train, CELLS**2)
    grid[:, :2] = np.stack(np.meshgrid(_sweep(train, 0, CELLS), _sweep(train, 1, CELLS)), -1).reshape(-1, 2)
    found = find(grid)
    phases = np.column_stack([found.counts, (found.stable == 1).sum(axis=1)])
    layers: list = []
    for count, stable in np.unique(phases, axis=0).tolist():
        label = f"{count} state{'s' * (count != 1)}" + (f", {stable} stable" if count and data.stable else "")
        cells = grid[(phases == (count, stable)).all(axis=1)]
        layers.append(Series(label, cells[:, 0], cells[:, 1], "points"))
    held = ", other parameters at their medians" if len(data.parameters) > 2 else ""
    return Plot(f"Phase diagram{held}", data.parameters[0], data.parameters[1], layers)


def branches(find: Find, train: StateSets, data: Any) -> list[Plot]:
    line = _held(train, BRANCH_POINTS)
    line[:, 0] = _sweep(train, 0, BRANCH_POINTS)
    found = find(line)
    kinds = (
        {"stable": found.stable == 1, "unstable": found.stable == 0} if data.stable else {"": found.filled}
    )
    held = [f"{name} = {value:.3g}" for name, value in zip(data.parameters, line[0], strict=True)][1:]
    where = f" at {', '.join(held[:3])}" if held else ""
    return [
        Plot(
            f"Steady {name}{where}",
            data.parameters[0],
            name,
            [
                Series(kind, line[mask.nonzero()[0], 0], found.states[mask, k], "points")
                for kind, mask in kinds.items()
            ],
        )
        for k, name in enumerate(data.states[:MOST_PLOTTED_STATES])
    ]
