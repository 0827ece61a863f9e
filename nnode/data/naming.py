"""Giving each column its name, and leaving out those that are not data."""

import re
from collections.abc import Sequence

import numpy as np

from nnode.data.cells import Cells
from nnode.data.findings import Findings, counted
from nnode.data.grid import Grid, Raw
from nnode.data.table import folded, no_column
from nnode.errors import DataError

_UNNAMED = re.compile(r"(Unnamed: \d+)?")


def named_columns(grid: Grid, findings: Findings) -> dict[str, Raw]:
    """The columns by name, without those in `data.drop`, nameless empty ones and nameless row numbers."""
    header = [*(grid.header or []), *[""] * len(grid.columns)][: len(grid.columns)]
    header = ["" if _UNNAMED.fullmatch(name) else name for name in header]
    kept = [k for k, raw in enumerate(grid.columns) if header[k] or not _is_empty(raw)]
    mentioned = {folded(name) for name in findings.settings.mentioned()}
    names = _given_names(header, kept, findings)
    if names is None:
        names = {k: header[k] or f"column_{k + 1}" for k in kept}
        is_index = any(header) and not header[0] and _counts_rows(grid.columns[0])
        if is_index and folded(names[0]) not in mentioned:
            findings.note("Left out the nameless first column as row numbers. It can be named as column_1.")
            del names[0]

    dropped = {folded(name) for name in findings.settings.drop}
    positions: dict[str, int] = {}
    for position, name in names.items():
        if folded(name) not in dropped and positions.setdefault(name, position) != position:
            raise DataError(
                f"{findings.source}: columns {positions[name] + 1} and {position + 1} are both named {name}. "
                "Rename one, or name every column in data.names."
            )
    if findings.binding:
        known = {folded(name) for name in names.values()}
        for name in findings.settings.columns_to_read():
            if folded(name) not in known:
                raise no_column(findings.source, name, list(names.values()))
    if not positions:
        raise DataError(f"{findings.source} has no column with anything in it.")
    return {name: grid.columns[position] for name, position in positions.items()}


def _given_names(header: list[str], kept: list[int], findings: Findings) -> dict[int, str] | None:
    names = findings.settings.names
    if not names:
        return None
    choices = [names]
    if not findings.binding:
        if {folded(name) for name in header} & {folded(name) for name in names}:
            return None
        # A file to predict from need not hold the answers.
        choices.append([name for name in names if name not in findings.settings.answers()])
    layouts: list[Sequence[int]] = [kept, range(len(header))]
    for choice in choices:
        for positions in layouts:
            if len(choice) == len(positions):
                return dict(zip(positions, choice, strict=True))
    raise DataError(
        f"data.names has {counted(len(names), 'name')}, "
        f"but {findings.source} has {counted(len(kept), 'column')}."
    )


def _is_empty(raw: Raw) -> bool:
    if isinstance(raw, Cells):
        return not raw.present.any()
    return isinstance(raw, np.ndarray) and bool(np.isnan(raw).all())


def _counts_rows(raw: Raw) -> bool:
    return isinstance(raw, np.ndarray) and (raw == raw.round()).all() and len(np.unique(raw)) == len(raw)
