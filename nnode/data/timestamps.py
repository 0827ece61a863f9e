"""Columns of time that need more than parsing: spreadsheet serial numbers, and hours beside the dates.

Each function here looks at all rows of the table's file.
"""

import re
from dataclasses import replace

import numpy as np

from nnode.data.dates import DAY
from nnode.data.table import Column, Table, normalized
from nnode.errors import DataError

SERIAL_OF_1970 = 25_569
"""Spreadsheets count days from 30 December 1899."""
SERIAL_RANGE = (18_264, 73_051)
"""The years 1950 to 2100. Smaller numbers are more likely a count of days, or a year."""
_DATE_NAME = re.compile(r"date|datum|fecha")
_HOUR_NAME = re.compile(r"h|hr|hours?|hour (of (the )?day|ending)|stunde|heure|hora|ora|uur")


def may_be_serial(table: Table, name: str) -> bool:
    """Return whether the column holds numbers that a spreadsheet would show as dates from 1950 to 2100."""
    values = table.column(name).values
    known = values[np.isfinite(values)] if table.kind(name) == "number" else values[:0]
    return bool(len(known) and SERIAL_RANGE[0] <= known.min() and known.max() < SERIAL_RANGE[1])


def is_serial(table: Table, name: str) -> bool:
    """Return whether the column `may_be_serial`, and is named like a date."""
    return bool(_DATE_NAME.search(normalized(name))) and may_be_serial(table, name)


def with_serial_dates(table: Table, name: str) -> Table:
    """Return `table` with the serial numbers in the column `name` as dates, to the nearest second."""
    column = table.column(name)
    dates = replace(column, kind="date", values=((column.values - SERIAL_OF_1970) * DAY).round())
    return table.with_columns({name: dates})


def find_hours(table: Table, time: str) -> str | None:
    """Return the column with the hour of each date in the column `time`, or None.

    It is looked for only if the dates have no time of day and some repeat. It has a name such as `hour`.
    """
    days = table.column(time).values
    if table.kind(time) != "date" or (days % DAY > 0).any() or len(np.unique(days)) == len(days):
        return None
    for name in table.names:
        if _HOUR_NAME.fullmatch(normalized(name)) and table.kind(name) == "number":
            hours = table.column(name).values
            if np.isin(hours, range(25)).all() and np.ptp(hours) > 0:
                return name
    return None


def with_hours(table: Table, time: str, hour: str) -> Table:
    """Return `table` with the hours in the column `hour` added to the day of each date in `time`."""
    if table.kind(time) != "date":
        raise DataError(f"{table.source}, column {time} must hold dates, to which data.hour is added.")
    if (outside := np.abs(table.numbers([hour])[:, 0] - 12) > 12).any():
        raise DataError(f"{table.where(outside.argmax(), hour)}: an hour of the day is from 0 to 24.")
    column = table.column(time)
    times = column.values // DAY * DAY + table.column(hour).values * 3600
    return table.with_columns({time: Column("date", times, column.cells, column.advice)})


def completed_dates(table: Table, target: str | None) -> tuple[Table, str | None]:
    """Return `table` with full timestamps in its first column of dates, and the name of its hours' column.

    Serial numbers become dates, and hours are added to them. The column `target` is used for neither. The
    second result is None if there is no column of hours.
    """
    dated = (name for name in table.names if table.kind(name) == "date" or is_serial(table, name))
    time = next((name for name in dated if name != target), None)
    if time is None:
        return table, None
    if table.kind(time) == "number":
        table = with_serial_dates(table, time)
    hour = find_hours(table, time)
    return (table, None) if hour in (None, target) else (with_hours(table, time, str(hour)), hour)
