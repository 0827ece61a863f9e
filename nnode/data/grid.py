"""From records to raw columns, a block at a time, so that a large file is never held as text."""

import csv
import io
from array import array
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from operator import itemgetter

import numpy as np
import pandas as pd

from nnode.data.cells import CELL_BREAK, NO_VALUE, Cells, Record, is_code, is_word
from nnode.data.findings import Findings, counted
from nnode.data.layout import Layout, cells_of, find_layout, footer_length
from nnode.data.numerals import shown_decimal
from nnode.data.table import Column, folded
from nnode.errors import DataError

BLOCK_LETTERS = 1_000_000
FOOTER_LINES = 30

Raw = np.ndarray | Cells | Column
"""A column of plain numbers, one of text that has no type yet, or a finished one."""


@dataclass(frozen=True)
class Grid:
    header: list[str] | None
    columns: list[Raw]
    lines: np.ndarray
    decimal: str | None = None
    """The decimal mark that the first rows have shown."""


def read_grid(records: Callable[[], Iterator[Record]], findings: Findings) -> Grid:
    """Read the table among `records`, which are gone through again if late text turns up among numbers."""
    sample = next(_batches(records(), 200_000, 100))
    layout = find_layout(sample[:2000], findings)
    rows = [cells_of(record) for line, record in sample[:2000] if record and line >= layout.first_line][:100]
    shown = shown_decimal(cell for cells in rows for cell in cells)
    decimal = findings.given("decimal") or shown
    if decimal is None and findings.trusts_points:
        decimal = "."
    labels = {folded(name) for name in findings.settings.categories}
    names = findings.settings.names or layout.header or [f"column_{k + 1}" for k in range(layout.width)]
    as_text = {column for column, name in enumerate(names) if folded(name) in labels}
    as_text |= {column for cells in rows for column, cell in enumerate(cells) if is_code(cell)}
    labelled = layout.needed == 1 or any(is_word(cells[0]) for cells in rows[:1])
    while True:
        parser = _Parser(layout.width, as_text, decimal)
        for lines, texts in _blocks(records(), layout, labelled, findings):
            parser.add(lines, texts)
        if not parser.late:
            break
        as_text = parser.as_text | parser.late
    if not parser.lines:
        raise DataError(f"{findings.source} has a header but no rows.")
    return Grid(layout.header, parser.columns(), np.frombuffer(parser.lines, np.int64), shown)


def _batches(records: Iterable[Record], letters: int, least: int) -> Iterator[list[Record]]:
    """Batches of about this many letters, and of `least` records or more."""
    records = iter(records)
    batch: list[Record] = []
    size = 0
    while more := list(islice(records, least)):
        batch += more
        size += sum(map(len, map(itemgetter(1), more))) + 20 * len(more)
        if size >= letters:
            yield batch
            batch, size = [], 0
    yield batch


def _blocks(
    records: Iterator[Record], layout: Layout, labelled: bool, findings: Findings
) -> Iterator[tuple[list[int], list[str]]]:
    """The lines and records of the data rows, each with `layout.width` cells."""
    held: list[Record] = []
    empty, repeats = array("q"), array("q")

    def rows() -> Iterator[Record]:
        for entry in dropwhile(lambda entry: entry[0] < layout.first_line, records):
            if entry[1] and entry[1] != layout.repeat:
                yield entry
            else:
                (repeats if entry[1] else empty).append(entry[0])

    for batch in _batches(rows(), BLOCK_LETTERS, 200):
        yield _squared(held[:-FOOTER_LINES], layout, findings)
        held = held[-FOOTER_LINES:] + batch
    end = len(held) - footer_length(held[1:][-FOOTER_LINES:], layout, labelled)
    yield _squared(held[:end], layout, findings)
    findings.skipped([line for line, _ in held[end:]], "a footer")
    for lines, what in ((empty, "empty row"), (repeats, "repeated header")):
        if count := bisect(lines, held[end - 1][0] if held else 0):
            findings.note(
                f"Skipped {counted(count, what)} among the data, from {findings.line_word} {lines[0]}."
            )


def _squared(batch: list[Record], layout: Layout, findings: Findings) -> tuple[list[int], list[str]]:
    lines, texts = [line for line, _ in batch], [record for _, record in batch]
    for row in [row for row, text in enumerate(texts) if text.count(CELL_BREAK) != layout.width - 1]:
        cells = cells_of(texts[row])
        if len(cells) < layout.needed or any(cells[layout.width :]):
            raise DataError(
                f"{findings.at(lines[row])} has {counted(len(cells), 'cell')}, where the table has "
                f"{counted(layout.needed, 'column')}. Correct the line, quote text that holds the separator, "
                "or start the line with # to skip it."
            )
        texts[row] = CELL_BREAK.join((cells + [""] * layout.width)[: layout.width])
    return lines, texts


class _Parser:
    """Gathers blocks into columns: numbers where pandas reads every cell as one, and text elsewhere."""

    def __init__(self, width: int, as_text: set[int], decimal: str | None) -> None:
        self.as_text, self.decimal = {column for column in as_text if column < width}, decimal
        self.late: set[int] = set()
        """Columns whose earlier blocks were taken for numbers."""
        self.lines = array("q")
        # An array grows in place, where joining blocks would hold every number twice.
        self.numbers = [array("d") for _ in range(width)]
        self.texts: list[list[Cells]] = [[] for _ in range(width)]

    def add(self, lines: list[int], texts: list[str]) -> None:
        if not lines:
            return
        # The empty first line keeps pandas from taking the start of a cell for a byte-order mark.
        block = "\n".join(["", *texts, ""]).encode(errors="replace")
        columns = self._read(block)
        worded = {k for k, cells in enumerate(columns) if k not in self.as_text and not self._is_plain(cells)}
        if worded and not self.lines:
            self.as_text |= worded
            columns = self._read(block)
        else:
            self.late |= worded
        self.lines.extend(lines)
        for column, cells in enumerate([] if self.late else columns):
            if column in self.as_text:
                self.texts[column].append(Cells.of(*pd.factorize(cells)))
            else:
                self.numbers[column].frombytes(cells.astype(np.float64, copy=False).tobytes())

    def columns(self) -> list[Raw]:
        pairs = zip(self.texts, self.numbers, strict=True)
        return [Cells.joined(texts) if texts else np.frombuffer(numbers) for texts, numbers in pairs]

    def _read(self, block: bytes) -> list[np.ndarray]:
        width, marks = len(self.numbers), set(NO_VALUE)
        frame = pd.read_csv(
            io.BytesIO(block),
            sep=CELL_BREAK,
            lineterminator="\n",
            quoting=csv.QUOTE_NONE,
            header=None,
            names=range(width),
            skiprows=1,
            skip_blank_lines=False,
            skipinitialspace=True,
            decimal=self.decimal or ".",
            dtype=dict.fromkeys(self.as_text, object),
            na_values={column: marks for column in range(width) if column not in self.as_text},
            keep_default_na=False,
            low_memory=False,
        )
        return [cells.to_numpy() for _, cells in frame.items()]

    def _is_plain(self, cells: np.ndarray) -> bool:
        if cells.dtype.kind == "f":
            # While the decimal mark is open, 1.234 may yet turn out to be 1234.
            return self.decimal is not None or bool(np.isnan(cells).all())
        return cells.dtype.kind == "i" and max(-int(cells.min()), int(cells.max())) < 2**53
