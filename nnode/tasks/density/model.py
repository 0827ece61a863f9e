"""The density of whitened points: a sinh-arcsinh map of each axis, and then the flow."""

from typing import Any

import torch
from torch import Tensor, nn

from nnode.nn import MLP, NormalizingFlow, build_field
from nnode.nn.normalizing import log_normal
from nnode.tasks.density.points import Whitening
from nnode.tasks.density.settings import DensityModel


class SinhArcsinh(nn.Module):
    """The map y = sinh(δ·asinh(s·x + m) + ε)/δ on each of `size` axes, after Jones and Pewsey.

    s, m, δ and ε are learned. A bounded field moves a point only a bounded distance, so the flow alone has
    Gaussian tails. This map starts as the identity, and with δ < 1 it makes heavy tails light.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.log_scale, self.shift, self.log_power, self.skew = (
            nn.Parameter(torch.zeros(size)) for _ in range(4)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image y of x [rows, size], and ln|det ∂y/∂x| [rows]."""
        u, power = self.log_scale.exp() * x + self.shift, self.log_power.exp()
        inner = u.asinh()
        outer = power * inner + self.skew
        return outer.sinh() / power, (self.log_scale + (outer.cosh() / inner.cosh()).log()).sum(1)

    def inverse(self, y: Tensor) -> Tensor:
        """Return the x that maps to y."""
        power = self.log_power.exp()
        return ((((power * y).asinh() - self.skew) / power).sinh() - self.shift) / self.log_scale.exp()


def _field(settings: DensityModel, size: int) -> MLP:
    """Return a field that is zero, so that training starts from the Gaussian.

    Its hidden weights are larger than torch's, so that the units are nonlinear over the range of the data.
    """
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
    """The density of whitened points in `size` dimensions. Keywords of its methods go to the solver."""

    def __init__(self, settings: DensityModel, size: int) -> None:
        super().__init__()
        self.tails = SinhArcsinh(size)
        self.flow = NormalizingFlow([_field(settings, size) for _ in range(settings.flows)])

    def forward(self, x: Tensor, probe: Tensor | None = None, **solver: Any) -> Tensor:
        """Return ln p(x) [rows] for x [rows, size]. A `probe` gives Hutchinson's estimate of it."""
        y, log_determinant = self.tails(x)
        return self.flow.log_density(y, probe, **solver) + log_determinant

    def inverse(self, z: Tensor, **solver: Any) -> Tensor:
        """Return the whitened points that map to the standard normal points z."""
        return self.tails.inverse(self.flow.inverse(z, **solver))


class LogDensity(nn.Module):
    """The whole model as a module for export, from [rows, columns] in the user's units to ln p [rows, 1]."""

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
