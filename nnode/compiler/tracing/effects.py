"""Finds, and can undo, the side effects that one call of a function has on Python objects.

A compiled function is not called, so it must have none, apart from counting its calls. A listener sees each
frame that starts. If the frame's code is able to change anything, then the objects that the code can name are
copied shallowly, and compared after the call. In other frames that is done only for objects that change by
being used: iterators, random generators and the owners of methods such as `log.append`.
"""

import dis
import gc
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler.tracing import frames

MISSING: Any = object()
"""The value of a variable that is not set."""

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MUTATORS = {name for kind in (list, dict, set, deque, *_GENERATORS) for name in dir(kind) if name[0] != "_"}
_MUTATORS |= {"next", "send", "setattr", "delattr", "setitem", "write"}
_MUTATORS |= {"__next__", "__setitem__", "__delitem__", "__setattr__", "__iadd__"}
_MUTATORS -= {"copy", "get", "items", "keys", "values"}
_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_ATOMS = {int, float, bool, str, type(None), FunctionType, Tensor, torch.nn.Parameter}
_METHODS = {BuiltinMethodType, MethodType, MethodWrapperType}
_MAX_FOLLOWED_ITEMS = 256
"""The items of a longer container are compared, but not what lies within them."""
_MAX_COMPARED_NUMBERS = 2**16
"""A larger NumPy array is taken to be constant."""

_is_impure: dict[int, tuple[CodeType, bool]] = {}
"""By `id`, since hashing a code object is slow. The value keeps the code alive."""


@dataclass(frozen=True)
class Change:
    """A variable, attribute or item whose value the call replaced, or an object whose contents it changed."""

    old: Any
    new: Any
    assign: Callable[[Any], None] | None = None
    """Sets the variable, if it is one."""
    restore: Callable[[], Any] | None = None
    """Gives the object its old contents, if that is possible."""

    def is_count(self) -> bool:
        """Whether a number grew, as a call counter does."""
        numbers = type(self.old) is type(self.new) and type(self.new) in (int, float)
        return numbers and self.new > self.old and self.assign is not None

    def is_initialisation(self) -> bool:
        """Whether something that was unset got a value."""
        return self.assign is not None and (self.old is None or self.old is MISSING)

    def is_draw(self) -> bool:
        """Whether a random generator or an iterator moved on."""
        return self.assign is None and _is_source(self.new)

    def undo(self) -> None:
        """Go back to before the call. An iterator cannot."""
        if self.assign:
            self.assign(self.old)
        elif self.restore:
            self.restore()


def _may_have_effects(code: CodeType) -> bool:
    return not _MUTATORS.isdisjoint(code.co_names) or any(
        step.opname in _STORES
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )


def _is_source(item: Any) -> bool:
    kind: Any = type(item)
    return item is random or item is np.random or _is_source_type(kind)


@lru_cache(1024)
def _is_source_type(kind: Any) -> bool:
    return issubclass(kind, (*_GENERATORS, torch.Generator, Iterator))


def _generator_access(item: Any) -> tuple[Callable[[], Any], Callable[[Any], Any], Callable[[Any], Any]]:
    """The functions that get a generator's state, set it, and turn a state into something comparable."""
    if item is random or isinstance(item, random.Random):
        return item.getstate, item.setstate, tuple
    if isinstance(item, torch.Generator):
        return item.get_state, item.set_state, Tensor.tolist

    def comparable(state: Any) -> Any:
        return state.get("has_gauss"), [np.asarray(x).tolist() for x in state["state"].values()]

    if isinstance(item, np.random.Generator):
        return lambda: item.bit_generator.state, partial(setattr, item.bit_generator, "state"), comparable
    return partial(item.get_state, legacy=False), item.set_state, comparable


def _assign(mapping: Any, key: Any, value: Any) -> None:
    if value is not MISSING:
        mapping[key] = value
    elif mapping.get(key, MISSING) is not MISSING:
        del mapping[key]


def _values(mapping: Any, keys: Any) -> list[Any]:
    return list(map(mapping.get, keys, repeat(MISSING)))


