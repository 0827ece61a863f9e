"""One sample path of a Brownian motion, which is refined wherever it is asked for.

Times are integer ticks from 0 to `TICKS`, and the motion has variance 1 at the last. A new time is sampled
given the known times on either side. The state at a time is W and, if areas are wanted, its integral I from
0.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnode.ode import noise

TICKS = 2**32
"""With finer ones, the integral over the shortest interval would be lost in the rounding of I."""


class Bridge:
    """Holds the known times, and their states in float64 on the CPU.

    Args:
        seed: Decides the noise.
        end: [1 or 2, *shape]: W, and I if it is wanted, at the last tick.
        halves: Whether to reach each time by halving intervals, which makes the path independent of the order
            of the queries. If not, each time costs one sample.
    """

    def __init__(self, seed: int, end: Tensor, halves: bool) -> None:
        self.seed, self.halves = seed, halves
        self.ticks = np.array([0, TICKS])
        """In order."""
        self.places = np.arange(2)
        """Where the state of each is in `states`, which has room to spare."""
        self.states = torch.stack([torch.zeros_like(end), end])

    def at(self, ticks: np.ndarray) -> Tensor:
        """The states [len(ticks), 1 or 2, *shape]."""
        wanted = np.unique(ticks)
        while len(wanted := wanted[self.ticks[np.searchsorted(self.ticks, wanted)] != wanted]):
            # Samples in different gaps are independent, so each round puts one into every gap.
            after, first, counts = np.unique(
                np.searchsorted(self.ticks, wanted), return_index=True, return_counts=True
            )
            middles = (self.ticks[after - 1] + self.ticks[after]) // 2
            self._insert(middles if self.halves else wanted[first + counts // 2], after)
        return self._states(np.searchsorted(self.ticks, ticks))

    def _states(self, positions: np.ndarray) -> Tensor:
        return self.states[torch.from_numpy(self.places[positions])]

    def _insert(self, ticks: np.ndarray, after: np.ndarray) -> None:
        """Sample new times, each of which lies just before the known time at the position `after`."""
        low, high, shape = self.ticks[after - 1], self.ticks[after], self.states.shape[2:]
        normals = [
            noise.standard_normal(noise.keys(self.seed, stream, low, ticks, high), shape, torch.float64)
            for stream in range(self.states.shape[1])
        ]
        a, b = (torch.from_numpy(x / TICKS).view(-1, *[1] * len(shape)) for x in (ticks - low, high - ticks))
        new, count = _between(self._states(after - 1), self._states(after), a, b, normals), len(self.ticks)
        if count + len(new) > len(self.states):
            spare = self.states.new_empty(max(len(new), count // 2), *new.shape[1:])
            self.states = torch.cat([self.states, spare])
        self.states[count : count + len(new)] = new
        self.ticks = np.insert(self.ticks, after, ticks)
        self.places = np.insert(self.places, after, np.arange(count, count + len(new)))


def _between(left: Tensor, right: Tensor, a: Tensor, b: Tensor, normals: Sequence[Tensor]) -> Tensor:
    """A sample of the state at the time a after `left` and b before `right`, given those two."""
    h, start = a + b, left[:, 0]
    increment = right[:, 0] - start
    if len(normals) == 1:
        return (start + a / h * increment + (a * b / h).sqrt() * normals[0])[:, None]
    # The mean of I is the cubic through both ends whose slopes there are W.
    x, space_time = a / h, (right[:, 1] - left[:, 1]) / h - start - increment / 2
    mean_w = start + x * increment + 6 * x * (1 - x) * space_time
    mean_i = left[:, 1] + a * (start + x * increment / 2 + x * (3 - 2 * x) * space_time)
    # The Cholesky factor of their covariance, in which var W = ab(a² − ab + b²)/h³, var I = (ab/h)³/3 and
    # cov = a²b²(b − a)/2h³.
    variance_w = a * b * (a * a - a * b + b * b) / h**3
    covariance = (a * b) ** 2 * (b - a) / (2 * h**3)
    remaining_i = (a * b) ** 3 / (12 * h * (a * a - a * b + b * b))
    deviation = variance_w.sqrt() * normals[0]
    integral = mean_i + covariance / variance_w * deviation + remaining_i.sqrt() * normals[1]
    return torch.stack([mean_w + deviation, integral], 1)
