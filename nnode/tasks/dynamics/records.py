"""From a table to records: for each, its distinct times in order, with inputs, doses and observations.

A *row* is one of the table, and a *point* is one distinct time of a record. Reading NONMEM's layout adds rows
that the file lacks, such as repeated doses, which the column `ADDED` marks. It also moves a row slightly
later, by the column `DELAY`, to keep the file's order among the rows of one time.
"""

import logging
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel
from torch import Tensor

from nnode.data import Scaler, Table
from nnode.data.nonmem import ADDED, DELAY, INFUSION
from nnode.data.table import normalized
from nnode.errors import DataError
from nnode.tasks.dynamics.settings import SECONDS, Data

log = logging.getLogger(__name__)

MAX_CATEGORIES = 100
"""Each label of a text covariate becomes a feature."""
MAX_EMPTY_REPLICATES = 10**7
"""Every point is padded to the most replicates of any. This bounds the padding."""
MAX_BACKWARD_FRACTION = 1 / 3
"""A record counts as sorted if its time goes back in at most this fraction of its rows. In a shuffled one it
does so in half."""


class ColumnEncoding(BaseModel, frozen=True):
    """How the columns of the training table became numbers."""

    epoch: float | None
    """The first date, in seconds, if the times are dates."""
    categories: dict[str, list[str]]
    """The sorted labels of each text covariate."""
    covariates: list[str]
    """The numeric covariates, and `column=label` for each label of the others."""

    @classmethod
    def fit(cls, table: Table, data: Data) -> Self:
        """Find the encoding of the columns that `data` names, from the training rows in `table`."""
        dated = data.time is not None and table.kind(data.time) == "date"
        categories = {
            name: _commonest_spellings(table, name) for name in data.covariates if table.kind(name) == "text"
        }
        names = []
        for name in data.covariates:
            if len(categories.get(name, ())) > MAX_CATEGORIES:
                raise DataError(f"{table.source}, column {name} has over {MAX_CATEGORIES} labels.")
            names += [f"{name}={label}" for label in categories[name]] if name in categories else [name]
        epoch = float(table.values(str(data.time)).min()) if dated else None
        return cls(epoch=epoch, categories=categories, covariates=names)


def _commonest_spellings(table: Table, name: str) -> list[str]:
    """Return a column's sorted labels. Of those that differ only in case or spacing, the commonest stays."""
    codes, labels = table.codes(name, missing=True)
    rarest_first = np.argsort(np.bincount(codes[codes >= 0]), kind="stable")
    return sorted({normalized(labels[code]): labels[code] for code in rarest_first}.values())


@dataclass(frozen=True)
class Records:
    """Records end to end. A point is one time of one record; several rows may share it."""

    table: Table
    point: np.ndarray
    """The point of each row of the table."""
    edges: np.ndarray
    """Record r has the points from `edges[r]` up to `edges[r + 1]`."""
    time: np.ndarray
    """[points]"""
    inputs: np.ndarray
    """[points, inputs], with empty cells filled."""
    doses: np.ndarray
    """[points, impulses], zero where none was given."""
    outputs: np.ndarray
    """[points, replicates, outputs], NaN where nothing was observed."""
    covariates: np.ndarray
    """[records, covariates]"""
    at_origin: np.ndarray
    """Whether each record is the start of its experiment, where `initial` formulas hold."""
    warmup: np.ndarray
    """[records]: the number of first points whose outputs a prediction may read."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def record(self) -> np.ndarray:
        """The record of each point."""
        return np.repeat(np.arange(len(self)), np.diff(self.edges))

    @property
    def scored(self) -> np.ndarray:
        """Whether each point lies after its record's warm-up."""
        return np.arange(len(self.time)) >= (self.edges[:-1] + self.warmup)[self.record]

    @cached_property
    def rows(self) -> np.ndarray:
        """For each point, the position of its first row among the file's rows and any added ones."""
        rows = np.full(len(self.time), len(self.table.lines))
        np.minimum.at(rows, self.point, self.table.rows)
        return rows

    @property
    def in_file(self) -> np.ndarray:
        """Whether each row of the table is one of the file's, and was not added by its layout."""
        return self.table.values(ADDED) == 0 if ADDED in self.table else np.ones(len(self.table), bool)

    @cached_property
    def observed(self) -> np.ndarray:
        """Whether each point has any observation."""
        return ~np.isnan(self.outputs).all((1, 2))

    @property
    def given(self) -> np.ndarray:
        """[points, inputs + covariates]: all that the model is given at each point, apart from doses."""
        return np.hstack([self.inputs, self.covariates[self.record]])

    @property
    def mean_outputs(self) -> np.ndarray:
        """[points, outputs]: the mean of the replicates, NaN where there is none."""
        with np.errstate(invalid="ignore"):
            return np.nansum(self.outputs, 1) / (~np.isnan(self.outputs)).sum(1)

    def interpolated_outputs(self, scaler: Scaler) -> np.ndarray:
        """Return `mean_outputs`, standardised. Missing ones are interpolated in their record, or are 0."""
        values = scaler.transform(self.mean_outputs)
        for record in np.unique(self.record[np.isnan(values).any(1)]):
            span = slice(self.edges[record], self.edges[record + 1])
            time = self.time[span]
            for column in values[span].T:
                known = ~np.isnan(column)
                column[:] = np.interp(time, time[known], column[known]) if known.any() else 0
        return values

    def file_rows(self, points: Tensor) -> Tensor:
        """Return `rows` for a tensor of points, on its device."""
        return torch.from_numpy(self.rows).to(points.device)[points]


