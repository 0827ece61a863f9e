"""Black boxes that start from a fitted linear model: x' = Ax + Bu + c, and a network beside it."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.nn import build_field
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, NeuralODE, NeuralSDE, ResNet, Stepper
from nnode.tasks.dynamics.systems.base import (
    BlackBox,
    Field,
    Weights,
    affine,
    hidden_names,
    network,
    zero_initialise,
)

KNOT_RANGE, KNOT_SLOPE = 1.6, 4.0
"""In standard deviations of an input: how far the knots reach, and the reciprocal of the width of a bend."""
POLYNOMIAL_MARGIN = 0.25
"""The part of a measured state's training range by which the polynomial extrapolates at either end."""
POLYNOMIAL_PRIOR = 10.0
"""How many times narrower the polynomial's prior is beside a network, if it is also tried alone. Where
either could follow the data, the network should, since it extrapolates more gently."""


class StartsLinear(BlackBox):
    """A system that can be initialised as a copy of a linear one."""

    @abstractmethod
    def set_linear_field(self, matrix: Tensor) -> None:
        """Make the field `matrix @ (x, features, 1)` near the origin, with the outputs as first states."""

    def initialise_from(self, linear: Linear) -> None:
        """Make this system equal to the fitted model `linear`, which may have fewer states.

        Each extra state is a low-pass filter, with a random rate, of a random linear combination of the
        states of `linear`. It does not act on those yet, so it leaves the outputs unchanged.
        """
        # The features are the inputs and covariates, which `linear` has too, and then any time or gap.
        order, size, given = linear.size, self.size, len(self.scales.ranges)
        matrix = self.centre.new_zeros(size, size + self.feature_count + 1)
        rates = torch.empty(size - order).uniform_(-1, 1).exp().to(matrix)
        mixture = torch.randn(size - order, order).to(matrix) / order**0.5
        matrix[order:, :order], matrix[order:, order:size] = rates[:, None] * mixture, -rates.diag()
        matrix[:order, :order] = linear.linear.weight[:, :order]
        matrix[:order, size : size + given] = linear.linear.weight[:, order:]
        matrix[:order, -1] = linear.linear.bias
        self.set_linear_field(matrix)
        self.noise.copy_(linear.noise)
        # The gains say how much of each dose goes into each state.
        if self.gains is not None and linear.gains is not None:
            self.gains.zero_()[:order] = linear.gains


def set_affine(layer: nn.Linear, matrix: Tensor) -> None:
    """Set the layer's weight and bias from `matrix` [outputs, inputs + 1], whose last column is the bias."""
    layer.weight.copy_(matrix[:, :-1])
    layer.bias.copy_(matrix[:, -1])


class Linear(StartsLinear):
    """The linear state-space model. Its first states are the outputs."""

    def __init__(self, data: Data, scales: Scales, size: int, options: dict[str, Any]) -> None:
        outputs = len(data.outputs)
        super().__init__(data, scales, [*data.outputs, *hidden_names(size, outputs)], options)
        self.measured = {output: output for output in range(outputs)}
        self.linear = nn.Linear(size + self.feature_count, size)

    def field(self, w: Weights) -> Field:
        """Return the vector field Ax + Bu + c, with each parameter p replaced by `w(p)`."""
        return affine(self.linear, w)

    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """Return [rows, outputs] in the user's units, from the states `x` [rows, states]."""
        return self.unscaled(x[:, : len(self.measured)])

    def set_linear_field(self, matrix: Tensor) -> None:
        """Make the field `matrix @ (x, features, 1)`."""
        set_affine(self.linear, matrix)


def monomials(x: Tensor, degree: int) -> Tensor:
    """Return [rows, terms]: each product of d columns of `x` over d!, for every d from 2 to `degree`."""
    columns, terms = x.split(1, 1), []
    # Entry j holds the products of the present order whose first factor is column j.
    products = list(columns)
    for order in range(2, degree + 1):
        products = [column / order * torch.cat(products[j:], 1) for j, column in enumerate(columns)]
        terms += products
    return torch.cat(terms, 1)


