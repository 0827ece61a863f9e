"""Activations by name. Each is made of ordinary torch ops, so that a field that uses it fuses."""

from collections.abc import Callable, Mapping
from math import pi, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.config.model import parse_activation


class _Rule(NamedTuple):
    value: Callable[..., Tensor]
    """Takes z and the parameters."""
    derivative: Callable[..., Tensor]
    """Takes z, the value there and the parameters."""


def _times(factor: float, z: Tensor) -> Tensor:
    return z if factor == 1 else factor * z


def _indicator(condition: Tensor, z: Tensor, inside: float = 1.0, outside: float = 0.0) -> Tensor:
    return torch.where(condition, torch.full_like(z, inside), outside)


def _heaviside(z: Tensor, surrogate_slope: float) -> Tensor:
    """Exactly 0 or 1, with the gradient of a sigmoid of slope `surrogate_slope`."""
    smooth = torch.sigmoid(surrogate_slope * z)
    zero = smooth - smooth.detach()
    return torch.where(z < 0, zero, zero + 1)


def _heaviside_surrogate(z: Tensor, _: Tensor, surrogate_slope: float) -> Tensor:
    smooth = torch.sigmoid(surrogate_slope * z)
    return surrogate_slope * smooth * (1 - smooth)


def _silu_derivative(z: Tensor, value: Tensor) -> Tensor:
    return value + torch.sigmoid(z) * (1 - value)


def _gelu_derivative(z: Tensor, _: Tensor) -> Tensor:
    return (1 + torch.erf(z / sqrt(2))) / 2 + z * torch.exp(z * z / -2) / sqrt(2 * pi)


_RULES = {
    "identity": _Rule(lambda z: z, lambda z, _: torch.ones_like(z)),
    "relu": _Rule(torch.relu, lambda z, _: _indicator(z > 0, z)),
    "leaky_relu": _Rule(
        lambda z, slope: F.leaky_relu(z, slope), lambda z, _, slope: _indicator(z > 0, z, outside=slope)
    ),
    "tanh": _Rule(torch.tanh, lambda _, value: 1 - value * value),
    "sigmoid": _Rule(
        lambda z, slope: torch.sigmoid(_times(slope, z)),
        lambda _, value, slope: _times(slope, value * (1 - value)),
    ),
    "heaviside": _Rule(_heaviside, _heaviside_surrogate),
    "piecewise_linear": _Rule(
        lambda z, alpha: torch.clamp(z / alpha, -1.0, 1.0),
        lambda z, _, alpha: _indicator(z.abs() <= alpha, z, inside=1 / alpha),
    ),
    # At torch's own threshold of 20, sp(z) − sp(−z) = z would hold to only 2e-9.
    "softplus": _Rule(lambda z: F.softplus(z, threshold=40), lambda z, _: torch.sigmoid(z)),
    "gaussian": _Rule(
        lambda z, a, b, c: _times(a, torch.exp(-b * (z - c) ** 2)),
        lambda z, value, a, b, c: -2 * b * (z - c) * value,
    ),
    "silu": _Rule(F.silu, _silu_derivative),
    "gelu": _Rule(F.gelu, _gelu_derivative),
    "elu": _Rule(F.elu, lambda z, value, alpha: torch.where(z > 0, 1.0, value + alpha)),
    "sine": _Rule(
        lambda z, frequency: torch.sin(_times(frequency, z)),
        lambda z, _, frequency: _times(frequency, torch.cos(_times(frequency, z))),
    ),
    "relu3": _Rule(lambda z: torch.relu(z) ** 3, lambda z, _: 3 * torch.relu(z) ** 2),
}


class Activation(nn.Module):
    """An activation by name: `Activation("tanh")`, `Activation("sigmoid", slope=2)`.

    It also takes the form of a config, `{"name": "sigmoid", "slope": 2}`, or another `Activation`.
    """

    def __init__(self, spec: "ActivationLike", **constants: float) -> None:
        super().__init__()
        if isinstance(spec, Activation):
            spec = spec.spec
        given = spec if isinstance(spec, Mapping) else {"name": spec}
        self.name, self.constants = parse_activation({**given, **constants})

    @property
    def spec(self) -> dict[str, Any]:
        """The name and parameters, as a config gives them."""
        return {"name": self.name, **self.constants}

    def forward(self, z: Tensor) -> Tensor:
        return _RULES[self.name].value(z, **self.constants)

    def derivative(self, z: Tensor, value: Tensor | None = None) -> Tensor:
        """φ'(z), written out. Passing `value` = φ(z) saves computing it again."""
        return _RULES[self.name].derivative(z, self(z) if value is None else value, **self.constants)

    def extra_repr(self) -> str:
        return ", ".join([self.name, *(f"{key}={value:g}" for key, value in self.constants.items())])


ActivationLike = str | Mapping[str, Any] | Activation


def inverse_softplus(y: Tensor) -> Tensor:
    """ln(eʸ − 1), in a form that does not overflow."""
    return y + torch.log(-torch.expm1(-y))
