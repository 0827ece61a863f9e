"""Turns a struct's entry methods into C functions: compiles them once, keeps them on disk, and loads them.

Compiled code is an optimisation. On a host where it cannot be built or loaded, `load` warns once and returns
None, and callers run on torch.
"""

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import platformdirs

from nnode.compiler.native.struct import Struct, entries

_DIGEST_BYTES = 32
_C_TYPES: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double}
_RUNTIME = ("memcpy", "memmove", "memset", "pow", "exp", "log")
"""C functions that LLVM may call in place of an intrinsic."""

_lock = threading.Lock()
_loaded: dict[tuple[type, str], SimpleNamespace | None] = {}
_engines: list[object] = []
"""They own the memory of the loaded code."""
_failure: list[str] = []

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread compiled would inherit locks that nobody releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def cache_folder() -> Path:
    """Where compiled code is kept: `NNODE_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("NNODE_CACHE") or platformdirs.user_cache_dir("nnode"))


def load(cls: type[Struct], dtype: str = "float64") -> SimpleNamespace | None:
    """The entry methods of `cls` as functions of the struct's address, or None if this host cannot run them.

    Args:
        cls: A struct with the class attributes `TITLE`, for messages, and `SOURCES`, the folders beside the
            compiler's own that hold its source.
        dtype: "float32" or "float64" (default), the type of its `Reals`.

    The functions hold the GIL, and raise any Python exception that is set when they return.
    """
    if (cls, dtype) not in _loaded:
        with _lock:
            if (cls, dtype) not in _loaded:
                _loaded[cls, dtype] = None if _failure else _try_loading(cls, dtype)
    return _loaded[cls, dtype]


def _try_loading(cls: Any, dtype: str) -> SimpleNamespace | None:
    try:
        path = cache_folder() / f"{cls.__name__.lower()}-{dtype}-{_fingerprint(cls.SOURCES)}.bin"
        return _link(cls, _read(path) or _compile(cls, dtype, path))
    except Exception as error:  # llvmlite fails in many ways, from a missing library to a refused mapping
        _failure.append(f"{type(error).__name__}: {error}")
    message = (
        f"nnode cannot use compiled code on this machine, so it runs on torch, more slowly. {_failure[0]}"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None


def _target_machine() -> Any:
    """A new one each time, since an execution engine takes ownership of its own."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*host_processor(), opt=2, jit=True)


@cache
def host_processor() -> tuple[str, str]:
    """LLVM's name for this processor, and its features as in "+avx2,-avx512f"."""
    import llvmlite.binding as llvm

    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not tell their features
        return llvm.get_host_cpu_name(), ""


@cache
def _fingerprint(folders: tuple[Path, ...]) -> str:
    """Covers all that the code depends on, so an edit, an upgrade or another processor compiles afresh."""
    import llvmlite
    import llvmlite.binding as llvm

    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()} {host_processor()}".encode())
    compiler = Path(__file__).parents[1]
    for folder in (compiler / "native", *folders):
        for path in sorted(folder.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def _read(path: Path) -> bytes | None:
    """The stored code, unless it is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _compile(cls: Any, dtype: str, path: Path) -> bytes:
    """The names of the C functions that the code calls, as one line, and then its object file."""
    import llvmlite.binding as llvm

    from nnode.compiler.native.methods import Unit

    print(
        f"nnode: compiling {cls.TITLE.format(dtype)}, once for this machine...", file=sys.stderr, flush=True
    )
    start = time.perf_counter()
    unit = Unit(dtype)
    machine = _target_machine()
    for name, method in entries(cls).items():
        unit.export(f"nnode_{name}", method, cls)
    unit.module.triple = machine.triple
    unit.module.data_layout = str(machine.target_data)
    module = llvm.parse_assembly(str(unit.module))
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    imports = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    code = " ".join(imports).encode() + b"\n" + machine.emit_object(module)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(path)
        outcome = "."
    except OSError as error:
        outcome = f", but it cannot be kept ({error}). Set NNODE_CACHE to a writable folder."
    print(f"nnode: compiled in {time.perf_counter() - start:.0f} s{outcome}", file=sys.stderr, flush=True)
    return code


def _link(cls: type[Struct], code: bytes) -> SimpleNamespace:
    """Load an object file through MCJIT.

    On ARM, llvmlite gives MCJIT a memory manager that keeps an object's sections close enough together for
    their relocations. Its newer ORC interface has none, and crashes now and then.
    """
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    imports, _, object_file = code.partition(b"\n")
    # LLVM ends the process if it meets a symbol that it cannot resolve, so look first.
    if missing := [
        name for name in (*imports.decode().split(), *_RUNTIME) if not llvm.address_of_symbol(name)
    ]:
        raise OSError(f"The C library lacks {', '.join(missing)}.")
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    _engines.append(engine)
    functions = {}
    for name, method in entries(cls).items():
        hints = dict(method.__annotations__)
        result = _C_TYPES.get(hints.pop("return"), ctypes.c_int64)
        signature = ctypes.PYFUNCTYPE(result, ctypes.c_void_p, *(_C_TYPES[kind] for kind in hints.values()))
        if not (address := engine.get_function_address(f"nnode_{name}")):
            raise OSError(f"The compiled code lacks {name}.")
        functions[name] = signature(address)
    return SimpleNamespace(**functions)


def link_module(module: Any) -> Any:
    """Compile an `llvmlite.ir.Module` that calls no library, and return the engine that owns its code.

    Only the code generator's own optimisations run, and nothing is kept on disk.
    """
    import llvmlite.binding as llvm

    with _lock:
        machine = _target_machine()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
        engine.finalize_object()
    return engine


def address_of(function: Any) -> int:
    """The address of a ctypes function, which compiled code can pass to `call`."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
