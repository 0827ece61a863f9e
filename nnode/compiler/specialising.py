"""From a Python function to a verified executable, with the caches that make each later use cheap.

Each use of a function begins with a `Call`. Its key leads to a `Binding`: the signature of the ops, and the
tensors and numbers that they read this time. The signatures of one or more branches lead to an executable.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.backend.lowering import Executable, batch_kind, lower
from nnode.compiler.errors import CHANGING, MixesRows, Unsupported
from nnode.compiler.tracing.aten import Trace
from nnode.compiler.tracing.calls import Call, are_equal
from nnode.compiler.tracing.signature import Signature, without_batch_size
from nnode.compiler.transfer import HOST
from nnode.compiler.translation.function import Branch, Rows, Translation, translate
from nnode.compiler.verification import verify

Function = Callable[..., Sequence[Tensor]]
_CACHE_SIZE = 256


class Cache(dict[Any, Any]):
    """Forgets its oldest entry when it is full. Each operation is safe beside other threads."""

    def remember(self, key: Any, value: Any) -> Any:
        self[key] = value
        if len(self) > _CACHE_SIZE:
            self.pop(next(iter(self.copy())), None)
        return value


@dataclass(eq=False)
class Interned:
    """The one object for a signature, which is large, so that it is hashed and compared by identity."""

    signature: Signature


@dataclass
class _Shortcut:
    """How to get a binding from a `Call` alone."""

    interned: Interned
    captured: list[int | Tensor]
    """Each is a slot of the call, or a tensor that the function makes from Python data."""
    numbers: list[float]
    counters: list[tuple[int, float]]
    indices: list[tuple[int, Tensor]]
    """It holds only while these slots have these values."""


@dataclass
class Binding:
    """What one call did, and with which values."""

    interned: Interned
    captured: list[Tensor]
    numbers: list[float]
    counters: list[tuple[Tensor, float]]
    """Tensors that each call adds this number to."""
    arguments: Sequence[Tensor]
    trace: Trace | None = None
    is_determined: bool = False
    """Whether a `Call` that `repeats` this binding's has the same binding."""

    def count(self, calls: int) -> None:
        """Add to the counters what so many calls do."""
        for tensor, amount in self.counters:
            tensor.add_(calls * amount)

    def agrees_with(self, other: Binding) -> bool:
        """Whether the same program with the same constants serves both."""
        same = self.interned is other.interned and repr(self.numbers) == repr(other.numbers)
        return same and all(map(are_equal, self.captured, other.captured, strict=True))


_signatures, _shortcuts, _executables = Cache(), Cache(), Cache()
_for_any_batch = Cache()
"""Executables by their ops and graph. Lowering and verifying are most of the cost of a new batch size."""


def _random_state() -> Any:
    return random.getstate(), np.random.get_state()


