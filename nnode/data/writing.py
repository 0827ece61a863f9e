"""Writing results as CSV."""

from pathlib import Path
from typing import Any, TextIO

import pandas as pd

# What a spreadsheet would run as a formula. A signed number is only a number.
_FORMULA = r"^(?=[=+\-@\t\r])(?![+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z)"


def write_csv(frame: pd.DataFrame, out: str | Path | TextIO | None = None) -> Any:
    """Write UTF-8 CSV without the index. Text that would start a formula gets an apostrophe before it.

    `out` is a path or an open file. With the default, None, the CSV is returned as a string.
    """
    safe = frame.copy(deep=False)
    safe.columns = pd.Index(_guarded(frame.columns.to_series().astype(str)))
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            safe.isetitem(position, _guarded(frame.iloc[:, position]))
    return safe.to_csv(out, index=False, lineterminator="\n", encoding="utf-8")


def _guarded(cells: pd.Series) -> pd.Series:
    """Return `cells` with an apostrophe before text that a spreadsheet would run as a formula."""
    return cells.astype(object).replace(_FORMULA, "'", regex=True)
