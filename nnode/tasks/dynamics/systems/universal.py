"""Universal systems: algebraic fields that approximate any trajectory, given enough states."""

import torch
from torch import Tensor, nn

from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, Universal
from nnode.tasks.dynamics.systems.base import Field, Weights, affine, hidden_names
from nnode.tasks.dynamics.systems.statespace import StartsLinear, set_affine

LOG_SCALE = 0.2
"""A positive state is z = exp(LOG_SCALE·x). It starts near 1, where the field is nearly linear."""


class Algebraic(StartsLinear):
    """A field without a network, whose outputs are an affine map of its states."""

    def __init__(self, data: Data, scales: Scales, model: Universal) -> None:
        assert model.states
        super().__init__(data, scales, hidden_names(model.states), model.solver.options())
        self.linear = nn.Linear(self.size + self.feature_count, self.size)
        self.readout = nn.Linear(self.size, len(data.outputs))

    @staticmethod
    def deviation(x: Tensor) -> Tensor:
        """Return (z − 1)/LOG_SCALE, which is affine in the positive state z, and is x to first order."""
        return (torch.exp(LOG_SCALE * x) - 1) / LOG_SCALE

    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """Return [rows, outputs] in the user's units, from the states `x` [rows, states]."""
        return self.unscaled(affine(self.readout, w)(self.deviation(x)))

    def set_linear_field(self, matrix: Tensor) -> None:
        """Make the field `matrix @ (x, features, 1)` to first order, and the outputs the first states."""
        set_affine(self.linear, matrix)
        nn.init.eye_(self.readout.weight)
        nn.init.zeros_(self.readout.bias)


class LotkaVolterra(Algebraic):
    """z' = z·(λ + Az + Bu), integrated in log z."""

    def field(self, w: Weights) -> Field:
        """Return the vector field of the scaled log z, with each parameter p replaced by `w(p)`."""
        rate, size, deviation = affine(self.linear, w), self.size, self.deviation
        if not self.feature_count:
            return lambda inputs: rate(deviation(inputs))
        return lambda inputs: rate(torch.cat([deviation(inputs[:, :size]), inputs[:, size:]], 1))


class Riccati(Algebraic):
    """zᵢ' = vᵀQᵢv with v = (z, u, 1). Each product of two entries has one coefficient."""

    def __init__(self, data: Data, scales: Scales, model: Universal) -> None:
        super().__init__(data, scales, model)
        count = self.size + self.feature_count
        self.quadratic = nn.Linear(count * (count + 1) // 2, self.size)

    @staticmethod
    def deviation(x: Tensor) -> Tensor:
        """Return x itself, since this state need not be positive."""
        return x

    def field(self, w: Weights) -> Field:
        """Return the vector field, with each parameter p replaced by `w(p)`."""
        linear, quadratic, count = affine(self.linear, w), affine(self.quadratic, w), self.linear.in_features
        return lambda inputs: (
            linear(inputs)
            + quadratic(torch.cat([inputs[:, j:] * inputs[:, j : j + 1] for j in range(count)], 1))
        )

    def penalised(self) -> list[Tensor]:
        """Return the parameters that `model.penalty` draws towards zero: the quadratic coefficients."""
        return list(self.quadratic.parameters())

    def set_linear_field(self, matrix: Tensor) -> None:
        """Make the field `matrix @ (x, features, 1)`, by zeroing the quadratic coefficients."""
        super().set_linear_field(matrix)
        for parameter in self.quadratic.parameters():
            parameter.zero_()


class SSystem(Algebraic):
    """zᵢ' = αᵢΠzⱼ^gᵢⱼ − βᵢΠzⱼ^hᵢⱼ, integrated in log z. An input u enters as a power of exp(u)."""

    def __init__(self, data: Data, scales: Scales, model: Universal) -> None:
        super().__init__(data, scales, model)
        self.decay = nn.Linear(self.size + self.feature_count, self.size)

    def field(self, w: Weights) -> Field:
        """Return the vector field of the scaled log z, with each parameter p replaced by `w(p)`."""
        growth, decay = affine(self.linear, w), affine(self.decay, w)
        return lambda inputs: (
            (torch.exp(LOG_SCALE * growth(inputs)) - torch.exp(LOG_SCALE * decay(inputs))) / LOG_SCALE
        )

    def set_linear_field(self, matrix: Tensor) -> None:
        """Make the field `matrix @ (x, features, 1)` to first order. Growth and decay each give half."""
        super().set_linear_field(matrix / 2)
        set_affine(self.decay, -matrix / 2)


UNIVERSAL: dict[str, type[Algebraic]] = {
    "lotka_volterra": LotkaVolterra,
    "riccati": Riccati,
    "s_system": SSystem,
}
