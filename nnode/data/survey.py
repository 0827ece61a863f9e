"""The checks behind `nnode init`: what a user should know about a table before training on it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from nnode.data.splits import duplicate_codes
from nnode.data.table import Table, normalized, number_label, to_dates
from nnode.errors import DataError, counted

MAX_UNREADABLE_TEXTS = 10
"""If a column has more distinct unreadable texts than this, the advice is to drop it, and not to list them
under `data.missing`."""
MAX_TIME_CANDIDATES, MAX_GROUP_CANDIDATES = 5, 20
"""`find_timeline` tries only the first columns, since it sorts the table for each pair of them."""
MIN_ROWS_PER_GROUP = 8
"""Fewer rows may be in order by chance."""
MIN_DISTINCT_TIMES = 0.75
"""The share of a group's rows whose time must differ from the one before. A dose and a sample may share one.
"""
_ID = re.compile(
    r"(.*\W)?(id|uuid|rownames?|rowid)|id\b.*|row|unnamed.*"
    r"|((row|sample|record|case|subject|patient|customer) ?)?(index|idx)"
    r"|(row|sample|record|case|serial) ?(number|no\.?)"
)
"""Other names that end in "index" are measurements, such as a UV index or a price index."""
_TIME = re.compile(
    r"(t|times?|time ?stamp|clock|elapsed( time)?|zeit|year|days?|week|seconds|minutes|hours)"
    r"( ?[(\[].*| (s|ms|sec|min|h))?"
)
_CALENDAR = ("year", "quarter", "month", "week", "day", "hour")
_DOSE = re.compile(r"\b(dose|doses|dosis|amt|amount|bolus|injection)\b")
_MARKER = re.compile(r"-?9{2,}(\.9+)?|-9|-[1-9]0{2,}|-?1e\+\d\d|-32768|32767|65535")
"""Numbers that commonly stand for a missing value."""


@dataclass(frozen=True)
class Remark:
    """A finding about the table, with its `column` and any missing-value `markers` found there."""

    sentence: str
    column: str | None = None
    remedy: Literal["drop", "missing"] | None = None
    """The setting that deals with it."""
    markers: tuple[str | float, ...] = ()


def describe(table: Table, name: str) -> str:
    """Return a phrase on the kind and range of the column `name`."""
    kind, values, empty = table.kind(name), _finite_values(table, name), int((~table.present(name)).sum())
    if kind == "text":
        labels = table.codes(name, missing=True)[1]
        shown = ", ".join(label[:24] for label in labels[:3]) + ", ..." * (len(labels) > 3)
        about = f"{counted(len(labels), 'label')}: {shown}"
    elif not len(values):
        about = "no values"
    elif kind == "date":
        local = (table.unchecked_values(name) + table.offsets(name))[table.present(name)]
        ends = to_dates(local[[values.argmin(), values.argmax()]])
        about = "dates, {} to {}".format(*(str(date).removesuffix(" 00:00:00") for date in ends))
    else:
        about = f"numbers, {values.min():.6g} to {values.max():.6g}"
    return about + f"; {empty:,} empty" * (empty > 0)


def _finite_values(table: Table, name: str) -> np.ndarray:
    values = table.unchecked_values(name)
    return values[np.isfinite(values)]


def holds_labels(table: Table, name: str, most: int) -> bool:
    """Return whether a column holds labels, and not a quantity.

    Labels are text, two values, or up to `most` integers that count from 0 or 1 without a gap. Such integers
    need five rows each on average, or they are more likely a count.
    """
    distinct = np.unique(_finite_values(table, name))
    is_few = 1 < len(distinct) <= min(most, len(table) / 5)
    counts_up = is_few and distinct[0] in (0, 1) and bool((np.diff(distinct) == 1).all())
    return table.kind(name) == "text" or len(distinct) == 2 or counts_up


def find_timeline(table: Table) -> tuple[str | None, str | None]:
    """Return a column of times by which the rows are sorted, and a column of groups. Either may be None.

    The groups are returned if the times are sorted only within each. Dates may rise or fall. A column of
    numbers must be named like a time and rise, though within a group a few rows may share a time.
    """
    dates = [name for name in table.names if table.kind(name) == "date"]
    times = [
        name for name in table.names if table.kind(name) == "number" and _TIME.fullmatch(normalized(name))
    ]
    groups = [name for name in table.names[:MAX_GROUP_CANDIDATES] if table.present(name).all()]
    for time, group in product((dates + times)[:MAX_TIME_CANDIDATES], [None, *groups]):
        values = table.unchecked_values(time)
        codes = table.codes(group)[0] if group else np.zeros(len(table), int)
        if (
            group == time
            or not np.isfinite(values).all()
            or len(table) < MIN_ROWS_PER_GROUP * (codes.max() + 1)
        ):
            continue
        order = np.argsort(codes, kind="stable")
        steps = np.diff(values[order])[np.diff(codes[order]) == 0]
        rises_with_ties = (steps >= 0).all() and (steps > 0).mean() > MIN_DISTINCT_TIMES
        if (steps > 0).all() or ((steps < 0).all() if time in dates else group and rises_with_ties):
            return time, group
    return None, None


def find_calendar(table: Table) -> list[str]:
    """Return columns such as Year and Month, if they identify the rows and the years are in order."""
    named = {normalized(name): name for name in table.names}
    parts = [named[word] for word in _CALENDAR if word in named]
    if len(parts) < 2 or "year" not in named or table.kind(parts[0]) != "number":
        return []
    is_ordered = (np.diff(table.unchecked_values(parts[0])) >= 0).all()
    return parts if is_ordered and duplicate_codes(table, parts).max() + 1 == len(table) else []


def is_named_as_id(name: str) -> bool:
    """Return whether `name` is like ID, patientId, index or row number."""
    return bool(_ID.fullmatch(normalized(re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name))))


def is_dose(table: Table, name: str) -> bool:
    """Return whether a column of numbers is named like a dose, and is empty or 0 in over 30% of the rows."""
    is_named = table.kind(name) == "number" and bool(_DOSE.search(normalized(name)))
    return is_named and np.nan_to_num(table.unchecked_values(name)).astype(bool).mean() < 0.7


def is_covariate(table: Table, name: str, group: str) -> bool:
    """Return whether a column of numbers has at most one value in each group."""
    values = table.unchecked_values(name)
    known = np.isfinite(values)
    pairs = np.unique(np.c_[table.codes(group)[0], values][known], axis=0)
    return len(pairs) == len(np.unique(pairs[:, 0]))


def remarks(table: Table, keep: list[str]) -> Iterator[Remark]:
    """Yield remarks on IDs, constants, missing-value markers, unreadable cells and duplicate rows.

    No remark advises dropping a column in `keep`. An ambiguous cell, such as 1,234, raises `DataError`,
    since only the user can say how to read it.
    """
    useful = []
    for name in table.names:
        reason = None if name in keep else _reason_to_drop(table, name)
        found = (
            [Remark(f"{name} {reason}.", name, "drop")]
            if reason
            else list(_cell_remarks(table, name, name in keep))
        )
        if all(remark.remedy != "drop" for remark in found):
            useful.append(name)
        yield from found
    repeats = len(table) - 1 - int(duplicate_codes(table, useful).max())
    if repeats:
        yield Remark(f"{counted(repeats, 'duplicate row')}: a random split keeps copies on the same side.")


def _reason_to_drop(table: Table, name: str) -> str | None:
    """Return the end of a sentence on why the column is no use as a feature, or None."""
    codes, labels = table.codes(name, missing=True) if table.kind(name) == "text" else (None, None)
    values = table.unchecked_values(name) if codes is None else np.where(codes < 0, np.nan, codes)
    values = values[~np.isnan(values)]
    if not (filled := table.present(name).sum()):
        return "is empty"
    if len(values) < filled:  # It has unreadable cells, which get remarks of their own.
        return None
    # One value in some rows and none in others is not constant: whether a cell is empty may be informative.
    if len(table) > 1 and values.min() == values.max() and len(values) in (1, len(table)):
        return "is constant"
    if labels is not None and 20 * len(values) < len(table):
        return "is text in only a few rows, like a column of comments"
    if table.kind(name) == "date" or len(values) < 10 or (values != values.round()).any():
        return None
    if labels is None and len(values) == len(table) and values[0] in (0, 1) and (np.diff(values) == 1).all():
        return "counts the rows, like an ID"
    if is_named_as_id(name):
        return "is named like an ID"
    if labels is not None and len(labels) > max(20, 0.7 * len(values)):
        return "is different in most rows, like an ID or free text"
    return None


def _cell_remarks(table: Table, name: str, is_kept: bool) -> Iterator[Remark]:
    """Yield remarks on a column's unreadable cells and suspect numbers. `is_kept` forbids dropping it."""
    column = table.column(name)
    if column.kind == "text":
        return
    try:
        table.values(name, missing=True)
    except DataError:
        rows = np.flatnonzero(~np.isfinite(table.unchecked_values(name)) & table.present(name))
        texts = table.take(rows).codes(name)[1]
        # A column has its own advice if its cells are ambiguous, and then no setting that is guessed is safe.
        if column.advice or (is_kept and len(texts) > MAX_UNREADABLE_TEXTS):
            raise
        for row, text in zip(rows[:3], table.take(rows[:3]).labels(name), strict=True):
            yield Remark(f"{table.where(row, name)}: {text[:40]!r} is not a {column.kind}.")
        finding = f"{name} has {counted(len(rows), 'unreadable cell')}"
        if len(texts) > MAX_UNREADABLE_TEXTS:
            yield Remark(f"{finding}. Correct them, or list it under categories.", name, "drop")
            return
        yield Remark(
            f"{finding}. Correct the file, or leave them out as below.", name, "missing", tuple(texts)
        )
    if column.kind == "number":
        yield from _marker_remarks(_finite_values(table, name), name)


