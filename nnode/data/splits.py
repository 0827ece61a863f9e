"""Dividing a table into training, validation and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnode.config.data import DataSettings, Selection, row_ranges
from nnode.data.reading import read_table
from nnode.data.table import Table, number_label
from nnode.errors import ConfigError, DataError

REPLICATES = 10
"""Duplicate rows stay together, unless they are replicates of a few settings, which every part needs.

They are replicates if each distinct row has on average this many copies, and at least as many copies as there
are distinct rows. Many distinct rows with ten copies each are an oversampled table instead.
"""


@dataclass(frozen=True)
class Parts:
    """The training, validation and test rows. A part that was turned off has no rows."""

    train: Table
    validation: Table
    test: Table

    def nonempty(self) -> dict[str, Table]:
        """Return the parts that have rows, by name."""
        return {name: part for name, part in vars(self).items() if len(part)}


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
    """Split `table` as `settings.rows`, `settings.test` and `settings.validation` say.

    The other arguments decide which rows a fraction holds out. By default, the rows are random.

    Args:
        table: The rows to split.
        settings: A config's `data` section.
        time: A column of dates or times. The latest rows are held out, and each part is sorted by it.
        ordered: Hold out the last rows, although there is no `time`.
        group: A column of labels. If it has several, whole groups are held out, even with `time`.
        stratify: A column of classes, of each of which the same share is held out.
        features: Rows that agree in these columns (by default, in all) stay in one part of a random split.
    """
    if time is not None:
        table = table.take(np.argsort(table.values(time), kind="stable"))
    splitter = _Splitter(settings, time, ordered or time is not None, group, stratify, features)
    train = table if settings.rows is None else table.take(_in_rows(table, settings.rows, "data.rows"))
    test, train = splitter.hold_out("test", table, train)
    if test.columns is table.columns:  # not from another file or other columns
        table = _without(table, test)
    validation, train = splitter.hold_out("validation", table, train)
    return Parts(train, validation, test)


@dataclass(frozen=True)
class _Splitter:
    """The arguments of `split`, and the ways of choosing held-out rows."""

    settings: DataSettings
    time: str | None
    ordered: bool
    group: str | None
    stratify: str | None
    features: Sequence[str] | None

    def hold_out(self, part: str, available: Table, train: Table) -> tuple[Table, Table]:
        """Return the rows of `part`, "test" or "validation", and the rows of `train` that remain.

        A fraction is taken from `train`. Named rows come from `available`, which ignores `data.rows`.
        """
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
                available.column(name)  # raises if there is no such column
            return available.with_columns(counterparts), train
        else:
            held = available.take(self._named(available, holdout, key))
        rest = _without(train, held)
        if not len(held) or not len(rest):
            outcome = "leaves no rows to train on" if len(held) else "selects no rows"
            raise ConfigError(f"{key} {outcome}, of the {len(train):,} left in {train.source}.", key)
        return held, rest

    def _other_file(self, source: object, train: Table) -> Table:
        """Read a held-out file, with its columns named as in `train`."""
        reading = self.settings.model_copy(update=train.reading)
        other = read_table(source, reading, original=False).matching(train.names)
        return other if self.time is None else other.take(np.argsort(other.values(self.time), kind="stable"))

    def _named(self, table: Table, selection: Selection, key: str) -> np.ndarray:
        """Return a mask of the rows that `selection` names by `rows`, `from` or `groups`."""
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
        """Return a mask of the rows whose time is `start` or later."""
        if self.time is None:
            raise ConfigError(f"{key} needs data.time, the column of dates or times.", key)
        dated = table.kind(self.time) == "date"
        try:
            date = pd.to_datetime(str(start), format="ISO8601") if dated else None
            moment = float(start) if date is None else date.timestamp()
        except ValueError:
            form = "a date such as 2015-01-31" if dated else "a number"
            raise ConfigError(f"{key} must be {form}, like column {self.time}.", key) from None
        # A date that names no zone is meant in the file's.
        is_local = date is not None and date.tz is None
        return table.values(self.time) + is_local * table.offsets(self.time) >= moment

    def _fraction(self, table: Table, fraction: float, part: str) -> np.ndarray:
        """Return a mask of the rows that `fraction` holds out as `part`."""
        if len(table) < 2:
            raise DataError(f"{table.source} has too few rows to hold some out. Set data.{part}: 0.")
        # A row's random key depends on its position alone, so editing one row moves no other.
        # The seed [seed, 0] would give the stream of default_rng(seed), which may have simulated the data.
        generator = np.random.default_rng([self.settings.split_seed, 1 if part == "test" else 2])
        random_keys = generator.random(int(table.rows.max()) + 1)[table.rows]
        groups = table.codes(self.group)[0] if self.group else np.zeros(1)
        if groups.max() > 0:
            return _choose_units(groups, self._classes(table, groups), random_keys, fraction)
        if self.ordered:
            times = np.arange(len(table)) if self.time is None else table.values(self.time)
            return times >= times[-_count(fraction, len(table))]
        duplicates = duplicate_codes(table, table.names if self.features is None else self.features)
        distinct = duplicates.max() + 1
        if len(table) / distinct >= max(REPLICATES, distinct):
            duplicates = np.arange(len(table))
        return _choose_units(duplicates, self._classes(table, None), random_keys, fraction)

    def _classes(self, table: Table, groups: np.ndarray | None) -> np.ndarray:
        """Return each row's class, or zeros without `stratify` or if one of the `groups` mixes classes."""
        if self.stratify is not None:
            classes = table.codes(self.stratify, missing=True)[0]
            if groups is None or np.array_equal(classes[_first_rows(groups)][groups], classes):
                return classes
        return np.zeros(len(table), np.int8)


