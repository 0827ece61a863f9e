"""The times of a solve: the outputs, and the stops that no step may cross."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from nnode.compiler import internals
from nnode.errors import UsageError

_MOST_KEPT_TIMES = 4096


def as_times(name: str, times: Any) -> Tensor:
    """Python numbers and integers become float64, which loses none of their digits."""
    if isinstance(times, Tensor) and times.is_floating_point():
        return times
    try:
        return torch.as_tensor(times, dtype=torch.float64)
    except TypeError, ValueError, RuntimeError:
        raise UsageError(f"{name} must be a tensor of real times, not {type(times).__name__}.") from None


def needs_derivative(x: Tensor) -> bool:
    """Whether a derivative by the tensor may be asked for, in either mode."""
    has_tangent = internals.forward_ad_is_active() and forward_ad.unpack_dual(x).tangent is not None
    return has_tangent or (x.requires_grad and torch.is_grad_enabled())


def values_of(times: Tensor) -> Any:
    """`tolist`, also within the transforms of `torch.func` that differentiate."""
    if not internals.func_transform_is_active():
        return times.tolist()
    with internals.func_transforms_suspended():
        return internals.unwrapped(times).tolist()


def by_row(times: Tensor) -> np.ndarray:
    """[times] or [times, batch] as a float64 array [1 or batch, times]."""
    if times.ndim == 1:
        return np.array([values_of(times)])
    with internals.func_transforms_suspended():
        return np.array(internals.unwrapped(times).detach().to("cpu", torch.float64).numpy().T, order="C")


def last_of(times: np.ndarray) -> np.ndarray:
    """Each row's last time, as a column."""
    return np.fmax.reduce(times, 1, keepdims=True)


def check_order(name: str, times: np.ndarray) -> None:
    """Each row must increase, ties allowed, and have NaN at its end only."""
    missing = np.isnan(times[:, 1:])
    wrong = ~((times[:, 1:] >= times[:, :-1]) | missing)
    if wrong.any():
        row, index = np.argwhere(wrong)[0]
        where = f"{name}[{index + 1}{f', {row}' if len(times) > 1 else ''}]"
        cause = "follows a NaN" if np.isnan(times[row, index]) else "turns back"
        raise UsageError(f"The times must be in order, with any NaN padding at the end, but {where} {cause}.")


def positions(grid: np.ndarray, times: np.ndarray, right: bool = False) -> np.ndarray:
    """`searchsorted`, row by row. NaN counts as infinity."""
    rows = max(len(grid), len(times))
    with internals.func_transforms_suspended():
        edges, wanted = (torch.from_numpy(np.where(np.isnan(x), np.inf, x)) for x in (grid, times))
        edges = edges[0] if len(edges) == 1 else edges
        return torch.searchsorted(
            edges.contiguous(), wanted.expand(rows, -1).contiguous(), right=right
        ).numpy()


def _merged(ends: np.ndarray, inner: Sequence[np.ndarray]) -> np.ndarray:
    """The ends and all times between them, each once and in order."""
    rows = max(len(times) for times in (ends, *inner))
    stops = np.concatenate([np.broadcast_to(x, (rows, x.shape[1])) for x in (ends, *inner)], 1)
    stops[(stops < ends[:, :1]) | (stops > ends[:, 1:])] = np.nan
    stops.sort()
    stops[:, 1:][stops[:, 1:] == stops[:, :-1]] = np.nan
    stops.sort()
    return np.ascontiguousarray(stops[:, : np.count_nonzero(~np.isnan(stops).all(0))])


