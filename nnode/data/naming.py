"""Giving each column its name, and leaving out those that are not data."""

import re
from itertools import product

import numpy as np
import pandas as pd

from nnode.data.cells import RawColumn, RawTable
from nnode.data.context import ReadContext
from nnode.data.table import no_column, normalized
from nnode.errors import DataError, counted

_UNNAMED = re.compile(r"(Unnamed: \d+)?")


def named_columns(table: RawTable, context: ReadContext) -> dict[str, RawColumn]:
    """Return the columns by name, without `data.drop` and nameless columns that are empty or an index."""
    header = [*(table.header or []), *[""] * len(table.columns)][: len(table.columns)]
    header = ["" if _UNNAMED.fullmatch(name) else name for name in header]
    kept = [k for k, raw in enumerate(table.columns) if header[k] or not _is_empty(raw)]
    in_config = {normalized(name) for name in context.settings.possible_columns()}
    names = _given_names(header, kept, context)
    if names is None:
        names = {k: header[k] or f"column_{k + 1}" for k in kept}
        is_index = any(header) and not header[0] and _is_row_index(table.columns[0])
        if is_index and normalized(names[0]) not in in_config:
            context.note("Left out the nameless first column as row numbers. It can be named as column_1.")
            del names[0]

    dropped = {normalized(name) for name in context.settings.drop}
    positions: dict[str, int] = {}
    for position, name in names.items():
        if normalized(name) not in dropped and positions.setdefault(name, position) != position:
            raise DataError(
                f"{context.source}: columns {positions[name] + 1} and {position + 1} are both named {name}. "
                "Rename one, or name every column in data.names."
            )
    if context.original:
        known = {normalized(name) for name in names.values()}
        for name in context.settings.columns_to_read():
            if normalized(name) not in known:
                raise no_column(context.source, name, list(names.values()))
    if not positions:
        raise DataError(f"{context.source} has no column with anything in it.")
    return {name: table.columns[position] for name, position in positions.items()}


def _given_names(header: list[str], kept: list[int], context: ReadContext) -> dict[int, str] | None:
    """Return `data.names` by column position, or None if the `header` is to name the columns.

    `kept` has the positions of the columns that have a name or a value. The names may cover those, or all.
    """
    names = context.settings.names
    if not names:
        return None
    choices = [names]
    if not context.original:
        if {normalized(name) for name in header} & {normalized(name) for name in names}:
            return None
        # A file to predict from need not hold the targets.
        choices.append([name for name in names if name not in context.settings.target_columns()])
    for choice, positions in product(choices, [kept, list(range(len(header)))]):
        if len(choice) == len(positions):
            return dict(zip(positions, choice, strict=True))
    raise DataError(
        f"data.names has {counted(len(names), 'name')}, "
        f"but {context.source} has {counted(len(kept), 'column')}."
    )


def _is_empty(raw: RawColumn) -> bool:
    if isinstance(raw, pd.Categorical):
        return not len(raw.categories)
    return isinstance(raw, np.ndarray) and bool(np.isnan(raw).all())


def _is_row_index(raw: RawColumn) -> bool:
    """Return whether a column holds distinct integers, as the index that pandas writes does."""
    return (
        isinstance(raw, np.ndarray) and np.array_equal(raw, raw.round()) and len(np.unique(raw)) == len(raw)
    )
