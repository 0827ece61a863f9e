"""The operators and functions that every formula has, on the arrays of NumPy or of torch."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any

from nnode.formula.program import Function

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_SAME_IN_BOTH = (
    "abs sign floor ceil sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh"
)


def elementwise(library: ModuleType) -> dict[str, Function]:
    """Return the standard operators and functions by name, for arrays of `library`: `numpy` or `torch`.

    Pass the table to `Formula.evaluate`, with any entries of your own added. Arguments may be arrays or
    floats. Floats alone give a float by IEEE rules, so 1/0 is infinite and raises nothing.
    """
    import numpy as np

    def on_floats_too(function: Function, on_numpy: Function) -> Function:
        def apply(*arguments: Any) -> Any:
            if all(isinstance(argument, float | int) for argument in arguments):
                with np.errstate(all="ignore"):
                    return float(on_numpy.apply(*(np.array(argument, float) for argument in arguments)))
            return function.apply(*arguments)

        return Function(apply, function.arguments, function.optional)

    for_floats = _table(np)
    return {name: on_floats_too(function, for_floats[name]) for name, function in _table(library).items()}


def _table(library: ModuleType) -> dict[str, Function]:
    """Return the table for `library`. Each entry needs at least one array among its arguments."""

    def compare(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        # The result is 1 or 0 in the operands' dtype, and NaN where an operand is NaN.
        zero = library.clip(a - b, 0.0, 0.0)
        return library.where(relation(a, b), zero + 1.0, zero)

    def where(condition: Any, a: Any, b: Any) -> Any:
        if isinstance(condition, float):
            return a if condition else b
        zero = condition * 0.0  # Gives floats the condition's dtype and shape, and passes its NaN on.
        return library.where(condition != 0.0, zero + a, zero + b)

    def extreme(
        loses: Callable[[Any, Any], Any], of_arrays: Callable[[Any, Any], Any], a: Any, b: Any
    ) -> Any:
        """Return the maximum or the minimum of a and b. `loses(a, b)` says whether that is b."""
        if isinstance(a, float) and isinstance(b, float):
            return b if loses(a, b) else a
        a, b = (b, a) if isinstance(a, float) else (a, b)
        # With a float, `clip` would pass no gradient at a tie, and a parameter that starts there would stay.
        return library.where(loses(a, b), b, a) if isinstance(b, float) else of_arrays(a, b)

    larger = partial(extreme, operator.lt, library.maximum)
    smaller = partial(extreme, operator.gt, library.minimum)

    def softplus(x: Any) -> Any:
        # Both sides are written out so that the derivative at 0 is ½, and neither overflows.
        negative, positive = smaller(x, 0.0), larger(x, 0.0)
        above = positive + library.log1p(library.exp(-positive))
        return library.where(x > 0.0, above, library.log1p(library.exp(negative)))

    table = {name: Function(getattr(library, name)) for name in _SAME_IN_BOTH.split()}
    table |= {symbol: Function(apply, 2) for symbol, apply in _ARITHMETIC.items()}
    table |= {symbol: Function(partial(compare, relation), 2) for symbol, relation in _COMPARISONS.items()}
    return table | {
        "unary -": Function(operator.neg),
        "ln": table["log"],
        "pow": table["^"],
        "max": Function(lambda *values: reduce(larger, values), 2, math.inf),
        "min": Function(lambda *values: reduce(smaller, values), 2, math.inf),
        "clip": Function(lambda x, low, high: smaller(larger(x, low), high), 3),
        "where": Function(where, 3),
        "relu": Function(lambda x: larger(x, 0.0)),
        "step": Function(lambda x: compare(operator.ge, x, 0.0)),
        "sigmoid": Function(lambda x: 0.5 + 0.5 * library.tanh(0.5 * x)),
        "softplus": Function(softplus),
    }
