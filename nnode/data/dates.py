"""Dates and times as people write them. Each date is rewritten in ISO form, which pandas parses.

pandas is not left to guess the format: it would swap day and month in just those cells where it has to, and
read labels such as "May" or "1-2" as dates.
"""

import math
import re
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from nnode.data.context import ReadContext
from nnode.data.table import Column

DAY = 86_400
"""The seconds in a day."""
FIRST_SHORT_YEAR = 1940
"""A two-digit year lies in the century that starts here."""

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3])(:\d\d(:[0-5]\d(\.\d{1,6})?)?)?)?", re.ASCII)
"""A cell that pandas parses as it is."""
_CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?|\.(?P<dotted>\d\d\.\d\d))"
    r" ?(?P<am_pm>[ap]m)?(?: ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?))?"
)
"""A time of day in lower case, such as `18:30`, `18.30.00` or `6:30:15.5 pm +02:00`."""
_TIMESTAMP = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<date>.+?)(?:(?:[t_]|,? +){_CLOCK})?", re.ASCII
)
_NANOSECONDS = re.compile(r"(?<=[.,]\d{6})\d+")
_DURATION = re.compile(_CLOCK.replace(r"\d\d?", r"\d{1,3}"), re.ASCII)
_MONTH_NAMES = "january february march april may june july august september october november december".split()
_MONTHS = {name[:length]: month for month, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)}
_FIELDS = {
    "YYYY": r"(?P<year>\d{4})",
    "YY": r"(?P<year>\d{4}|\d\d)",
    "MM": r"(?P<month>\d\d?)",
    "Month": rf"(?P<month>{'|'.join(_MONTHS)})\.?",
    "DD": r"(?P<day>\d\d?)",
    "Q": r"q(?P<quarter>[1-4])",
}
_DATE_FORMS = [
    re.compile(form.format_map(_FIELDS), re.ASCII)
    for form in (
        "{YYYY}(?P<mark>[-/.]){MM}(?P=mark){DD}",  # 2024/01/31
        "{DD}(?P<either_order>[-/.]){MM}(?P=either_order){YY}",  # 31.01.2024, 1/31/24
        "{YYYY}[-/m]{MM}",  # 2024-01, 2024M01
        "{MM}[-/]{YYYY}",  # 01/2024
        "{YYYY}[- ]?{Q}",  # 2024Q1
        "{Q}[- ]{YYYY}",  # Q1 2024
        "{DD}(?:st|nd|rd|th|[.])?[-/ ]?{Month},?[-/ ]?{YY}",  # 31 Jan 2024
        "{Month}[-/ ]{DD}(?:st|nd|rd|th)?,?[-/ ]{YY}",  # January 31st, 2024
        "{Month}[-/ ]{YY}",  # Jan-24
        "{YYYY}[-/ ]{Month}(?:[-/ ]{DD})?",  # 2024-Jan-31
    )
]


def parse_dates(cells: list[str]) -> np.ndarray:
    """Parse `cells` under both orders of day and month.

    Returns:
        `[3, cells]`, in seconds: the local time since 1970 if 03/04 is day first; the same if it is month
        first; and the offset from UTC. A time is NaN where the cell is no date in that order, and an offset
        where the cell names no zone.
    """
    parts = [
        (cell, cell, 0.0, math.nan) if _ISO.fullmatch(cell) else _split_timestamp(cell) for cell in cells
    ]
    day_first, month_first, clock, offset = zip(*parts, strict=True) if parts else [()] * 4
    days = [
        to_seconds(pd.to_datetime(iso, format="ISO8601", errors="coerce")) for iso in (day_first, month_first)
    ]
    return np.array([days[0] + clock, days[1] + clock, offset])


@lru_cache(maxsize=4096)
def is_date(cell: str) -> bool:
    """Return whether `cell` is a date, with day and month in either order."""
    has_shape = _ISO.fullmatch(cell) or _split_timestamp(cell)[0]
    return bool(has_shape) and not np.isnan(parse_dates([cell])[:2]).all()


