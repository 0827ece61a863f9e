"""A table that remembers where each cell came from, so that an error can name its line and column."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from nnode.errors import DataError, closest_name, did_you_mean

Kind = Literal["number", "date", "text"]

_PLAIN = str.maketrans("_‘’“”–—", " ''\"\"--")


@dataclass(frozen=True)
class Column:
    """One column of a file.

    Attributes:
        kind: "number", "date", or "text" for labels.
        values: [rows] numbers, or dates as seconds since 1970. NaN for labels and for missing cells.
        cells: [rows] the text of labels. Numbers and dates have it only if `values` loses something, as of
            007. A cell with text but no value could not be parsed, and raises an error when it is used.
        advice: The last sentence of that error, set where only a setting or the user can say how to read the
            cell. By default the error suggests `data.missing`.
        offsets: [rows] for times with a zone, whose `values` are in UTC: the seconds by which each cell's
            clock is ahead of UTC. Otherwise None.
        zone: The zone's name, such as Europe/Paris, where the source gives one.
    """

    kind: Kind
    values: np.ndarray
    cells: pd.Categorical | None = None
    advice: str = ""
    offsets: np.ndarray | None = None
    zone: str | None = None

    @classmethod
    def of_labels(cls, cells: pd.Categorical) -> Column:
        """Return a column of the kind `text`."""
        return cls("text", np.broadcast_to(np.nan, len(cells)), cells)


def normalized(name: str) -> str:
    """Return `name` in a form that ignores case, spacing, underscores, and the style of quotes and dashes."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().translate(_PLAIN).split())


def number_label(value: float) -> str:
    """Return a number as a label, in which 3 and 3.0 are the same."""
    return repr(float(value) + 0.0).removesuffix(".0")


def to_dates(seconds: np.ndarray) -> pd.DatetimeIndex:
    """Return the dates that these seconds since 1970 stand for."""
    return pd.DatetimeIndex(np.round(seconds * 1e6).astype("datetime64[us]"))


