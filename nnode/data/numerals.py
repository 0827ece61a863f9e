"""Numbers as people write them: with either decimal mark, grouped digits, a currency or a percent sign.

`pandas.read_csv` parses the plain ones. Its `thousands` option is of no use for the rest, since it drops the
mark wherever it stands and so reads a stray 2.5 among decimal commas as 25.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_CURRENCY = "[$€£¥₹]"


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    """Return the pattern of a number with these marks. Spaces and apostrophes group digits too."""
    grouped = rf"[1-9]\d{{0,2}}(?:(?P<mark>[{grouping} '’])\d{{3}})(?:(?P=mark)\d{{3}})*"
    return re.compile(
        rf"(?P<sign>[+-]?)(?:{_CURRENCY} ?)?(?=[{decimal}]?\d)(?P<whole>{grouped}|\d*)"
        rf"(?:[{decimal}](?P<part>\d*))?(?:(?:[eE]|[dD](?=[+-]))(?P<power>[+-]?\d{{1,4}}))?"
        rf"(?: ?(?:{_CURRENCY}|(?P<percent>%)))?",
        re.ASCII,
    )


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_POUNDS_OR_DOLLARS = re.compile(r"-?[$£]\d+,\d{3}")
"""Money has no three decimals, so the comma in such a cell groups thousands."""
_NEGATIVE = re.compile(r"\(([^()+-]+)\)|([^()+-]+)-")
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)


def parse_number(cell: str, decimal: str) -> float:
    """Return the value of `cell` under this decimal mark, or NaN if it is no number. `5%` is 0.05."""
    if not cell.isascii():
        # Full-width digits and special spaces become ASCII. Superscripts stay, or 10² would turn into 102.
        cell = "".join(
            unicodedata.normalize("NFKC", letter) if unicodedata.category(letter) != "No" else letter
            for letter in cell.replace("−", "-")
        )
    match = _NUMBER[decimal].fullmatch(cell)
    if match is None:
        if negative := _NEGATIVE.fullmatch(cell):
            return -parse_number(negative[1] or negative[2], decimal)
        return float(cell) if _INFINITY.fullmatch(cell) else math.nan
    sign, whole, mark, part, power, percent = match.groups("")
    if power or percent:
        power = f"e{int(power or 0) - 2 * bool(percent)}"
    return float(f"{sign}{whole.replace(mark, '')}.{part}{power}")


def decimal_marks(cell: str) -> str:
    """Return the decimal marks under which `cell` is a number: ".", ",", ".," for either, or "" for none."""
    return "".join(mark for mark in ".," if not math.isnan(parse_number(cell, mark)))


def infer_decimal(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that `cells` use, or None if none of them tells.

    A cell such as 1,5 tells, and 1,500 does not. The majority of the first 200 that tell decides.
    """
    votes: Counter[str] = Counter()
    for cell in cells:
        markers = decimal_marks(cell) if "." in cell or "," in cell else ""
        if len(markers) == 1 or (markers and _POUNDS_OR_DOLLARS.fullmatch(cell)):
            votes[markers[0]] += 1
            if votes.total() == 200:
                break
    return max(".,", key=lambda mark: votes[mark]) if votes else None