def beyond_short_years(seconds: np.ndarray) -> np.ndarray:
    """Return a mask of the dates in the last five years that two digits reach, if the first five occur too.

    Such a column runs from a year like 38 to one like 41, so some of its dates are a century off.
    """
    years = 1970 + seconds / (365.25 * DAY) - FIRST_SHORT_YEAR
    return (years >= 95) & (years < 5).any()


def to_seconds(dates: pd.Series | pd.DatetimeIndex) -> np.ndarray:
    """Return `dates` as seconds since 1970, in UTC if they have a zone, and NaN where they are missing."""
    return (dates.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def in_utc(local: Column, offsets: np.ndarray, name: str, context: ReadContext) -> Column:
    """Return the `local` times of column `name` in UTC, with their `offsets`, which are NaN without a zone.

    Times that are all midnights stay as they are: those are calendar days.
    """
    if np.isnan(offsets).all() or not (local.values % DAY > 0).any():
        return local
    offsets = np.nan_to_num(offsets)
    if context.original and offsets.any():
        context.note(f"The times in column {name} have a zone. Forecasts keep it; other results are in UTC.")
    return replace(local, values=local.values - offsets, offsets=offsets)


def parse_time(cell: str) -> float:
    """Return the seconds in a time of day or a duration, such as `18:30` or `0:00:01.5`, or NaN."""
    match = _DURATION.fullmatch(cell.lower())
    return _clock_seconds(match) if match and not match["zone"] else math.nan


def _split_timestamp(cell: str) -> tuple[str, str, float, float]:
    """Return a cell's `_iso_dates`, then its time of day and its offset from UTC, in seconds."""
    text = _NANOSECONDS.sub("", " ".join(cell.lower().split()))
    match = _TIMESTAMP.fullmatch(text) if len(cell) < 60 else None
    if match is None or not (clock := _clock_seconds(match) if match["hour"] else 0.0) <= DAY:
        return "", "", 0.0, math.nan
    zone = (match["zone"] or "").replace(":", "")
    offset = int(zone[:3]) * 3600 + int(zone[0] + (zone[3:] or "0")) * 60 if zone[1:].isdigit() else 0
    return *_iso_dates(match["date"]), clock, offset if zone else math.nan


def _clock_seconds(clock: re.Match[str]) -> float:
    """Return the seconds since midnight for a match of `_CLOCK`, or NaN if a field is out of range."""
    hour = int(clock["hour"])
    minute, second = clock["dotted"].split(".") if clock["dotted"] else (clock["minute"], clock["second"])
    minutes, seconds = int(minute), float((second or "0").replace(",", "."))
    if minutes > 59 or seconds >= 61 or (clock["am_pm"] and not 1 <= hour <= 12):
        return math.nan
    if clock["am_pm"]:
        hour = hour % 12 + 12 * (clock["am_pm"] == "pm")
    return hour * 3600 + minutes * 60 + seconds


@lru_cache(maxsize=4096)
def _iso_dates(text: str) -> tuple[str, str]:
    """Return a date as year-month-day, read day first and read month first. Both are "" if it is no date."""
    match = next(filter(None, (form.fullmatch(text) for form in _DATE_FORMS)), None)
    if match is None:
        return "", ""
    fields = match.groupdict()
    year, day = fields["year"], fields.get("day") or 1
    if len(year) == 2:
        year = FIRST_SHORT_YEAR + (int(year) - FIRST_SHORT_YEAR) % 100
    month = 3 * int(fields["quarter"]) - 2 if "quarter" in fields else fields["month"]
    date = f"{year}-{_MONTHS.get(str(month), month):0>2}-{day:0>2}"
    return date, f"{year}-{day:0>2}-{month:0>2}" if "either_order" in fields else date
