"""The solution, its residual and its error, on a line or a plane through the domain."""

import numpy as np
import torch
from torch import Tensor

from nnode.contract import Heatmap, Plot, Series
from nnode.tasks.pde.places import Sample
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.statement import Statement

LINE_POINTS, PLANE_POINTS = 400, 128
MOST_UNKNOWNS = 4


class Section:
    """A grid along the first two coordinates. Time is at its end, and the others at a central point."""

    def __init__(self, statement: Statement) -> None:
        space = statement.space
        self.names = space.axes[:2]
        count = LINE_POINTS if len(self.names) == 1 else PLANE_POINTS
        # Cell centres, since coefficients are often singular on the boundary.
        centres = (torch.arange(count, dtype=torch.float64) + 0.5) / count
        self.ticks = [
            space.low[axis] + (space.high - space.low)[axis] * centres for axis in range(len(self.names))
        ]
        through = (space.low + space.high) / 2
        if statement.domain.levels:
            through = statement.domain.interior.sample(256, np.random.default_rng(0)).points.median(0).values
        if space.time is not None:
            through[space.time] = space.high[space.time]
        self.points = through.repeat(count ** len(self.names), 1)
        for axis, grid in enumerate(torch.meshgrid(*self.ticks, indexing="xy")):
            self.points[:, axis] = grid.reshape(-1)
        self.inside = statement.domain.contains(self.points)
        fixed = [f"{name} = {value:.3g}" for name, value in zip(space.axes, through.tolist(), strict=True)][
            2:
        ]
        self.suffix = f" at {', '.join(fixed)}" if fixed else ""

    def plot(self, title: str, label: str, values: Tensor) -> Plot:
        shown = torch.where(self.inside & values.isfinite(), values, torch.nan).numpy()
        x, *rest = (ticks.numpy() for ticks in self.ticks)
        if not rest:
            return Plot(title, self.names[0], label, [Series(label, x, shown)])
        picture = Heatmap(shown.reshape(len(x), len(x)), x, rest[0], label)
        return Plot(title + self.suffix, self.names[0], self.names[1], [picture])


def plots(statement: Statement, solution: Solution, changes: list[float]) -> list[Plot]:
    section, equation, pictures = Section(statement), statement.terms[0], []
    points = section.points
    values, truth = solution.at(points), statement.truth(points)
    for unknown, name in enumerate(statement.space.unknowns[:MOST_UNKNOWNS]):
        pictures.append(picture := section.plot(f"Solution {name}", name, values[:, unknown]))
        if statement.measured and len(section.names) == 1 and name in statement.measured.names:
            at, measured = statement.measured.compared("train")
            picture.layers.append(Series("measured", at[:, 0].numpy(), measured[:, unknown], "points"))
        if unknown in statement.exact:
            pictures.append(section.plot(f"Error of {name}", f"{name} − exact", (values - truth)[:, unknown]))
    grid = Sample(points, torch.ones(len(points))).to(solution.network.low)
    columns = solution.columns(equation, grid).double().cpu() * torch.tensor(equation.gains)
    word = "energy density" if equation.is_energy else "residual"
    for number, column in enumerate(columns.T[:MOST_UNKNOWNS], 1):
        pictures.append(section.plot(word.capitalize() + f" {number}" * (columns.shape[1] > 1), word, column))
    if changes:
        steps = Series("", np.arange(len(changes)) + 1, changes)
        pictures.append(Plot("Picard iteration", "iterate", "largest change", [steps], log_y=True))
    return pictures
