"""Finds the side effects that one call of a function has on Python objects.

A compiled function is not called, so it must have none, apart from counting its calls. A listener sees each
frame that starts. If the frame's code is able to change anything, then the objects that the code can name are
copied shallowly, and compared after the call. Most functions have no such frame, and cost almost nothing.
"""

import dis
import gc
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from nnode.compiler.tracing import frames

MISSING: Any = object()
"""The value of a variable that is not set."""

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MUTATORS = {name for kind in (list, dict, set, deque, *_GENERATORS) for name in dir(kind) if name[0] != "_"}
_MUTATORS = (_MUTATORS | {"next", "send", "setattr", "delattr"}) - {"copy", "get", "items", "keys", "values"}
_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_ATOMS = {int, float, bool, str, type(None), FunctionType}
_MAX_WATCHED_ITEMS = 256
"""Of a longer container, only the length is compared."""

_is_impure: dict[int, tuple[CodeType, bool]] = {}
"""By `id`, since hashing a code object is slow. The value keeps the code alive."""


@dataclass(frozen=True)
class Change:
    """A variable, attribute or item whose value the call replaced."""

    old: Any
    new: Any
    assign: Callable[[Any], None] | None = None
    """Sets it, if that is possible."""

    def is_count(self) -> bool:
        """Whether a number grew, as a call counter does."""
        numbers = type(self.old) is type(self.new) and type(self.new) in (int, float)
        return numbers and self.new > self.old and self.assign is not None

    def is_initialisation(self) -> bool:
        """Whether something that was unset got a value."""
        return self.assign is not None and (self.old is None or self.old is MISSING)


def _may_have_effects(code: CodeType) -> bool:
    return not _MUTATORS.isdisjoint(code.co_names) or any(
        step.opname in _STORES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )


def _generator_state(item: Any) -> Any:
    if item is random or isinstance(item, random.Random):
        return item.getstate()
    state = (
        item.bit_generator.state if isinstance(item, np.random.Generator) else item.get_state(legacy=False)
    )
    return repr(state.get("has_gauss")), [np.asarray(x).tolist() for x in state["state"].values()]


