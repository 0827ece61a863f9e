"""Time marching: an initial-value problem is fitted on a window of time that grows from its start.

Fitted everywhere at once, a network fits late times before the initial condition has propagated to them,
usually with a trivial solution. So the collocation points stay below a horizon, which advances as the
residual falls. Times here are relative: 0 at the initial condition, and 1 at the other end.
"""

from dataclasses import dataclass

from torch import Tensor

SOLVED_RESIDUAL = 0.03
"""The solution counts as found up to the time at which the cumulative scaled residual reaches this."""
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

    def horizon(self, points: Tensor, residuals: Tensor, progress: float) -> float:
        """Return the relative time one time scale past what is solved, or past what the deadline asks.

        It is 1 only once all times are solved, or the deadline has come.

        Args:
            points: uniform points of the whole domain, [points, coordinates].
            residuals: the norm of the equation's scaled residual at each, [points].
            progress: the part of the training steps that is done.
        """
        squares = residuals.square().nan_to_num(1e30, 1e30) / (self.time_scale * len(points))
        bins = (self.relative_time(points) * BINS).long().clamp(0, BINS - 1)
        cumulative = squares.new_zeros(BINS).index_add_(0, bins, squares).cumsum(0)
        solved = (cumulative < SOLVED_RESIDUAL**2).sum().item() / BINS
        if solved == 1 or progress >= DEADLINE:
            return 1.0
        return min(max(solved, progress / DEADLINE) + self.time_scale, 1 - 1 / BINS)
