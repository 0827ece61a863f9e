"""Refusing YAML that is too large for a config, before any of it is built.

An alias repeats its anchor, so a small file can stand for a huge one. Sizes here are those after expansion,
and are added up from the parser's events without expanding anything.
"""

import math
from collections.abc import Iterator
from typing import Any

import yaml

from nnode.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 10_000_000
"""The limit on the text of all values and their dotted keys: on average 100 for each of `MAX_VALUES`."""


def _check_events(events: Iterator[Any], name: str) -> None:
    """Add up the sizes of the nodes in a parser's `events`, and raise as soon as one passes a limit."""
    anchors: dict[str | None, tuple[float, float]] = {}

    def refusal(event: Any, problem: str) -> ConfigError:
        return ConfigError(f"{name}, line {event.start_mark.line + 1}: The config {problem}.")

    def size(start: Any, depth: int, earlier_values: float) -> tuple[float, float]:
        """Consume the node that begins with the event `start`, and return its values and its characters.

        The node counts as a value itself. `earlier_values` is the number of those before it in the file.
        """
        if isinstance(start, yaml.AliasEvent):
            return anchors.get(start.anchor, (1, 0))  # Composing reports an alias that has no anchor.
        values, characters = 1.0, float(len(getattr(start, "value", "")))
        if isinstance(start, yaml.CollectionStartEvent):
            if depth > MAX_DEPTH:
                raise refusal(start, f"nests deeper than {MAX_DEPTH} levels")
            anchors[start.anchor] = math.inf, 0  # An alias within its own anchor expands without end.
            while not isinstance(event := next(events), yaml.CollectionEndEvent):
                key = 1.0, 0.0
                if isinstance(start, yaml.MappingStartEvent):
                    key, event = size(event, depth + 1, earlier_values + values), next(events)
                item = size(event, depth + 1, earlier_values + values)
                # A key does not count as a value, but its characters count once for each value below it.
                values += item[0] + key[0] - 1
                characters += item[1] + key[1] * item[0]
                if earlier_values + values > MAX_VALUES:
                    raise refusal(event, f"expands to more than {MAX_VALUES:,} values")
                if characters > MAX_CHARACTERS:
                    raise refusal(event, f"expands to more than {MAX_CHARACTERS:,} characters")
        anchors[start.anchor] = values, characters
        return values, characters

    for event in events:
        if isinstance(event, yaml.NodeEvent):
            size(event, 1, 0)


def check_size(text: str | bytes, name: str) -> None:
    """Raise a `ConfigError` if the YAML `text` exceeds a limit. `name` says where it came from.

    A syntax error is raised as PyYAML's own.
    """
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{name} is larger than {MAX_BYTES:,} bytes. Is it a config?")
    try:
        # PyYAML's own parser takes seconds to reach a limit, and libyaml's a fraction of one.
        _check_events(yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)), name)
    except yaml.YAMLError, UnicodeError:
        # The two parsers differ a little. PyYAML's builds the config, so its verdict and its message count.
        _check_events(yaml.parse(text, yaml.BaseLoader), name)
