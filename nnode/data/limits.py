"""The sizes past which a file is refused instead of read."""

import re
import zipfile
from pathlib import Path

from nnode.errors import DataError, counted

MAX_LINE_LENGTH = 10_000_000
MAX_COLUMNS = 100_000
MAX_SHEET_CELLS = 100_000_000
MAX_EMPTY_CELLS, MAX_CELLS_PER_VALUE = 5_000_000, 20
"""An open sheet takes 32 bytes for each cell, even an empty one. Past both of these, it is too sparse."""


def max_unpacked_bytes(path: Path) -> int:
    """Return the number of bytes that a compressed file may unpack to."""
    return 100_000_000 + 200 * path.stat().st_size


def too_compressed(path: Path) -> DataError:
    """Return the error for a file that unpacks to more than `max_unpacked_bytes`."""
    return DataError(
        f"{path.name} unpacks to over 200 times its size. If that is right, save it uncompressed."
    )


def check_width(columns: int, source: str) -> None:
    """Refuse a table of more than `MAX_COLUMNS` columns."""
    if columns > MAX_COLUMNS:
        raise DataError(f"{source} has over {MAX_COLUMNS:,} columns, which is the limit.")


def check_cells(cells: float, path: Path) -> None:
    """Refuse a compressed table that declares more cells than its file may unpack to."""
    if cells > max_unpacked_bytes(path):
        raise too_compressed(path)


def check_archive(path: Path) -> None:
    """Refuse a workbook or npz file that would fill the memory when opened."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_unpacked_bytes(path):
            raise too_compressed(path)
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                _check_sheet(archive.read(name), path)


def _check_sheet(xml: bytes, path: Path) -> None:
    """Refuse a worksheet whose filled cells span too large a rectangle, from its XML alone."""
    # A sheet is opened as a full rectangle, however few of its cells are filled.
    columns, rows, filled = 0, 0, 0
    for cell in re.finditer(rb"""[<:]c\s(?:[^>]{0,99}\s)?r=["']([A-Z]{1,3})(\d{1,9})["'][^>/]{0,99}>""", xml):
        columns, rows, filled = max(columns, int(cell[1], 36)), max(rows, int(cell[2])), filled + 1
    # Column letters were compared as base-36 numbers, in which A is 10. In a column's position, A is 1.
    width = sum((columns // 36**place % 36 - 9) * 26**place for place in range(3) if columns >= 36**place)
    size = f"{path.name} has a sheet of {rows:,} rows by {width:,} columns"
    if width * rows > max(filled + MAX_EMPTY_CELLS, MAX_CELLS_PER_VALUE * filled):
        raise DataError(
            f"{size}, with only {counted(filled, 'value')}. Delete the stray cells far from the table."
        )
    if width * rows > MAX_SHEET_CELLS:
        raise DataError(f"{size}, past the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
