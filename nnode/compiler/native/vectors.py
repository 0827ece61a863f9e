"""Explicit SIMD. A kernel is a Python function that runs once, on symbolic values, and leaves LLVM code.

LLVM vectorises a loop only if it is long and calls nothing, and the loops of a small function are neither.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

VECTOR_BYTES = 64
_INT, _INDEX = ir.IntType(64), ir.IntType(32)
_REALS = {4: ir.FloatType(), 8: ir.DoubleType()}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function(code, ...)` as a kernel. Compiled methods call it without `code`.

    Each further parameter is an `Integer`, a `Pointer` to reals or a `Table` of integers.
    """
    function.is_kernel = True  # type: ignore[attr-defined]
    return function


def is_kernel(function: Callable[..., Any]) -> bool:
    """Whether the function was marked with `kernel`."""
    return hasattr(function, "is_kernel")


class Value:
    """An integer, a real or a mask, or a vector of them. Python numbers combine with it."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.value = code, value
        self.element = getattr(value.type, "element", value.type)

    def like(self, other: Any) -> Any:
        """Return `other` as an LLVM operand. A Python number becomes a constant of this value's type."""
        if isinstance(other, Value):
            return other.value
        count = getattr(self.value.type, "count", None)
        return ir.Constant(self.value.type, [self.element(other)] * count if count else other)

    def _apply(self, integer: str, real: str, left: Any, right: Any) -> Value:
        builder, operands = self.code.builder, (self.like(left), self.like(right))
        if isinstance(self.element, ir.IntType):
            return Value(self.code, getattr(builder, integer)(*operands))
        return Value(self.code, getattr(builder, real)(*operands, flags=self.code.flags))

    def compare(self, name: str, other: Any) -> Value:
        builder = self.code.builder
        real = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
        emit = builder.icmp_signed if isinstance(self.element, ir.IntType) else real
        return Value(self.code, emit(_COMPARISONS[name], self.value, self.like(other)))

    def __add__(self, other: Any) -> Value:
        return self._apply("add", "fadd", self, other)

    def __sub__(self, other: Any) -> Value:
        return self._apply("sub", "fsub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self._apply("sub", "fsub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self._apply("mul", "fmul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return self._apply("sdiv", "fdiv", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self._apply("sdiv", "fdiv", other, self)

    def __and__(self, other: Any) -> Value:
        return self._apply("and_", "", self, other)

    def __or__(self, other: Any) -> Value:
        return self._apply("or_", "", self, other)

    def __lshift__(self, other: Any) -> Value:
        return self._apply("shl", "", self, other)

    def __rshift__(self, other: Any) -> Value:
        return self._apply("ashr", "", self, other)

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.value))

    def __abs__(self) -> Value:
        return self.call("fabs")

    def __lt__(self, other: Any) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Any) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Any) -> Value:
        return self.compare("gt", other)

    def __ge__(self, other: Any) -> Value:
        return self.compare("ge", other)

    __radd__, __rmul__ = __add__, __mul__

    def select(self, yes: Any, no: Any) -> Value:
        """Where this mask is set, `yes`. Two Python numbers give a vector of reals."""
        model = next((x for x in (yes, no) if isinstance(x, Value)), None) or self.code.constant(0)
        return Value(self.code, self.code.builder.select(self.value, model.like(yes), model.like(no)))

    def any(self) -> Value:
        bits = self.code.builder.bitcast(self.value, ir.IntType(self.code.lanes))
        return Value(self.code, bits).compare("ne", 0)

    def call(self, name: str, *others: Any) -> Value:
        """One of LLVM's own vector functions."""
        suffix = f"v{self.code.lanes}f{8 * self.code.size}"
        operands = [self.value, *map(self.like, others)]
        return Value(self.code, self.code.call(f"llvm.{name}.{suffix}", self.value.type, operands))

    def lanewise(self, name: str, *others: Value) -> Value:
        """A function of the C library, lane by lane."""
        code = self.code
        cells = [code.variable(value) for value in (self, *others)]
        for lane in code.loop(code.lanes):
            operands = [cell[lane].value for cell in cells]
            cells[0][lane] = Value(code, code.call(name + "f" * (code.size == 4), code.real, operands))
        return cells[0].load()

    def convert(self, how: str) -> Value:
        """Between vectors of reals and of integers as wide, by `bitcast`, `sitofp` or `fptosi`."""
        target = self.code.vector if isinstance(self.element, ir.IntType) else self.code.bits
        return Value(self.code, getattr(self.code.builder, how)(self.value, target))

    def rounded_to_float32(self) -> Value:
        """The nearest float32, in the vector's own dtype."""
        builder = self.code.builder
        single = builder.fptrunc(self.value, ir.VectorType(ir.FloatType(), self.code.lanes))
        return Value(self.code, builder.fpext(single, self.value.type))

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        mask = ir.Constant(ir.VectorType(_INDEX, len(order)), list(order))
        return Value(self.code, self.code.builder.shuffle_vector(self.value, other.value, mask))

    def broadcast(self) -> Value:
        """A scalar in every lane."""
        empty = ir.Constant(ir.VectorType(self.value.type, self.code.lanes), ir.Undefined)
        first = Value(self.code, self.code.builder.insert_element(empty, self.value, _INDEX(0)))
        return first.shuffle(first, [0] * self.code.lanes)


