"""Giving each column its kind: numbers, dates or labels."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from nnode.data.cells import NO_NUMBER, NO_VALUE, Cells, is_code, is_date
from nnode.data.dates import DAY, FIRST_SHORT_YEAR, has_short_year, parse_dates, parse_time, to_utc
from nnode.data.findings import Findings
from nnode.data.grid import Raw
from nnode.data.layout import UNIT
from nnode.data.numerals import decimal_marks, parse_number, shown_decimal
from nnode.data.table import Column, Kind, folded, number_label

_CLOCK_NAMES = {"time", "hour", "clock", "zeit", "uhrzeit", "heure", "hora", "ora", "tijd", "tid", "column"}
_DATE_NAME = re.compile(r"date|datum|fecha|\b(day|month|period|time|yyyymm(dd)?)\b")
_WITH_UNIT = re.compile(r"(.{0,40}[\d.,])\s?([^\d\s.,]\S{0,12})")
_OTHER = {".": ",", ",": "."}


def typed_columns(raws: dict[str, Raw], decimal: str | None, findings: Findings) -> dict[str, Column]:
    """The finished columns. `decimal` is the mark that the plain numbers have shown."""
    labels = {folded(name) for name in findings.settings.categories}
    columns: dict[str, Column] = {}
    pending: dict[str, dict[str, Cells]] = {"number": {}, "date": {}, "clock": {}, "text": {}}
    for name, raw in raws.items():
        marks = findings.settings.marks(name)
        if isinstance(raw, np.ndarray) and folded(name) in labels:
            raw = _as_cells(raw)
        if not isinstance(raw, Cells):
            columns[name] = raw if isinstance(raw, Column) else Column("number", raw)
        elif folded(name) in labels:
            pending["text"][name] = raw.without(marks)
        else:
            cells = raw.without([*NO_VALUE, *marks])
            valued = _without_unit(cells.without([], NO_NUMBER), name, findings)
            kind = _kind(valued, cells, name, findings)
            pending[kind][name] = cells if kind == "text" else valued

    for name, cells in pending["text"].items():
        columns[name] = Column("text", np.broadcast_to(np.nan, len(cells.codes)), cells.categorical())
    for name, cells in pending["clock"].items():
        columns[name] = _column("number", cells, _each(parse_time, cells))
    columns |= _numbers(pending["number"], decimal, findings) | _dates(pending["date"], findings)
    for name, column in columns.items():
        columns[name] = _as_dates(_unmarked(column, findings.settings.marks(name)), name, findings)
    names = list(raws)
    clocks = set(pending["clock"])
    for days, name in [*pairwise(names), *pairwise(reversed(names))]:
        if name in clocks and _is_time_of(columns[days], name, columns[name]):
            clocks.remove(name)
            columns[days] = _joined(columns[days], columns[name], name)
            findings.note(f"The time of day in column {name} was added to the dates in column {days}.")
    return {name: columns[name] for name in names}


def _as_cells(numbers: np.ndarray) -> Cells:
    values, codes = np.unique(numbers, return_inverse=True)
    return Cells.of(codes, ["" if np.isnan(value) else number_label(value) for value in values])


def _kind(valued: Cells, cells: Cells, name: str, findings: Findings) -> str:
    sample = valued.sample()
    if not sample:
        return "text" if cells.present.any() else "number"
    distinct = set(sample)
    tests: dict[str, Callable[[str], object]] = {
        "number": decimal_marks,
        "date": is_date,
        "clock": lambda cell: not np.isnan(parse_time(cell)),
    }
    passed = {kind: set(filter(test, distinct)) for kind, test in tests.items()}
    kind = max(passed, key=lambda kind: len(passed[kind]))
    # Many different values under one frequent word, such as "none given", are still values.
    is_varied = len(passed[kind]) > max(5, 2 * (len(distinct) - len(passed[kind])))
    if is_varied or 2 * sum(cell in passed[kind] for cell in sample) >= len(sample):
        return kind
    if passed[kind]:
        word = next(cell for cell in sample if cell not in passed[kind])
        findings.note(f"Column {name} was read as labels, since most of its cells are like {word[:40]!r}.")
    return "text"


def _without_unit(cells: Cells, name: str, findings: Findings) -> Cells:
    """Cells such as `12 kg` as bare numbers, if all share the one unit."""
    sample = cells.sample()
    matches = [match for match in map(_WITH_UNIT.fullmatch, sample) if match and decimal_marks(match[1])]
    units = Counter(match[2] for match in matches if not decimal_marks(match[0]))
    if len(units) != 1 or 2 * units.total() <= len(sample):
        return cells
    (unit,) = units
    if not (UNIT.fullmatch(unit) or len({match[1] for match in matches}) > 10):
        return cells
    findings.note(f"Column {name} was read as numbers, without the unit {unit}.")
    return Cells.of(cells.codes, (text.removesuffix(unit) for text in cells.texts.tolist()))


def _each(parse: Callable[[str], float], cells: Cells) -> np.ndarray:
    return np.fromiter(map(parse, cells.texts), np.float64, len(cells.texts))


def _failures(values: np.ndarray, cells: Cells) -> int:
    return int((np.isnan(values)[cells.codes] & cells.present).sum())


def _column(kind: Kind, cells: Cells, values: np.ndarray, advice: str = "") -> Column:
    """From a value for each text. The text is kept only where it says more than the values."""
    says_more = _failures(values, cells) or any(map(is_code, cells.sample()))
    return Column(kind, values[cells.codes], cells.categorical() if says_more else None, advice)


def _numbers(pending: dict[str, Cells], shown: str | None, findings: Findings) -> dict[str, Column]:
    decimal = findings.given("decimal") or shown
    for cells in pending.values():
        decimal = decimal or shown_decimal(cells.texts[np.unique(cells.codes)])
    has_points = any((np.strings.find(cells.texts, ".") >= 0).any() for cells in pending.values())
    if not (findings.trusts_points and has_points):
        decimal = decimal or findings.settings.decimal
    if decimal and "separator" in findings.reading:
        findings.reading["decimal"] = decimal
    return {name: _number_column(cells, decimal, name, findings) for name, cells in pending.items()}


def _number_column(cells: Cells, decimal: str | None, name: str, findings: Findings) -> Column:
    values = _each(partial(parse_number, decimal=decimal or "."), cells)
    if decimal is None:
        commas, points = (np.strings.find(cells.texts, mark) >= 0 for mark in ",.")
        unsure = commas & ~np.isnan(values)
        if points.any() and findings.reading.get("separator") == ";":
            # Beside whole hundreds such as 950, a cell like 1.050 is as likely a thousand as a one.
            if (np.abs(values[~points]) >= 100).any():
                unsure |= points & ~np.isnan(values)
            findings.note(f"Points in column {name} were read as decimal marks. If not, set data.decimal.")
        if unsure.any():
            advice = 'Its mark may group thousands or start the decimals. Set data.decimal to "." or ",".'
            return _column("number", cells, np.where(unsure, np.nan, values), advice)
    elif _failures(values, cells):
        other = _each(partial(parse_number, decimal=_OTHER[decimal]), cells)
        if not _failures(other, cells) and not (np.abs(other - values) > 0)[cells.codes].any():
            findings.note(f"Column {name} was read with {_OTHER[decimal]!r} as its decimal mark.")
            values = other
    return _column("number", cells, values)


def _dates(pending: dict[str, Cells], findings: Findings) -> dict[str, Column]:
    readings = {name: parse_dates(cells.texts) for name, cells in pending.items()}
    lead = sum(
        _failures(month_first, pending[name]) - _failures(day_first, pending[name])
        for name, (day_first, month_first, _) in readings.items()
    )
    shown = None if lead == 0 else "day_first" if lead > 0 else "month_first"
    order = findings.given("dates") or shown or findings.settings.dates
    if order:
        findings.reading["dates"] = order
    columns = {}
    for name, (day_first, month_first, offsets) in readings.items():
        cells, advice = pending[name], ""
        values = month_first if order == "month_first" else day_first
        swappable = np.abs(day_first - month_first) > 0
        if order is None and swappable.any():
            values = np.where(swappable, np.nan, values)
            advice = (
                "Its day and month could be either way round. Set data.dates to day_first or month_first."
            )
        elif order and (np.isnan(day_first) != np.isnan(month_first)).any():
            advice = f"The dates of this file are read {order.replace('_', ' ')}. Correct it, or data.dates."
        if any(has_short_year(cell) and is_date(cell) for cell in cells.sample()[:5]):
            span = f"{FIRST_SHORT_YEAR} to {FIRST_SHORT_YEAR + 99}"
            findings.note(f"Two-digit years in column {name} were read as {span}.")
        columns[name] = _column("date", cells, to_utc(values, offsets, name, findings), advice)
    return columns


def _is_time_of(days: Column, name: str, clock: Column) -> bool:
    is_named = folded(name).partition(" ")[0] in _CLOCK_NAMES
    return is_named and days.kind == "date" and not ((days.values % DAY > 0) | (clock.values > DAY)).any()


def _joined(days: Column, clock: Column, name: str) -> Column:
    values = days.values + clock.values
    if days.cells is not None or not np.isnan(values).any():
        return replace(days, values=values)
    texts = np.datetime_as_string(days.values.astype("datetime64[s]"), "D")
    cells = Cells.of(np.arange(len(texts)), texts.tolist()).without(["NaT"])
    return Column("date", values, cells.categorical(), f"Correct its time of day, in column {name}.")


def _as_dates(column: Column, name: str, findings: Findings) -> Column:
    """Numbers such as 20240131 as dates, where the column's name says so and every one is a date."""
    if column.kind != "number" or column.cells is not None or not _DATE_NAME.search(folded(name)):
        return column
    known = ~np.isnan(column.values)
    numbers = column.values[known]
    for form, scale in (("%Y%m%d", 1e4), ("%Y%m", 1e2)):
        if len(numbers) and ((numbers > 1700 * scale) & (numbers < 2200 * scale) & (numbers % 1 == 0)).all():
            codes, found = pd.factorize(numbers.astype(np.int64))
            dates = pd.to_datetime(found.astype(str), format=form, errors="coerce")
            if not dates.hasnans:
                findings.note(f"Column {name} was read as dates, such as {dates[0]:%Y-%m-%d}.")
                values = column.values.copy()
                values[known] = dates.as_unit("s").asi8[codes]
                return Column("date", values)
    return column


def _unmarked(column: Column, marks: list[str]) -> Column:
    """Numeric marks go by value, so that -200 covers -200,0 too."""
    if column.kind != "number" or not marks:
        return column
    marked = np.isin(column.values, [parse_number(mark, ".") for mark in marks])
    if not marked.any():
        return column
    if column.cells is not None:
        column.cells[marked] = np.nan
    # Only the columns of a caller's DataFrame are read-only, and those alone need a copy.
    values = column.values if column.values.flags.writeable else column.values.copy()
    values[marked] = np.nan
    return replace(column, values=values)
