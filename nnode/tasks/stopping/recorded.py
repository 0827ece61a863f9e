"""Reading paths from a table, and reading the dates of the rows that are given to `predict`."""

import re
from typing import Any

import numpy as np

from nnode.data import Table, read_table, split
from nnode.errors import ConfigError, DataError
from nnode.tasks.stopping.settings import MAX_DATES, MAX_STATES

YEAR = 365.25 * 86_400
"""The seconds in a year."""
SAME_TIME = 0.01
"""Times that differ by less than this share of the shortest step are the same date."""


def default_names(count: int) -> list[str]:
    """Return the names S1, S2, ... of `count` states."""
    return [f"S{k}" for k in range(1, count + 1)]


def paths_in(table: Table, group: str | None, time: str | None, columns: list[str]) -> tuple[np.ndarray, Any]:
    """Return the states [dates, paths, size], and the times [dates] since a path's start, or None.

    Args:
        table: the rows.
        group: the column that names each row's path. With None, each row is a path and each column a date.
        time: the column of times. With None, each path's rows are taken in order, and no times are returned.
        columns: the columns of the states.
    """
    table = table.matching([*columns, *filter(None, [group, time])])
    if group is None:
        return np.ascontiguousarray(table.numbers(columns).T[..., None]), None
    codes, labels = table.codes(group)
    lengths = np.bincount(codes)
    if lengths.min() != lengths.max():
        raise DataError(
            f"{table.source}: path {labels[lengths.argmin()]} has {lengths.min()} rows, and path "
            f"{labels[lengths.argmax()]} has {lengths.max()}. Every path needs a row for every date."
        )
    row_times = table.values(time) if time else np.arange(len(table))
    order = np.lexsort((row_times, codes)).reshape(len(labels), -1).T
    states = table.numbers(columns)[order]
    if time is None or len(order) < 2:
        return states, None
    times = (row_times[order] - row_times[order[0]]) / (YEAR if table.kind(time) == "date" else 1)
    steps = np.diff(times, axis=0)
    if steps.min() == 0:
        raise DataError(
            f"{table.where(order[1:].flat[steps.argmin()], time)}: this path has that time twice."
        )
    if (misplaced := np.abs(times - times[:, :1]) > SAME_TIME * steps.min()).any():
        raise DataError(
            f"{table.where(order.flat[misplaced.argmax()], time)}: path {labels[0]} has no row that long "
            "after its start. Paths must share their times. To space the rows equally, drop this column and "
            "set problem.maturity."
        )
    return states, times[:, 0]


def check_dates(source: str, paths: np.ndarray, found: np.ndarray | None, times: np.ndarray) -> None:
    """Raise `DataError` unless `paths` from `source`, with the times `found` if any, are on `times`."""
    if len(paths) != len(times) or (
        found is not None and np.abs(found - times).max() > SAME_TIME * np.diff(times).min()
    ):
        end = "" if found is None else f" up to t = {found[-1]:g}"
        raise DataError(
            f"{source} has {len(paths) - 1} dates after the start{end}, which are not the problem's "
            f"{len(times) - 1} dates up to t = {times[-1]:g}."
        )


def read_paths(config: Any) -> tuple[Any, np.ndarray, dict[str, np.ndarray]]:
    """Read and split the paths in `config.data`.

    Return the `data` settings with what was detected filled in, the times [dates], and the paths [dates,
    paths, size] of each part that has some.
    """
    table, problem = read_table(config.data.file, config.data), config.problem
    data = config.data.model_copy(update=table.reading)
    columns = data.states or [name for name in table.names if name not in (data.group, data.time)]
    data = data.model_copy(update={"states": columns})
    if not 0 < len(columns) <= MAX_STATES + 1:
        raise DataError(
            f"{table.source} has {len(columns):,} columns of states. The limits are 1 and {MAX_STATES}."
        )
    if data.group is None:
        _check_is_wide(table, columns)
    elif len(table.codes(data.group)[1]) < 2:
        raise DataError(f"{table.source} has one path in column {data.group}. A rule is learned from many.")
    parts = split(table, data, group=data.group, features=[]).nonempty()
    found = {name: paths_in(part, data.group, data.time, columns) for name, part in parts.items()}
    paths, times = found["train"]
    if not 1 < len(paths) <= MAX_DATES + 1:
        raise DataError(
            f"{table.source} has paths of {len(paths):,} dates. The limits are 2 and {MAX_DATES + 1}."
        )
    if problem.dates not in (None, len(paths) - 1):
        message = (
            f"problem.dates is {problem.dates}, but the paths have {len(paths) - 1} dates after the start."
        )
        raise ConfigError(message, "problem.dates")
    if times is None:
        times = np.linspace(0, problem.maturity, len(paths))
    elif problem.maturity and abs(problem.maturity - times[-1]) > SAME_TIME * times[-1]:
        message = f"problem.maturity is {problem.maturity:g}, but the paths last {times[-1]:g}. Leave it out."
        raise ConfigError(message, "problem.maturity")
    for name, (paths, own) in found.items():
        check_dates(parts[name].source, paths, own, times)
    return data, times, {name: paths for name, (paths, _) in found.items()}


def _check_is_wide(table: Table, columns: list[str]) -> None:
    """Refuse to read each row as a path if a column's name suggests a row for each path and date."""
    for name in columns:
        if re.fullmatch("path|id|t|time|date|scenario|unnamed.*", name.lower()):
            raise ConfigError(
                f"Each row of {table.source} would be a path, with column {name} as one of its dates. "
                "Name the column of paths in data.group, or list this one in data.drop.",
                "data.group",
            )


def dates_in(table: Table, times: np.ndarray, time: str | None) -> np.ndarray:
    """Return the index of each row's date among `times`.

    It is read from the column named `time`, else from `t` or `time`, else from `date`, which holds the
    indices themselves. A value that is on none of the dates raises `DataError`.
    """
    names = filter(None, (time, "t", "time", "date"))
    name = next((name for name in names if name in table and table.kind(name) != "date"), None)
    if name is None:
        raise DataError(
            f"{table.source} needs a column t of times since the start, "
            f"or a column date of whole numbers from 0 to {len(times) - 1}."
        )
    holds_indices = name == "date" and time != "date"
    allowed = np.arange(len(times)) if holds_indices else times
    values = table.values(name)
    dates = np.searchsorted((allowed[1:] + allowed[:-1]) / 2, values)
    if (misplaced := np.abs(values - allowed[dates]) > 5 * SAME_TIME * np.diff(allowed).min()).any():
        row = int(misplaced.argmax())
        raise DataError(
            f"{table.where(row, name)}: {values[row]:g} is not one of the dates on which the process can be "
            f"stopped. The nearest is {allowed[dates[row]]:g}."
        )
    return dates
