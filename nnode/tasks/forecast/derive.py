"""Derived columns. No function here reads a later row, so no formula can leak the future."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nnode.data import Table
from nnode.data.table import Column
from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function, elementwise, parse
from nnode.formula.program import CONSTANTS

log = logging.getLogger(__name__)

MAX_ROWS = 1_000_000
_ROLLING = ("mean", "std", "min", "max", "sum", "median")


@dataclass(frozen=True)
class _LookBack:
    """A function of a column and a number of rows, such as `lag` or `rolling_mean`."""

    apply: Callable[[pd.Series, Any], pd.Series]
    reach: Callable[[int], int]
    """How many earlier rows a value needs."""
    default: int | None = None


def _rolling(statistic: str, column: pd.Series, rows: int) -> pd.Series:
    # Half a window will do, so that one empty cell does not blank a whole window of values.
    return getattr(column.rolling(rows, min_periods=(rows + 1) // 2), statistic)()


LOOK_BACK = {
    "lag": _LookBack(pd.Series.shift, lambda rows: rows, 1),
    "diff": _LookBack(pd.Series.diff, lambda rows: rows, 1),
    "pct_change": _LookBack(lambda column, rows: column / column.shift(rows) - 1, lambda rows: rows, 1),
    "log_return": _LookBack(lambda column, rows: np.log(column / column.shift(rows)), lambda rows: rows, 1),
    "ewm": _LookBack(lambda column, rows: column.ewm(span=rows).mean(), lambda rows: 0),
    **{f"rolling_{name}": _LookBack(partial(_rolling, name), lambda rows: rows - 1) for name in _ROLLING},
}


class _Reach(int):
    """The earlier rows that a column's values need. Evaluating a formula on these gives its own reach."""


def _elementwise_reach(function: Function, *arguments: Any) -> Any:
    """Return the largest reach of the arguments or, if all are constants, the function's value."""
    reaches = [argument for argument in arguments if isinstance(argument, _Reach)]
    return max(reaches) if reaches else function.apply(*arguments)


def _look_back_reach(function: _LookBack, column: Any, rows: Any = None) -> _Reach:
    """Return the reach of `function(column, rows)`, after checking its arguments."""
    rows = function.default if rows is None else rows
    if not isinstance(column, _Reach):
        raise FormulaError("The first argument must be a column.")
    if isinstance(rows, _Reach) or not 1 <= rows <= MAX_ROWS or rows % 1:
        raise FormulaError(f"It can only look back, by a whole number of rows from 1 to {MAX_ROWS:,}.")
    return _Reach(column + function.reach(int(rows)))


def _apply_look_back(
    function: _LookBack, positions: np.ndarray, column: np.ndarray, rows: Any = None
) -> np.ndarray:
    """Apply `function` to each series on its own. Rows with too little history are NaN."""
    rows = int(rows or function.default or 1)
    groups = np.split(column, np.flatnonzero(positions == 0)[1:])
    values = np.concatenate([function.apply(_finite(group), rows) for group in groups])
    return np.where(positions < function.reach(rows), np.nan, values)


def _finite(values: np.ndarray) -> pd.Series:
    return pd.Series(np.where(np.isfinite(values), values, np.nan))


def _functions(wrap: Callable[..., Any]) -> dict[str, Function]:
    """Return the `LOOK_BACK` functions for a formula, each called as `wrap(function, column, rows)`."""
    return {
        name: Function(partial(wrap, function), *((1, 1) if function.default else (2, 0)))
        for name, function in LOOK_BACK.items()
    }


@dataclass(frozen=True)
class DerivedColumns:
    """The formulas of `data.derive` that a model needs, in the order in which they are evaluated."""

    formulas: dict[str, str]
    sources: list[str]
    """The columns of the file that are read."""
    reach: int
    """The rows at the start of a series before every column has a value."""

    @classmethod
    def plan(
        cls, formulas: Mapping[str, str], columns: Iterable[str], wanted: Iterable[str]
    ) -> DerivedColumns:
        """Check the formulas against the file's `columns`, and keep those that the `wanted` ones need."""
        functions = {
            name: replace(f, apply=partial(_elementwise_reach, f)) for name, f in elementwise(np).items()
        }
        columns = list(columns)
        reaches = dict.fromkeys(columns, _Reach(0))
        for name, text in formulas.items():
            key = f"data.derive.{name}"
            try:
                reaches[name] = parse(text).evaluate(reaches, functions | _functions(_look_back_reach))
            except FormulaError as error:
                raise ConfigError(f"{key}: {error}", key) from None
            if not isinstance(reaches[name], _Reach):
                raise ConfigError(f"{key} reads no column, so it is the same in every row.", key)
        needed, kept = dict.fromkeys(wanted), []
        reach = max(reaches.get(name, 0) for name in needed)
        for name, text in reversed(list(formulas.items())):
            if name in needed:
                kept.append((name, text))
                del needed[name]
                read = parse(text).names
                needed |= dict.fromkeys(other for other in read if other not in CONSTANTS or other in reaches)
        return cls(dict(reversed(kept)), list(needed), int(reach))

    def apply(self, table: Table, positions: np.ndarray) -> Table:
        """Return `table` with the derived columns. `positions` is each row's position in its series."""
        functions = elementwise(np) | _functions(
            lambda function, *rest: _apply_look_back(function, positions, *rest)
        )
        for name, text in self.formulas.items():
            formula = parse(text)
            read = [other for other in formula.names if other in table or other not in CONSTANTS]
            with np.errstate(all="ignore"):
                values = formula.evaluate({k: table.values(k, missing=True) for k in read}, functions)
            values = np.broadcast_to(values, len(table))
            if (infinite := np.isinf(values)).any():
                place = table.where(int(infinite.argmax()))
                log.warning("%s: derived column %s is infinite, which counts as no value.", place, name)
            column = np.full(len(table.lines), np.nan)
            column[table.rows[~infinite]] = values[~infinite]
            table = replace(table, columns={**table.columns, name: Column("number", column)})
        return table
