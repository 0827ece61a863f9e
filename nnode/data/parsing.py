"""Parsing the records of a text file or a sheet into columns, with `pandas.read_csv`.

The first records show where the table is. The data rows then go to pandas in blocks, so a large file is never
held as text. pandas splits them into cells, and parses the columns that hold plain numbers. It leaves the
other columns as text, for `kinds` to convert.
"""

import io
import re
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from nnode.data.cells import (
    MISSING,
    RawColumn,
    RawTable,
    Record,
    is_digit_string,
    is_word,
    join_cells,
    split_cells,
    text_column,
)
from nnode.data.context import ReadContext
from nnode.data.layout import FileLayout, find_layout, footer_length
from nnode.data.numerals import infer_decimal
from nnode.data.table import normalized
from nnode.errors import DataError, counted

HEAD_RECORDS, HEAD_CHARACTERS = 2000, 200_000
"""The limits on the start of a file, from which its separator and header are found."""
INSPECTED_ROWS = 100
"""The data rows that show the decimal mark, and the columns whose spelling pandas would lose."""
BLOCK_CHARACTERS = 1_000_000
"""About how much text pandas parses at once."""
MAX_FOOTER_ROWS = 30
"""Only this many last rows may be skipped as remarks or totals."""
_NO_DECIMAL_MARK = "\x1e"
"""A character that no number holds. With it as the decimal mark, pandas parses only integers."""


def head(records: Iterator[Record], at_least: int) -> list[Record]:
    """Return the first `HEAD_RECORDS` records, or of a wide file as few as `at_least`."""
    return _take(islice(records, HEAD_RECORDS), HEAD_CHARACTERS, at_least)


@cache
def quoted_cell(separator: str) -> re.Pattern[str]:
    """Return the pattern of a cell in quotation marks. Its group is empty if the line ends inside it."""
    return re.compile(rf'(?<![^{re.escape(separator)}]) *+"(?:[^"]++|"")*+("?)')


def read_records(records: Callable[[], Iterator[Record]], separator: str, context: ReadContext) -> RawTable:
    """Read the table in a file.

    Args:
        records: Each call returns an iterator over the file from its start.
        separator: The character between the cells of a record.
        context: The settings, which also collects notes on what is skipped.
    """
    first = head(records(), INSPECTED_ROWS)
    layout = find_layout(first, separator, context)
    data = [text for line, text in first if text and line >= layout.first_line]
    rows = [split_cells(text, separator) for text in data[:INSPECTED_ROWS]]
    inferred = infer_decimal(cell for cells in rows for cell in cells)
    # While the mark is unknown, 1.234 may be 1234. It then stays text, until the whole file has been seen.
    decimal = (
        context.required("decimal") or inferred or ("." if context.point_is_decimal else _NO_DECIMAL_MARK)
    )
    text_columns = _verbatim_columns(rows, layout, context)
    has_row_labels = layout.min_cells == 1 or any(is_word(cells[0]) for cells in rows[:1])

    while True:
        lines = array("q")
        blocks = _data_blocks(records(), layout, has_row_labels, lines, context)
        columns, late_text = _parse(blocks, layout, decimal, text_columns)
        if not late_text:
            return RawTable(layout.header, columns, np.frombuffer(lines, np.int64), inferred)
        # A column turned to text only after a whole block of it was parsed as numbers. If those are labels,
        # 1.10 must not become 1.1, so the file is read again.
        text_columns |= late_text
        del columns


def _parse(
    blocks: Iterator[str], layout: FileLayout, decimal: str, text_columns: set[int]
) -> tuple[list[RawColumn], set[int]]:
    """Return the columns of these `blocks` of CSV, and the positions of those to read again as text.

    `text_columns` are kept as text. Each column that has text in the first block is added to them.
    """
    # An `array` grows in place, where concatenating the blocks would hold every number twice.
    numbers = [array("d") for _ in range(layout.width)]
    texts: dict[int, list[pd.Categorical]] = defaultdict(list)
    late_text = set()
    for number, block in enumerate(blocks):
        frame = pd.read_csv(
            io.BytesIO(block.encode(errors="replace")),
            sep=layout.separator,
            decimal=decimal,
            names=range(layout.width),
            dtype=dict.fromkeys(text_columns, object),
            na_values={k: MISSING for k in range(layout.width) if k not in text_columns},
            keep_default_na=False,
            skipinitialspace=layout.separator != " ",
            skip_blank_lines=False,
            lineterminator="\n",
            low_memory=False,
        )
        for k, cells in frame.items():
            if k in text_columns or (number == 0 and cells.dtype == "str"):
                text_columns.add(k)
                texts[k].append(text_column(*pd.factorize(cells)))
            elif _fits_float64(values := cells.to_numpy()):
                numbers[k].frombytes(values.astype(np.float64).tobytes())
            else:
                late_text.add(k)
    columns = [
        union_categoricals(texts[k]) if k in texts else np.frombuffer(own) for k, own in enumerate(numbers)
    ]
    return columns, late_text


