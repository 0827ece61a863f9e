"""Recognising a long table that has one target for each record, as `task: sequences` reads it.

A record is one example, such as a patient or an utterance. It has a row for each time, and a column of
groups says which rows are its own.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from nnode.data.survey import MIN_DISTINCT_TIMES, Remark, holds_labels, is_dose, is_named_as_id, remarks
from nnode.data.table import Table, normalized

MAX_NUMBERED_CLASSES = 50
"""A target with more distinct integers than this is a number, and not a label."""
RECORDS_PER_MISTAKE = 50
"""A table is still taken for sequences if one record, and one more in every so many, has two targets."""
MIN_RECORDS = 12
MIN_ROWS_PER_RECORD = 3
"""A column names records only if it has `MIN_RECORDS` values or more, with this many rows each on average."""
SEARCHED_COLUMNS = 20
"""The group and the time are looked for among this many first columns, and as many last ones."""
_TARGET = re.compile(r"label|class|target|outcome")
_TIME = re.compile(
    r"\b(t|times?|time ?stamp|time ?step|step|frame|visit|(second|minute|hour|day|week|year)s?)\b"
)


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
    """Return the columns to try as the target if the user named none: those named like one, or else the last.

    The last is not tried in a file with doses, where it is more likely a covariate such as the body weight.
    """
    named = [name for name in table.names if _TARGET.fullmatch(normalized(name))]
    is_dosing = any(is_dose(table, name) or normalized(name) == "dv" for name in table.names)
    return named or ([] if is_dosing else table.names[-1:])


def _may_name_records(table: Table, name: str) -> bool:
    """Return whether a column holds labels or integers, with enough values and enough rows for each."""
    if table.kind(name) == "date" or not table.present(name).all():
        return False
    if table.kind(name) == "number" and (table.unchecked_values(name) % 1 != 0).any():
        return False
    return MIN_RECORDS <= len(table.codes(name)[1]) <= len(table) / MIN_ROWS_PER_RECORD


def _varying_records(table: Table, name: str, records: np.ndarray) -> int:
    """Return how many records have several values in a column. `records` has each row's record."""
    codes = table.codes(name, missing=True)[0]
    records, codes = records[codes >= 0], codes[codes >= 0]
    # Of several assignments to one index the last wins, so each row is compared with its record's last value.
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
    distinct = len(record_rows.codes(name)[1])
    if distinct < 2 or len(record_rows) < (records.max() + 1) / 2:
        return False
    has_classes = holds_labels(record_rows, name, MAX_NUMBERED_CLASSES) and distinct <= len(record_rows) / 2
    return is_chosen or has_classes or bool(_TARGET.fullmatch(normalized(name)))


def _find_time(table: Table, names: list[str], records: np.ndarray) -> str | None:
    """Return which of the columns `names` orders the rows of each record, or None.

    A column of dates, or one with a name such as time or frame, need only differ between most of a record's
    rows. Failing that, the first column is taken that rises within each record and starts again in the next.
    """
    order = np.argsort(records, kind="stable")
    within, rising = np.diff(records[order]) == 0, []
    for name in names:
        values = table.unchecked_values(name)
        if not np.isfinite(values).all():
            continue
        if table.kind(name) == "date" or _TIME.search(normalized(name)):
            if (np.diff(values[np.lexsort((values, records))])[within] > 0).mean() > MIN_DISTINCT_TIMES:
                return name
        elif ((steps := np.diff(values[order]))[within] > 0).all() and (steps[~within] < 0).mean() > 0.5:
            rising.append(name)
    return next(iter(rising), None)