def _marker_remarks(values: np.ndarray, name: str) -> Iterator[Remark]:
    """Yield remarks on numbers that may not be measurements: codes, outlying markers and padding zeros."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 8:
        # Postal and product codes have four digits or more. Amounts such as 1000 and 2500 are round instead.
        are_codes = (
            distinct.size > 2 and distinct[0] >= 1000 and (distinct % 1 == 0).all() and (distinct % 10).any()
        )
        if are_codes and counts.min() > 2:
            yield Remark(f"{name} takes {len(distinct)} values. If they are codes, list it under categories.")
        return
    # A marker is the least or the greatest value, and lies far from the rest or is the only negative one.
    for end, rest in ((0, distinct[1:]), (-1, distinct[:-1])):
        value, label = float(distinct[end]), number_label(distinct[end])
        is_apart = abs(rest[end] - value) > np.ptp(rest) or value < 0 <= rest[0]
        if is_apart and _MARKER.fullmatch(label):
            rows = counted(int(counts[end]), "row")
            sentence = f"{name} holds {label} in {rows}, which looks like a missing-value marker."
            yield Remark(sentence, name, "missing", (int(value) if label.lstrip("-").isdigit() else value,))
    # A series that starts late or ends early is often padded with zeros: at most two runs, and none between.
    zeros, inside = np.count_nonzero(values == 0), np.trim_zeros(values)
    if distinct[0] == 0 and zeros > 2 and inside.all():
        yield Remark(f"{name} starts or ends with a run of 0. If those values are missing, add 0 to missing.")
