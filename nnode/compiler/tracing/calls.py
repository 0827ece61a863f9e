"""Records the torch functions that one call of a Python function uses, with all their arguments.

Two calls with equal keys do the same thing to the same slots, so this is the guard in front of the
dispatcher's trace, at a fifth of its cost. An op that does not go through Python, as in TorchScript, is not
recorded, but its result then appears as a tensor from outside the call.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnode.compiler import internals
from nnode.compiler.tracing.effects import Effects

METADATA = frozenset(
    """shape dtype device ndim layout size dim numel nelement ndimension __len__ __hash__ is_floating_point
    is_complex is_cuda is_cpu is_meta is_mps is_sparse is_nested is_quantized is_mkldnn is_contiguous stride
    element_size itemsize requires_grad is_leaf grad_fn names has_names result_type get_device is_same_size
    _set_grad_enabled _version _base""".split()
)
"""Functions and properties that tell nothing about a tensor's values."""
_PLAIN = {int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout}
_MAX_KEYED_ITEMS = 4096
"""A NumPy array of up to so many numbers is part of a key by value."""
_TENSORS = (Tensor, torch.nn.Parameter)
_BUILT_IN = {tuple, list, slice, float, bool}
"""For these the test for a tensor is skipped, which is slow where it fails."""


class Slot:
    """Stands for a tensor in a recorded call. There is one for each index, so they compare by identity."""

    def __init__(self, index: int) -> None:
        self.index = index


slot = cache(Slot)


@lru_cache(4096)
def name_of(func: Any) -> str:
    """A property is named after itself, not after its getter."""
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


