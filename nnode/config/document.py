"""YAML text to plain data and back, with the line of every key.

Scalars follow YAML 1.2, so `1e-3` is a number while `NO`, `1:30` and `2015-01-01` are text. Keys are text.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from nnode.config.limits import MAX_DEPTH, check_size
from nnode.errors import ConfigError

KeyPath = tuple[str | int, ...]
"""The keys and list indices that lead from the top of a config to one value."""

_YAML = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(_[0-9]+)*"
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": ("~|null|Null|NULL|", lambda text: None),
    "bool": ("true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    # Python refuses to convert thousands of digits, so a run of over 100 is not taken for an integer.
    "int": (f"(?=.{{1,100}}$)[-+]?{_DIGITS}", int),
    "float": (rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", float),
}
_NO_BREAK = "This line holds a no-break space, as text from a web page does. Type a plain space."
_QUOTE = "If it is a formula or holds one of : , [ ] { } ` * # %, quote it."


@dataclass(frozen=True)
class Document:
    """Parsed YAML: its `data`, and by dotted key the line on which each value stands."""

    data: Any
    lines: dict[str, int]


class _Loader(yaml.BaseLoader):
    """Composes nodes only. No tag is ever constructed."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, list | dict) for item in data)
        return self.represent_sequence(_YAML + "seq", data, flow_style=flat)


_Dumper.add_representer(list, _Dumper.represent_list)
for _name, (_pattern, _) in _SCALARS.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_YAML + _name, re.compile(f"(?:{_pattern})$"), None)


class _Builder:
    """Turns YAML nodes into plain data, and records the line of each key."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[str, int] = {}

    def refusal(self, node: yaml.Node, message: str) -> ConfigError:
        return ConfigError(f"{self.name}, line {node.start_mark.line + 1}: {message}")

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        """Return the plain value of `node`, which stands at `path` and the nesting `depth`."""
        if depth > MAX_DEPTH:
            raise self.refusal(node, f"With its aliases, the config nests deeper than {MAX_DEPTH} levels.")
        self.lines.setdefault(dotted(path), node.start_mark.line + 1)
        kind = node.tag.removeprefix(_YAML)
        if isinstance(node, yaml.ScalarNode) and kind == "str":
            return node.value
        if (
            isinstance(node, yaml.ScalarNode)
            and kind in _SCALARS
            and re.fullmatch(_SCALARS[kind][0], node.value)
        ):
            return _SCALARS[kind][1](node.value)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            self.check_commas(node, node.value)
            return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode) and kind == "map":
            self.check_commas(node, [part for pair in node.value for part in pair])
            return self.mapping(node, path, depth)
        raise self.refusal(
            node,
            f"The tag {node.tag.replace(_YAML, '!!')} is not allowed here. Remove it, or quote the text.",
        )

    def mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        """Return a mapping's plain value, with `<<` merges applied. A key that is set twice is refused."""
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self.refusal(name, f"A key must be a name. {_QUOTE}")
            if name.value.startswith("\xa0"):
                raise self.refusal(name, _NO_BREAK)
            if name.value == "<<":
                for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self.refusal(name, "Only a mapping can be merged with <<.")
                    merged |= self.build(base, path, depth + 1)
                continue
            key = dotted((*path, name.value))
            if name.value in own:
                raise self.refusal(name, f"{key} is set twice, first on line {self.lines[key]}. Keep one.")
            self.lines[key] = name.start_mark.line + 1
            own[name.value] = self.build(value, (*path, name.value), depth + 1)
        return merged | own

    def check_commas(self, node: yaml.CollectionNode, parts: list[yaml.Node]) -> None:
        """Refuse a formula such as `{u: max(x, 0)}`, which YAML would silently split at its comma."""
        opened = None
        for part in parts if node.flow_style else []:
            if isinstance(part, yaml.ScalarNode) and not part.style:
                balance = part.value.count("(") - part.value.count(")")
                if balance < 0 and opened:
                    raise self.refusal(
                        opened,
                        f"YAML splits this formula at the comma after {opened.value!r}. Quote it.",
                    )
                opened = opened or (part if balance > 0 else None)


def dotted(path: KeyPath) -> str:
    """Return `path` as a dotted key: `train.lr`."""
    return ".".join(map(str, path))


def parse(text: str | bytes, name: str) -> Document:
    """Parse YAML, or raise a `ConfigError` with the line. `name` stands for the text in that message."""
    try:
        check_size(text, name)
        root = yaml.compose(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, name)) from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{name} has a control character, or a byte that is not UTF-8, at position {error.position}. "
            "Remove it, or save the file as UTF-8."
        ) from None
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{name} has an escape or a directive that is not valid: {error}.") from None
    builder = _Builder(name)
    return Document(None if root is None else builder.build(root, ()), builder.lines)


def _syntax_message(error: yaml.MarkedYAMLError, name: str) -> str:
    mark, problem = error.problem_mark or error.context_mark, error.problem or ""
    if mark and (space := re.search("^[^#\n]*\xa0", (mark.buffer or "")[: mark.pointer], re.MULTILINE)):
        return f"{name}, line {len(space.string[: space.end()].splitlines())}: {_NO_BREAK}"
    where = f"{name}, line {mark.line + 1}" if mark else name
    if "'\\t'" in problem:
        return f"{where}: YAML does not allow a tab here. Use spaces."
    if "another document" in problem:
        return f"{where}: A second YAML document starts here. Keep one config in a file."
    if "escape" in problem:
        return (
            f"{where}: A backslash in double quotes starts an escape. Use single quotes or forward slashes."
        )
    if error.context_mark and mark and error.context_mark.line != mark.line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return f"{where}: This is not valid YAML: {problem}. Check the indentation and brackets. {_QUOTE}"


def dump(data: Any) -> str:
    """Return plain data as YAML that `parse` reads back the same."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