class Specialiser:
    """Compiles a function, which it may call to do so. Those calls leave no side effect.

    Args:
        function: Takes tensors, and returns a sequence of them.
        variables: Captured tensors that change while the executable is in use. See `Trace`. Default none.
    """

    def __init__(self, function: Function, variables: Sequence[Tensor] = ()) -> None:
        self.function, self.variables = function, variables

    def trace(self, arguments: Sequence[Tensor], differentiated: Sequence[bool]) -> Binding:
        """Call the function under the dispatcher's trace, on copies of the arguments.

        `differentiated` says for each argument whether the program needs the derivative by it.
        """
        before = _random_state()
        try:
            with (
                torch.inference_mode(False) if any(differentiated) else nullcontext()
            ):  # that enables gradients
                copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in arguments]
                # A function may not write into a leaf, and would raise an error that says nothing of the
                # cause.
                given = [
                    x.requires_grad_().clone() if wanted else x
                    for x, wanted in zip(copies, differentiated, strict=True)
                ]
                trace = Trace(self.function, given, self.variables)
        finally:
            after = _random_state()
            random.setstate(before[0])
            np.random.set_state(before[1])
        if before[0] != after[0] or not all(map(np.array_equal, before[1], after[1], strict=True)):
            raise Unsupported("it draws random numbers")
        interned = _signatures.get(trace.signature) or _signatures.remember(
            trace.signature, Interned(trace.signature)
        )
        return Binding(interned, trace.captured, trace.numbers, trace.counters, arguments, trace)

    def bind(self, call: Call, differentiated: Sequence[bool]) -> Binding:
        """The binding of a call that was just made.

        It calls the function again unless the call's key is known.
        """
        key = call.key, tuple(differentiated), bool(self.variables)
        known = _shortcuts.get(key)
        if isinstance(known, Unsupported):
            raise _without_frames(known)
        tensors = call.tensors
        if (
            known
            and all(tensors[slot].equal(x) for slot, x in known.indices)
            and not _has_unseen_results(call)
        ):
            captured = [tensors[x] if type(x) is int else x for x in known.captured]
            counters = [(tensors[slot], amount) for slot, amount in known.counters]
            return Binding(known.interned, captured, known.numbers, counters, call.arguments, None, True)
        try:
            binding = self.trace(call.arguments, differentiated)
        except Unsupported as refusal:
            _shortcuts.remember(key, _without_frames(refusal))
            raise
        if shortcut := _shortcut(binding, call):
            _shortcuts.remember(key, shortcut)
            binding.is_determined = True
        return binding

    def executable(
        self, bindings: Sequence[Binding], rows: Rows, differentiated: Sequence[bool], tangent: bool = False
    ) -> tuple[Executable, list[Tensor], list[float]]:
        """The executable for these branches, and its captured tensors and numbers, literals included.

        A new one is first verified against torch. Raises `MixesRows` or `Unsupported` if there is none.
        """
        captured, branches = _joined(bindings)
        key = tuple([binding.interned for binding in bindings]), tuple(branches), rows, tangent
        found = _executables.get(key)
        if found is None:
            try:
                found = self._compile(bindings, rows, differentiated, tangent)
            except Unsupported as refusal:
                found = _without_frames(refusal)
            _executables.remember(key, found)
        if isinstance(found, Unsupported):
            raise _without_frames(found)
        return found, captured, [x for binding in bindings for x in binding.numbers] + found.literals

    def _compile(
        self, bindings: Sequence[Binding], rows: Rows, differentiated: Sequence[bool], tangent: bool
    ) -> Executable:
        translation = _translated(bindings, rows)
        signatures = tuple([binding.interned.signature for binding in bindings])
        kind = batch_kind(rows.count, rows.dtype), rows.shared, rows.dtype, rows.widens, tangent
        key = without_batch_size(signatures, rows.count), translation.digest(), kind
        if known := _for_any_batch.get(key):
            return known.for_rows(rows.count)
        executable = lower(
            translation.builder.graph,
            translation.inputs,
            translation.outputs,
            rows.count,
            rows.dtype,
            tangent,
        )
        # The earlier branches were verified when they were the last.
        traced = bindings[-1] if bindings[-1].trace else self.trace(bindings[-1].arguments, differentiated)
        if traced.interned is not bindings[-1].interned:
            raise Unsupported(CHANGING)
        self.verify(traced, rows, translation if len(bindings) == 1 else None)
        return _for_any_batch.remember(key, executable)

    def verify(self, binding: Binding, rows: Rows, translation: Translation | None = None) -> None:
        """Compare a binding that comes from `trace` with torch, op by op.

        Raises `Unsupported` if they differ.
        """
        assert binding.trace
        with torch.inference_mode(False), HOST:
            verify(translation or _translated([binding], rows), binding.trace, rows)

    def separates_rows(self, binding: Binding, rows: Rows) -> bool | None:
        """Whether each row of the results depends on that row of the arguments alone.

        None if that is unknown.
        """
        key = binding.interned, rows, "separates"
        if key not in _executables:
            try:
                _translated([binding], rows)
                _executables.remember(key, True)
            except Unsupported as refusal:
                _executables.remember(key, False if isinstance(refusal, MixesRows) else None)
        return _executables.get(key)


def _without_frames(refusal: Unsupported) -> Unsupported:
    """A copy with no traceback. One that is cached must never be raised, or it would keep tensors alive."""
    return MixesRows() if isinstance(refusal, MixesRows) else Unsupported(*refusal.args)


def _translated(bindings: Sequence[Binding], rows: Rows) -> Translation:
    pairs = zip(bindings, _joined(bindings)[1], strict=True)
    with HOST:  # whatever the default device is
        return translate([Branch(binding.interned.signature, places) for binding, places in pairs], rows)


def _joined(bindings: Sequence[Binding]) -> tuple[list[Tensor], list[tuple[int, ...]]]:
    """The captured tensors of all branches, each once, and where each branch finds its own among them."""
    if len(bindings) == 1:
        return bindings[0].captured, [tuple(range(len(bindings[0].captured)))]
    captured = {id(x): x for binding in bindings for x in binding.captured}
    places = {key: place for place, key in enumerate(captured)}
    return list(captured.values()), [tuple(places[id(x)] for x in binding.captured) for binding in bindings]


def _has_unseen_results(call: Call) -> bool:
    """Whether a tensor that seems to come from outside has a graph that was made during the call."""
    nodes = [call.tensors[slot].grad_fn for slot in call.externals]
    return any(node and call.first_node <= internals.sequence_number(node) < call.end_node for node in nodes)


def _shortcut(binding: Binding, call: Call) -> _Shortcut | None:
    """None unless the traced call did what `call` did, and a `Call` sees all that the signature depends
    on."""
    trace: Any = binding.trace
    slots = trace.call.slots
    # The trace may have had gradients switched on where the call had not.
    same_functions = [record[:3] for record in trace.call.records] == [record[:3] for record in call.records]
    if not (trace.is_determined and same_functions and trace.call.result_slots == call.result_slots):
        return None
    if not all(
        id(x) in slots or id(x) in trace.literals for x in (*trace.captured, *(x for x, _ in trace.counters))
    ) or not all(id(x) in slots for x in trace.indices):
        return None
    captured = [slots[id(x)].index if id(x) in slots else x for x in trace.captured]
    counters = [(slots[id(x)].index, amount) for x, amount in trace.counters]
    indices = [(slots[id(x)].index, x.clone()) for x in trace.indices]
    return _Shortcut(binding.interned, captured, trace.numbers, counters, indices)
