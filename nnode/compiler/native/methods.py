"""Compiles the methods of a struct, and the functions that they call, from Python source to LLVM.

The same source also runs as plain Python, which is how one stepping loop serves two executors. The subset is:

- Values are 64-bit integers, floats, booleans and pointers. A variable keeps the type of its first value.
- Statements are assignments, `if`, `while`, `for` over a `range`, `break`, `continue` and `return`.
- Expressions are arithmetic, comparisons, `and`, `or`, `not`, conditionals, fields, indexing and calls.
  `//` and `%` are for operands that are not negative. Adding an integer to a pointer counts elements.
- A global name stands for the value that it has when the code is compiled.
- A function is compiled once for each combination of argument types, so parameter annotations are ignored.
  An argument may be another function. A result has the annotated type, or else that of the first `return`.

Nothing allocates or raises. A float division by zero gives infinity, where Python would raise.
"""

import ast
import builtins
import inspect
import math
import textwrap
from collections.abc import Callable
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from nnode.compiler.native import struct as language
from nnode.compiler.native.struct import Struct, fields, pointee
from nnode.compiler.native.vectors import define_kernel, is_kernel

_INT = ir.IntType(64)
_BOOL = ir.IntType(1)
_DOUBLE = ir.DoubleType()
_POINTER = ir.IntType(8).as_pointer()
_NUMBERS = ("bool", "int64", "real", "float64")
"""In the order of promotion."""
_ANNOTATED = {int: "int64", float: "float64", bool: "bool", None: None}
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_INTEGRAL = {ast.FloorDiv: "sdiv", ast.Mod: "srem", ast.BitAnd: "and_", ast.BitOr: "or_"}
_INTEGRAL |= {ast.LShift: "shl", ast.RShift: "ashr"}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_MATHEMATICS = {math.sqrt: "sqrt", math.exp: "exp", math.log: "log"}


@dataclass(frozen=True)
class _To:
    """The type of a pointer to numbers or to structs."""

    target: Any


@dataclass(frozen=True)
class _Typed:
    """A value that is only known at run time. Anything else in an expression is a Python constant."""

    value: Any
    kind: Any


