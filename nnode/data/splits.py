"""Dividing a table into training, validation and test rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nnode.config.data import DataSettings, Selection, row_ranges
from nnode.data.reading import read_table
from nnode.data.table import Table, number_label
from nnode.errors import ConfigError, DataError

REPLICATES = 10
"""Rows that share their features this often, and as often as there are different ones, are replicates of
a few settings, which every part needs. Many different rows with ten copies each are an oversampled table."""


@dataclass(frozen=True)
class Parts:
    """The three parts. One that was turned off has no rows."""

    train: Table
    validation: Table
    test: Table

    def digest(self) -> str:
        """A hash of everything that a run was trained and scored on."""
        parts = (self.train, self.validation, self.test)
        return hashlib.sha256("".join(part.digest() for part in parts).encode()).hexdigest()


def split(
    table: Table,
    settings: DataSettings,
    *,
    time: str | None = None,
    ordered: bool = False,
    group: str | None = None,
    stratify: str | None = None,
    features: Sequence[str] | None = None,
) -> Parts:
    """Split as `settings.rows`, `test` and `validation` say.

    A fraction takes whole groups if the column `group` has several; else the last rows if there is a
    `time` column or the rows are `ordered`; else random rows, the same share of each class in the column
    `stratify`. Rows that agree in all `features` (by default, in all columns) then stay together.
    With `time`, each part is sorted by it.
    """
    if time is not None:
        table = table.take(np.argsort(table.values(time), kind="stable"))
    splitter = _Splitter(settings, time, ordered or time is not None, group, stratify, features)
    train = table if settings.rows is None else table.take(_in_rows(table, settings.rows, "data.rows"))
    test, train = splitter.hold_out("test", table, train)
    if test.columns is table.columns:
        table = _without(table, test)
    validation, train = splitter.hold_out("validation", table, train)
    return Parts(train, validation, test)


@dataclass(frozen=True)
class _Splitter:
    settings: DataSettings
    time: str | None
    ordered: bool
    group: str | None
    stratify: str | None
    features: Sequence[str] | None

    def hold_out(self, part: str, available: Table, train: Table) -> tuple[Table, Table]:
        """The rows of `part`, and the training rows that remain."""
        holdout, key = getattr(self.settings, part), f"data.{part}"
        if holdout == 0:
            return train.take(slice(0)), train
        if not isinstance(holdout, Selection):
            held = train.take(self._fraction(train, holdout, part))
        elif holdout.file is not None:
            return self._other_file(holdout.file, train), train
        elif holdout.columns is not None:
            counterparts = {name: available.column(other) for name, other in holdout.columns.items()}
            for name in counterparts:
                available.column(name)
            return replace(available, columns={**available.columns, **counterparts}), train
        else:
            held = available.take(self._named(available, holdout, key))
        rest = _without(train, held)
        if not len(held) or not len(rest):
            outcome = "leaves no rows to train on" if len(held) else "selects no rows"
            raise ConfigError(f"{key} {outcome}, of the {len(train):,} left in {train.source}.", key)
        return held, rest

    def _other_file(self, source: object, train: Table) -> Table:
        reading = self.settings.model_copy(update=train.reading)
        other = read_table(source, reading, original=False).matching(train.names)
        return other if self.time is None else other.take(np.argsort(other.values(self.time), kind="stable"))

    def _named(self, table: Table, selection: Selection, key: str) -> np.ndarray:
        if selection.rows is not None:
            return _in_rows(table, selection.rows, f"{key}.rows")
        if selection.start is not None:
            return self._from(table, selection.start, f"{key}.from")
        if self.group is None:
            raise ConfigError(f"{key}.groups needs data.group, the column that names the groups.", key)
        codes, labels = table.codes(self.group)
        positions = {_group_key(label): position for position, label in enumerate(labels)}
        for label in selection.groups or []:
            if _group_key(label) not in positions:
                raise ConfigError(
                    f"{key}.groups: {label} is not among the groups left in column {self.group} "
                    f"of {table.source}: {', '.join(labels[:30])}.",
                    f"{key}.groups",
                )
        return np.isin(codes, [positions[_group_key(label)] for label in selection.groups or []])

    def _from(self, table: Table, start: str | float, key: str) -> np.ndarray:
        if self.time is None:
            raise ConfigError(f"{key} needs data.time, the column of dates or times.", key)
        dated = table.kind(self.time) == "date"
        try:
            moment = pd.to_datetime(str(start), format="ISO8601").timestamp() if dated else float(start)
        except ValueError:
            form = "a date such as 2015-01-31" if dated else "a number"
            raise ConfigError(f"{key} must be {form}, like column {self.time}.", key) from None
        return table.values(self.time) >= moment

    def _fraction(self, table: Table, fraction: float, part: str) -> np.ndarray:
        if len(table) < 2:
            raise DataError(f"{table.source} has too few rows to hold some out. Set data.{part}: 0.")
        # A row's lot depends on its place alone, so editing a held-out row moves no other row.
        # A last word of 0 would give the stream of default_rng(seed), which may have made the data itself.
        generator = np.random.default_rng([self.settings.split_seed, 1 if part == "test" else 2])
        lots = generator.random(int(table.rows.max()) + 1)[table.rows]
        groups = table.codes(self.group)[0] if self.group else np.zeros(1)
        if groups.max() > 0:
            return _draw(groups, self._classes(table, groups), lots, fraction)
        if self.ordered:
            clock = np.arange(len(table)) if self.time is None else table.values(self.time)
            return clock >= clock[-_count(fraction, len(table))]
        twins = duplicate_codes(table, table.names if self.features is None else self.features)
        distinct = twins.max() + 1
        if len(table) / distinct >= max(REPLICATES, distinct):
            twins = np.arange(len(table))
        return _draw(twins, self._classes(table, None), lots, fraction)

    def _classes(self, table: Table, groups: np.ndarray | None) -> np.ndarray:
        """Each row's stratum. Groups are stratified only if each holds one class."""
        if self.stratify is not None:
            classes = table.codes(self.stratify, missing=True)[0]
            if groups is None or np.array_equal(classes[_firsts(groups)][groups], classes):
                return classes
        return np.zeros(len(table), np.int8)


