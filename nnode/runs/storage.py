"""Writing files atomically, and detecting damage when they are read."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from nnode.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `RunError` that names `path`. A full disk's error names no file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"{path} cannot be written: {error.strerror or error}.") from error


def write(path: Path, content: str | bytes) -> None:
    """Replace a file of a run or a sweep atomically, so that a kill or a full disk leaves the old one."""
    write_together({path: content})


def write_together(files: dict[Path, str | bytes]) -> None:
    """Replace files that describe each other. None is replaced until all are on the disk."""
    partial = {path: path.with_name(f".{path.name}.partial") for path in files}
    try:
        for path, content in files.items():
            with writing(path), partial[path].open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for path in files:
            with writing(path):
                partial[path].replace(path)
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces the user's file `out` only once it is whole.

    As with a plain write, a link is followed, the file keeps its permissions, and a read-only file is
    refused. If `out` is a pipe or a device, it is yielded itself.
    """
    with writing(out):
        if out.exists() and not out.is_file():
            yield out
            return
        out.parent.mkdir(parents=True, exist_ok=True)
        target = out.resolve()
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError("it is read-only")
        # A folder lets the file keep its name, from which pandas infers a compression.
        with TemporaryDirectory(".partial", ".", target.parent) as folder:
            partial = Path(folder, out.name)
            yield partial
            with partial.open("ab") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)


def finite(value: Any) -> Any:
    """Return nested `value` as plain data for JSON, with None in place of NaN and infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    """Return `value`, which may hold arrays, as indented JSON."""
    return json.dumps(value, indent=2, ensure_ascii=False, default=lambda array: array.tolist()) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or raise a `RunError`."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise RunError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise RunError(f"{path} is damaged: {error}.") from error
    if not isinstance(value, dict):
        raise RunError(f"{path} is damaged: it holds no JSON object.")
    return value


def checksum(tensors: dict[str, Tensor], state: Any = None) -> str:
    """Return a SHA-256 over contiguous CPU tensors, their names and the JSON value `state`."""
    import torch

    digest = hashlib.sha256(json.dumps(state).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def as_safetensors(tensors: dict[str, Tensor], state: Any = None) -> tuple[bytes, str]:
    """Return the contents of a safetensors file, and the `checksum` that its metadata holds with `state`."""
    import torch
    from safetensors.torch import save

    own = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, t in tensors.items()
    }
    digest = checksum(own, state)
    return save(own, {"nnode": json.dumps({"sha256": digest, "state": state})}), digest


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the state in a file from `as_safetensors`, after verifying the checksum."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            about = json.loads(file.metadata()["nnode"])
        whole = about["sha256"] == checksum(tensors, about["state"])
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"{path} is missing or damaged: {error}.") from error
    if not whole:
        raise RunError(f"{path} is damaged: its checksum does not match.")
    return tensors, about["state"]
