"""Paths from a table, and the dates and states that `predict` is asked about."""

from typing import Any

import numpy as np

from nnode.data import Table, read_table, split
from nnode.errors import ConfigError, DataError
from nnode.tasks.stopping.settings import MOST_DATES, MOST_STATES

YEAR = 365.25 * 86_400
SAME_TIME = 0.01
"""Times that differ by less than this share of the shortest step are the same date."""


def default_names(count: int) -> list[str]:
    return [f"S{k}" for k in range(1, count + 1)]


def paths_in(table: Table, group: str | None, time: str | None, columns: list[str]) -> tuple[np.ndarray, Any]:
    """The states [dates, paths, states], and the times since each path's start if the table has any."""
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
    clock = table.values(time) if time else np.arange(len(table))
    order = np.lexsort((clock, codes)).reshape(len(labels), -1).T
    states = table.numbers(columns)[order]
    if time is None or len(order) < 2:
        return states, None
    times = (clock[order] - clock[order[0]]) / (YEAR if table.kind(time) == "date" else 1)
    steps = np.diff(times, axis=0)
    if steps.min() == 0:
        raise DataError(
            f"{table.where(order[1:].flat[steps.argmin()], time)}: this path has that time twice."
        )
    if (odd := np.abs(times - times[:, :1]) > SAME_TIME * steps.min()).any():
        raise DataError(
            f"{table.where(order.flat[odd.argmax()], time)}: path {labels[0]} has no row that long after its "
            "start. Paths must share their times. To space the rows equally, drop this column and set "
            "problem.maturity."
        )
    return states, times[:, 0]


def check_dates(source: str, paths: np.ndarray, found: np.ndarray | None, times: np.ndarray) -> None:
    """Refuse paths that are not on the problem's dates."""
    if len(paths) != len(times) or (
        found is not None and np.abs(found - times).max() > SAME_TIME * np.diff(times).min()
    ):
        end = "" if found is None else f" up to t = {found[-1]:g}"
        raise DataError(
            f"{source} has {len(paths) - 1} dates after the start{end}, which are not the problem's "
            f"{len(times) - 1} dates up to t = {times[-1]:g}."
        )


def read_paths(config: Any) -> tuple[Any, np.ndarray, dict[str, np.ndarray]]:
    """The `data` settings as they were read, the times, and the paths of each part that has some."""
    table, problem = read_table(config.data.file, config.data), config.problem
    data = config.data.model_copy(update=table.reading)
    columns = data.states or [name for name in table.names if name not in (data.group, data.time)]
    data = data.model_copy(update={"states": columns})
    if not 0 < len(columns) <= MOST_STATES + 1:
        raise DataError(
            f"{table.source} has {len(columns):,} columns of states. The limits are 1 and {MOST_STATES}."
        )
    if data.group is None:
        _check_is_wide(table, columns)
    elif len(table.codes(data.group)[1]) < 2:
        raise DataError(f"{table.source} has one path in column {data.group}. A rule is learned from many.")
    parts = vars(split(table, data, group=data.group, features=[]))
    found = {
        name: paths_in(part, data.group, data.time, columns) for name, part in parts.items() if len(part)
    }
    paths, times = found["train"]
    if not 1 < len(paths) <= MOST_DATES + 1:
        raise DataError(
            f"{table.source} has paths of {len(paths):,} dates. The limits are 2 and {MOST_DATES + 1}."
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
    for name in columns:
        if name.lower() in ("path", "id", "t", "time", "date", "scenario") or name.lower().startswith(
            "unnamed"
        ):
            raise ConfigError(
                f"Each row of {table.source} would be a path, with column {name} as one of its dates. "
                "Name the column of paths in data.group, or list this one in data.drop.",
                "data.group",
            )


def dates_in(table: Table, times: np.ndarray, time: str | None) -> np.ndarray:
    """Each row's date, from a column of times or from a column `date` of numbers counted from 0."""
    names = filter(None, (time, "t", "time", "date"))
    name = next((name for name in names if name in table and table.kind(name) != "date"), None)
    if name is None:
        raise DataError(
            f"{table.source} needs a column t of times since the start, "
            f"or a column date of whole numbers from 0 to {len(times) - 1}."
        )
    allowed = np.arange(len(times)) if name == "date" != time else times
    values = table.values(name)
    dates = np.searchsorted((allowed[1:] + allowed[:-1]) / 2, values)
    if (odd := np.abs(values - allowed[dates]) > 5 * SAME_TIME * np.diff(allowed).min()).any():
        row = int(odd.argmax())
        raise DataError(
            f"{table.where(row, name)}: {values[row]:g} is not one of the dates on which the process can be "
            f"stopped. The nearest is {allowed[dates[row]]:g}."
        )
    return dates
