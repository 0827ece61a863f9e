"""Fitted numbers with bounds."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nnode.config.parameters import Unknown

OFF_THE_BOUND = 0.01


class Bounded(nn.Module):
    """Named numbers as functions of free ones, `raw`, that start at zero.

    A change of 1 in a free number changes its value by about that value's own size, whatever the units.
    A first guess that lies on a bound is moved a little inside, where it has a slope.
    """

    units: Tensor
    """What a change of 1 is worth in a sizeless number."""

    def __init__(self, unknowns: Mapping[str, Unknown]) -> None:
        super().__init__()
        self.unknowns = dict(unknowns)
        self.raw = nn.Parameter(torch.zeros(len(unknowns)))
        self.register_buffer("units", torch.ones(len(unknowns)))

    @property
    def sizeless(self) -> list[bool]:
        """A first guess of zero without bounds says nothing of a number's size."""
        return [
            not (one.init or bounded)
            for one, bounded in zip(self.unknowns.values(), self.bounded, strict=True)
        ]

    @property
    def bounded(self) -> list[bool]:
        return [one.min is not None or one.max is not None for one in self.unknowns.values()]

    def forward(self, raw: Tensor | None = None) -> dict[str, Tensor]:
        """Each value, shaped [1]; or [rows, 1] for `raw` with a row of free numbers for each sample."""
        columns = ((self.raw if raw is None else raw) * self.units).split(1, -1)
        return {
            name: _value(unknown, column)
            for (name, unknown), column in zip(self.unknowns.items(), columns, strict=False)
        }


def _value(unknown: Unknown, raw: Tensor) -> Tensor:
    init, low, high = unknown.init, unknown.min, unknown.max
    if low is not None and high is not None:
        part = (init - low) / (high - low)
        part = part if 0 < part < 1 else abs(part - OFF_THE_BOUND)
        return low + (high - low) * torch.sigmoid(raw + math.log(part / (1 - part)))
    bound, side = (low, 1) if high is None else (high, -1)
    if bound is None:
        return init + (abs(init) or 1.0) * raw
    return bound + ((init - bound) or side * OFF_THE_BOUND * (abs(bound) or 1.0)) * torch.exp(raw)
