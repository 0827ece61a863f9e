"""Compiled code, kept on disk. A process that finds it there loads it without importing Numba."""

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_DIGEST_BYTES = 32
_lock = threading.Lock()
_loaded: dict[tuple[type, str], dict[str, Any]] = {}
_mapped: list[object] = []


def cache_folder() -> Path:
    return Path(os.environ.get("NNODE_CACHE") or platformdirs.user_cache_dir("nnode"))


def entries(cls: type) -> dict[str, Callable[..., int]]:
    """The source of each method that `entry` exports."""
    return {name: method.__wrapped__ for name, method in vars(cls).items() if hasattr(method, "__wrapped__")}


def library(cls: type, real: str = "float64") -> dict[str, Any]:
    """The entries of a struct as C functions of its address, compiled for this dtype on first use."""
    if (cls, real) not in _loaded:
        with _lock:
            if (cls, real) not in _loaded:
                _loaded[cls, real] = _load(cls, real)
    return _loaded[cls, real]


@cache
def machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, reloc="pic", jit=True
    )


def _fingerprint(cls: Any) -> str:
    """Covers all that the code depends on, so an edit, an upgrade or another processor compiles afresh."""
    import llvmlite
    import llvmlite.binding as llvm

    root = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{llvmlite.__version__} {machine().triple} {llvm.get_host_cpu_name()}".encode())
    digest.update(llvm.get_host_cpu_features().flatten().encode())
    for pattern in ("native/*.py", *cls.SOURCES):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def _load(cls: type, real: str) -> dict[str, Any]:
    import llvmlite.binding as llvm

    path = cache_folder() / f"{cls.__name__.lower()}-{real}-{_fingerprint(cls)}.bin"
    code = _read(path) or _compile(cls, real, path)
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in entries(cls):
        builder.export_symbol(f"nnode_{name}")
    engine = llvm.create_lljit_compiler()
    symbols = builder.link(engine, "nnode")
    _mapped.append((engine, symbols))
    return {name: _SIGNATURE(symbols[f"nnode_{name}"]) for name in entries(cls)}


def _read(path: Path) -> bytes | None:
    """The stored code, unless it is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _compile(cls: Any, real: str, path: Path) -> bytes:
    print(f"nnode: compiling {cls.TITLE.format(real)}, once for this machine...", file=sys.stderr, flush=True)
    start = time.perf_counter()
    from nnode.ode.native.compiler import object_code

    code = object_code(cls, real)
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