def group_codes(table: Table, data: Data) -> np.ndarray:
    """Return [rows]: a number for each row's group that does not depend on the order of the rows."""
    if data.group is None:
        return np.zeros(len(table), int)
    codes, labels = table.codes(data.group)
    return np.argsort(sorted(range(len(labels)), key=lambda code: (len(labels[code]), labels[code])))[codes]


def times(table: Table, data: Data, encoding: ColumnEncoding) -> np.ndarray:
    """Return [rows]: each row's time. Without a time column, each group counts from its first row."""
    if data.time is None:
        whole = table.whole()
        groups = group_codes(whole, data)
        order = np.argsort(groups, kind="stable")
        place = np.argsort(order) - np.searchsorted(groups[order], groups)
        return place[table.rows] * (data.dt or 1.0)
    values = table.values(data.time) + (table.values(DELAY) if data.layout else 0)
    if (table.kind(data.time) == "date") != (encoding.epoch is not None):
        kind = "numbers" if encoding.epoch is None else "dates"
        raise DataError(f"{table.source}, column {data.time} must hold {kind}, as in training.")
    return values if encoding.epoch is None else (values - encoding.epoch) / SECONDS[data.time_unit]


def read_records(
    table: Table,
    data: Data,
    encoding: ColumnEncoding,
    record: np.ndarray | None = None,
    *,
    only_warmup: bool = False,
) -> Records:
    """Sort a table into records, and merge the rows that share a time.

    Args:
        table: The rows to read.
        data: Names the columns.
        encoding: How dates and labels become numbers.
        record: [rows], a number that tells each row's record. The default, None, is one for each group.
        only_warmup: Whether to leave outputs after the warm-up unread, as a prediction must. Their columns
            may then be absent. Default: False.
    """
    if not len(table):
        raise DataError(f"{table.source} has no rows.")
    record = np.unique(group_codes(table, data) if record is None else record, return_inverse=True)[1]
    row_times = times(table, data, encoding)
    order = np.lexsort((row_times, record))
    first = np.append(True, (np.diff(row_times[order]) != 0) | (np.diff(record[order]) != 0))
    point = np.empty(len(table), int)
    point[order] = np.cumsum(first) - 1
    time, owner = row_times[order][first], record[order][first]
    edges = np.searchsorted(owner, np.arange(owner[-1] + 2))

    doses = np.zeros((len(time), len(data.impulses)))
    np.add.at(doses, point, np.nan_to_num(table.numbers(list(data.impulses.values()), missing=True)))

    warmup = warmup_points(table, point, edges, data.warmup)
    readable = point - edges[record] < warmup[record] if only_warmup else np.ones(len(table), bool)
    values = np.full((len(table), len(data.outputs)), np.nan)
    for column, name in enumerate(data.outputs):
        if name in table or not only_warmup:
            values[readable, column] = table.take(readable).numbers([name], missing=True)[:, 0]

    return Records(
        table,
        point,
        edges,
        time,
        _inputs(table, data, point, edges, time),
        doses,
        _replicates(table, values, point, len(time)),
        _covariates(table, data, encoding, record),
        at_origin=np.ones(len(edges) - 1, bool),
        warmup=warmup,
    )


def warmup_points(
    table: Table, point: np.ndarray, edges: np.ndarray, rows: int, skipped: np.ndarray | int = 0
) -> np.ndarray:
    """Return [records]: the number of points up to the end of each record's warm-up.

    The warm-up starts after the first `skipped` points, which the result includes, and has `rows` of the
    file's distinct times.

    `point` and `edges` are those of `Records`. Points that a layout has added or delayed do not count.
    """
    counted = np.arange(edges[-1])
    if ADDED in table:
        counted = np.unique(point[table.values(ADDED) + table.values(DELAY) == 0])
    # The warm-up ends just before the next point that counts, so that it takes in the added points between.
    following = np.minimum(np.searchsorted(counted, edges[:-1] + skipped) + rows, len(counted))
    return np.minimum(np.append(counted, edges[-1])[following], edges[1:]) - edges[:-1]


