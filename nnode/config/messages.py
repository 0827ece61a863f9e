"""One clear sentence from pydantic's list of validation errors."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nnode.config.document import KeyPath, dotted
from nnode.errors import ConfigError, closest_name, did_you_mean

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "model_attributes_type": "a mapping of keys to values",
}
_COUNTERPARTS = {"target": "outputs", "outputs": "target", "features": "inputs", "inputs": "features"}
"""Keys that mean the same in different tasks. One is suggested where a task has only the other."""


class UnknownSetting(ConfigError):
    """A key that its section does not have."""


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the settings classes that a field's type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    elif get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from sections_in(argument)


def kinds_of(section: type[BaseModel]) -> tuple[str, ...]:
    """Return the values of `kind` that select this settings class."""
    field = section.model_fields.get("kind")
    return get_args(field.annotation) if field else ()


def _keys(section: type[BaseModel]) -> dict[str, Any]:
    """Return the type of each key of a settings class, by the name that a config uses."""
    return {field.alias or name: field.annotation for name, field in section.model_fields.items()}


def _path(error: ErrorDetails, data: Any) -> KeyPath:
    """Return the keys that lead to the error in `data`, without the tags that pydantic adds for unions."""
    path: list[str | int] = []
    tagged = False
    for index, item in enumerate(error["loc"]):
        last = index == len(error["loc"]) - 1
        if isinstance(data, dict) and data.get("kind") == item and path and not tagged:
            tagged = True
        elif (isinstance(data, dict) and item in data) or (
            isinstance(data, list) and item in range(len(data))
        ):
            path.append(item)
            data, tagged = data[item], False  # type: ignore[index]
        elif last and error["type"] == "missing":
            path.append(item)
    return tuple(path)


def _sections_at(root: type[BaseModel], path: KeyPath, data: Any) -> tuple[list[type[BaseModel]], Any]:
    """Return the settings classes that may apply at `path` within `data`, and the value there."""
    sections = [root]
    for item in path:
        data = data[item]
        if types := [_keys(section)[str(item)] for section in sections if item in _keys(section)]:
            sections = [section for annotation in types for section in sections_in(annotation)]
        kind = data.get("kind") if isinstance(data, dict) else None
        sections = [section for section in sections if kind in kinds_of(section)] or sections
    return sections, data


def _unknown(root: type[BaseModel], path: KeyPath, data: Any) -> ConfigError:
    """Return the error for the unknown key at `path`, with the likeliest correction."""
    sections, parent = _sections_at(root, path[:-1], data)
    word = str(path[-1])
    owner = parent.get("kind") or dotted(path[:-1]) or parent.get("task")
    known = [key for section in sections for key in _keys(section)]
    meant = _COUNTERPARTS[word] if _COUNTERPARTS.get(word) in known else word
    advice = did_you_mean(meant, known)
    if not closest_name(meant, known):
        for name, annotation in _keys(root).items():
            if name not in path[:1] and any(word in _keys(section) for section in sections_in(annotation)):
                advice = f"Did you mean {name}.{word}?"
    if re.search("[:=]", word) and parent[word] is None:
        advice = "Write key: value, with a space after the colon."
    elif "." in word:
        advice = "In a file, write a dotted key as nested sections."
    message = f"{dotted(path)} is not a setting{f' of {owner}' if owner else ''}. {advice}"
    return UnknownSetting(message, dotted(path))


def _expectation(error: ErrorDetails) -> str:
    """Return what the value should have been, as a phrase that can follow "must be"."""
    if error["type"] in _EXPECTED:
        return _EXPECTED[error["type"]]
    return re.sub(r"^(Value error, must be|\w+ should be) ", "", error["msg"]).replace("'", "")


def explain(failure: ValidationError, root: type[BaseModel], data: Any) -> ConfigError:
    """Return the most useful of pydantic's errors on `data`, validated as `root`, as a `ConfigError`.

    An unknown key comes first, since a misspelling also leaves a key missing.
    """
    located = [(_path(error, data), error) for error in failure.errors(include_url=False)]
    unknown = [path for path, error in located if error["type"] == "extra_forbidden"]
    if unknown:
        return _unknown(root, unknown[0], data)
    first = located[0][0]
    # Of the members of a union, the one that got deepest is the one that the user meant.
    path = max((path for path, _ in located if path[: len(first)] == first), key=len)
    errors = [error for other, error in located if other == path]
    # Each member of a union gives an error. Prefer those of members that accept the value's type.
    errors = [error for error in errors if error["type"] not in _EXPECTED] or errors
    error, key, context = errors[0], dotted(path), errors[0].get("ctx", {})
    if isinstance(cause := context.get("error"), ConfigError):
        return ConfigError(str(cause), cause.key or key)
    if error["type"] == "missing":
        return ConfigError(f"{key} is missing.", key)
    if error["type"].startswith("union_tag"):
        kinds = [kind for section in _sections_at(root, path, data)[0] for kind in kinds_of(section)]
        problem = f"cannot be {context['tag']!r} here" if "tag" in context else "is missing"
        return ConfigError(
            f"{key}.kind {problem}. {did_you_mean(context.get('tag', ''), kinds)}", f"{key}.kind"
        )
    text = str(cause or error["msg"])
    if not re.match(r"must be |\w+ should be ", text) and error["type"] not in _EXPECTED:
        joint = " " if re.match(r"(must|takes|needs|is|has|cannot) ", text) else ": "
        # The message of a formula ends on a caret under the mistake.
        return ConfigError(
            f"{key}{joint}{text.rstrip('.')}{'' if text.endswith(('?', '^')) else '.'}".lstrip(": "), key
        )
    value = error["input"]
    shown = "empty" if value is None else reprlib.repr(value)
    message = f"{key} must be {' or '.join(dict.fromkeys(map(_expectation, errors)))}, not {shown}."
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", value):
        message += " Remove the quotes."
    choices = [
        name for error in errors for name in re.findall(r"'(\w+)'", error.get("ctx", {}).get("expected", ""))
    ]
    if closest_name(value, choices):
        message += f" {did_you_mean(value, choices)}"
    return ConfigError(message, key)
