"""Cells before they have a type: what one looks like, and a compact store for a column of them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from nnode.data.dates import parse_date, parse_time
from nnode.data.numerals import decimal_marks

NO_VALUE = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"})
NO_NUMBER = frozenset({"na", "n/a", "n.a.", "nan", "-nan", "none", "null"})
"""In any case, these mean "no value" too, but only among numbers and dates: None may be a label."""

CELL_BREAK = "\x1f"
Record = tuple[int, str]
"""A row's line in its file, and its cells joined by `CELL_BREAK`."""

# Leading zeros, or more digits than float64 keeps: as a label, such a number needs its own text.
_CODE = re.compile(r"0\d+|\d{16,}")


def clean(cell: str) -> str:
    """`cell` without the spaces and NULs around it, and with its accents in one form."""
    return (
        cell.strip(" \t\0")
        if cell.isascii()
        else unicodedata.normalize("NFC", cell.strip("\0\ufeff").strip())
    )


def is_date(cell: str) -> bool:
    return not all(math.isnan(parse_date(cell, day_first)[0]) for day_first in (True, False))


def is_value(cell: str) -> bool:
    """Whether `cell` is a number, a date or a time."""
    return bool(decimal_marks(cell)) or is_date(cell) or not math.isnan(parse_time(cell))


def is_word(cell: str) -> bool:
    """Whether `cell` holds text that is neither a value nor a mark for the lack of one."""
    return cell not in NO_VALUE and cell.lower() not in NO_NUMBER and not is_value(cell)


def is_code(cell: str) -> bool:
    return _CODE.fullmatch(cell) is not None


@dataclass(frozen=True)
class Cells:
    """A column as text: row i holds `texts[codes[i]]`. A text may be listed more than once."""

    codes: np.ndarray
    texts: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, texts: Iterable[str]) -> Self:
        """From what `pandas.factorize` returns, in which the code -1 is an empty cell."""
        listed = np.array([*map(clean, texts), ""], dtype=np.dtypes.StringDType())
        return cls((codes % len(listed)).astype(np.int32), listed)

    @classmethod
    def joined(cls, blocks: list[Self]) -> Self:
        starts = np.cumsum([0] + [len(block.texts) for block in blocks], dtype=np.int32)
        codes = np.concatenate([block.codes + start for block, start in zip(blocks, starts, strict=False)])
        return cls(codes, np.concatenate([block.texts for block in blocks]))

    def without(self, marks: Iterable[str], any_case: Iterable[str] = ()) -> Self:
        """These cells, with the given ones emptied."""
        exact, loose = set(marks), set(any_case)
        longest = max(map(len, exact | loose), default=0)
        emptied = np.strings.str_len(self.texts) <= longest
        emptied[emptied] = [text in exact or text.lower() in loose for text in self.texts[emptied]]
        return type(self)(
            np.where(emptied[self.codes], np.int32(len(self.texts) - 1), self.codes), self.texts
        )

    @property
    def present(self) -> np.ndarray:
        return (self.texts != "")[self.codes]

    def sample(self) -> list[str]:
        """Up to 200 of the cells that are not empty, from all over the column."""
        codes = self.codes[self.present]
        return self.texts[codes[:: len(codes) // 200 + 1]].tolist()

    def categorical(self) -> pd.Categorical:
        positions, labels = pd.factorize(np.where(self.texts == "", None, self.texts.astype(object)))  # type: ignore[call-overload]
        return pd.Categorical.from_codes(
            positions[self.codes], pd.Index(labels, dtype=object), validate=False
        )
