"""The Neural SDE: a black box with process noise."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from nnode.errors import ConfigError, not_one_of
from nnode.nn import build_field
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, NeuralSDE
from nnode.tasks.dynamics.systems.base import Field, Weights, network, zero_initialise
from nnode.tasks.dynamics.systems.statespace import Neural

FIRST_DIFFUSION = 0.5
"""A diffusion of about 1 would alone explain the outputs' change over a time scale."""


class StochasticNeural(Neural):
    """dx = f(x, u)·dt + g(x, u)·dW, where f is the field of `Neural` and each state has its own noise.

    g is exp(`log_diffusion`)·softplus(`modulation`(x, u)). The penalty draws that network to zero, and so g
    to a constant.
    """

    stochastic = True

    def __init__(self, data: Data, scales: Scales, model: NeuralSDE) -> None:
        for name in sorted(model.noise.keys() - set(data.outputs)):
            raise ConfigError(
                f"model.noise: {not_one_of(name, 'an output', data.outputs)}", f"model.noise.{name}"
            )
        super().__init__(data, scales, model)
        self.modulation = build_field(model, self.size + self.feature_count, self.size)
        self.log_diffusion = nn.Parameter(torch.zeros(self.size))

    def diffusion(self, w: Weights) -> Field:
        """Return the factor on each state's Brownian motion, in the scaled state and time of `field`."""
        sizes, modulation = w(self.log_diffusion).exp(), network(self.modulation, w)
        return lambda z: sizes * F.softplus(modulation(z))

    def penalised(self) -> list[torch.Tensor]:
        """Return the parameters that `model.penalty` draws towards zero."""
        return [*super().penalised(), *self.modulation.parameters()]

    def set_linear_field(self, matrix: torch.Tensor) -> None:
        """Initialise all weights: the drift as a linear model, and the diffusion as a constant.

        The drift becomes `matrix @ (x, features, 1)`, for `matrix` [states, states + features + 1].
        """
        super().set_linear_field(matrix)
        zero_initialise(self.modulation)
        self.log_diffusion.fill_(math.log(FIRST_DIFFUSION))
