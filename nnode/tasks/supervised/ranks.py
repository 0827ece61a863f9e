"""A layer that sets each number's rank beside the number.

Standardising leaves a skewed column, such as an age in days or an income, with most of its rows in a
sliver that a network is slow to resolve. Ranks spread them evenly, and the number keeps the distances.
Ramps, each rising over one part of the ranks, let the first layer bend a column where it needs to.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

SEGMENTS = 16
SAMPLE_ROWS = 100_000
RAMP_HEIGHT = 0.15
"""Low ramps need large weights, which decay resists, so a smooth fit comes first."""

Knots = dict[str, list[list[float]]]
"""By column position: increasing values, and the share of the training rows below each."""


def fit_knots(x: np.ndarray) -> Knots:
    """Quantiles of each column of `x` that has more than two values. Tied values share their middle rank."""
    knots = {}
    for position, column in enumerate(x[:: math.ceil(len(x) / SAMPLE_ROWS)].T):
        ordered = np.sort(column)
        values = np.unique(np.quantile(ordered, np.linspace(0, 1, SEGMENTS + 1), method="nearest"))
        if len(values) > 2:
            below = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
            knots[str(position)] = [values.tolist(), (below / (2 * len(ordered))).tolist()]
    return knots


class Ranks(nn.Module):
    """Appends the piecewise linear rank of some columns, centred and of about unit variance, and its ramps.

    Past the training range a rank goes on at its mean slope. Were it to level off, the part of a trend
    that the network had learned from it would stop there.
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

    def __init__(self, knots: Knots, ramps: int = 0) -> None:
        super().__init__()
        self.ramps, self.added = ramps, len(knots) * (1 + ramps)
        parts = np.arange(ramps, dtype=float)
        values, ranks = (
            np.array([np.pad(pair[k], (0, SEGMENTS + 1 - len(pair[k])), "edge") for pair in knots.values()]).T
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
        if not self.ramps:
            return torch.cat([x, ranks], 1)
        ramps = (ranks[..., None] * (self.ramps / math.sqrt(3)) - self.middles).clamp(-1, 1)
        return torch.cat([x, ranks, RAMP_HEIGHT * (ramps - self.means).flatten(1)], 1)
