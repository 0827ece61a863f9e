"""Giving each column its kind (numbers, dates or labels), and converting text to values of that kind.

Columns of text are `pandas.Categorical`s, so each distinct cell is parsed once. A cell that cannot be
parsed keeps its text and gets the value NaN; the error is raised only if the column is used.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise

import numpy as np
import pandas as pd

from nnode.data.cells import (
    MISSING,
    MISSING_NUMBER,
    RawColumn,
    is_digit_string,
    sample_cells,
    text_column,
    with_missing,
)
from nnode.data.context import ReadContext
from nnode.data.dates import (
    DAY,
    FIRST_SHORT_YEAR,
    beyond_short_years,
    in_utc,
    is_date,
    parse_dates,
    parse_time,
    to_seconds,
)
from nnode.data.layout import UNIT
from nnode.data.numerals import decimal_marks, infer_decimal, parse_number
from nnode.data.table import Column, Kind, normalized, number_label

_TIME_NAMES = {"time", "hour", "clock", "zeit", "uhrzeit", "heure", "hora", "ora", "tijd", "tid", "column"}
_DATE_NAME = re.compile(r"date|datum|fecha|\b(day|month|period|time|yyyymm(dd)?)\b")
_NUMBER_AND_UNIT = re.compile(r"(.{0,40}[\d.,])\s?([^\d\s.,]\S{0,12})")
_OTHER_MARK = {".": ",", ",": "."}

TextColumns = dict[str, pd.Categorical]


def typed_columns(raw: dict[str, RawColumn], decimal: str | None, context: ReadContext) -> dict[str, Column]:
    """Return the `raw` columns with their kinds and values. `decimal` is the mark that the first rows use."""
    categories = {normalized(name) for name in context.settings.categories}
    columns: dict[str, Column] = {}
    by_kind: dict[str, TextColumns] = {"number": {}, "date": {}, "time": {}, "text": {}}
    for name, cells in raw.items():
        markers = context.settings.missing_markers(name)
        if isinstance(cells, np.ndarray) and normalized(name) in categories:
            codes, numbers = pd.factorize(cells)
            cells = text_column(codes, map(number_label, numbers))
        if not isinstance(cells, pd.Categorical):
            columns[name] = cells if isinstance(cells, Column) else Column("number", cells)
        elif normalized(name) in categories:
            by_kind["text"][name] = with_missing(cells, markers)
        else:
            as_labels = with_missing(cells, [*MISSING, *markers])
            as_values = _without_unit(with_missing(as_labels, [], MISSING_NUMBER), name, context)
            # A column of nothing but "none" holds a label, and one of nothing at all counts as numbers.
            kind = _infer_kind(as_values, name, context) or (
                "text" if as_labels.categories.size else "number"
            )
            by_kind[kind][name] = as_labels if kind == "text" else as_values

    columns |= {name: Column.of_labels(cells) for name, cells in by_kind["text"].items()}
    columns |= {
        name: _column("number", cells, _category_values(parse_time, cells))
        for name, cells in by_kind["time"].items()
    }
    columns |= _number_columns(by_kind["number"], decimal, context) | _date_columns(by_kind["date"], context)
    for name, column in columns.items():
        column = _without_numeric_markers(column, context.settings.missing_markers(name))
        columns[name] = _compact_dates(column, name, context)
    # A column of times of day is added to the column of dates on its left, or else to that on its right.
    times = set(by_kind["time"])
    for days, name in [*pairwise(raw), *pairwise(reversed(raw))]:
        if name in times and _is_time_of_day(columns[days], name, columns[name]):
            times.remove(name)
            columns[days] = _with_time_of_day(columns[days], columns[name], name)
            context.note(f"The time of day in column {name} was added to the dates in column {days}.")
    return {name: columns[name] for name in raw}


def _infer_kind(cells: pd.Categorical, name: str, context: ReadContext) -> str | None:
    """Return "number", "date" or "time" if half of a sample of `cells` are such, and otherwise "text".

    Return None if every cell is missing.
    """
    sample = sample_cells(cells)
    if not sample:
        return None
    distinct = list(set(sample))
    matching = {
        "number": set(filter(decimal_marks, distinct)),
        "date": set(compress(distinct, np.isfinite(parse_dates(distinct)[:2]).any(0))),
        "time": {cell for cell in distinct if not np.isnan(parse_time(cell))},
    }
    kind, values = max(matching.items(), key=lambda entry: len(entry[1]))
    # Many different values beside one frequent word, such as "none given", are still values.
    is_varied = len(values) > max(5, 2 * (len(distinct) - len(values)))
    if is_varied or 2 * sum(cell in values for cell in sample) >= len(sample):
        return kind
    if values:
        word = next(cell for cell in sample if cell not in values)
        context.note(f"Column {name} was read as labels, since most of its cells are like {word[:40]!r}.")
    return "text"


def _without_unit(cells: pd.Categorical, name: str, context: ReadContext) -> pd.Categorical:
    """Return cells such as `12 kg` as bare numbers, if most have a unit and it is always the same."""
    sample = sample_cells(cells)
    matches = [
        match for match in map(_NUMBER_AND_UNIT.fullmatch, sample) if match and decimal_marks(match[1])
    ]
    units = Counter(match[2] for match in matches if not decimal_marks(match[0]))
    if len(units) != 1 or 2 * units.total() <= len(sample):
        return cells
    (unit,) = units
    # An unknown suffix on a few distinct numbers, as in 1a, 2a, 3a, is more likely part of a label.
    if not (UNIT.fullmatch(unit) or len({match[1] for match in matches}) > 10):
        return cells
    context.note(f"Column {name} was read as numbers, without the unit {unit}.")
    return text_column(cells.codes, (text.removesuffix(unit) for text in cells.categories))


def _category_values(parse: Callable[[str], float], cells: pd.Categorical) -> np.ndarray:
    """Return the value of each category."""
    return np.fromiter(map(parse, cells.categories), np.float64)


def _count_failures(values: np.ndarray, cells: pd.Categorical) -> int:
    """Return the number of rows whose category has the value NaN."""
    return int(np.append(np.isnan(values), False)[cells.codes].sum())


def _contains(mark: str, cells: pd.Categorical) -> np.ndarray:
    """Return which categories hold the character `mark`."""
    return np.array([mark in text for text in cells.categories], bool)


def _column(kind: Kind, cells: pd.Categorical, values: np.ndarray, advice: str = "") -> Column:
    """Return a column from `cells` and the value of each of their categories.

    The text is kept too if a cell has no value, for its error message, or is like 007, for use as a label.
    """
    keeps_text = np.isnan(values).any() or any(map(is_digit_string, sample_cells(cells)))
    return Column(kind, np.append(values, np.nan)[cells.codes], cells if keeps_text else None, advice)


def _number_columns(columns: TextColumns, decimal: str | None, context: ReadContext) -> dict[str, Column]:
    """Parse the numbers that pandas left as text, with one decimal mark for the whole file."""
    decimal = context.required("decimal") or decimal
    for cells in columns.values():
        decimal = decimal or infer_decimal(cells.categories)
    # The run's stored mark settles what another file leaves open, unless that file's points must be decimal.
    if not (context.point_is_decimal and any(_contains(".", cells).any() for cells in columns.values())):
        decimal = decimal or context.settings.decimal
    if decimal and "separator" in context.chosen:
        context.chosen["decimal"] = decimal
    return {name: _number_column(cells, decimal, name, context) for name, cells in columns.items()}


def _number_column(cells: pd.Categorical, decimal: str | None, name: str, context: ReadContext) -> Column:
    """Parse a column with the mark `decimal`. With None, cells that need it become unreadable."""
    values = _category_values(partial(parse_number, decimal=decimal or "."), cells)
    if decimal is None:
        # No cell of the file settles the mark, so any number that has one looks like 1,234 or 1.234.
        ambiguous, points = _contains(",", cells), _contains(".", cells)
        if points.any() and context.chosen.get("separator") == ";":
            # Beside whole hundreds such as 950, a cell like 1.050 is as likely 1050 as 1.05.
            ambiguous |= points & (np.abs(values[~points]) >= 100).any()
            context.note(f"Points in column {name} were read as decimal marks. If not, set data.decimal.")
        if (ambiguous & ~np.isnan(values)).any():
            advice = 'Its mark may group thousands or start the decimals. Set data.decimal to "." or ",".'
            return _column("number", cells, np.where(ambiguous, np.nan, values), advice)
    elif np.isnan(values).any():
        # A column may use the other mark throughout, provided that no cell changes its value by it.
        other = _category_values(partial(parse_number, decimal=_OTHER_MARK[decimal]), cells)
        if not np.isnan(other).any() and ((other == values) | np.isnan(values)).all():
            context.note(f"Column {name} was read with {_OTHER_MARK[decimal]!r} as its decimal mark.")
            values = other
    return _column("number", cells, values)


def _date_columns(columns: TextColumns, context: ReadContext) -> dict[str, Column]:
    """Parse dates, with the order of day and month under which fewer cells of the whole file fail."""
    parsed = {name: parse_dates(cells.categories.tolist()) for name, cells in columns.items()}
    votes_for_day_first = sum(
        _count_failures(month_first, columns[name]) - _count_failures(day_first, columns[name])
        for name, (day_first, month_first, _) in parsed.items()
    )
    inferred = None if votes_for_day_first == 0 else "day_first" if votes_for_day_first > 0 else "month_first"
    if order := context.required("dates") or inferred or context.settings.dates:
        context.chosen["dates"] = order
    dates = {}
    for name, (day_first, month_first, offsets) in parsed.items():
        cells, advice = columns[name], ""
        values = month_first if order == "month_first" else day_first
        ambiguous = np.abs(day_first - month_first) > 0
        if order is None and ambiguous.any():
            values = np.where(ambiguous, np.nan, values)
            advice = (
                "Its day and month could be either way round. Set data.dates to day_first or month_first."
            )
        elif order and (np.isnan(day_first) != np.isnan(month_first)).any():
            advice = f"The dates of this file are read {order.replace('_', ' ')}. Correct it, or data.dates."
        if any(
            not re.search(r"\d{4}", cell.partition(":")[0]) and is_date(cell)
            for cell in sample_cells(cells)[:5]
        ):
            span = f"{FIRST_SHORT_YEAR} to {FIRST_SHORT_YEAR + 99}"
            context.note(f"Two-digit years in column {name} were read as {span}.")
            if (wrapped := beyond_short_years(values)).any():
                values = np.where(wrapped, np.nan, values)
                advice = f"Two-digit years are read as {span}, and these pass that end. Write four digits."
        dates[name] = in_utc(
            _column("date", cells, values, advice), np.append(offsets, np.nan)[cells.codes], name, context
        )
    return dates


def _is_time_of_day(days: Column, name: str, times: Column) -> bool:
    """Return whether `times` is named like a clock and stays within a day, and `days` has no times yet."""
    is_named = normalized(name).partition(" ")[0] in _TIME_NAMES
    return is_named and days.kind == "date" and not ((days.values % DAY > 0) | (times.values > DAY)).any()


def _with_time_of_day(days: Column, times: Column, name: str) -> Column:
    """Return the dates `days` plus the `times` of day, which are from the column `name`."""
    values = days.values + times.values
    if days.cells is not None or not np.isnan(values).any():
        return replace(days, values=values)
    # A date whose time is missing becomes a cell that cannot be read, so it needs its text.
    codes, texts = pd.factorize(np.datetime_as_string(days.values.astype("datetime64[s]"), "D"))
    cells = with_missing(text_column(codes, texts.tolist()), ["NaT"])
    return Column("date", values, cells, f"Correct its time of day, in column {name}.")


def _compact_dates(column: Column, name: str, context: ReadContext) -> Column:
    """Return numbers such as 20240131 or 202401 as dates, if the column's name says so and all are dates."""
    if column.kind != "number" or column.cells is not None or not _DATE_NAME.search(normalized(name)):
        return column
    codes, numbers = pd.factorize(column.values)
    for form, year in (("%Y%m%d", numbers / 1e4), ("%Y%m", numbers / 1e2)):
        if len(numbers) and ((year > 1700) & (year < 2200)).all() and (numbers % 1 == 0).all():
            dates = pd.to_datetime(numbers.astype(np.int64).astype(str), format=form, errors="coerce")
            if not dates.hasnans:
                context.note(f"Column {name} was read as dates, such as {dates[0]:%Y-%m-%d}.")
                return Column("date", np.append(to_seconds(dates), np.nan)[codes])
    return column


def _without_numeric_markers(column: Column, markers: list[str]) -> Column:
    """Return `column` with the numeric `markers` missing. They match by value, so -200 covers -200,0."""
    if column.kind != "number" or not markers:
        return column
    marked = np.isin(column.values, [parse_number(marker, ".") for marker in markers])
    if column.cells is not None:
        column.cells[marked] = np.nan
    return replace(column, values=np.where(marked, np.nan, column.values)) if marked.any() else column
