"""A layer that appends a quantile transform and a piecewise linear encoding of numeric columns.

Standardising leaves a skewed column, such as an income, with most of its rows in a narrow range that a
network is slow to resolve. Its rank (the empirical distribution function) spreads them evenly, while the
value itself keeps the distances. Each *ramp* rises linearly over one quantile bin and is flat elsewhere, so
the first layer can form any piecewise linear function of the column.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

SEGMENTS, FINE_SEGMENTS = 16, 32
"""The linear pieces that approximate a column's distribution function."""
SAMPLE_ROWS = 100_000

Knots = dict[str, list[list[float]]]
"""By column position: increasing values, and the share of the training rows below each."""


def fit_knots(x: np.ndarray) -> Knots:
    """Return the knots of each column of `x`, `[rows, columns]`, that has more than two values.

    They are quantiles. Tied values share their middle rank.
    """
    knots = {}
    for position, column in enumerate(x[:: math.ceil(len(x) / SAMPLE_ROWS)].T):
        ordered = np.sort(column)
        values = np.unique(np.quantile(ordered, np.linspace(0, 1, SEGMENTS + 1), method="nearest"))
        if len(values) > 2:
            below = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
            knots[str(position)] = [values.tolist(), (below / (2 * len(ordered))).tolist()]
    return knots


def fit_fine_knots(x: np.ndarray) -> Knots:
    """Return knots as `fit_knots` does, but `FINE_SEGMENTS` of them, and with less room for tied values.

    A value counts as the square root of its number of rows. So a column that is mostly zero, as capital gains
    are, keeps most of its range of ranks for the other values.
    """
    knots = {}
    for position, column in enumerate(x[:: math.ceil(len(x) / SAMPLE_ROWS)].T):
        values, counts = np.unique(column, return_counts=True)
        if len(values) > 2:
            masses = np.sqrt(counts)
            ranks = (masses.cumsum() - masses / 2) / masses.sum()
            kept = np.unique(
                ranks.searchsorted(np.linspace(0, 1, FINE_SEGMENTS + 1)).clip(max=len(values) - 1)
            )
            knots[str(position)] = [values[kept].tolist(), ranks[kept].tolist()]
    return knots


class Ranks(nn.Module):
    """Maps `[rows, columns]` to `[rows, columns + added]`: the inputs, the ranks, and `ramps` ramps of each.

    Only the columns in `knots` get a rank, which is centred and has about unit variance. Beyond the training
    range it goes on at its mean slope, so that a trend which the network learned from it does not stop there.

    Args:
        knots: The distribution function of each column, from `fit_knots` or `fit_fine_knots`.
        ramps: The ramps of each column. Default: 0.
        height: Half the rise of a ramp. Default: 1.
        bound: If not 0, the inputs that are passed on are clipped smoothly to ± this. Default: 0.
    """

    columns: Tensor
    starts: Tensor
    widths: Tensor
    rises: Tensor
    first: Tensor
    highest: Tensor
    slope: Tensor
    middles: Tensor
    means: Tensor

    def __init__(self, knots: Knots, ramps: int = 0, height: float = 1.0, bound: float = 0.0) -> None:
        super().__init__()
        self.ramps, self.height, self.bound, self.added = ramps, height, bound, len(knots) * (1 + ramps)
        parts = np.arange(ramps, dtype=float)
        length = max(len(values) for values, _ in knots.values())
        values, ranks = (
            np.array([np.pad(pair[k], (0, length - len(pair[k])), "edge") for pair in knots.values()]).T
            for k in (0, 1)
        )
        ranks = (ranks - 0.5) * math.sqrt(12)
        widths = np.diff(values, axis=0)
        constants = {
            "columns": np.array([int(position) for position in knots]),
            "starts": values[:-1],
            "widths": np.where(widths > 0, widths, 1),
            "rises": np.diff(ranks, axis=0),
            "first": ranks[0],
            "highest": values[-1],
            "slope": (ranks[-1] - ranks[0]) / (values[-1] - values[0]),
            "middles": 2 * parts + 1 - ramps,
            "means": 1 - (2 * parts + 1) / max(ramps, 1),
        }
        for name, constant in constants.items():
            self.register_buffer(name, torch.from_numpy(constant).contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        values = x.index_select(1, self.columns)
        passed = ((values[:, None] - self.starts) / self.widths).clamp(0, 1)
        beyond = values - values.clamp(self.starts[0], self.highest)
        ranks = self.first + (passed * self.rises).sum(1) + beyond * self.slope
        if self.bound:
            x = self.bound * (x / self.bound).tanh()
        if not self.ramps:
            return torch.cat([x, ranks], 1)
        ramps = (ranks[..., None] * (self.ramps / math.sqrt(3)) - self.middles).clamp(-1, 1)
        return torch.cat([x, ranks, self.height * (ramps - self.means).flatten(1)], 1)
