"""The level of each series: the mean and scale that standardise it, and the sign that it keeps."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel

from nnode.data import Table
from nnode.data.encoding import mean_and_std

MIN_TRAINING_VALUES = 12
"""With fewer, a standard deviation is too uncertain, and the series is treated as a new one."""


class Level(BaseModel, frozen=True):
    """What is known of one series, with an entry for each target."""

    mean: list[float]
    scale: list[float]
    sign: list[int]
    """1 if no value was negative, −1 if some were and none was positive, and otherwise 0."""

    @classmethod
    def fit(cls, rows: Table, targets: list[str]) -> Self:
        """Measure the `targets` in the `rows` of one series."""
        entries = []
        # One target at a time, so that a large table is not copied whole.
        for name in targets:
            values = rows.numbers([name], missing=True)
            mean, std = mean_and_std(values)[:, 0].tolist()
            sign = 1 if not (values < 0).any() else 0 if (values > 0).any() else -1
            entries.append((mean, std or abs(mean) or 1.0, sign))
        means, scales, signs = map(list, zip(*entries, strict=True))
        return cls(mean=means, scale=scales, sign=signs)


def runs_of_labels(table: Table, group: str | None) -> dict[str, slice]:
    """Return the rows of each series in a table that is sorted by `group`. Without one, the label is ""."""
    if group is None:
        return {"": slice(0, len(table))}
    codes, labels = table.codes(group)
    edges = np.searchsorted(codes, np.arange(len(labels) + 1))
    return {label: slice(edges[k], edges[k + 1]) for k, label in enumerate(labels)}


def fit_levels(train: Table, targets: list[str], group: str | None) -> dict[str, Level]:
    """Return by label the level of each series that has enough training rows."""
    series = {label: train.take(rows) for label, rows in runs_of_labels(train, group).items()}
    return {
        label: Level.fit(rows, targets)
        for label, rows in series.items()
        if group is None or min(rows.present(name).sum() for name in targets) >= MIN_TRAINING_VALUES
    }


@dataclass(frozen=True)
class Levels:
    """The levels of the series in one table, as arrays `[series, targets]`."""

    labels: list[str]
    starts: np.ndarray
    """`[series]`: the first row of each."""
    mean: np.ndarray
    scale: np.ndarray
    sign: np.ndarray
    sign_ends: np.ndarray
    """The first row that has the other sign. Forecasts from there on may have either."""

    @classmethod
    def of(cls, table: Table, targets: list[str], runs: dict[str, slice], levels: list[Level]) -> Self:
        """Arrange the `levels` of the series whose rows in `table` are `runs`."""
        mean, scale, sign = (np.array([getattr(one, key) for one in levels]) for key in Level.model_fields)
        starts = np.array([rows.start for rows in runs.values()])
        sign_ends = np.empty(sign.shape, np.int64)
        for k, name in enumerate(targets):
            signs = np.repeat(sign[:, k].astype(np.int8), np.diff(starts, append=len(table)))
            contrary = np.append(np.flatnonzero(table.values(name, missing=True) * signs < 0), len(table))
            sign_ends[:, k] = contrary[np.searchsorted(contrary, starts)]
        return cls(list(runs), starts, mean, scale, sign, sign_ends)

    def series_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the series to which each of `rows` belongs."""
        return np.searchsorted(self.starts, rows, side="right") - 1

    def units(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the scale of the forecasts from these rows, each `[origins, 1, targets]`."""
        series = self.series_of(origins)
        return self.mean[series, None], self.scale[series, None]

    def signs(self, origins: np.ndarray) -> np.ndarray:
        """Return the sign that the forecasts from these rows keep, or 0, as `[origins, 1, targets]`."""
        series = self.series_of(origins)
        return (self.sign[series] * (origins[:, None] < self.sign_ends[series]))[:, None]

    def with_signs(self, forecasts: np.ndarray, origins: np.ndarray) -> np.ndarray:
        """Return `[origins, horizon, targets]` with zero in place of a sign that the series never had."""
        return np.where(forecasts * self.signs(origins) < 0, 0.0, forecasts)
