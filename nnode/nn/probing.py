"""Finding out whether the rows of a user's field can each have their own time and step."""

from collections.abc import Iterator
from copy import copy, deepcopy
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nnode.nn.activations import Activation
from nnode.nn.fields import TimeInput, column_shape
from nnode.nn.mlp import MLP

_ROWWISE = {
    *(MLP, Activation, TimeInput, nn.Sequential, nn.ModuleList, nn.Linear, nn.Identity),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.Sigmoid, nn.SiLU, nn.GELU, nn.ELU, nn.Softplus),
}


class Needs(NamedTuple):
    shared_step: bool = False
    """A row's velocity reads other rows, so all must be at the same time."""
    scalar_time: bool = False
    """The field cannot take one time for each row."""


_found: WeakKeyDictionary[nn.Module, dict[tuple, Needs]] = WeakKeyDictionary()


def needs_of(field: nn.Module, time_dependent: bool, x: Tensor, t: float) -> Needs:
    """What the field needs for states like x. An unknown module is tried, once in each of its modes."""
    modules = list(field.modules())
    if all(type(module) in _ROWWISE for module in modules):
        return Needs()
    # Tracing for export has no numbers to try, and takes steps that all rows share.
    if torch.compiler.is_exporting():
        return next(reversed(_found.get(field, {}).values()), Needs())
    key = (len(x) > 1, x.shape[1:], *((type(module), module.training) for module in modules))
    known = _found.setdefault(field, {})
    if key not in known:
        known[key] = _probe(field, time_dependent, x.detach(), t)
    return known[key]


def _stand_in(module: nn.Module) -> nn.Module:
    """A module with the same weights, whose counters and running statistics are its own."""

    def own(value: object) -> object:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return copy(value) if isinstance(value, list | dict) else value

    if isinstance(module, torch.jit.ScriptModule):
        return deepcopy(module)
    twin = object.__new__(type(module))
    vars(twin).update({name: own(value) for name, value in vars(module).items()})
    twin._buffers.update({name: own(buffer) for name, buffer in module._buffers.items()})  # type: ignore[misc]
    twin._modules.update(
        {name: _stand_in(child) for name, child in module._modules.items() if child is not None}
    )
    return twin


def _halves(x: Tensor) -> Iterator[Tensor]:
    """Masks of rows, such that for any two rows some mask holds the first and not the second."""
    rows = torch.arange(len(x), device=x.device)
    for bit in range(max(len(x) - 1, 0).bit_length()):
        mask = (rows >> bit) % 2 == 0
        yield from (mask, ~mask)


def _probe(field: nn.Module, time_dependent: bool, x: Tensor, t: float) -> Needs:
    def value(time: Tensor, state: Tensor) -> Tensor | None:
        twin = _stand_in(field)
        # Each call draws the same dropout masks, and the caller's random stream stays where it was.
        with torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type):
            try:
                result = twin(time, state.clone()) if time_dependent else twin(state.clone())
            except Exception:  # The solve meets a true fault again, and reports it.
                return None
        return result.detach() if isinstance(result, Tensor) and result.shape == x.shape else None

    def agree(first: Tensor, second: Tensor | None, rows: Tensor | slice) -> bool:
        return second is not None and torch.allclose(first[rows], second[rows], 1e-4, 1e-6, equal_nan=True)

    times = x.new_full(column_shape(x), t)
    by_row = value(times, x)
    scalar = value(x.new_tensor(t), x) if time_dependent else None
    if scalar is not None and not agree(scalar, by_row, slice(None)):
        return Needs(shared_step=True, scalar_time=True)
    if by_row is None:
        return Needs()
    # NaN also crosses a weight that is still zero, so training cannot make the answer stale.
    for kept in _halves(x):
        poison = torch.where(kept, 0.0, torch.nan).to(x).reshape(times.shape)
        if not agree(by_row, value(times + poison, x + poison), kept):
            return Needs(shared_step=True, scalar_time=scalar is not None)
    return Needs()
