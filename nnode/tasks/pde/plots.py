"""The solution, its residual and its error, on a line or a plane through the domain."""

import numpy as np
import torch
from torch import Tensor

from nnode.contract import Heatmap, Plot, Series
from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.problem import PreparedProblem
from nnode.tasks.pde.solution import Solution

LINE_POINTS, PLANE_POINTS = 400, 128
MAX_PLOTTED_UNKNOWNS = 4


class Section:
    """A grid along the first two coordinates, with time at its end and the others at a central point."""

    def __init__(self, prepared: PreparedProblem) -> None:
        variables = prepared.variables
        self.names = variables.axes[:2]
        count = LINE_POINTS if len(self.names) == 1 else PLANE_POINTS
        # Cell centres, since coefficients are often singular on the boundary.
        centres = (torch.arange(count, dtype=torch.float64) + 0.5) / count
        self.ticks = [
            variables.low[axis] + (variables.high - variables.low)[axis] * centres
            for axis in range(len(self.names))
        ]
        through = (variables.low + variables.high) / 2
        if prepared.domain.level_sets:
            through = prepared.domain.interior.sample(256, np.random.default_rng(0)).points.median(0).values
        if variables.time is not None:
            through[variables.time] = variables.high[variables.time]
        self.points = through.repeat(count ** len(self.names), 1)
        for axis, grid in enumerate(torch.meshgrid(*self.ticks, indexing="xy")):
            self.points[:, axis] = grid.reshape(-1)
        self.inside = prepared.domain.contains(self.points)
        fixed = [
            f"{name} = {value:.3g}" for name, value in zip(variables.axes, through.tolist(), strict=True)
        ][2:]
        self.suffix = f" at {', '.join(fixed)}" if fixed else ""

    def plot(self, title: str, label: str, values: Tensor) -> Plot:
        """Return a curve or a heat map of `values`, given at `self.points`, blank outside the domain."""
        shown = torch.where(self.inside & values.isfinite(), values, torch.nan).numpy()
        x, *rest = (ticks.numpy() for ticks in self.ticks)
        if not rest:
            return Plot(title, self.names[0], label, [Series(label, x, shown)])
        figure = Heatmap(shown.reshape(len(x), len(x)), x, rest[0], label)
        return Plot(title + self.suffix, self.names[0], self.names[1], [figure])


def plots(prepared: PreparedProblem, solution: Solution, changes: list[float]) -> list[Plot]:
    """Return plots of each unknown, its error if known, the residuals, and Picard's `changes` if any."""
    section, equation, figures = Section(prepared), prepared.terms[0], []
    points = section.points
    values, truth = solution.predict(points), prepared.exact_solution(points)
    for unknown, name in enumerate(prepared.variables.unknowns[:MAX_PLOTTED_UNKNOWNS]):
        figures.append(figure := section.plot(f"Solution {name}", name, values[:, unknown]))
        if prepared.measured and len(section.names) == 1 and name in prepared.measured.names:
            at, measured = prepared.measured.observations("train")
            figure.layers.append(Series("measured", at[:, 0].numpy(), measured[:, unknown], "points"))
        if unknown in prepared.exact:
            figures.append(section.plot(f"Error of {name}", f"{name} − exact", (values - truth)[:, unknown]))
    grid = Sample(points, torch.ones(len(points))).to(solution.network.low)
    columns = solution.scaled_values(equation, grid).double().cpu() * torch.tensor(equation.scales)
    word = "energy density" if equation.is_energy else "residual"
    for number, column in enumerate(columns.T[:MAX_PLOTTED_UNKNOWNS], 1):
        figures.append(section.plot(word.capitalize() + f" {number}" * (columns.shape[1] > 1), word, column))
    if changes:
        steps = Series("", np.arange(len(changes)) + 1, changes)
        figures.append(Plot("Picard iteration", "iterate", "largest change", [steps], log_y=True))
    return figures
