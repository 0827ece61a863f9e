"""Residual blocks with momentum, with a gate, or with an antisymmetric field."""

from math import prod, sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.errors import ModelError
from nnode.nn.activations import Activation, ActivationLike
from nnode.nn.fields import Fields, as_list, by_block, checked_depth, same_shape


def random_kernel(outputs: int, inputs: int, window: tuple[int, ...]) -> nn.Parameter:
    """A matrix, or with a `window` such as (3, 3) the kernel of a convolution that keeps the image's size."""
    if min(inputs, outputs) < 1 or len(window) > 3 or any(side % 2 == 0 for side in window):
        raise ModelError(f"Sizes must be positive and a window's sides odd, not {inputs, outputs, window}.")
    return nn.Parameter(torch.randn(outputs, inputs, *window) / sqrt(inputs * prod(window)))


def apply_kernel(kernel: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if kernel.ndim == 2:
        return F.linear(x, kernel, bias)
    return (F.conv1d, F.conv2d, F.conv3d)[kernel.ndim - 3](x, kernel, bias, padding="same")


def transposed(kernel: Tensor) -> Tensor:
    """The kernel of the transposed linear map."""
    swapped = kernel.transpose(0, 1)
    return swapped if kernel.ndim == 2 else swapped.flip(tuple(range(2, kernel.ndim)))


class AntisymmetricField(nn.Module):
    """The field σ((K − Kᵀ − γI)x + b), for a `ResNet` or an `ODEBlock`.

    With γ = 0 and an increasing σ its Jacobian has imaginary eigenvalues, so the flow neither forgets nor
    amplifies. A small γ offsets the growth that Euler steps add. A `window` makes K a convolution.
    """

    def __init__(
        self,
        size: int,
        gamma: float = 0.01,
        activation: ActivationLike = "tanh",
        window: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        if not gamma >= 0:
            raise ModelError(f"The damping gamma must not be negative, and is {gamma}.")
        self.kernel = random_kernel(size, size, window)
        self.bias = nn.Parameter(torch.zeros(size))
        self.gamma, self.activation = gamma, Activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        skew = apply_kernel(self.kernel, x, self.bias) - apply_kernel(transposed(self.kernel), x)
        return self.activation(skew - self.gamma * x)


class MomentumResNet(nn.Module):
    """Blocks v ← γv + (1 − γ)f(x); x ← x + v, from v = 0. `field` and `depth` are as in `ResNet`."""

    def __init__(self, field: Fields, depth: int | None = None, *, gamma: float = 0.9) -> None:
        super().__init__()
        if not 0 < gamma < 1:
            raise ModelError(f"The momentum gamma must lie between 0 and 1, not {gamma}.")
        self.fields = as_list(field)
        self.depth, self.gamma = checked_depth(depth, len(self.fields)), gamma

    def forward(self, x: Tensor) -> Tensor:
        return self.advance(x, torch.zeros_like(x))[0]

    def advance(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The position and the velocity after the last block."""
        for field in by_block(self.fields, self.depth):
            v = self.gamma * v + (1 - self.gamma) * same_shape(field(x), x)
            x = x + v
        return x, v

    def inverse(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Undoes `advance`, in closed form. Rounding errors grow by about 1/γ in each block."""
        for field in reversed(by_block(self.fields, self.depth)):
            x = x - v
            v = (v - (1 - self.gamma) * field(x)) / self.gamma
        return x, v


class Highway(nn.Module):
    """Blocks T·H(x) + (1 − T)·x, with H from `transform` and T = sigmoid(gate(x) + gate_bias).

    Each is one module, for tied weights, or a list. The default bias starts the gates mostly closed.
    """

    def __init__(
        self, transform: Fields, gate: Fields, depth: int | None = None, *, gate_bias: float = -1.0
    ) -> None:
        super().__init__()
        self.transforms, self.gates = as_list(transform), as_list(gate)
        if len(self.transforms) != len(self.gates):
            raise ModelError(f"{len(self.transforms)} transforms need as many gates, not {len(self.gates)}.")
        self.depth, self.gate_bias = checked_depth(depth, len(self.gates)), gate_bias

    def forward(self, x: Tensor) -> Tensor:
        blocks = zip(by_block(self.transforms, self.depth), by_block(self.gates, self.depth), strict=True)
        for transform, gate in blocks:
            opening = torch.sigmoid(gate(x) + self.gate_bias)
            x = opening * same_shape(transform(x), x) + (1 - opening) * x
        return x