def _kind(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return _To(annotation)
    return _To(pointee(annotation)) if pointee(annotation) else _ANNOTATED.get(annotation, Any)


def _typed(x: Any) -> _Typed:
    if isinstance(x, _Typed):
        return x
    if isinstance(x, bool):
        return _Typed(_BOOL(x), "bool")
    return _Typed(_INT(x), "int64") if isinstance(x, int) else _Typed(_DOUBLE(float(x)), "float64")


def _is_number(x: Any) -> bool:
    return isinstance(x, _Typed | int | float)


def _common_kind(a: Any, b: Any) -> Any:
    """The type in which two operands meet. As in torch, a Python float does not widen a float32."""
    kinds = [_typed(x).kind for x in (a, b)]
    if isinstance(kinds[0], _To):
        return kinds[0]
    if "real" in kinds and not (isinstance(a, _Typed) and isinstance(b, _Typed)):
        return "real"
    return max(kinds, key=_NUMBERS.index)


class Unit:
    """One LLVM module under construction, for one dtype of `Reals`."""

    def __init__(self, dtype: str) -> None:
        self.module, self.dtype = ir.Module(), dtype
        self._compiled: dict[Any, tuple[ir.Function, Any]] = {}

    def llvm_type(self, kind: Any) -> Any:
        real = ir.FloatType() if self.dtype == "float32" else _DOUBLE
        types = {"bool": _BOOL, "int64": _INT, "float64": _DOUBLE, "real": real, None: ir.VoidType()}
        return types.get(kind, _POINTER)

    def export(self, name: str, method: Callable[..., Any], cls: type[Struct]) -> None:
        """Define the C function `name`, which takes the struct's address and the method's arguments."""
        hints = dict(method.__annotations__)
        result = "float64" if hints.pop("return") is float else "int64"
        kinds = (_To(cls), *map(_kind, hints.values()))
        shape = ir.FunctionType(self.llvm_type(result), list(map(self.llvm_type, kinds)))
        body = _Function(self, ir.Function(self.module, shape, name), {}, result)
        value = body.invoke(method, list(map(_Typed, body.function.args, kinds, strict=True)))
        body.builder.ret(body.convert(0 if value is None else value, result))

    def specialise(self, function: Callable[..., Any], signature: tuple[Any, ...]) -> tuple[ir.Function, Any]:
        """The compiled function and the type of its result. `signature` holds types, and functions."""
        if (function, signature) not in self._compiled:
            tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
            result = _kind(function.__annotations__.get("return", Any))
            if result is Any:  # a trial run in a module of its own finds the type
                result = Unit(self.dtype)._define(function, tree, signature, Any).result
            self._compiled[function, signature] = (
                self._define(function, tree, signature, result).function,
                result,
            )
        return self._compiled[function, signature]

    def _define(self, function: Any, tree: Any, signature: tuple[Any, ...], result: Any) -> _Function:
        kinds = [kind for kind in signature if not callable(kind)]
        shape = ir.FunctionType(self.llvm_type(result), list(map(self.llvm_type, kinds)))
        defined = ir.Function(self.module, shape, self.module.get_unique_name(function.__qualname__))
        defined.linkage = "internal"
        body = _Function(self, defined, function.__globals__, result)
        values = iter(defined.args)
        for parameter, kind in zip(tree.args.args, signature, strict=True):
            if callable(kind):
                body.constants[parameter.arg] = kind
            else:
                body.assign(ast.Name(parameter.arg), _Typed(next(values), kind))
        try:
            body.run(tree.body)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            error.add_note(f"While compiling {function.__qualname__}: {body.statement}")
            raise
        if not body.builder.block.is_terminated:
            body.builder.ret_void() if result is None else body.builder.unreachable()
        return body


class _Function:
    """Emits one function. A method named after a class of `ast` compiles a node of that class."""

    def __init__(self, unit: Unit, function: ir.Function, scope: dict[str, Any], result: Any) -> None:
        self.unit = unit
        self.function = function
        self.result = result
        self.statement = ""
        self.constants = vars(builtins) | scope
        self.variables: dict[str, _Typed] = {}
        self.loops: list[tuple[Any, Any]] = []
        """For each enclosing loop, the blocks that `continue` and `break` go to."""
        self.allocations = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.allocations.position_before(self.allocations.branch(self.builder.block))

    def __call__(self, node: ast.AST) -> Any:
        return getattr(self, type(node).__name__)(node)

    # Types and memory.

    def convert(self, x: Any, kind: Any) -> Any:
        x = _typed(x)
        b = self.builder
        target = self.unit.llvm_type(kind)
        if x.value.type == target:
            return x.value
        if isinstance(x.kind, _To):
            return self.convert(_Typed(b.ptrtoint(x.value, _INT), "int64"), kind)
        if kind == "bool":
            return self.compare("!=", x, 0).value
        if x.kind == "bool":
            return self.convert(_Typed(b.zext(x.value, _INT), "int64"), kind)
        if x.kind == "int64":
            return (b.inttoptr if isinstance(kind, _To) else b.sitofp)(x.value, target)
        return (b.fptosi if kind == "int64" else b.fpext if target == _DOUBLE else b.fptrunc)(x.value, target)

    def offset(self, pointer: _Typed, count: Any) -> _Typed:
        target, real = pointer.kind.target, 4 if self.unit.dtype == "float32" else 8
        size = sizeof(target) if isinstance(target, type) else real if target == "real" else 8
        distance = self.builder.mul(self.convert(count, "int64"), _INT(size), flags=["nsw"])
        return _Typed(self.builder.gep(pointer.value, [distance]), pointer.kind)

    def place(self, node: Any, owner: Any) -> _Typed:
        """The address of a field or an element of `owner`, with the type of what is stored there."""
        if isinstance(node, ast.Attribute):
            cls = owner.kind.target
            address = self.builder.gep(owner.value, [_INT(getattr(cls, node.attr).offset)])
            kind = _kind(fields(cls)[node.attr])
        else:
            address = self.offset(owner, self(node.slice)).value
            kind = owner.kind.target
        return _Typed(self.builder.bitcast(address, self.unit.llvm_type(kind).as_pointer()), kind)

    def load(self, place: _Typed) -> _Typed:
        return _Typed(self.builder.load(place.value), place.kind)

    def assign(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for each, part in zip(target.elts, value, strict=True):
                self.assign(each, part)
            return
        kind = _typed(value).kind
        if isinstance(target, ast.Name) and target.id not in self.variables:
            self.variables[target.id] = _Typed(self.allocations.alloca(self.unit.llvm_type(kind)), kind)
        is_name = isinstance(target, ast.Name)
        place = self.variables[target.id] if is_name else self.place(target, self(target.value))
        if place.kind in ("bool", "int64") and kind in ("real", "float64"):
            raise TypeError("A float would be truncated.")
        self.builder.store(self.convert(value, place.kind), place.value)

    # Statements.

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement = ast.unparse(statement).partition("\n")[0]
            self(statement)

    def jump(self, block: Any) -> None:
        if not self.builder.block.is_terminated:
            self.builder.branch(block)

    def blocks(self, count: int) -> list[Any]:
        return [self.builder.append_basic_block() for _ in range(count)]

    def Expr(self, node: ast.Expr) -> None:
        self(node.value)

    def Pass(self, node: ast.Pass) -> None:
        pass

    def Assign(self, node: ast.Assign) -> None:
        value = self(node.value)
        for target in node.targets:
            self.assign(target, value)

    def AugAssign(self, node: ast.AugAssign) -> None:
        self.assign(node.target, self.arithmetic(node.op, self(node.target), self(node.value)))

    def Return(self, node: ast.Return) -> None:
        if node.value is None:
            self.builder.ret_void()
            return
        value = self(node.value)
        self.result = _typed(value).kind if self.result is Any else self.result
        self.builder.ret(self.convert(value, self.result))

    def If(self, node: ast.If) -> None:
        yes, no, after = self.blocks(3)
        self.builder.cbranch(self.convert(self(node.test), "bool"), yes, no)
        for block, statements in ((yes, node.body), (no, node.orelse)):
            self.builder.position_at_end(block)
            self.run(statements)
            self.jump(after)
        self.builder.position_at_end(after)

    def loop(self, test: Callable[[], Any], statements: list[ast.stmt], step: Callable[[], Any]) -> None:
        head, body, latch, after = self.blocks(4)
        self.jump(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(self.convert(test(), "bool"), body, after)
        self.builder.position_at_end(body)
        self.loops.append((latch, after))
        self.run(statements)
        self.loops.pop()
        self.jump(latch)
        self.builder.position_at_end(latch)
        step()
        self.jump(head)
        self.builder.position_at_end(after)

    def While(self, node: ast.While) -> None:
        self.loop(lambda: self(node.test), node.body, lambda: None)

    def For(self, node: Any) -> None:
        bounds = [self(x) for x in node.iter.args]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        self.assign(node.target, _Typed(self.convert(start, "int64"), "int64"))
        self.loop(
            lambda: self.compare(">" if step == -1 else "<", self(node.target), stop),
            node.body,
            lambda: self.assign(node.target, self.arithmetic(ast.Add(), self(node.target), step)),
        )

    def Continue(self, node: ast.Continue) -> None:
        self.jump(self.loops[-1][0])

    def Break(self, node: ast.Break) -> None:
        self.jump(self.loops[-1][1])

    # Expressions.

    def Constant(self, node: ast.Constant) -> Any:
        return node.value

    def Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self, node.elts))

    def Name(self, node: ast.Name) -> Any:
        return self.load(self.variables[node.id]) if node.id in self.variables else self.constants[node.id]

    def Attribute(self, node: ast.Attribute) -> Any:
        owner = self(node.value)
        if not isinstance(owner, _Typed):
            return getattr(owner, node.attr)
        if node.attr in fields(owner.kind.target):
            return self.load(self.place(node, owner))
        return getattr(owner.kind.target, node.attr), owner

    def Subscript(self, node: ast.Subscript) -> _Typed:
        owner = self(node.value)
        if isinstance(owner.kind.target, type):
            return self.offset(owner, self(node.slice))
        return self.load(self.place(node, owner))

    def UnaryOp(self, node: ast.UnaryOp) -> Any:
        x = self(node.operand)
        if isinstance(node.op, ast.Not):
            return _Typed(self.builder.not_(self.convert(x, "bool")), "bool")
        return self.arithmetic(ast.Mult(), x, -1) if isinstance(x, _Typed) else -x

    def BinOp(self, node: ast.BinOp) -> _Typed:
        return self.arithmetic(node.op, self(node.left), self(node.right))

    def arithmetic(self, op: Any, a: Any, b: Any) -> _Typed:
        kind = _common_kind(a, b)
        if isinstance(kind, _To) and isinstance(op, ast.Add):
            return self.offset(a, b)
        if isinstance(op, ast.Pow) and type(a) is type(b) is int:
            return _typed(a**b)
        if isinstance(op, ast.Pow):
            return self.intrinsic("pow", a, b)
        if kind in ("bool", "int64") and not isinstance(op, ast.Div):
            bitwise = isinstance(op, ast.BitAnd | ast.BitOr)
            kind = kind if bitwise else "int64"
            name = (_ARITHMETIC | _INTEGRAL)[type(op)]
        else:
            kind = kind if kind == "real" else "float64"
            name = "f" + _ARITHMETIC[type(op)]
        return _Typed(getattr(self.builder, name)(self.convert(a, kind), self.convert(b, kind)), kind)

    def intrinsic(self, name: str, *operands: Any) -> _Typed:
        kind = "real" if _typed(operands[0]).kind == "real" else "float64"
        real = self.unit.llvm_type(kind)
        shape = ir.FunctionType(real, [real] * len(operands))
        function = self.unit.module.declare_intrinsic(f"llvm.{name}", [real], shape)
        return _Typed(self.builder.call(function, [self.convert(x, kind) for x in operands]), kind)

    def compare(self, symbol: str, a: Any, b: Any) -> _Typed:
        kind, builder = _common_kind(a, b), self.builder
        emit = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        if kind not in ("real", "float64"):
            kind, emit = "int64", builder.icmp_signed
        return _Typed(emit(symbol, self.convert(a, kind), self.convert(b, kind)), "bool")

    def Compare(self, node: ast.Compare) -> _Typed:
        values = [self(x) for x in (node.left, *node.comparators)]
        result = _typed(True)
        for op, a, b in zip(node.ops, values, values[1:], strict=False):
            result = self.arithmetic(ast.BitAnd(), result, self.compare(_COMPARISONS[type(op)], a, b))
        return result

    def choose(self, test: Any, *branches: Callable[[], Any]) -> _Typed:
        """Evaluate the first branch if the test holds, and else the second."""
        *starts, after = self.blocks(3)
        self.builder.cbranch(self.convert(test, "bool"), *starts)
        values, ends, incoming = [], [], []
        for start, branch in zip(starts, branches, strict=True):
            self.builder.position_at_end(start)
            values.append(branch())
            ends.append(self.builder.block)
        kind = _common_kind(*values)
        for value, end in zip(values, ends, strict=True):
            self.builder.position_at_end(end)
            incoming.append(self.convert(value, kind))
            self.jump(after)
        self.builder.position_at_end(after)
        phi = self.builder.phi(self.unit.llvm_type(kind))
        for value, end in zip(incoming, ends, strict=True):
            phi.add_incoming(value, end)
        return _Typed(phi, kind)

    def IfExp(self, node: ast.IfExp) -> _Typed:
        return self.choose(self(node.test), lambda: self(node.body), lambda: self(node.orelse))

    def BoolOp(self, node: ast.BoolOp) -> Any:
        first = self(node.values[0])
        if len(node.values) == 1:
            return first
        if isinstance(_typed(first).kind, _To):
            first = _Typed(self.convert(first, "bool"), "bool")
        branches = [lambda: first, lambda: self.BoolOp(ast.BoolOp(node.op, node.values[1:]))]
        return self.choose(first, *(branches if isinstance(node.op, ast.Or) else branches[::-1]))

    def Call(self, node: ast.Call) -> Any:
        function = self(node.func)
        arguments = list(map(self, node.args))
        if isinstance(function, tuple):  # a method, and the struct that it is called on
            function, *arguments = *function, *arguments
        if function in _MATHEMATICS:
            return self.intrinsic(_MATHEMATICS[function], *arguments)
        if function.__module__ in ("builtins", "math", language.__name__):
            return getattr(self, f"builtin_{function.__name__}")(*arguments)
        return self.invoke(getattr(function, "scalar_form", function), arguments)

    def invoke(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        if function in (min, max):
            return getattr(self, f"builtin_{function.__name__}")(*arguments)
        if is_kernel(function):
            defined = define_kernel(self.unit.module, function, self.unit.dtype)
            values = [
                self.builder.bitcast(x.value, parameter.type)
                if isinstance(x.kind, _To)
                else self.convert(x, "int64")
                for x, parameter in zip(map(_typed, arguments), defined.args, strict=True)
            ]
            return _Typed(self.builder.call(defined, values), "int64")
        signature = tuple(_typed(x).kind if _is_number(x) else x for x in arguments)
        defined, result = self.unit.specialise(function, signature)
        value = self.builder.call(defined, [_typed(x).value for x in arguments if _is_number(x)])
        return None if result is None else _Typed(value, result)

    # Python's own functions, and those of `struct`.

    def builtin_max(self, first: Any, *others: Any, symbol: str = ">") -> Any:
        """As in Python, a comparison with NaN keeps the earlier operand."""
        for other in others:
            kind = _common_kind(first, other)
            wins = self.compare(symbol, other, first).value
            first = _Typed(self.builder.select(wins, *(self.convert(x, kind) for x in (other, first))), kind)
        return first

    def builtin_min(self, *operands: Any) -> Any:
        return self.builtin_max(*operands, symbol="<")

    def builtin_abs(self, x: Any) -> _Typed:
        return self.intrinsic("fabs", x)

    def builtin_int(self, x: Any) -> _Typed:
        return _Typed(self.convert(x, "int64"), "int64")

    def builtin_float(self, x: Any) -> _Typed:
        return _Typed(self.convert(x, "float64"), "float64")

    def builtin_real(self, x: Any) -> _Typed:
        return _Typed(self.convert(x, "real"), "real")

    def builtin_isnan(self, x: Any) -> _Typed:
        return self.compare("!=", x, x)

    def builtin_cast(self, value: Any, annotation: Any) -> _Typed:
        return _Typed(self.convert(value, _kind(annotation)), _kind(annotation))

    def builtin_call(self, address: Any, *arguments: Any) -> _Typed:
        shape = ir.FunctionType(_INT, [_INT] * len(arguments)).as_pointer()
        function = self.builder.inttoptr(self.convert(address, "int64"), shape)
        return _Typed(self.builder.call(function, [self.convert(x, "int64") for x in arguments]), "int64")

    def builtin_fetch_add(self, counter: Any, amount: Any) -> _Typed:
        address = self.builder.bitcast(counter.value, _INT.as_pointer())
        return _Typed(
            self.builder.atomic_rmw("add", address, self.convert(amount, "int64"), "seq_cst"), "int64"
        )

    def builtin_copy_bytes(self, target: Any, source: Any, size: Any) -> None:
        move = self.unit.module.declare_intrinsic("llvm.memmove", [_POINTER, _POINTER, _INT])
        addresses = [self.convert(x, _To("int64")) for x in (target, source)]
        self.builder.call(move, [*addresses, self.convert(size, "int64"), _BOOL(False)])

    def builtin_clear_bytes(self, target: Any, size: Any) -> None:
        fill = self.unit.module.declare_intrinsic("llvm.memset", [_POINTER, _INT])
        address = _To("int64")
        operands = [
            self.convert(target, address),
            ir.IntType(8)(0),
            self.convert(size, "int64"),
            _BOOL(False),
        ]
        self.builder.call(fill, operands)
