"""Where the table stands in a file: below titles, a header and units, and above a footer."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from nnode.config.data import Reading
from nnode.data.cells import CELL_BREAK, NO_VALUE, Record, clean, is_value, is_word
from nnode.data.findings import Findings, counted
from nnode.data.limits import check_width
from nnode.data.table import folded
from nnode.errors import DataError

UNIT = re.compile(
    r"[(\[].*[)\]]|-+|%|°[CFK]?|deg ?[CF]?|sec|min|days?|years?|bar|rad|rpm|pp[mb]|USD|EUR|[$€£]"
    r"|[nµμumckMGh]?(?:[msgLlhVANWJK]|Pa|Hz|Wh|mol)[²³23]?(?:[/·*]\S{1,8})?"
)
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
_INSPECTED = 100
"""The columns that are looked at to tell a header from data."""


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    width: int
    needed: int
    """The cells that a row must have. Those after them belong to closing separators."""
    first_line: int
    """Data starts at this line."""
    repeat: str | None = None
    """The header's record, which comes again where files were joined."""


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    after_gap: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def fits(self, width: int) -> bool:
        """Whether it has `width` cells, give or take a separator at the end."""
        return len(self.cells) >= width and not any(self.cells[width:])


def find_layout(sample: list[Record], findings: Findings) -> Layout:
    """The layout of a file from its first records."""
    settings = findings.settings
    gaps = {after for (_, record), (after, _) in pairwise(sample) if not record}
    rows = [_Row(line, cells_of(record), line in gaps) for line, record in sample if record]
    if not rows:
        raise DataError(f"{findings.source} is empty.")
    widths = Counter(len(row.cells) for row in reversed(rows))
    width = max(widths, key=lambda width: widths[width] * min(width, 2))
    check_width(max(widths), findings.source)
    body = [row for row in rows if len(row.cells) == width]
    # Columns that are empty at the right edge belong to a closing separator, not to the table.
    while width > 1 and not any(row.cells[width - 1] for row in body):
        width -= 1
    typed = _typed_columns(body[1:][-30:] or body, width)

    if findings.given("header") is not None:
        header = next((row for row in rows if row.line == settings.header), None)
        if settings.header and header is None:
            raise DataError(f"data.header names {findings.at(settings.header)}, where there is no header.")
    else:
        header = _header(rows, width, typed, settings)
    findings.reading["header"] = header.line if header else 0

    if header is None:
        start = _first_data(rows, width, typed)
        unsettled = settings.names is None and findings.given("header") is None
        if unsettled and start and not rows[start].after_gap:
            _refuse_misfit(rows[start - 1], width, findings)
        findings.skipped([row.line for row in rows[:start]], "a title")
        return Layout(None, len(body[0].cells), width, rows[start].line)
    position = rows.index(header)
    findings.skipped([row.line for row in rows[:position]], "a title")
    if any(header.cells[len(body[0].cells) :]) and not settings.names:
        _refuse_misfit(header, len(body[0].cells), findings)
    first_line = header.line + 1
    for below in rows[position + 1 : position + 2]:
        if typed and _is_units(below) and len(below.cells) >= width:
            findings.skipped([below.line], "units")
            first_line = below.line + 1
    repeat = dict(sample)[header.line] if typed and any(map(is_word, header.cells)) else None
    return Layout(header.cells, len(body[0].cells), width, first_line, repeat)


def cells_of(record: str) -> list[str]:
    return [clean(cell) for cell in record.split(CELL_BREAK)]


def footer_length(tail: list[Record], layout: Layout, labelled: bool) -> int:
    """How many of the last records are remarks or totals. `labelled` says that a lone word may be data."""
    rows = [cells_of(record) for _, record in tail]
    for length, cells in enumerate(reversed(rows)):
        filled = [cell for cell in cells if cell]
        is_short = len(cells) < layout.needed
        # A row that was cut off after its first label is damage, and must not pass for a remark.
        is_prose = not labelled or (
            " " in cells[0] and all(other[0] != cells[0] for other in rows[: -length - 1])
        )
        is_remark = is_word(cells[0]) and is_prose and (len(filled) == 1 and (is_short or not labelled))
        is_remark |= is_short and not labelled and all(map(is_word, filled))
        is_total = _TOTAL.fullmatch(cells[0]) and sum(other[0] == cells[0] for other in rows) == 1
        if not (is_remark or is_total):
            return length
    return len(rows)


