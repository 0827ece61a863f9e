"""Text to `Formula`, by precedence climbing."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from nnode.errors import FormulaError
from nnode.formula.program import Call, Formula, Instruction, Literal, Name, error_at

MAX_LENGTH = 10_000
MAX_NESTING = 100

_TOKEN = re.compile(
    r"""(?P<space>\s+)
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
      | (?P<name>[^\W\d]\w*|`[^`]+`)
      | (?P<symbol>\*\*|[<>=!]=|[-+*/^<>(),−×·])""",
    re.VERBOSE,
)
_SPELLINGS = {"**": "^", "−": "-", "×": "*", "·": "*"}
_COMPARISON, _SUM, _PRODUCT, _POWER = 1, 2, 3, 4
_PRECEDENCE = dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], _COMPARISON) | {
    "+": _SUM,
    "-": _SUM,
    "*": _PRODUCT,
    "/": _PRODUCT,
    "^": _POWER,
}
_HINTS = {
    "`": "A back-quoted name needs text and a closing back quote.",
    "=": "Write only the right-hand side, or == to compare.",
}


class Token(NamedTuple):
    """A number, name or symbol, with the offset in the formula at which it starts."""

    kind: str
    """`number`, `name`, `end`, or the symbol itself."""
    text: str
    position: int


def parse(source: str | float) -> Formula:
    """Parse text such as `"a*sin(x)^2"`, or a number, into a `Formula`.

    A syntax error raises `FormulaError`, with a caret under its position. Names are not looked up until
    `Formula.check` or `Formula.evaluate`.
    """
    text = str(source)
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"A formula has at most {MAX_LENGTH:,} characters, and this has {len(text):,}.")
    return _Parser(text).formula()


def _tokens(text: str) -> Iterator[Token]:
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            hint = _HINTS.get(text[position], "A name that holds it goes in back quotes, as in `Adj Close`.")
            raise error_at(text, position, f"Unexpected character {text[position]!r}. {hint}")
        if match.lastgroup == "symbol":
            yield Token(_SPELLINGS.get(match[0], match[0]), match[0], position)
        elif match.lastgroup != "space":
            yield Token(str(match.lastgroup), match[0].strip("`"), position)
        position = match.end()
    yield Token("end", "", position)


class _Parser:
    """Reads tokens, looking one ahead at `next`, and appends instructions to `program` in postfix order."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = _tokens(text)
        self.next = next(self.tokens)
        self.program: list[Instruction] = []

    def formula(self) -> Formula:
        self.expression(_COMPARISON, depth=0)
        if self.next.kind != "end":
            raise self.unexpected()
        return Formula(self.text, tuple(self.program))

    def expression(self, weakest: int, depth: int) -> None:
        """Read operands joined by operators that bind at least as tightly as `weakest`."""
        if depth > MAX_NESTING:
            raise self.error(self.next, f"A formula nests at most {MAX_NESTING} levels deep.")
        self.operand(depth)
        while (precedence := _PRECEDENCE.get(self.next.kind, 0)) >= weakest:
            operator = self.take()
            # Powers group from the right, and everything else from the left.
            self.expression(min(precedence + 1, _POWER), depth + 1)
            self.program.append(Call(operator.kind, 2, operator.position))
            if precedence == _COMPARISON == _PRECEDENCE.get(self.next.kind):
                raise self.error(self.next, "Comparisons do not chain. Write (a < x)*(x < b).")

    def operand(self, depth: int) -> None:
        """Read a number, a name, a call, a signed operand or an expression in brackets."""
        token = self.take()
        if token.kind == "number":
            if math.isinf(float(token.text)):
                raise self.error(token, "This number is too large.")
            self.program.append(Literal(float(token.text)))
        elif token.kind == "name" and self.next.kind == "(":
            self.program.append(Call(token.text, self.arguments(depth), token.position))
        elif token.kind == "name":
            self.program.append(Name(token.text, token.position))
        elif token.kind in ("+", "-"):
            self.expression(_POWER, depth + 1)
            if token.kind == "-":
                self.program.append(Call("unary -", 1, token.position))
        elif token.kind == "(":
            self.expression(_COMPARISON, depth + 1)
            self.close(token)
        else:
            found = "the formula ends" if token.kind == "end" else f"found {token.text}"
            raise self.error(token, f"Expected a number, a name or a bracket, but {found}.")

    def arguments(self, depth: int) -> int:
        """Read a call's bracketed arguments, and return how many there are."""
        opening, count = self.take(), 0
        while self.next.kind == "," if count else self.next.kind != ")":
            if count:
                self.take()
            self.expression(_COMPARISON, depth + 1)
            count += 1
        self.close(opening)
        return count

    def close(self, opening: Token) -> None:
        """Read the bracket that closes `opening`."""
        if self.next.kind == "end":
            hint = "In YAML, put a formula that holds a comma in quotes."
            raise self.error(opening, f"This bracket is never closed. {hint}")
        if self.next.kind != ")":
            raise self.unexpected()
        self.take()

    def take(self) -> Token:
        """Consume the next token and return it."""
        token = self.next
        self.next = next(self.tokens, token)
        return token

    def unexpected(self) -> FormulaError:
        """Return the error for a token that follows a complete expression."""
        if self.next.kind == ")":
            return self.error(self.next, "This bracket closes nothing.")
        if self.next.kind == ",":
            return self.error(self.next, "A comma only separates arguments. Decimals take a point.")
        hint = "Write * for a product, and put a name with spaces in back quotes."
        return self.error(self.next, f"An operator is missing here. {hint}")

    def error(self, token: Token, message: str) -> FormulaError:
        return error_at(self.text, token.position, message)