def _verbatim_columns(rows: list[list[str]], layout: FileLayout, context: ReadContext) -> set[int]:
    """Return the columns that pandas must not convert: `data.categories`, and those like 007 or TRUE."""
    categories = {normalized(name) for name in context.settings.categories}
    names = context.settings.names or layout.header or [f"column_{k + 1}" for k in range(layout.width)]
    found = {k for k, name in enumerate(names) if normalized(name) in categories}
    for cells in rows:
        found |= {k for k, c in enumerate(cells) if is_digit_string(c) or c.lower() in ("true", "false")}
    return found & set(range(layout.width))


def _fits_float64(values: np.ndarray) -> bool:
    """Return whether pandas parsed numbers, all of which a float64 holds without loss."""
    kind = values.dtype.kind
    return kind == "f" or (kind == "i" and max(-int(values.min()), int(values.max())) < 2**53)


def _take(records: Iterator[Record], characters: int, at_least: int) -> list[Record]:
    """Return the next records, `at_least` at a time, until they have this many characters."""
    taken: list[Record] = []
    while characters > 0 and (more := list(islice(records, at_least))):
        taken += more
        characters -= sum(len(text) + 1 for _, text in more)
    return taken


def _data_blocks(
    records: Iterator[Record], layout: FileLayout, has_row_labels: bool, lines: array, context: ReadContext
) -> Iterator[str]:
    """Yield the data rows as blocks of CSV text, and append each row's line number to `lines`.

    Empty rows, repeated headers and the footer are left out, with a note.
    """
    empty, repeated = array("q"), array("q")

    def data_records() -> Iterator[Record]:
        for line, text in records:
            if line >= layout.first_line:
                if text and text != layout.header_text:
                    yield line, text
                else:
                    (repeated if text else empty).append(line)

    def block(rows: list[Record]) -> str:
        lines.extend([line for line, _ in rows])
        return "\n".join([*_with_full_width(rows, layout, context), ""])

    # The last rows that were read are held back, until it is known whether they are the footer.
    remaining = data_records()
    held = _take(remaining, BLOCK_CHARACTERS, 2 * MAX_FOOTER_ROWS)
    while more := _take(remaining, BLOCK_CHARACTERS, 2 * MAX_FOOTER_ROWS):
        yield block(held[:-MAX_FOOTER_ROWS])
        held = held[-MAX_FOOTER_ROWS:] + more
    end = len(held) - footer_length(held[1:][-MAX_FOOTER_ROWS:], layout, has_row_labels)
    if not end:
        raise DataError(f"{context.source} has a header but no rows.")
    yield block(held[:end])
    context.note_skipped([line for line, _ in held[end:]], "a footer")
    for skipped, what in ((empty, "empty row"), (repeated, "repeated header")):
        # Those below the last data row are not worth a note.
        if count := bisect(skipped, lines[-1]):
            context.note(
                f"Skipped {counted(count, what)} among the data, from {context.line_word} {skipped[0]}."
            )


def _with_full_width(rows: list[Record], layout: FileLayout, context: ReadContext) -> Iterator[str]:
    """Yield each row's text with `layout.width` cells, or refuse it. pandas pads short rows silently."""
    separator, quoted = layout.separator, quoted_cell(layout.separator)
    for line, text in rows:
        if (quoted.sub("", text) if '"' in text else text).count(separator) != layout.width - 1:
            cells = split_cells(text, separator)
            if len(cells) < layout.min_cells or any(cells[layout.width :]):
                raise DataError(
                    f"{context.at(line)} has {counted(len(cells), 'cell')}, where the table has "
                    f"{counted(layout.min_cells, 'column')}. Correct the line, quote text that holds the "
                    "separator, or start the line with # to skip it."
                )
            text = join_cells((cells + [""] * layout.width)[: layout.width], separator)
        yield text
