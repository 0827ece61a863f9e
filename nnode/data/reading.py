"""The one reader: any supported file or DataFrame becomes a `Table`."""

from pathlib import Path

import numpy as np
import pandas as pd

from nnode.config.data import BUILTIN, Reading
from nnode.data.builtin import simulate
from nnode.data.table import Column, Table
from nnode.errors import DataError


def read_table(source: object, settings: Reading | None = None, *, original: bool = True) -> Table:
    """Read a path, `builtin:NAME` or a DataFrame.

    `original=False` is for a file other than the one that `settings` were written for, such as one to
    predict from. It may be saved differently, so the settings decide only what it leaves open.
    """
    settings = settings or Reading()
    if isinstance(source, pd.DataFrame):
        frame, name = source, "the DataFrame"
    elif str(source).startswith(BUILTIN):
        frame, name = simulate(str(source).removeprefix(BUILTIN)), str(source)
    elif Path(str(source)).is_file():
        frame, name = pd.read_csv(str(source), comment="#", skipinitialspace=True), Path(str(source)).name
    else:
        raise DataError(f"There is no file {source}.")
    columns = {}
    for key, cells in frame.drop(columns=settings.drop, errors="ignore").items():
        if cells.dtype.kind in "fiu":
            columns[str(key)] = Column("number", cells.to_numpy(np.float64))
        elif cells.dtype.kind == "M":
            columns[str(key)] = Column("date", (cells - pd.Timestamp(0)).dt.total_seconds().to_numpy())
        else:
            columns[str(key)] = Column("text", np.full(len(cells), np.nan), pd.Categorical(cells))
    return Table(name, columns, np.arange(len(frame)) + 2, np.arange(len(frame)))
