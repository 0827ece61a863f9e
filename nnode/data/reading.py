"""The one reader: any supported file or DataFrame becomes a `Table`."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from nnode.config.data import BUILTIN, Reading
from nnode.data.builtin import simulate
from nnode.data.cells import RawTable
from nnode.data.context import ReadContext
from nnode.data.delimited import read_text
from nnode.data.frames import read_frame, read_matlab, read_numpy, read_parquet
from nnode.data.kinds import typed_columns
from nnode.data.naming import named_columns
from nnode.data.table import Table
from nnode.data.workbook import read_workbook
from nnode.errors import DataError

log = logging.getLogger(__name__)

FORMATS: dict[str, Callable[[Path, ReadContext], RawTable]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".npy", ".npz"], read_numpy),
    ".mat": read_matlab,
}
"""A file with any other ending is text."""


def read_table(
    source: object, settings: Reading | None = None, *, original: bool = True, quiet: bool = False
) -> Table:
    """Read a table, detecting how it was saved.

    Args:
        source: A path, `builtin:NAME` or a DataFrame.
        settings: The keys of a config's `data` section that say how to read, such as
            `nnode.config.data.Reading(decimal=",")`. By default everything is detected.
        original: False for a file other than the one that `settings` were written for, such as one to
            predict from. It may be saved differently, so they decide only what it leaves ambiguous.
        quiet: Do not log the table's `notes` as warnings.

    Raises:
        DataError: The file is missing or is no table. A cell that cannot be read raises only when it is used.
    """
    settings = settings or Reading()
    if isinstance(source, pd.DataFrame):
        context = ReadContext("the DataFrame", settings, original)
        raw = read_frame(source, context)
    elif isinstance(source, str | Path):
        context = ReadContext(Path(source).name, settings, original)
        raw = _read_file(Path(source), context)
    else:
        raise DataError(f"A table is a path or a DataFrame, not a {type(source).__name__}.")
    columns = typed_columns(named_columns(raw, context), raw.decimal, context)
    rows, notes = np.arange(len(raw.lines)), tuple(context.notes)
    for note in () if quiet else notes:
        log.warning("%s: %s", context.source, note)
    table = Table(context.source, columns, raw.lines, rows, context.line_word, context.chosen, notes)
    # A column takes the config's spelling of its name.
    return table.matching(settings.possible_columns())


def _read_file(path: Path, context: ReadContext) -> RawTable:
    """Read a file by its ending, or the simulated table `builtin:NAME`."""
    if str(path).startswith(BUILTIN):
        return read_frame(simulate(str(path).removeprefix(BUILTIN)), context)
    try:
        if not path.is_file():
            raise DataError(f"{path} is not a file." if path.exists() else f"There is no file {path}.")
        return FORMATS.get(path.suffix.lower(), read_text)(path, context)
    except DataError, KeyboardInterrupt, SystemExit:
        raise
    # Each format's library has errors of its own for a damaged file, and a Rust panic is no Exception.
    except BaseException as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise DataError(f"{path.name} cannot be read: {cause.rstrip('.')}.") from error
