"""Call counters, such as `self.nfe += 1`, which a compiled function must leave at the true count."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from nnode.compiler.errors import CHANGING, Unsupported
from nnode.compiler.tracing.calls import Call
from nnode.compiler.tracing.effects import Change

_ORDERINGS = ("lt", "le", "gt", "ge")
_OTHER_USES = """eq ne bool int float index hash str repr format neg abs round floor ceil trunc sub rsub
    mul rmul truediv rtruediv floordiv rfloordiv mod rmod divmod rdivmod pow rpow and rand or xor rshift
    lshift""".split()


class _Spy:
    """Stands in for a counter during one call, and notes any use that could influence the result.

    Adding a number is harmless. So is a comparison, as in `if self.nfe > limit: raise`, if it comes out the
    same at the first count as at this last one, since it then does at all counts between.
    """

    def __init__(self, first: float, last: float, uses: list[str]) -> None:
        self.first, self.last, self.uses = first, last, uses

    def __add__(self, other: Any) -> Any:
        if type(other) in (int, float):
            return _Spy(self.first + other, self.last + other, self.uses)
        self.uses.append("add")
        return self.last + other

    __radd__ = __add__


def _spy_method(name: str) -> Callable[..., Any]:
    def method(spy: _Spy, *others: Any) -> Any:
        if name in _ORDERINGS and type(others[0]) in (int, float):
            compare = getattr(operator, name)
            if compare(spy.first, *others) == compare(spy.last, *others):
                return compare(spy.last, *others)
        spy.uses.append(name)
        return getattr(spy.last, f"__{name}__")(*others)

    return method


for _name in (*_ORDERINGS, *_OTHER_USES):
    setattr(_Spy, f"__{_name}__", _spy_method(_name))


class Counters:
    """The numbers that one call of a function increased, each of which every call must increase alike."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self.changes: Sequence[Any] = changes

    def set_to(self, calls: int) -> None:
        """Give them the values that they have after so many calls, the first included."""
        for change in self.changes:
            change.assign(change.old + calls * (change.new - change.old))

    def spy_on(self, make_call: Callable[[], Call], calls: int) -> Call:
        """Make a call as the one after `calls` others, and check that it does nothing to Python but count.

        Raises `Unsupported` if the counters may have had any influence on it, if it changed anything else, or
        if it failed. If the failure is the function's own, running it on torch will bring that out.
        """
        uses: list[str] = []
        spies = [_Spy(x.old, x.old + calls * (x.new - x.old), uses) for x in self.changes]
        for change, spy in zip(self.changes, spies, strict=True):
            change.assign(spy)
        try:
            call = make_call()
        except Exception as error:
            raise Unsupported(CHANGING if spies else f"checking it raised {error!r}") from None
        finally:
            self.set_to(calls + 1)
        steps = {id(spy): x.new - x.old for spy, x in zip(spies, self.changes, strict=True)}
        counts = [
            x
            for x in call.changes
            if type(x.new) is _Spy and id(x.old) in steps and steps[id(x.old)] == x.new.last - x.old.last
        ]
        if uses or not len(counts) == len(call.changes) == len(spies):
            raise Unsupported(CHANGING)
        return call
