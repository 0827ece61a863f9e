"""Models whose initial state comes from a recurrent network that reads the warm-up."""

from typing import Any

import torch
from torch import Tensor, nn

from nnode import ode
from nnode.nn import build_field
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, LatentODE, Recurrent
from nnode.tasks.dynamics.systems.base import BlackBox, Field, Weights, affine, hidden_names, network, shared
from nnode.tasks.dynamics.windows import Windows


class GRUField(nn.Module):
    """The gated recurrent unit of Cho et al. (2014), as the change that it makes to its state."""

    def __init__(self, size: int, inputs: int) -> None:
        super().__init__()
        self.size = size
        self.gates, self.candidate = nn.Linear(size + inputs, 2 * size), nn.Linear(size + inputs, size)

    def field(self, w: Weights) -> Field:
        """Return the map from [rows, size + inputs] to the change of the state, [rows, size]."""
        gates, candidate, size = affine(self.gates, w), affine(self.candidate, w), self.size

        def change(z: Tensor) -> Tensor:
            opened, h = torch.sigmoid(gates(z)), z[:, :size]
            reset = opened[:, size:] * h
            seen = torch.cat([reset, z[:, size:]], 1) if z.shape[1] > size else reset
            return opened[:, :size] * (torch.tanh(candidate(seen)) - h)

        return change


class EncodedSystem(BlackBox):
    """A system with a GRU encoder for its start, and an affine map from its state to the outputs.

    The encoder gives `moments` numbers for each state: 1 for a value, or 2 for a mean and a log deviation.
    """

    def __init__(
        self, data: Data, scales: Scales, model: Recurrent | LatentODE, options: dict[str, Any], moments: int
    ) -> None:
        assert model.states and model.width
        super().__init__(data, scales, hidden_names(model.states), options)
        read = 2 * len(data.outputs) + len(scales.ranges) + len(data.impulses) + 2
        self.encoder = GRUField(model.width, read)
        self.summary = nn.Linear(model.width, moments * self.size)
        self.readout = nn.Linear(self.size, len(data.outputs))
        if self.gains is not None:
            nn.init.normal_(self.gains, std=0.3)

    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """Return [rows, outputs] in the user's units, from the states `x` [rows, states]."""
        return self.unscaled(affine(self.readout, w)(x))

    def encode(self, warmup: Windows) -> Tensor:
        """Return [windows, moments · states]. It reads the warm-up backwards, to end at the first point."""
        scales, time, like = self.scales, warmup.time, warmup.given
        outputs = warmup.outputs.nanmean(2) - self.constant(scales.outputs.mean)
        gap = torch.diff(time, dim=0, append=time[-1:])
        columns = [
            outputs / self.constant(scales.outputs.scale),
            ~outputs.isnan(),
            (warmup.given - self.constant(scales.given.mean)) / self.constant(scales.given.scale),
            warmup.doses / self.constant(scales.doses),
            (gap / scales.gap)[..., None],
            ((time - time[:1]) / max(scales.time, scales.gap * self.data.warmup / 2))[..., None],
            warmup.inside[..., None],
        ]
        rows = torch.cat([column.to(like) for column in columns], 2).nan_to_num(0.0).flip(0)
        steps = torch.arange(len(rows) + 1).to(like)
        change = self.encoder.field(shared)
        # Euler steps of size 1 are the GRU's recurrence. The last column of u is 0 in the padding.
        summary = ode.solve(
            lambda _, h, u: u[:, -1:] * change(torch.cat([h, u[:, :-1]], 1)),
            like.new_zeros(len(warmup), self.encoder.size),
            steps[[0, -1]],
            method="euler",
            inputs=ode.Signal(steps, torch.cat([rows, rows[-1:]]), "hold"),
        ).ys[-1]
        return self.summary(summary)


class RecurrentSystem(EncodedSystem):
    """`model.kind: rnn`: a GRU, a plain recurrent cell, or a continuous-time recurrent network."""

    def __init__(self, data: Data, scales: Scales, model: Recurrent) -> None:
        self.discrete = model.cell != "continuous"
        super().__init__(
            data, scales, model, {"method": "euler"} if self.discrete else model.solver.options(), 1
        )
        self.cell = GRUField(self.size, self.feature_count) if model.cell == "gru" else None
        self.linear = None if self.cell else nn.Linear(self.size + self.feature_count, self.size)
        self.log_time = None if self.discrete else nn.Parameter(torch.linspace(-0.5, 1.5, self.size))
        if self.linear and self.discrete:
            # Near the identity, the state outlasts the many rows that a slow system needs.
            step_size = min(scales.gap / scales.time, 1.0)
            self.linear.weight.data.mul_(step_size).diagonal().add_(1 - step_size / 2)
            self.linear.bias.data.zero_()

    def field(self, w: Weights) -> Field:
        """Return the state's change per row, or its rate if continuous. `w(p)` replaces each parameter p."""
        if self.cell:
            return self.cell.field(w)
        assert self.linear
        linear, size = affine(self.linear, w), self.size
        if self.log_time is None:
            return lambda z: torch.tanh(linear(z)) - z[:, :size]
        rate, driven = torch.exp(-w(self.log_time)), self.feature_count > 0

        def velocity(z: Tensor) -> Tensor:
            active = torch.tanh(z[:, :size])
            return linear(torch.cat([active, z[:, size:]], 1) if driven else active) - rate * z[:, :size]

        return velocity


class LatentSystem(EncodedSystem):
    """The latent ODE of Chen et al. (2018). The encoder gives the means, then the log deviations."""

    def __init__(self, data: Data, scales: Scales, model: LatentODE) -> None:
        super().__init__(data, scales, model, model.solver.options(), 2)
        self.network = build_field(model, self.size + self.feature_count, self.size)
        self.summary.bias.data[self.size :] = -3.0

    def field(self, w: Weights) -> Field:
        """Return the vector field, with each parameter p replaced by `w(p)`."""
        return network(self.network, w)
