"""Validating a config against its task's settings, before torch is imported."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode import tasks
from nnode.config.base import IN_MEMORY, is_frame
from nnode.config.code import IMPORT_PATH, Code
from nnode.config.loading import Draft, leaves
from nnode.config.run import RunConfig
from nnode.errors import ConfigError, closest_name, did_you_mean

if TYPE_CHECKING:
    from nnode.contract import Task


RESUMABLE = tuple(
    f"train.{name}"
    for name in ("steps", "epochs", "lr", "patience", "checkpoint_every", "device", "callbacks")
)
"""The settings that may change when a run is resumed."""


def _require_allow_code(draft: Draft, key: str, code: Code, allow_code: bool) -> None:
    if draft.from_file(key) and not allow_code:
        message = f"{key} names the Python code {code}. If you trust it, pass --allow-code (allow_code=True)."
        raise ConfigError(message, key)


def task_class(task: Code | str) -> type[Task]:
    """Return the `Task` subclass with this built-in name or import path."""
    from nnode.contract import Task

    if isinstance(task, str):
        return tasks.task_class(task)
    found = task.load()
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ConfigError(f"{task} is not a subclass of nnode.Task.", "task")
    return found


def _config_class(draft: Draft, allow_code: bool) -> type[RunConfig]:
    """Return the settings class of the task that `draft` names. The user's own task is imported."""
    task = draft.data.get("task")
    if isinstance(task, str) and task in tasks.names():
        return tasks.config_class(task)
    if callable(task) or (isinstance(task, str) and IMPORT_PATH.fullmatch(task)):
        code = Code.of(task, draft.folder)
        _require_allow_code(draft, "task", code, allow_code)
        return task_class(code).Config
    problem = "is missing" if task is None else f"cannot be {str(task)[:50]!r}"
    raise ConfigError(f"task {problem}. {did_you_mean(task or '', tasks.names())}", "task")


def _fill_default_kind(draft: Draft, section: type[RunConfig]) -> None:
    """Give a `model` section without a `kind` that of the task's default model."""
    model, field = draft.data.get("model"), section.model_fields.get("model")
    kind = field and getattr(field.get_default(call_default_factory=True), "kind", None)
    if isinstance(model, dict) and kind:
        model.setdefault("kind", kind)


def validate(draft: Draft, allow_code: bool, trains: bool = True) -> RunConfig:
    """Return the validated settings of `draft`, for the task that it names.

    Code that a file names needs `allow_code`. With `trains=False`, as for prediction, the data files need not
    exist and callbacks need no permission.
    """
    with draft.locating():
        section = _config_class(draft, allow_code)
        _fill_default_kind(draft, section)
        config = draft.validate(section)
        for key, value in leaves(config):
            if isinstance(value, Code) and (trains or key.split(".")[:2] != ["train", "callbacks"]):
                _require_allow_code(draft, key, value, allow_code)
            elif trains:
                _check_source(key, value)
    return config


def _check_source(key: str, value: Any) -> None:
    """Raise a `ConfigError` if the setting `key` names a missing file, or a DataFrame that was not passed."""
    if isinstance(value, str) and value == IN_MEMORY:
        raise ConfigError(f"{key} was a DataFrame. Pass it again from Python, as {{{key!r}: frame}}.", key)
    if isinstance(value, Path) and not value.exists():
        beside = [path.name for path in value.parent.glob("*")]
        rule = "A path in a config is relative to the config, and one in an override to the shell."
        advice = did_you_mean(value.name, beside) if closest_name(value.name, beside) else rule
        raise ConfigError(f"{key} names {value}, which does not exist. {advice}", key)


def as_data(config: RunConfig) -> dict[str, Any]:
    """Return the config as plain data, with its sections in the order in which people write them."""
    data = config.model_dump(mode="json", by_alias=True, exclude={"sweep"})
    last = {key: data.pop(key) for key in ("train", "seed")}
    return data | last


def tables(config: RunConfig) -> dict[str, Any]:
    """Return the files and DataFrames that a config names, by dotted key."""
    return {
        key: value
        for key, value in leaves(config)
        if isinstance(value, Path) or is_frame(value) or (isinstance(value, str) and value == IN_MEMORY)
    }


def changeable(config: RunConfig) -> list[str]:
    """Return the dotted keys that may change on resume. A table's path may, as its contents are hashed."""
    return [*RESUMABLE, *tables(config)]
