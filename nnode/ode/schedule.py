"""The times of a solve: the outputs, and the stops that no step may cross."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError

_MOST_KEPT_TIMES = 4096


def as_times(name: str, times: Any) -> Tensor:
    """Python numbers and integers become float64, which loses none of their digits."""
    if isinstance(times, Tensor) and times.is_floating_point():
        return times
    try:
        return torch.as_tensor(times, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} must be a tensor of real times, not {type(times).__name__}.") from None


def by_row(times: Tensor) -> np.ndarray:
    """[times] or [times, batch] as a float64 array [1 or batch, times]."""
    if times.ndim == 1:
        return np.array([times.tolist()])
    return np.array(times.detach().to("cpu", torch.float64).numpy().T, order="C")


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


def positions(grid: np.ndarray, times: np.ndarray, right: bool = False) -> Tensor:
    """`searchsorted`, row by row."""
    rows = max(len(grid), len(times))
    edges, wanted = (torch.from_numpy(np.where(np.isnan(x), np.inf, x)) for x in (grid, times))
    edges = edges[0] if len(edges) == 1 else edges
    return torch.searchsorted(edges.contiguous(), wanted.expand(rows, -1).contiguous(), right=right)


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
    """Arrays [1 or batch, count] of times multiplied by `sign`, so that they increase, padded with NaN."""

    outputs: np.ndarray
    stops: np.ndarray
    sign: float
    dtype: torch.dtype
    """Of the given times."""
    output_shifts: Tensor | None = None
    stop_shifts: Tensor | None = None
    """Zeros that carry the gradient of each time, if the times need one."""

    @property
    def ragged(self) -> bool:
        return len(self.stops) > 1 or len(self.outputs) > 1

    @cached_property
    def addresses(self) -> tuple[int, int]:
        return self.outputs.ctypes.data, self.stops.ctypes.data

    @property
    def inside(self) -> np.ndarray:
        """For each row, a time well within its span."""
        first = self.outputs[:, :1]
        return (first + 0.37 * np.nan_to_num(last_of(self.outputs) - first, posinf=1.0))[:, 0]

    @cached_property
    def _crowding(self) -> float:
        """The size of the times in units of their mean spacing, in the worst row."""
        first, last = self.outputs[:, :1], last_of(self.outputs)
        size, spans = np.maximum(abs(first), abs(last)), last - first
        usable = (spans > 0) & (spans < np.inf)
        return float((size[usable] / spans[usable]).max(initial=0)) * (self.outputs.shape[1] - 1)

    def field_dtype(self, state: torch.dtype) -> torch.dtype:
        """The state's dtype, unless that is too coarse to tell the given times apart."""
        if self.dtype.itemsize <= state.itemsize:
            return state
        blurred = torch.finfo(state).eps * self._crowding > (0.01 if state.itemsize > 2 else 0.5)
        return self.dtype if blurred else state

    def shift_at(self, times: np.ndarray, stops: np.ndarray) -> Tensor:
        """The shift of one time for each row, which keeps its place between the two stops around it."""
        assert self.stop_shifts is not None
        stops = stops.copy()  # autograd keeps an index, and the clocks move on
        rows, after = np.arange(len(times)) % len(self.stops), np.minimum(stops + 1, self.stops.shape[1] - 1)
        low, high = self.stops[rows, stops], self.stops[rows, after]
        with np.errstate(invalid="ignore"):
            share = self.stop_shifts.new_tensor(np.nan_to_num((times - low) / (high - low)))
        return torch.lerp(self.stop_shifts[rows, stops], self.stop_shifts[rows, after], share)


def make_schedule(
    t: Tensor, *, at_outputs: bool = False, grid: Tensor | None = None, extra: Sequence[np.ndarray] = ()
) -> Schedule:
    """Steps stop at both ends, at the `extra` times by row, and at all of `t` or of `grid` if asked."""
    if not t.numel():
        raise UsageError("t is empty. It needs at least the starting time.")
    if t.ndim == 1 and t.numel() <= _MOST_KEPT_TIMES and grid is None and not extra:
        schedule = _usual(tuple(t.tolist()), t.dtype, at_outputs)
    else:
        inner = extra if grid is None else [*extra, by_row(grid)]
        schedule = _arranged(by_row(t), t.dtype, at_outputs and grid is None, inner)
    return _with_shifts(schedule, t, grid) if t.requires_grad and torch.is_grad_enabled() else schedule


@lru_cache(64)
def _usual(times: tuple[float, ...], dtype: torch.dtype, at_outputs: bool) -> Schedule:
    """Training asks for the same times again and again."""
    return _arranged(np.array([times]), dtype, at_outputs, ())


def _arranged(
    outputs: np.ndarray, dtype: torch.dtype, at_outputs: bool, extra: Sequence[np.ndarray]
) -> Schedule:
    first, last = outputs[:, :1], last_of(outputs)
    sign = -1.0 if not (last > first).any() and (outputs < first).any() else 1.0
    if sign < 0:
        outputs, first, last = -outputs, -first, last_of(-outputs)
    check_order("t", outputs)
    if not np.isfinite(first).all():
        raise UsageError("The first time, of every sample, must be a finite number.")
    ends, inner = np.concatenate([first, last], 1), [sign * times for times in extra] + [outputs] * at_outputs
    return Schedule(outputs, _merged(ends, inner) if inner else ends, sign, dtype)


def _with_shifts(schedule: Schedule, t: Tensor, grid: Tensor | None) -> Schedule:
    def shifts(times: Tensor) -> Tensor:
        finite = times.double().nan_to_num(0, 0, 0).reshape(len(times), -1).T
        return schedule.sign * (finite - finite.detach())

    output_shifts = shifts(t)
    source = schedule.outputs if grid is None else schedule.sign * by_row(grid)
    moving = output_shifts if grid is None else shifts(grid)
    index = positions(source, schedule.stops).clamp(max=source.shape[1] - 1)
    moves = np.take_along_axis(source, index.numpy(), 1) == schedule.stops
    index, mask = index.to(moving.device), torch.from_numpy(moves).to(moving.device)
    stop_shifts = moving.expand(len(index), -1).gather(1, index) * mask
    return replace(schedule, output_shifts=output_shifts, stop_shifts=stop_shifts)
