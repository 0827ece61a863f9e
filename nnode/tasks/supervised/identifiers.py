"""ID columns, which are no features but go with their rows into the predictions."""

import numpy as np
import pandas as pd

from nnode.config.data import DataSettings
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


def keeping_ids[Data: DataSettings](data: Data) -> Data:
    """Return the settings `data` with no ID under `drop`.

    `read_table` discards the dropped columns, but predictions carry the IDs even if those are dropped.
    """
    return data.model_copy(update={"drop": [name for name in data.drop if not is_named_as_id(name)]})


def id_frame(table: Table, used: list[str]) -> pd.DataFrame:
    """Return the columns that are named like an ID and are not `used`, as the file spells them."""
    names = [name for name in table.names if is_named_as_id(name) and name not in used]
    frame = table.frame(names)
    for name in names:
        # The reader keeps the text of the cells where a number would change it, as for 007 or 20 digits.
        if table.column(name).cells is not None:
            frame[name] = table.labels(name, missing=True)
    return frame


def without_dropped(table: Table, data: DataSettings) -> list[str]:
    """Return the columns that are not in `data.drop`. The table may still hold dropped IDs."""
    dropped = set(map(normalized, data.drop))
    return [name for name in table.names if normalized(name) not in dropped]
