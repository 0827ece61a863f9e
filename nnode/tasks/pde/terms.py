"""A problem as a list of terms: what must be zero, or least, and where."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from numpy.random import Generator
from torch import Tensor

from nnode.errors import ConfigError
from nnode.tasks.pde.expressions import Expression
from nnode.tasks.pde.jets import Indices
from nnode.tasks.pde.places import Domain, Place, Sample
from nnode.tasks.pde.scope import Scope, Symbol
from nnode.tasks.pde.settings import Condition, Problem

Role = Literal["equation", "condition", "data", "guess"]


@dataclass(frozen=True)
class Equation:
    """left − right, or `left` alone."""

    left: Expression
    right: Expression | None = None

    def column(self, scope: Scope) -> Tensor:
        value = scope.column(self.left)
        return value if self.right is None else value - scope.column(self.right)


@dataclass(eq=False)
class Term:
    """Equations that share their points, or one energy density."""

    name: str
    key: str
    role: Role
    place: Place | Sample
    equations: list[Equation]
    weight: float = 1.0
    is_energy: bool = False
    held_out: Sample | None = None
    """Measurements for validation."""
    symbols: list[set[Symbol]] = field(default_factory=list)
    """What each equation depends on."""
    parameters: set[str] = field(default_factory=set)
    indices: Indices = ((),)
    """The derivatives that evaluating it needs."""
    previous: Indices = ()
    """The same for the previous iterate, if it reads that."""
    gains: list[float] = field(default_factory=list)
    """The size of each equation, by which it is divided."""

    def sample(self, count: int, rng: Generator) -> Sample:
        return self.place if isinstance(self.place, Sample) else self.place.sample(count, rng)

    def columns(self, scope: Scope, sample: Sample) -> list[Tensor]:
        with torch.enable_grad():
            columns = [equation.column(scope) for equation in self.equations]
            return columns if sample.targets is None else [columns[0] - sample.targets]

    @property
    def used(self) -> set[Symbol]:
        return set().union(*self.symbols)

    @property
    def order(self) -> int:
        return max((len(symbol.index) for symbol in self.used if not symbol.previous), default=0)


def slopes(value: Tensor, inputs: Iterable[Tensor], create_graph: bool = False) -> list[Tensor | None]:
    """The gradient of the sum of `value`, with None for an input that it does not depend on."""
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
    key, name = f"problem.conditions.{number}", f"condition_{number}"
    equations = _equations(condition.residual, f"{key}.residual") + [
        Equation(Expression(quantity, f"{key}.{quantity}"), Expression(value, f"{key}.{quantity}"))
        for quantity, value in condition.values.items()
    ]
    if condition.periodic:
        return []
    if not equations and condition.energy is None:
        example = f"{domain.space.unknowns[0]}: 0"
        raise ConfigError(f"{key} does not say what holds there. Add a value, as in {example}.", key)
    place = domain.place(condition, key)
    terms = [Term(name, key, "condition", place, equations, condition.weight)] if equations else []
    if condition.energy is not None:
        density = _equations([condition.energy], f"{key}.energy")
        terms.append(
            Term(f"energy_{number}", f"{key}.energy", "equation", place, density, condition.weight, True)
        )
    return terms


def stated_terms(problem: Problem, domain: Domain) -> list[Term]:
    """The equation first, then the conditions and the guess."""
    is_energy = problem.energy is not None
    name = "energy" if is_energy else "residual"
    equations = _equations(problem.residual or [problem.energy], f"problem.{name}")
    terms = [Term(name, f"problem.{name}", "equation", domain.interior, equations, is_energy=is_energy)]
    for number, condition in enumerate(problem.conditions):
        terms += _condition_terms(condition, number, domain)
    if guesses := domain.space.by_unknown(problem.guess, "problem.guess"):
        equations = [
            Equation(named(problem.unknowns[unknown], one.key), one) for unknown, one in guesses.items()
        ]
        terms.append(Term("guess", "problem.guess", "guess", domain.interior, equations))
    return terms


def named(name: str, key: str) -> Expression:
    """The value of one name, whatever letters it holds."""
    return Expression(f"`{name}`", key)
