"""Bounds the memory of autograd's graph. Past a budget, steps are repeated for their activations."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nnode.errors import SolverError
from nnode.ode.eager.executor import Eager
from nnode.ode.eager.surroundings import Surroundings
from nnode.ode.loop import advance
from nnode.ode.reach import Reach
from nnode.ode.stats import Stats

ACTIVATION_BUDGET = 256 * 2**20
CHANGED = (
    "The field is not what it was during the solve, so its gradient would be wrong. Call backward before "
    'changing its weights, attributes or mode, or use gradient="backprop".'
)
_trim = getattr(ctypes.CDLL(torch._C.__file__), "malloc_trim", None)


def _tidy_heap(*_: Any) -> None:
    """The graph's small nodes pin the holes that activations leave in glibc's heap, which would then grow
    with every step."""
    if _trim:
        _trim(0)


class _Saved:
    """The tensors that autograd saves within a block."""

    def __init__(self) -> None:
        self.tensors: list[tuple[Tensor, int]] | None = []
        self.sizes: dict[int, int] = {}

    def _pack(self, tensor: Tensor) -> int:
        assert self.tensors is not None
        base = tensor if tensor._base is None else tensor._base
        if tensor.layout == torch.strided and not (base.is_leaf and base.requires_grad):
            self.sizes[base.data_ptr()] = base.nbytes
        self.tensors.append((tensor.detach(), tensor._version))
        return len(self.tensors) - 1

    def _unpack(self, index: int) -> Tensor:
        assert self.tensors is not None
        tensor, version = self.tensors[index]
        if tensor._version != version:
            raise SolverError("A tensor that the field used was changed in place before backward.")
        return tensor

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield


class _Stretch(_Saved):
    """Some steps, with all that it takes to repeat them. Only the graph refers to it."""

    def __init__(self, executor: Eager, limit: int, stats: Stats, loaded: list[Any]) -> None:
        super().__init__()
        self.problem, self.limit, self.stats, self.loaded = executor.problem, limit, stats, loaded
        self.clocks, self.control = executor.clocks.copy(), executor.control
        self.progress = self.control.running, self.control.fresh, self.control.trials
        # A first slope that is about to be taken anew need not be kept.
        states = (executor.y, executor.y if self.control.fresh else executor.k[0], executor.final)
        self.states = [(state.detach(), state.requires_grad) for state in states]
        self.surroundings = Surroundings(executor.y.device)
        self.log = executor.log = []
        with self.collecting():
            advance(executor, executor.control, limit)
        self.end, executor.log = executor.y.detach(), None
        self.length, self.bytes = len(self.tensors or ()), sum(self.sizes.values())
        self.sizes.clear()

    def drop(self) -> None:
        self.tensors = None
        if self.bytes > 2**22:
            _tidy_heap()

    def _unpack(self, index: int) -> Tensor:
        if self.tensors is None:
            # The sweep is past the stretch that it loaded before.
            while self.loaded:
                if previous := self.loaded.pop()():
                    previous.tensors = None
            self.drop()
            self.tensors = self._repeat()
            self.loaded.append(weakref.ref(self))
        return super()._unpack(index)

    def _repeat(self) -> Any:
        executor, saved = Eager(self.problem, len(self.clocks)), _Saved()
        executor.clocks[:], executor.control.guarded = self.clocks, self.control.guarded
        executor.control.running, executor.control.fresh, executor.control.trials = self.progress
        executor.y, executor.k[0], executor.final = (x.detach().requires_grad_(on) for x, on in self.states)
        executor.log, executor.replaying, executor.observer = self.log[::-1], True, None
        with self.surroundings.restored(), Reach(self.problem.f).keeping_buffers(), saved.collecting():
            advance(executor, executor.control, self.limit)
        self.stats.count_backward(executor.evaluations)
        if len(saved.tensors or ()) != self.length or not agree(executor.y, self.end, self.states[0][0]):
            raise SolverError(CHANGED)
        return saved.tensors


def agree(again: Tensor, first: Tensor, origin: Tensor | float = 0.0) -> bool:
    """Whether a repeated result is the first, up to the rounding of a device's unordered sums."""
    again, first = again.detach().nan_to_num(), first.nan_to_num()
    precision = torch.finfo(first.dtype).eps
    allowed = precision**0.5 * (first - origin).abs().max() + 16 * precision * first.abs().max()
    return bool((again - first).abs().max() <= allowed)


def advance_within_budget(executor: Eager, stats: Stats) -> None:
    """Five eighths of the budget go to the first steps. The rest is for one stretch and the heap's slack."""
    loaded: list[Any] = []
    advance(executor, executor.control, 1)  # its first slope was taken before, so it is no measure
    if not executor.control.running:
        return
    try:
        stretch = _Stretch(executor, 1, stats, loaded)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
        # The field uses torch.func, whose activations cannot be dropped.
        executor.log = None
        advance(executor, executor.control, -1)
        return
    steps = ACTIVATION_BUDGET // 8 // max(stretch.bytes, 1)
    for eighth in range(5 if steps else 0):
        advance(executor, executor.control, steps)
        # Tidying costs page faults later, so a solve within half of the budget goes without.
        if eighth >= 3 and executor.control.running and executor.y.requires_grad:
            _tidy_heap()
            executor.y.register_hook(_tidy_heap)
    while executor.control.running:
        stretch.drop()
        stretch = _Stretch(executor, max(steps, 1), stats, loaded)
    loaded.append(weakref.ref(stretch))
