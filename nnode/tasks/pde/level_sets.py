"""Inequalities as level-set functions, which are positive inside a region and zero on its boundary.

A formula is evaluated with its own table of operators: `a > b` gives the level a − b, "and" the least of the
levels, and "or" the greatest.
"""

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
from nnode.tasks.pde.variables import Variables


@dataclass(frozen=True)
class _Region:
    """The value of an inequality: the region in which `level` is positive."""

    level: Any


def _on_sets(name: str, combine: str | None) -> Function:
    """Extend the function `name` to regions, whose levels it joins by `combine`. None refuses regions."""
    plain = FUNCTIONS[name]

    def apply(*arguments: Any) -> Any:
        sets = [argument.level for argument in arguments if isinstance(argument, _Region)]
        if not sets:
            return plain.apply(*arguments)
        if combine is None or len(sets) < len(arguments):
            raise FormulaError("Inequalities can only be joined: by * for 'and', and by + for 'or'.")
        return _Region(reduce(FUNCTIONS[combine].apply, sets))

    return Function(apply, plain.arguments, plain.optional)


def _greater(swap: bool) -> Function:
    """Return the operator `a > b`, or with `swap` the operator `a < b`."""
    difference = _on_sets("-", None).apply
    return Function(lambda a, b: _Region(difference(b, a) if swap else difference(a, b)), 2)


_JOINS = {"*": "min", "min": "min", "+": "max", "max": "max"}
_SET_FUNCTIONS = {name: _on_sets(name, _JOINS.get(name)) for name in FUNCTIONS} | {
    symbol: _greater(swap=symbol[0] == "<") for symbol in ("<", "<=", ">", ">=")
}


class LevelSet:
    """The level-set function of `expression`: an inequality, or a Python function that returns the level."""

    def __init__(self, expression: Expression, variables: Variables) -> None:
        self.expression, self.variables = expression, variables

    def __call__(self, points: Tensor) -> Tensor:
        """Return the level at each of `points` [points, coordinates]."""
        return self._evaluate(Scope(self.variables, points))

    def _evaluate(self, scope: Scope) -> Tensor:
        scope.functions = _SET_FUNCTIONS
        value, key = scope.evaluate(self.expression), self.expression.key
        if self.expression.formula is None and str(getattr(value, "dtype", "")).endswith("bool"):
            raise ConfigError(f"{key} must return a number that is positive inside, not True or False.", key)
        if self.expression.formula is not None and not isinstance(value, _Region):
            raise ConfigError(f"{key} must be an inequality, such as x^2 + y^2 < 1.", key)
        return scope.as_column(value.level if isinstance(value, _Region) else value, self.expression)

    def normals(self, points: Tensor) -> Tensor:
        """Return the outward unit normals, [points, coordinates]. Only spatial components are nonzero."""
        scope = Scope(self.variables, points)
        coordinates = [scope.coordinates[axis].requires_grad_() for axis in self.variables.spatial]
        with torch.enable_grad():
            gradient = torch.autograd.grad(self._evaluate(scope).sum(), coordinates, materialize_grads=True)
        normals = torch.zeros_like(points)
        normals[:, self.variables.spatial] = -torch.stack(gradient, dim=1)
        return normals / normals.norm(dim=1, keepdim=True)


SEARCH_CELLS, BISECTIONS = 128, 46
"""Each line is searched for sign changes in this many cells, and these are bisected to float64's precision.
"""


def crossings(
    level: Callable[[Tensor], Tensor], lines: Tensor, axes: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """Return the points at which `level` changes sign along some axis-parallel lines, [found, coordinates].

    Args:
        level: maps [points, coordinates] to [points].
        lines: a point on each line, [lines, coordinates].
        axes: the coordinate along which each line runs, [lines].
        low: the lower corner of the box that is searched.
        high: its upper corner.
    """
    is_line_axis = torch.nn.functional.one_hot(axes, len(low)).bool()
    starts, steps = torch.where(is_line_axis, low, lines), is_line_axis * (high - low) / SEARCH_CELLS
    inside = torch.stack(
        [level(torch.minimum(starts + cell * steps, high)) >= 0 for cell in range(SEARCH_CELLS + 1)], 1
    )
    line, cell = (inside[:, 1:] != inside[:, :-1]).nonzero().T
    if not len(line):
        return lines[:0]
    steps, side = steps[line], inside[line, cell]
    points = starts[line] + cell[:, None] * steps
    for _ in range(BISECTIONS):
        steps = steps / 2
        points = points + steps * ((level(points + steps) >= 0) == side)[:, None]
    return points
