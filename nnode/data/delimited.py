"""Delimited text: decoding it, finding its separator, and turning its lines into records."""

import bz2
import csv
import gzip
import lzma
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nnode.data.cells import RawTable, Record, is_value, is_word, join_cells, split_cells
from nnode.data.context import ReadContext
from nnode.data.limits import MAX_LINE_LENGTH, check_unpacked_size
from nnode.data.parsing import head, quoted_cell, read_records
from nnode.errors import DataError

WHITESPACE = "whitespace"
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", WHITESPACE: "whitespace"}
"""The separators that are detected, and their names. Of two that fit equally well, the earlier wins."""
UNIT_SEPARATOR = "\x1f"
"""Stands between the cells of a record if the file has no separator, or one that is not ASCII."""
SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
"""A line that starts with one of these is a row, not a comment."""
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
"""The encodings that the bytes of a file prove. A single-byte code page can only be assumed."""
DETECTION_BYTES = 100_000_000
"""The bytes from which the encoding is detected. The first accent of a file may come late."""

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NUMBER_STARTS = frozenset("0123456789-")
_WHITESPACE_CELL = re.compile(r'"(?:[^"]|"")*"(?!\S)|(\S+)')


def read_text(path: Path, context: ReadContext) -> RawTable:
    """Read a file of delimited text, which may be compressed."""
    encoding = context.required("encoding")
    try:
        encoding = encoding or _detect_encoding(path, context)
        lines = partial(_lines, path, encoding, context)
        separator = context.required("separator") or _detect_separator(head(lines(), at_least=10), context)
        context.chosen |= {"encoding": encoding, "separator": separator}
        table = read_records(lambda: _records(lines(), separator, context), _delimiter(separator), context)
    except UnicodeError:
        expected = f"{encoding} text" if encoding else "text in any encoding that is detected"
        raise DataError(
            f"{context.source} is not {expected}. "
            "If it is a table, set data.encoding (such as cp1252) or save it as UTF-8."
        ) from None
    if table.header is None and not context.settings.names:
        above = next(entry for entry in lines() if entry[0] >= table.lines[0] - 1)
        return replace(table, header=_commented_names(above, separator, len(table.columns), context))
    return table


def _commented_names(
    above: Record, separator: str | None, width: int, context: ReadContext
) -> list[str] | None:
    """Return `width` column names if the line `above` the data is a comment of them, as NumPy writes it."""
    number, line = above
    if line.startswith(("#", "%")):
        for names in _trial_rows([(number, line.lstrip("#% "))], separator):
            # The first name may be empty, above a column of row numbers.
            if len(set(names)) == len(names) == width and all(map(is_word, names if names[0] else names[1:])):
                context.note(f"Took the column names from the comment on line {number}.")
                return names
    return None


def _open(path: Path, mode: str, **options: Any) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def _detect_encoding(path: Path, context: ReadContext) -> str:
    """Return the encoding that chardet finds: Unicode, or the config's code page, by default Windows-1252.

    A table has too few words to tell code pages apart. Offered all of them, chardet misreads most small
    Windows-1252 tables, for example as Thai or Chinese. Raise `UnicodeError` if the file is no such text.
    """
    import chardet

    # A file to predict from is detected afresh, but its code page is likely that of the training file.
    configured = context.settings.encoding
    code_page = configured if configured and "utf" not in configured.lower() else "cp1252"
    with _open(path, "rb") as file:
        encoding = chardet.detect(
            file.read(DETECTION_BYTES), max_bytes=DETECTION_BYTES, include_encodings=[*UNICODE, code_page]
        )["encoding"]
    if encoding is None:
        raise UnicodeError
    if encoding == "Windows-1252":
        context.note("The text was read as Windows-1252. If letters look wrong, set data.encoding.")
    return "utf-8" if encoding == "ascii" else encoding.lower()


def _lines(path: Path, encoding: str, context: ReadContext) -> Iterator[Record]:
    """Yield each line's number and its text, without the line end and without NULs.

    Raise `DataError` for a line or an unpacked file that is past its size limit, before it fills the memory.
    """
    size, count = 0, 0
    with _open(path, "rt", encoding=encoding) as file:
        while chunk := file.read(100_000):
            rest = file.readline(MAX_LINE_LENGTH)
            lines = (chunk + rest).removesuffix("\n").replace("\0", "").split("\n")
            # Each line counts as 20 more characters, so that the limit bounds the time for empty lines too.
            size += len(chunk) + len(rest) + 20 * len(lines)
            if len(rest) == MAX_LINE_LENGTH:
                raise DataError(f"{context.at(count + len(lines))} has over {MAX_LINE_LENGTH:,} characters.")
            check_unpacked_size(size, path)
            yield from enumerate(lines, count + 1)
            count += len(lines)


def _delimiter(separator: str | None) -> str:
    """Return the character between the cells of a file's records. A `separator` of None is one column."""
    if separator == WHITESPACE:
        return " "
    return separator if separator and separator.isascii() else UNIT_SEPARATOR


