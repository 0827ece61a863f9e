"""Dates and times as people write them."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache

import numpy as np

from nnode.data.findings import Findings

DAY = 86_400
FIRST_SHORT_YEAR = 1940
"""A two-digit year lies in the century that starts here."""

_EPOCH = datetime(1970, 1, 1)
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: month for month, name in enumerate(_NAMES.split(), 1) for spelling in (name, name[:3], name[:4])
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?|\.(?P<dotted>\d\d\.\d\d))"
    r" ?(?P<half>[ap]m)?(?: ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?))?"
)
_MOMENT = re.compile(rf"{_WEEKDAY}(?P<day>.+?)(?:(?:t|,? +){_CLOCK})?", re.ASCII)
_TIME = re.compile(_CLOCK.replace(r"\d\d?", r"\d{1,3}"), re.ASCII)
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?", re.ASCII)
_DAYS = [
    re.compile(
        form.replace("YEAR", r"(?P<year>\d{4}|\d\d)").replace("NAME", r"(?P<month>[a-z]+)\.?"), re.ASCII
    )
    for form in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<first>\d\d?)([-/.])(?P<second>\d\d?)\2YEAR",
        r"(?P<year>\d{4})[-/m](?P<month>\d\d?)",
        r"(?P<month>\d\d?)[-/](?P<year>\d{4})",
        r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])",
        r"q(?P<quarter>[1-4])[- ](?P<year>\d{4})",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?NAME,?[-/ ]?YEAR",
        r"NAME[-/ ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[-/ ]YEAR",
        r"NAME[-/ ]YEAR",
        r"(?P<year>\d{4})[-/ ]NAME(?:[-/ ](?P<day>\d\d?))?",
    )
]


def parse_date(cell: str, day_first: bool) -> tuple[float, float]:
    """Seconds since 1970 on the cell's own clock, or NaN, and how far that clock is ahead of UTC."""
    if cell[4:5] == "-" and cell[7:8] == "-" and cell[13:14] in ("", ":"):
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            pass
        else:
            if moment.tzinfo is None:
                return (moment - _EPOCH).total_seconds(), 0.0
            seconds = moment.replace(tzinfo=UTC).timestamp()
            return seconds, round(seconds - moment.timestamp())
    match = _MOMENT.fullmatch(" ".join(cell.lower().split())) if len(cell) < 60 else None
    if match is None:
        return math.nan, 0.0
    clock = _seconds(match) if match["hour"] else 0.0
    zone = (match["zone"] or "").replace(":", "")
    offset = int(zone[:3]) * 3600 + int(zone[0] + (zone[3:] or "0")) * 60 if zone[1:].isdigit() else 0
    return _day(match["day"], day_first) + clock if clock <= DAY else math.nan, offset


def parse_dates(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`parse_date` of each cell: the seconds if days come first, those if months do, and the offsets."""
    if all(not cell or _ISO.fullmatch(cell) for cell in cells):
        with suppress(ValueError):
            seconds = (cells.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
            return seconds, seconds, np.zeros(len(cells))
    day_first, month_first = (
        np.fromiter((parse_date(cell, order) for cell in cells), np.dtype((float, 2)), len(cells))
        for order in (True, False)
    )
    return day_first[:, 0], month_first[:, 0], day_first[:, 1]


def to_utc(local: np.ndarray, offsets: np.ndarray, name: str, findings: Findings) -> np.ndarray:
    """The instants of local clock readings. Midnights alone are calendar days, in whichever zone."""
    if not offsets.any() or not (local % DAY > 0).any():
        return local
    findings.note(f"The times in column {name} were converted to UTC.")
    return local - offsets


def parse_time(cell: str) -> float:
    """The seconds in a time of day or a duration such as `18:30` or `0:00:01.5`, or NaN."""
    match = _TIME.fullmatch(cell.lower())
    return _seconds(match) if match and not match["zone"] else math.nan


def has_short_year(cell: str) -> bool:
    return re.search(r"\d{4}", cell.partition(":")[0]) is None


def _seconds(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    minute, second = clock["dotted"].split(".") if clock["dotted"] else (clock["minute"], clock["second"])
    minutes, seconds = int(minute), float((second or "0").replace(",", "."))
    if minutes > 59 or seconds >= 61 or (clock["half"] and not 1 <= hour <= 12):
        return math.nan
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    return hour * 3600 + minutes * 60 + seconds


@lru_cache(maxsize=4096)
def _day(text: str, day_first: bool) -> float:
    match = next(filter(None, (form.fullmatch(text) for form in _DAYS)), None)
    if match is None:
        return math.nan
    parts = match.groupdict()
    if "first" in parts:
        parts["day"], parts["month"] = match.group("first", "second")[:: 1 if day_first else -1]
    if "quarter" in parts:
        parts["month"] = 3 * int(parts["quarter"]) - 2
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year = FIRST_SHORT_YEAR + (year - FIRST_SHORT_YEAR) % 100
    try:
        day = date(year, int(_MONTHS.get(parts["month"], parts["month"])), int(parts.get("day") or 1))
    except ValueError:
        return math.nan
    return float((day - _EPOCH.date()).days * DAY)
