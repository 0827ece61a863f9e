"""Adding rows for the times that a regular series skips, since lags and the horizon count rows."""

import logging
from dataclasses import replace

import numpy as np

from nnode.data import Table
from nnode.errors import counted
from nnode.tasks.forecast.frequency import Frequency
from nnode.tasks.forecast.timeline import Timeline

log = logging.getLogger(__name__)

MAX_SKIPPED = 512
"""A longer gap stays as it is. It may be a mistyped date, and no default window reaches across it."""
TOLERANCE = 0.11
"""How far the distance between two rows may be from a whole number of steps. Months differ in length, and
so do days under daylight saving."""


def is_regular(clock: Frequency, distances: np.ndarray) -> bool:
    """Return whether rows at these `distances` in time follow a schedule from which a few may be missing.

    Working days and opening hours do not count: a holiday in them is not a missing row.
    """
    if clock.unit == "workday" or clock.slots or not len(distances):
        return False
    steps = distances / clock.length
    return bool(np.mean(np.abs(steps - steps.round()) < TOLERANCE) >= 0.99)


def with_skipped_times(
    table: Table, starts: np.ndarray, time: str, clock: Frequency, emptied: set[str]
) -> tuple[Table, np.ndarray, np.ndarray]:
    """Return `table` with a row for each skipped time, its `starts`, and the position of each row's source.

    A new row is a copy of its source, the row before the gap, but for its time and the `emptied` columns.
    The other rows are their own sources.

    Args:
        table: Rows that are sorted by series and time.
        starts: A mask of the first row of each series.
        time: The name of the column of times.
        clock: The sampling frequency.
        emptied: The columns that have no value in a new row.
    """
    times = table.values(time)
    skipped = np.append(np.where(starts[1:], 0, np.diff(times) / clock.length - 1).round(), 0)
    skipped = np.where(skipped <= MAX_SKIPPED, skipped.clip(0), 0).astype(np.int32)
    if not skipped.any():
        return table, starts, np.arange(len(table))
    log.warning(
        f"{table.source} skips {counted(int(skipped.sum()), 'time')}. Each counts as a row with no target."
    )
    timeline = Timeline.read(table, time, clock, trained_offsets=[])
    sources = np.repeat(np.arange(len(table)), skipped + 1)
    rows, is_new, columns = table.rows[sources], np.diff(sources, prepend=-1) == 0, {}
    for name, column in table.columns.items():
        parts = {key: getattr(column, key) for key in ("values", "cells", "offsets")}
        columns[name] = replace(column, **{key: x[rows] for key, x in parts.items() if x is not None})
    for column in map(columns.__getitem__, emptied):
        column.values[is_new] = np.nan
        if column.cells is not None:
            column.cells[is_new] = np.nan
    columns[time].values[is_new] = np.hstack([timeline.after(k, skipped[k]) for k in skipped.nonzero()[0]])
    filled = replace(table, columns=columns, lines=table.lines[rows], rows=np.arange(len(rows)))
    return filled, starts[sources] & ~is_new, sources
