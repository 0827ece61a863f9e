"""Sliding windows as positions in a series. Their values are gathered one batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from nnode.tasks.forecast.frequency import calendar
from nnode.tasks.forecast.series import Series, positions_in_runs
from nnode.tasks.forecast.settings import ForecastData

BLOCK_CELLS = 500_000
"""The numbers that are gathered at once outside training."""
BLOCK_VALUES = 12_000
"""The values that are forecast at once. The step decoder holds some hundred numbers for each."""


def standardised_zeros(mean: Tensor, scale: Tensor) -> Tensor:
    """Return the standardised value of zero, from which the linear forecast measures square roots.

    It must be negative, so it is moved for a series that is all zero, or is new and has a negative mean.
    """
    return (-mean / scale).clamp(max=-0.01)


class Inputs(NamedTuple):
    """What the forecasts of some windows are made from, all standardised."""

    past: Tensor
    """`[windows, lags, channels]`"""
    calendar: Tensor
    """`[windows, inputs]`, of the origins."""
    known: Tensor
    """`[windows, horizon, known channels]`. Steps that are not scored repeat the last that is."""
    zeros: Tensor
    """`[windows, 1, targets]`: where each target's zero lies, from `standardised_zeros`."""

    def to(self, device: torch.device) -> Inputs:
        """Return these inputs on `device`."""
        return Inputs(*(x.to(device) for x in self))


@dataclass(frozen=True)
class Windows:
    """A set of forecasting problems: each reads `lags` rows up to its origin, and predicts `horizon` rows."""

    series: Series
    lags: int
    horizon: int
    cycles: list
    """The calendar cycles that are inputs."""
    origins: np.ndarray
    """The last row that each forecast may see."""
    scored_steps: np.ndarray
    """How many of the rows after each origin are there to be scored, up to the horizon."""

    @classmethod
    def at(cls, series: Series, origins: np.ndarray, scored_steps: np.ndarray, data: ForecastData) -> Self:
        """Return the windows at `origins`, with the lags, horizon and calendar of `data`."""
        assert data.lags and data.calendar is not None
        return cls(series, data.lags, data.horizon, data.calendar, origins, scored_steps)

    @classmethod
    def over(cls, series: Series, scored: np.ndarray, data: ForecastData, reach: int) -> Self:
        """Return every window that forecasts rows of the mask `scored` and has its full history.

        The history may lie outside the mask. `reach` is the further history that derived columns need.
        """
        assert data.lags
        next_is_scored = np.append(scored[1:] & (series.positions[1:] > 0), False)
        scored_steps = np.minimum(positions_in_runs(~next_is_scored[::-1])[::-1], data.horizon)
        seen = np.cumsum(series.observed.numpy().any(0))
        has_truth = seen[np.arange(len(series)) + scored_steps] > seen
        origins = np.flatnonzero(has_truth & (series.positions >= reach + data.lags - 1))
        return cls.at(series, origins, scored_steps[origins], data)

    def __len__(self) -> int:
        return len(self.origins)

    def take(self, which: np.ndarray | slice) -> Self:
        """Return the windows at these positions, or where this mask is true."""
        return replace(self, origins=self.origins[which], scored_steps=self.scored_steps[which])

    def complete(self) -> Self:
        """Return the windows whose whole horizon is scored or, if there are none, the most of it."""
        return self.take(self.scored_steps == self.scored_steps.max(initial=0))

    def sample(self, count: float) -> Self:
        """Return at most `count` windows, in order and always the same ones.

        They are drawn at random, since an even stride could fall in step with a season.
        """
        if len(self) <= count:
            return self
        return self.take(
            np.sort(np.random.default_rng(0).choice(len(self), max(int(count), 1), replace=False))
        )

    @property
    def distinct_times(self) -> int:
        """The number of different times among the origins: the windows, with parallel series counted once."""
        return len(np.unique(self.series.times[self.origins]))

    @property
    def cells(self) -> int:
        """The count of numbers in one window's past and future."""
        series = self.series
        return self.lags * len(series.channels) + self.horizon * (len(series.targets) + len(series.known))

    def blocks(self) -> Iterator[Self]:
        """Yield the windows in order, in blocks of about `BLOCK_CELLS` numbers."""
        values = self.horizon * len(self.series.targets)
        size = max(min(BLOCK_CELLS // self.cells, BLOCK_VALUES // values, 4096), 1)
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def inputs(self) -> Inputs:
        """Return the inputs of these windows."""
        series = self.series
        # Gathered in the order of the memory, in which a channel's lags are one copy.
        all_windows = sliding_window_view(series.channels.numpy(), self.lags, axis=1)
        past = torch.from_numpy(all_windows[:, self.origins - self.lags + 1]).permute(1, 2, 0)
        cycles = torch.from_numpy(calendar(series.timeline.local(self.origins), self.cycles))
        known = past.new_zeros(len(self), self.horizon, 0)
        if series.known:
            known = torch.from_numpy(series.channels.numpy()[series.known, self.ahead()[0][..., None]])
        return Inputs(past, cycles.to(past.dtype), known, self.zeros())

    def zeros(self) -> Tensor:
        """Return `Inputs.zeros`."""
        return standardised_zeros(*map(torch.from_numpy, self.units())).to(self.series.channels.dtype)

    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the scale that standardise the targets, each `[windows, 1, targets]`."""
        return self.series.levels.units(self.origins)

    def in_user_units(self, standardised: np.ndarray) -> np.ndarray:
        """Return forecasts `[windows, horizon, targets]` in the user's units, with their series' signs."""
        mean, scale = self.units()
        return self.series.levels.with_signs(standardised * scale + mean, self.origins)

    def forecasts(self, model: Callable[[Inputs], Tensor], device: torch.device) -> np.ndarray:
        """Return what `model` forecasts on `device`, as `[windows, horizon, targets]` in the user's units."""
        # Preallocated: small results kept between large temporary blocks would fragment the heap.
        forecasts, start = np.empty((len(self), self.horizon, len(self.series.targets))), 0
        for block in self.blocks():
            standardised = model(block.inputs().to(device)).cpu().numpy()
            forecasts[start : start + len(block)] = block.in_user_units(standardised)
            start += len(block)
        return forecasts

    def ahead(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that are forecast and a mask of the scored ones, both `[windows, horizon]`."""
        steps = np.arange(1, self.horizon + 1)
        return self.origins[:, None] + np.minimum(
            steps, self.scored_steps[:, None]
        ), steps <= self.scored_steps[:, None]

    def future(self) -> tuple[Tensor, Tensor]:
        """Return the standardised targets as `[windows, horizon, targets]`, and a mask of the scored ones."""
        rows, scored = map(torch.from_numpy, self.ahead())
        observed = self.series.observed
        return self.series.channels[: len(observed)].T[rows], observed.T[rows] & scored[..., None]

    def truth(self) -> np.ndarray:
        """Return the targets `[windows, horizon, targets]` in the user's units, and NaN where not scored."""
        rows, scored = self.ahead()
        return np.where(scored[..., None], self.series.truth(rows), np.nan)