def _changed_items(mapping: Any, keys: Any, before: list[Any]) -> Iterable[Change]:
    after = _values(mapping, keys)
    if all(map(operator.is_, before, after, strict=True)):
        return ()
    items = zip(keys, before, after, strict=True)
    return [Change(old, new, partial(_assign, mapping, key)) for key, old, new in items if new is not old]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


class Effects:
    """Watches the block of a `with` statement. Afterwards, `changes` says what it changed.

    With `undoes`, the changes are undone at the end of the block, even if it raises.
    """

    def __init__(self, undoes: bool = False) -> None:
        self.changes: list[Change] = []
        self._undoes = undoes
        self._comparisons: list[Callable[[], Iterable[Change]]] = []
        self._seen: dict[tuple[int, int, bool], Any] = {}
        self._importing: FrameType | None = None

    def __enter__(self) -> Effects:
        frames.add_listener(self._on_start)
        return self

    def __exit__(self, *_: Any) -> None:
        frames.remove_listener()
        self._importing = None
        if not self._comparisons:
            self._seen.clear()
            return
        found = [change for compare in self._comparisons for change in compare()]
        # Two frames may have watched the same variable. The earlier saw its first value.
        self.changes = list({_variable_of(change): change for change in reversed(found)}.values())
        self._comparisons.clear()
        self._seen.clear()
        for change in self.changes if self._undoes else ():
            change.undo()

    def _on_start(self, frame: FrameType) -> None:
        code = frame.f_code
        if self._importing and self._is_within_import(frame):
            return
        if code.co_name == "<module>" and code.co_filename != "<string>":
            self._importing = frame  # a module that is imported on first use sets much, and only once
            return
        known = _is_impure.get(id(code))
        if known is None:
            known = _is_impure[id(code)] = code, _may_have_effects(code)
        self._watch_frame(frame, known[1])

    def _is_within_import(self, frame: FrameType | None) -> bool:
        while frame and frame is not self._importing:
            frame = frame.f_back
        self._importing = frame
        return frame is not None

    def _watch_frame(self, frame: FrameType, writes: bool) -> None:
        """`writes` says whether the frame's own code can change an object."""
        code, variables = frame.f_code, dict(frame.f_locals)
        if code.co_name in ("__init__", "__post_init__") and code.co_argcount:
            variables.pop(code.co_varnames[0], None)  # a new object is no side effect
        if writes and code.co_freevars:
            self._comparisons.append(partial(_changed_cells, frame, variables))
        self._watch_mapping(frame.f_globals, code, code.co_names, writes)
        # A generator expression gets a new iterator as ".0".
        variables.pop(".0", None)
        for value in variables.values():
            if type(value) is not Tensor:
                self._watch(value, code, writes)

    def _watch_mapping(self, mapping: Any, code: CodeType, keys: Any, writes: bool) -> None:
        before = _values(mapping, keys)
        if writes:
            self._comparisons.append(partial(_changed_items, mapping, keys, before))
        for value in before:
            if value is not MISSING:
                self._watch(value, code, writes)

    def _watch_contents(
        self, item: Any, has_changed: Callable[[], bool], restore: Callable[[], Any] | None
    ) -> None:
        self._comparisons.append(lambda: [Change(item, item, None, restore)] if has_changed() else ())

    def _watch(self, item: Any, code: CodeType, writes: bool) -> None:
        """Watch an object, and what `code` can reach from it by indexing or by the names that it uses."""
        kind = type(item)
        if kind in _ATOMS and not (writes and kind is FunctionType and item.__dict__):
            return
        if kind in _METHODS:
            if getattr(item, "__name__", "") in _MUTATORS:
                self._watch(item.__self__, code, True)
            return
        key = id(item), id(code), writes
        if key in self._seen or issubclass(kind, Tensor):
            return
        self._seen[key] = item
        if issubclass(kind, (dict, list, set, deque, tuple)):
            self._watch_container(item, code, writes)
        elif kind is partial:
            self._watch((item.func, item.keywords), code, writes)
            self._watch(item.args, code, getattr(item.func, "__name__", "") in _MUTATORS)
        elif isinstance(item, np.ndarray):
            if writes and item.size <= _MAX_COMPARED_NUMBERS and item.flags.writeable:
                copy = item.copy()
                self._watch_contents(
                    item, lambda: item.tobytes() != copy.tobytes(), partial(np.copyto, item, copy)
                )
        elif isinstance(item, torch.nn.Module) or not _is_source(item):
            self._watch_attributes(item, code, writes)
        elif isinstance(item, Iterator):
            self._watch_contents(
                item, lambda: True, None
            )  # its position cannot be read, so take it to have moved
        else:
            get, put, comparable = _generator_access(item)
            state = get()
            self._watch_contents(item, lambda: comparable(get()) != comparable(state), partial(put, state))

    def _watch_container(self, item: Any, code: CodeType, writes: bool) -> None:
        is_short = len(item) <= _MAX_FOLLOWED_ITEMS
        if writes and not isinstance(item, tuple):
            copy = item.copy()

            def has_changed() -> bool:
                values = (list(item.values()), copy.values()) if isinstance(item, dict) else (item, copy)
                return len(item) != len(copy) or not (
                    is_short or all(map(operator.is_, *values, strict=True))
                )

            self._watch_contents(item, has_changed, partial(_refill, item, copy))
        if is_short and isinstance(item, dict):
            self._watch_mapping(item, code, list(item), writes)
        elif is_short and writes and isinstance(item, list | deque):
            self._watch_mapping(_Items(item), code, range(len(item)), writes)
        elif is_short:
            for value in item:
                if type(value) not in _ATOMS:
                    self._watch(value, code, writes)

    def _watch_attributes(self, item: Any, code: CodeType, writes: bool) -> None:
        if isinstance(item, ModuleType) and frames.is_trusted(
            item.__name__, getattr(item, "__file__", "<frozen")
        ):
            return
        attributes = getattr(item, "__dict__", None)
        names = code.co_names
        if attributes and writes and ("setattr" in names or "__setattr__" in names):
            names = (*names, *attributes.keys())
        self._watch_mapping(
            attributes if type(attributes) is dict else _Attributes(item), code, names, writes
        )
        for table in _MODULE_TABLES if isinstance(item, torch.nn.Module) else ():
            if writes or table == "_modules":  # the others hold tensors alone
                self._watch_mapping(vars(item)[table], code, names, writes)
        if "__class__" in names or "type" in names:
            self._watch(type(item), code, writes)


