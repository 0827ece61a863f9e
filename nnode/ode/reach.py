"""What a callable can reach: its modules, and the containers in which it could keep count of its calls."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_LEAVES = {Tensor, nn.Parameter, int, float, bool, str, type(None), type, ModuleType, BuiltinFunctionType}
_LEAVES |= {torch.dtype, torch.device, torch.Size, slice}
_BUILT_IN = frozenset(vars(nn.Module()))
_SCRIPTED = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
_LIBRARIES = ("pandas", "numpy", "logging", "threading", "pathlib")
_MOST_OBJECTS = 2000
_LONGEST = 64
"""Of a longer container, only the length is watched."""


class Reach:
    def __init__(self, *roots: Any) -> None:
        self.modules: list[nn.Module] = []
        self.code: list[Any] = []
        """Names the Python code that may run."""
        self.hooked = bool(
            torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
            or torch_module._global_backward_hooks
            or torch_module._global_backward_pre_hooks
        )
        self.scripted = False
        self._dicts: list[dict[Any, Any]] = []
        self._cells: list[CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._slots: list[tuple[Any, str]] = []
        self._others: list[Any] = []
        queue = list(roots)
        seen: set[int] = set()
        for item in queue:
            kind: Any = type(item)
            visit = kind not in _LEAVES and _visitor(kind)
            if visit and id(item) not in seen and (len(seen) < _MOST_OBJECTS or visit is Reach._module):
                seen.add(id(item))
                visit(self, item, queue)
        self._before = self._contents()

    def _script(self, item: Any, queue: list[Any]) -> None:
        self.scripted = True
        if isinstance(item, nn.Module):
            self._module(item, queue)

    def _module(self, module: nn.Module, queue: list[Any]) -> None:
        state, kind = module.__dict__, type(module)
        self.modules.append(module)
        queue += state["_modules"].values()
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
        ):
            self.hooked = True
        if not kind.__module__.startswith("torch.nn.") or "forward" in state:
            self._dicts += (state, state["_buffers"])
            queue += [state[name] for name in state if name not in _BUILT_IN]
            queue.append(kind.__dict__.get("forward"))
            self.code.append(kind)

    def _method(self, method: MethodType, queue: list[Any]) -> None:
        queue += (method.__self__, method.__func__)

    def _partial(self, call: partial, queue: list[Any]) -> None:
        queue += (call.func, *call.args, *call.keywords.values())

    def _mapping(self, mapping: dict[Any, Any], queue: list[Any]) -> None:
        if len(mapping) <= _LONGEST:
            queue += mapping.values()
        (self._dicts if len(mapping) <= _LONGEST else self._others).append(mapping)

    def _collection(self, items: Any, queue: list[Any]) -> None:
        if len(items) <= _LONGEST:
            queue += items
        if not isinstance(items, tuple):
            self._others.append(items)

    def _object(self, item: Any, queue: list[Any]) -> None:
        for name in type(item).__dict__.get("__slots__", ()):
            self._slots.append((item, name))
            queue.append(getattr(item, name, None))
        queue += (getattr(item, "__dict__", None), type(item).__dict__.get("__call__"))

    def _function(self, function: FunctionType, queue: list[Any]) -> None:
        home = function.__module__ or ""
        if home.startswith("torch."):
            return
        self.code.append(function.__code__)
        queue += function.__defaults__ or ()
        if function.__dict__:
            queue.append(function.__dict__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                queue.append(cell.cell_contents)
                self._cells.append(cell)
        if not home.startswith("nnode."):
            scope = function.__globals__
            for name in function.__code__.co_names:
                if name in scope:
                    self._globals.append((scope, name))
                    queue.append(scope[name])

    def _contents(self) -> tuple[list[int], list[Any]]:
        values = []
        for cell in self._cells:
            values.append(cell.cell_contents)
        for scope, name in self._globals:
            values.append(scope.get(name))
        for item, name in self._slots:
            values.append(getattr(item, name, None))
        for mapping in self._dicts:
            values += mapping.values()
        for container in self._others:
            values += container if len(container) <= _LONGEST else ()
        return [len(values), *map(len, self._others)], values

    def obstacle(self) -> str | None:
        """Why the call that was just made cannot be left out, or cannot be seen into."""
        if self.hooked:
            return "a module has hooks"
        if self.scripted:
            return "it runs TorchScript"
        sizes, values = self._contents()
        if sizes != self._before[0] or not all(map(is_, values, self._before[1])):
            return "it has a side effect, such as counting its calls"
        return None

    def parameters(self) -> list[Tensor]:
        return [parameter for module in self.modules for parameter in module.parameters(recurse=False)]

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """Leaves running statistics as they are now."""
        saved = [(x, x.clone()) for module in self.modules for x in module.buffers(recurse=False)]
        try:
            yield
        finally:
            for buffer, value in saved:
                buffer.data.copy_(value)


_VISITORS: list[tuple[Any, Callable[..., None] | None]] = [
    (_SCRIPTED, Reach._script),
    (nn.Module, Reach._module),
    (FunctionType, Reach._function),
    (MethodType, Reach._method),
    (partial, Reach._partial),
    (dict, Reach._mapping),
    ((list, tuple, set, deque), Reach._collection),
    ((type, ModuleType, Tensor), None),
]


@lru_cache(1024)
def _visitor(kind: type) -> Callable[..., None] | None:
    other = None if kind.__module__.startswith(_LIBRARIES) else Reach._object
    return next((visit for kinds, visit in _VISITORS if issubclass(kind, kinds)), other)
