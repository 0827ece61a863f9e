"""Universal systems: algebraic fields that approximate any trajectory, given enough states."""

import torch
from torch import Tensor, nn

from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, Universal
from nnode.tasks.dynamics.systems.base import Field, Weights, affine, hidden_names
from nnode.tasks.dynamics.systems.statespace import Refinement, assign

SWING = 0.2
"""A positive state is z = exp(SWING·x). It then stays near 1 at first, where the field is nearly linear."""


class Algebraic(Refinement):
    def __init__(self, data: Data, scales: Scales, model: Universal) -> None:
        assert model.states
        super().__init__(data, scales, hidden_names(model.states), model.solver.options())
        self.linear = nn.Linear(self.size + self.width, self.size)
        self.readout = nn.Linear(self.size, len(data.outputs))

    @staticmethod
    def level(x: Tensor) -> Tensor:
        """What the read-out sees: (z − 1)/SWING, which is affine in z."""
        return (torch.exp(SWING * x) - 1) / SWING

    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        return self.unscaled(affine(self.readout, w)(self.level(x)))

    def become(self, matrix: Tensor) -> None:
        assign(self.linear, matrix)
        nn.init.eye_(self.readout.weight)
        nn.init.zeros_(self.readout.bias)


class LotkaVolterra(Algebraic):
    """z' = z·(λ + Az + Bu), integrated in log z."""

    def field(self, w: Weights) -> Field:
        rate, size, level = affine(self.linear, w), self.size, self.level
        if not self.width:
            return lambda z: rate(level(z))
        return lambda z: rate(torch.cat([level(z[:, :size]), z[:, size:]], 1))


class Riccati(Algebraic):
    """zᵢ' = wᵀQᵢw with w = (z, u, 1). Each product of two entries has one coefficient."""

    def __init__(self, data: Data, scales: Scales, model: Universal) -> None:
        super().__init__(data, scales, model)
        count = self.size + self.width
        self.quadratic = nn.Linear(count * (count + 1) // 2, self.size)

    @staticmethod
    def level(x: Tensor) -> Tensor:
        return x

    def field(self, w: Weights) -> Field:
        linear, quadratic, count = affine(self.linear, w), affine(self.quadratic, w), self.linear.in_features
        return lambda z: (
            linear(z) + quadratic(torch.cat([z[:, j:] * z[:, j : j + 1] for j in range(count)], 1))
        )

    def penalised(self) -> list[Tensor]:
        return list(self.quadratic.parameters())

    def become(self, matrix: Tensor) -> None:
        super().become(matrix)
        for parameter in self.quadratic.parameters():
            parameter.zero_()


class SSystem(Algebraic):
    """zᵢ' = αᵢΠzⱼ^gᵢⱼ − βᵢΠzⱼ^hᵢⱼ, integrated in log z. An input u enters as a power of exp(u)."""

    def __init__(self, data: Data, scales: Scales, model: Universal) -> None:
        super().__init__(data, scales, model)
        self.decay = nn.Linear(self.size + self.width, self.size)

    def field(self, w: Weights) -> Field:
        growth, decay = affine(self.linear, w), affine(self.decay, w)
        return lambda z: (torch.exp(SWING * growth(z)) - torch.exp(SWING * decay(z))) / SWING

    def become(self, matrix: Tensor) -> None:
        super().become(matrix / 2)
        assign(self.decay, -matrix / 2)


UNIVERSAL: dict[str, type[Algebraic]] = {
    "lotka_volterra": LotkaVolterra,
    "riccati": Riccati,
    "s_system": SSystem,
}
