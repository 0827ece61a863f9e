"""Stretches of records, side by side as padded tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.records import Records


@dataclass(frozen=True)
class Windows:
    """Each tensor is [points, windows, ...]. Numbers are in the user's units; times are float64."""

    points: Tensor
    """The index of each point in its `Records`."""
    time: Tensor
    """NaN past a window's end."""
    given: Tensor
    """The inputs, then the covariates."""
    doses: Tensor
    """Zero past a window's end."""
    outputs: Tensor
    """[points, windows, replicates, outputs], NaN where nothing was observed."""
    at_origin: Tensor
    """[1, windows, 1]: whether the window starts where `initial` formulas hold."""

    @classmethod
    def cut(cls, records: Records, starts: np.ndarray, stops: np.ndarray, like: Tensor) -> Self:
        """Cut windows from the points `starts` up to `stops`, in the dtype and on the device of `like`."""
        points = starts + np.arange(max((stops - starts).max(), 1))[:, None]
        inside = points < stops
        points = np.where(inside, points, np.maximum(stops - 1, starts))
        record = np.searchsorted(records.edges, starts, "right") - 1
        covariates = np.broadcast_to(records.covariates[record], (*points.shape, records.covariates.shape[1]))
        at_origin = records.at_origin[record] & (starts == records.edges[record])
        time = np.where(inside, records.time[points], np.nan)
        time[0] = records.time[starts]
        arrays = (
            np.concatenate([records.inputs[points], covariates], 2),
            records.doses[points] * inside[..., None],
            np.where(inside[..., None, None], records.outputs[points], np.nan),
        )
        given, doses, outputs = (torch.from_numpy(array).to(like) for array in arrays)
        places, times, flags = (
            torch.from_numpy(array).to(like.device) for array in (points, time, at_origin[None, :, None])
        )
        return cls(places, times, given, doses, outputs, flags)

    @classmethod
    def cover(cls, records: Records, horizon: int, max_points: int, like: Tensor) -> Self:
        """Cut each record into the fewest windows of equal length with up to `horizon` observed points.

        If that makes more than `max_points` points, an evenly spaced selection of the windows is returned.
        """
        seen = np.flatnonzero(records.observed)
        record = records.record[seen]
        counts = np.bincount(record, minlength=len(records))
        rank = np.arange(len(seen)) - (np.cumsum(counts) - counts)[record]
        piece = rank * -(-counts // horizon)[record] // counts[record]
        first = np.flatnonzero((rank == 0) | (piece != np.roll(piece, 1)))
        starts = np.where(rank[first] == 0, records.edges[record[first]], seen[first])
        stops = seen[np.append(first[1:], len(seen)) - 1] + 1
        count = max(int(len(starts) * min(max_points / (stops - starts).sum(), 1)), 1)
        kept = np.linspace(0, len(starts) - 1, count).round().astype(int)
        return cls.cut(records, starts[kept], stops[kept], like)

    def __len__(self) -> int:
        return self.time.shape[1]

    @property
    def inside(self) -> Tensor:
        """[points, windows]: whether each point belongs to its window, and is not padding."""
        return ~self.time.isnan()

    def take(self, windows: Tensor | slice) -> Self:
        """Return the windows with these indices."""
        return type(self)(*(getattr(self, field.name)[:, windows] for field in fields(self)))

    def between(self, start: int, stop: int) -> Self:
        """Return the points from `start` up to `stop` of every window."""
        return type(self)(
            *(part if part is self.at_origin else part[start:stop] for part in vars(self).values())
        )

    def decimated(self, stride: int, holds: bool) -> Self:
        """Return the windows with only every `stride`th point. They must be evenly sampled, with no doses.

        The inputs are averaged over `stride` points, so that their integral stays. The average is centred on
        the point that is kept or, if the inputs are held between points, starts there. `stride` is odd.
        """
        kept = torch.arange(0, len(self.time), stride, device=self.time.device)
        near = kept[:, None] + torch.arange(stride, device=kept.device) - (0 if holds else stride // 2)
        given = self.given[near.clamp(0, len(self.time) - 1)].mean(1)
        return type(self)(
            self.points[kept], self.time[kept], given, self.doses[kept], self.outputs[kept], self.at_origin
        )

    def chunks(self, points: int) -> Iterator[slice]:
        """Yield slices of the windows, each with about that many `points`."""
        size = max(points // len(self.time), 1)
        return (slice(start, start + size) for start in range(0, len(self), size))


def batches_by_length(lengths: np.ndarray, points: int) -> Iterator[np.ndarray]:
    """Yield indices of records with similar `lengths`, as many as pad to about `points` points."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = max(points // max(lengths[order[0]], 1), 1)
        yield order[:size]
        order = order[size:]
