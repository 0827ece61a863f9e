"""Recognising a long table that has one target for each record, as `task: sequences` reads it.

A record is one example, such as a patient or an utterance. It has a row for each time, and a column of
groups says which rows are its own.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from nnode.data.survey import Remark, is_dose, is_named_as_id, remarks
from nnode.data.table import Table, normalized

MAX_NUMBERED_CLASSES = 50
RECORDS_PER_CLASS = 5
"""Integers are read as classes only if there are this many records for each distinct one."""
RECORDS_PER_MISTAKE = 50
"""One record in this many may have two targets, by mistake, in a table that is still taken for sequences."""
MIN_RECORDS = 12
MIN_ROWS_PER_RECORD = 3
SEARCHED_COLUMNS = 20
"""The group and the time are looked for among this many columns at each end of the table."""
_TARGET = re.compile(r"label|class|target|outcome")
_TIME = re.compile(
    r"\b(t|times?|time ?stamp|time ?step|step|frame|visit|(second|minute|hour|day|week|year)s?)\b"
)


def holds_labels(record_rows: Table, name: str) -> bool:
    """Return whether a column of a table with a row for each record holds labels, and not a quantity.

    Labels are text, two values, or integers that count from 0 or 1 without a gap and that each recur.
    """
    if record_rows.kind(name) == "text":
        return True
    values = record_rows.column(name).values[record_rows.rows]
    distinct = np.unique(values[np.isfinite(values)])
    is_few = 1 < len(distinct) <= min(MAX_NUMBERED_CLASSES, len(record_rows) / RECORDS_PER_CLASS)
    counts_up = is_few and distinct[0] in (0, 1) and bool((np.diff(distinct) == 1).all())
    return counts_up or len(distinct) == 2


def find_sequences(table: Table, target: str | None) -> dict[str, Any] | None:
    """Return the `group`, `time` and `target` columns if the table looks like sequences, and else None.

    The target must be constant in each record, while another column changes with the time.
    """
    ends = dict.fromkeys(table.names[:SEARCHED_COLUMNS] + table.names[-SEARCHED_COLUMNS:])
    groups = [name for name in ends if _may_name_records(table, name)]
    for name in [target] if target else _likely_targets(table):
        for group in sorted(groups, key=lambda other: not is_named_as_id(other)):
            records = table.codes(group)[0]
            if group == name or not _is_record_target(table, name, records, is_chosen=target is not None):
                continue
            time = _find_time(table, [other for other in ends if other not in (name, group)], records)
            others = (other for other in table.names if other not in (name, group, time))
            if time and any(_varying_records(table, other, records) for other in others):
                return {"group": group, "time": time, "target": name}
    return None


def sequence_remarks(table: Table, roles: dict[str, Any]) -> list[Remark]:
    """Return the `remarks` on a table with the `roles` that `find_sequences` found.

    The group's values are treated as labels, so that a record called 999 is not taken for a missing value.
    """
    labelled = replace(table.column(roles["group"]), kind="text")
    return list(remarks(table.with_columns({roles["group"]: labelled}), [*roles.values()]))


def _likely_targets(table: Table) -> list[str]:
    """Return the columns that may be the target although the user named none: by their names, or the last.

    A covariate of a dynamical system is constant in each record too. So in a dosing file only a name counts.
    """
    named = [name for name in table.names if _TARGET.fullmatch(normalized(name))]
    is_dosing = any(is_dose(table, name) or normalized(name) == "dv" for name in table.names)
    return named or ([] if is_dosing else table.names[-1:])


def _may_name_records(table: Table, name: str) -> bool:
    """Return whether a column holds labels or integers, with enough values and enough rows for each."""
    if table.kind(name) == "date" or not table.present(name).all():
        return False
    if table.kind(name) == "number" and (table.column(name).values % 1 != 0).any():
        return False
    return MIN_RECORDS <= len(table.codes(name)[1]) <= len(table) / MIN_ROWS_PER_RECORD


def _varying_records(table: Table, name: str, records: np.ndarray) -> int:
    """Return how many records have several values in a column. `records` has each row's record."""
    codes = table.codes(name, missing=True)[0]
    records, codes = records[codes >= 0], codes[codes >= 0]
    latest = np.zeros(len(table), int)
    latest[records] = codes
    return len(np.unique(records[latest[records] != codes]))


def _is_record_target(table: Table, name: str, records: np.ndarray, *, is_chosen: bool) -> bool:
    """Return whether most records have one value of the column, and not all the same one.

    Unless the user chose it or its name says so, it must hold labels: a number is more often a covariate.
    """
    # A few records with two values are mistakes, which training will point out. Taking the file for
    # independent rows instead would put rows of one record into both the training and the test part.
    allowed = 1 + records.max() // RECORDS_PER_MISTAKE
    if table.kind(name) == "date" or _varying_records(table, name, records) > allowed:
        return False
    given = np.flatnonzero(table.present(name))
    record_rows = table.take(given[np.unique(records[given], return_index=True)[1]])
    values = len(record_rows.codes(name)[1])
    if values < 2 or len(record_rows) < (records.max() + 1) / 2:
        return False
    has_classes = holds_labels(record_rows, name) and values <= len(record_rows) / 2
    return is_chosen or has_classes or bool(_TARGET.fullmatch(normalized(name)))


def _find_time(table: Table, names: list[str], records: np.ndarray) -> str | None:
    """Return which of the columns `names` orders the rows of each record, or None.

    Dates, or a name such as time or frame, need only tell most of a record's rows apart. Any other column
    must rise within each record, and start again in the next.
    """
    order = np.argsort(records, kind="stable")
    within, unnamed = np.diff(records[order]) == 0, []
    for name in names:
        values = table.column(name).values
        if not np.isfinite(values).all():
            continue
        if table.kind(name) == "date" or _TIME.search(normalized(name)):
            if (np.diff(values[np.lexsort((values, records))])[within] > 0).mean() > 0.75:
                return name
        elif ((steps := np.diff(values[order]))[within] > 0).all() and (steps[~within] < 0).mean() > 0.5:
            unnamed.append(name)
    return next(iter(unnamed), None)
