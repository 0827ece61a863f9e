"""The values of a problem's names at some points, and the operators `d`, `laplace`, `dn` and `previous`.

The network's partial derivatives are independent symbols here. `d` is the total derivative: autograd gives
an expression's slope in each symbol, and the chain rule multiplies it by the next derivative of that symbol.
So `d` applies to any expression, and autograd never has to go back through the network for it.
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
from nnode.tasks.pde.space import Space

MAX_ORDER = 6


class Symbol(NamedTuple):
    """A partial derivative of one of the network's outputs, or of the previous iterate's."""

    unknown: int
    index: Index = ()  # type: ignore[assignment]
    previous: bool = False


class Scope:
    """Without `source`, which supplies the symbols, only the coordinates and constants have values."""

    def __init__(
        self,
        space: Space,
        points: Tensor,
        source: Callable[[Symbol], Tensor] | None = None,
        parameters: Mapping[str, Tensor] | None = None,
        normals: Tensor | None = None,
    ) -> None:
        self.space, self.points, self.source, self.normals = space, points, source, normals
        self.coordinates = [column.detach().requires_grad_(source is not None) for column in points.T]
        self.symbols: dict[Symbol, Tensor] = {}
        self.values: dict[str, Any] = dict(space.constants)
        self.values |= {name: value.squeeze(-1) for name, value in (parameters or {}).items()}
        self.values |= zip(space.axes, self.coordinates, strict=True)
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
        """The expression's value at each point."""
        return self.as_column(self.evaluate(expression, **extra), expression)

    def evaluate(self, expression: Expression, **extra: Tensor) -> Any:
        unknowns = self.space.unknowns if self.source is not None and not extra else []
        names = [*self.known, *extra, *unknowns, *self.space.definitions]
        return expression.evaluate(
            names, lambda name: extra[name] if name in extra else self.value(name), self.functions
        )

    def as_column(self, value: Any, expression: Expression) -> Tensor:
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
        if name not in self.values:
            if name in self._pending:
                raise FormulaError(f"{name} is defined by itself: {' → '.join([*self._pending, name])}.")
            self._pending.append(name)
            if name in self.space.definitions:
                self.values[name] = self.evaluate(self.space.definitions[name])
            else:
                self.values[name] = self._unknown(Symbol(self.space.unknowns.index(name)))
            self._pending.pop()
        return self.values[name]

    def symbol(self, symbol: Symbol) -> Tensor:
        if symbol not in self.symbols:
            if len(symbol.index) > MAX_ORDER:
                raise FormulaError(f"Derivatives go up to order {MAX_ORDER}. Write the equation as a system.")
            assert self.source is not None
            value = self.source(symbol)
            self.symbols[symbol] = value if value.requires_grad else value.detach().requires_grad_()
        return self.symbols[symbol]

    def _unknown(self, symbol: Symbol) -> Tensor:
        ansatz = self.space.ansatz.get(symbol.unknown)
        return self.symbol(symbol) if ansatz is None else self.column(ansatz, net=self.symbol(symbol))

    def d(self, value: Any, *coordinates: Any) -> Any:
        for coordinate in coordinates:
            axes = [axis for axis, known in enumerate(self.coordinates) if known is coordinate]
            if not axes:
                names = ", ".join(self.space.axes)
                raise FormulaError(f"After its first argument, d takes only coordinates: {names}.")
            value = self.along(value, axes[0])
        return value

    def along(self, value: Any, axis: int) -> Tensor:
        def following(symbol: Symbol) -> Tensor:
            return self.symbol(symbol._replace(index=tuple(sorted((*symbol.index, axis)))))

        total = torch.zeros_like(self.coordinates[axis])
        if not isinstance(value, Tensor) or not value.requires_grad:
            return total
        symbols = dict(self.symbols)
        for symbol, known in symbols.items():
            if known is value:
                return following(symbol)
        inputs = [self.coordinates[axis], *symbols.values()]
        explicit, *slopes = torch.autograd.grad(value.sum(), inputs, create_graph=True, allow_unused=True)
        for symbol, slope in zip(symbols, slopes, strict=True):
            if slope is not None:
                total = total + slope * following(symbol)
        return total if explicit is None else total + explicit

    def laplace(self, value: Any) -> Any:
        if not self.space.spatial:
            raise FormulaError("laplace needs a coordinate other than time.")
        return sum(self.along(self.along(value, axis), axis) for axis in self.space.spatial)

    def dn(self, value: Any) -> Any:
        if self.normals is None:
            raise FormulaError("dn is the slope along the outward normal, which only the boundary has.")
        return sum(self.normals[:, axis] * self.along(value, axis) for axis in self.space.spatial)

    def previous(self, value: Any) -> Tensor:
        for number, name in enumerate(self.space.unknowns):
            if self.values.get(name) is value:
                if number not in self._previous:
                    self._previous[number] = self._unknown(Symbol(number, previous=True))
                return self._previous[number]
        raise FormulaError("previous takes one unknown. Write exp(previous(u)) or d(previous(u), x).")
