"""A table as standardised channels in order of time, held once however many lags read them."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self, cast

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from nnode.data import Encoder, Scaler, Table
from nnode.data.encoding import NumberFeature
from nnode.errors import DataError
from nnode.tasks.forecast.derive import DerivedColumns
from nnode.tasks.forecast.frequency import Frequency
from nnode.tasks.forecast.levels import Level, Levels, runs_of_labels
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.timeline import Timeline


def sorted_by_series(table: Table, data: ForecastData) -> tuple[Table, np.ndarray]:
    """Return the rows sorted by group and time, and a mask of those that start a series.

    Two rows of one series with the same time are an error.
    """
    if data.time is not None:
        table = table.take(np.argsort(table.values(data.time), kind="stable"))
    starts = np.arange(len(table)) == 0
    if data.group is not None:
        codes, labels = table.codes(data.group)
        # By name, so that the order of the file does not matter.
        codes = np.argsort(np.argsort(labels))[codes]
        table, starts = table.take(np.argsort(codes, kind="stable")), np.diff(np.sort(codes), prepend=-1) > 0
    if data.time is not None:
        repeated = (np.diff(table.values(data.time), prepend=np.nan) == 0) & ~starts
        if repeated.any():
            row = int(repeated.argmax())
            twin = table.lines[table.rows[row - 1]]
            raise DataError(
                f"{table.where(row, data.time)}: {table.line_word} {twin} has the same time. "
                "Remove one or, if the file holds several series, name their column in data.group."
            )
    return table, starts


def positions_in_runs(starts: np.ndarray) -> np.ndarray:
    """Return each row's distance from the latest row up to it where the mask `starts` is true."""
    rows = np.arange(len(starts), dtype=np.int32)
    return rows - np.maximum.accumulate(np.where(starts, rows, 0))


