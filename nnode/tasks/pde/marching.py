"""An initial-value problem is learned in the order of its time.

Fitted everywhere at once, a network settles late times before the initial condition has reached them,
usually on a trivial solution. So the points stay within a horizon, which moves on as the residual falls.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

SETTLED = 0.03
"""The scaled residual, gathered over time, up to which the solution counts as found."""
TRUSTED = 0.1
"""The gathered residual from which later points lose weight."""
DEADLINE = 0.6
"""The part of the steps after which the horizon is at the end in any case."""
BINS = 256


@dataclass(frozen=True)
class March:
    axis: int
    start: float
    end: float
    """Below `start` for a terminal condition."""
    stride: float
    """The time over which the solution changes, as a part of the whole."""

    def progress(self, points: Tensor) -> Tensor:
        """From 0 at the start to 1 at the end."""
        return (points[:, self.axis] - self.start) / (self.end - self.start)

    def front(self, points: Tensor, residuals: Tensor, initial: float, spent: float, last: float) -> "Front":
        """The front after the part `spent` of the steps, given the horizon before.

        `residuals` are at even points of the whole domain, and `initial` is the start's squared misfit.
        """
        squares = residuals.square().nan_to_num(1e30, 1e30) / (self.stride * len(points))
        gathered = squares.new_zeros(BINS).index_add_(0, self.bins(points), squares).cumsum(0)
        settled = (initial + gathered < SETTLED**2).sum().item() / BINS
        if settled == 1 or spent >= DEADLINE:
            return Front(self, 1.0, torch.ones_like(gathered))
        horizon = min(max(settled, spent / DEADLINE) + self.stride, 1 - 1 / BINS)
        return Front(self, max(horizon, last), 1 / (1 + (gathered - gathered[0]) / TRUSTED**2))

    def bins(self, points: Tensor) -> Tensor:
        return (self.progress(points) * BINS).long().clamp(0, BINS - 1)


@dataclass(frozen=True)
class Front:
    march: March
    horizon: float
    trust: Tensor
    """Weights over time, so that a poor late part costs less than giving up the early part would."""

    def reaches(self, points: Tensor) -> Tensor:
        return self.march.progress(points) <= self.horizon

    def weights(self, points: Tensor) -> Tensor:
        return self.trust[self.march.bins(points)]
