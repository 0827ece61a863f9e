"""The density of whitened points: a map of each axis that tames its tails, and then the flow."""

from typing import Any

import torch
from torch import Tensor, nn

from nnode.nn import MLP, NormalizingFlow, build_field
from nnode.nn.normalizing import log_normal
from nnode.tasks.density.points import Whitening
from nnode.tasks.density.settings import DensityModel


class Tails(nn.Module):
    """y = sinh(δ·asinh(s·x + m) + ε)/δ on each axis, after Jones and Pewsey's sinh-arcsinh family.

    A bounded field moves a point only so far, so the flow alone keeps the Gaussian's tails. It starts as the
    identity, and a δ below 1 draws far points in.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.log_scale, self.shift, self.log_power, self.skew = (
            nn.Parameter(torch.zeros(size)) for _ in range(4)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The image of x, and ln|det ∂y/∂x|."""
        u, power = self.log_scale.exp() * x + self.shift, self.log_power.exp()
        inner = u.asinh()
        outer = power * inner + self.skew
        return outer.sinh() / power, (self.log_scale + (outer.cosh() / inner.cosh()).log()).sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        power = self.log_power.exp()
        return ((((power * y).asinh() - self.skew) / power).sinh() - self.shift) / self.log_scale.exp()


def _field(settings: DensityModel, size: int) -> MLP:
    """It starts at zero, so that training starts from the Gaussian, with units that bend within the data."""
    field = build_field(settings, size + bool(settings.time_dependent), size)
    with torch.no_grad():
        field.weights[0].mul_(3)
        field.biases[0].mul_(3)
        for weight in field.weights[1:-1]:
            weight.mul_(3**0.5)
        field.weights[-1].zero_()
        field.biases[-1].zero_()
    return field


class Model(nn.Module):
    def __init__(self, settings: DensityModel, size: int) -> None:
        super().__init__()
        self.tails = Tails(size)
        self.flow = NormalizingFlow([_field(settings, size) for _ in range(settings.flows)])

    def forward(self, x: Tensor, probe: Tensor | None = None, **solver: Any) -> Tensor:
        """ln p(x) for each row."""
        y, log_determinant = self.tails(x)
        return self.flow.log_density(y, probe, **solver) + log_determinant

    def inverse(self, z: Tensor, **solver: Any) -> Tensor:
        return self.tails.inverse(self.flow.inverse(z, **solver))


class LogDensity(nn.Module):
    """The whole model in the user's units, from [rows, columns] to [rows, 1], in the form that exports."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, model: Model, whitening: Whitening, solver: dict[str, Any]) -> None:
        super().__init__()
        like = model.tails.shift
        self.register_buffer("mean", like.new_tensor(whitening.scaler.mean))
        self.register_buffer("matrix", like.new_tensor(whitening.matrix))
        self.tails, self.blocks = model.tails, model.flow.to_blocks(**solver)
        self.offset = whitening.log_determinant

    def forward(self, points: Tensor) -> Tensor:
        y, log_determinant = self.tails((points - self.mean) @ self.matrix)
        state = self.blocks(y)
        return (log_normal(state[:, :-1]) + state[:, -1] + log_determinant + self.offset)[:, None]
