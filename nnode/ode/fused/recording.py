"""Records one call of a field. The record is the key of its program, and names every tensor that it used."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

VALUE, CAPTURED, NUMBER = range(3)
"""The kinds of `Slot`: it depends on the arguments, is any other tensor, or is a Python float."""

_METADATA = {"shape", "dtype", "device", "ndim", "layout", "size", "dim", "numel", "nelement", "ndimension"}
_METADATA |= {"__len__", "is_floating_point", "is_complex", "is_cuda", "is_cpu", "is_sparse", "is_nested"}
READS = {"item", "__bool__", "__float__", "__int__", "__index__", "tolist", "numpy", "__array__"}
_BLANKS = {"zeros", "empty", "new_zeros", "new_empty"}
"""Their results are often filled in afterwards, so they count as values."""
_LITERAL_FLOATS = {
    "pow",
    "pow_",
    "__pow__",
    "__ipow__",
    "softplus",
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
}
_LITERAL_FLOATS |= {"normalize", "dropout", "dropout1d", "dropout2d", "alpha_dropout"}
INDEXING = {"__getitem__", "__setitem__", "index_select", "gather", "repeat_interleave", "take"}
_RANDOM = (
    "rand",
    "normal_",
    "uniform",
    "bernoulli",
    "multinomial",
    "poisson",
    "gumbel",
    "rrelu",
    "_standard",
)
_WRITING = {
    "__setitem__",
    "__set__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__ipow__",
}
_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout}


class OffScript(BaseException):
    """Not an `Exception`, so that no handler in the field catches it."""


class Slot:
    def __init__(self, kind: int, index: int) -> None:
        self.kind, self.index = kind, index


slot = cache(Slot)


@cache
def name_of(func: Any) -> str:
    """A property is named after itself, not its getter."""
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


@cache
def writes_in_place(name: str) -> bool:
    return name in _WRITING or (name.endswith("_") and not name.endswith("__"))


class Recording(TorchFunctionMode):
    """Ops that do not depend on the arguments are left to torch, and their results are captured."""

    def __init__(self, arguments: Sequence[Tensor], script: "Recording | None" = None) -> None:
        """With a `script`, each op must be the one recorded there, and is not computed."""
        self.script = script
        self.returned: list[Any] = []
        self.values: list[Tensor] = list(arguments)
        self.slots = {id(value): slot(VALUE, index) for index, value in enumerate(arguments)}
        self.captured: list[Tensor] = []
        self.numbers: list[float] = []
        self.calls: list[tuple[Any, Any, Any]] = []
        self.switched: list[int] = []
        """The calls for which the field changed the grad mode."""
        self.results: Any = ()
        self.reason: str | None = None
        self._made: dict[int, Any] = {}
        self._grad = torch.is_grad_enabled()

    def _is_live(self, arguments: Any) -> bool:
        for item in arguments:
            kind = type(item)
            if kind is Tensor:
                found = self.slots.get(id(item))
                if found is not None and found.kind == VALUE:
                    return True
            elif kind is slice:
                if self._is_live((item.start, item.stop, item.step)):
                    return True
            elif (kind is tuple or kind is list) and self._is_live(item):
                return True
        return False

    def encode(self, item: Any, name: str) -> Any:
        """A hashable stand-in. `decode` turns it back."""
        kind = type(item)
        if kind in _PLAIN:
            return item
        if kind is Tensor or kind is torch.nn.Parameter:
            found = self.slots.get(id(item))
            if found is not None and (found.kind == VALUE or name not in INDEXING):
                return found
            if name in INDEXING and not item.is_floating_point():
                return (Tensor, item.dtype, item.shape, item.numpy().tobytes())
            if found is None:
                found = self.slots[id(item)] = slot(CAPTURED, len(self.captured))
                self.captured.append(item)
            return found
        if isinstance(item, (float, np.floating)):
            if name in _LITERAL_FLOATS:
                return float(item)
            self.numbers.append(float(item))
            return slot(NUMBER, len(self.numbers) - 1)
        if isinstance(item, (tuple, list)):
            return (list if kind is list else tuple, *[self.encode(each, name) for each in item])
        if kind is slice:
            return (slice, *[self.encode(each, name) for each in (item.start, item.stop, item.step)])
        if isinstance(item, np.integer):
            return int(item)
        self.reason = self.reason or f"it passes a {kind.__name__} to {name}"
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        if torch._C._are_functorch_transforms_active():
            self.reason = self.reason or "it uses torch.func or vmap"
        if not (self._is_live(args) or (kwargs and self._is_live(kwargs.values())) or name in _BLANKS):
            result = func(*args, **kwargs) if kwargs else func(*args)
            self._check_static(name, args, kwargs, result)
            return result
        if torch.is_grad_enabled() != self._grad:
            self.switched.append(len(self.calls))
            if self._grad:
                self.reason = self.reason or "it switches gradients off, or has a custom autograd function"
        if writes_in_place(name) and not self._is_live(args[:1]):
            self.reason = self.reason or "it writes into a tensor of its own"
        keywords = tuple([(key, self.encode(item, name)) for key, item in kwargs.items()]) if kwargs else ()
        if name in INDEXING:
            # What is indexed, or written, is data even if it holds integers.
            data = (0, 2) if name == "__setitem__" else (0,)
            encoded = [self.encode(item, "" if place in data else name) for place, item in enumerate(args)]
        else:
            encoded = [self.encode(item, name) for item in args]
        call, step = (func, tuple(encoded), keywords), len(self.calls)
        if self.script is None:
            result = func(*args, **kwargs) if kwargs else func(*args)
        elif self.reason or self.script.calls[step : step + 1] != [call]:
            raise OffScript
        else:
            result = self.script.returned[step]
        self.calls.append(call)
        self.returned.append(result)
        for value in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(value, Tensor):
                self.slots[id(value)] = slot(VALUE, len(self.values))
                self.values.append(value)
        return result

    def _check_static(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if (
            name.startswith(_RANDOM)
            or name == "normal"
            or ("dropout" in name and (not args or result is not args[0]))
        ):
            self.reason = self.reason or f"it draws random numbers, in {name}"
        elif writes_in_place(name) or (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
            target = kwargs["out"] if kwargs and "out" in kwargs else (*args, *(kwargs or {}).values())[0]
            owner = target if getattr(target, "_base", None) is None else target._base
            if id(owner) not in self._made or id(owner) in self.slots or id(target) in self.slots:
                self.reason = self.reason or "it changes a tensor of its own"
        elif (
            type(result) is Tensor and name not in ("data", "detach") and (not args or result is not args[0])
        ):
            self._made[id(result)] = result

    def finish(self, results: Sequence[Tensor]) -> None:
        self.results = tuple([self.encode(result, "return") for result in results])
        self._made.clear()

    def as_script(self) -> "Recording":
        """The same calls, with a hollow tensor of the same shape for each value."""
        hollow = {id(x): x.new_empty(()).expand(x.shape) for x in self.values}
        script = Recording([hollow[id(x)] for x in self.values])
        script.calls = self.calls
        script.returned = tree_map_only(Tensor, lambda x: hollow[id(x)], self.returned)
        return script

    def ignores_time(self) -> bool:
        """A read into Python may decide on a branch that uses t."""
        reads = any(name_of(func) in READS for func, *_ in self.calls)
        return not (self.reason or reads or slot(VALUE, 0) in tree_leaves((self.calls, self.results)))

    def key(self) -> tuple[Any, ...]:
        tensors = [(x.shape, x.dtype, x.requires_grad, x.layout) for x in self.captured]
        return tuple(self.calls), self.results, tuple(tensors), tuple(self.switched)


def decode(item: Any, tables: Sequence[Sequence[Any]]) -> Any:
    """`tables` holds what each kind of slot stands for."""
    if type(item) is Slot:
        return tables[item.kind][item.index]
    if type(item) is not tuple:
        return item
    if item[0] is Tensor:
        return torch.frombuffer(bytearray(item[3]) or bytearray(8), dtype=item[1])[: item[2].numel()].view(
            item[2]
        )
    parts = [decode(each, tables) for each in item[1:]]
    return slice(*parts) if item[0] is slice else item[0](parts)


def play(calls: Any, results: Any, tables: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
    """Runs recorded calls as `apply(func, args, kwargs)`. The first table holds the arguments, and grows."""
    for func, args, keywords in calls:
        result = apply(
            func, [decode(x, tables) for x in args], {key: decode(x, tables) for key, x in keywords}
        )
        tables[VALUE].extend(
            x for x in (result if isinstance(result, tuple | list) else (result,)) if x is not None
        )
    return [decode(result, tables) for result in results]
