"""The one reader: any supported file or DataFrame becomes a `Table`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nnode.config.data import BUILTIN, Reading
from nnode.data.builtin import simulate
from nnode.data.delimited import text_grid
from nnode.data.findings import Findings
from nnode.data.frames import frame_grid, matlab_grid, numpy_grid, parquet_grid
from nnode.data.grid import Grid
from nnode.data.kinds import typed_columns
from nnode.data.naming import named_columns
from nnode.data.table import Table
from nnode.data.workbook import workbook_grid
from nnode.errors import DataError

log = logging.getLogger(__name__)

FORMATS: dict[str, Callable[[Path, Findings], Grid]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], workbook_grid),
    **dict.fromkeys([".parquet", ".pq"], parquet_grid),
    **dict.fromkeys([".npy", ".npz"], numpy_grid),
    ".mat": matlab_grid,
}
"""A file with any other ending is text."""


def read_table(
    source: object, settings: Reading | None = None, *, original: bool = True, quiet: bool = False
) -> Table:
    """Read a path, `builtin:NAME` or a DataFrame, and log the table's notes unless `quiet`.

    `original=False` is for a file other than the one that `settings` were written for, such as one to
    predict from. It may be saved differently, so the settings decide only what it leaves open.
    """
    settings = settings or Reading()
    if isinstance(source, pd.DataFrame):
        findings = Findings("the DataFrame", settings, original)
        grid = frame_grid(source, findings)
    elif str(source).startswith(BUILTIN):
        findings = Findings(str(source), settings, original)
        grid = frame_grid(simulate(str(source).removeprefix(BUILTIN)), findings)
    elif isinstance(source, str | Path):
        findings = Findings(Path(source).name, settings, original)
        grid = _file_grid(Path(source), findings)
    else:
        raise DataError(f"A table is a path or a DataFrame, not a {type(source).__name__}.")
    columns = typed_columns(named_columns(grid, findings), grid.decimal, findings)
    table = Table(findings.source, columns, grid.lines, np.arange(len(grid.lines)), findings.line_word)
    table = replace(table, reading=findings.reading, notes=tuple(findings.notes))
    for note in () if quiet else table.notes:
        log.warning("%s: %s", table.source, note)
    return table.matching(settings.mentioned())


def _file_grid(path: Path, findings: Findings) -> Grid:
    try:
        if not path.is_file():
            raise DataError(f"{path} is not a file." if path.exists() else f"There is no file {path}.")
        return FORMATS.get(path.suffix.lower(), text_grid)(path, findings)
    except (DataError, KeyboardInterrupt, SystemExit):
        raise
    # Each format's library has errors of its own for a damaged file, and a Rust panic is no Exception.
    except BaseException as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise DataError(f"{path.name} cannot be read: {cause.rstrip('.')}.") from error
