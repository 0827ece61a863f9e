"""A config from a file or a dict, with overrides, validated and traceable to its lines."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nnode.config import document
from nnode.config.base import expand_user
from nnode.config.document import KeyPath, dotted
from nnode.config.limits import MAX_BYTES, MAX_DEPTH
from nnode.config.messages import explain
from nnode.errors import ConfigError

ConfigSource = str | Path | Mapping[str, Any]

_ALTERNATIVES = {"train.steps": "epochs", "train.epochs": "steps"}
"""An override of one of these keys removes the other from the config, since only one may be set."""


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Return command-line arguments `key=value` as a dict, with each value read as YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise ConfigError(f"{argument!r} is not an override. Write key=value, as in train.lr=3e-4.")
        if key in overrides:
            raise ConfigError(f"{key} is overridden twice. Keep one.")
        # A lone separator or decimal mark is no YAML.
        overrides[key] = text if text in (",", "|") else document.parse(text, f"The override of {key}").data
    return overrides


def plain(value: Any, depth: int = 0) -> Any:
    """Return a copy of nested containers as dicts and lists, with NumPy's values as Python's."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"The config nests deeper than {MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return value.tolist() if type(value).__module__ == "numpy" else value


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of `value`, and of all in its nested settings, dicts and lists."""
    yield dotted(path), value
    if isinstance(value, BaseModel | dict | list):
        for name, item in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from walk(item, (*path, name))


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `walk` does, for the scalars alone."""
    return ((key, item) for key, item in walk(value) if not isinstance(item, BaseModel | dict | list))


def validated[Section: BaseModel](section: type[Section], data: Any, folder: Path | None = None) -> Section:
    """Return `data` as an instance of the settings class `section`, or raise a `ConfigError`.

    Paths in it are relative to `folder`, by default the working folder.
    """
    try:
        return section.model_validate(data, context={"folder": folder or Path()})
    except ValidationError as failure:
        raise explain(failure, section, data) from None


def within(key: str, *sections: str) -> bool:
    """Return whether the dotted `key` is one of the `sections`, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


class Draft:
    """A config before validation, from a YAML file or a dict.

    It remembers which values came from the file. That decides what a path is relative to, whether code needs
    `allow_code`, and which line an error names.

    Attributes:
        path: The file, or None for a dict.
        data: The config as nested dicts and lists, with any overrides applied.
        lines: The line in the file of each dotted key.
        overridden: The dotted keys that were overridden.
        searched: The dotted keys whose values a sweep chose.
    """

    def __init__(self, source: ConfigSource) -> None:
        if isinstance(source, str) and "\n" in source:
            raise ConfigError("A config is a path or a dict, and this is YAML text. Save it to a file first.")
        self.path = None if isinstance(source, Mapping) else Path(source)
        self.overridden: list[str] = []
        self.searched: list[str] = []
        if self.path is None:
            data, self.lines = plain(source), {}
        else:
            try:
                with self.path.open("rb") as file:
                    read = document.parse(file.read(MAX_BYTES + 1), str(self.path))
            except OSError as error:
                raise ConfigError(f"The config {self.path} cannot be read: {error.strerror}.") from None
            data, self.lines = read.data, read.lines
        if not isinstance(data, dict):
            raise ConfigError(f"{self.path} is not a config. It needs keys such as task, data and model.")
        # A section whose lines are all commented out is not a mistake.
        self.data = {key: value for key, value in data.items() if value is not None}

    @property
    def folder(self) -> Path:
        """The folder to which the config's paths are relative."""
        return Path.cwd() if self.path is None else self.path.absolute().parent

    @property
    def name(self) -> str:
        """The start of the name of a new run folder: the file's stem, or the task."""
        task = self.data.get("task")
        return (
            self.path.stem if self.path else task if isinstance(task, str) and task.isidentifier() else "run"
        )

    def with_overrides(self, overrides: Mapping[str, Any] | None, *, searched: bool = False) -> Draft:
        """Return a copy with these values, by dotted key. They count as not from the file.

        With `searched`, they are a sweep's choices, and count as coming from where `sweep.space` does.
        """
        draft, overrides = copy.copy(self), overrides or {}
        draft.data = plain(self.data)
        if searched:
            draft.searched = list(overrides)
        else:
            draft.overridden = [*self.overridden, *overrides]
        for key, value in overrides.items():
            parent, name = draft.place(key)
            parent[name] = plain(value)
            if key in _ALTERNATIVES and f"train.{_ALTERNATIVES[key]}" not in overrides:
                parent.pop(_ALTERNATIVES[key], None)
        return draft

    def place(self, key: str) -> tuple[Any, Any]:
        """Return the container of the dotted `key`, created if need be, and the key's name or index in it."""
        parent: Any = self.data
        # The keys of a search space hold dots themselves.
        parts = key.split(".", 2 if within(key, "sweep.space") else -1)
        if len(parts) > MAX_DEPTH:
            raise ConfigError(f"An override nests deeper than {MAX_DEPTH} levels.")
        for index, part in enumerate(parts):
            name: Any = part
            if isinstance(parent, list) and part in map(str, range(len(parent))):
                name = int(part)
            elif not isinstance(parent, dict):
                section = ".".join(parts[:index])
                raise ConfigError(
                    f"{key} cannot be set, as {section} has no part {part}. Set {section} whole."
                )
            if index == len(parts) - 1:
                break
            if isinstance(parent, dict) and parent.get(name) is None:
                parent[name] = {}
            parent = parent[name]
        return parent, name

    def _origin(self, key: str) -> str:
        """Return the dotted key under which the user wrote the value of `key`: its own, or a sweep's."""
        return next((f"sweep.space.{other}" for other in self.searched if within(key, other)), key)

    def from_file(self, key: str) -> bool:
        """Return whether the value of `key` came from a file, and not from a dict or an override."""
        key = self._origin(key)
        return self.path is not None and not within(key, *self.overridden)

    def validate[Section: BaseModel](self, section: type[Section]) -> Section:
        """Return the config as the settings class `section`, with absolute paths."""
        config = validated(section, self.data, self.folder)
        if self.path is None:
            return config
        # A path in an override is relative to the shell, not to the config.
        moved = [key for key, value in leaves(config) if isinstance(value, Path) and not self.from_file(key)]
        for key in moved:
            parent, name = self.place(key)
            parent[name] = expand_user(parent[name]).absolute()
        return validated(section, self.data, self.folder) if moved else config

    def where(self, key: str) -> str:
        """Return the start of a message about `key`: its file and line, or those of the section around it."""
        key = self._origin(key)
        if not self.from_file(key) or (
            key not in self.lines and any(within(other, key) for other in self.overridden)
        ):
            return "" if self.path is None else "In an override: "
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{self.path}, line {self.lines[key]}: " if key else f"{self.path}: "

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Put the file and line before the message of any `ConfigError` that has a key."""
        try:
            yield
        except ConfigError as error:
            if error.key is not None and not str(error).startswith(where := self.where(error.key)):
                error.args = (f"{where}{error}",)
            raise
