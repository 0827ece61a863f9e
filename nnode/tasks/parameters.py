"""Named parameters with bounds, as smooth functions of unconstrained ones."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nnode.config.parameters import Unknown

OFF_THE_BOUND = 0.01
"""How far inside a first guess on a bound starts, as a share of the range or of the bound's size."""


class Bounded(nn.Module):
    """The parameters `unknowns`, as functions of the unconstrained vector `raw`, which starts at zero.

    Two bounds give a logistic map, one an exponential, and none an affine one. In each, a change of 1 in
    `raw` changes the value by about its distance from the nearest bound, or without bounds by about its own
    size. A first guess on a bound is moved a little inside, where its gradient is not zero.
    """

    units: Tensor
    """`[parameters]`: a factor on `raw`, by which a task gives a `sizeless` parameter its scale."""

    def __init__(self, unknowns: Mapping[str, Unknown]) -> None:
        super().__init__()
        self.unknowns = dict(unknowns)
        self.raw = nn.Parameter(torch.zeros(len(unknowns)))
        self.register_buffer("units", torch.ones(len(unknowns)))

    @property
    def sizeless(self) -> list[bool]:
        """Whether each parameter lacks a scale, having a first guess of zero and no bounds."""
        return [
            not (one.init or bounded)
            for one, bounded in zip(self.unknowns.values(), self.bounded, strict=True)
        ]

    @property
    def bounded(self) -> list[bool]:
        """Whether each parameter has a bound."""
        return [one.min is not None or one.max is not None for one in self.unknowns.values()]

    def forward(self, raw: Tensor | None = None) -> dict[str, Tensor]:
        """Return each parameter's value by name, as `[1]`.

        `raw` replaces the module's own. If it is `[rows, parameters]`, each value is `[rows, 1]`.
        """
        columns = ((self.raw if raw is None else raw) * self.units).split(1, -1)
        return {
            name: _value(unknown, column)
            for (name, unknown), column in zip(self.unknowns.items(), columns, strict=False)
        }


def _value(unknown: Unknown, raw: Tensor) -> Tensor:
    """Map the unconstrained `raw` into the bounds of `unknown`, so that 0 gives its first guess."""
    init, low, high = unknown.init, unknown.min, unknown.max
    if low is not None and high is not None:
        part = (init - low) / (high - low)
        part = part if 0 < part < 1 else abs(part - OFF_THE_BOUND)
        return low + (high - low) * torch.sigmoid(raw + math.log(part / (1 - part)))
    bound, side = (low, 1) if high is None else (high, -1)
    if bound is None:
        return init + (abs(init) or 1.0) * raw
    return bound + ((init - bound) or side * OFF_THE_BOUND * (abs(bound) or 1.0)) * torch.exp(raw)
