"""An activation as a module. The rules themselves stand in `nnode.config.activations`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nnode.config.activations import ACTIVATIONS, parse_activation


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
        return ACTIVATIONS[self.name].value(z, **self.constants)

    def derivative(self, z: Tensor, value: Tensor | None = None) -> Tensor:
        """φ'(z), written out. Passing `value` = φ(z) saves computing it again."""
        return ACTIVATIONS[self.name].derivative(z, self(z) if value is None else value, **self.constants)

    def extra_repr(self) -> str:
        return ", ".join([self.name, *(f"{key}={value:g}" for key, value in self.constants.items())])


ActivationLike = str | Mapping[str, Any] | Activation


def inverse_softplus(y: Tensor) -> Tensor:
    """ln(eʸ − 1), in a form that does not overflow."""
    return y + torch.log(-torch.expm1(-y))
