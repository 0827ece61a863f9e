"""Settings that `diagnose` imposes on every solve that a model makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from nnode.methods import METHODS


@dataclass(frozen=True)
class Imposed:
    gradient: str
    tolerance: float

    def method(self, given: str) -> str:
        """The given method, if it can meet a tight tolerance."""
        tableau = METHODS.get(given)
        return given if tableau and tableau.adaptive and tableau.order >= 4 else "tsit5"


IMPOSED: ContextVar[Imposed | None] = ContextVar("imposed", default=None)


@contextmanager
def imposing(imposed: Imposed | None) -> Iterator[None]:
    token = IMPOSED.set(imposed)
    try:
        yield
    finally:
        IMPOSED.reset(token)