class _Items:
    """A list, read and written as a mapping is."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def get(self, index: int, default: Any = None) -> Any:
        return self.owner[index] if index < len(self.owner) else default

    def __setitem__(self, index: int, value: Any) -> None:
        if index < len(self.owner):  # if not, the list is given all its old contents
            self.owner[index] = value


class _Attributes:
    """Those of a class, or of an object with `__slots__`, read and written as a mapping is."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.slots = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ())]

    def get(self, name: str, default: Any = None) -> Any:
        if name in self.slots:
            return getattr(self.owner, name, default)
        return getattr(self.owner, "__dict__", {}).get(name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


def _variable_of(change: Change) -> Any:
    """The same value for two changes of one variable, or of one object's contents."""
    if not isinstance(change.assign, partial):
        return id(change.new)
    owner, *key = change.assign.args
    return id(owner.owner if isinstance(owner, _Items | _Attributes) else owner), *key


def _changed_cells(frame: FrameType, before: dict[str, Any]) -> Iterator[Change]:
    """The variables of enclosing functions that a finished frame assigned to."""
    code = frame.f_code
    for index, name in enumerate(code.co_freevars):
        old, new = before.get(name, MISSING), frame.f_locals.get(name, MISSING)
        if new is not old:
            # Only the function has the cells, and only the collector tells which function a frame ran.
            functions = [x for x in gc.get_referents(frame) if type(x) is FunctionType and x.__code__ is code]
            cells = [function.__closure__[index] for function in functions]  # type: ignore[index]
            yield Change(old, new, partial(setattr, cells[0], "cell_contents") if cells else None)
