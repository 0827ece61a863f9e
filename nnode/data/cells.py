"""Cells as text: splitting a row into them, telling values from words, and holding a column of them."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nnode.data.dates import is_date, parse_time
from nnode.data.numerals import decimal_marks
from nnode.data.table import Column

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"})
"""The texts that mean a missing value in any column."""
MISSING_NUMBER = frozenset({"na", "n/a", "n.a.", "nan", "-nan", "none", "null"})
"""Further such texts, in any letter case, for columns of numbers or dates only: "None" may be a label."""
SAMPLED_CELLS = 200
"""How many cells of a column decide whether it holds numbers, dates or labels."""

Record = tuple[int, str]
"""A CSV record: the number of the line on which a row starts, and its unsplit text, "" for an empty row."""

type RawColumn = np.ndarray | pd.Categorical | Column
"""Parsed numbers; text whose kind is still to be found; or a finished `Column`, from a typed source."""


@dataclass(frozen=True)
class RawTable:
    """What each file format yields, before columns are named and typed."""

    header: list[str] | None
    columns: list[RawColumn]
    lines: np.ndarray
    """The line or row of the source at which each row starts."""
    decimal: str | None = None
    """The decimal mark that the first rows use, if they show one."""


def split_cells(text: str, separator: str) -> list[str]:
    """Return the cleaned cells of one row. It is for inspecting a few rows; pandas splits the table."""
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True)) if '"' in text else None
    return [clean(cell) for cell in cells or text.split(separator)]


def join_cells(cells: Iterable[str], separator: str) -> str:
    """Return the record that holds `cells`, quoted where necessary."""
    return separator.join(
        '"' + cell.replace('"', '""') + '"' if '"' in cell or separator in cell else cell for cell in cells
    )


def clean(cell: str) -> str:
    """Return `cell` without surrounding spaces and NULs, and with its accents composed (NFC)."""
    if cell.isascii():
        return cell.strip(" \t\0")
    return unicodedata.normalize("NFC", cell.strip("\0\ufeff").strip())


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a date or a time."""
    return bool(decimal_marks(cell)) or is_date(cell) or not math.isnan(parse_time(cell))


def is_word(cell: str) -> bool:
    """Return whether `cell` holds text that is neither a value nor a missing-value marker."""
    return cell not in MISSING and cell.lower() not in MISSING_NUMBER and not is_value(cell)


def is_digit_string(cell: str) -> bool:
    """Return whether `cell` is digits that a float cannot reproduce: it has a leading zero, or over 15."""
    return re.fullmatch(r"0\d+|\d{16,}", cell) is not None


def text_column(codes: np.ndarray, texts: Iterable[str]) -> pd.Categorical:
    """Return the column whose row i holds `texts[codes[i]]`, cleaned. Code -1 and empty text are missing."""
    positions, distinct = pd.factorize(np.array([clean(text) or None for text in texts] + [None], object))
    return pd.Categorical.from_codes(positions[codes], pd.Index(distinct, dtype=object), validate=False)


def with_missing(
    cells: pd.Categorical, markers: Iterable[str], any_case: frozenset[str] = frozenset()
) -> pd.Categorical:
    """Return `cells` with those missing that are among `markers` or, in lower case, among `any_case`."""
    exact = set(markers)
    removed = [text for text in cells.categories.tolist() if text in exact or text.lower() in any_case]
    return cells.set_categories(cells.categories.drop(removed)) if removed else cells


def sample_cells(cells: pd.Categorical) -> list[str]:
    """Return up to `SAMPLED_CELLS` cells that are not missing, evenly spaced over the column."""
    codes = cells.codes[cells.codes >= 0]
    return cells.categories[codes[:: len(codes) // SAMPLED_CELLS + 1]].tolist()
