"""The sizes past which a file is refused instead of read."""

import re
import zipfile
from collections import Counter
from pathlib import Path

from nnode.errors import DataError, counted

MAX_LINE_LENGTH = 10_000_000
MAX_COLUMNS = 100_000
UNPACKED_ALLOWANCE = 100_000_000
"""The bytes that any file may unpack to, beyond 200 times its size."""
MAX_SHEET_CELLS = 100_000_000
MAX_EMPTY_CELLS, MAX_CELLS_PER_VALUE = 5_000_000, 20
"""A sheet is too sparse if it has more empty cells than the first, and more cells for each filled one than
the second. An open sheet takes 32 bytes for each cell of its rectangle, even an empty one."""
_FILLED_CELL = re.compile(rb"""[<:]c\s(?:[^>]{0,99}\s)?r=["']([A-Z]{1,3})(\d{1,9})["'][^>/]{0,99}>""")
"""The column letters and the row in a tag such as <c r="B7">. An empty cell ends in />, and does not match.
"""


def check_unpacked_size(size: float, path: Path) -> None:
    """Refuse a file that unpacks to `size` bytes, if that is out of proportion to its own size.

    `size` may be a number of cells instead, since a cell takes at least a byte.
    """
    if size > UNPACKED_ALLOWANCE + 200 * path.stat().st_size:
        raise DataError(
            f"{path.name} unpacks to over 200 times its size. If that is right, save it uncompressed."
        )


def check_width(columns: int, source: str) -> None:
    """Refuse a table of more than `MAX_COLUMNS` columns."""
    if columns > MAX_COLUMNS:
        raise DataError(f"{source} has over {MAX_COLUMNS:,} columns, which is the limit.")


def check_archive(path: Path) -> None:
    """Refuse a workbook or npz file that would fill the memory when opened."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(sum(member.file_size for member in archive.infolist()), path)
            for name in archive.namelist():
                if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                    _check_sheet(archive.read(name), path)


def _check_sheet(xml: bytes, path: Path) -> None:
    """Refuse a worksheet if the rectangle around its filled cells is too large, from its XML alone."""
    cells_by_column, rows = Counter[bytes](), set()
    for cell in _FILLED_CELL.finditer(xml):
        cells_by_column[cell[1]] += 1
        rows.add(int(cell[2]))
    # Column letters are digits in base 26, from A = 1.
    columns = [
        sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))
        for letters in cells_by_column
    ]
    height, width = (max(used, default=0) - min(used, default=1) + 1 for used in (rows, columns))
    size, filled = f"{path.name} has a sheet of {height:,} rows by {width:,} columns", cells_by_column.total()
    if width * height > max(filled + MAX_EMPTY_CELLS, MAX_CELLS_PER_VALUE * filled):
        raise DataError(
            f"{size}, with only {counted(filled, 'value')}. Delete the stray cells far from the table."
        )
    if width * height > MAX_SHEET_CELLS:
        raise DataError(f"{size}, past the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
