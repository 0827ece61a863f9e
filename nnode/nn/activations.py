"""Activations as modules. Their formulas are in the table `nnode.config.activations.ACTIVATIONS`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nnode.config.activations import ACTIVATIONS, parse_activation


class Activation(nn.Module):
    """An elementwise activation function φ, chosen by name.

    Args:
        spec: a name such as `"tanh"`, a mapping such as `{"name": "sigmoid", "slope": 2}`, or another
            `Activation`. The names are identity, relu, leaky_relu, tanh, sigmoid, heaviside,
            piecewise_linear, softplus, gaussian, silu, gelu, elu, sine and relu3.
        **constants: its parameters, as in `Activation("sigmoid", slope=2)`. They are not trained.
    """

    def __init__(self, spec: ActivationLike, **constants: float) -> None:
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
        """Return φ(z), elementwise."""
        return ACTIVATIONS[self.name].value(z, **self.constants)

    def derivative(self, z: Tensor, value: Tensor | None = None) -> Tensor:
        """Return φ'(z) from its formula, without autograd. Pass `value` = φ(z) to save computing it."""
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
                elif found[-1].requires_grad:
                    found += torch.autograd.grad(found[-1].sum(), z, create_graph=True)
                else:  # the last derivative is piecewise constant
                    found.append(torch.zeros_like(z))
        return found

    def extra_repr(self) -> str:
        return ", ".join([self.name, *(f"{key}={value:g}" for key, value in self.constants.items())])


ActivationLike = str | Mapping[str, Any] | Activation


def inverse_softplus(y: Tensor) -> Tensor:
    """Return ln(eʸ − 1), the x with softplus(x) = y, for y > 0. It does not overflow for large y."""
    return y + torch.log(-torch.expm1(-y))
