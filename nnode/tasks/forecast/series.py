"""A table as standardised channels in order of time, held once however many lags read them."""

from dataclasses import dataclass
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
from nnode.tasks.forecast.settings import ForecastData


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
    """Standardises the targets, which are the first channels."""
    others: Encoder
    """Encodes the features that are not targets, which are the remaining channels."""
    clock: Frequency
    """The sampling frequency."""


@dataclass(frozen=True)
class Series:
    """One or more time series laid end to end, as standardised channels."""

    table: Table
    """The columns of time, group and targets."""
    targets: list[str]
    channels: Tensor
    """`[channels, rows]`. A missing value repeats the last one before it."""
    observed: Tensor
    """`[targets, rows]`: whether the target has a value."""
    positions: np.ndarray
    """Each row's position in its own series, from 0."""
    times: np.ndarray
    """Each row's time or, without a column of times, its position."""

    @classmethod
    def build(
        cls, table: Table, positions: np.ndarray, data: ForecastData, preprocessing: Preprocessing, dtype: str
    ) -> Self:
        """Encode sorted rows that have their derived columns, as `dtype`.

        Each feature is removed from `table` once it is encoded, so that a large table is not held twice.
        """
        kept = table.only([*data.target, *filter(None, [data.time, data.group])])
        count = len(data.target)
        channels = np.zeros((count + preprocessing.others.width, len(table)), dtype)
        observed = np.empty((count, len(table)), bool)
        with np.errstate(over="ignore"):
            for k, name in enumerate(data.target):
                values = table.numbers([name], missing=True)[:, 0]
                observed[k] = ~np.isnan(values)
                mean, scale = preprocessing.scaler.mean[k], preprocessing.scaler.scale[k]
                channels[k] = np.where(observed[k], values - mean, 0) / scale
                _check_and_fill(channels[k], table, name, positions)
            for feature in preprocessing.others.features:
                feature.write(table, channels[count : count + len(feature.outputs)].T)
                if isinstance(feature, NumberFeature) and feature.scale > 0:
                    _check_and_fill(channels[count], table, feature.name, positions)
                count += len(feature.outputs)
                cast(dict, table.columns).pop(feature.name)
        times = positions.astype(np.float64) if data.time is None else kept.values(data.time)
        return cls(
            kept, data.target, torch.from_numpy(channels), torch.from_numpy(observed), positions, times
        )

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
