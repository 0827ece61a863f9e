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

    def derivatives(self, z: Tensor, order: int) -> list[Tensor]:
        """Return [φ(z), φ'(z), ...] up to the derivative of that `order`, each in the shape of z."""
        recurrence = ACTIVATIONS[self.name].next_derivative
        needs_autograd = order > 1 and recurrence is None
        if needs_autograd and not z.requires_grad:
            z = z.detach().requires_grad_()
        with torch.set_grad_enabled(needs_autograd or torch.is_grad_enabled()):
            found = [self(z)]
            while len(found) <= order:
                if len(found) == 1:
                    found.append(self.derivative(z, found[0]))
                elif recurrence is not None:
                    found.append(recurrence(found, **self.constants))
                else:
                    found += torch.autograd.grad(found[-1].sum(), z, create_graph=True)
        return found

    def extra_repr(self) -> str:
        return ", ".join([self.name, *(f"{key}={value:g}" for key, value in self.constants.items())])


ActivationLike = str | Mapping[str, Any] | Activation


def inverse_softplus(y: Tensor) -> Tensor:
    """ln(eʸ − 1), in a form that does not overflow."""
    return y + torch.log(-torch.expm1(-y))
