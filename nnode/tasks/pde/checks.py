"""Refusing a statement that cannot have one solution, and warning of one that may not."""

import logging
import math

from torch import nn

from nnode.errors import ConfigError
from nnode.nn import Activation
from nnode.tasks.pde.places import Edge, Patch, Place
from nnode.tasks.pde.scope import Symbol
from nnode.tasks.pde.settings import Problem
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.terms import Term

log = logging.getLogger(__name__)

SMOOTHNESS = {"heaviside": -1, "relu": 0, "leaky_relu": 0, "piecewise_linear": 0, "elu": 1, "relu3": 2}
"""How many continuous derivatives an activation has, where that is finite."""
TORCH_NAMES: dict[type, str] = {nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.ELU: "elu"}
CONDITIONS = "problem.conditions"


def _smoothness(module: nn.Module) -> tuple[str, float]:
    if isinstance(module, Activation):
        name, alpha = module.name, module.constants.get("alpha")
    else:
        name, alpha = TORCH_NAMES.get(type(module), ""), getattr(module, "alpha", None)
    return name, 0 if name == "elu" and alpha != 1 else SMOOTHNESS.get(name, math.inf)


def check_activations(network: nn.Module, terms: list[Term]) -> None:
    """A residual needs its derivatives at every point. An energy only integrates them, and needs one less."""
    order = max(term.order for term in terms)
    needed = max(0, *(term.order - term.is_energy for term in terms))
    for name, smoothness in map(_smoothness, network.modules()):
        if smoothness < needed:
            raise ConfigError(
                f"The activation {name} is too rough for a problem of order {order}: the network needs "
                f"continuous derivatives up to order {needed}. Use tanh, sine, silu or gelu.",
                "model.activation",
            )


def check_statement(problem: Problem, space: Space, terms: list[Term]) -> None:
    """`terms` are traced, and the equation comes first."""
    _check_unknowns(space, terms)
    _check_picard(problem, terms)
    _check_repeats(problem)
    measured = any(term.role == "data" for term in terms)
    conditions = [term for term in terms if term.role == "condition"]
    for name in problem.parameters:
        if not any(name in term.parameters for term in terms):
            raise ConfigError(f"The parameter {name} appears in no formula.", f"problem.parameters.{name}")
    if terms[0].is_energy:
        _check_energy(problem, terms[0], conditions)
    elif energies := [term for term in terms if term.is_energy]:
        message = f"{energies[0].key} belongs to the energy form. Here, write a condition such as dn(u): 0."
        raise ConfigError(message, energies[0].key)
    elif not (measured or space.ansatz):
        _count_conditions(problem, space, terms[0], conditions)
    for unknown, name in enumerate(space.unknowns):
        if not any(Symbol(unknown) in term.used for term in terms if term.role != "guess"):
            log.warning(f"Only derivatives of {name} appear, so any constant may be added. Give it a value.")


def _check_unknowns(space: Space, terms: list[Term]) -> None:
    equation = terms[0]
    for term in terms:
        for one, symbols in zip(term.equations, term.symbols, strict=True):
            if all(symbol.previous for symbol in symbols):
                names = " or ".join(space.unknowns)
                raise ConfigError(f"{one.left.key} does not depend on {names}.", one.left.key)
    for unknown, name in enumerate(space.unknowns):
        if not any(symbol.unknown == unknown for symbol in equation.used):
            raise ConfigError(f"The unknown {name} does not appear in {equation.key}.", "problem.unknowns")
    if not equation.is_energy and len(equation.equations) < len(space.unknowns):
        counts = f"{len(space.unknowns)} unknowns need as many equations, not {len(equation.equations)}"
        raise ConfigError(f"{counts}. Give {equation.key} a list.", equation.key)


def _check_picard(problem: Problem, terms: list[Term]) -> None:
    frozen = [term for term in terms if term.previous]
    if frozen and problem.picard is None:
        key = frozen[0].key
        raise ConfigError(f"{key} uses previous, which needs an iteration. Add picard: {{}} to problem.", key)
    if problem.picard is not None and not frozen:
        message = "problem.picard needs the nonlinear terms frozen. Write exp(previous(u)) for exp(u), say."
        raise ConfigError(message, "problem.picard")


def _check_repeats(problem: Problem) -> None:
    first: dict[tuple[str, str], tuple[int, object]] = {}
    for number, condition in enumerate(problem.conditions):
        for quantity, value in condition.values.items():
            if condition.when is None:
                other, known = first.setdefault((repr(condition.where), quantity), (number, value))
                if known != value:
                    key = f"{CONDITIONS}.{number}"
                    message = f"{key} and {CONDITIONS}.{other} give {quantity} two values at one place."
                    raise ConfigError(message, key)


def _check_energy(problem: Problem, energy: Term, conditions: list[Term]) -> None:
    if problem.parameters:
        message = "problem.parameters need the residual form: the least energy says nothing about a constant."
        raise ConfigError(message, "problem.parameters")
    for term in conditions:
        if term.order >= max(energy.order, 1):
            raise ConfigError(
                f"{term.key} sets a derivative that an energy of order {energy.order} cannot be held to. "
                "The flux is zero wherever no condition is given; for a flux g, write energy: -g*u there.",
                term.key,
            )


def _count_conditions(problem: Problem, space: Space, equation: Term, conditions: list[Term]) -> None:
    """Along each coordinate, an unknown takes as many conditions as its highest derivative has orders."""
    pieces = [
        piece
        for term in conditions
        if isinstance(term.place, Place)
        for piece in term.place.pieces * len(term.equations)
    ]
    curved = any(isinstance(piece, Edge) for piece in pieces)
    spare = sum(isinstance(piece, Patch) and len(piece.flat) > 1 for piece in pieces)
    for axis, name in enumerate(problem.domain):
        orders = [
            max(symbol.index.count(axis) for symbol in equation.used if symbol.unknown == unknown)
            for unknown in range(len(space.unknowns))
        ]
        certain = axis == space.evolving
        needed, given = sum(orders) if certain else max(orders), sum(axis in piece.flat for piece in pieces)
        if axis in space.periodic or (curved and axis != space.time):
            continue
        spare += max(given - needed, 0)
        if given >= needed:
            continue
        message = (
            f"The derivatives in {name} need {needed} condition{'s' * (needed > 1)} at a fixed {name}, "
            f"and {CONDITIONS} has {given}."
        )
        if certain or (needed > 1 and not given):
            example = f"{{where: {{{name}: {space.low[axis]:g}}}, {space.unknowns[0]}: ...}}"
            raise ConfigError(f"{message} Add one such as {example}, or {{periodic: {name}}}.", CONDITIONS)
        log.warning(f"{message} The solution may not be unique.")
    if len(problem.parameters) > spare:
        message = (
            "Nothing determines problem.parameters. Give measurements under data, or move them to constants."
        )
        raise ConfigError(message, "problem.parameters")
