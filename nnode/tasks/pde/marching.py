"""Time marching: an initial-value problem is fitted on a window of time that grows from its start.

Fitted everywhere at once, a network fits late times before the initial condition has propagated to them,
usually with a trivial solution. So the collocation points stay below a horizon, which advances as the
residual falls. Times here are relative: 0 at the initial condition, and 1 at the other end.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

SOLVED_RESIDUAL = 0.03
"""The solution counts as found up to the time at which the cumulative scaled residual reaches this."""
CAUSAL_RESIDUAL = 0.1
"""The cumulative scaled residual at which the weight of later points is halved."""
DEADLINE = 0.6
"""The part of the steps after which the window is the whole domain, whatever the residual."""
BINS = 256
"""The number of equal intervals of time in which residuals are summed."""


@dataclass(frozen=True)
class TimeMarching:
    """The direction of time in an initial-value problem, and the rule that advances the horizon."""

    axis: int
    """The index of the time coordinate."""
    start: float
    """The time of the initial or terminal condition."""
    end: float
    """The other end of the time interval, which is below `start` for a terminal condition."""
    time_scale: float
    """The relative time over which the solution changes appreciably."""

    def relative_time(self, points: Tensor) -> Tensor:
        """Return the relative time of each of `points` [points, coordinates]."""
        return (points[:, self.axis] - self.start) / (self.end - self.start)

    def window(
        self, points: Tensor, residuals: Tensor, initial: float, progress: float, last_horizon: float
    ) -> TimeWindow:
        """Return the window that reaches one time scale past what is solved, or past what the deadline asks.

        Args:
            points: uniform points of the whole domain, [points, coordinates].
            residuals: the norm of the equation's scaled residual at each, [points].
            initial: the mean squared scaled residual of the initial conditions.
            progress: the part of the training steps that is done.
            last_horizon: the previous window's horizon. The window never shrinks.
        """
        squares = residuals.square().nan_to_num(1e30, 1e30) / (self.time_scale * len(points))
        cumulative = squares.new_zeros(BINS).index_add_(0, self.bins(points), squares).cumsum(0)
        solved = (initial + cumulative < SOLVED_RESIDUAL**2).sum().item() / BINS
        if solved == 1 or progress >= DEADLINE:
            return TimeWindow(self, 1.0, torch.ones_like(cumulative))
        horizon = min(max(solved, progress / DEADLINE) + self.time_scale, 1 - 1 / BINS)
        return TimeWindow(
            self, max(horizon, last_horizon), 1 / (1 + (cumulative - cumulative[0]) / CAUSAL_RESIDUAL**2)
        )

    def bins(self, points: Tensor) -> Tensor:
        """Return the index of the time bin that each point lies in."""
        return (self.relative_time(points) * BINS).long().clamp(0, BINS - 1)


@dataclass(frozen=True)
class TimeWindow:
    """The relative times from 0 to `horizon`, to which the collocation points are limited."""

    marching: TimeMarching
    horizon: float
    causal_weights: Tensor
    """A loss weight for each time bin, which falls as the residual before it grows.

    Giving up a good fit at early times then costs more than it gains at late ones.
    """

    def contains(self, points: Tensor) -> Tensor:
        """Return whether each point lies in the window."""
        return self.marching.relative_time(points) <= self.horizon

    def weights(self, points: Tensor) -> Tensor:
        """Return each point's causal weight."""
        return self.causal_weights[self.marching.bins(points)]
