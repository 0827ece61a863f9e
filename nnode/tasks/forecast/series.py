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
from nnode.tasks.forecast.clock import Clock
from nnode.tasks.forecast.derive import Derivation
from nnode.tasks.forecast.settings import ForecastData


def in_order(table: Table, data: ForecastData) -> tuple[Table, np.ndarray]:
    """The rows by group and time, and a mask of those that start a series."""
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


def ages_of(starts: np.ndarray) -> np.ndarray:
    """How many rows lie between each row and the last start."""
    positions = np.arange(len(starts), dtype=np.int32)
    return positions - np.maximum.accumulate(np.where(starts, positions, 0))


def last_known(known: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """For each row, the latest row up to it that is `known`, or else the first of its series."""
    return np.arange(len(known)) - ages_of(known | (ages == 0))


class Layout(BaseModel, frozen=True):
    """All that was learned about the columns, from training rows alone."""

    derivation: Derivation
    scaler: Scaler
    """Of the targets, which are the first channels."""
    others: Encoder
    """The features that are not targets, which are the remaining channels."""
    clock: Clock


@dataclass(frozen=True)
class Series:
    table: Table
    """The columns of time, group and targets."""
    targets: list[str]
    channels: Tensor
    """[channels, rows]. An empty cell repeats the last value before it."""
    observed: Tensor
    """[targets, rows]"""
    ages: np.ndarray
    """The rows before each row in its own series."""
    times: np.ndarray
    """Without a column of times, the ages."""

    @classmethod
    def build(cls, table: Table, ages: np.ndarray, data: ForecastData, layout: Layout, dtype: str) -> Self:
        """From rows in order that have their derived columns. It uses up the table, column by column."""
        kept = table.only([*data.target, *filter(None, [data.time, data.group])])
        count = len(data.target)
        channels = np.zeros((count + layout.others.width, len(table)), dtype)
        observed = np.empty((count, len(table)), bool)
        with np.errstate(over="ignore"):
            for k, name in enumerate(data.target):
                values = table.numbers([name], missing=True)[:, 0]
                observed[k] = ~np.isnan(values)
                channels[k] = (
                    np.where(observed[k], values - layout.scaler.mean[k], 0) / layout.scaler.scale[k]
                )
                _finish(channels[k], table, name, ages)
            for feature in layout.others.features:
                feature.write(table, channels[count : count + len(feature.outputs)].T)
                if isinstance(feature, NumberFeature) and feature.scale > 0:
                    _finish(channels[count], table, feature.name, ages)
                count += len(feature.outputs)
                cast(dict, table.columns).pop(feature.name)
        times = ages.astype(np.float64) if data.time is None else kept.values(data.time)
        return cls(kept, data.target, torch.from_numpy(channels), torch.from_numpy(observed), ages, times)

    def __len__(self) -> int:
        return len(self.ages)

    def truth(self, rows: np.ndarray) -> np.ndarray:
        """The targets at these rows in the user's units, as `[*rows.shape, targets]`."""
        places = self.table.rows[rows]
        return np.stack([self.table.columns[name].values[places] for name in self.targets], axis=-1)


def _finish(channel: np.ndarray, table: Table, name: str, ages: np.ndarray) -> None:
    present = table.present(name)
    if (huge := np.abs(channel) > 1e15).any():
        raise DataError(
            f"{table.where(int(huge.argmax()), name)}: the value is absurdly far from the others."
        )
    if not present.all():
        channel[:] = channel[last_known(present, ages)]
