"""A problem made ready to train: its terms traced, checked and scaled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import ConfigError
from nnode.tasks.parameters import Bounded
from nnode.tasks.pde.checks import check_statement
from nnode.tasks.pde.marching import March
from nnode.tasks.pde.measurements import Measured
from nnode.tasks.pde.places import Domain, Place
from nnode.tasks.pde.scales import Scales
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.terms import stated_terms
from nnode.tasks.pde.tracing import trace

TRIAL_POINTS = 512


class Statement:
    def __init__(self, config: Any) -> None:
        problem = config.problem
        self.space = space = Space(problem)
        self.domain = Domain(problem, space)
        self.measured = None if config.data is None else Measured(config.data, self.domain)
        terms = stated_terms(problem, self.domain) + (self.measured.terms() if self.measured else [])
        self.exact = space.by_unknown(problem.exact, "problem.exact")
        given = {space.unknown(name, "problem.scale"): size for name, size in problem.scale.items()}
        with torch.enable_grad():
            constants = Bounded(problem.parameters).double()()
            for term in terms:
                trace(term, space, constants)
            check_statement(problem, space, terms)
            self.scales = Scales(space, terms, {name: one.detach() for name, one in constants.items()}, given)
            for term in terms:
                term.gains = (
                    terms[0].gains if term.is_energy and term is not terms[0] else self.scales.gains(term)
                )
        self.terms = [term for term in terms if term.role != "guess"]
        self.guess = [term for term in terms if term.role == "guess"]

    def truth(self, points: Tensor) -> Tensor:
        """The exact solution, [points, unknowns], with NaN for an unknown that has none."""
        truth = points.new_full((len(points), len(self.space.unknowns)), torch.nan)
        for unknown, expression in self.exact.items():
            truth[:, unknown] = Scope(self.space, points).column(expression)
        return truth

    def march(self) -> March | None:
        """The order of time, if all that is given of the solution's course is given at one end."""
        space, axis = self.space, self.space.evolving
        if axis is None or axis in space.periodic or self.measured or self.guess:
            return None
        places = [term.place for term in self.terms if isinstance(term.place, Place)]
        ends = {piece.low[axis].item() for place in places for piece in place.pieces if axis in piece.flat}
        low, high = space.low[axis].item(), space.high[axis].item()
        if ends not in ({low}, {high}) and (ends or axis != space.time):
            return None
        start, end = (high, low) if ends == {high} else (low, high)
        return March(axis, start, end, self.scales.lengths[axis].item() / (high - low))

    @torch.no_grad()
    def check_start(self, solution: Solution) -> None:
        """Refuse a formula that has no value at some point, for the function that training starts from."""
        rng = np.random.default_rng(0)
        points = self.domain.interior.sample(TRIAL_POINTS, rng).points
        truth = self.truth(points)
        for unknown, expression in self.exact.items():
            self._check_finite(truth[:, unknown], points, expression.key, "")
        for term in self.guess or self.terms:
            sample = term.sample(TRIAL_POINTS, rng)
            columns = solution.columns(term, sample.to(solution.network.low)).cpu()
            advice = " If that comes from the unknowns' values, start from a problem.guess." * (
                not self.guess
            )
            for equation, column in zip(term.equations, columns.T, strict=True):
                self._check_finite(column, sample.points, equation.left.key, advice)

    def _check_finite(self, values: Tensor, points: Tensor, key: str, advice: str) -> None:
        if len(bad := points[~values.isfinite()]):
            place = ", ".join(
                f"{name} = {x:.4g}" for name, x in zip(self.space.axes, bad[0].tolist(), strict=True)
            )
            raise ConfigError(f"{key} is not finite at {place}.{advice}", key)
