"""A first evaluation of each term on placeholders, which shows what it needs and what it depends on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function
from nnode.tasks.pde.jets import closure
from nnode.tasks.pde.places import Sample
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.terms import Term, slopes

JUMPING = ("<", "<=", ">", ">=", "step", "sign", "floor", "ceil")


def depends_on(value: Tensor, named: Mapping) -> set:
    return {
        name for name, slope in zip(named, slopes(value, named.values()), strict=True) if slope is not None
    }


class _Placeholders(Scope):
    """Every symbol is 1. It refuses a derivative across a jump, which would silently miss the jump."""

    def __init__(self, space: Space, sample: Sample, parameters: Mapping[str, Tensor]) -> None:
        ones = sample.points.new_ones(len(sample))
        super().__init__(space, sample.points, lambda _: ones, parameters, sample.normals)
        self.jumps: list[Tensor] = []
        self.functions |= {name: self._watched(self.functions[name]) for name in JUMPING}

    def _watched(self, function: Function) -> Function:
        def apply(*arguments: Any) -> Any:
            value = function.apply(*arguments)
            if isinstance(value, Tensor) and value.requires_grad:
                self.jumps.append(value)
            return value

        return Function(apply, function.arguments)

    def along(self, value: Any, axis: int) -> Tensor:
        across = {
            n: jump for n, jump in enumerate(self.jumps) if depends_on(jump, {0: self.coordinates[axis]})
        }
        if isinstance(value, Tensor) and depends_on(value, across) and depends_on(value, self.symbols):
            raise FormulaError(
                f"This differentiates across a jump in {self.space.axes[axis]}, which no point can see. "
                "State the problem by its energy, or smooth the jump with tanh."
            )
        return super().along(value, axis)


def trace(term: Term, space: Space, parameters: Mapping[str, Tensor]) -> None:
    """Fill in the term's symbols, parameters and derivatives."""
    sample = term.sample(16, np.random.default_rng(0))[:16]
    scope = _Placeholders(space, sample, parameters)
    columns = term.columns(scope, sample)
    term.symbols = [depends_on(column, scope.symbols) for column in columns]
    term.parameters = set().union(*(depends_on(column, parameters) for column in columns))
    term.indices = closure(symbol.index for symbol in scope.symbols if not symbol.previous)
    if frozen := [symbol.index for symbol in scope.symbols if symbol.previous]:
        term.previous = closure(frozen)
    if term.is_energy and term.order:
        highest = [value for symbol, value in scope.symbols.items() if len(symbol.index) == term.order]
        for value, force in zip(highest, slopes(columns[0], highest, create_graph=True), strict=True):
            curvature = None if force is None else slopes(force, [value])[0]
            if curvature is not None and (curvature < 0).all():
                message = f"{term.key} has no minimum: it falls as the slopes grow. Check its signs."
                raise ConfigError(message, term.key)
