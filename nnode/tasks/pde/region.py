"""Inequalities as level functions, which are positive inside and give the edge its normal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function
from nnode.tasks.pde.expressions import FUNCTIONS, Expression
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.space import Space


@dataclass(frozen=True)
class _Set:
    """Where `level` is positive."""

    level: Any


def _on_sets(name: str, combine: str | None) -> Function:
    """A function of the table that also joins sets, by `combine` of their levels, or else refuses them."""
    plain = FUNCTIONS[name]

    def apply(*arguments: Any) -> Any:
        sets = [argument.level for argument in arguments if isinstance(argument, _Set)]
        if not sets:
            return plain.apply(*arguments)
        if combine is None or len(sets) < len(arguments):
            raise FormulaError("Inequalities can only be joined: by * for 'and', and by + for 'or'.")
        return _Set(reduce(FUNCTIONS[combine].apply, sets))

    return Function(apply, plain.arguments, plain.optional)


def _greater(swap: bool) -> Function:
    difference = _on_sets("-", None).apply
    return Function(lambda a, b: _Set(difference(b, a) if swap else difference(a, b)), 2)


_JOINS = {"*": "min", "min": "min", "+": "max", "max": "max"}
_SET_FUNCTIONS = {name: _on_sets(name, _JOINS.get(name)) for name in FUNCTIONS} | {
    symbol: _greater(swap=symbol[0] == "<") for symbol in ("<", "<=", ">", ">=")
}


class Level:
    """An inequality in the coordinates. A Python function gives the level itself."""

    def __init__(self, expression: Expression, space: Space) -> None:
        self.expression, self.space = expression, space

    def __call__(self, points: Tensor) -> Tensor:
        return self._in(Scope(self.space, points))

    def _in(self, scope: Scope) -> Tensor:
        scope.functions = _SET_FUNCTIONS
        value, key = scope.evaluate(self.expression), self.expression.key
        if self.expression.formula is None and str(getattr(value, "dtype", "")).endswith("bool"):
            raise ConfigError(f"{key} must return a number that is positive inside, not True or False.", key)
        if self.expression.formula is not None and not isinstance(value, _Set):
            raise ConfigError(f"{key} must be an inequality, such as x^2 + y^2 < 1.", key)
        return scope.as_column(value.level if isinstance(value, _Set) else value, self.expression)

    def normals(self, points: Tensor) -> Tensor:
        """Unit vectors in space that point out of the region."""
        scope = Scope(self.space, points)
        coordinates = [scope.coordinates[axis].requires_grad_() for axis in self.space.spatial]
        with torch.enable_grad():
            slopes = torch.autograd.grad(self._in(scope).sum(), coordinates, materialize_grads=True)
        normals = torch.zeros_like(points)
        normals[:, self.space.spatial] = -torch.stack(slopes, dim=1)
        return normals / normals.norm(dim=1, keepdim=True)


GRID, BISECTIONS = 128, 46


def crossings(
    level: Callable[[Tensor], Tensor], lines: Tensor, axes: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """The points of the box at which the level changes sign, on lines through `lines` along their `axes`."""
    along = torch.nn.functional.one_hot(axes, len(low)).bool()
    starts, strides = torch.where(along, low, lines), along * (high - low) / GRID
    inside = torch.stack(
        [level(torch.minimum(starts + cell * strides, high)) >= 0 for cell in range(GRID + 1)], 1
    )
    line, cell = (inside[:, 1:] != inside[:, :-1]).nonzero().T
    if not len(line):
        return lines[:0]
    strides, side = strides[line], inside[line, cell]
    points = starts[line] + cell[:, None] * strides
    for _ in range(BISECTIONS):
        strides = strides / 2
        points = points + strides * ((level(points + strides) >= 0) == side)[:, None]
    return points
