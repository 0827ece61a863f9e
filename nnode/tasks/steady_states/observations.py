"""Converting between a table of steady states and sets of states, one for each setting of the parameters.

Such a setting is called a point. Arrays have as many slots for each point as the most states at any.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nnode.data import Table, split
from nnode.data.splits import cut_rows
from nnode.data.table import Column, normalized
from nnode.errors import DataError

log = logging.getLogger(__name__)

MAX_STATES = 50
SAME_STATE = 1e-4
"""States of one point that agree to this share of each column's range are one state, seen twice."""
POINT_COLUMN = "point in the space of parameters"
"""The name of an added column that numbers the points, by which the split groups the rows."""
STABILITY_WORDS = [
    ("false", "true"),
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("unstable", "stable"),
    ("f", "t"),
    ("n", "y"),
]
"""The accepted spellings of (unstable, stable)."""
STABILITY_OF_WORD = {word: float(stable) for pair in STABILITY_WORDS for stable, word in enumerate(pair)}


@dataclass(frozen=True)
class StateSets:
    """The steady states of each point, in the user's units."""

    parameters: np.ndarray
    """[points, parameters]"""
    states: np.ndarray
    """[points, slots, states]. A point's states fill its first slots, and NaN the others."""
    stable: np.ndarray
    """[points, slots]: 1, 0, or NaN where unknown."""

    def __len__(self) -> int:
        return len(self.parameters)

    @property
    def filled(self) -> np.ndarray:
        """[points, slots]: whether each slot holds a state."""
        return ~np.isnan(self.states[..., 0])

    @property
    def counts(self) -> np.ndarray:
        """[points]: the number of states."""
        return self.filled.sum(axis=1)

    def frame(self, data: Any, words: list[Any]) -> pd.DataFrame:
        """Return a table with a row for each state, and a row of empty state cells for a point with none.

        `data` is the config's section that names the columns, and `words` spell (unstable, stable).
        """
        points, slots = np.nonzero(self.filled | (np.arange(self.states.shape[1]) == 0))
        values = np.hstack([self.parameters[points], self.states[points, slots]])
        frame = pd.DataFrame(values, columns=[*data.parameters, *data.states])
        if data.stable:
            codes = np.nan_to_num(self.stable[points, slots], nan=2).astype(int)
            frame[data.stable] = pd.array([*words, None])[codes]
        return frame


def points_of(table: Table, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's point, in order of first appearance, and the points' parameters.

    `names` are the parameter columns. The results are [rows] and [points, parameters].
    """
    values = table.numbers(names) + 0.0  # The sum turns −0 into 0.
    codes = pd.DataFrame(values).groupby(list(range(len(names))), sort=False).ngroup().to_numpy()
    return codes, values[np.unique(codes, return_index=True)[1]]


def _stability(table: Table, name: str) -> np.ndarray:
    """Return the column `name` as 1 for stable, 0 for unstable and NaN for an empty cell."""
    codes, labels = table.codes(name, missing=True)
    for code, label in enumerate(labels):
        if normalized(label) not in STABILITY_OF_WORD:
            raise DataError(
                f"{table.where(int(np.argmax(codes == code)), name)}: {label[:40]!r} does not say whether "
                "the state is stable. Write true or false, 1 or 0, yes or no, or stable or unstable."
            )
    return np.array([*(STABILITY_OF_WORD[normalized(label)] for label in labels), np.nan])[codes]


def stability_words(table: Table, name: str) -> list[Any]:
    """Return [unstable, stable] as the column `name` spells them, so that predictions can do the same."""
    spelled = {normalized(label): label for label in table.codes(name, missing=True)[1]}
    pair = max(STABILITY_WORDS, key=lambda pair: len(spelled.keys() & set(pair)))
    if pair == STABILITY_WORDS[0]:
        return [False, True]
    return [int(word) if pair[1] == "1" else spelled.get(word, word) for word in pair]


def state_sets(table: Table, data: Any) -> StateSets:
    """Group the table's rows by point, dropping repeated states. `data` names the columns.

    Raise `DataError` for a partly empty state, or a point that has both a state and a row of none.
    """
    codes, parameters = points_of(table, data.parameters)
    values = table.numbers(data.states, missing=True)
    empty = np.isnan(values)
    if (partly := empty & ~empty.all(axis=1, keepdims=True)).any():
        row, column = np.argwhere(partly)[0]
        raise DataError(
            f"{table.where(row, data.states[column])}: the cell is empty, but the state has other values. "
            "Fill it in, or empty them all to say that there is no state."
        )
    rows = np.flatnonzero(~empty[:, 0])
    if (clash := empty[:, 0] & np.isin(codes, codes[rows])).any():
        row = clash.argmax()
        other = rows[np.argmax(codes[rows] == codes[row])]
        raise DataError(
            f"{table.where(row)} says that these parameters have no state, but {table.where(other)} "
            "gives one. Remove one of the two."
        )
    stable = _stability(table, data.stable) if data.stable else np.full(len(table), np.nan)
    tolerance = SAME_STATE * np.ptp(values[rows], axis=0) if len(rows) else 0
    slots: list[tuple[np.ndarray, np.ndarray]] = []
    while len(rows) or not slots:
        if len(slots) == MAX_STATES:
            raise DataError(
                f"{table.where(rows[0])}: these parameters have over {MAX_STATES} different states, "
                "which is the limit. Check that data.parameters names every parameter."
            )
        # Each round takes every point's first remaining row, and drops the rows that repeat it.
        points, firsts = np.unique(codes[rows], return_index=True)
        states, flags = np.full((len(parameters), values.shape[1]), np.nan), np.full(len(parameters), np.nan)
        states[points], flags[points] = values[rows[firsts]], stable[rows[firsts]]
        slots.append((states, flags))
        rows = rows[(np.abs(values[rows] - states[codes[rows]]) > tolerance).any(axis=1)]
    sets = StateSets(parameters, *(np.stack(arrays, axis=1) for arrays in zip(*slots, strict=True)))
    if repeats := np.count_nonzero(~empty[:, 0]) - sets.filled.sum():
        log.warning(
            f"{table.source}: {repeats:,} rows repeat a state of the same parameters, which counts once."
        )
    return sets


def split_points(table: Table, data: Any) -> dict[str, Table]:
    """Return the non-empty training, validation and test tables by name. Each point's rows stay together."""
    for name in data.output_columns():
        table.column(name)  # raises if there is no such column
    codes, _ = points_of(table, data.parameters)
    if codes.max() < 3:
        raise DataError(
            f"{table.source} has {codes.max() + 1} settings of the parameters, too few to learn from."
        )
    table = table.with_columns({POINT_COLUMN: Column("number", codes.astype(np.float64))})
    parts = split(table, data, group=POINT_COLUMN).nonempty()
    for name, part in parts.items():
        if len(cut := cut_rows(table, part, POINT_COLUMN)):
            raise DataError(
                f"{part.where(cut[0])} is among the {name} rows, but other states of its parameters are not. "
                "Choose rows so that they stay together."
            )
    return parts