class Integer(Value):
    """The annotation of a kernel's integer parameter."""


class Pointer:
    """Reals in memory. Offsets count reals."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.value = code, value

    def __add__(self, offset: Any) -> Any:
        index = offset.value if isinstance(offset, Value) else _INT(offset)
        return type(self)(self.code, self.code.builder.gep(self.value, [index]))

    def __getitem__(self, offset: Any) -> Value:
        return Value(self.code, self.code.builder.load((self + offset).value))

    def __setitem__(self, offset: Any, scalar: Value) -> None:
        self.code.builder.store(scalar.value, (self + offset).value)

    def _wide(self, offset: Any) -> Any:
        return self.code.builder.bitcast((self + offset).value, self.code.vector.as_pointer())

    def load(self, offset: Any = 0) -> Value:
        return Value(self.code, self.code.builder.load(self._wide(offset), align=self.code.size))

    def store(self, offset: Any, vector: Value) -> None:
        self.code.builder.store(vector.value, self._wide(offset), align=self.code.size)


class Table(Pointer):
    """64-bit integers in memory."""

    def pointer(self, offset: Any) -> Pointer:
        """The entry at `offset`, taken as the address of reals."""
        return Pointer(self.code, self.code.builder.inttoptr(self[offset].value, self.code.real.as_pointer()))


class Code:
    """One function under construction.

    Args:
        function: The LLVM function, still empty.
        size: The bytes in a real: 4 or 8.
        lanes: The reals in a vector.
        contracts: Whether LLVM may fuse a product with a sum, which saves a rounding.
    """

    def __init__(self, function: Any, size: int, lanes: int, contracts: bool) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.real, self.size, self.lanes = _REALS[size], size, lanes
        self.flags = ["contract"] if contracts else []
        self.vector = ir.VectorType(self.real, self.lanes)
        self.bits = ir.VectorType(ir.IntType(8 * size), self.lanes)

    def constant(self, numbers: float | list[int]) -> Value:
        listed = numbers if isinstance(numbers, list) else [numbers] * self.lanes
        return Value(self, ir.Constant(self.vector, [self.real(float(number)) for number in listed]))

    def integer(self, number: int | Value) -> Value:
        return number if isinstance(number, Value) else Value(self, _INT(number))

    def call(self, name: str, result: Any, operands: list[Any]) -> Any:
        module = self.builder.module
        shape = ir.FunctionType(result, [value.type for value in operands])
        return self.builder.call(module.globals.get(name) or ir.Function(module, shape, name), operands)

    def stack(self, vectors: int) -> Pointer:
        """Room for so many vectors on the stack."""
        with self.builder.goto_block(self.builder.function.entry_basic_block):
            self.builder.position_at_start(self.builder.block)
            cells = self.builder.alloca(self.vector, None if vectors == 1 else vectors)
        return Pointer(self, self.builder.bitcast(cells, self.real.as_pointer()))

    def variable(self, vector: Value) -> Pointer:
        """A vector that loops can change. LLVM keeps it in a register."""
        pointer = self.stack(1)
        pointer.store(0, vector)
        return pointer

    def loop(self, stop: int | Value, step: int = 1, start: int | Value = 0) -> Iterator[Value]:
        """Use it as `range`: the body is traced once."""
        builder, before = self.builder, self.builder.block
        head, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        index = builder.phi(_INT)
        index.add_incoming(self.integer(start).value, before)
        builder.cbranch((Value(self, index) < stop).value, body, after)
        builder.position_at_end(body)
        yield Value(self, index)
        index.add_incoming((Value(self, index) + step).value, builder.block)
        builder.branch(head)
        builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.value):
            yield

    def cases(self, value: Value, numbers: Iterable[int]) -> Iterator[int]:
        """Traces the body once for each number, as the branch taken when `value` equals it."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(value.value, after)
        for number in numbers:
            block = self.builder.append_basic_block()
            switch.add_case(_INT(number), block)
            self.builder.position_at_end(block)
            yield number
            self.builder.branch(after)
        self.builder.position_at_end(after)


def define_kernel(module: ir.Module, function: Callable[..., Any], dtype: str) -> ir.Function:
    """Add a kernel to the module, unless it is there. It returns the integer that the kernel does, or 0."""
    name = f"kernel_{function.__name__}"
    if name not in module.globals:
        size = 4 if dtype == "float32" else 8
        types = {Integer: _INT, Pointer: _REALS[size].as_pointer(), Table: _INT.as_pointer()}
        kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()][1:]
        defined = ir.Function(module, ir.FunctionType(_INT, [types[kind] for kind in kinds]), name)
        defined.linkage = "internal"
        code = Code(defined, size, VECTOR_BYTES // size, contracts=True)
        result = function(code, *(kind(code, value) for kind, value in zip(kinds, defined.args, strict=True)))
        code.builder.ret(code.integer(0 if result is None else result).value)
    return module.globals[name]
