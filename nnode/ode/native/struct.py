"""C structures whose methods Numba compiles, so that Python and machine code share one memory layout."""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar, get_args

from nnode.ode.native.library import library

Reals = Annotated[Any, "real"]
"""A pointer to numbers of the dtype that the code was compiled for. Python sees an address."""
Doubles = Annotated[Any, "float64"]
Ints = Annotated[Any, "int64"]

S = TypeVar("S", bound="Struct")
F = TypeVar("F", bound=Callable[..., Any])


class Struct(ctypes.Structure):
    """Its fields are its annotations: `int`, `float`, a pointer above, or `Annotated[Any, OtherStruct]`."""


def struct(cls: type[S]) -> type[S]:
    kinds: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double}
    cls._fields_ = [(name, kinds.get(kind, ctypes.c_void_p)) for name, kind in cls.__annotations__.items()]
    return cls


def pointee(annotation: Any) -> Any:
    """A dtype's name or a `Struct`; the string "self" stands for the struct that holds the field."""
    return get_args(annotation)[1]


def entry(method: F) -> F:
    """Exports a method that takes nothing and returns an integer. Python calls its compiled form."""
    name = method.__name__

    @wraps(method)
    def call(self: Struct) -> int:
        return library(type(self))[name](ctypes.addressof(self))

    return call  # type: ignore[return-value]


def inlined(function: F) -> F:
    """Marks a plain function that compiled code calls too."""
    SHARED.append(function)
    return function


SHARED: list[Callable[..., Any]] = []
