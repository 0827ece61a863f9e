"""Permutation importance: how much worse the model scores when one column is shuffled among the rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nnode.contract import Plot, Series

MAX_ROWS, MIN_ROWS = 2000, 100
MAX_PREDICTIONS = 50_000
"""Bounds the rows times the columns. A table so wide that this leaves under `MIN_ROWS` gets no importance."""
MAX_SHOWN = 12


def permutation_importance(
    x: Tensor,
    truth: np.ndarray,
    columns: dict[str, slice],
    error: Callable[[Tensor, np.ndarray], float],
    max_rows: int = MAX_ROWS,
) -> dict[str, float]:
    """Return by column, largest first, the rise in `error(x, truth)` when that column is shuffled.

    `columns` gives each one's place in the encoded inputs `x`, `[rows, inputs, ...]`. At most `max_rows`
    rows are scored, by default 2,000. The result is empty if there are fewer than two columns, or if the
    limits allow fewer than `MIN_ROWS` rows.
    """
    count = min(max_rows, MAX_ROWS, MAX_PREDICTIONS // max(len(columns), 1))
    if len(columns) < 2 or count < MIN_ROWS:
        return {}
    generator = np.random.default_rng(0)
    # A small table is repeated up to five times, so that each row is paired with several other rows.
    rows = np.resize(generator.permutation(len(x)), min(count, 5 * len(x)))
    x, truth, order = (
        x[torch.from_numpy(rows)],
        truth[rows],
        torch.from_numpy(generator.permutation(len(rows))),
    )
    unshuffled, rises = error(x, truth), {}
    for name, inputs in columns.items():
        shuffled = x.clone()
        shuffled[:, inputs] = x[order, inputs]
        rises[name] = error(shuffled, truth) - unshuffled
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def importance_plot(rises: dict[str, float], metric: str, part: str) -> Plot:
    """Plot the largest `rises` of `permutation_importance`, which are of `metric` on the rows of `part`."""
    bars = Series("", list(rises)[:MAX_SHOWN], list(rises.values())[:MAX_SHOWN], "bars")
    return Plot("Permutation importance", "shuffled column", f"rise in the {part} {metric}", [bars])
