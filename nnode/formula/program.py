"""A parsed formula: a postfix program, so that evaluating a long one needs no recursion."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nnode.errors import FormulaError, did_you_mean

CONSTANTS = {"pi": math.pi, "e": math.e}
"""Known everywhere, unless the caller has a value of the same name."""

_CONTEXT = 40
"""The characters that an error shows on each side of its position."""


@dataclass(frozen=True)
class Function:
    """An entry of a table of functions. An operator's key is its symbol, and negation's is `"unary -"`."""

    apply: Callable[..., Any]
    """Called with the arguments' values. A `FormulaError` that it raises is shown at the call's position."""
    arguments: int = 1
    """How many arguments it needs."""
    optional: float = 0
    """How many more arguments it accepts; `math.inf` for any number."""


@dataclass(frozen=True)
class Literal:
    """An instruction that pushes a number on the stack."""

    value: float


@dataclass(frozen=True)
class Name:
    """An instruction that pushes the value of `name`. `position` is its offset in the text."""

    name: str
    position: int


@dataclass(frozen=True)
class Call:
    """An instruction that replaces the top `arguments` values by the function or operator `name` of them."""

    name: str
    arguments: int
    position: int


Instruction = Literal | Name | Call


def error_at(text: str, position: int, message: str) -> FormulaError:
    """Return an error with the message, then the text around the offset `position` with a caret under it."""
    start, end = max(position - _CONTEXT, 0), position + _CONTEXT
    before = ("..." if start else "") + text[start:position]
    after = text[position:end] + ("..." if end < len(text) else "")
    line = "".join(letter if letter.isprintable() else " " for letter in before + after)
    return FormulaError(f"{message}\n    {line}\n    {' ' * len(before)}^")


@dataclass(frozen=True)
class Formula:
    """A parsed formula, as `parse` returns it: the `text`, and a `program` of instructions in postfix order.

    Example:
        >>> parse("a*x^2").evaluate({"a": 2.0, "x": numpy.arange(3.0)}, elementwise(numpy))
        array([0., 2., 8.])
    """

    text: str
    program: tuple[Instruction, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """The names that it reads, in order of first use, `pi` and `e` among them."""
        return tuple(dict.fromkeys(item.name for item in self.program if isinstance(item, Name)))

    @property
    def calls(self) -> tuple[Call, ...]:
        """Every use of a function or an operator."""
        return tuple(item for item in self.program if isinstance(item, Call))

    def check(self, names: Collection[str], functions: Mapping[str, Function]) -> None:
        """Raise `FormulaError` for a name not in `names`, a call not in `functions`, or a wrong arity."""
        for item in self.program:
            if isinstance(item, Name) and item.name not in names and item.name not in CONSTANTS:
                if item.name in functions:
                    raise self._error(item, f"{item.name} is a function: write {item.name}(...).")
                raise self._error(item, f"Unknown name {item.name}. {_suggest(item.name, names)}")
            if isinstance(item, Call):
                self._check_call(item, names, functions)

    def evaluate(self, values: Mapping[str, Any], functions: Mapping[str, Function]) -> Any:
        """Check the formula and return its value.

        Args:
            values: the value of each name. `pi` and `e` need none.
            functions: the operators and functions, such as `elementwise(numpy)`. Numbers in the text reach
                them as floats.
        """
        self.check(values, functions)
        stack: list[Any] = []
        for item in self.program:
            if isinstance(item, Call):
                first = len(stack) - item.arguments
                stack[first:] = [self._apply(item, functions[item.name], stack[first:])]
            elif isinstance(item, Name):
                stack.append(values[item.name] if item.name in values else CONSTANTS[item.name])
            else:
                stack.append(item.value)
        return stack[0]

    def _apply(self, call: Call, function: Function, arguments: list[Any]) -> Any:
        try:
            return function.apply(*arguments)
        except FormulaError as error:  # a function refuses its arguments, and the caret says which call
            raise self._error(call, str(error)) from None

    def _check_call(self, call: Call, names: Collection[str], functions: Mapping[str, Function]) -> None:
        function = functions.get(call.name)
        if function is None:
            if call.name in names:
                raise self._error(
                    call, f"{call.name} is no function. For a product, write {call.name}*(...)."
                )
            if not call.name.isidentifier():
                raise self._error(call, f"{call.name} cannot be used here.")
            spelled = [name for name in functions if name.isidentifier()]
            raise self._error(call, f"Unknown function {call.name}. {_suggest(call.name, spelled)}")
        least, most = function.arguments, function.arguments + function.optional
        if not least <= call.arguments <= most:
            count = (
                f"{least} or more" if most == math.inf else f"{least} to {most}" if most > least else least
            )
            noun = "argument" if most == 1 else "arguments"
            raise self._error(call, f"{call.name} takes {count} {noun}, not {call.arguments}.")

    def _error(self, item: Name | Call, message: str) -> FormulaError:
        return error_at(self.text, item.position, message)


def _suggest(name: str, known: Collection[str]) -> str:
    return did_you_mean(_quoted(name), map(_quoted, known))


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"
