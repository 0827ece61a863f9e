"""The hashes in run.json, which show that a run's config and model files are the ones that it wrote.

They guard against mistakes, such as an edited config or a file copied from another run. They are no
signature: whoever can change a file can change run.json too.
"""

import hashlib
import json
from typing import Any

from nnode.config.loading import leaves, walk, within
from nnode.config.run import RunConfig
from nnode.errors import RunError
from nnode.runs.configs import as_data, changeable
from nnode.runs.folder import RunFolder


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _settings_hash(data: dict[str, Any], config: RunConfig) -> str:
    """Return a SHA-256 over those settings in `data`, a stored config, that may not change on resume."""
    free = changeable(config)
    fixed = {key: value for key, value in leaves(data) if not within(key, *free)}
    # A section that is null is written, but not read back.
    return _sha256({key: fixed[key] for key in sorted(fixed) if fixed[key] is not None})


def _key_orders(value: Any) -> dict[str, list[str]]:
    """Return the own keys of each dict that has several, by its dotted key. A settings object is no dict."""
    return {
        key: list(map(str, item)) for key, item in walk(value) if isinstance(item, dict) and len(item) > 1
    }


def config_entries(config: RunConfig) -> dict[str, Any]:
    """Return the entries of run.json against which `check_config` checks.

    The hash ignores the order of keys. That is right for a section's settings, but not for a mapping of the
    user's own names: the order of `problem.domain` is that of the network's inputs.
    """
    return {
        "settings_hash": _settings_hash(as_data(config), config),
        "key_order": _key_orders(config.model_copy(update={"sweep": None})),
    }


def origin(config: RunConfig, data_hash: str) -> str:
    """Return a SHA-256 over all settings and the data with which a run begins. Checkpoints hold it too."""
    return _sha256([as_data(config), data_hash])


def check_checkpoint(folder: RunFolder, about: dict[str, Any], state: dict[str, Any]) -> None:
    """Raise a `RunError` if the checkpoint with this `state` has another `origin` than `about`."""
    if state.get("origin") != about.get("origin"):
        raise RunError(
            f"{folder.checkpoint} and {folder.about.name} belong to different runs. "
            "Restore the one that was replaced."
        )


def check_config(folder: RunFolder, about: dict[str, Any], data: dict[str, Any], config: RunConfig) -> None:
    """Raise a `RunError` if config.yaml was edited in a way that a resume would not allow.

    `about` is the contents of run.json. `data` is those of config.yaml, and `config` the same, validated.
    """
    orders = _key_orders(data)
    moved = [key for key, order in about.get("key_order", {}).items() if orders.get(key, order) != order]
    if moved or _settings_hash(data, config) != about.get("settings_hash"):
        detail = f": {moved[0]} had the keys {', '.join(about['key_order'][moved[0]])}" if moved else ""
        raise RunError(
            f"{folder.config} was edited since the run began{detail}. "
            "Restore it, or train a new run from the edited file."
        )


def model_hashes(fitted: dict[str, Any], weights_checksum: str) -> dict[str, str]:
    """Return `model_hashes` of run.json, given model.json as parsed and the checksum of the weights.

    Parsed JSON is hashed, so that a copy with other line endings, as git makes on Windows, is the same.
    """
    return {"model.json": _sha256(fitted), "model.safetensors": weights_checksum}


def check_model(folder: RunFolder, about: dict[str, Any], found: dict[str, str]) -> None:
    """Raise a `RunError` unless the `model_hashes` that were `found` are those in `about`, if it has any."""
    for name, expected in about.get("model_hashes", {}).items():
        if found.get(name) != expected:
            advice = "Restore it." if about["status"] == "finished" else "Finish the run with nnode resume."
            raise RunError(
                f"{folder.path / name} is not the file that {folder.about.name} describes. "
                f"Was it edited, or copied from another run? {advice}"
            )