def _records(lines: Iterator[Record], separator: str | None, context: ReadContext | None) -> Iterator[Record]:
    """Yield a record for each row: comments are skipped, and a quoted cell may span several lines.

    In each record, `_delimiter(separator)` stands between the cells. `context` is None while separators are
    only being tried, and no note is then made.
    """
    comments, delimiter = 0, _delimiter(separator)
    comment_starts = ("#", "```", "%") if separator == WHITESPACE else ("#", "```")
    indent = " \ufeff" if separator == "\t" else " \t\ufeff"
    for number, line in lines:
        # Most lines of a large file start with a number, and so are neither comments nor empty.
        if line[:1] in _NUMBER_STARTS and separator == delimiter and '"' not in line:
            yield number, line
            continue
        start = line.lstrip(indent)
        if start.startswith(comment_starts) and not start.startswith(SPREADSHEET_ERRORS):
            comments += 1
            continue
        if separator == WHITESPACE:
            line = " ".join(
                map(_quote_stray_mark, _WHITESPACE_CELL.finditer(line)) if '"' in line else line.split()
            )
        is_replaced = separator not in (None, WHITESPACE, delimiter)
        if '"' in line:
            mark = separator if separator and is_replaced else delimiter
            line = _with_continuation_lines(line, lines, mark, context.at(number) if context else "")
        if separator and is_replaced:
            line = join_cells(split_cells(line, separator), delimiter)
        # A DOS file may end in Ctrl-Z.
        yield number, line if line.replace(delimiter, "").strip().strip('" \x1a') else ""
    if context:
        context.note_comments(comments)


def _quote_stray_mark(word: re.Match[str]) -> str:
    """Return a matched cell as CSV. In whitespace-separated text, a mark as in `5"` is part of the cell."""
    return '"' + word[1].replace('"', '""') + '"' if word[1] and '"' in word[1] else word[0]


def _with_continuation_lines(line: str, lines: Iterator[Record], separator: str, place: str) -> str:
    """Return `line`, joined by spaces to as many of the next `lines` as its last quoted cell runs over."""
    while "" in quoted_cell(separator).findall(line):  # a cell lacks its closing mark
        closing = None
        while closing is None and len(line) < csv.field_size_limit() and (entry := next(lines, None)):
            line += " " + entry[1]
            closing = re.match(r'(?:[^"]++|"")*+"(.?)', entry[1])
        # If the closing mark does not end a cell, the opening one was a stray that would swallow rows.
        if closing is None or closing[1] not in ("", separator):
            raise DataError(
                f"{place}: a quotation mark is never closed, "
                f"or a cell has over {csv.field_size_limit():,} characters."
            )
    return line


def _detect_separator(lines: list[Record], context: ReadContext) -> str | None:
    """Return the separator that Excel's `sep=` line declares, or else the one that fits `lines` best."""
    for _, line in lines:
        if declared := re.fullmatch(r'"?sep=([^\w\n"])"?\s*', line):
            return declared[1]
    candidates = dict.fromkeys([*filter(None, [context.settings.separator]), *SEPARATORS, None])
    return max(candidates, key=lambda separator: _separator_score(_trial_rows(lines, separator), separator))


def _trial_rows(lines: Iterable[Record], separator: str | None) -> list[list[str]]:
    """Return the cells of the rows that are not empty, if `separator` were the file's."""
    try:
        return [
            split_cells(text, _delimiter(separator))
            for _, text in _records(iter(lines), separator, None)
            if text
        ]
    except DataError, csv.Error:
        # An unclosed quotation mark is reported once the separator is known.
        return _trial_rows([(number, line.replace('"', "")) for number, line in lines], separator)


def _separator_score(rows: list[list[str]], separator: str | None) -> float:
    """Return how well `separator` fits a file, given the `rows` that it split. Higher is better.

    Each row with the commonest number of cells scores 2, less the share of cells that look as if another
    separator would split them further. A `separator` of None stands for a file of one column.
    """
    if separator is None:
        # Most lines below the first must be values. `1,5` is one number, unless the header has a comma too.
        # The score 0.01 wins only if no separator splits any row.
        last = [cells[0] for cells in rows[1:][-50:]]
        values = sum(not is_word(cell) for cell in last) / max(len(last), 1)
        has_commas = last and "," in rows[0][0] and 2 * sum("," in cell for cell in last) > len(last)
        return 2 * (values * (len(rows) - 1) + 1) if values > 0.5 and not has_commas else 0.01
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    if not widths:
        return 0
    width, count = widths.most_common(1)[0]
    sample = [cell for cells in [cells for cells in rows if len(cells) == width][-10:] for cell in cells[:50]]
    return count * (2 - sum(_looks_unsplit(cell, separator) for cell in sample) / len(sample))


def _looks_unsplit(cell: str, separator: str) -> bool:
    """Return whether `cell` holds another separator, or several values between spaces."""
    others = set("\t;,|") - {separator}
    return is_word(cell) and (not others.isdisjoint(cell) or sum(map(is_value, cell.split()[:10])) > 1)
