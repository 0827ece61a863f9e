"""Each observation's residual and variance, for many settings of the unknowns at once.

A *block* is one window of a record, such as one subject's data. Its *locals* are the unknowns that belong to
it alone: its random effects, then its initial state if that is fitted. Its *cells* are its observations, by
time, replicate and output. The *shared* unknowns belong to all blocks: the system's weights, and the log
standard deviations of the measurement noise (`log_noise`) and of the random effects (`log_spread`).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnode.tasks.dynamics.likelihood.filtering import extended_filter
from nnode.tasks.dynamics.likelihood.variability import Variability
from nnode.tasks.dynamics.simulation import RowWeights, simulate
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.windows import Windows

EFFORT = 4
"""A factor on the solver's step limit, which is low so that least squares abandons bad guesses quickly."""
BATCH_CELLS = 2**21
"""The points times the rows times the numbers for each that are computed at once."""


@dataclass(frozen=True)
class Innovations:
    """Maps the unknowns to the residual and the variance of each observation in `windows`.

    A block's *coordinates* are the one vector that its simulation needs: the system's weights with the
    block's random effects added, then `log_noise`, then its initial state if that is fitted.
    """

    system: System
    variability: Variability
    windows: Windows

    @cached_property
    def weights(self) -> list[Tensor]:
        """The system's weights. The named parameters come first."""
        return [weight for weight in self.system.parameters() if weight.numel()]

    @cached_property
    def common(self) -> int:
        """The number of weights and entries of `log_noise`: the coordinates before the initial state."""
        return sum(map(torch.numel, self.weights)) + len(self.variability.components)

    @property
    def effects(self) -> int:
        """The number of random effects in each block."""
        return len(self.variability.varying)

    @cached_property
    def local(self) -> list[int]:
        """For each of a block's locals, the index of the coordinate that it is added to.

        A random effect is added to its parameter, and an initial state has coordinates of its own. It has
        none if formulas give all of it, or under process noise, where the Kalman filter estimates it.
        """
        system = self.system
        fits_start = not system.stochastic and bool(system.fitted_entries(self.windows).any())
        return [*self.variability.varying, *range(self.common, self.common + fits_start * system.size)]

    def first_locals(self, nodes: Tensor | None = None) -> Tensor:
        """Return [blocks, locals], a first guess: zero for each random effect, then any fitted initial state.

        That state is `nodes` [blocks, states]. By default it comes from the outputs at each block's first
        point, with the system's `centre` for the states that are not measured there.
        """
        if nodes is None:
            nodes = self.system.states_from(self.windows.outputs[0].nanmean(1))
        return torch.cat([nodes.new_zeros(len(nodes), self.effects), nodes], 1)[:, : len(self.local)]

    def coordinates(self, local: Tensor) -> Tensor:
        """Return [rows, coordinates] for `local` [rows, locals], at the present shared unknowns."""
        starts = local.new_zeros(len(self.local) - self.effects)
        shared = torch.cat(
            [*(weight.flatten() for weight in self.weights), self.variability.log_noise, starts]
        )
        coordinates = shared.detach().repeat(len(local), 1)
        coordinates[:, self.local] += local
        return coordinates

    def split(self, coordinates: Tensor) -> tuple[RowWeights, Tensor, Tensor]:
        """Return the weights, `log_noise` [rows, components] and nodes [rows, states] in `coordinates`."""
        count = self.common - len(self.variability.components)
        nodes = coordinates[:, self.common :]
        nodes = nodes if nodes.shape[1] else self.system.centre.expand(len(nodes), -1)
        return RowWeights(self.weights, coordinates[:, :count]), coordinates[:, count : self.common], nodes

    @property
    def batch_rows(self) -> int:
        """How many rows to simulate at once."""
        size = self.system.size ** (2 if self.system.stochastic else 1)
        return max(BATCH_CELLS // (len(self.windows.time) * (size + self.common)), 1)

    def __call__(self, blocks: Tensor, coordinates: Tensor) -> Tensor:
        """Return [rows, 2, cells]: the residual r and s = ln(2πv) of each observation, with variance v.

        Row k is the block `blocks[k]` at `coordinates[k]`. Both numbers are 0 for a cell that adds nothing to
        the likelihood, and NaN if the simulation fails.
        """
        parts = zip(blocks.split(self.batch_rows), coordinates.split(self.batch_rows), strict=True)
        return torch.cat([self._evaluate(self.windows.take(rows), values) for rows, values in parts])

    def _evaluate(self, windows: Windows, coordinates: Tensor) -> Tensor:
        system, variability = self.system, self.variability
        w, log_noise, nodes = self.split(coordinates)
        if system.stochastic:
            _, _, residual, variance = extended_filter(system, variability, windows, w, log_noise)
        else:
            predicted = variability.transform(simulate(system, windows, nodes, w, EFFORT).outputs)
            residual = (variability.transform(windows.outputs) - predicted[:, :, None]).flatten(2)
            variance = variability.variance(predicted, log_noise).tile(windows.outputs.shape[2])
        return as_innovations(windows, residual, variance)


def as_innovations(windows: Windows, residual: Tensor, variance: Tensor) -> Tensor:
    """Return what a call of `Innovations` does, from `residual` and `variance` [points, rows, cells]."""
    # Under proportional noise, observing 0 where the model gives 0 is certain.
    ignored = windows.outputs.flatten(2).isnan() | ((variance == 0) & (residual == 0))
    both = torch.stack([residual, (2 * math.pi * variance).log()]).masked_fill(ignored, 0.0)
    return both.permute(2, 0, 1, 3).flatten(2)


def precision(log_variance: Tensor) -> Tensor:
    """Return 1/v for s = ln(2πv)."""
    return 2 * math.pi * (-log_variance).exp()


def deviance(innovations: Tensor) -> Tensor:
    """Return [rows]: −2 ln L given the locals, from `innovations` [rows, 2, cells]. A failure is infinite."""
    residual, log_variance = innovations.unbind(1)
    total = (log_variance + residual.square() * precision(log_variance)).sum(1)
    return total.where(total.isfinite(), math.inf)
