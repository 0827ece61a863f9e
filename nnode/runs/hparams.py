"""A config as a row of TensorBoard's HParams table, which can sort and filter only a column of one type."""

from collections.abc import Collection, Mapping
from typing import Any

from nnode.config.loading import leaves


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are set, by dotted key, with each list joined into one text.

    A key is cut before its first list index, so `train.optimizer.0` and `train.optimizer.1` share a cell.
    """
    flat: dict[str, list[Any]] = {}
    for key, value in leaves(config):
        parts = key.split(".")
        cut = next((index for index, part in enumerate(parts) if part.isdigit()), len(parts))
        if value is not None:
            flat.setdefault(".".join(parts[:cut]), []).append(value)
    return {
        key: values[0] if len(values) == 1 else ", ".join(map(str, values)) for key, values in flat.items()
    }


def row(
    config: dict[str, Any], as_text: Collection[str] = (), rows: int | None = None
) -> dict[str, bool | float | str]:
    """Return the row of a stored config.

    Args:
        config: The settings as plain data.
        as_text: The dotted keys whose values become text, from `text_columns`. Default: none.
        rows: The number of training rows, which is written in place of `train.batch_size: all`. That column
            then holds numbers in every run. The default, None, leaves the cell empty.
    """
    cells = {key: str(value) if key in as_text else value for key, value in _flattened(config).items()}
    if cells.get("train.batch_size") == "all" and "train.batch_size" not in as_text:
        cells["train.batch_size"] = rows
    return {key: value for key, value in cells.items() if value is not None}


def text_columns(space: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys whose choices in a sweep's `space` are not all numbers or all booleans."""
    types: dict[str, set[type]] = {}
    for searched, axis in space.items():
        for choice in axis if isinstance(axis, list) else ():
            for key, value in _flattened({searched: choice}).items():
                types.setdefault(key, set()).add(type(value))
    return [key for key, found in types.items() if not (found <= {int, float} or found == {bool})]
