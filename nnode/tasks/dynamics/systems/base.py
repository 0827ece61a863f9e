"""What every kind of model gives to simulation and fitting."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.nn import MLP
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data
from nnode.tasks.dynamics.windows import Windows

Weights = Callable[[Tensor], Tensor]
"""Gives the value to use for a parameter: `shared`, or the `nnode.leastsq.RowCopies` of a Jacobian."""
Map = Callable[[Tensor], Tensor]
Field = Callable[[Tensor], Tensor]
"""Maps [rows, states + features] to the rate of the state in scaled time, [rows, states]."""


def shared(parameter: Tensor) -> Tensor:
    """The `Weights` with which all rows share each parameter."""
    return parameter


def affine(layer: nn.Linear, w: Weights) -> Map:
    """Return the layer's map, with weights that `w` may give for each row."""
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
    """Return the network's map, with weights that `w` may give for each row."""
    layers = [(affine(layer, w), activation) for layer, activation in mlp.pairs()]

    def apply(x: Tensor) -> Tensor:
        for layer, activation in layers:
            x = activation(layer(x))
        return x

    return apply


def zero_initialise(mlp: MLP) -> None:
    """Draw new hidden layers, and zero the last so that the network's output starts at zero."""
    *hidden, last = (layer for layer, _ in mlp.pairs())
    for layer in hidden:
        layer.reset_parameters()
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)


class System(nn.Module, ABC):
    """A model on a scaled state, and on time in units of `scales.time`. Data are in the user's units.

    The *features* are what the field reads beside the state: the inputs, the covariates, and perhaps the time
    to the next row and the time. A *node* is the fitted initial state of one window of a record.

    Args:
        data: Names the columns.
        scales: The sizes of the training data.
        names: The names of the states.
        options: Keyword arguments of `nnode.solve`.
    """

    discrete = False
    """Whether the field is the change from one row to the next, whatever time lies between."""
    stochastic = False
    """Whether the system has process noise."""
    has_jumps = False
    """Whether the field can jump at a time that the weights decide. Autograd misses how that time moves."""
    time_dependent = False
    """Whether the last feature is the time."""
    steps_per_time_scale = 30
    """The solver's steps per time scale beyond which a training solve fails, so bad weights cost little."""
    centre: Tensor
    """[states]: the typical start of a training record, and the prior mean of a new record's."""
    noise: Tensor
    """The root mean squared residual that training left."""
    holds: Tensor
    """Whether the inputs keep their value until the next row, and are not interpolated linearly."""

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
        """Return `values` as a tensor of the system's dtype, on its device."""
        return torch.tensor(values, dtype=self.centre.dtype, device=self.centre.device)

    @property
    def fully_observed(self) -> bool:
        """Whether every state is an output."""
        return len(self.measured) == self.size

    @property
    def start_is_known(self) -> bool:
        """Whether formulas give the whole state at a record's first row, so that it needs no warm-up."""
        return False

    @property
    def feature_count(self) -> int:
        """The number of features."""
        return len(self.scales.ranges) + self.time_dependent + (self.discrete and not self.scales.regular)

    def features(self, given: Tensor, time: Tensor, gap: Tensor) -> Tensor:
        """Return [..., features] from the inputs and covariates, the time [...] and the next `gap` [...]."""
        scales = self.scales
        columns = [(given - self.constant(scales.given.mean)) / self.constant(scales.given.scale)]
        if self.discrete and not scales.regular:
            columns.append((gap / scales.gap - 1).to(given)[..., None])
        if self.time_dependent:
            columns.append(((time - scales.span[0]) / (scales.span[1] - scales.span[0])).to(given)[..., None])
        return torch.cat(columns, -1)

    @property
    def time_feature_rate(self) -> float:
        """How much the time feature grows in a unit of scaled time."""
        return self.scales.time / (self.scales.span[1] - self.scales.span[0])

    @abstractmethod
    def field(self, w: Weights) -> Field:
        """Return the vector field, with each parameter p replaced by `w(p)`."""

    def diffusion(self, w: Weights) -> Field:
        """Return the factor on each state's Brownian motion. Only a `stochastic` system has one."""
        raise NotImplementedError

    @abstractmethod
    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """Return [rows, outputs] in the user's units, from states `x` [rows, states] and their features."""

    @abstractmethod
    def jump(self, w: Weights, doses: Tensor) -> Tensor:
        """Return [..., states]: what `doses` [..., impulses] add to the state."""

    def start(self, w: Weights, nodes: Tensor, features: Tensor, at_origin: Tensor) -> Tensor:
        """Return [windows, states]: the state at each window's first point, before any dose.

        It is `nodes` [windows, states]. A subclass replaces the entries that have a `model.initial` formula,
        in the windows that begin their experiment, which `at_origin` [windows, 1] marks. `features`
        [windows, features] are those at the first point.
        """
        return nodes

    def fitted_entries(self, windows: Windows) -> Tensor:
        """Return a mask [windows, states] of the fitted entries of the nodes, which no formula gives."""
        return windows.at_origin.new_ones(len(windows), self.size)

    def prior_strength(self, parameter: Tensor) -> float:
        """Return 1 over a parameter's prior standard deviation at a penalty of 1, or 0 for no prior."""
        return float(id(parameter) in map(id, self.penalised()))

    def penalised(self) -> list[Tensor]:
        """Return the parameters that `model.penalty` draws towards zero."""
        return []

    def units(self) -> tuple[Tensor, Tensor]:
        """Return the offset and the factor, each [states], that take a scaled state to the user's units."""
        offset, factor = torch.zeros_like(self.centre), torch.ones_like(self.centre)
        for state, output in self.measured.items():
            offset[state], factor[state] = self.scales.outputs.mean[output], self.scales.outputs.scale[output]
        return offset, factor

    def states_from(self, outputs: Tensor) -> Tensor:
        """Return [rows, states]: `outputs` [rows, outputs], scaled, for measured states; else `centre`."""
        offset, factor = self.units()
        states = self.centre.repeat(len(outputs), 1)
        for state, output in self.measured.items():
            states[:, state] = (outputs[:, output] - offset[state]) / factor[state]
        return torch.where(states.isnan(), self.centre, states)

    def observed_states(self, records: Records) -> Tensor:
        """Return [points, states]: `states_from` the outputs at every point, missing ones interpolated."""
        scaler = self.scales.outputs
        return self.states_from(self.constant(scaler.inverse(records.interpolated_outputs(scaler))))


class BlackBox(System):
    """A system without equations. The effect of a dose is learned too, as `gains` [states, impulses]."""

    def __init__(self, data: Data, scales: Scales, names: list[str], options: dict[str, Any]) -> None:
        super().__init__(data, scales, names, options)
        self.gains = nn.Parameter(torch.zeros(self.size, len(data.impulses))) if data.impulses else None

    def jump(self, w: Weights, doses: Tensor) -> Tensor:
        """Return [..., states]: what `doses` [..., impulses] add to the state."""
        assert self.gains is not None
        return (w(self.gains) * (doses / self.constant(self.scales.doses))[..., None, :]).sum(-1)

    def unscaled(self, outputs: Tensor) -> Tensor:
        """Convert standardised outputs [rows, outputs] to the user's units."""
        return outputs * self.constant(self.scales.outputs.scale) + self.constant(self.scales.outputs.mean)


def hidden_names(count: int, first: int = 0) -> list[str]:
    """Return "state 1", "state 2" and so on up to `count`, without the `first` ones."""
    return [f"state {number + 1}" for number in range(first, count)]