def check_clock(table: Table, data: Data) -> None:
    """Refuse a record whose time starts again with a second dose, since the two doses would be added up.

    `table` holds all rows of a file. A shuffled record is not checked, since its time goes back anyway.
    """
    if not (data.time and len(table) and (data.impulses or data.layout)):
        return
    rows = np.flatnonzero(table.values(ADDED) == 0) if data.layout else np.arange(len(table))
    groups = group_codes(table, data)[rows]
    rows, groups = rows[np.argsort(groups, kind="stable")], np.sort(groups)
    time, same = table.values(data.time)[rows], np.append(False, np.diff(groups) == 0)
    back = same & (time < np.roll(time, 1))
    in_order = np.bincount(groups, back) <= MAX_BACKWARD_FRACTION * np.bincount(groups)
    columns = [*data.impulses.values(), *(name for name in data.inputs if name.startswith(INFUSION))]
    doses = np.nan_to_num(table.numbers(columns, missing=True))[rows]
    for dosed in (doses != 0).T & in_order[groups]:
        events = pd.DataFrame({"group": groups, "time": time, "run": np.cumsum(back)})[dosed]
        again = events.duplicated(["group", "time"]) & ~events.duplicated()
        for place in again.index[again][:1]:
            raise DataError(
                f"{table.where(rows[place], data.time)}: the clock restarts, and gives a second dose at the "
                "same time. Give each occasion a group of its own, or count the time on from the first."
            )


def _single(table: Table, name: str, values: np.ndarray, unit: np.ndarray, clash: str) -> np.ndarray:
    """Return the one value in the rows of each `unit`, or NaN. Two values raise the message `clash`."""
    single = np.full(unit.max() + 1, np.nan)
    present = np.flatnonzero(~np.isnan(values))
    single[unit[present[::-1]]] = values[present[::-1]]
    differs = present[single[unit[present]] != values[present]]
    if len(differs):
        raise DataError(f"{table.where(differs[0], name)}: {clash}")
    return single


def _inputs(table: Table, data: Data, point: np.ndarray, edges: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return [points, inputs]. An empty cell is filled as `data.interpolation` says: held, or linearly."""
    inputs = np.empty((len(time), len(data.inputs)))
    clash = "an earlier row has the same time and another value. If they are two records, set data.group."
    for column, name in enumerate(data.inputs):
        values = _single(table, name, table.numbers([name], missing=True)[:, 0], point, clash)
        for record in np.unique(np.searchsorted(edges, np.flatnonzero(np.isnan(values)), "right") - 1):
            span = slice(edges[record], edges[record + 1])
            known = ~np.isnan(values[span])
            if not known.any():
                row = int(np.argmax(point == span.start))
                raise DataError(f"{table.where(row, name)}: this input has no value in the whole record.")
            if data.interpolation in ("linear", "fit"):
                values[span] = np.interp(time[span], time[span][known], values[span][known])
            else:
                values[span] = values[span][known][np.maximum(np.cumsum(known) - 1, 0)]
        inputs[:, column] = values
    return inputs


def _replicates(table: Table, values: np.ndarray, point: np.ndarray, points: int) -> np.ndarray:
    """Return [points, replicates, outputs] from `values` [rows, outputs], padded with NaN."""
    rows, columns = np.nonzero(~np.isnan(values))
    cell = point[rows] * values.shape[1] + columns
    order = np.argsort(cell, kind="stable")
    rows, columns, cell = rows[order], columns[order], cell[order]
    turn = np.arange(len(rows)) - np.searchsorted(cell, cell)
    replicates = turn.max(initial=0) + 1
    if points * (replicates - 1) > len(rows) + MAX_EMPTY_REPLICATES:
        raise DataError(
            f"{table.where(rows[turn.argmax()])}: {replicates:,} rows share this time. Check the time column."
        )
    outputs = np.full((points, replicates, values.shape[1]), np.nan)
    outputs[point[rows], turn, columns] = values[rows, columns]
    return outputs


def _covariates(table: Table, data: Data, encoding: ColumnEncoding, record: np.ndarray) -> np.ndarray:
    """Return [records, covariates], with a column of 0 and 1 for each label of a text covariate."""
    columns = [np.empty((record.max() + 1, 0))]
    for name in data.covariates:
        labels = encoding.categories.get(name)
        if labels is None:
            values = table.numbers([name], missing=True)[:, 0]
        else:
            codes, found = table.codes(name, missing=True)
            alike = {normalized(label): place for place, label in enumerate(labels)}
            places = [labels.index(one) if one in labels else alike.get(normalized(one), -1) for one in found]
            for label in sorted(compress(found, np.equal(places, -1))):
                log.warning(f"{table.source}, column {name}: no training record has the label {label}.")
            values = np.array([*places, np.nan])[codes]
        advice = "List a column that changes under data.inputs" + ", or set data.group" * (not data.group)
        clash = f"a covariate has one value in each record. {advice}."
        single = _single(table, name, values, record, clash)
        if np.isnan(single).any():
            row = int(np.argmax(np.isnan(single)[record]))
            raise DataError(f"{table.where(row, name)}: this covariate has no value in the whole record.")
        columns.append(single[:, None] if labels is None else single[:, None] == np.arange(len(labels)))
    return np.hstack(columns)