class Call(TorchFunctionMode):
    """Calls `function(*arguments)` for tensor arguments, and records it.

    With `undoes`, its side effects on Python objects are undone as it ends.

    Attributes:
        results: What the function returned, a sequence of tensors.
        argument_kinds: The shape, dtype, device and `requires_grad` that each argument had before the call.
        tensors: By slot, the arguments, and then each tensor in the order in which it was first seen.
        externals: The slots of the tensors that came from outside: weights, buffers and other captured ones.
        records: (function, arguments, keywords, grad mode, first new slot) for each use of torch.
        first_node, end_node: The range of the sequence numbers of the autograd nodes that the call made.
        grad_mode: Whether gradients were enabled when the call began.
        read: (function's name, tensor) for each tensor whose values were turned into Python objects.
        changes: The call's side effects on Python objects.
        opaque: The names of functions that got an argument which a key cannot hold, such as a large array.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor], undoes: bool = False
    ) -> None:
        self.arguments, self.tensors = arguments, list(arguments)
        self.slots = {id(x): slot(index) for index, x in enumerate(arguments)}
        self.externals: list[int] = []
        self.records: list[tuple[Any, ...]] = []
        self.read: list[tuple[str, Tensor]] = []
        self.opaque: list[str] = []
        self._integers_read: list[int | None] = []
        self.first_node = internals.next_sequence_number()
        self.grad_mode = torch.is_grad_enabled()
        self.argument_kinds = [(x.shape, x.dtype, x.device, x.requires_grad) for x in arguments]
        with Effects(undoes) as effects:
            internals.push_function_mode(self)
            try:
                self.results = function(*arguments)
            finally:
                internals.pop_function_mode()
        self.changes, self.end_node = effects.changes, internals.next_sequence_number()
        if (
            not internals.func_transform_is_active()
        ):  # the function may have used one, whose wrapping is not seen
            self.opaque += [
                "torch.func" for n in self.externals if internals.is_func_wrapper(self.tensors[n])
            ]
        self.result_slots = self._encode(self.results, "return")

    def _encode(self, item: Any, name: str) -> Any:
        """A hashable stand-in for an argument. Sequences and numbers carry their type, since 1 == 1.0."""
        kind = type(item)
        if kind in _PLAIN:
            return item
        if kind in _TENSORS or (kind not in _BUILT_IN and isinstance(item, Tensor)):
            found = self.slots.get(id(item))
            if found is None:
                found = self.slots[id(item)] = slot(len(self.tensors))
                self.externals.append(found.index)
                self.tensors.append(item)
            return found
        if isinstance(item, (tuple, list)):
            return (list if kind is list else tuple, *[self._encode(each, name) for each in item])
        if isinstance(item, (bool, float, complex, np.generic)):
            return kind, repr(item), item
        if kind is slice:
            return (slice, *[self._encode(each, name) for each in (item.start, item.stop, item.step)])
        if kind is np.ndarray and item.size <= _MAX_KEYED_ITEMS and item.dtype.kind in "biuf":
            return np.ndarray, item.dtype, item.shape, item.tobytes()
        self.opaque.append(name)
        return object, id(item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        encode, slots, tensors = self._encode, self.slots, self.tensors
        # `tensors` keeps all that have a slot alive, so no other object has one of their ids.
        encoded = tuple([slots.get(id(item)) or encode(item, name) for item in args])
        keywords = tuple([(key, encode(item, name)) for key, item in kwargs.items()]) if kwargs else ()
        self.records.append((func, encoded, keywords, torch.is_grad_enabled(), len(tensors)))
        result = self.run(func, name, args, kwargs or {})
        made = (result,) if type(result) is Tensor else _tensors_in(result)
        for value in made:
            slots[id(value)] = slot(len(tensors))
            tensors.append(value)
        if not made and result is not None:
            self.read += [(name, x) for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            self._integers_read.append(result if isinstance(result, int) else None)
        return result

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make the call that was just recorded."""
        return func(*args, **kwargs)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for two calls that differ only in which tensors they were given or captured, and in their
        values."""
        externals = [self.tensors[index] for index in self.externals]
        kinds = [
            (type(x), x.shape, x.dtype, x.requires_grad, x.device, x.layout, x.is_leaf) for x in externals
        ]
        modes = self.grad_mode, torch.get_default_dtype(), *self._integers_read
        return tuple(self.records), self.result_slots, tuple(self.argument_kinds), tuple(kinds), modes

    def repeats(self, other: Call) -> bool:
        """Whether both calls did the same, with the same captured tensors or equal ones."""
        return (
            self.key == other.key
            and not self.opaque
            and all(are_equal(self.tensors[n], other.tensors[n]) for n in self.externals)
        )

    def uses_argument(self, index: int) -> bool:
        """Whether an argument was passed to any function of torch, or returned."""
        return _mentions((self.result_slots, *(record[1:3] for record in self.records)), slot(index))

    def replay(self, arguments: Sequence[Tensor], externals: dict[int, Tensor]) -> list[Tensor]:
        """Run the recorded functions again, without the Python code around them.

        Args:
            arguments: In place of the call's own.
            externals: By the `id` of a tensor from outside, the one to use in its place.
        """
        uses_autograd = any(record[0] is torch.autograd.grad for record in self.records)
        if uses_autograd:  # then it needs the graph that it had
            pairs = zip(arguments, self.argument_kinds, strict=True)
            arguments = [
                x.detach().requires_grad_() if kind[-1] and not x.requires_grad else x for x, kind in pairs
            ]
        mode = torch.is_grad_enabled() or (uses_autograd and self.grad_mode)
        tensors = [*arguments, *(externals.get(id(x), x) for x in self.tensors[len(arguments) :])]
        for func, args, keywords, grad_enabled, first in self.records:
            # A function that did not switch the grad mode follows the present one.
            with torch.set_grad_enabled(mode if grad_enabled == self.grad_mode else grad_enabled):
                result = func(
                    *[_decode(x, tensors) for x in args], **{k: _decode(x, tensors) for k, x in keywords}
                )
            for index, value in enumerate(_tensors_in(result), first):
                tensors[index] = value
        return list(_decode(self.result_slots, tensors))


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are of one kind and hold the same numbers, NaN included."""
    if a is b or (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return a is b
    a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def _tensors_in(result: Any) -> Sequence[Tensor]:
    if isinstance(result, Tensor):
        return (result,)
    return [x for x in result if isinstance(x, Tensor)] if isinstance(result, tuple | list) else ()


def _mentions(item: Any, wanted: Slot) -> bool:
    return item is wanted or (type(item) is tuple and any(_mentions(each, wanted) for each in item))


def _decode(item: Any, tensors: list[Tensor]) -> Any:
    if type(item) is Slot:
        return tensors[item.index]
    if type(item) is not tuple:
        return item
    if item[0] is np.ndarray:
        return np.frombuffer(item[3], item[1]).reshape(item[2]).copy()
    if item[0] not in (list, tuple, slice):
        return item[-1]
    parts = [_decode(each, tensors) for each in item[1:]]
    return slice(*parts) if item[0] is slice else item[0](parts)
