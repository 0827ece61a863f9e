"""`nnode init`: what a table holds, and a first config for it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnode.config import document
from nnode.config.base import IN_MEMORY, is_frame
from nnode.config.data import BUILTIN, Reading
from nnode.config.loading import validated
from nnode.data import Table, read_table
from nnode.data.delimited import SEPARATORS
from nnode.data.nonmem import NonmemReading, is_nonmem
from nnode.data.sequences import find_sequences, sequence_remarks
from nnode.data.survey import Remark, describe, find_calendar, find_timeline, holds_labels, remarks
from nnode.data.timestamps import completed_dates
from nnode.errors import ConfigError, DataError, counted, not_one_of
from nnode.runs.init_dynamics import guess_timeline, plain_roles, recognise_layout
from nnode.tasks.forecast.settings import ForecastData

TABLE_TASKS = ("classification", "dynamics", "forecast", "regression", "sequences")
FORECAST_KEYS = ("horizon", "known")
MAX_LISTED = 40
MAX_NUMBERED_CLASSES = 12
"""A target with more distinct integers than this is taken for a number, and not a label."""


def init(
    data: Any, target: str | Sequence[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> str:
    """Return a first config for a table as YAML text, below comments on how it was read and what it holds.

    Args:
        data: A path, `builtin:NAME` or a DataFrame.
        target: The column to predict, or a list of them. By default the last usable one.
        overrides: Reading settings for what the file leaves ambiguous, such as `{"data.decimal": ","}`;
            `task`, which is otherwise guessed; and `data.horizon` and `data.known`, which ask for a forecast.
    """
    given = {key.removeprefix("data."): value for key, value in (overrides or {}).items()}
    asked = given.pop("task", None)
    if asked not in (None, *TABLE_TASKS):
        raise ConfigError(
            f"task: {not_one_of(str(asked), 'a task that init can set up', TABLE_TASKS)}", "task"
        )
    forecast = {key: given.pop(key) for key in FORECAST_KEYS if key in given}
    if forecast and (asked := asked or "forecast") != "forecast":
        key = f"data.{next(iter(forecast))}"
        raise ConfigError(f"{key} is a setting of task forecast, not of {asked}.", key)
    targets = [target] if isinstance(target, str) else list(dict.fromkeys(target or ()))
    target = next(iter(targets), None)
    table = read_table(data, validated(Reading, given), quiet=True).matching(targets)
    if asked in (None, "dynamics") and is_nonmem(table):
        table = read_table(data, validated(NonmemReading, given), quiet=True).matching(table.names)
    for name in targets:
        table.column(name)
    if layout := recognise_layout(table, target) if asked in (None, "dynamics") else None:
        task, (roles, found), dropped = "dynamics", layout, list[str]()
    elif asked in (None, "sequences") and (roles := find_sequences(table, target) or {}):
        task, found = "sequences", sequence_remarks(table, roles)
        dropped = _columns_to_drop(found)
    elif asked == "sequences":
        raise DataError(
            f"{table.source} needs a column that names each record, and a target that is constant within "
            "each, for task sequences."
        )
    else:
        calendar = find_calendar(table) if asked in (None, "forecast") else []
        table, hour = completed_dates(table, target)
        task, roles, found, dropped = _guess_settings(table, target, asked, calendar, hour)
    if len(targets) > 1:
        roles = _with_targets(table, task, roles, targets)
        dropped = [name for name in dropped if name not in targets]

    source = (
        IN_MEMORY if is_frame(data) else str(data if str(data).startswith(BUILTIN) else Path(data).absolute())
    )
    settings = {"file": source, **roles, "missing": _missing_setting(table, found), "drop": dropped}
    if forecast:
        checked = validated(ForecastData, {"file": data, "target": roles["target"], **forecast})
        for name in checked.known:
            table.column(name)
        settings |= {key: getattr(checked, key) for key in forecast}
        settings["drop"] = [name for name in dropped if name not in checked.known]
    for key, value in given.items():
        earlier = settings.get(key)
        settings[key] = [*value, *earlier] if isinstance(value, list) and isinstance(earlier, list) else value
    config = {
        "task": task,
        "data": {key: value for key, value in settings.items() if value or key in given},
        "model": {"kind": {"dynamics": "neural_ode", "sequences": "neural_cde"}.get(task, "mlp")},
    }
    comments = [
        *_reading_comments(table),
        "",
        *_indented([f"{name}: {describe(table, name)}" for name in table.names]),
    ]
    if found:
        comments += ["", "Look out for:", *_indented([remark.sentence for remark in found])]
    if target is None and "target" in roles:
        comments += ["", f"The target is a guess: {roles['target']}. Choose another with --target."]
    # A name from the file must not end its comment, or move a terminal's cursor.
    lines = ("".join(letter if letter.isprintable() else " " for letter in line) for line in comments)
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + document.dump(config)


def _with_targets(table: Table, task: str, roles: dict[str, Any], targets: list[str]) -> dict[str, Any]:
    """Return the `roles` that were found for the first of `targets`, with all of them predicted."""
    if task == "sequences" or "layout" in roles or "pivot" in roles:
        raise DataError(f"{table.source} has a layout for one target. Give --target once.")
    apart = "Train a model for each."
    for name in targets:
        if name in (roles.get("time"), roles.get("group")):
            raise DataError(f"{table.source}, column {name} orders or groups the rows, so it is no target.")
        if task != "classification" and table.kind(name) != "number":
            raise DataError(f"{table.source}, column {name} holds no numbers, unlike {targets[0]}. {apart}")
        if task == "classification" and not holds_labels(table, name, MAX_NUMBERED_CLASSES):
            raise DataError(f"{table.source}, column {name} holds no labels, unlike {targets[0]}. {apart}")
    if task != "dynamics":
        return roles | {"target": targets}
    given = {
        key: [name for name in roles[key] if name not in targets]
        for key in ("inputs", "covariates")
        if key in roles
    }
    return roles | given | {"outputs": targets}


def _columns_to_drop(found: list[Remark]) -> list[str]:
    return [remark.column for remark in found if remark.remedy == "drop" and remark.column]


def _guess_settings(
    table: Table, target: str | None, asked: str | None, calendar: list[str], hour: str | None
) -> tuple[str, dict[str, Any], list[Remark], list[str]]:
    """Return the task, by default the likeliest, its `data` settings, remarks, and the columns to drop.

    This is for any table but those of sequences and the layouts that `recognise_layout` knows.

    Args:
        table: The table.
        target: The column that the user named, or None.
        asked: The task that the user named, or None.
        calendar: The columns that together give the date, such as Year and Month. It may be empty.
        hour: The column that gives the time of day, or None.
    """
    time, group = (
        (None, None) if calendar or asked in ("regression", "classification") else find_timeline(table)
    )
    if target is not None and (target in (time, group, *calendar) or table.kind(target) == "text"):
        time, group, calendar = None, None, []
    if asked == "dynamics" and not time:
        time, group = guess_timeline(table, target)
    found = list(remarks(table, [name for name in (target, time, group, *calendar) if name]))
    dropped = _columns_to_drop(found)
    usable = [name for name in table.names if name not in (time, group, *calendar, *dropped)]
    usable = [name for name in usable if not (time and name == hour)]
    task, roles = _roles(table, usable, target, time, group, asked)
    if calendar and table.kind(roles["target"]) == "number":
        task, dropped = "forecast", [*dropped, *calendar]
        found.append(Remark(f"The rows follow {' and '.join(calendar)}, so their order is used as the time."))
    if task == "forecast" and time and hour and table.kind(time) == "date":
        roles["hour"] = hour
    if task == "dynamics":
        roles, more = plain_roles(table, usable, target, time, group)
        found += more
    return task, roles, found, dropped


def _indented(lines: list[str]) -> list[str]:
    """Return the first `MAX_LISTED` lines indented, and a count of the rest."""
    more = [f"and {len(lines) - MAX_LISTED:,} more"] * (len(lines) > MAX_LISTED)
    return [f"  {line}" for line in lines[:MAX_LISTED] + more]


def _reading_comments(table: Table) -> list[str]:
    """Return comment lines on the table's size, how it was read, and what was skipped."""
    reading = table.reading
    ways = [
        f"sheet {reading['sheet']}" if "sheet" in reading else "",
        f"{reading['encoding']} text" if "encoding" in reading else "",
        f"separated by {SEPARATORS.get(mark, mark)}" if (mark := reading.get("separator")) else "",
        "decimal commas" if reading.get("decimal") == "," else "",
        f"dates {reading['dates'].replace('_', ' ')}" if "dates" in reading else "",
        f"names on {table.line_word} {reading['header']}" if reading.get("header") else "",
        "no header (data.names can give one)" if reading.get("header") == 0 else "",
    ]
    how = [f"Read as: {', '.join(filter(None, ways))}."] * any(ways)
    rows = f"{len(table)} row" + "s" * (len(table) > 1)
    return [f"{table.source}: {rows}, {counted(len(table.names), 'column')}.", *how, *table.notes]


