"""The parameter-solution network of Zhang, Cloninger, Li and Tian (2023), and the search for its peaks.

The solution function Φ(θ, U) has a Gaussian bump of width δ at each steady state U of the parameters θ. It is
fitted by sigmoid(y) + η·tanh(y/2) with y = ⟨P(θ), S(U)⟩, and a second inner product is positive at the stable
states. Where two states merge and vanish, their bumps need not fade together, so the number of states is
learned by a third network, and not found by thresholding Φ.

A point is one setting of the parameters, and has `slots` for its states. States here are scaled to the unit
box, and parameters are standardised.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.nn.families import build_map

ETA = 0.01
"""η in the formula above."""
MIN_WIDTH, MAX_WIDTH = 0.001, 0.2
"""The limits of δ, in the unit box."""
STENCIL_POINTS = 48
"""The points around a peak at which one mean-shift step evaluates Φ."""
MEAN_SHIFT_STEPS = 4
SEARCH_ENTRIES = 2**22
"""The search takes as many points at once as keep its arrays to about this many numbers."""


def bump_widths(states: np.ndarray) -> np.ndarray:
    """Return δ [points] for `states` [points, slots, size]: a quarter of the least distance between two.

    Unused slots hold NaN.
    """
    least = np.full(len(states), np.inf)
    for slot in range(1, states.shape[1]):
        gaps = np.linalg.norm(states[:, :slot] - states[:, slot, None], axis=2)
        least = np.fmin(least, np.fmin.reduce(gaps, axis=1))
    return np.clip(least / 4, MIN_WIDTH, MAX_WIDTH)


def solution_function(y: Tensor) -> Tensor:
    """Return Φ for the inner product y. The tanh term lets it reach 0 and 1 at a finite y."""
    return y.sigmoid() + ETA * (y / 2).tanh()


class SolutionNetwork(nn.Module):
    """The networks P (`of_parameters`) and S (`of_states`), and the classifier of the count (`counter`).

    Args:
        config: the task's config.
        max_states: the largest number of states at one point.
        landmarks: the number of starting points for the search.
    """

    landmarks: Tensor
    """Points among and around the observed states, from which the search starts."""
    stencil: Tensor
    """Offsets within a ball of radius 2, [STENCIL_POINTS, size]. Mean shift scales them by δ/2."""

    def __init__(self, config: Any, max_states: int, landmarks: int) -> None:
        super().__init__()
        parameters, states, rank = len(config.data.parameters), len(config.data.states), config.solution.rank
        # The second half of each network's outputs is for the stability, and P has one more for log δ.
        self.cut, self.max_states = config.solution.cut, max_states
        self.of_parameters = build_map(config.model, parameters, 2 * rank + 1)
        self.of_states = build_map(config.model, states, 2 * rank)
        self.counter = build_map(config.model, parameters, max_states + 1)
        self.register_buffer("landmarks", torch.zeros(landmarks, states))
        # The points come in opposite pairs, so that their mean is zero. They fill the ball evenly in one or
        # two dimensions, and are denser near its centre in more.
        directions = torch.nn.functional.normalize(torch.randn(STENCIL_POINTS // 2, states), dim=1)
        half = 2 * directions * torch.linspace(0, 1, STENCIL_POINTS // 2)[:, None] ** (1 / min(states, 2))
        self.register_buffer("stencil", torch.cat([half, -half]))

    def parameter_features(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return P [points, 2, rank], for Φ and for stability, and the predicted log δ [points]."""
        outputs = self.of_parameters(parameters)
        return outputs[:, 1:].unflatten(1, (2, -1)), outputs[:, 0] + math.log(MAX_WIDTH / 4)

    def state_features(self, states: Tensor) -> Tensor:
        """Return S [..., 2, rank] for `states` [..., size]."""
        # The network gets the unit box as [−2, 2], which is about the range of a standardised input.
        features = self.of_states((states.reshape(-1, states.shape[-1]) - 0.5) * 4)
        return features.reshape(*states.shape[:-1], 2, -1)

    def inner_products(self, features: Tensor, states: Tensor) -> Tensor:
        """Return both ⟨P, S⟩, [points, samples, 2], given P and `states` [points, samples, size]."""
        return (features[:, None] * self.state_features(states)).sum(-1)

    def find(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the steady states [points, slots, size] of `parameters` [points, parameters].

        Also return their stability [points, slots], as 1 or 0. Unused slots hold NaN in both.
        """
        landmarks = self.state_features(self.landmarks)[:, 0].T
        blocks = parameters.split(min(SEARCH_ENTRIES // self.landmarks.numel() + 1, 256))
        states, stable = zip(*(self._find(block, landmarks) for block in blocks), strict=True)
        return torch.cat(states), torch.cat(stable)

    def _find(self, parameters: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor]:
        """Do what `find` does for one block of points. `landmarks` is S at the landmarks, [rank, landmarks].

        For each predicted state, take the landmark where Φ is highest, refine it, and exclude those near it.
        """
        counts = self.counter(parameters).argmax(1)
        features, log_widths = self.parameter_features(parameters)
        width = log_widths.exp().clamp(MIN_WIDTH, MAX_WIDTH)
        y = features[:, 0] @ landmarks
        states = y.new_full((len(y), self.max_states, self.landmarks.shape[1]), math.nan)
        stable = y.new_full((len(y), self.max_states), math.nan)
        for slot in range(int(counts.max())):
            rows = counts > slot
            peaks = self.landmarks[y[rows].argmax(1)]
            centres = self._mean_shift(features[rows], peaks, width[rows])
            states[rows, slot] = centres
            stable[rows, slot] = (self.inner_products(features[rows], centres[:, None])[:, 0, 1] > 0).to(
                y.dtype
            )
            # States lie 4δ apart or more, so all within 2δ belongs to this one.
            for taken in (peaks, centres):
                y[rows] = y[rows].masked_fill(
                    torch.cdist(taken, self.landmarks) < 2 * width[rows, None], -math.inf
                )
        return states, stable

    def _mean_shift(self, features: Tensor, centres: Tensor, width: Tensor) -> Tensor:
        """Return `centres` [points, size], moved to the peaks of Φ, given P and δ (`width`, [points]).

        Each step goes to a weighted mean of the stencil's points, which lie within δ of the centre. A point's
        weight is the amount by which sigmoid(y), as a share of its largest value among them, exceeds `cut`.
        """
        for _ in range(MEAN_SHIFT_STEPS):
            around = centres[:, None] + width[:, None, None] / 2 * self.stencil
            logs = torch.nn.functional.logsigmoid(self.inner_products(features, around)[..., 0])
            weights = ((logs - logs.amax(1, keepdim=True)).exp() - self.cut).clamp(min=0)
            centres = (weights[..., None] * around).sum(1) / weights.sum(1, keepdim=True)
        return centres