def _typed_columns(rows: list[_Row], width: int) -> list[int]:
    """The columns in which most cells are numbers or dates."""
    columns = ([row.cells[column] for row in rows] for column in range(min(width, _INSPECTED)))
    return [k for k, cells in enumerate(columns) if sum(map(is_value, cells)) > sum(map(is_word, cells))]


def _first_data(rows: list[_Row], width: int, typed: list[int]) -> int:
    """The position of the first row that has a value where values belong, whatever else it holds."""
    for position, row in enumerate(rows):
        cells = row.cells[:_INSPECTED]
        if row.fits(width) and (
            not typed or any(is_value(cells[k]) or cells[k] in NO_VALUE - {""} for k in typed)
        ):
            return position
        if len(cells) > 1 and all(map(is_value, row.filled[:_INSPECTED])):
            return position
    return 0


def _header(rows: list[_Row], width: int, typed: list[int], settings: Reading) -> _Row | None:
    wanted = {folded(name) for name in settings.names or settings.mentioned()}
    fitting = [row for row in rows if len(row.cells) >= width and not any(row.cells[width + _INSPECTED :])]
    candidates = []
    for position, row in enumerate(fitting):
        known = len(wanted.intersection(folded(cell) for cell in row.filled))
        words = sum(is_word(row.cells[column]) for column in typed)
        is_full = 2 * len(row.filled) > min(width, max(len(other.filled) for other in fitting[-5:]))
        if settings.names:
            # One label that happens to equal a name does not make a header.
            known *= known == len(wanted)
        if known or (is_full and 2 * words > len(typed)) or _is_numbered(row, fitting[position + 1 :]):
            candidates.append((known, len(set(row.filled)), row))
        if typed and is_full and not words:
            break
        if not typed and is_full:
            if not settings.names:
                candidates.append((known, len(set(row.filled)), row))
            break
    if not candidates:
        return None
    # Export details come in a block of their own or end in colons; units come after the names.
    last_gap = max((row.line for _, _, row in candidates if row.after_gap), default=0)
    return max(
        candidates,
        key=lambda entry: (
            entry[0],
            entry[2].line >= last_gap,
            not entry[2].cells[0].endswith(":"),
            entry[1],
        ),
    )[2]


def _is_numbered(row: _Row, below: list[_Row]) -> bool:
    """Whether the row counts its columns, as 0, 1, 2 or as years, above rows that hold fractions."""
    numbers = [int(cell) for cell in row.cells[1:] if cell.isascii() and cell.isdigit() and len(cell) < 5]
    if len(numbers) < 2 or len(numbers) < len(row.filled) - 1 or not below:
        return False
    counts = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    starts = (row.cells[0], numbers[0]) in (("", 0), ("0", 1)) or (
        numbers[0] > 1800 and is_word(row.cells[0])
    )
    return counts and starts and not all(cell.isdigit() for cell in below[0].filled[1:])


def _is_units(row: _Row) -> bool:
    return not any(map(is_value, row.filled)) and all(UNIT.fullmatch(cell) for cell in row.filled)


def _refuse_misfit(row: _Row, width: int, findings: Findings) -> None:
    """Names that are too few or too many for the columns must not pass for a title."""
    if len(row.filled) > max(1, width / 2) and all(map(is_word, row.filled[:_INSPECTED])):
        raise DataError(
            f"{findings.at(row.line)} has {counted(len(row.filled), 'name')}, but the rows below it have "
            f"{counted(width, 'cell')}. Name each column in data.names or, for a title, set data.header: 0."
        )