class Effects:
    """Watches the block of a `with` statement. Afterwards, `changes` says what it changed."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._comparisons: list[Callable[[], Iterator[Change]]] = []
        self._seen: dict[tuple[int, int], Any] = {}
        self._importing: FrameType | None = None

    def __enter__(self) -> Effects:
        frames.add_listener(self._on_start)
        return self

    def __exit__(self, *_: Any) -> None:
        frames.remove_listener()
        self._importing = None
        found = [change for compare in self._comparisons for change in compare()]
        # Two frames may have watched the same variable.
        self.changes = list({_variable_of(change): change for change in reversed(found)}.values())
        self._comparisons.clear()
        self._seen.clear()

    def _on_start(self, frame: FrameType) -> bool:
        code = frame.f_code
        known = _is_impure.get(id(code))
        if known is None:
            known = _is_impure[id(code)] = code, code.co_name == "<module>" or _may_have_effects(code)
        if not known[1] or self._is_within_import(frame):
            return known[1]
        if code.co_name == "<module>" and code.co_filename != "<string>":
            self._importing = frame  # a module that is imported on first use sets much, and only once
        else:
            self._watch_frame(frame)
        return True

    def _is_within_import(self, frame: FrameType | None) -> bool:
        while self._importing and frame and frame is not self._importing:
            frame = frame.f_back
        if frame is None:
            self._importing = None
        return self._importing is not None

    def _watch_frame(self, frame: FrameType) -> None:
        code, scope, variables = frame.f_code, frame.f_globals, dict(frame.f_locals)
        if code.co_name in ("__init__", "__post_init__") and code.co_argcount:
            variables.pop(code.co_varnames[0], None)  # a new object is no side effect
        if code.co_freevars:
            self._comparisons.append(partial(_changed_cells, frame, variables))
        self._watch_mapping(scope, code, code.co_names)
        for value in variables.values():
            self._watch(value, code)

    def _watch_mapping(self, mapping: Any, code: CodeType, keys: Any, owner: Any = None) -> None:
        before = {key: mapping.get(key, MISSING) for key in keys}
        assign = partial(operator.setitem, mapping) if owner is None else partial(setattr, owner)
        self._comparisons.append(
            lambda: (
                Change(old, mapping.get(key, MISSING), partial(assign, key))
                for key, old in before.items()
                if mapping.get(key, MISSING) is not old
            )
        )
        for value in before.values():
            if value is not MISSING:
                self._watch(value, code)

    def _watch_summary(self, summary: Callable[[], Any], contents: Callable[[], Any] = lambda: None) -> None:
        before = summary()
        self._comparisons.append(lambda: iter([Change(before, contents())] * (summary() != before)))

    def _watch(self, item: Any, code: CodeType) -> None:
        """Watch an object, and what `code` can reach from it by indexing or by the names that it uses."""
        kind = type(item)
        plain = kind in _ATOMS and not (kind is FunctionType and item.__dict__)
        if plain or isinstance(item, Tensor) or (id(item), id(code)) in self._seen:
            return
        self._seen[id(item), id(code)] = item
        if item is random or item is np.random or isinstance(item, _GENERATORS):
            self._watch_summary(partial(_generator_state, item))
        elif isinstance(item, dict | list | set | deque | tuple):
            self._watch_container(item, code)
        elif isinstance(item, np.ndarray):
            if item.size <= _MAX_WATCHED_ITEMS:
                self._watch_summary(item.tobytes)
        elif isinstance(item, Iterator):
            if "next" in code.co_names or "send" in code.co_names:
                self._watch_summary(object)  # its position cannot be read, so take it to have moved
        else:
            self._watch_attributes(item, code)

    def _watch_container(self, item: Any, code: CodeType) -> None:
        if not isinstance(item, tuple):
            self._watch_summary(item.__len__, lambda: item)
        if len(item) > _MAX_WATCHED_ITEMS:
            return
        if isinstance(item, dict):
            self._watch_mapping(item, code, list(item))
        elif isinstance(item, list | deque):
            self._watch_mapping(_Items(item), code, range(len(item)))
        else:
            for value in item:
                self._watch(value, code)

    def _watch_attributes(self, item: Any, code: CodeType) -> None:
        attributes = getattr(item, "__dict__", None)
        if isinstance(item, ModuleType) and frames.is_trusted(
            item.__name__, getattr(item, "__file__", "<frozen")
        ):
            return
        if attributes is None:
            attributes = _Slots(item)
        names = code.co_names if "setattr" not in code.co_names else (*code.co_names, *attributes.keys())
        self._watch_mapping(attributes, code, names, None if isinstance(attributes, dict) else item)
        for table in _MODULE_TABLES:
            if isinstance(entries := attributes.get(table), dict):
                self._watch_mapping(entries, code, names)
        if "__class__" in names or "type" in names:
            self._watch(type(item), code)


class _Items:
    """A list, read and written as a mapping is."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def get(self, index: int, default: Any) -> Any:
        return self.items[index] if index < len(self.items) else default

    def __setitem__(self, index: int, value: Any) -> None:
        self.items[index] = value


class _Slots:
    """The attributes of an object that has no `__dict__`, read as a mapping is."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.names = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())]

    def keys(self) -> list[str]:
        return self.names

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self.item, name, default) if name in self.names else default


def _variable_of(change: Change) -> Any:
    """The same value for two changes of one variable."""
    if not isinstance(change.assign, partial):
        return id(change)
    owner, *key = change.assign.args
    return id(owner.items if isinstance(owner, _Items) else owner), *key


def _changed_cells(frame: FrameType, before: dict[str, Any]) -> Iterator[Change]:
    """The variables of enclosing functions that a finished frame assigned to."""
    code = frame.f_code
    for index, name in enumerate(code.co_freevars):
        old = before.get(name, MISSING)
        new = frame.f_locals.get(name, MISSING)
        if new is not old:
            # Only the function has the cells, and only the collector tells which function a frame ran.
            functions = [x for x in gc.get_referents(frame) if type(x) is FunctionType and x.__code__ is code]
            cells = [function.__closure__[index] for function in functions]  # type: ignore[index]
            yield Change(old, new, partial(setattr, cells[0], "cell_contents") if cells else None)
