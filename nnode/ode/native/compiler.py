"""Teaches Numba about structs, pointers and kernels, and links what it compiles into one object file."""

# Numba's decorators change signatures in ways that its stubs do not show.
# mypy: disable-error-code="call-arg, override"

import inspect
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    overload,
    overload_method,
    register_jitable,
    register_model,
    type_callable,
)

from nnode.ode.native.library import entries, machine
from nnode.ode.native.struct import SHARED, Struct, pointee
from nnode.ode.native.vectors import KERNELS, kernel_module

# Nothing here allocates or raises, so the code needs neither Numba's runtime nor Python's.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_BYTES, _INT = ir.IntType(8).as_pointer(), ir.IntType(64)
_taught: set[object] = set()


class Reference(types.Type):
    """A pointer to a struct, or to the first of an array of them."""

    def __init__(self, cls: Any, real: str) -> None:
        self.cls, self.real = cls, real
        super().__init__(f"{cls.__name__}_{real}")

    def field(self, name: str) -> Any:
        kind = self.cls.__annotations__[name]
        if kind in (int, float):
            return types.int64 if kind is int else types.float64
        target = self.cls if pointee(kind) == "self" else pointee(kind)
        if isinstance(target, str):
            return types.CPointer(getattr(types, self.real if target == "real" else target))
        return Reference(target, self.real)


_POINTERS = (Reference, types.CPointer)
register_model(Reference)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> Any:
        return reference.field(name) if name in reference.cls.__annotations__ else None


def _slot(context: Any, builder: Any, reference: Reference, value: Any, name: str) -> Any:
    address = builder.gep(value, [_INT(getattr(reference.cls, name).offset)])
    return builder.bitcast(address, context.get_value_type(reference.field(name)).as_pointer())


@lower_getattr_generic(Reference)
def _get(context: Any, builder: Any, reference: Reference, value: Any, name: str) -> Any:
    return builder.load(_slot(context, builder, reference, value, name))


@lower_setattr_generic(Reference)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    reference, given = signature.args
    value = context.cast(builder, values[1], given, reference.field(name))
    builder.store(value, _slot(context, builder, reference, values[0], name))


@intrinsic
def _offset(_: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = 8 * len(pointer.cls._fields_) if isinstance(pointer, Reference) else 1
        return builder.gep(values[0], [builder.mul(values[1], _INT(size))])

    return pointer(pointer, types.int64), emit


@intrinsic
def _cast(_: Any, value: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(value, _POINTERS) else builder.inttoptr
        return convert(values[0], values[1].type)

    return like(value, like), emit


@intrinsic
def _is_set(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda _, builder, __, values: cgutils.is_not_null(builder, values[0])


overload(operator.add)(lambda a, b: (lambda a, b: _offset(a, b)) if isinstance(a, _POINTERS) else None)
overload(operator.getitem)(lambda a, b: (lambda a, b: _offset(a, b)) if isinstance(a, Reference) else None)
overload(bool)(lambda a: (lambda a: _is_set(a)) if isinstance(a, _POINTERS) else None)


def _teach_method(method: Callable[..., Any], cls: type) -> None:
    assert method.__name__ not in _taught, "Numba finds a method by its name alone, whatever the struct."
    _taught.add(method.__name__)

    @wraps(method)
    def choose(reference: Reference, *_: Any) -> Any:
        return method if reference.cls is cls else None

    overload_method(Reference, method.__name__, jit_options=_OPTIONS)(choose)


def _teach_struct(cls: type) -> None:
    if cls not in _taught:
        _taught.add(cls)
        for method in (vars(cls) | entries(cls)).values():
            if inspect.isfunction(method):
                _teach_method(method, cls)
        for kind in cls.__annotations__.values():
            if kind not in (int, float) and not isinstance(pointee(kind), str):
                _teach_struct(pointee(kind))


def _teach_kernel(kernel: Callable[..., Any]) -> None:
    """A call of a kernel becomes a call of the function that `kernel_module` defines under its name."""
    symbol = f"kernel_{kernel.__name__}"
    llvm.add_symbol(symbol, 1)  # Numba links its own copy of the caller, which never runs.

    def typer(*_: Any) -> Any:
        return types.int64

    parameters = list(inspect.signature(kernel).parameters.values())[1:]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    type_callable(kernel)(lambda _: typer)

    @lower_builtin(kernel, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        passed = [
            builder.bitcast(value, _BYTES)
            if isinstance(kind, _POINTERS)
            else context.cast(builder, value, kind, types.int64)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        shape = ir.FunctionType(_INT, [value.type for value in passed])
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, symbol), passed)


def _teach(cls: type) -> None:
    from nnode.ode.native.memory import cast

    if cast not in _taught:
        _taught.add(cast)
        overload(cast, strict=False)(lambda value, like: lambda value, like: _cast(value, like))
    for function in set(SHARED) - _taught:
        register_jitable(**_OPTIONS)(function)
    for kernel in set(KERNELS) - _taught:
        _teach_kernel(kernel)
    _taught.update(SHARED, KERNELS)
    _teach_struct(cls)


def object_code(cls: type[Struct], real: str) -> bytes:
    """An object file that exports `nnode_NAME(address)` for each entry of the struct."""
    _teach(cls)
    parts = []
    for name, method in entries(cls).items():
        compiled = numba.cfunc(types.int64(Reference(cls, real)), error_model="numpy")(method)
        parts.append(llvm.parse_assembly(compiled.inspect_llvm()))
        parts[-1].get_function(compiled.native_name).name = f"nnode_{name}"
    module, *others = parts
    for part in others:
        module.link_in(part)
    called = {function.name for function in module.functions}
    kernels = [kernel for kernel in KERNELS if f"kernel_{kernel.__name__}" in called]
    part = llvm.parse_assembly(str(kernel_module(kernels, real)))
    part.triple, part.data_layout = module.triple, module.data_layout
    module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("nnode_"):
            symbol.linkage = "internal"
        elif symbol.name.startswith(("numba_", "NRT_")):
            symbol.linkage = "external_weak"  # only paths that raise use these, and none is taken
    passes = llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine().emit_object(module)
