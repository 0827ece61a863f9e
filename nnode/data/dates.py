"""Dates and times as people write them. Each is rewritten in ISO form, which pandas parses."""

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
_CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?|\.(?P<dotted>\d\d\.\d\d))"
    r" ?(?P<half>[ap]m)?(?: ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?))?"
)
_TIMESTAMP = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<day>.+?)(?:(?:[t_]|,? +){_CLOCK})?", re.ASCII
)
_NANOSECONDS = re.compile(r"(?<=[.,]\d{6})\d+")
_TIME = re.compile(_CLOCK.replace(r"\d\d?", r"\d{1,3}"), re.ASCII)
_MONTH_NAMES = "january february march april may june july august september october november december".split()
_MONTHS = {name[:length]: str(month) for month, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)}
_NAME, _YEAR, _ORDINAL = rf"({'|'.join(_MONTHS)})\.?", r"(\d{4}|\d\d)", "(?:st|nd|rd|th)"
_DAY_FORMS = [
    # The order of the groups: year, month, day, quarter, or ? for a day or month. A - is a separator.
    (order, re.compile(pattern, re.ASCII))
    for order, pattern in (
        ("y-md", r"(\d{4})([-/.])(\d\d?)\2(\d\d?)"),
        ("?-?y", rf"(\d\d?)([-/.])(\d\d?)\2{_YEAR}"),
        ("ym", r"(\d{4})[-/m](\d\d?)"),
        ("my", r"(\d\d?)[-/](\d{4})"),
        ("yq", r"(\d{4})[- ]?q([1-4])"),
        ("qy", r"q([1-4])[- ](\d{4})"),
        ("dmy", rf"(\d\d?)(?:{_ORDINAL}|\.)?[-/ ]?{_NAME},?[-/ ]?{_YEAR}"),
        ("mdy", rf"{_NAME}[-/ ](\d\d?){_ORDINAL}?,?[-/ ]{_YEAR}"),
        ("my", rf"{_NAME}[-/ ]{_YEAR}"),
        ("ymd", rf"(\d{{4}})[-/ ]{_NAME}(?:[-/ ](\d\d?))?"),
    )
]


def parse_dates(cells: list[str]) -> np.ndarray:
    """Return `[3, cells]`: the local time if days come before months, that if months do, and the UTC offset.

    All are in seconds, the times since 1970. A time is NaN where the cell is no date in that order, and
    an offset where it names no zone.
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
    if offsets.any():
        context.note(f"The times in column {name} have a zone. Forecasts keep it; other results are in UTC.")
    return replace(local, values=local.values - offsets, offsets=offsets)


def parse_time(cell: str) -> float:
    """Return the seconds in a time of day or a duration, such as `18:30` or `0:00:01.5`, or NaN."""
    match = _TIME.fullmatch(cell.lower())
    return _clock_seconds(match) if match and not match["zone"] else math.nan


def _split_timestamp(cell: str) -> tuple[str, str, float, float]:
    """Return the day as ISO text in both orders (empty if there is none), the time of day and the offset."""
    match = (
        _TIMESTAMP.fullmatch(_NANOSECONDS.sub("", " ".join(cell.lower().split()))) if len(cell) < 60 else None
    )
    if match is None or not (clock := _clock_seconds(match) if match["hour"] else 0.0) <= DAY:
        return "", "", 0.0, math.nan
    zone = (match["zone"] or "").replace(":", "")
    offset = int(zone[:3]) * 3600 + int(zone[0] + (zone[3:] or "0")) * 60 if zone[1:].isdigit() else 0
    return _iso_day(match["day"], "dm"), _iso_day(match["day"], "md"), clock, offset if zone else math.nan


def _clock_seconds(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    minute, second = clock["dotted"].split(".") if clock["dotted"] else (clock["minute"], clock["second"])
    minutes, seconds = int(minute), float((second or "0").replace(",", "."))
    if minutes > 59 or seconds >= 61 or (clock["half"] and not 1 <= hour <= 12):
        return math.nan
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    return hour * 3600 + minutes * 60 + seconds


@lru_cache(maxsize=4096)
def _iso_day(text: str, day_and_month: str) -> str:
    """Return `text` as year-month-day, or empty. `day_and_month` is their order where it is open: dm or md.

    pandas' own guess of a format is not used, since it swaps day and month in any cell where it has to.
    """
    for order, form in _DAY_FORMS:
        if match := form.fullmatch(text):
            parts = dict(zip(order.replace("?-?", "-".join(day_and_month)), match.groups(), strict=True))
            month = 3 * int(parts["q"]) - 2 if "q" in parts else _MONTHS.get(parts["m"], parts["m"])
            year = (
                parts["y"]
                if len(parts["y"]) == 4
                else FIRST_SHORT_YEAR + (int(parts["y"]) - FIRST_SHORT_YEAR) % 100
            )
            return f"{year}-{month:0>2}-{parts.get('d') or 1:0>2}"
    return ""