def duplicate_codes(table: Table, names: Sequence[str]) -> np.ndarray:
    """A code for each row, from 0, that it shares with the rows that agree with it in these columns."""
    hashes = np.zeros(len(table), np.uint64)
    for name in names:
        column = table.column(name)
        cells = table.codes(name, missing=True)[0] if column.kind == "text" else column.values[table.rows]
        hashes = pd.util.hash_array(hashes) + pd.util.hash_array(np.nan_to_num(cells + 0.0, nan=-np.inf))
    return np.unique(hashes, return_inverse=True)[1] if names else np.arange(len(table))


def _draw(units: np.ndarray, classes: np.ndarray, lots: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of whole units with about `fraction` of the rows of each class, lowest lots first."""
    firsts, sizes = _firsts(units), np.bincount(units)
    classes, lots = classes[firsts], lots[firsts]
    order = np.lexsort((lots, classes))
    chosen = np.zeros(len(sizes), bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        totals = np.cumsum(sizes[members])
        # The last unit of a class stays behind, so that every class is trained on.
        if len(members) > 1:
            chosen[members[: np.argmin(np.abs(totals[:-1] - _count(fraction, totals[-1]))) + 1]] = True
    return chosen[units]


def _firsts(units: np.ndarray) -> np.ndarray:
    return np.unique(units, return_index=True)[1]


def _count(fraction: float, total: int) -> int:
    return min(max(round(fraction * total), 1), total - 1)


def _group_key(label: str | float) -> str:
    try:
        return number_label(float(label))
    except ValueError:
        return str(label)


def _without(table: Table, held: Table) -> Table:
    return table.take(~np.isin(table.rows, held.rows))


def _in_rows(table: Table, rows: str | list[int], key: str) -> np.ndarray:
    total = len(table.lines)
    chosen = np.zeros(total, bool)
    for start, stop in row_ranges(rows):
        if max(abs(start or 0), abs(stop or 0)) > total or not range(total)[start:stop]:
            raise ConfigError(
                f"{key}: {'' if start is None else start}:{'' if stop is None else stop} is not a range "
                f"within the {total:,} rows of {table.source}. Rows count from 0, and the end is excluded.",
                key,
            )
        chosen[start:stop] = True
    return chosen[table.rows]
