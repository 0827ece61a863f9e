"""Dosing records in NONMEM's layout, where each row is an event: a dose, an observation, or neither.

NONMEM calls a column with a fixed meaning an item: ID (the subject), TIME, DV (the observed value), AMT (the
dose), RATE (of an infusion), CMT (the compartment), EVID (0 for an observation, 1 for a dose, 2 for neither),
MDV (1 if DV is to be ignored), ADDL and II (further doses, and the time between them), and DVID (which
quantity DV is). `expand_doses` turns the events into input columns that a simulation can read.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nnode.config.data import Reading
from nnode.data.table import Column, Table, no_column, normalized
from nnode.errors import DataError

ITEMS = ("ID", "TIME", "DV", "AMT", "RATE", "CMT", "EVID", "MDV", "ADDL", "II", "DVID")
"""The columns that have a meaning in the layout."""
UNSUPPORTED = {
    "SS": "steady-state doses (SS) are not supported. Give the doses that lead up to it, with ADDL and II",
    "CENS": "censored observations (CENS) are not supported. Mark them with MDV 1, and drop the column",
    "DUR": "an infusion's duration (DUR) is not supported. Give RATE, and drop the column",
    "TINF": "an infusion's duration (TINF) is not supported. Give RATE, and drop the column",
}
"""Conventions that change what a row means, and so must not be ignored where they are not 0."""
ADDED = "(added row)"
"""A column of the expanded table: 1 in the rows that stand for a repeated dose or the end of an infusion."""
DELAY = "(delay)"
"""A column of the expanded table, to add to the time. It puts a dose after a sample of the same time."""
INFUSION = "rate into CMT"
"""How the name of each `infusion_column` begins."""
RELATIVE_DELAY = 1e-9
"""The delay, as a part of the file's largest time. It is far below the solver's tolerance."""
TIME_DECIMALS = 9
"""Computed times are rounded to this, so that a dose at 3 × 0.1 meets a sample at 0.3."""
MAX_ADDED_DOSES = 10**6


class NonmemReading(Reading):
    """The reading settings for this layout, in which a lone `.` is a missing value too."""

    def missing_markers(self, column: str) -> list[str]:
        return [*super().missing_markers(column), "."]


def item(table: Table, name: str) -> str | None:
    """Return the column that holds the item `name`, in any letter case and perhaps after a #, or None."""
    matches = (one for one in table.names if normalized(one.lstrip("#")) == normalized(name))
    return name if name in table else next(matches, None)


def required_item(table: Table, name: str) -> str:
    """Return what `item` does, or raise a `DataError` if the table lacks it."""
    if column := item(table, name):
        return column
    raise no_column(table.source, name, table.names)


def is_nonmem(table: Table) -> bool:
    """Return whether the table has ID, TIME and DV, and an item that tells doses from observations."""
    has = {name for name in ITEMS if item(table, name)}
    return has >= {"ID", "TIME", "DV"} and not has.isdisjoint({"AMT", "EVID", "MDV", "DVID"})


def bolus_column(compartment: int) -> str:
    """Return the name of the expanded table's column of bolus doses into a compartment."""
    return f"dose into CMT {compartment}"


def infusion_column(compartment: int) -> str:
    """Return the name of the expanded table's column of the infusion rate into a compartment."""
    return f"{INFUSION} {compartment}"


def _numbers(table: Table, name: str) -> np.ndarray:
    """Return [rows]: the item `name`, which is 0 where it is empty or absent."""
    column = item(table, name)
    return np.nan_to_num(table.numbers([column], missing=True)[:, 0]) if column else np.zeros(len(table))


def _refuse(table: Table, wrong: np.ndarray, name: str, problem: str) -> None:
    """Raise a `DataError` about the item `name` in the first row where the mask `wrong` holds."""
    if wrong.any():
        raise DataError(f"{table.where(np.argmax(wrong), item(table, name))}: {problem}.")


