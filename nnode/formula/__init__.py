"""The one formula language: parsed without `eval`, and evaluated against the caller's table of functions."""

from nnode.formula.functions import elementwise
from nnode.formula.parser import parse
from nnode.formula.program import Formula, Function

__all__ = ["Formula", "Function", "elementwise", "parse"]
