"""ID columns, which are no features but go with their rows into the predictions."""

from typing import Any

import numpy as np
import pandas as pd

from nnode.data import Table
from nnode.data.survey import is_named_as_id
from nnode.data.table import normalized


def is_id(table: Table, name: str) -> bool:
    """Return whether a column is named like an ID and holds mostly distinct integers.

    Such a column is no feature: in a file sorted by its target, it would leak the answer.
    """
    if not is_named_as_id(name) or table.kind(name) != "number":
        return False
    values = table.values(name, missing=True)
    return bool(np.all(values == np.round(values))) and len(np.unique(values)) > len(values) / 2


def keeping_ids(data: Any) -> Any:
    """Return the settings `data` with no ID under `drop`, so that a table is read with its IDs."""
    return data.model_copy(update={"drop": [name for name in data.drop if not is_named_as_id(name)]})


def id_frame(table: Table, used: list[str]) -> pd.DataFrame:
    """Return the columns that are named like an ID and are not `used`, as the file spells them."""
    names = [name for name in table.names if is_named_as_id(name) and name not in used]
    frame = table.frame(names)
    for name in names:
        # Text is kept beside numbers that would lose some of it, as 007 or a 20-digit key would.
        if table.column(name).cells is not None:
            frame[name] = table.labels(name, missing=True)
    return frame


def without_dropped(table: Table, data: Any) -> list[str]:
    """Return the columns of a table that was read `keeping_ids`, without those in `data.drop`."""
    dropped = set(map(normalized, data.drop))
    return [name for name in table.names if normalized(name) not in dropped]
