"""One interface to a formula and to a user's Python function. Both receive their arguments by name."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from nnode.config.code import Code
from nnode.errors import ConfigError, FormulaError, NnodeError, did_you_mean
from nnode.formula import Function, elementwise, parse


def _atan2(y: Any, x: Any) -> Any:
    """atan2 of floats or tensors. Adding 0 times the other argument turns a lone float into a tensor."""
    if isinstance(y, float) and isinstance(x, float):
        return math.atan2(y, x)
    return torch.atan2(y + 0 * x, x + 0 * y)


FUNCTIONS = elementwise(torch) | {
    "atan2": Function(_atan2, 2),
    "erf": Function(lambda x: math.erf(x) if isinstance(x, float) else torch.erf(x)),
}
"""The functions of every formula in a problem. `Scope` adds the differential operators."""


@contextmanager
def located(key: str) -> Iterator[None]:
    """Re-raise a `FormulaError` from the body as a `ConfigError` about the setting `key`."""
    try:
        yield
    except FormulaError as error:
        raise ConfigError(f"{key}: {error}", key) from None


class Expression:
    """A number, formula or Python function from a config.

    Args:
        source: the setting's value. A formula is parsed at once; a function is imported when it is first
            used.
        key: the setting's dotted name, for error messages.
    """

    def __init__(self, source: object, key: str) -> None:
        self.source, self.key = source, key
        with located(key):
            self.formula = None if isinstance(source, Code) else parse(str(source))

    def evaluate(
        self, names: Collection[str], value: Callable[[str], Any], functions: Mapping[str, Function]
    ) -> Any:
        """Return the expression's value. Raise `ConfigError` if it uses an unknown name, or fails.

        Args:
            names: the names that it may use.
            value: returns the value of a name. It is called only for the names that are used.
            functions: the functions and operators that it may use.
        """
        with located(self.key):
            if self.formula is None:
                return self._call(names, value, functions)
            self.formula.check(names, functions)
            used = {name: value(name) for name in self.formula.names if name in names}
            return self.formula.evaluate(used, functions)

    def _call(
        self, names: Collection[str], value: Callable[[str], Any], functions: Mapping[str, Function]
    ) -> Any:
        """Call the user's function, filling each argument with the value or function of that name."""
        assert isinstance(self.source, Code)
        function, arguments = self.source.load(self.key), {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name in names:
                arguments[name] = value(name)
            elif parameter.kind is parameter.VAR_KEYWORD:
                arguments |= {name: value(name) for name in names}
            elif parameter.default is parameter.empty:
                if name not in functions:
                    raise FormulaError(
                        f"{self.source} takes {name}, which is unknown. {did_you_mean(name, names)}"
                    )
                arguments[name] = functions[name].apply
        try:
            return function(**arguments)
        except NnodeError:
            raise
        except Exception as error:
            message = f"{self.key}: {self.source} raised {type(error).__name__}: {error}"
            raise ConfigError(message, self.key) from error
