"""What a callable can reach: its modules, and the containers in which it could keep count of its calls."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
        queue, seen = list(roots), set()
        for item in queue:
            kind = type(item)
            if kind not in _LEAVES and id(item) not in seen:
                seen.add(id(item))
                self.scripted |= issubclass(kind, _SCRIPTED)
                if isinstance(item, nn.Module):
                    self._module(item, queue)
                elif len(seen) < _MOST_OBJECTS:
                    self._other(item, kind, queue)
        self._before = self._contents()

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

    def _other(self, item: Any, kind: type, queue: list[Any]) -> None:
        if kind is FunctionType:
            if not (item.__module__ or "").startswith("torch."):
                self._function(item, queue)
        elif kind is MethodType:
            queue += (item.__self__, item.__func__)
        elif kind is partial:
            queue += (item.func, *item.args, *item.keywords.values())
        elif isinstance(item, list | tuple | set | dict):
            if len(item) <= _LONGEST:
                queue += item.values() if isinstance(item, dict) else item
            if isinstance(item, dict) and len(item) <= _LONGEST:
                self._dicts.append(item)
            elif not isinstance(item, tuple):
                self._others.append(item)
        elif not isinstance(item, type | ModuleType | Tensor) and not kind.__module__.startswith(_LIBRARIES):
            self._slots += [(item, name) for name in getattr(kind, "__slots__", ())]
            queue += [getattr(item, name, None) for name in getattr(kind, "__slots__", ())]
            queue += (getattr(item, "__dict__", None), kind.__dict__.get("__call__"))

    def _function(self, function: FunctionType, queue: list[Any]) -> None:
        self.code.append(function.__code__)
        queue += function.__defaults__ or ()
        if function.__dict__:
            queue.append(function.__dict__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                queue.append(cell.cell_contents)
                self._cells.append(cell)
        if not (function.__module__ or "").startswith("nnode."):
            scope = function.__globals__
            for name in function.__code__.co_names:
                if name in scope:
                    self._globals.append((scope, name))
                    queue.append(scope[name])

    def _contents(self) -> tuple[list[int], list[Any]]:
        values = [cell.cell_contents for cell in self._cells]
        values += [scope.get(name) for scope, name in self._globals]
        values += [getattr(item, name, None) for item, name in self._slots]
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
