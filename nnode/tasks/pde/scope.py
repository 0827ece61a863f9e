"""Evaluating a problem's formulas at points, with the operators `d`, `laplace`, `dn` and `previous`.

The network's partial derivatives are independent variables here, called symbols. `d` is the total derivative,
d f/dx = ∂f/∂x + Σ ∂f/∂s · s_x over the symbols s, where autograd gives ∂f/∂s and s_x is another symbol. So
`d` applies to any expression, and never differentiates through the network.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function
from nnode.tasks.pde.expressions import FUNCTIONS, Expression
from nnode.tasks.pde.jets import Index
from nnode.tasks.pde.variables import Variables

MAX_ORDER = 6


class Symbol(NamedTuple):
    """A partial derivative of one of the network's outputs, or of the previous iterate's."""

    unknown: int
    index: Index = ()  # type: ignore[assignment]
    previous: bool = False


class Scope:
    """The values of all names that formulas may use, at one set of points. Each is computed on first use.

    Args:
        variables: the problem's names.
        points: [points, coordinates].
        source: returns a symbol's values, [points]. Without it there are no unknowns and no derivatives.
        parameters: the fitted parameters by name, each [1], or [points, 1] for a copy at each point.
        normals: the outward normals, [points, coordinates], which `dn` needs.
    """

    def __init__(
        self,
        variables: Variables,
        points: Tensor,
        source: Callable[[Symbol], Tensor] | None = None,
        parameters: Mapping[str, Tensor] | None = None,
        normals: Tensor | None = None,
    ) -> None:
        self.variables, self.points, self.source, self.normals = variables, points, source, normals
        self.coordinates = [column.detach().requires_grad_(source is not None) for column in points.T]
        self.symbols: dict[Symbol, Tensor] = {}
        self.values: dict[str, Any] = dict(variables.constants)
        self.values |= {name: value.squeeze(-1) for name, value in (parameters or {}).items()}
        self.values |= zip(variables.axes, self.coordinates, strict=True)
        self.known = [*self.values]
        self.functions = dict(FUNCTIONS)
        self._previous: dict[int, Tensor] = {}
        self._pending: list[str] = []
        if source is not None:
            self.functions |= {
                "d": Function(self.d, 2, math.inf),
                "laplace": Function(self.laplace),
                "dn": Function(self.dn),
                "previous": Function(self.previous),
            }

    def column(self, expression: Expression, **extra: Tensor) -> Tensor:
        """Return the expression's value at each point, [points]. `extra` is as in `evaluate`."""
        return self.as_column(self.evaluate(expression, **extra), expression)

    def evaluate(self, expression: Expression, **extra: Tensor) -> Any:
        """Return the expression's result. `extra` names, such as an ansatz's `net`, hide the unknowns."""
        unknowns = self.variables.unknowns if self.source is not None and not extra else []
        names = [*self.known, *extra, *unknowns, *self.variables.definitions]
        return expression.evaluate(
            names, lambda name: extra[name] if name in extra else self.value(name), self.functions
        )

    def as_column(self, value: Any, expression: Expression) -> Tensor:
        """Broadcast the `value` of `expression` to [points]. Raise `ConfigError` if it has another shape."""
        count = self.points.shape[0]
        if isinstance(value, int | float | np.ndarray | np.number):
            value = torch.as_tensor(np.asarray(value))
        if not isinstance(value, Tensor) or value.shape not in ((), (count,)) or value.is_complex():
            found = (
                f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value)
            )
            message = f"{expression.key} must give a real number for each point, [{count}], not {found}."
            raise ConfigError(message, expression.key)
        return value.to(self.points) if value.ndim else value.to(self.points).expand(count)

    def value(self, name: str) -> Any:
        """Return the value of a name. Definitions and unknowns are evaluated once, and remembered."""
        if name not in self.values:
            if name in self._pending:
                raise FormulaError(f"{name} is defined by itself: {' → '.join([*self._pending, name])}.")
            self._pending.append(name)
            if name in self.variables.definitions:
                self.values[name] = self.evaluate(self.variables.definitions[name])
            else:
                self.values[name] = self._unknown(Symbol(self.variables.unknowns.index(name)))
            self._pending.pop()
        return self.values[name]

    def symbol(self, symbol: Symbol) -> Tensor:
        """Return a symbol's values, as a tensor in which expressions can be differentiated."""
        if symbol not in self.symbols:
            if len(symbol.index) > MAX_ORDER:
                raise FormulaError(f"Derivatives go up to order {MAX_ORDER}. Write the equation as a system.")
            assert self.source is not None
            value = self.source(symbol)
            self.symbols[symbol] = value if value.requires_grad else value.detach().requires_grad_()
        return self.symbols[symbol]

    def _unknown(self, symbol: Symbol) -> Tensor:
        """Return an unknown's values: the network's output, put through its ansatz if it has one."""
        ansatz = self.variables.ansatz.get(symbol.unknown)
        return self.symbol(symbol) if ansatz is None else self.column(ansatz, net=self.symbol(symbol))

    def d(self, value: Any, *coordinates: Any) -> Any:
        """The operator `d(value, x, y, ...)`. The `coordinates` must be this scope's own tensors."""
        for coordinate in coordinates:
            axes = [axis for axis, known in enumerate(self.coordinates) if known is coordinate]
            if not axes:
                names = ", ".join(self.variables.axes)
                raise FormulaError(f"After its first argument, d takes only coordinates: {names}.")
            value = self.total_derivative(value, axes[0])
        return value

    def total_derivative(self, value: Any, axis: int) -> Tensor:
        """Return the derivative of `value` [points] along the coordinate numbered `axis`."""

        def next_symbol(symbol: Symbol) -> Tensor:
            return self.symbol(symbol._replace(index=tuple(sorted((*symbol.index, axis)))))

        total = torch.zeros_like(self.coordinates[axis])
        if not isinstance(value, Tensor) or not value.requires_grad:
            return total
        symbols = dict(self.symbols)
        for symbol, known in symbols.items():
            if known is value:
                return next_symbol(symbol)
        inputs = [self.coordinates[axis], *symbols.values()]
        explicit, *partials = torch.autograd.grad(value.sum(), inputs, create_graph=True, allow_unused=True)
        for symbol, partial in zip(symbols, partials, strict=True):
            if partial is not None:
                total = total + partial * next_symbol(symbol)
        return total if explicit is None else total + explicit

    def laplace(self, value: Any) -> Any:
        """The operator `laplace(value)`: the sum of the second derivatives in the spatial coordinates."""
        if not self.variables.spatial:
            raise FormulaError("laplace needs a coordinate other than time.")
        return sum(
            self.total_derivative(self.total_derivative(value, axis), axis) for axis in self.variables.spatial
        )

    def dn(self, value: Any) -> Any:
        """The operator `dn(value)`: the derivative along the outward normal."""
        if self.normals is None:
            raise FormulaError("dn is the derivative along the outward normal, which only the boundary has.")
        return sum(
            self.normals[:, axis] * self.total_derivative(value, axis) for axis in self.variables.spatial
        )

    def previous(self, value: Any) -> Tensor:
        """The operator `previous(u)`: the previous Picard iterate of the unknown whose values are given."""
        for number, name in enumerate(self.variables.unknowns):
            if self.values.get(name) is value:
                if number not in self._previous:
                    self._previous[number] = self._unknown(Symbol(number, previous=True))
                return self._previous[number]
        raise FormulaError("previous takes one unknown. Write exp(previous(u)) or d(previous(u), x).")
