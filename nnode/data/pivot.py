"""Long tables, in which one column names the quantity that another column holds."""

from collections.abc import Sequence

import numpy as np

from nnode.data.table import Column, Table
from nnode.errors import DataError


def measured_labels(table: Table, names: str, values: str) -> list[str]:
    """Return the labels in the column `names`, of the rows where the column `values` is filled, in order."""
    return table.take(table.present(values)).codes(names)[1]


def pivot(table: Table, names: str, values: str, labels: Sequence[str]) -> Table:
    """Return `table` with a column for each of `labels`, which holds `values` where `names` has that label.

    Rows are neither merged nor dropped, so a message still names the right line.

    Args:
        table: All rows of a file.
        names: The column of labels.
        values: The column of numbers.
        labels: The labels to make columns of. The rows of any other label have no value in them.
    """
    measured = table.present(values)
    found = np.full(len(table), None, object)
    found[measured] = table.take(measured).labels(names)
    columns = {}
    for label in labels:
        if label in table and label != values:
            raise DataError(
                f"{table.source}: {label} is a label in column {names}, and a column. Rename one."
            )
        own, numbers = found == label, np.full(len(table), np.nan)
        numbers[own] = table.take(own).numbers([values])[:, 0]
        columns[label] = Column("number", numbers)
    return table.with_columns(columns)
