"""What every kind of model gives to simulation and fitting."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.nn import MLP
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data
from nnode.tasks.dynamics.windows import Windows

Weights = Callable[[Tensor], Tensor]
"""Gives the value to use for a parameter: itself, or a copy for each row along a new first axis."""
Map = Callable[[Tensor], Tensor]
Field = Callable[[Tensor], Tensor]
"""From the state and the features, side by side, to the rate of the state."""


def shared(parameter: Tensor) -> Tensor:
    return parameter


def affine(layer: nn.Linear, w: Weights) -> Map:
    weight, bias = w(layer.weight), w(layer.bias)
    if weight.ndim == 2:
        return lambda x: F.linear(x, weight, bias)
    # A matrix for each row, written in elementwise operations so that the field still fuses.
    if layer.in_features <= layer.out_features:
        columns = weight.unbind(2)
        return lambda x: sum((column * x[:, j : j + 1] for j, column in enumerate(columns)), bias)
    rows = weight.unbind(1)
    return lambda x: torch.cat([(row * x).sum(1, keepdim=True) for row in rows], 1) + bias


def network(mlp: MLP, w: Weights) -> Map:
    layers = [(affine(layer, w), activation) for layer, activation in mlp.pairs()]

    def apply(x: Tensor) -> Tensor:
        for layer, activation in layers:
            x = activation(layer(x))
        return x

    return apply


def silence(mlp: MLP) -> None:
    """Draw new hidden layers, and zero the last so that the network starts by adding nothing."""
    *hidden, last = (layer for layer, _ in mlp.pairs())
    for layer in hidden:
        layer.reset_parameters()
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)


class System(nn.Module, ABC):
    """A model on a scaled state and a scaled time. Inputs and outputs are in the user's units."""

    discrete = False
    """Whether the field is the change from one row to the next, whatever time lies between."""
    timed = False
    """Whether the last feature is the time."""
    effort = 30
    """The solver steps between two rows, for each unit of scaled time, beyond which a trial fails."""
    centre: Tensor
    """The state from which the estimate of a new record's start sets out."""
    noise: Tensor
    """The scaled error that training left."""
    holds: Tensor
    """Whether the inputs keep their value until the next row, and do not run on a line to it."""

    def __init__(self, data: Data, scales: Scales, names: list[str], options: dict[str, Any]) -> None:
        super().__init__()
        self.data, self.scales, self.names, self.options = data, scales, names, options
        self.size = len(names)
        self.measured: dict[int, int] = {}
        """For each state that is an output, that output's position."""
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("noise", torch.ones(()))
        self.register_buffer("holds", torch.tensor(data.interpolation == "hold"))

    def constant(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=self.centre.dtype, device=self.centre.device)

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.scales.ranges) + self.timed + (self.discrete and not self.scales.regular)

    def features(self, given: Tensor, time: Tensor, gap: Tensor) -> Tensor:
        """What the field reads beside the state, from the inputs, the time and the time to the next row."""
        scales = self.scales
        columns = [(given - self.constant(scales.given.mean)) / self.constant(scales.given.scale)]
        if self.discrete and not scales.regular:
            columns.append((gap / scales.gap - 1).to(given)[..., None])
        if self.timed:
            columns.append(((time - scales.span[0]) / (scales.span[1] - scales.span[0])).to(given)[..., None])
        return torch.cat(columns, -1)

    @property
    def clock_rate(self) -> float:
        """How much the time feature grows in a unit of scaled time."""
        return self.scales.time / (self.scales.span[1] - self.scales.span[0])

    @abstractmethod
    def field(self, w: Weights) -> Field: ...

    @abstractmethod
    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """The outputs of rows of states."""

    @abstractmethod
    def jump(self, w: Weights, doses: Tensor) -> Tensor:
        """What rows of doses add to the state."""

    def start(self, w: Weights, nodes: Tensor, features: Tensor, fresh: Tensor) -> Tensor:
        """The state before any dose at a window's first row, given its fitted part."""
        return nodes

    def free(self, windows: Windows) -> Tensor:
        """[windows, states]: which entries of the nodes `start` reads."""
        return windows.fresh.new_ones(len(windows), self.size)

    def penalised(self) -> list[Tensor]:
        """The parameters that are held near zero."""
        return []

    def units(self) -> tuple[Tensor, Tensor]:
        """The offset and the factor that take a state to the user's units."""
        offset, factor = torch.zeros_like(self.centre), torch.ones_like(self.centre)
        for state, output in self.measured.items():
            offset[state], factor[state] = self.scales.outputs.mean[output], self.scales.outputs.scale[output]
        return offset, factor

    def guess(self, outputs: Tensor) -> Tensor:
        """States that agree with rows of outputs where they can, and are `centre` elsewhere."""
        offset, factor = self.units()
        states = self.centre.repeat(len(outputs), 1)
        for state, output in self.measured.items():
            states[:, state] = (outputs[:, output] - offset[state]) / factor[state]
        return torch.where(states.isnan(), self.centre, states)


class BlackBox(System):
    """A system that knows nothing of the physics: what a dose does is learned too."""

    def __init__(self, data: Data, scales: Scales, names: list[str], options: dict[str, Any]) -> None:
        super().__init__(data, scales, names, options)
        self.gains = nn.Parameter(torch.zeros(self.size, len(data.impulses))) if data.impulses else None

    def jump(self, w: Weights, doses: Tensor) -> Tensor:
        assert self.gains is not None
        return (w(self.gains) * (doses / self.constant(self.scales.doses))[..., None, :]).sum(-1)

    def unscaled(self, outputs: Tensor) -> Tensor:
        return outputs * self.constant(self.scales.outputs.scale) + self.constant(self.scales.outputs.mean)


def hidden_names(count: int, first: int = 0) -> list[str]:
    return [f"state {number + 1}" for number in range(first, count)]
