"""Forecasting problems as positions in a series. Their cells are gathered a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.forecast.clock import calendar
from nnode.tasks.forecast.series import Series, ages_of
from nnode.tasks.forecast.settings import ForecastData

BLOCK_CELLS = 500_000


@dataclass(frozen=True)
class Windows:
    series: Series
    lags: int
    horizon: int
    cycles: list
    origins: np.ndarray
    """The last row that each forecast may see."""
    room: np.ndarray
    """How many of the rows after each origin are there to be scored, up to the horizon."""

    @classmethod
    def at(cls, series: Series, origins: np.ndarray, room: np.ndarray, data: ForecastData) -> Self:
        assert data.lags and data.calendar is not None
        return cls(series, data.lags, data.horizon, data.calendar, origins, room)

    @classmethod
    def over(cls, series: Series, scored: np.ndarray, data: ForecastData, reach: int) -> Self:
        """Every forecast of `scored` rows that has its full history. The history may lie outside them."""
        assert data.lags
        goes_on = np.append(scored[1:] & (series.ages[1:] > 0), False)
        room = np.minimum(ages_of(~goes_on[::-1])[::-1], data.horizon)
        seen = np.cumsum(series.observed.numpy().any(0))
        has_truth = seen[np.arange(len(series)) + room] > seen
        origins = np.flatnonzero(has_truth & (series.ages >= reach + data.lags - 1))
        return cls.at(series, origins, room[origins], data)

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, which: np.ndarray | slice) -> Self:
        return replace(self, origins=self.origins[which], room=self.room[which])

    def complete(self) -> Self:
        """Those with the whole horizon ahead of them or, failing that, with the most of it."""
        return self.take(self.room == self.room.max(initial=0))

    def sample(self, most: float) -> Self:
        """At most this many, always the same ones. Even strides could fall in step with a season."""
        if len(self) <= most:
            return self
        return self.take(
            np.sort(np.random.default_rng(0).choice(len(self), max(int(most), 1), replace=False))
        )

    @property
    def cells(self) -> int:
        """The numbers in one window and its answers."""
        return self.lags * len(self.series.channels) + self.horizon * len(self.series.targets)

    def blocks(self) -> Iterator[Self]:
        size = min(max(BLOCK_CELLS // self.cells, 1), 4096)
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def inputs(self) -> tuple[Tensor, Tensor]:
        """The past as `[windows, lags, channels]`, and the calendar of its last row."""
        every = self.series.channels.unfold(1, self.lags, 1).permute(1, 2, 0)
        past = every[torch.from_numpy(self.origins - self.lags + 1)]
        return past, torch.from_numpy(calendar(self.series.times[self.origins], self.cycles)).to(past.dtype)

    def ahead(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are forecast, as `[windows, horizon]`, and which of them are scored."""
        steps = np.arange(1, self.horizon + 1)
        return self.origins[:, None] + np.minimum(steps, self.room[:, None]), steps <= self.room[:, None]

    def answers(self) -> tuple[Tensor, Tensor]:
        """The standardised targets as `[windows, horizon, targets]`, and which of them count."""
        rows, scored = map(torch.from_numpy, self.ahead())
        observed = self.series.observed
        return self.series.channels[: len(observed)].T[rows], observed.T[rows] & scored[..., None]

    def truth(self) -> np.ndarray:
        """The targets in the user's units, and NaN where they do not count."""
        rows, scored = self.ahead()
        return np.where(scored[..., None], self.series.truth(rows), np.nan)
