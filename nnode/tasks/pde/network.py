"""The network from coordinates to unknowns, with its input features and output scale."""

import math

import torch
from torch import Tensor, nn

from nnode.nn import Activation, build_map
from nnode.tasks.pde import jets
from nnode.tasks.pde.jets import Indices, Tape
from nnode.tasks.pde.settings import Custom, Model
from nnode.tasks.pde.space import Space

SINE = Activation("sine")
FIRST_GAIN, LEAST_GAIN = 0.4, 0.5
"""The first layer's frequencies along an axis, for each radian that the solution is expected to turn."""
LAST_GAIN = 0.1
"""Training starts near the offset, where the equation is most likely to be defined."""


class Network(nn.Module):
    """Coordinates are mapped to [−1, 1]. A periodic one enters only by its sine and cosine."""

    low: Tensor
    radius: Tensor
    waves: Tensor
    phases: Tensor
    offset: Tensor
    scale: Tensor

    def __init__(self, settings: Model, space: Space, outputs: int) -> None:
        super().__init__()
        self.plain = [axis for axis in range(len(space.axes)) if axis not in space.periodic]
        waves = _waves(settings, space)
        self.register_buffer("low", space.low.clone())
        self.register_buffer("radius", (space.high - space.low) / 2)
        self.register_buffer("waves", waves.repeat(2, 1))
        self.register_buffer("phases", waves.new_tensor([0, math.pi / 2]).repeat_interleave(len(waves)))
        self.register_buffer("offset", waves.new_zeros(outputs))
        self.register_buffer("scale", waves.new_ones(outputs))
        self.body = build_map(settings, len(self.plain) + len(self.waves), outputs)
        self.carries_jets = jets.carries(self.body)
        self.is_custom = isinstance(settings, Custom)

    @torch.no_grad()
    def start(self, offset: list[float], scale: list[float], lengths: Tensor) -> None:
        """Initialise for unknowns of these sizes that vary over these lengths."""
        self.offset.copy_(self.offset.new_tensor(offset))
        self.scale.copy_(self.scale.new_tensor(scale))
        if self.is_custom:
            return
        layers = [module for module in self.body.modules() if isinstance(module, nn.Linear)]
        for layer in layers:
            layer.weight.normal_(0, layer.in_features**-0.5)
        first, gains = layers[0], (FIRST_GAIN * self.radius / lengths).clamp(min=LEAST_GAIN)
        if first.in_features == len(self.plain) + len(self.waves):
            first.weight[:, : len(self.plain)] *= gains[self.plain]
            # Each unit then turns somewhere within the domain.
            first.bias.uniform_(-1, 1).mul_(first.weight.norm(dim=1))
        for parameter in layers[-1].parameters():
            parameter.mul_(LAST_GAIN)

    def forward(self, points: Tensor) -> Tensor:
        x = (points - self.low) / self.radius - 1
        features = torch.cat([x[:, self.plain], torch.sin(x @ self.waves.T + self.phases)], dim=1)
        return self.offset + self.scale * self.body(features)

    def jet(self, points: Tensor, indices: Indices) -> Tensor:
        """[derivatives, points, unknowns]"""
        if len(indices) == 1:
            return self(points)[None]
        # One backward pass gives a whole gradient, which in many dimensions beats carrying each slope.
        long_gradient = len(indices[-1]) == 1 and len(indices) > 3 * len(self.scale) + 1
        if self.carries_jets and not long_gradient:
            return self.push(points, Tape(indices))
        tracked = torch.is_grad_enabled()
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            jet = jets.by_autograd(self(points), points, indices)
        return jet if tracked else jet.detach()

    def push(self, points: Tensor, tape: Tape) -> Tensor:
        """The jet by a forward pass, recorded on `tape`."""
        x = points.new_zeros(len(tape.indices), *points.shape)
        x[0] = (points - self.low) / self.radius - 1
        for place, index in enumerate(tape.indices):
            if len(index) == 1:
                x[place, :, index[0]] = 1 / self.radius[index[0]]
        if len(self.waves):
            x = torch.cat(
                [x[..., self.plain], jets.activate(SINE, x @ self.waves.T, tape.indices, self.phases)], 2
            )
        return jets.activate(jets.IDENTITY, self.scale * tape.push(self.body, x), tape.indices, self.offset)


def _waves(settings: Model, space: Space) -> Tensor:
    """Wave vectors [waves, axes] on [−1, 1]: one for each periodic axis, then the Fourier features."""
    count, periodic = len(space.axes), list(space.periodic)
    waves = torch.eye(count, dtype=torch.float64)[periodic]
    if fourier := settings.fourier:
        if isinstance(fourier.scale, dict):
            given = {space.axis(name, "model.fourier.scale"): size for name, size in fourier.scale.items()}
            spread = [given.get(axis, 0.0) for axis in range(count)]
        else:
            spread = [fourier.scale * (axis not in space.family) for axis in space.axes]
        random = torch.randn(fourier.features, count, dtype=torch.float64) * waves.new_tensor(spread)
        random[:, periodic] = random[:, periodic].round()
        waves = torch.cat([waves, random])
    return math.pi * waves