def last_observed(known: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return for each row the latest row up to it that is `known`, or else the first of its series."""
    return np.arange(len(known)) - positions_in_runs(known | (positions == 0))


class Preprocessing(BaseModel, frozen=True):
    """How a table becomes channels. It is fitted on training rows alone, and stored with the run."""

    derivation: DerivedColumns
    scaler: Scaler
    """Standardises the targets, which are the first channels, if there are no `levels`."""
    levels: dict[str, Level] | None = None
    """The level of each series, by its label. Runs of earlier versions have none, and keep no sign."""
    others: Encoder
    """Encodes the features that are not targets, which are the remaining channels."""
    clock: Frequency
    """The sampling frequency."""
    offsets: list[float] | None = None
    """The UTC offsets of the training rows. Runs of earlier versions have None, and work in UTC."""
    has_gaps: bool = True
    """Whether the training rows may have skipped times, as trading days skip holidays."""
    fills_gaps: bool = False
    """Whether a row without a target is added for each skipped time."""
    fill_season: int = 0
    """Unless it is 0, a missing target repeats the latest value a multiple of so many rows earlier."""

    @property
    def pooled(self) -> Level:
        """The level of all series together, which keeps no sign."""
        return Level(mean=self.scaler.mean, scale=self.scaler.scale, sign=[0] * len(self.scaler.mean))

    def known_channels(self, data: ForecastData) -> list[int]:
        """Return the positions of the channels that encode `data.known`."""
        columns = [feature.name for feature in self.others.features for _ in feature.outputs]
        return [k for k, name in enumerate(columns, len(data.target)) if name in data.known]

    def columns(self, data: ForecastData) -> dict[str, slice]:
        """Return the channels of each feature, by its name."""
        widths = dict.fromkeys(data.target, 1) | {one.name: len(one.outputs) for one in self.others.features}
        edges = pairwise(accumulate(widths.values(), initial=0))
        return {
            name: slice(*ends)
            for name, ends in zip(widths, edges, strict=True)
            if name in (data.features or [])
        }

    def levels_in(self, table: Table, data: ForecastData, history: int | None) -> Levels:
        """Return the levels of the series in a sorted table.

        A series that training lacked is measured on its first `history` rows, or on all if that is None.
        """
        runs = runs_of_labels(table, data.group)
        levels = [
            self.pooled
            if self.levels is None
            else self.levels.get(label) or Level.fit(table.take(rows).take(slice(history)), data.target)
            for label, rows in runs.items()
        ]
        return Levels.of(table, data.target, runs, levels)


@dataclass(frozen=True)
class Series:
    """One or more time series laid end to end, as standardised channels."""

    table: Table
    """The columns of time, group and targets."""
    targets: list[str]
    channels: Tensor
    """`[channels, rows]`. A missing value repeats the last one, or that which `fill_by_season` gives."""
    observed: Tensor
    """`[targets, rows]`: whether the target has a value."""
    positions: np.ndarray
    """Each row's position in its own series, from 0."""
    timeline: Timeline
    """Each row's time or, without a column of times, its position."""
    levels: Levels
    known: list[int]
    """The positions of the channels whose future is known."""

    @classmethod
    def build(
        cls,
        table: Table,
        positions: np.ndarray,
        data: ForecastData,
        preprocessing: Preprocessing,
        dtype: str,
        history: int | None,
    ) -> Self:
        """Encode sorted rows that have their derived columns, as `dtype`.

        Each feature is removed from `table` once it is encoded, so that a large table is not held twice.
        `history` is that of `Preprocessing.levels_in`.
        """
        kept = table.only([*data.target, *filter(None, [data.time, data.group])])
        count, levels = len(data.target), preprocessing.levels_in(kept, data, history)
        lengths = np.diff(levels.starts, append=len(table))
        channels = np.zeros((count + preprocessing.others.width, len(table)), dtype)
        observed = np.empty((count, len(table)), bool)
        with np.errstate(over="ignore"):
            for k, name in enumerate(data.target):
                values = table.numbers([name], missing=True)[:, 0]
                observed[k] = ~np.isnan(values)
                mean, scale = (np.repeat(units[:, k], lengths) for units in (levels.mean, levels.scale))
                channels[k] = np.where(observed[k], values - mean, 0) / scale
                _check_and_fill(channels[k], table, name, positions)
            for feature in preprocessing.others.features:
                feature.write(table, channels[count : count + len(feature.outputs)].T)
                if isinstance(feature, NumberFeature) and feature.scale > 0:
                    _check_and_fill(channels[count], table, feature.name, positions)
                count += len(feature.outputs)
                cast(dict, table.columns).pop(feature.name)
        timeline = (
            Timeline(positions.astype(np.float64), preprocessing.clock)
            if data.time is None
            else Timeline.read(kept, data.time, preprocessing.clock, preprocessing.offsets)
        )
        series = cls(
            kept,
            data.target,
            torch.from_numpy(channels),
            torch.from_numpy(observed),
            positions,
            timeline,
            levels,
            preprocessing.known_channels(data),
        )
        series.fill_by_season(preprocessing.fill_season)
        return series

    def change_over(self, lag: int, rows: np.ndarray) -> float:
        """Return the targets' mean absolute change over `lag` rows, into the rows of the mask `rows`."""
        values, observed = self.channels[: len(self.targets)].numpy(), self.observed.numpy() & rows
        pairs = observed[:, lag:] & observed[:, :-lag] & (self.positions[lag:] >= lag)
        return float(np.abs(values[:, lag:] - values[:, :-lag]).mean(where=pairs)) if pairs.any() else np.inf

    def fill_by_season(self, season: int) -> None:
        """Give each missing target the latest value of its series at the same phase, if `season` is not 0."""
        for values, observed in zip(self.channels.numpy(), self.observed.numpy(), strict=False):
            if season and not observed.all():
                rows = np.arange(len(self))
                latest = np.pad(np.where(observed, rows, -1), (0, -len(rows) % season)).reshape(-1, season)
                sources = np.maximum.accumulate(latest).ravel()[: len(rows)]
                usable = rows - sources <= self.positions
                values[usable] = values[sources[usable]]

    @property
    def times(self) -> np.ndarray:
        """`[rows]`: the times of the `timeline`."""
        return self.timeline.times

    def __len__(self) -> int:
        return len(self.positions)

    def truth(self, rows: np.ndarray) -> np.ndarray:
        """Return the targets at these `rows` in the user's units, as `[*rows.shape, targets]`."""
        places = self.table.rows[rows]
        return np.stack([self.table.columns[name].values[places] for name in self.targets], axis=-1)


def _check_and_fill(channel: np.ndarray, table: Table, name: str, positions: np.ndarray) -> None:
    """Refuse a value that would overflow the network, and forward-fill `channel` in place."""
    present = table.present(name)
    if (huge := np.abs(channel) > 1e15).any():
        raise DataError(
            f"{table.where(int(huge.argmax()), name)}: the value is over 1e15 deviations from the mean."
        )
    if not present.all():
        channel[:] = channel[last_observed(present, positions)]
