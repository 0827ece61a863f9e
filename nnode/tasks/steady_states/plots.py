"""The phase diagram, and the branches of states along one parameter."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnode.contract import Plot, Series
from nnode.tasks.steady_states.observations import StateSets

CELLS = 60
"""The phase diagram's grid has this many points along each axis."""
BRANCH_POINTS = 200
MAX_PLOTTED_STATES = 4

Find = Callable[[np.ndarray], StateSets]
"""Maps parameters [points, parameters] to their predicted states."""


def _parameter_range(train: StateSets, column: int, count: int) -> np.ndarray:
    return np.linspace(train.parameters[:, column].min(), train.parameters[:, column].max(), count)


def _median_parameters(train: StateSets, count: int) -> np.ndarray:
    """Return `count` copies of the median of the training points that have states."""
    return np.tile(np.median(train.parameters[train.counts > 0], axis=0), (count, 1))


def phase_diagram(find: Find, train: StateSets, data: Any) -> Plot:
    """Return a map of the numbers of states and of stable states, over the first two parameters."""
    grid = _median_parameters(train, CELLS**2)
    grid[:, :2] = np.stack(
        np.meshgrid(_parameter_range(train, 0, CELLS), _parameter_range(train, 1, CELLS)), -1
    ).reshape(-1, 2)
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
    """Return a bifurcation diagram for each state column: its steady values along the first parameter."""
    line = _median_parameters(train, BRANCH_POINTS)
    line[:, 0] = _parameter_range(train, 0, BRANCH_POINTS)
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
        for k, name in enumerate(data.states[:MAX_PLOTTED_STATES])
    ]
