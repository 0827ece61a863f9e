"""Residual blocks with momentum, with a gate, or with an antisymmetric field."""

from math import prod, sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.errors import ModelError
from nnode.nn.activations import Activation, ActivationLike
from nnode.nn.fields import Fields, as_list, checked_depth, checked_shape, field_per_block


def random_kernel(outputs: int, inputs: int, window: tuple[int, ...]) -> nn.Parameter:
    """Return a random matrix [outputs, inputs], or a convolution kernel [outputs, inputs, *window].

    Its entries have variance 1/fan-in. The sides of a `window` such as (3, 3) must be odd.
    """
    if min(inputs, outputs) < 1 or len(window) > 3 or any(side % 2 == 0 for side in window):
        raise ModelError(f"Sizes must be positive and a window's sides odd, not {inputs, outputs, window}.")
    return nn.Parameter(torch.randn(outputs, inputs, *window) / sqrt(inputs * prod(window)))


def apply_kernel(kernel: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a matrix to the last axis of x, or a convolution kernel to its channels with "same" padding."""
    if kernel.ndim == 2:
        return F.linear(x, kernel, bias)
    return (F.conv1d, F.conv2d, F.conv3d)[kernel.ndim - 3](x, kernel, bias, padding="same")


def transposed(kernel: Tensor) -> Tensor:
    """Return the kernel of the transposed linear map."""
    swapped = kernel.transpose(0, 1)
    return swapped if kernel.ndim == 2 else swapped.flip(tuple(range(2, kernel.ndim)))


class AntisymmetricField(nn.Module):
    """The field σ((K − Kᵀ − γI)x + b), for a `ResNet` or an `ODEBlock`.

    With γ = 0 and an increasing σ its Jacobian has imaginary eigenvalues, so perturbations and gradients
    neither vanish nor explode with depth.

    Args:
        size: the features or channels of x.
        gamma: the damping γ ≥ 0, 0.01 by default. It offsets the growth that Euler steps add.
        activation: σ, `"tanh"` by default.
        window: a kernel size such as (3, 3), which makes K a convolution. By default K is a matrix.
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
        """Return the field at x, which is [..., size], or [batch, size, ...] with a `window`."""
        skew = apply_kernel(self.kernel, x, self.bias) - apply_kernel(transposed(self.kernel), x)
        return self.activation(skew - self.gamma * x)


class MomentumResNet(nn.Module):
    """A residual network with blocks v ← γv + (1 − γ)f(x); x ← x + v, starting from v = 0.

    Args:
        field: a module f that keeps the shape of x, or a list. One module ties the weights of all blocks.
        depth: the number of blocks, a multiple of the number of fields. By default, one for each field.
        gamma: the momentum γ, between 0 and 1; 0.9 by default.
    """

    def __init__(self, field: Fields, depth: int | None = None, *, gamma: float = 0.9) -> None:
        super().__init__()
        if not 0 < gamma < 1:
            raise ModelError(f"The momentum gamma must lie between 0 and 1, not {gamma}.")
        self.fields = as_list(field)
        self.depth, self.gamma = checked_depth(depth, len(self.fields)), gamma

    def forward(self, x: Tensor) -> Tensor:
        """Return the state after the last block, in the shape of x."""
        return self.advance(x, torch.zeros_like(x))[0]

    def advance(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return (x, v) after the last block, from a state x and a velocity v of the same shape."""
        for field in field_per_block(self.fields, self.depth):
            v = self.gamma * v + (1 - self.gamma) * checked_shape(field(x), x)
            x = x + v
        return x, v

    def inverse(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (x, v) that `advance` maps to these. Rounding errors grow by about 1/γ in each block."""
        for field in reversed(field_per_block(self.fields, self.depth)):
            x = x - v
            v = (v - (1 - self.gamma) * field(x)) / self.gamma
        return x, v


class Highway(nn.Module):
    """A highway network: blocks T·H(x) + (1 − T)·x, where T = sigmoid(gate(x) + gate_bias).

    Args:
        transform: a module H that keeps the shape of x, or a list. One module ties the weights of all blocks.
        gate: as many modules as `transform`, whose outputs broadcast against x.
        depth: the number of blocks, a multiple of the number of modules. By default, one for each.
        gate_bias: −1 by default, so that each block starts closer to the identity than to H.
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
        """Return the state after the last block, in the shape of x."""
        blocks = zip(
            field_per_block(self.transforms, self.depth), field_per_block(self.gates, self.depth), strict=True
        )
        for transform, gate in blocks:
            opening = torch.sigmoid(gate(x) + self.gate_bias)
            x = opening * checked_shape(transform(x), x) + (1 - opening) * x
        return x
