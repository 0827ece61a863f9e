"""Writing files atomically, and detecting damage when they are read."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor


def write(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically, so that a kill or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)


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


def _checksum(tensors: dict[str, Tensor], state: Any) -> str:
    import torch

    digest = hashlib.sha256(json.dumps(state).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], state: Any = None) -> None:
    """Write a safetensors file, whose metadata holds `state` as JSON and a checksum of everything."""
    import torch
    from safetensors.torch import save

    own = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, t in tensors.items()
    }
    write(path, save(own, {"nnode": json.dumps({"sha256": _checksum(own, state), "state": state})}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the state that `write_tensors` wrote, after verifying the checksum."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            about = json.loads(file.metadata()["nnode"])
        whole = about["sha256"] == _checksum(tensors, about["state"])
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"{path} is missing or damaged: {error}.") from error
    if not whole:
        raise RunError(f"{path} is damaged: its checksum does not match.")
    return tensors, about["state"]
