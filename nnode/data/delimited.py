"""Delimited text: finding the separator, and cutting lines into records."""

import bz2
import csv
import gzip
import io
import lzma
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from nnode.data.cells import CELL_BREAK, Record, clean, is_value, is_word
from nnode.data.findings import Findings, counted
from nnode.data.grid import Grid, read_grid
from nnode.data.layout import cells_of
from nnode.data.limits import LONGEST_LINE, most_unpacked, too_packed
from nnode.errors import DataError

WHITESPACE = "whitespace"
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", WHITESPACE: "whitespace"}
"""In order of preference where two fit equally well."""

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
"""A line that starts with one of these is a row, and no comment."""

CHUNK_LETTERS = 100_000
ENCODING_CHUNKS = 1000
# Short texts cannot tell the single-byte code pages apart, so only the commonest is ever chosen unasked.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NUMBER_STARTS = frozenset("0123456789-")
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')


def text_grid(path: Path, findings: Findings) -> Grid:
    text = _Text(path, findings)
    grid = read_grid(text.records, findings)
    if grid.header is None and not findings.settings.names:
        return replace(grid, header=text.commented_names(int(grid.lines[0]), len(grid.columns)))
    return grid


class _Text:
    """A text file, compressed or not, whose records can be read more than once."""

    def __init__(self, path: Path, findings: Findings) -> None:
        import chardet

        self.path, self.findings = path, findings
        self.open = _OPENERS.get(path.suffix.lower(), open)
        with self.open(path, "rb") as file:
            # Plain ASCII says nothing about the encoding, and the first accent may come late.
            chunks = (file.read(CHUNK_LETTERS) + file.readline(1000) for _ in range(ENCODING_CHUNKS))
            start = next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b"")
        found = chardet.detect(start, max_bytes=len(start) + 1, include_encodings=_ENCODINGS)["encoding"]
        self.encoding = findings.given("encoding") or (found or "ascii").lower().replace("ascii", "utf-8")
        if self.encoding == "windows-1252" and not findings.given("encoding"):
            if "utf" in (findings.settings.encoding or "utf").lower():
                findings.note("The text was read as Windows-1252. If letters look wrong, set data.encoding.")
            else:
                self.encoding = findings.settings.encoding
        self.comments = 0
        self.separator = findings.given("separator") or self._separator(findings.settings.separator)
        findings.reading |= {"encoding": self.encoding, "separator": self.separator}

    def commented_names(self, first_line: int, width: int) -> list[str] | None:
        """The names in a comment right above the data, as NumPy writes them, if there is one per column."""
        above = next((line for number, line in self._lines() if number >= first_line - 1), "")
        if above.startswith(("#", "%")):
            for record in self._tried([(0, above.lstrip("#% "))], self.separator):
                names = cells_of(record)
                if len(set(names)) == len(names) == width and all(map(is_word, names[not names[0] :])):
                    self.findings.note(f"Took the column names from the comment on line {first_line - 1}.")
                    return names
        return None

    def records(self) -> Iterator[Record]:
        yield from self._cut(self._lines(), self.separator)
        if self.comments:
            self.findings.note(f"Skipped {counted(self.comments, 'comment line')}.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Each line's number and text, without its end and without NULs."""
        return enumerate(chain.from_iterable(self._chunks()), 1)

    def _chunks(self) -> Iterator[list[str]]:
        budget, count = most_unpacked(self.path), 0
        try:
            with io.TextIOWrapper(self.open(self.path, "rb"), self.encoding) as file:
                while start := file.read(CHUNK_LETTERS):
                    rest = file.readline(LONGEST_LINE)
                    lines = (start + rest).removesuffix("\n").replace("\0", "").split("\n")
                    count += len(lines)
                    # An empty line costs about as much to read as 20 letters do.
                    budget -= len(start) + len(rest) + 20 * len(lines)
                    if len(rest) == LONGEST_LINE:
                        raise DataError(f"{self.findings.at(count)} has over {LONGEST_LINE:,} characters.")
                    if budget < 0:
                        raise too_packed(self.path)
                    yield lines
        except UnicodeError:
            raise DataError(
                f"{self.findings.source} is not {self.encoding} text. If it is a table, "
                "set data.encoding (such as cp1252) or save it as UTF-8."
            ) from None

    def _cut(self, lines: Iterator[tuple[int, str]], separator: str | None) -> Iterator[Record]:
        """The records under this separator, where None is one column. An empty row is an empty string."""
        self.comments = 0
        comment = ("#", "```", "%") if separator == WHITESPACE else ("#", "```")
        indent = " \ufeff" if separator == "\t" else " \t\ufeff"
        mark, is_spaced = separator or CELL_BREAK, separator == WHITESPACE
        for number, line in lines:
            # Most lines of a large file start with a number, and so are neither comments nor empty.
            is_data = line[:1] in _NUMBER_STARTS
            start = "" if is_data else line.lstrip(indent)
            if start.startswith(comment) and not start.startswith(SPREADSHEET_ERRORS):
                self.comments += 1
                continue
            if '"' in line:
                record = CELL_BREAK.join(self._quoted(number, line, lines, separator))
            else:
                record = CELL_BREAK.join(line.split()) if is_spaced else line.replace(mark, CELL_BREAK)
            # Python counts CELL_BREAK as whitespace. A DOS file may end in Ctrl-Z.
            yield number, record if is_data or record.strip().strip("\x1a") else ""

    def _quoted(
        self, number: int, line: str, lines: Iterator[tuple[int, str]], separator: str | None
    ) -> list[str]:
        if separator == WHITESPACE:
            return [quoted.replace('""', '"') or bare for quoted, bare in _WORD.findall(line)]
        read = partial(csv.reader, delimiter=separator or CELL_BREAK, skipinitialspace=True)
        try:
            cells = next(read([line + "\n"]))
            if not cells[-1].endswith("\n"):
                return cells
            # A cell goes on in the next line. Strictness keeps a stray quote from swallowing rows.
            cells = next(read((text + "\n" for _, text in chain([(number, line)], lines)), strict=True))
        except csv.Error:
            raise DataError(
                f"{self.findings.at(number)}: a quotation mark is never closed, "
                f"or a cell has over {csv.field_size_limit():,} characters."
            ) from None
        return [cell.replace("\n", " ") for cell in cells]

    def _separator(self, preferred: str | None) -> str | None:
        sample, letters = [], 0
        for number, line in self._lines():
            if declared := re.fullmatch(r'"?sep=([^\w\n"])"?\s*', line):
                return declared[1]
            sample.append((number, line))
            letters += len(line)
            if number >= 2000 or (letters > 200_000 and number >= 10):
                break
        candidates = dict.fromkeys([*([preferred] if preferred else []), *SEPARATORS, None])
        scores = {separator: _fit(self._tried(sample, separator), separator) for separator in candidates}
        return max(scores, key=lambda separator: scores[separator])

    def _tried(self, sample: list[tuple[int, str]], separator: str | None) -> list[str]:
        try:
            return [record for _, record in self._cut(iter(sample), separator) if record]
        except DataError:
            # An open quotation mark is reported once the separator is known.
            return self._tried([(number, line.replace('"', "")) for number, line in sample], separator)


def _fit(records: list[str], separator: str | None) -> float:
    """How well a separator cuts: the rows of the commonest width, weighed by how whole their cells look."""
    if separator is None:
        last = records[1:][-50:]
        values = sum(not is_word(clean(record)) for record in last) / max(len(last), 1)
        if last and "," in records[0] and 2 * sum("," in record for record in last) > len(last):
            values = 0
        # Twice the rows is a perfect score, which only a header over single values may reach.
        return 2 * (values * (len(records) - 1) + 1) if values > 0.5 else 0.01
    widths = Counter(record.count(CELL_BREAK) for record in records if CELL_BREAK in record)
    if not widths:
        return 0
    breaks, rows = widths.most_common(1)[0]
    body = [record for record in records if record.count(CELL_BREAK) == breaks]
    cells = [clean(cell) for record in body[-10:] for cell in record.split(CELL_BREAK, 50)[:50]]
    return rows * (2 - sum(_is_uncut(cell, separator) for cell in cells) / len(cells))


def _is_uncut(cell: str, separator: str) -> bool:
    """Whether `cell` looks like several cells that another separator would part."""
    if not is_word(cell):
        return False
    return any(mark in cell for mark in "\t;,|" if mark != separator) or (
        sum(map(is_value, cell.split()[:10])) > 1
    )
