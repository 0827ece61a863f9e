"""The `data` section that all tasks share: which table, how to read it, and which rows are held out."""

import datetime
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    WrapValidator,
    model_serializer,
    model_validator,
)

from nnode.config.base import OneOrMore, Settings, Source, Whole, is_frame
from nnode.errors import ConfigError

BUILTIN = "builtin:"


def _or_builtin(value: object, as_source: Callable[[object], object]) -> object:
    return value if isinstance(value, str) and value.startswith(BUILTIN) else as_source(value)


def _name(value: object) -> object:
    """Return a column name such as 2020, which YAML parsed as an integer, as text."""
    return str(value) if type(value) is int else value


def _label(value: object) -> object:
    """Return a label that was given as a date or a boolean as text."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(value).lower() if isinstance(value, bool) else value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError, ValueError:
        raise ValueError("must be a text encoding, such as utf-8 or cp1251") from None
    return name


def row_ranges(rows: str | list[int]) -> list[tuple[int | None, int | None]]:
    """Return the start and stop of each range in `"0:100, 200:"` or `[3, 7]`, with None for an open end.

    The result is empty if the text is no list of ranges.
    """
    if isinstance(rows, list):
        return [(row, row + 1 or None) for row in rows]
    matches = [re.fullmatch(r"\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})?\s*", part) for part in rows.split(",")]
    bounds = [match.groups() for match in matches if match] if all(matches) else []
    return [(int(start) if start else None, int(stop) if stop else None) for start, stop in bounds]


def _rows(value: object) -> object:
    if isinstance(value, str) and row_ranges(value):
        return value
    if isinstance(value, list) and value and all(type(row) is int for row in value):
        return value
    raise ValueError('must be a quoted range such as "100:500" (from 0, end excluded) or a list of rows')


TableSource = Annotated[Source, WrapValidator(_or_builtin)]
Name = Annotated[str, BeforeValidator(_name)]
Names = OneOrMore[Name]
"""One column name or a list of them; always a list once validated."""
Label = Annotated[int | float | str, BeforeValidator(_label)]
Labels = OneOrMore[Label]
MissingMarkers = Annotated[
    Annotated[Labels, Tag("all")] | Annotated[dict[Name, Labels], Tag("each")],
    Discriminator(lambda value: "each" if isinstance(value, dict) else "all"),
]
Rows = Annotated[str | list[int], BeforeValidator(_rows)]


class Selection(Settings):
    """The rows to hold out, stated explicitly and not as a fraction. Exactly one key is given."""

    file: TableSource | None = None
    """Another table with the same columns."""
    rows: Rows | None = None
    """Ranges of rows, such as "100:500" (from 0, end excluded), or a list of rows."""
    start: Label | None = Field(None, alias="from")
    """All rows from this date or time on."""
    groups: Labels | None = None
    """All rows of these groups."""
    columns: dict[Name, Name] | None = None
    """Held-out data in further columns of the same file: each training column, and its held-out counterpart.
    """

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("takes exactly one of file, rows, from, groups and columns")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Callable[[Self], dict[str, object]]) -> dict[str, object]:
        given = {key: value for key, value in dump(self).items() if value is not None}
        return {"from" if key == "start" else key: value for key, value in given.items()}


Holdout = Annotated[
    Annotated[float, Field(ge=0, lt=1), Tag("fraction")] | Annotated[Selection, Tag("selection")],
    Discriminator(lambda value: "selection" if isinstance(value, dict | Selection) else "fraction"),
]


class Reading(Settings):
    """How a table is read. Everything is detected from the file; set a key where the file is ambiguous."""

    names: Names | None = None
    """The column names of a file that has none, or new names for all columns of one that has."""
    header: Whole | None = None
    """The line that holds the column names, counted from 1, or 0 if there is none."""
    missing: MissingMarkers = Field(default_factory=list)
    """Values that mean "missing", such as -200, besides empty cells, NA, NaN, null and ?. A mapping gives
    each column its own.
    """
    sheet: str | int | None = None
    """The sheet of a workbook (name, or position from 0), or the variable of a MATLAB or NumPy file."""
    separator: str | None = Field(default=None, pattern=r"^([^\w\r\n\"#.]|whitespace)$")
    """The character between cells, or `whitespace`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. The other of the two may then group thousands."""
    dates: Literal["day_first", "month_first"] | None = None
    """The order of day and month in dates such as 03/04/2026."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The text encoding, such as cp1251."""
    categories: Names = Field(default_factory=list)
    """Columns that hold labels even where they look like numbers or dates, such as postal codes."""
    drop: Names = Field(default_factory=list)
    """Columns to leave out."""

    def missing_markers(self, column: str) -> list[str]:
        """Return what `missing` lists for this column, as text."""
        marks = self.missing.get(column, []) if isinstance(self.missing, dict) else self.missing
        return [str(mark) for mark in marks]

    def columns_to_read(self) -> list[str]:
        """Return the columns that `drop`, `categories` and `missing` name, which must exist."""
        return [*self.drop, *self.categories, *(self.missing if isinstance(self.missing, dict) else [])]

    def target_columns(self) -> list[str]:
        """Return the columns that a model predicts, which a file to predict from may lack."""
        return list(_texts(dict(self).get("target")))

    def possible_columns(self) -> Iterator[str]:
        """Yield every text in the settings that may be the name of a column."""
        for key, value in self:
            if key not in {"file", "names", "missing", "sheet", "separator", "decimal", "dates", "encoding"}:
                yield from _texts(value)


def _texts(value: object) -> Iterator[str]:
    """Yield every text in a setting's value that may name a column."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Selection):
        yield from _texts(list((value.columns or {}).values()))
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def check_one_role_each(data: Settings, *keys: str) -> None:
    """Raise a `ConfigError` if these `keys` of a `data` section name any column more than once."""
    seen: dict[str, str] = {}
    for key in keys:
        for name in _texts(getattr(data, key)):
            if name in seen:
                where = (
                    f"twice in data.{key}" if seen[name] == key else f"in data.{seen[name]} and data.{key}"
                )
                raise ConfigError(f"Column {name} is named {where}. Keep one.", f"data.{key}")
            seen[name] = key


class DataSettings(Reading):
    """The base of each task's `data` section."""

    file: TableSource
    """The table: a path, `builtin:NAME` for simulated data, or from Python a DataFrame."""
    rows: Rows | None = None
    """The only rows to train on, such as "0:8640". A held-out fraction is taken from them."""
    test: Holdout = 0.25
    """The test rows: a fraction (0 for none), or one of file, rows, from, groups and columns."""
    validation: Holdout = 0.15
    """The validation rows, which choose the best weights, in the same forms as `test`. A fraction is taken of
    the rows that remain after the test rows: with `test: 0.2`, 0.1 means 8% of the table.
    """
    split_seed: Whole = 0
    """The seed of a random split. It is separate from `seed`, so that runs are compared on the same rows."""

    @model_validator(mode="before")
    @classmethod
    def _frame_as_file(cls, value: object) -> object:
        return {"file": value} if is_frame(value) else value