def cut_rows(table: Table, part: Table, group: str) -> np.ndarray:
    """Return the positions in `part` of rows whose value of `group` also occurs in `table` outside `part`.

    There are none if `part` is from another file or from other columns.
    """
    if part.columns is not table.columns:
        return np.zeros(0, int)
    codes, labels = part.codes(group)
    elsewhere = set(_without(table, part).codes(group)[1])
    return np.flatnonzero(np.array([label in elsewhere for label in labels], bool)[codes])


def duplicate_codes(table: Table, names: Sequence[str]) -> np.ndarray:
    """Return a code from 0 for each row, shared by the rows that agree in the columns `names`."""
    hashes = np.zeros(len(table), np.uint64)
    for name in names:
        is_text = table.kind(name) == "text"
        cells = table.codes(name, missing=True)[0] if is_text else table.unchecked_values(name)
        # Adding 0.0 makes −0 equal to 0, and replacing NaN makes all missing cells equal.
        hashes = pd.util.hash_array(hashes) + pd.util.hash_array(np.nan_to_num(cells + 0.0, nan=-np.inf))
    return np.unique(hashes, return_inverse=True)[1] if names else np.arange(len(table))


def _choose_units(
    units: np.ndarray, classes: np.ndarray, random_keys: np.ndarray, fraction: float
) -> np.ndarray:
    """Return a mask of about `fraction` of each class's rows, made of whole units in a random order.

    All arrays are [rows]. Rows with the same number in `units` stay together. A unit has the class and the
    random key of its first row, and those with the lowest keys are taken.
    """
    firsts, sizes = _first_rows(units), np.bincount(units)
    classes, random_keys = classes[firsts], random_keys[firsts]
    order = np.lexsort((random_keys, classes))
    chosen = np.zeros(len(sizes), bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        totals = np.cumsum(sizes[members])
        # The last unit of a class stays behind, so that every class is trained on.
        if len(members) > 1:
            chosen[members[: np.argmin(np.abs(totals[:-1] - _count(fraction, int(totals[-1])))) + 1]] = True
    return chosen[units]


def _first_rows(units: np.ndarray) -> np.ndarray:
    """Return the index of each unit's first row."""
    return np.unique(units, return_index=True)[1]


def _count(fraction: float, total: int) -> int:
    """Return `fraction` of `total` rows, but at least one, and at least one less than all."""
    return min(max(round(fraction * total), 1), total - 1)


def _group_key(label: str | float) -> str:
    """Return a group's label in a form in which 3, 3.0 and "03" are equal."""
    try:
        return number_label(float(label))
    except ValueError:
        return str(label)


def _without(table: Table, held: Table) -> Table:
    return table.take(~np.isin(table.rows, held.rows))


def _in_rows(table: Table, rows: str | list[int], key: str) -> np.ndarray:
    """Return a mask of the table's rows that lie in the ranges `rows`, which count the file's rows."""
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
