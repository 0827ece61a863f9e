"""Checks before training: refuse a problem that is plainly ill posed, and warn of one that may be."""

import logging

from torch import nn

from nnode.config.activations import ACTIVATIONS
from nnode.errors import ConfigError
from nnode.nn import Activation
from nnode.tasks.pde.geometry import BoxPiece, CurvedBoundary, Subdomain
from nnode.tasks.pde.scope import Symbol
from nnode.tasks.pde.settings import Problem
from nnode.tasks.pde.terms import Term
from nnode.tasks.pde.variables import Variables

log = logging.getLogger(__name__)

TORCH_NAMES: dict[type, str] = {nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.ELU: "elu"}
CONDITIONS = "problem.conditions"


def _smoothness(module: nn.Module) -> tuple[str, float]:
    """Return an activation's name and its number of continuous derivatives; infinite for any other module."""
    if isinstance(module, Activation):
        name, alpha = module.name, module.constants.get("alpha")
    else:
        name, alpha = TORCH_NAMES.get(type(module), "identity"), getattr(module, "alpha", None)
    return name, 0 if name == "elu" and alpha != 1 else ACTIVATIONS[name].smoothness


def check_activations(network: nn.Module, terms: list[Term]) -> None:
    """Raise `ConfigError` if an activation in `network` has too few continuous derivatives for `terms`.

    A residual of order k is evaluated pointwise, and needs k of them. An energy only integrates its
    derivatives, so they may jump, and it needs k − 1.
    """
    order = max(term.order for term in terms)
    needed = max(0, *(term.order - term.is_energy for term in terms))
    for name, smoothness in map(_smoothness, network.modules()):
        if smoothness < needed:
            raise ConfigError(
                f"The activation {name} is too rough for a problem of order {order}: the network needs "
                f"continuous derivatives up to order {needed}. Use tanh, sine, silu or gelu.",
                "model.activation",
            )


def check_problem(problem: Problem, variables: Variables, terms: list[Term]) -> None:
    """Raise `ConfigError` if the problem cannot have exactly one solution, and warn if it may not.

    The checks count equations and conditions, so passing them does not prove that a problem is well posed.

    Args:
        problem: the user's settings.
        variables: its coordinates and unknowns.
        terms: its terms, already traced, with the equation first.
    """
    _check_unknowns(variables, terms)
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
    elif not (measured or variables.ansatz):
        _count_conditions(problem, variables, terms[0], conditions)
    for unknown, name in enumerate(variables.unknowns):
        if not any(Symbol(unknown) in term.used for term in terms if term.role != "guess"):
            log.warning(f"Only derivatives of {name} appear, so any constant may be added. Give it a value.")


def _check_unknowns(variables: Variables, terms: list[Term]) -> None:
    """Require that each formula depends on an unknown, and that each unknown has an equation."""
    equation = terms[0]
    for term in terms:
        for one, symbols in zip(term.equations, term.symbols, strict=True):
            if all(symbol.previous for symbol in symbols):
                names = " or ".join(variables.unknowns)
                raise ConfigError(f"{one.left.key} does not depend on {names}.", one.left.key)
    for unknown, name in enumerate(variables.unknowns):
        if not any(symbol.unknown == unknown for symbol in equation.used):
            raise ConfigError(f"The unknown {name} does not appear in {equation.key}.", "problem.unknowns")
    if not equation.is_energy and len(equation.equations) < len(variables.unknowns):
        counts = f"{len(variables.unknowns)} unknowns need as many equations, not {len(equation.equations)}"
        raise ConfigError(f"{counts}. Give {equation.key} a list.", equation.key)


def _check_picard(problem: Problem, terms: list[Term]) -> None:
    """Require that `previous(u)` and `problem.picard` are used together."""
    of_previous = [term for term in terms if term.previous_indices]
    if of_previous and problem.picard is None:
        key = of_previous[0].key
        raise ConfigError(f"{key} uses previous, which needs an iteration. Add picard: {{}} to problem.", key)
    if problem.picard is not None and not of_previous:
        message = "problem.picard needs the nonlinear terms frozen. Write exp(previous(u)) for exp(u), say."
        raise ConfigError(message, "problem.picard")


def _check_repeats(problem: Problem) -> None:
    """Refuse two conditions that give one quantity different values at the same `where`."""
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
    """Refuse fitted parameters, and conditions on derivatives as high as those in the energy."""
    if problem.parameters:
        message = "problem.parameters cannot be fitted with an energy. Give problem.residual in its place."
        raise ConfigError(message, "problem.parameters")
    for term in conditions:
        if term.order >= max(energy.order, 1):
            raise ConfigError(
                f"{term.key} sets a derivative that an energy of order {energy.order} cannot enforce. "
                "The flux is zero wherever no condition is given; for a flux g, write energy: -g*u there.",
                term.key,
            )


def _count_conditions(problem: Problem, variables: Variables, equation: Term, conditions: list[Term]) -> None:
    """Compare the number of conditions along each coordinate with the equation's order in it.

    Too few is an error along the axis of an initial-value problem, or if a coordinate of order 2 or more has
    none; otherwise it is a warning. Each fitted parameter needs one condition beyond those.
    """
    pieces = [
        piece
        for term in conditions
        if isinstance(term.subdomain, Subdomain)
        for piece in term.subdomain.pieces * len(term.equations)
    ]
    curved = any(isinstance(piece, CurvedBoundary) for piece in pieces)
    # A condition at a point, such as u(0, 0) = 1, may determine a parameter. It also counts along each of its
    # axes, since this check should rather pass a doubtful problem than refuse a sound one.
    spare = sum(isinstance(piece, BoxPiece) and len(piece.fixed_axes) > 1 for piece in pieces)
    for axis, name in enumerate(problem.domain):
        orders = [
            max(symbol.index.count(axis) for symbol in equation.used if symbol.unknown == unknown)
            for unknown in range(len(variables.unknowns))
        ]
        # Each unknown needs its own initial values. In space, unknowns can share conditions, as the pressure
        # of a flow shares those of its velocity, so only the highest order is certain to be needed.
        is_initial_value = axis == variables.evolution_axis
        needed, given = (
            sum(orders) if is_initial_value else max(orders),
            sum(axis in piece.fixed_axes for piece in pieces),
        )
        if axis in variables.periodic or (curved and axis != variables.time):
            continue
        spare += max(given - needed, 0)
        if given >= needed:
            continue
        message = (
            f"The derivatives in {name} need {needed} condition{'s' * (needed > 1)} at a fixed {name}, "
            f"and {CONDITIONS} has {given}."
        )
        if is_initial_value or (needed > 1 and not given):
            example = f"{{where: {{{name}: {variables.low[axis]:g}}}, {variables.unknowns[0]}: ...}}"
            raise ConfigError(f"{message} Add one such as {example}, or {{periodic: {name}}}.", CONDITIONS)
        log.warning(f"{message} The solution may not be unique.")
    if len(problem.parameters) > spare:
        message = (
            "Nothing determines problem.parameters. Give measurements under data, or move them to constants."
        )
        raise ConfigError(message, "problem.parameters")
