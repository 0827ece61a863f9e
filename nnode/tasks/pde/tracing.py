"""Tracing: evaluating a term once on placeholders, to find the derivatives and parameters that it uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function
from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.jets import with_lower_orders
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.terms import Term, gradients
from nnode.tasks.pde.variables import Variables

DISCONTINUOUS = ("<", "<=", ">", ">=", "step", "sign", "floor", "ceil")


def depends_on(value: Tensor, named: Mapping) -> set:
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
        across = {
            n: jump for n, jump in enumerate(self.jumps) if depends_on(jump, {0: self.coordinates[axis]})
        }
        if isinstance(value, Tensor) and depends_on(value, across) and depends_on(value, self.symbols):
            raise FormulaError(
                f"This differentiates across a jump in {self.variables.axes[axis]}, "
                "which the residual would miss. "
                "Give problem.energy in place of the residual, or smooth the jump with tanh."
            )
        return super().total_derivative(value, axis)


def trace(term: Term, variables: Variables, parameters: Mapping[str, Tensor]) -> None:
    """Set the term's `symbols`, `parameters`, `indices` and `previous_indices`.

    `parameters` are the fitted constants by name, which must require gradients. Raise `ConfigError` if a
    formula is invalid, or if an energy is concave in one of its highest derivatives.
    """
    sample = term.sample(16, np.random.default_rng(0))[:16]
    scope = _Placeholders(variables, sample, parameters)
    columns = term.evaluate(scope, sample)
    term.symbols = [depends_on(column, scope.symbols) for column in columns]
    term.parameters = set().union(*(depends_on(column, parameters) for column in columns))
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
