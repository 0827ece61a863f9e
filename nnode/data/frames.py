"""Tables that come with their types: DataFrames, Parquet, NumPy and MATLAB files."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnode.data.cells import RawColumn, RawTable, clean, text_column, with_missing
from nnode.data.context import ReadContext
from nnode.data.dates import in_utc, to_seconds
from nnode.data.limits import MAX_COLUMNS, check_archive, check_unpacked_size, check_width
from nnode.data.table import Column, number_label
from nnode.errors import DataError, counted


def read_frame(frame: pd.DataFrame, context: ReadContext) -> RawTable:
    """Read the columns of a DataFrame, after those levels of its index that have a name or hold dates."""
    check_width(frame.shape[1], context.source)
    if not len(frame):
        raise DataError(f"{context.source} has no rows.")
    named = []
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        is_dated = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)
        if (name is not None or is_dated) and (name or "date") not in list(frame.columns):
            named.append((name or "date", pd.Series(index)))
    named += list(frame.items())
    names = [clean(" ".join(map(str, name)) if isinstance(name, tuple) else str(name)) for name, _ in named]
    columns = [_raw_column(cells, name, context) for name, (_, cells) in zip(names, named, strict=True)]
    context.line_word = "row"
    return RawTable(names, columns, np.arange(len(frame)))


def _raw_column(cells: pd.Series, name: str, context: ReadContext) -> RawColumn:
    """Return numbers and durations as float64, dates and categoricals as a `Column`, and the rest as text."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.start_time
    kind = cells.dtype.kind
    if kind in "fiu":
        values = cells.to_numpy(np.float64, na_value=np.nan)
        # Integers too large for a float64 go on as text, so that as labels they stay distinct.
        if kind == "f" or not (np.abs(values) >= 2**53).any():
            return values
    if kind == "m":
        return cells.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if kind == "M" and pd.api.types.is_datetime64_any_dtype(cells):
        local, zone = to_seconds(cells.dt.tz_localize(None)), cells.dt.tz
        if zone is None:
            return Column("date", local)
        column = Column("date", local, zone=getattr(zone, "key", None))
        return in_utc(column, (local - to_seconds(cells)).round(), name, context)
    codes, found = pd.factorize(cells.map(_text, na_action="ignore") if cells.dtype == object else cells)
    text = text_column(codes, map(_text, found))
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return Column.of_labels(with_missing(text, context.settings.missing_markers(name)))
    return text


