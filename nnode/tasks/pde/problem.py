"""From a config to what training needs: the domain, and terms that are traced, checked and scaled."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import ConfigError
from nnode.tasks.parameters import Bounded
from nnode.tasks.pde.checks import check_problem
from nnode.tasks.pde.geometry import Domain, Subdomain
from nnode.tasks.pde.marching import TimeMarching
from nnode.tasks.pde.measurements import MeasuredData
from nnode.tasks.pde.scales import Scales
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.singularities import find_singularities
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.terms import problem_terms
from nnode.tasks.pde.tracing import trace
from nnode.tasks.pde.variables import Variables

TRIAL_POINTS = 512


class PreparedProblem:
    """The problem and measurements of `config`. A bad one raises `ConfigError` or `DataError`.

    `terms` are the equation, then the conditions and the measurements. `guess` has the term that fits
    `problem.guess`, or is empty. `exact` has the exact solution's expressions by the unknown's number.
    `singularities` has the points at which the conditions jump or have a kink, or is None.
    """

    def __init__(self, config: Any) -> None:
        problem = config.problem
        self.variables = variables = Variables(problem)
        self.domain = Domain(problem, variables)
        self.measured = None if config.data is None else MeasuredData(config.data, self.domain)
        terms = problem_terms(problem, self.domain) + (self.measured.terms() if self.measured else [])
        self.exact = variables.by_unknown(problem.exact, "problem.exact")
        given = {variables.unknown(name, "problem.scale"): size for name, size in problem.scale.items()}
        with torch.enable_grad():
            constants = Bounded(problem.parameters).double()()
            for term in terms:
                trace(term, variables, constants)
            check_problem(problem, variables, terms)
            self.scales = Scales(
                variables, terms, {name: one.detach() for name, one in constants.items()}, given
            )
            for term in terms:
                term.scales = (
                    terms[0].scales
                    if term.is_energy and term is not terms[0]
                    else self.scales.equation_scales(term)
                )
            self.singularities = None if terms[0].is_energy else find_singularities(terms, self.scales)
        for term in terms:
            if self.singularities and term.role in ("equation", "condition"):
                term.local_weights = partial(self.singularities.weights, term)
        self.terms = [term for term in terms if term.role != "guess"]
        self.guess = [term for term in terms if term.role == "guess"]

    def exact_solution(self, points: Tensor) -> Tensor:
        """Return the exact solution, [points, unknowns], with NaN for an unknown that has none."""
        truth = points.new_full((len(points), len(self.variables.unknowns)), torch.nan)
        for unknown, expression in self.exact.items():
            truth[:, unknown] = Scope(self.variables, points).column(expression)
        return truth

    def time_marching(self) -> TimeMarching | None:
        """Return the direction of time if this is an initial- or terminal-value problem, and else None.

        It is one if all conditions at a fixed time lie at the same end, with no measurements and no guess.
        """
        variables, axis = self.variables, self.variables.evolution_axis
        if axis is None or axis in variables.periodic or self.measured or self.guess:
            return None
        subdomains = [term.subdomain for term in self.terms if isinstance(term.subdomain, Subdomain)]
        ends = {
            piece.low[axis].item()
            for subdomain in subdomains
            for piece in subdomain.pieces
            if axis in piece.fixed_axes
        }
        low, high = variables.low[axis].item(), variables.high[axis].item()
        if ends not in ({low}, {high}) and (ends or axis != variables.time):
            return None
        start, end = (high, low) if ends == {high} else (low, high)
        return TimeMarching(axis, start, end, self.scales.lengths[axis].item() / (high - low))

    @torch.no_grad()
    def check_finite(self, solution: Solution) -> None:
        """Raise `ConfigError` if a formula is not finite somewhere on the untrained `solution`."""
        rng = np.random.default_rng(0)
        points = self.domain.interior.sample(TRIAL_POINTS, rng).points
        truth = self.exact_solution(points)
        for unknown, expression in self.exact.items():
            self._check_finite(truth[:, unknown], points, expression.key, "")
        for term in self.guess or self.terms:
            sample = term.sample(TRIAL_POINTS, rng)
            columns = solution.scaled_values(term, sample.to(solution.network.low)).cpu()
            advice = " If that comes from the unknowns' values, start from a problem.guess." * (
                not self.guess
            )
            for equation, column in zip(term.equations, columns.T, strict=True):
                self._check_finite(column, sample.points, equation.left.key, advice)

    def _check_finite(self, values: Tensor, points: Tensor, key: str, advice: str) -> None:
        if len(bad := points[~values.isfinite()]):
            location = ", ".join(
                f"{name} = {x:.4g}" for name, x in zip(self.variables.axes, bad[0].tolist(), strict=True)
            )
            raise ConfigError(f"{key} is not finite at {location}.{advice}", key)
