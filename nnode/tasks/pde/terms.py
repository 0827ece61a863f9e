"""A problem as a list of loss terms, each with its equations and the subdomain on which they hold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from numpy.random import Generator
from torch import Tensor

from nnode.errors import ConfigError
from nnode.tasks.pde.expressions import Expression
from nnode.tasks.pde.geometry import Domain, Sample, Subdomain
from nnode.tasks.pde.jets import Indices
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.settings import Condition, Problem

Role = Literal["equation", "condition", "data", "guess"]


@dataclass(frozen=True)
class Equation:
    """The residual `left` − `right`, or `left` alone."""

    left: Expression
    right: Expression | None = None

    def column(self, scope: Scope) -> Tensor:
        """Return the residual at the scope's points, [points]."""
        value = scope.column(self.left)
        return value if self.right is None else value - scope.column(self.right)


@dataclass(eq=False)
class Term:
    """Equations that share their points, or one energy density. `trace` fills in what it depends on."""

    name: str
    """Its name in the log and in checkpoints."""
    key: str
    """The setting that it comes from, for error messages."""
    role: Role
    subdomain: Subdomain | Sample
    """Where it holds: a set to draw points from, or the fixed points of measurements."""
    equations: list[Equation]
    weight: float = 1.0
    is_energy: bool = False
    validation: Sample | None = None
    """The measurements that are held out for validation."""
    symbols: list[set[Symbol]] = field(default_factory=list)
    """For each equation, the derivatives of the unknowns that it depends on."""
    parameters: set[str] = field(default_factory=set)
    """The names of the fitted parameters that it depends on."""
    indices: Indices = ((),)
    """The derivatives of the network that evaluating it needs."""
    previous_indices: Indices = ()
    """The same for the previous Picard iterate; empty if it does not read that."""
    scales: list[float] = field(default_factory=list)
    """The typical size of each equation, by which the loss divides it."""
    local_weights: Callable[[Tensor], Tensor] | None = None
    """Maps points to a factor on each residual, [points, equations], if the problem has singular points."""

    def sample(self, count: int, rng: Generator) -> Sample:
        """Return about `count` points of the subdomain, or all the measurements."""
        return self.subdomain if isinstance(self.subdomain, Sample) else self.subdomain.sample(count, rng)

    def evaluate(self, scope: Scope, sample: Sample) -> list[Tensor]:
        """Return each equation's unscaled residual, or the energy density, at the sample: each [points]."""
        with torch.enable_grad():
            columns = [equation.column(scope) for equation in self.equations]
            return columns if sample.targets is None else [columns[0] - sample.targets]

    def scaled(self, scope: Scope, sample: Sample) -> Tensor:
        """Return `evaluate` as it enters the loss, scaled and with any local weights: [points, equations]."""
        values = torch.stack(self.evaluate(scope, sample), dim=1) / sample.points.new_tensor(self.scales)
        return values if self.local_weights is None else values * self.local_weights(sample.points)

    @property
    def used(self) -> set[Symbol]:
        """The symbols that any of its equations depends on."""
        return set().union(*self.symbols)

    @property
    def order(self) -> int:
        """The order of its highest derivative of the present iterate."""
        return max((len(symbol.index) for symbol in self.used if not symbol.previous), default=0)


def gradients(value: Tensor, inputs: Iterable[Tensor], create_graph: bool = False) -> list[Tensor | None]:
    """Return the gradient of `value.sum()` in each input, or None where it does not depend on that.

    The graph is kept. With `create_graph`, the results can be differentiated again.
    """
    inputs = list(inputs)
    if not (inputs and value.requires_grad):
        return [None] * len(inputs)
    found = torch.autograd.grad(
        value.sum(), inputs, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    return list(found)


def _equations(sources: list, key: str) -> list[Equation]:
    keys = [key] if len(sources) == 1 else [f"{key}.{number}" for number in range(len(sources))]
    return [Equation(Expression(source, own)) for source, own in zip(sources, keys, strict=True)]


def _condition_terms(condition: Condition, number: int, domain: Domain) -> list[Term]:
    """Return a condition's terms: one for its equations and one for its energy, where it has them."""
    key, name = f"problem.conditions.{number}", f"condition_{number}"
    equations = _equations(condition.residual, f"{key}.residual") + [
        Equation(Expression(quantity, f"{key}.{quantity}"), Expression(value, f"{key}.{quantity}"))
        for quantity, value in condition.values.items()
    ]
    if condition.periodic:
        return []
    if not equations and condition.energy is None:
        example = f"{domain.variables.unknowns[0]}: 0"
        raise ConfigError(f"{key} does not say what holds there. Add a value, as in {example}.", key)
    subdomain = domain.subdomain(condition, key)
    terms = [Term(name, key, "condition", subdomain, equations, condition.weight)] if equations else []
    if condition.energy is not None:
        density = _equations([condition.energy], f"{key}.energy")
        terms.append(
            Term(f"energy_{number}", f"{key}.energy", "equation", subdomain, density, condition.weight, True)
        )
    return terms


def problem_terms(problem: Problem, domain: Domain) -> list[Term]:
    """Return the problem's terms, not yet traced: the equation first, then the conditions and the guess."""
    is_energy = problem.energy is not None
    name = "energy" if is_energy else "residual"
    equations = _equations(problem.residual or [problem.energy], f"problem.{name}")
    terms = [Term(name, f"problem.{name}", "equation", domain.interior, equations, is_energy=is_energy)]
    for number, condition in enumerate(problem.conditions):
        terms += _condition_terms(condition, number, domain)
    if guesses := domain.variables.by_unknown(problem.guess, "problem.guess"):
        equations = [
            Equation(named(problem.unknowns[unknown], one.key), one) for unknown, one in guesses.items()
        ]
        terms.append(Term("guess", "problem.guess", "guess", domain.interior, equations))
    return terms


def named(name: str, key: str) -> Expression:
    """Return the expression that is just `name`, quoted so that any characters are allowed in it."""
    return Expression(f"`{name}`", key)
