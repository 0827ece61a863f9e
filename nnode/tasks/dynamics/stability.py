"""A prior against instability, for black boxes that are fitted by multiple shooting.

A record shows the field along its trajectory, and hardly whether nearby states are drawn to it or driven off.
Least squares prefers the latter, since a fitted node can then steer a whole window after the noise. Such a
model fits its windows, and diverges from any other start. If the nodes were integrated out instead of fitted,
−2 ln L would gain the logarithm of each window's squared sensitivity to its node, which is about twice the
time integral of the rate at which states move apart. This prior stands in for that term.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nnode.leastsq import RowCopies
from nnode.tasks.dynamics.simulation import window_features
from nnode.tasks.dynamics.systems.base import System, Weights, shared
from nnode.tasks.dynamics.windows import Windows

MAX_STATES = 16
"""A larger system goes without the prior, whose cost grows with the cube of the states."""
POINTS = 128
"""The points of the windows at which the rate is measured."""
STATE_STEP = 1e-3
"""The forward difference that gives the field's Jacobian. It is large enough for float32."""
WEIGHT = 8.0
"""The prior adds this times the time integral of the squared rate to −2 ln L. Five times as much keeps
chaotic systems, which truly expand, from being learned."""
SLOW = 0.1
"""Below about this speed the state is at rest, and the flow has no direction."""


@dataclass(frozen=True)
class ExpansionPrior:
    """Residuals that grow with the logarithmic norm of the field's Jacobian, where that is positive.

    Attributes:
        system: The model.
        points: [points, states + features], where the Jacobian is taken.
        factor: What the rates are multiplied by.
    """

    system: System
    points: Tensor
    factor: float

    @classmethod
    def along(cls, system: System, windows: Windows, states: Tensor, scale: float) -> Self:
        """Return the prior at up to `POINTS` evenly spaced points of `states` [points, windows, states].

        Its squared residuals then sum to about `scale`² · `WEIGHT` times the integral of the squared rate of
        expansion over the scaled time of all `windows`.
        """
        points = torch.cat([states, window_features(system, windows)], 2)[windows.inside]
        points = points[np.unique(np.linspace(0, len(points) - 1, POINTS).astype(int))]
        duration = float(windows.time.diff(dim=0).nansum()) / system.scales.time
        return cls(system, points, scale * (WEIGHT * duration / len(points)) ** 0.5)

    def residuals(self, w: Weights = shared) -> Tensor:
        """Return [points], with each parameter p replaced by `w(p)`."""
        field, size = self.system.field(w), self.system.size
        moves = STATE_STEP * torch.eye(size + 1, size).to(self.points)
        moved = self.points + torch.nn.functional.pad(moves, (0, self.points.shape[1] - size))[:, None]
        # Rows with weights of their own cannot be stacked.
        rates = (
            field(moved.flatten(0, 1)).unflatten(0, (size + 1, -1))
            if w is shared
            else torch.stack([*map(field, moved)])
        )
        jacobian = (rates[:-1] - rates[-1]).transpose(0, 1) / STATE_STEP
        if not self.system.data.inputs:
            # Expansion along the flow is acceleration, which the data show, so it is projected out.
            flow = rates[-1, :, :, None]
            across = torch.eye(size).to(flow) - flow @ flow.mT / (flow.mT @ flow + SLOW**2)
            jacobian = across @ jacobian @ across
        symmetric = (jacobian + jacobian.mT).nan_to_num(0.0, 0.0, 0.0) / 2
        return self.factor * torch.linalg.eigvalsh(symmetric)[:, -1].relu()

    @torch.enable_grad()
    def linearise(self, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the residuals [points] and their Jacobian [points, weights]."""
        copies = RowCopies(weights, self.points[:, :0])
        residuals = self.residuals(copies)
        return residuals.detach(), copies.jacobian(residuals[:, None])[:, 0]
