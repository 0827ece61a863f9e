"""Where the table stands in a file: below titles, a header and a row of units, and above a footer.

A *value* is a number, date or time, and a *word* is any other text that does not mark a missing value.
The header is the row that has words in the columns where the rows below it have values.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from nnode.config.data import Reading
from nnode.data.cells import MISSING, Record, is_value, is_word, split_cells
from nnode.data.context import ReadContext
from nnode.data.limits import check_width
from nnode.data.table import normalized
from nnode.errors import DataError, counted

UNIT = re.compile(
    r"[(\[].*[)\]]|-+|%|°[CFK]?|deg ?[CF]?|sec|min|days?|years?|bar|rad|rpm|pp[mb]|USD|EUR|[$€£]"
    r"|[nµμumckMGh]?(?:[msgLlhVANWJK]|Pa|Hz|Wh|mol)[²³23]?(?:[/·*]\S{1,8})?"
)
"""A unit of measurement: anything in brackets, a common name, or an SI symbol with prefix and divisor."""
INSPECTED_COLUMNS = 100
"""Only this many leading columns are looked at to tell a header from data."""
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


@dataclass(frozen=True)
class FileLayout:
    """The position and width of the table in a file."""

    separator: str
    header: list[str] | None
    width: int
    """The cells of a typical row, including the empty ones that trailing separators make."""
    min_cells: int
    """The cells that a row must have: `width` without those empty ones."""
    first_line: int
    """The line on which the data starts."""
    header_text: str | None = None
    """The header's unsplit text, by which its repeats in concatenated files are skipped. None if a row of
    data could have the same text."""


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    follows_empty_row: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def find_layout(records: list[Record], separator: str, context: ReadContext) -> FileLayout:
    """Return the layout of a file from its first `records`, and note the titles and units that it skips."""
    settings = context.settings
    after_empty = {line for (_, text), (line, _) in pairwise(records) if not text}
    rows = [_Row(line, split_cells(text, separator), line in after_empty) for line, text in records if text]
    if not rows:
        raise DataError(f"{context.source} is empty.")
    # The commonest width is the table's. Ties go to later rows, and rows of one cell (titles) count half.
    widths = Counter(len(row.cells) for row in reversed(rows))
    width = max(widths, key=lambda width: widths[width] * min(width, 2))
    check_width(max(widths), context.source)
    body = [row for row in rows if len(row.cells) == width]
    min_cells = next((k + 1 for k in reversed(range(width)) if any(row.cells[k] for row in body)), 1)
    value_columns = _value_columns(body[1:][-30:] or body, min_cells)

    if context.required("header") is not None:
        header = next((row for row in rows if row.line == settings.header), None)
        if settings.header and header is None:
            raise DataError(f"data.header names {context.at(settings.header)}, where there is no header.")
    else:
        header = _find_header(rows, min_cells, value_columns, settings)
    context.chosen["header"] = header.line if header else 0

    start = rows.index(header) if header else _first_data_row(rows, min_cells, value_columns)
    context.note_skipped([row.line for row in rows[:start]], "a title")
    if header is None:
        was_detected = settings.names is None and context.required("header") is None
        if was_detected and start and not rows[start].follows_empty_row:
            _refuse_if_names(rows[start - 1], min_cells, context)
        return FileLayout(separator, None, width, min_cells, rows[start].line)
    if any(header.cells[width:]) and not settings.names:
        _refuse_if_names(header, width, context)
    first_line = header.line + 1
    for below in rows[start + 1 : start + 2]:
        if value_columns and _is_units(below) and len(below.cells) >= min_cells:
            context.note_skipped([below.line], "units")
            first_line = below.line + 1
    text = dict(records)[header.line] if value_columns and any(map(is_word, header.cells)) else None
    return FileLayout(separator, header.cells, width, min_cells, first_line, text)


def footer_length(records: list[Record], layout: FileLayout, has_row_labels: bool) -> int:
    """Return how many of a file's last `records` are remarks or totals.

    `has_row_labels` says that data rows start with a word, so that a lone word may be a truncated row.
    """
    rows = [split_cells(text, layout.separator) for _, text in records]
    for length, cells in enumerate(reversed(rows)):
        first, filled = cells[0], [cell for cell in cells if cell]
        is_short = len(cells) < layout.min_cells
        if has_row_labels:
            # Only a phrase that labels no earlier row is a remark. A truncated row must be reported.
            is_phrase = (
                is_word(first) and " " in first and all(row[0] != first for row in rows[: -length - 1])
            )
            is_remark = is_phrase and is_short and len(filled) == 1
        else:
            is_remark = (is_word(first) and len(filled) == 1) or (is_short and all(map(is_word, filled)))
        is_total = _TOTAL.fullmatch(first) and sum(row[0] == first for row in rows) == 1
        if not (is_remark or is_total):
            return length
    return len(rows)


def _value_columns(rows: list[_Row], width: int) -> list[int]:
    """Return the columns in which `rows` have more values than words."""
    columns = ([row.cells[column] for row in rows] for column in range(min(width, INSPECTED_COLUMNS)))
    return [k for k, cells in enumerate(columns) if sum(map(is_value, cells)) > sum(map(is_word, cells))]


def _first_data_row(rows: list[_Row], width: int, value_columns: list[int]) -> int:
    """Return the position of the first row that is no title, in a file without a header."""
    for position, row in enumerate(rows):
        cells = row.cells
        fits = len(cells) >= width and not any(cells[width:])
        valued = (is_value(cells[k]) or cells[k] in MISSING - {""} for k in value_columns)
        if fits and (not value_columns or any(valued)):
            return position
        # A row of values with the wrong width is damaged data, which must be reported, not skipped.
        if len(cells) > 1 and all(map(is_value, row.filled[:INSPECTED_COLUMNS])):
            return position
    return 0


def _find_header(rows: list[_Row], width: int, value_columns: list[int], settings: Reading) -> _Row | None:
    """Return the likeliest header among the rows above the data, or None.

    A candidate holds names from the config, has words in most value columns, or is like 0, 1, 2.
    In a table of text alone, the first full row is the header, unless `data.names` is given.
    """
    expected = {normalized(name) for name in settings.names or settings.possible_columns()}
    rows = [
        row for row in rows if len(row.cells) >= width and not any(row.cells[width + INSPECTED_COLUMNS :])
    ]
    candidates = []
    for position, row in enumerate(rows):
        matches = len(expected.intersection(normalized(cell) for cell in row.filled))
        if settings.names and matches < len(expected):
            matches = 0  # One label that happens to equal a name does not make a header.
        words = sum(is_word(row.cells[column]) for column in value_columns)
        is_full = 2 * len(row.filled) > min(width, max(len(other.filled) for other in rows[-5:]))
        unnamed_index = 0 in value_columns and not row.cells[0]
        has_words = 2 * words > len(value_columns) - unnamed_index if value_columns else not settings.names
        if matches or (is_full and has_words) or _is_numeric_header(row, rows[position + 1 :]):
            candidates.append((matches, row))
        if is_full and not words:  # the first row of data
            break
    last_block = max((row.line for _, row in candidates if row.follows_empty_row), default=0)

    def rank(candidate: tuple[int, _Row]) -> tuple[int, bool, bool, int]:
        # After the config's names: a row of metadata lies above an empty row, or has a key such as
        # "Author:". A row of units has fewer distinct cells than the header.
        matches, row = candidate
        return matches, row.line >= last_block, not row.cells[0].endswith(":"), len(set(row.filled))

    return max(candidates, key=rank)[1] if candidates else None


def _is_numeric_header(row: _Row, below: list[_Row]) -> bool:
    """Return whether `row` is 0, 1, 2, ... or consecutive years, above a row that is not all integers."""
    numbers = [int(cell) for cell in row.cells[1:] if cell.isascii() and cell.isdigit() and len(cell) < 5]
    if len(numbers) < 2 or len(numbers) < len(row.filled) - 1 or not below:
        return False
    is_consecutive = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    is_from_zero = (row.cells[0], numbers[0]) in (("", 0), ("0", 1))
    are_years = numbers[0] > 1800 and is_word(row.cells[0])
    return is_consecutive and (is_from_zero or are_years) and not all(map(str.isdigit, below[0].filled[1:]))


def _is_units(row: _Row) -> bool:
    """Return whether every filled cell of `row` is a unit of measurement."""
    return not any(map(is_value, row.filled)) and all(UNIT.fullmatch(cell) for cell in row.filled)


def _refuse_if_names(row: _Row, width: int, context: ReadContext) -> None:
    """Raise if `row`, which does not have `width` cells, looks more like a faulty header than a title."""
    if len(row.filled) > max(1, width / 2) and all(map(is_word, row.filled[:INSPECTED_COLUMNS])):
        raise DataError(
            f"{context.at(row.line)} has {counted(len(row.filled), 'name')}, but the rows below it have "
            f"{counted(width, 'cell')}. Name each column in data.names or, for a title, set data.header: 0."
        )
