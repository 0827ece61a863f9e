"""The network from coordinates to unknowns, with its input features and output scale."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from nnode.nn import Activation, build_map
from nnode.tasks.pde import jets
from nnode.tasks.pde.forward_mode import supports_forward_mode
from nnode.tasks.pde.jets import Indices, JetTape
from nnode.tasks.pde.settings import Custom, Model
from nnode.tasks.pde.variables import Variables

SINE = Activation("sine")
FIRST_GAIN = 0.4
"""Multiplies the first layer's weights along an axis, for each length scale in half of the domain.

A solution with many oscillations then starts from features of about its own frequency.
"""
LEAST_GAIN = 0.5
"""The least such multiplier, so that a slowly varying solution still gets nonlinear features."""
LAST_GAIN = 0.1
"""Multiplies the last layer, so that training starts near the offset, where log(u) or √u is finite."""


class Network(nn.Module):
    """A map from coordinates [points, coordinates] to `offset + scale * body(features)`, [points, outputs].

    The features are the coordinates mapped to [−1, 1], and sines and cosines of them. A periodic coordinate
    enters only through those, so the network is exactly periodic in it.

    Args:
        settings: the `model` section, from which the body is built.
        variables: the coordinates, with their ranges and periodicity.
        outputs: the number of unknowns.
    """

    low: Tensor
    """The lower end of each coordinate. Callers also read the network's dtype and device from it."""
    radius: Tensor
    """Half of each coordinate's range."""
    waves: Tensor
    """The wave vectors of the sinusoidal features, once for the sines and once for the cosines."""
    phases: Tensor
    """0 for a sine, and π/2 for a cosine."""
    offset: Tensor
    scale: Tensor

    def __init__(self, settings: Model, variables: Variables, outputs: int) -> None:
        super().__init__()
        self.non_periodic = [axis for axis in range(len(variables.axes)) if axis not in variables.periodic]
        waves = _wave_vectors(settings, variables)
        self.register_buffer("low", variables.low.clone())
        self.register_buffer("radius", (variables.high - variables.low) / 2)
        self.register_buffer("waves", waves.repeat(2, 1))
        self.register_buffer("phases", waves.new_tensor([0, math.pi / 2]).repeat_interleave(len(waves)))
        self.register_buffer("offset", waves.new_zeros(outputs))
        self.register_buffer("scale", waves.new_ones(outputs))
        self.body = build_map(settings, len(self.non_periodic) + len(self.waves), outputs)
        self.supports_jets = jets.supports_jets(self.body)
        self.is_custom = isinstance(settings, Custom)

    @cached_property
    def has_jacobian(self) -> bool:
        """Whether each point's gradient in the weights can be had, which Levenberg-Marquardt needs."""
        return self.supports_jets or supports_forward_mode(
            self, torch.stack([self.low, self.low + self.radius])
        )

    @torch.no_grad()
    def initialise(self, offset: list[float], scale: list[float], lengths: Tensor) -> None:
        """Set the output scaling, and draw the weights. A custom body keeps its own weights.

        Args:
            offset: each unknown's typical value.
            scale: how far each unknown varies about that.
            lengths: the solution's length scale along each coordinate, [coordinates].
        """
        self.offset.copy_(self.offset.new_tensor(offset))
        self.scale.copy_(self.scale.new_tensor(scale))
        if self.is_custom:
            return
        layers = [module for module in self.body.modules() if isinstance(module, nn.Linear)]
        for layer in layers:
            layer.weight.normal_(0, layer.in_features**-0.5)
        first, gains = layers[0], (FIRST_GAIN * self.radius / lengths).clamp(min=LEAST_GAIN)
        if first.in_features == len(self.non_periodic) + len(self.waves):
            first.weight[:, : len(self.non_periodic)] *= gains[self.non_periodic]
            # Each unit's pre-activation is then zero somewhere in the domain, so that none is saturated.
            first.bias.uniform_(-1, 1).mul_(first.weight.norm(dim=1))
        for parameter in layers[-1].parameters():
            parameter.mul_(LAST_GAIN)

    def forward(self, points: Tensor) -> Tensor:
        x = (points - self.low) / self.radius - 1
        features = torch.cat([x[:, self.non_periodic], torch.sin(x @ self.waves.T + self.phases)], dim=1)
        return self.offset + self.scale * self.body(features)

    def jet(self, points: Tensor, indices: Indices) -> Tensor:
        """Return the derivatives `indices` of the outputs, as [derivatives, points, unknowns].

        Each index lists the coordinates of one partial derivative, so (0, 0) is ∂²/∂x₀². The first is (), the
        value itself, and the others follow by rising order.
        """
        if len(indices) == 1:
            return self(points)[None]
        # One backward pass gives a whole gradient, which in many dimensions beats carrying each derivative.
        reverse_mode_is_cheaper = len(indices[-1]) == 1 and len(indices) > 3 * len(self.scale) + 1
        if self.supports_jets and not reverse_mode_is_cheaper:
            return self.propagate_jet(points, JetTape(indices))
        tracked = torch.is_grad_enabled()
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            jet = jets.by_autograd(self(points), points, indices)
        return jet if tracked else jet.detach()

    def propagate_jet(self, points: Tensor, tape: JetTape) -> Tensor:
        """Return the jet of `tape.indices` by a forward pass that `tape` records. Needs `supports_jets`."""
        x = points.new_zeros(len(tape.indices), *points.shape)
        x[0] = (points - self.low) / self.radius - 1
        for position, index in enumerate(tape.indices):
            if len(index) == 1:
                x[position, :, index[0]] = 1 / self.radius[index[0]]
        if len(self.waves):
            angles = jets.add_constant(x @ self.waves.T, self.phases)
            x = torch.cat([x[..., self.non_periodic], jets.activate(SINE, angles, tape.indices)], 2)
        return jets.add_constant(self.scale * tape.on_jets(self.body)(x), self.offset)


def _wave_vectors(settings: Model, variables: Variables) -> Tensor:
    """Return [waves, coordinates]: a wave for each periodic coordinate, then the random Fourier features."""
    count, periodic = len(variables.axes), list(variables.periodic)
    waves = torch.eye(count, dtype=torch.float64)[periodic]
    if fourier := settings.fourier:
        if isinstance(fourier.scale, dict):
            given = {
                variables.axis(name, "model.fourier.scale"): size for name, size in fourier.scale.items()
            }
            spread = [given.get(axis, 0.0) for axis in range(count)]
        else:
            spread = [fourier.scale * (axis not in variables.family) for axis in variables.axes]
        random_vectors = torch.randn(fourier.features, count, dtype=torch.float64) * waves.new_tensor(spread)
        random_vectors[:, periodic] = random_vectors[:, periodic].round()
        waves = torch.cat([waves, random_vectors])
    return math.pi * waves