class Neural(Linear):
    """A Neural ODE, a ResNet or a stepper (a map from row to row), which integrate one field differently.

    The field is the sum of a linear part, a network, and a polynomial in the state. Beyond the training data
    a network goes on as a straight line, whereas a polynomial keeps bending, as many physical laws do.
    """

    def __init__(self, data: Data, scales: Scales, model: NeuralODE | NeuralSDE | ResNet | Stepper) -> None:
        assert model.states
        self.discrete = isinstance(model, Stepper)
        self.time_dependent = not isinstance(model, Stepper) and bool(model.time_dependent)
        options = {"method": "euler"} if isinstance(model, Stepper) else model.solve_options()
        super().__init__(data, scales, model.states, options)
        self.network = build_field(model, self.size + self.feature_count, self.size)
        self.degree = model.degree or 1
        terms = math.comb(self.size + self.degree, self.degree) - self.size - 1
        self.polynomial = nn.Linear(terms, self.size) if terms else None
        outputs = len(data.outputs)
        self.tries_polynomial_alone = bool(terms and model.restarts and self.size == outputs)
        """Whether one attempt leaves the network out. Many laws are polynomials in the measured states."""
        is_clipped = terms and self.size == outputs and not self.stochastic
        self.limits = self._polynomial_limits() if is_clipped else []
        self.sensor = (
            build_field(model, outputs, outputs) if self.size > outputs and not self.stochastic else None
        )
        """With hidden states, each output is a nonlinear map of its state, as when a sensor saturates."""
        direct = model.feedthrough and data.inputs
        self.feedthrough = nn.Parameter(torch.zeros(outputs, len(data.inputs))) if direct else None
        """The D of y = x + Du. It also makes up for inputs that lag, or that bend between the rows."""

    def _polynomial_limits(self) -> list[list[float]]:
        """Return the lower and upper limits, each [states], that the polynomial's arguments are clipped to.

        A few records may suit a polynomial that is not the system's law. Unclipped, it would then take a
        simulation that leaves the data to infinity in a finite time.
        """
        if not self.scales.output_ranges:
            return []
        low, high = self.scales.outputs.transform(np.transpose(self.scales.output_ranges))
        margin = POLYNOMIAL_MARGIN * (high - low)
        return [(low - margin).tolist(), (high + margin).tolist()]

    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """Return [rows, outputs] in the user's units, from the states `x` [rows, states]."""
        seen = x[:, : len(self.measured)]
        seen = seen + network(self.sensor, w)(seen) if self.sensor else seen
        if self.feedthrough is not None:
            seen = seen + (w(self.feedthrough) * features[:, None, : len(self.data.inputs)]).sum(2)
        return self.unscaled(seen)

    def field(self, w: Weights) -> Field:
        """Return linear part + network + any polynomial, with each parameter p replaced by `w(p)`."""
        linear, learned = affine(self.linear, w), network(self.network, w)
        polynomial, size, degree = self.polynomial and affine(self.polynomial, w), self.size, self.degree
        limits = [self.constant(limit) for limit in self.limits]

        def nonlinear(z: Tensor) -> Tensor:
            if not polynomial:
                return learned(z)
            x = z[:, :size].maximum(limits[0]).minimum(limits[1]) if limits else z[:, :size]
            return learned(z) + polynomial(monomials(x, degree))

        # A stepper's change is scaled as a rate is, so one penalty suits every sampling rate.
        step_size = min(self.scales.gap / self.scales.time, 1.0)
        if self.discrete:
            return lambda z: step_size * (linear(z) + nonlinear(z))
        return lambda z: linear(z) + nonlinear(z)

    def initialise_as_splines(self) -> None:
        """Make each unit of the field's first layer read one input, and bend sharply at a knot of its own.

        The knots are spread evenly over the data, so the units form a spline basis in each input. The usual
        random units are nearly linear there. They overfit less, but seldom find a field with several turns.
        """
        for layer, _ in list(self.network.pairs())[:-1][:1]:
            units, inputs = layer.weight.shape
            slopes = KNOT_SLOPE * torch.randn(units).sign().to(layer.weight)
            layer.weight.zero_()[torch.arange(units), torch.arange(units) % inputs] = slopes
            layer.bias.copy_(-slopes * torch.linspace(-KNOT_RANGE, KNOT_RANGE, units).to(slopes))

    def remove_network(self) -> None:
        """Zero the field's network.

        Under an activation that is 0 at 0, such as the default, only its last bias then has a gradient, so it
        stays a constant. Under another it may grow again.
        """
        for weight in self.network.parameters():
            weight.zero_()

    def prior_strength(self, parameter: Tensor) -> float:
        """Return 1 over a parameter's prior standard deviation at a penalty of 1, or 0 for no prior."""
        in_polynomial = self.polynomial and id(parameter) in map(id, self.polynomial.parameters())
        if in_polynomial and self.tries_polynomial_alone and next(self.network.parameters()).any():
            return POLYNOMIAL_PRIOR
        return super().prior_strength(parameter)

    def penalised(self) -> list[Tensor]:
        """Return the parameters that `model.penalty` draws towards zero: those of the nonlinear parts."""
        return [
            one for part in (self.network, self.polynomial, self.sensor) if part for one in part.parameters()
        ]

    def set_linear_field(self, matrix: Tensor) -> None:
        """Make the field `matrix @ (x, features, 1)`, with new networks and every nonlinear part at zero."""
        if self.options["method"] == "euler":
            # The matrix whose Euler step is the linear model's exact step.
            h = self.scales.gap / self.scales.time / self.options.get("steps", 1)
            square = torch.cat([matrix, matrix.new_zeros(self.feature_count + 1, matrix.shape[1])])
            change = torch.linalg.matrix_exp(h * square)[: self.size] - torch.eye(*matrix.shape).to(matrix)
            matrix = change / (min(h, 1.0) if self.discrete else h)
        set_affine(self.linear, matrix)
        zero_initialise(self.network)
        if self.feedthrough is not None:
            self.feedthrough.zero_()
        for parameter in self.polynomial.parameters() if self.polynomial else ():
            parameter.zero_()
        if self.sensor:
            zero_initialise(self.sensor)