def _roles(
    table: Table,
    usable: list[str],
    target: str | None,
    time: str | None,
    group: str | None,
    asked: str | None,
) -> tuple[str, dict[str, Any]]:
    """Return the task that was `asked` for, or the likeliest, and its `data` settings that name columns.

    `usable` are the columns that may be features or the target. `time` and `group` are from `find_timeline`.
    For dynamics the settings are empty, and `plain_roles` gives them.
    """
    numbers = [name for name in usable if table.kind(name) == "number"]
    in_time = asked in ("dynamics", "forecast")
    if (time or in_time) and numbers and (target is None or target in numbers):
        if asked == "forecast" or (not asked and time and table.kind(time) == "date"):
            return "forecast", {"time": time, "group": group, "target": target or numbers[-1]}
        return "dynamics", {}
    if in_time:
        raise DataError(
            f"{table.source} needs a target that holds numbers, and that varies, for task {asked}."
        )
    choices = [name for name in usable if table.kind(name) != "date"]
    filled = [name for name in choices if table.present(name).mean() > 0.5]
    target = target or next(reversed(filled or choices), None)
    if target is None or table.kind(target) == "date":
        raise DataError(f"{table.source} needs a target that holds numbers or labels, and that varies.")
    if usable == [target] and not time:
        if asked or table.kind(target) == "text":
            raise DataError(f"{table.source} has no column to predict {target} from.")
        return "forecast", {"target": target}
    has_classes = holds_labels(table, target, MAX_NUMBERED_CLASSES)
    return asked or ("classification" if has_classes else "regression"), {"target": target}


def _missing_setting(table: Table, found: list[Remark]) -> list | dict:
    """Return `data.missing`: one list, or one for each column if a marker is a real value elsewhere."""
    markers: dict[str, list] = {}
    for remark in found:
        if remark.column and remark.markers:
            markers.setdefault(remark.column, []).extend(remark.markers)
    every = list(dict.fromkeys(mark for listed in markers.values() for mark in listed))
    numbers = [mark for mark in every if not isinstance(mark, str)]
    for name in table.names if numbers else []:
        if np.isin(
            table.column(name).values, [mark for mark in numbers if mark not in markers.get(name, [])]
        ).any():
            return markers
    return every
