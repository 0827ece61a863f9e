"""Refusing YAML that is too large for a config, before any of it is built.

An alias repeats its anchor, so a small file can stand for a huge one. Sizes here are those after expansion,
and are added up from the parser's events without expanding anything.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from nnode.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 10_000_000
"""The limit on the text of all values and their dotted keys: on average 100 for each of `MAX_VALUES`."""


@dataclass(slots=True)
class _Size:
    """The size of a YAML node: how many values it holds, itself included, and the characters that they take.

    Each value's characters include those of its dotted key, counted from this node down.
    """

    values: int = 1
    characters: int = 0


@dataclass(slots=True)
class _Collection:
    """A list or a mapping whose end is still to come."""

    size: _Size
    is_mapping: bool
    anchor: str | None
    key: _Size | None = None
    """In a mapping, the key whose value is being read."""

    def add(self, node: _Size) -> None:
        """Count the next item, key or value."""
        if self.is_mapping and self.key is None:
            self.key = node
            return
        key, self.key = self.key or _Size(), None
        # A key does not count as a value, but its characters count once for each value below it.
        self.size.values += node.values + key.values - 1
        self.size.characters += node.characters + key.characters * node.values


def _check_events(events: Iterable[yaml.Event], name: str) -> None:
    """Add up the sizes of the nodes in a parser's `events`, and raise as soon as one passes a limit."""
    anchors: dict[str | None, _Size] = {}
    # The first entry stands for the file, and is not counted itself.
    stack = [_Collection(_Size(values=0), False, None)]

    def refusal(event: yaml.Event, problem: str) -> ConfigError:
        assert event.start_mark
        return ConfigError(f"{name}, line {event.start_mark.line + 1}: The config {problem}.")

    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > MAX_DEPTH:
                raise refusal(event, f"nests deeper than {MAX_DEPTH} levels")
            stack.append(_Collection(_Size(), isinstance(event, yaml.MappingStartEvent), event.anchor))
            continue
        if isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = _Size(characters=len(event.value))
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = stack.pop()
            node = anchors[ended.anchor] = ended.size
        elif isinstance(event, yaml.AliasEvent):
            if any(outer.anchor == event.anchor for outer in stack):
                raise refusal(event, f"expands to more and more values, as *{event.anchor} contains itself")
            # Composing reports an alias that has no anchor.
            node = anchors.get(event.anchor, _Size())
        else:
            continue
        stack[-1].add(node)
        if sum(outer.size.values for outer in stack) > MAX_VALUES:
            raise refusal(event, f"expands to more than {MAX_VALUES:,} values")
        if stack[-1].size.characters > MAX_CHARACTERS:
            raise refusal(event, f"expands to more than {MAX_CHARACTERS:,} characters")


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
