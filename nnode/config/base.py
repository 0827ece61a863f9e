"""The base of every settings class, and the field types that they share."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
)

T = TypeVar("T")

IN_MEMORY = "<in memory>"
"""What a stored config holds in place of a table that was passed as an object."""


class Settings(BaseModel):
    """The base of every section of a config. It is immutable, and refuses unknown keys and wrong types.

    An attribute's docstring is its entry in the config reference.
    """

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )


def is_frame(value: object) -> bool:
    """Return whether `value` is a DataFrame, without the cost of importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def expand_user(path: str | Path) -> Path:
    """Return `path` with ~ expanded. `Path.expanduser` would raise on a name such as ~old.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else [value]


def _source(value: object, info: ValidationInfo) -> object:
    """Validate a `Source`. The validation context has the config's `folder`."""
    if is_frame(value) or (isinstance(value, str) and value == IN_MEMORY):
        return value
    if not isinstance(value, str | Path) or not str(value) or "\0" in str(value):
        raise ValueError("must be the path of a file")
    folder = (info.context or {}).get("folder", Path())
    return (folder / expand_user(value)).absolute()


Whole = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_whole)]
"""0, 1, 2, ...; `1e4` is accepted."""

Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_whole)]
"""1, 2, 3, ...; `1e4` is accepted."""

Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

OR_NUMBER = BeforeValidator(
    lambda value: str(value) if type(value) in (int, float) else value, json_schema_input_type=str | float
)
"""For a formula that may be a bare number."""


class _OrOneItem:
    """Makes the JSON Schema of a list accept a single item too."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        listed = handler(schema)
        return {"anyOf": [listed["items"], listed]}


OneOrMore = Annotated[list[T], BeforeValidator(_listed), _OrOneItem()]
"""A list, of which a single item may be written without brackets."""

Source = Annotated[
    Any,
    PlainValidator(_source),
    PlainSerializer(lambda value: IN_MEMORY if is_frame(value) else str(value), when_used="json"),
    WithJsonSchema({"type": "string", "format": "path"}),
]
"""A table: an absolute `Path`, resolved against the config's folder, or a DataFrame."""
