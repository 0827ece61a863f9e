"""C structures that Python and machine code share, with methods that `methods` compiles."""

import ctypes
from collections.abc import Callable
from functools import cache
from inspect import get_annotations, getmembers, isfunction
from typing import Annotated, Any, get_args, get_origin

Reals = Annotated[Any, "real"]
"""A pointer to numbers of the dtype that the code is compiled for. From Python, a pointer is an address."""
Doubles = Annotated[Any, "float64"]
Ints = Annotated[Any, "int64"]


class Struct(ctypes.Structure):
    """The base of a class that is decorated with `struct`."""


def struct[S: Struct](cls: type[S]) -> type[S]:
    """Make a field of 8 bytes from each annotation: `int`, `float` or a pointer.

    A pointer is `Reals`, `Doubles`, `Ints` or `Annotated[Any, OtherStruct]`. A subclass adds its fields to
    those of its base.
    """
    kinds: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double}
    cls._fields_ = [(name, kinds.get(kind, ctypes.c_void_p)) for name, kind in get_annotations(cls).items()]
    return cls


@cache
def fields(cls: type[Struct]) -> dict[str, Any]:
    """Each field's annotation, those of the bases included."""
    bases = [base for base in reversed(cls.__mro__) if issubclass(base, Struct)]
    return {name: kind for base in bases for name, kind in get_annotations(base).items()}


def pointee(annotation: Any) -> Any:
    """What a pointer points to: the name of a dtype, or a `Struct`. None if it is no pointer."""
    return get_args(annotation)[1] if get_origin(annotation) is Annotated else None


def entry[F: Callable[..., Any]](method: F) -> F:
    """Mark a method that Python calls. Beside `self` it takes `int` and `float`, and it returns a number."""
    method.is_entry = True  # type: ignore[attr-defined]
    return method


def entries(cls: type[Struct]) -> dict[str, Callable[..., Any]]:
    """The methods that are marked with `entry`, by name."""
    return {name: method for name, method in getmembers(cls, isfunction) if hasattr(method, "is_entry")}


@cache
def interpreted(cls: type[Struct]) -> type:
    """A plain Python class that runs the struct's methods without compiling them.

    Its fields start at zero, and hold any sequence in place of a pointer.
    """
    methods = dict(getmembers(cls, isfunction))
    return type(
        cls.__name__, (), {name: 0.0 if x is float else 0 for name, x in fields(cls).items()} | methods
    )


# The functions below exist in compiled code only.


def cast(value: Any, kind: Any) -> Any:
    """Convert between addresses and pointers. `kind` is `int`, a `Struct`, `Reals`, `Doubles` or `Ints`."""
    raise NotImplementedError("Only compiled code has pointers.")


def real(number: float) -> float:
    """The number in the dtype of `Reals`, so that arithmetic with those is not widened to float64."""
    raise NotImplementedError("Only compiled code has that dtype.")


def call(address: int, *arguments: Any) -> int:
    """Call the C function at `address` with integers and pointers."""
    raise NotImplementedError("Only compiled code calls C functions.")


def fetch_add(counter: Any, amount: int) -> int:
    """Atomically add to the integer that `counter` points to, and return its previous value."""
    raise NotImplementedError("Only compiled code has atomic operations.")


def copy_bytes(target: Any, source: Any, size: int) -> None:
    """C's `memmove`."""
    raise NotImplementedError("Only compiled code has pointers.")


def clear_bytes(target: Any, size: int) -> None:
    """Set `size` bytes to zero."""
    raise NotImplementedError("Only compiled code has pointers.")