@dataclass(frozen=True)
class Schedule:
    """Arrays [1 or batch, count] of times multiplied by `direction`, so that they increase, padded with
    NaN."""

    outputs: np.ndarray
    stops: np.ndarray
    direction: float
    dtype: torch.dtype
    """Of the given times."""
    output_shifts: Tensor | None = None
    stop_shifts: Tensor | None = None
    """Zeros that carry the gradient of each time, if the times need one."""

    @property
    def ragged(self) -> bool:
        """Whether the rows have times of their own."""
        return len(self.stops) > 1 or len(self.outputs) > 1

    @cached_property
    def _size_in_spacings(self) -> float:
        """The size of the times in units of their mean spacing, in the worst row."""
        first, last = self.outputs[:, :1], last_of(self.outputs)
        size, spans = np.maximum(abs(first), abs(last)), last - first
        usable = (spans > 0) & (spans < np.inf)
        return float((size[usable] / spans[usable]).max(initial=0)) * (self.outputs.shape[1] - 1)

    def field_dtype(self, state: torch.dtype) -> torch.dtype:
        """The state's dtype, unless that is too coarse to tell the given times apart."""
        if self.dtype.itemsize <= state.itemsize:
            return state
        blurred = torch.finfo(state).eps * self._size_in_spacings > (0.01 if state.itemsize > 2 else 0.5)
        return self.dtype if blurred else state


def make_schedule(
    t: Tensor,
    *,
    at_outputs: bool = False,
    grid: Tensor | None = None,
    extra: Sequence[np.ndarray] = (),
    jump_times: Tensor | None = None,
) -> Schedule:
    """The schedule of a solve. Steps always stop at both ends of the span.

    Args:
        t: The output times, [times] or [times, rows].
        at_outputs: Whether steps also stop at each output. Default False.
        grid: [count], times to stop at in place of the outputs. Default None.
        extra: More times to stop at, each [1 or rows, count]. Default none.
        jump_times: [count], times to stop at where the field jumps, which get a gradient. Default None.
    """
    if not t.numel():
        raise UsageError("t is empty. It needs at least the starting time.")
    inner = [*extra, *(by_row(x) for x in (grid, jump_times) if x is not None)]
    if t.ndim == 1 and t.numel() <= _MOST_KEPT_TIMES and not inner:
        schedule = _usual(tuple(values_of(t)), t.dtype, at_outputs)
    else:
        schedule = _arranged(by_row(t), t.dtype, at_outputs and grid is None, inner)
    if any(x is not None and needs_derivative(x) for x in (t, grid, jump_times)):
        return _with_shifts(
            schedule, t, [t if grid is None else grid, *([] if jump_times is None else [jump_times])]
        )
    return schedule


@lru_cache(64)
def _usual(times: tuple[float, ...], dtype: torch.dtype, at_outputs: bool) -> Schedule:
    """Training asks for the same times again and again."""
    return _arranged(np.array([times]), dtype, at_outputs, ())


def _arranged(
    outputs: np.ndarray, dtype: torch.dtype, at_outputs: bool, extra: Sequence[np.ndarray]
) -> Schedule:
    first, last = outputs[:, :1], last_of(outputs)
    direction = -1.0 if not (last > first).any() and (outputs < first).any() else 1.0
    if direction < 0:
        outputs, first, last = -outputs, -first, last_of(-outputs)
    check_order("t", outputs)
    if not np.isfinite(first).all():
        raise UsageError("The first time, of every sample, must be a finite number.")
    ends = np.concatenate([first, last], 1)
    inner = [direction * times for times in extra] + [outputs] * at_outputs
    return Schedule(outputs, _merged(ends, inner) if inner else ends, direction, dtype)


def _with_shifts(schedule: Schedule, t: Tensor, sources: Sequence[Tensor]) -> Schedule:
    """A stop moves with the time among the `sources` that it equals. Of several, the last one counts."""

    def shifts(times: Tensor) -> Tensor:
        finite = times.double().nan_to_num(0, 0, 0).reshape(len(times), -1).T
        return schedule.direction * (finite - finite.detach())

    stop_shifts = t.new_zeros(schedule.stops.shape, dtype=torch.float64)
    for source in (x for x in sources if len(x)):
        times = schedule.direction * by_row(source)
        order = np.argsort(times, axis=1, kind="stable")
        found = positions(np.take_along_axis(times, order, 1), schedule.stops).clip(max=times.shape[1] - 1)
        index = np.take_along_axis(order, found, 1)
        moves = torch.from_numpy(np.take_along_axis(times, index, 1) == schedule.stops).to(t.device)
        moving = (
            shifts(source.to(t.device)).expand(len(index), -1).gather(1, torch.from_numpy(index).to(t.device))
        )
        stop_shifts = torch.where(moves, moving, stop_shifts)
    return replace(schedule, output_shifts=shifts(t), stop_shifts=stop_shifts)