def _text(cell: object) -> str:
    """Return any cell as text that can be written as UTF-8."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return number_label(cell) if isinstance(cell, float) else str(cell).encode(errors="replace").decode()


def read_parquet(path: Path, context: ReadContext) -> RawTable:
    """Read a Parquet file, with the index that pandas stored in it."""
    if find_spec("pyarrow") is None:
        raise DataError(f"Reading {path.name} needs pyarrow. Run: pip install pyarrow")
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False) as file:
        check_unpacked_size(file.metadata.num_rows * file.metadata.num_columns, path)
        # A column at a time: pandas.read_parquet would hold the whole table three times over.
        read = partial(file.read, use_threads=False)
        columns = {name: read([name])[0].to_pandas().copy() for name in file.schema_arrow.names}
    index = columns.pop("__index_level_0__", None)
    frame = pd.DataFrame(columns, copy=False)
    if index is not None:
        frame.index = pd.Index(index).rename(None)
    return read_frame(frame, context)


def read_numpy(path: Path, context: ReadContext) -> RawTable:
    """Read an npy or npz file. Pickled arrays are refused."""
    check_archive(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _read_arrays({path.stem: loaded}, context)
        with loaded:
            return _read_arrays(dict(loaded), context)
    except ValueError as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise DataError(f"{path.name} is pickled, and could run code. Save plain arrays.") from None
        raise


def read_matlab(path: Path, context: ReadContext) -> RawTable:
    """Read a MATLAB file up to version 7. The field y of a struct x is the variable x_y."""
    from scipy.io import loadmat, matlab, whosmat

    version = matlab.matfile_version(path)[0]
    if version == 2:
        raise DataError(f"{path.name} is a MATLAB 7.3 file. Save it again with the option -v7.")
    # SciPy cannot list a file that holds an object, such as a string or a table. Each variable is therefore
    # taken as a file of its own. Version 4 has no objects. The nameless variable holds the objects' data.
    with path.open("rb") as file:
        parts = [part for name, part in matlab.varmats_from_mat(file) if name] if version else [path]
    variables: dict[str, Any] = {}
    cells, objects = 0.0, 0
    for part in parts:
        try:
            listed = whosmat(part)
        except TypeError:
            objects += 1
            continue
        cells += sum(np.prod(shape, dtype=float) for _, shape, _ in listed)
        check_unpacked_size(cells, path)
        variables |= dict(_variables(loadmat(part, simplify_cells=True)))
    if objects:
        context.note(f"Skipped {counted(objects, 'MATLAB object')}: strings and tables cannot be read.")
    # Only the longest arrays become columns, so a list of labels that is longer than the numbers is dropped.
    lengths = [len(array) for array in variables.values() if array.ndim and array.dtype.kind in "fiub"]
    longest = max(lengths, default=np.inf)
    kept = {
        name: array
        for name, array in variables.items()
        if name == context.settings.sheet or not array.ndim or len(array) <= longest
    }
    return _read_arrays(kept, context)


def _variables(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays of numbers or labels in a MATLAB file, with a struct's fields as `struct_field`."""
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _variables(value, f"{prefix}{name}_")
        # SciPy gives an object or a function as a subclass, and a cell array as an array of its contents.
        elif type(value) is np.ndarray and not name.startswith("__") and not _holds_arrays(value):
            yield prefix + name, value


def _holds_arrays(array: np.ndarray) -> bool:
    """Return whether a cell array has a cell that is neither one value nor empty."""
    return array.dtype == object and any(not np.isscalar(cell) and np.size(cell) for cell in array.flat)


def _read_arrays(arrays: dict[str, np.ndarray], context: ReadContext) -> RawTable:
    """Read the variable that `data.sheet` names, or else all of the greatest length, side by side."""
    chosen = context.settings.sheet
    if chosen in arrays:
        arrays = {str(chosen): arrays[str(chosen)]}
    elif context.required("sheet") is not None:
        raise DataError(f"{context.source} has no variable {chosen}. It has: {', '.join(arrays)[:300]}.")
    arrays = {name: array.squeeze() if array.ndim > 2 else array for name, array in arrays.items()}
    tables = {name: array for name, array in arrays.items() if array.ndim in (1, 2) and array.size}
    if not tables:
        raise DataError(f"{context.source} holds no array with one or two axes. Save it as rows by columns.")
    length = max(len(array) for array in tables.values())
    tables = {name: array for name, array in tables.items() if len(array) == length}
    if others := [name for name in arrays if name not in tables]:
        context.note(f"Skipped variables that are not {length:,} rows long: {', '.join(others)[:300]}.")
    columns = {}
    for name, array in tables.items():
        check_width(min(np.size(array[0]), MAX_COLUMNS + 1), context.source)
        for position, (field, cells) in enumerate(_fields(array), 1):
            label = field or (name if np.size(array[0]) == 1 else f"{name}_{position}")
            columns[label] = cells.astype(cells.dtype.newbyteorder("="), copy=False)
    table = read_frame(pd.DataFrame(columns, copy=False), context)
    is_one_matrix = len(tables) == 1 and all(array.dtype.names is None for array in tables.values())
    return RawTable(None, table.columns, table.lines) if is_one_matrix and len(columns) > 1 else table


def _fields(array: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Return the name and a copy of each column. Only the fields of a structured array have names."""
    if array.dtype.names:
        return [(field, np.array(array[field])) for field in array.dtype.names]
    dtype = np.float64 if array.dtype.kind == "f" else None
    return [("", np.array(cells, dtype)) for cells in array.reshape(len(array), -1).T]
