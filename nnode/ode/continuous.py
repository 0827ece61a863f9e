"""The continuous adjoint of Chen et al. (2018), with the seminorm of Kidger et al. (2021) as an option.

It keeps only the outputs, and rebuilds the states between them by solving backwards. That is unstable
wherever the forward solve contracts, so the rebuilt state is compared with the true one at every output.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnode.compiler.internals import DispatchMode, tree_leaves
from nnode.errors import SolverError
from nnode.ode.ambient import Ambient, unchanged
from nnode.ode.inspection import agree
from nnode.ode.packing import State, members, packing_of
from nnode.ode.stats import Stats

_EXACT = 'Use the exact adjoint, gradient="checkpoint", which is the default without adjoint options.'


class _Captures:
    """Finds the tensors that a field uses but does not make."""

    def __init__(self) -> None:
        self.found: dict[int, Tensor] = {}
        self.made: dict[int, Any] = {}
        self.is_first = True

    def run(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            # Constants made from NumPy anew in each call would pile up, and buffers are met in the first.
            if (
                isinstance(value, Tensor)
                and id(value) not in self.made
                and (value.requires_grad or self.is_first)
            ):
                self.found[id(value)] = value
        result = func(*args, **(kwargs or {}))
        self.made |= {id(x): x for x in tree_leaves(result) if id(x) not in self.found}
        return result

    def watching(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """Only the dispatcher sees into TorchScript, but it is slow, so it watches just the first call."""

        def field(t: Tensor, y: State) -> Any:
            self.made = {id(x): x for x in (t, *members(y))}
            with (_OpWatcher if self.is_first else _FunctionWatcher)(self):
                slope = f(t, y)
            self.is_first = False
            return slope

        return field


class _FunctionWatcher(TorchFunctionMode):
    def __init__(self, captures: _Captures) -> None:
        self.captures = captures

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.captures.run(func, types, args, kwargs)


class _OpWatcher(DispatchMode):
    def __init__(self, captures: _Captures) -> None:
        super().__init__()
        self.captures = captures

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.captures.run(func, types, args, kwargs)


@dataclass
class Adjoint:
    f: Callable[..., Any]
    forward: Callable[[Callable[..., Any], State, Tensor], State]
    backward: Callable[[Callable[..., Any], tuple[Tensor, ...], Tensor], State]
    """Solves for the tuple (0, *y, *adjoint of y, *adjoint of the parameters)."""
    tolerances: tuple[float, float] | None
    """The looser rtol and atol of the two directions. None accepts any drift, as fixed steps must."""
    stats: Stats

    def solve(self, y0: State, t: Tensor, listed: Sequence[Tensor] = ()) -> State:
        if not torch.is_grad_enabled():
            return self.forward(self.f, y0, t)
        self.packing, captures = packing_of(y0), _Captures()
        self.ambient = Ambient(members(y0)[0].device)
        with torch.no_grad():
            ys = self.forward(captures.watching(self.f), self._state([y.detach() for y in members(y0)]), t)
        tensors = (*listed, *captures.found.values())
        self.buffers = [
            x for x in tensors if not x.requires_grad and x.layout == torch.strided and 0 not in x.stride()
        ]
        parameters = {id(x): x for x in tensors if x.requires_grad}.values()
        with self.ambient.restored(self.buffers):
            self.first_slopes = self._slopes(t[0], [y[0] for y in members(ys)])
        return self._state(_Backwards.apply(self, members(ys), t, *members(y0), *parameters))

    def _state(self, parts: Sequence[Tensor]) -> Any:
        return tuple(parts) if self.packing.is_tuple else parts[0]

    def _field(self, t: Tensor, ys: Sequence[Tensor]) -> Sequence[Tensor]:
        packing = self.packing
        with self.ambient.precision():
            packed = packing.field(self.f)(t.to(ys[0].device), packing.pack(self._state(ys)))
        return members(packing.unpack(packed))

    def _slopes(self, t: Tensor, ys: Sequence[Tensor]) -> list[Tensor]:
        with torch.enable_grad():
            ys = [y.detach().requires_grad_() for y in ys]
            return [x.detach().clone() for x in self._field(t.detach().to(self.packing.given_dtype), ys)]

    def gradients(self, t: Tensor, ys: Any, cotangents: Any, parameters: Any) -> tuple[Any, ...]:
        count = len(ys)
        first = self._slopes(t[0], [y[0] for y in ys])
        if not all(agree(*(_real(x) for x in pair)) for pair in zip(first, self.first_slopes, strict=True)):
            raise SolverError(
                f"The field is random, or changed after the solve, so cannot be rerun. {_EXACT}"
            )

        def augmented(time: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            self.stats.count_backward(1)
            with torch.enable_grad():
                y = [part.detach().requires_grad_() for part in state[1 : 1 + count]]
                slopes = self._field(time.detach(), y)
                # The zero term keeps the sum differentiable when the field is constant.
                power = 0 * y[0].real.sum() - _inner(slopes, state[1 + count : 1 + 2 * count])
                pulled = torch.autograd.grad(
                    power, (*y, *parameters), retain_graph=True, materialize_grads=True
                )
            return (state[0], *(slope.detach() for slope in slopes), *pulled)

        adjoints = [torch.zeros_like(x) for x in (*(y[0] for y in ys), *parameters)]
        by_time = torch.zeros_like(t)
        for index in range(len(t) - 1, 0, -1):
            here = [y[index] for y in ys]
            arriving = [x[index] for x in cotangents]
            if t.requires_grad:
                by_time[index] = _inner(self._slopes(t[index], here), arriving)
            adjoints[:count] = map(torch.add, adjoints[:count], arriving, strict=True)
            state = (ys[0].real.new_zeros(()), *here, *adjoints)
            try:
                solved = [x[-1] for x in self.backward(augmented, state, t.detach()[[index, index - 1]])]
            except SolverError as error:
                raise SolverError(
                    f"The continuous adjoint drifted until its solve failed. {_EXACT}"
                ) from error
            for rebuilt, y in zip(solved[1 : 1 + count], ys, strict=True):
                self._check_drift(rebuilt, y[index - 1], y[index], float(t[index - 1]))
            adjoints = solved[1 + count :]
        by_time[0] = -_inner(first, adjoints[:count])
        adjoints[:count] = (a + x[0] for a, x in zip(adjoints[:count], cotangents, strict=True))
        return (by_time, *adjoints)

    def _check_drift(self, rebuilt: Tensor, true: Tensor, later: Tensor, time: float) -> None:
        if self.tolerances is None or not true.numel():
            return
        rows, (rtol, atol) = len(true) if true.ndim > 1 else 1, self.tolerances
        drift, *sizes = (x.abs().reshape(rows, -1).amax(1) for x in (rebuilt - true, true, later))
        allowed = 100 * atol + min(100 * max(rtol, 1e-5), 0.3) * torch.maximum(*sizes)
        if not (drift <= allowed).all():
            raise SolverError(
                f"The continuous adjoint's rebuilt state has drifted by {float(drift.max()):.2g} at "
                f"t = {time:.6g}, far beyond the tolerance, so its gradient would be wrong. {_EXACT}"
            )


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _inner(left: Sequence[Tensor], right: Sequence[Tensor]) -> Any:
    return sum((a * b.conj()).real.sum() for a, b in zip(left, right, strict=True))


class _Backwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adjoint: Adjoint, ys: tuple[Tensor, ...], t: Tensor, *inputs: Tensor) -> Any:
        ctx.adjoint, ctx.count = adjoint, len(ys)
        ctx.save_for_backward(t, *ys, *inputs[len(ys) :])
        return tuple(y.clone() for y in ys)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise SolverError(f"The continuous adjoint has no second derivatives. {_EXACT}")
        t, *saved = ctx.saved_tensors
        parameters = saved[ctx.count :]
        with ExitStack() as stack:
            stack.enter_context(unchanged(ctx.adjoint.buffers))
            # A derived tensor passes its gradient on later, through its own graph. Doing so here too would
            # count it twice.
            for tensor in parameters:
                if tensor.grad_fn is not None:
                    stack.enter_context(tensor.grad_fn.register_prehook(_blocked))
            return None, None, *ctx.adjoint.gradients(t, saved[: ctx.count], cotangents, parameters)


def _blocked(cotangents: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else torch.zeros_like(x) for x in cotangents)


def widened(tolerance: Any, state: tuple[Tensor, ...], count: int, ignore_parameters: bool = False) -> Any:
    """A tolerance for `count` states, as one for each member of the backward solve's `state`."""
    each = list(tolerance) if isinstance(tolerance, tuple | list) and count > 1 else [tolerance] * count
    if len(each) == len(state):
        return tuple(each)
    least = min(float(torch.as_tensor(x).min()) for x in each)
    return (least, *each, *each, *[math.inf if ignore_parameters else least] * (len(state) - 1 - 2 * count))