@dataclass(frozen=True)
class Events:
    """What each row of `table` stands for. Every array is [rows]."""

    table: Table
    observed: np.ndarray
    amount: np.ndarray
    """0 where the row is no dose."""
    rate: np.ndarray
    """0 for a bolus."""
    compartment: np.ndarray
    """Counted from 1."""
    repeats: np.ndarray
    """The further doses that follow, each one `interval` after the last."""
    interval: np.ndarray

    @classmethod
    def read(cls, table: Table, ignored: Collection[str] = ()) -> Events:
        """Interpret all rows of a file, and refuse what is not supported, unless its column is `ignored`."""
        for name, problem in UNSUPPORTED.items():
            if normalized(name) not in map(normalized, ignored):
                _refuse(table, _numbers(table, name) != 0, name, problem)
        if table.kind(time := required_item(table, "TIME")) != "number":
            raise DataError(f"{table.source}, column {time} must hold numbers, such as hours since the dose.")
        evid, amount, rate, compartment, repeats, interval = (
            _numbers(table, name) for name in ("EVID", "AMT", "RATE", "CMT", "ADDL", "II")
        )
        resets = "a reset (EVID 3 or 4) is not supported. Give each occasion an ID of its own"
        _refuse(table, np.isin(evid, (3, 4)), "EVID", resets)
        _refuse(table, ~np.isin(evid, (0, 1, 2)), "EVID", "EVID must be 0, 1 or 2")
        _refuse(table, amount < 0, "AMT", "a dose cannot be negative")
        if not item(table, "EVID"):
            evid = 1.0 * (amount > 0)
        _refuse(table, (evid != 1) & (amount > 0), "AMT", "a row with a dose needs EVID 1")
        dosed = amount > 0
        _refuse(table, rate < 0, "RATE", "a negative RATE, which the model is to estimate, is not supported")
        _refuse(
            table, compartment < 0, "CMT", "a negative CMT, which empties a compartment, is not supported"
        )
        for name, values in (("CMT", compartment), ("ADDL", repeats)):
            _refuse(table, dosed & ((values % 1 != 0) | (values < 0)), name, f"{name} must be a whole number")
        _refuse(
            table, dosed & (repeats > 0) & (interval <= 0), "ADDL", "ADDL needs II, the time between doses"
        )
        many = f"ADDL adds over {MAX_ADDED_DOSES:,} doses to this file"
        _refuse(table, np.cumsum(repeats * dosed) > MAX_ADDED_DOSES, "ADDL", many)
        observed = (evid == 0) & (_numbers(table, "MDV") == 0)
        compartment = np.maximum(compartment, 1).astype(int)
        return cls(
            table, observed, amount, rate * dosed, compartment, (repeats * dosed).astype(int), interval
        )

    def compartments(self, infused: bool) -> list[int]:
        """Return the compartments that get a bolus or, if `infused`, an infusion."""
        return np.unique(self.compartment[(self.amount > 0) & ((self.rate > 0) == infused)]).tolist()

    def observations(self) -> Table:
        """Return the table with DV empty in every row that is no observation."""
        table, name = self.table, item(self.table, "DV")
        if name is None:
            return table
        values = np.full(len(table), np.nan)
        values[self.observed] = table.take(self.observed).numbers([name], missing=True)[:, 0]
        return table.with_columns({name: Column("number", values)})


