"""Sampled inputs and impulses, and their values at the stops of a schedule."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode.packing import Packing, members
from nnode.ode.schedule import Schedule, as_times, by_row, check_order, last_of, positions
from nnode.ode.terms import Path


class Signal(NamedTuple):
    """An input u(t), which keeps its first and last values outside its times."""

    times: Tensor
    """[samples], or [samples, batch] padded with NaN."""
    values: Tensor
    """[samples, batch, channels]"""
    interpolation: Literal["hold", "linear"] = "hold"


class Impulses(NamedTuple):
    """Jumps of the state. An output at the time of one is taken after it."""

    times: Tensor
    """[impulses], or [impulses, batch] padded with NaN."""
    values: Any
    """[impulses, batch, ...], or a tuple of these for a tuple state."""


def _checked_times(name: str, times: Any, rows: int) -> np.ndarray:
    times = as_times(name, times)
    if times.requires_grad:
        raise UsageError(f"{name} cannot be given a gradient. Detach it.")
    if times.ndim not in (1, 2) or times.shape[1:] not in ((), (1,), (rows,)):
        raise UsageError(f"{name} must be [count] or [count, {rows}], not {list(times.shape)}.")
    return by_row(times)


class SampledInput:
    """A `Signal` that has been checked against the packed state y, of so many rows."""

    def __init__(self, signal: Any, y: Tensor, rows: int) -> None:
        if not isinstance(signal, tuple | list) or len(signal) not in (2, 3):
            raise UsageError("inputs must be Signal(times, values) or Signal(times, values, 'linear').")
        times, values, interpolation = Signal(*signal)
        if interpolation not in ("hold", "linear"):
            raise UsageError(f"An input's interpolation is 'hold' or 'linear', not {interpolation!r}.")
        self.times = _checked_times("inputs.times", times, rows)
        self.linear = interpolation == "linear"
        check_order("inputs.times", self.times)
        count = self.times.shape[1]
        if not count or np.isnan(self.times[:, 0]).any():
            raise UsageError("inputs needs at least one time for every sample.")
        values = torch.as_tensor(values, dtype=y.dtype, device=y.device)
        if not 1 <= values.ndim <= 3 or values.shape[:2] not in ((count,), (count, 1), (count, rows)):
            raise UsageError(f"inputs.values must be [{count}, {rows}, channels], not {list(values.shape)}.")
        self.values = values[(..., *[None] * (3 - values.ndim))].expand(-1, rows, -1)

    def _take(self, samples: np.ndarray) -> Tensor:
        index = torch.from_numpy(samples).to(self.values.device)
        if len(index) == 1:
            return self.values.index_select(0, index[0])
        return self.values.gather(0, index.T[..., None].expand(-1, -1, self.values.shape[2]))

    def path_from(self, times: np.ndarray, direction: float) -> Path:
        """The signal as a polynomial that begins at each of the times [1 or rows, count], and runs in
        `direction`."""
        times = np.where(np.isfinite(times), times, times[:, :1])
        after = positions(self.times, times, right=direction > 0)
        final = np.count_nonzero(~np.isnan(self.times), 1)[:, None] - 1
        low, high = (after - 1).clip(min=0), np.minimum(after, final)
        level = self._take(low)
        if not self.linear:
            return Path(level[:, None])
        start, end = (np.take_along_axis(self.times, index, 1) for index in (low, high))
        span = level.new_tensor(np.where(end > start, end - start, 1.0).T[..., None])
        slope = (self._take(high) - level) / span
        return Path(
            torch.stack(
                [level + slope * level.new_tensor((times - start).T[..., None]), direction * slope], 1
            )
        )


class SampledImpulses:
    """`Impulses` that have been checked against the packed state y."""

    def __init__(self, impulses: Any, y: Tensor, packing: Packing) -> None:
        if not isinstance(impulses, tuple | list) or len(impulses) != 2:
            raise UsageError("impulses must be Impulses(times, values).")
        self.times = _checked_times("impulses.times", impulses[0], packing.rows)
        count = self.times.shape[1]
        parts = [torch.as_tensor(x).to(y.device) for x in members(impulses[1])]
        try:
            parts = [part.expand(count, *shape) for part, shape in zip(parts, packing.shapes, strict=True)]
            fits = all(
                part.ndim == given.ndim for part, given in zip(parts, members(impulses[1]), strict=True)
            )
        except RuntimeError, ValueError, AttributeError:
            fits = False
        if not fits:
            wanted = " and ".join(str([count, *shape]) for shape in packing.shapes)
            raise UsageError(f"impulses.values must be a tensor of shape {wanted}.")
        packed = parts[0].to(y.dtype) if packing.plain else torch.vmap(packing.pack)(tuple(parts))
        self.values = packed.reshape(count, packing.rows, y.numel() // packing.rows)

    def at_stops(self, schedule: Schedule) -> Tensor:
        """[stops, batch, features]. Impulses outside a sample's span do nothing."""
        if schedule.direction < 0:
            raise UsageError("With impulses, the solve must run forwards in time.")
        stops, values = schedule.stops, self.values
        inside = torch.from_numpy((self.times >= stops[:, :1]) & (self.times <= last_of(stops)))
        index = (
            (torch.from_numpy(positions(stops, self.times)) * inside)
            .T[..., None]
            .to(values.device)
            .expand(values.shape)
        )
        kept = torch.where(inside.T[..., None].to(values.device), values, 0)
        return values.new_zeros(stops.shape[1], *values.shape[1:]).scatter_add(0, index, kept)
