"""Tracing: evaluating a term once on placeholders, to find the derivatives and parameters that it uses.

A term is a group of equations that share their points, such as one condition. A symbol is an unknown or one
of its partial derivatives, and a parameter is a number that training fits (`problem.parameters`).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function
from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.jets import with_lower_orders
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.singularities import next_to_jumps
from nnode.tasks.pde.terms import Term, gradients
from nnode.tasks.pde.variables import Variables

DISCONTINUOUS = ("<", "<=", ">", ">=", "step", "sign", "floor", "ceil")
POINTS = 2048
"""Enough to tell a jump in a formula from a steep slope."""


def dependencies[Key](value: Tensor, named: Mapping[Key, Tensor]) -> set[Key]:
    """Return the keys of those tensors in `named` that `value` depends on in the autograd graph."""
    return {
        name
        for name, gradient in zip(named, gradients(value, named.values()), strict=True)
        if gradient is not None
    }


class _Placeholders(Scope):
    """A scope in which every symbol is 1, and which refuses to differentiate across a discontinuity.

    Autograd gives a step function the derivative 0, so the delta function in such a residual would be lost.
    """

    def __init__(self, variables: Variables, sample: Sample, parameters: Mapping[str, Tensor]) -> None:
        ones = sample.points.new_ones(len(sample))
        super().__init__(variables, sample.points, lambda _: ones, parameters, sample.normals)
        self.jumps: list[Tensor] = []
        self.functions |= {name: self._watched(self.functions[name]) for name in DISCONTINUOUS}

    def _watched(self, function: Function) -> Function:
        """Wrap a discontinuous function so that its results are noted in `jumps`."""

        def apply(*arguments: Any) -> Any:
            value = function.apply(*arguments)
            if isinstance(value, Tensor) and value.requires_grad:
                self.jumps.append(value)
            return value

        return Function(apply, function.arguments)

    def total_derivative(self, value: Any, axis: int) -> Tensor:
        """Differentiate as `Scope` does, but raise `FormulaError` if `value` may jump along that axis."""
        across = {
            n: jump for n, jump in enumerate(self.jumps) if dependencies(jump, {0: self.coordinates[axis]})
        }
        if isinstance(value, Tensor) and dependencies(value, across) and self._may_jump(value):
            raise FormulaError(
                f"This differentiates across a jump in {self.variables.axes[axis]}, "
                "which the residual would miss. "
                "Give problem.energy in place of the residual, or smooth the jump with tanh."
            )
        return super().total_derivative(value, axis)

    def _may_jump(self, value: Tensor) -> bool:
        """Return whether a piecewise `value` [points] may be discontinuous.

        Its pieces can meet, as in where(x > 0, x^2, 0). The values show that only if they need no unknown.
        """
        scaled = (value / value.std())[:, None]
        return bool(
            dependencies(value, self.symbols) or len(next_to_jumps(self.points, scaled, self.variables))
        )


def trace(term: Term, variables: Variables, parameters: Mapping[str, Tensor]) -> None:
    """Record in `term` the `symbols` and `parameters` that it uses, and the derivatives that it needs.

    The latter are multi-indices: `indices` for the network, and `previous_indices` for the previous Picard
    iterate. The values in `parameters` must require gradients. Raise `ConfigError` if a formula is invalid,
    or if an energy is concave in one of its highest derivatives.
    """
    sample = term.sample(POINTS, np.random.default_rng(0))
    scope = _Placeholders(variables, sample, parameters)
    columns = term.evaluate(scope, sample)
    term.symbols = [dependencies(column, scope.symbols) for column in columns]
    term.parameters = set().union(*(dependencies(column, parameters) for column in columns))
    term.indices = with_lower_orders(symbol.index for symbol in scope.symbols if not symbol.previous)
    if of_previous := [symbol.index for symbol in scope.symbols if symbol.previous]:
        term.previous_indices = with_lower_orders(of_previous)
    if term.is_energy and term.order:
        highest = [value for symbol, value in scope.symbols.items() if len(symbol.index) == term.order]
        for value, partial in zip(highest, gradients(columns[0], highest, create_graph=True), strict=True):
            curvature = None if partial is None else gradients(partial, [value])[0]
            if curvature is not None and (curvature < 0).all():
                message = f"{term.key} has no minimum: it falls as the derivatives grow. Check its signs."
                raise ConfigError(message, term.key)