def no_column(source: str, name: str, names: list[str]) -> DataError:
    """Return the error for a column `name` that is not among the `names` of the table `source`."""
    shown = ", ".join(other[:80] for other in names[:30]) + (", ..." if len(names) > 30 else "")
    hint = f" {did_you_mean(name, names)}" if closest_name(name, names) else ""
    return DataError(f"{source} has no column {name}.{hint} Its columns are: {shown}.")


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Some rows of a file, as `read_table` returns them. Taking rows copies no cells.

    `len(table)` counts the rows, `table.names` lists the columns, and `table.frame()` gives a DataFrame. A
    cell that is missing or cannot be read raises a `DataError` with its line and column when it is used.
    """

    source: str
    columns: Mapping[str, Column]
    lines: np.ndarray
    """The line of the file on which each of its rows starts."""
    rows: np.ndarray
    """The position, among the file's rows, of each row of this table."""
    line_word: str = "line"
    reading: Mapping[str, Any] = field(default_factory=dict)
    """The detected reading settings, such as `separator`, under their keys in a config's `data` section."""
    notes: tuple[str, ...] = ()
    """Sentences on what the reader skipped or decided."""

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    @property
    def names(self) -> list[str]:
        """The names of the columns, in the file's order."""
        return list(self.columns)

    def column(self, name: str) -> Column:
        """Return the column `name`, or raise a `DataError` that suggests a name.

        It covers all rows of the file, even after `take`. `values` and `labels` give this table's rows.
        """
        if name in self.columns:
            return self.columns[name]
        raise no_column(self.source, name, self.names)

    def kind(self, name: str) -> Kind:
        """Return whether the column holds a `number`, a `date` or `text`."""
        return self.column(name).kind

    def where(self, row: int | np.integer, name: str | None = None) -> str:
        """Return the start of a message about a row or cell: `a.csv, line 7, column age`."""
        place = f"{self.source}, {self.line_word} {self.lines[self.rows[row]]}"
        return place if name is None else f"{place}, column {name}"

    def take(self, rows: np.ndarray | slice | Sequence[int]) -> Table:
        """Return the rows at these positions, or where this mask is true."""
        return replace(self, rows=self.rows[rows])

    def whole(self) -> Table:
        """Return all rows of the file that these rows are from."""
        return replace(self, rows=np.arange(len(self.lines)))

    def only(self, names: Iterable[str]) -> Table:
        """Return a table of these columns alone, so that the others' memory can be freed."""
        return replace(self, columns={name: self.column(name) for name in names})

    def with_columns(self, columns: Mapping[str, Column]) -> Table:
        """Return this table with `columns`, which cover all rows of the file, added or replacing others."""
        return replace(self, columns={**self.columns, **columns})

    def followed_by(self, other: Table) -> Table:
        """Return this table's rows and then those of `other`, which has the same columns."""
        columns, parts = {}, (self, other)
        for name, column in self.columns.items():
            if column.kind == "text":
                labels = np.concatenate([part.labels(name, missing=True) for part in parts])
                columns[name] = Column.of_labels(pd.Categorical(labels))
            else:
                values = np.concatenate([part.values(name, missing=True) for part in parts])
                is_zoned = column.offsets is not None
                offsets = np.concatenate([part.offsets(name) for part in parts]) if is_zoned else None
                columns[name] = Column(column.kind, values, offsets=offsets, zone=column.zone)
        lines = np.concatenate([part.lines[part.rows] for part in parts])
        source = f"{self.source} or {other.source}"
        return replace(self, source=source, columns=columns, lines=lines, rows=np.arange(len(lines)))

    def matching(self, names: Iterable[str]) -> Table:
        """Return this table with each column renamed to the one of `names` that it equals once `normalized`.

        A column keeps its name if that match is not unique.
        """
        wanted = set(names)
        absent = [name for name in wanted if name not in self.columns]
        spare = [name for name in self.columns if name not in wanted]
        counts = Counter(normalized(name) for name in absent + spare)
        spelling = {normalized(name): name for name in absent}
        new = {name: spelling.get(normalized(name), name) for name in spare if counts[normalized(name)] == 2}
        return replace(self, columns={new.get(name, name): column for name, column in self.columns.items()})

    def present(self, name: str) -> np.ndarray:
        """Return a mask of the rows whose cell in this column is not missing."""
        column = self.column(name)
        if column.cells is not None:
            return column.cells.codes[self.rows] >= 0
        return ~np.isnan(column.values[self.rows])

    def values(self, name: str, *, missing: bool = False) -> np.ndarray:
        """Return a column of numbers, or of dates in seconds since 1970, as float64 `[rows]`.

        A missing cell raises, or with `missing=True` is NaN.
        """
        values = self.unchecked_values(name)
        bad = ~np.isfinite(values)
        if missing and bad.any():
            bad &= self.present(name)
        if bad.any():
            raise self._cell_error(name, bad)
        return values

    def unchecked_values(self, name: str) -> np.ndarray:
        """Return what `values` does, but never raise: a label, a missing or an unreadable cell is NaN."""
        return self.column(name).values[self.rows]

    def offsets(self, name: str) -> np.ndarray:
        """Return the seconds `[rows]` that turn a column's `values` into local times: 0 without a zone."""
        offsets = self.column(name).offsets
        return np.broadcast_to(0.0, len(self)) if offsets is None else offsets[self.rows]

    def numbers(
        self, names: Sequence[str], *, missing: bool = False, dtype: DTypeLike = np.float64
    ) -> np.ndarray:
        """Return numeric columns as `[rows, len(names)]`. With `missing=True`, missing cells are NaN."""
        numbers = np.empty((len(self), len(names)), dtype)
        for position, name in enumerate(names):
            if self.kind(name) == "date":
                raise DataError(f"{self.source}, column {name} holds dates, where numbers are needed.")
            numbers[:, position] = self.values(name, missing=missing)
        return numbers

    def codes(self, name: str, *, missing: bool = False) -> tuple[np.ndarray, list[str]]:
        """Return any column as each row's position in a list of labels, and that list.

        The list is in order of first appearance. With `missing=True`, a missing cell has the position -1.
        """
        column = self.column(name)
        present = self.present(name)
        if not missing and not present.all():
            raise self._cell_error(name, ~present)
        if column.cells is not None:
            codes, found = pd.factorize(column.cells[self.rows])
            return codes, list(found)
        codes, values = pd.factorize(column.values[self.rows])
        if column.kind == "date":
            return codes, [date.isoformat(" ").removesuffix(" 00:00:00") for date in to_dates(values)]
        return codes, [number_label(value) for value in values]

    def labels(self, name: str, *, missing: bool = False) -> np.ndarray:
        """Return any column as an object array of strings. With `missing=True`, missing cells are None."""
        codes, labels = self.codes(name, missing=missing)
        return np.array([*labels, None], dtype=object)[codes]

    def frame(self, names: Sequence[str] | None = None) -> pd.DataFrame:
        """Return the columns `names`, by default all, as a DataFrame of numbers, dates and strings."""
        columns: dict[str, Any] = {}
        for name in self.names if names is None else names:
            column = self.column(name)
            values = column.values[self.rows]
            if column.kind == "text" or (np.isnan(values) & self.present(name)).any():
                columns[name] = self.labels(name, missing=True)
            elif column.kind == "date":
                columns[name] = to_dates(values)
            else:
                whole = np.all(np.abs(values) < 2**53) and np.all(values == np.round(values))
                columns[name] = values.astype(np.int64) if whole else values
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self)))

    def _cell_error(self, name: str, bad: np.ndarray) -> DataError:
        """Return the error for the first cell of a column that the mask `bad` marks."""
        column = self.column(name)
        row = int(np.argmax(bad))
        cell = self.take([row])
        others = int(bad.sum()) - 1
        more = f" (and {others:,} more in this column)" if others else ""
        if not cell.present(name)[0]:
            return DataError(f"{self.where(row, name)}: the cell has no value{more}. Fill in or remove it.")
        text = cell.labels(name)[0][:60]
        wanted = "a date" if column.kind == "date" else "a finite number"
        advice = column.advice or "Correct it or, if it means that there is no value, add it to data.missing."
        if not column.advice and others > len(self) / 20:
            advice += " If the column holds labels, add it to data.categories."
        return DataError(f"{self.where(row, name)}: {text!r} cannot be read as {wanted}{more}. {advice}")
