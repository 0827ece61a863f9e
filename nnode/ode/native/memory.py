"""What compiled methods need of the C runtime. None of it can be called from Python."""

from typing import Any

from llvmlite import ir

from nnode.ode.native.vectors import Code, Integer, Pointer, Table, Value, kernel


def cast(value: Any, like: Any) -> Any:
    """An address or a pointer, as a pointer of the same type as `like`."""
    raise NotImplementedError("Only compiled code has pointers.")


@kernel
def allocate(code: Code, size: Integer) -> Value:
    address = code.call("malloc", code.real.as_pointer(), [size.value])
    return Value(code, code.builder.ptrtoint(address, size.value.type))


@kernel
def release(code: Code, block: Pointer) -> None:
    code.call("free", ir.VoidType(), [block.value])


@kernel
def copy_bytes(code: Code, target: Pointer, source: Pointer, size: Integer) -> None:
    code.call("memcpy", target.value.type, [target.value, source.value, size.value])


@kernel
def claim(code: Code, counter: Table) -> Value:
    """The counter's value, which rises by one. No two threads get the same."""
    return Value(code, code.builder.atomic_rmw("add", counter.value, code.integer(1).value, "monotonic"))