def expand_doses(
    table: Table, events: Events, boluses: list[int], infusions: list[int], unknown: Collection[str]
) -> tuple[Table, np.ndarray]:
    """Return `table` with a column for each kind of dose, and a row for each change of the dosing.

    Args:
        table: All rows of a file.
        events: What those rows stand for.
        boluses: The compartments that get a `bolus_column`. A bolus into another raises a `DataError`.
        infusions: The same for `infusion_column`, whose value holds until the subject's next row.
        unknown: The columns that are empty in an added row. The others repeat the row before it.

    Returns:
        The table, whose added rows come last, and for each of its rows the index of a row of the file: its
        own, or for an added row the subject's last one before it in time.
    """
    for known, infused, word in ((boluses, False, "a bolus"), (infusions, True, "an infusion")):
        new = (events.amount > 0) & ((events.rate > 0) == infused) & ~np.isin(events.compartment, known)
        _refuse(table, new, "AMT", f"the training file has no dose like this: {word} into this compartment")
    row_count, time_name = len(table), required_item(table, "TIME")
    subject = table.codes(name)[0] if (name := item(table, "ID")) else np.zeros(row_count, int)
    time = table.values(time_name)

    # For every dose, those of ADDL included: the row that gives it, and its number among that row's, from 0.
    rows = np.flatnonzero(events.amount > 0)
    counts = events.repeats[rows] + 1
    dose_row = np.repeat(rows, counts)
    repeat = np.arange(len(dose_row)) - np.repeat(np.cumsum(counts) - counts, counts)
    start = np.where(
        repeat > 0,
        np.round(time[dose_row] + repeat * events.interval[dose_row], TIME_DECIMALS),
        time[dose_row],
    )
    is_infusion = events.rate[dose_row] > 0
    end = np.round(
        start[is_infusion] + events.amount[dose_row[is_infusion]] / events.rate[dose_row[is_infusion]],
        TIME_DECIMALS,
    )

    # One change of the dosing for each row: the file's rows, the repeated doses, and the ends of infusions.
    file_row = np.concatenate([np.arange(row_count), dose_row[repeat > 0], dose_row[is_infusion]])
    times = np.concatenate([time, start[repeat > 0], end])
    is_end = np.arange(len(file_row)) >= len(file_row) - len(end)
    last_time = pd.Series(time).groupby(subject).transform("max").to_numpy()
    kept = times <= last_time[file_row]
    file_row, times, is_end = file_row[kept], times[kept], is_end[kept]
    changes = pd.DataFrame({"subject": subject[file_row], "time": times, "row": np.arange(len(file_row))})
    # The sort is stable, so events of one time keep the file's order, and an added one comes after them.
    changes = changes.sort_values(["subject", "time"], kind="stable")
    same_time = [changes.subject, changes.time]

    def by_time(values: np.ndarray) -> pd.Series:
        return pd.Series(values).reindex(changes.index)

    def by_row(values: pd.Series) -> np.ndarray:
        return values.sort_index().to_numpy(float)

    added, compartment = np.arange(len(file_row)) >= row_count, events.compartment[file_row]
    bolus = events.amount[file_row] * (events.rate[file_row] == 0)
    new_columns = {time_name: times, ADDED: 1.0 * added}
    new_columns |= {bolus_column(number): bolus * (compartment == number) for number in boluses}
    for number in infusions:
        steps = by_time(np.where(is_end, -1, 1) * events.rate[file_row] * (compartment == number))
        # Counting the running infusions makes the rate exactly 0 between them, whatever the rounding.
        rate = steps.groupby(changes.subject).cumsum() * (
            np.sign(steps).groupby(changes.subject).cumsum() > 0
        )
        new_columns[infusion_column(number)] = by_row(rate.groupby(same_time).transform("last"))
    # A sample that is listed before a bolus of the same time is a trough, and must not see that dose.
    follows_observation = by_time(events.observed[file_row]).groupby(same_time).cummax() & by_time(bolus > 0)
    delay = RELATIVE_DELAY * (np.abs(time).max() or 1.0)
    new_columns[DELAY] = delay * by_row(follows_observation.groupby(same_time).cummax())

    previous_row = by_row(changes.row.where(changes.row < row_count).ffill()).astype(int)
    columns = {
        name: _repeated(column, previous_row, added & (name in unknown))
        for name, column in table.columns.items()
    }
    columns |= {name: Column("number", values) for name, values in new_columns.items()}
    expanded = replace(table, columns=columns, lines=table.lines[file_row], rows=np.arange(len(file_row)))
    return expanded, previous_row


def _repeated(column: Column, rows: np.ndarray, empty: np.ndarray) -> Column:
    """Return the column's cells at `rows`, with no value where the mask `empty` holds."""
    cells = None if column.cells is None else column.cells.take(np.where(empty, -1, rows), allow_fill=True)
    return replace(column, values=np.where(empty, np.nan, column.values[rows]), cells=cells)
