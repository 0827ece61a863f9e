"""Residual networks that can be run backwards, and so need not store their activations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnode.errors import ModelError
from nnode.nn.activations import Activation, ActivationLike
from nnode.nn.fields import Fields, as_list, by_block, checked_depth, same_shape
from nnode.nn.variants import apply_kernel, random_kernel, transposed


class _Shear(NamedTuple):
    """One half of the state gains scale·field(the other half)."""

    half: int
    field: nn.Module
    scale: float


def _apply(shears: Sequence[_Shear], x: Tensor) -> Tensor:
    halves = list(x.tensor_split(2, dim=1))
    for half, field, scale in shears:
        halves[half] = halves[half] + scale * same_shape(field(halves[1 - half]), halves[half])
    return torch.cat(halves, dim=1)


def _gradients(output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor, graph: bool = False) -> list:
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, cotangent, create_graph=graph, materialize_grads=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _sweep_back(shears: Sequence[_Shear], y: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor, dict]:
    """Undo the shears one by one. Returns the rebuilt input, its gradient, and that of each weight."""
    halves, cotangents = list(y.detach().tensor_split(2, dim=1)), list(cotangent.tensor_split(2, dim=1))
    totals: dict[Tensor, Tensor] = {}
    for half, field, scale in reversed(shears):
        weights = [weight for weight in field.parameters() if weight.requires_grad]
        other = halves[1 - half].detach().requires_grad_()
        with torch.enable_grad():
            change = scale * field(other)
        to_other, *to_weights = _gradients(change, [other, *weights], cotangents[half])
        halves[half] = halves[half] - change
        cotangents[1 - half] = cotangents[1 - half] + to_other
        for weight, gradient in zip(weights, to_weights, strict=True):
            totals[weight] = totals[weight] + gradient if weight in totals else gradient
    return torch.cat(halves, dim=1), torch.cat(cotangents, dim=1), totals


def _random_state(device: torch.device) -> Tensor:
    return (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def _leaving_no_trace(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Running the fields again must move neither the random stream nor any running statistics."""
    state, buffers = _random_state(device), [buffer.clone() for buffer in network.buffers()]
    try:
        yield
    finally:
        _set_random_state(device, state)
        for buffer, before in zip(network.buffers(), buffers, strict=True):
            buffer.data.copy_(before)


class _WithoutActivations(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: "ReversibleResNet", x: Tensor, *weights: Tensor) -> Tensor:
        ctx.network, ctx.shears, ctx.random_state = network, network.shears(), _random_state(x.device)
        y = _apply(ctx.shears, x)
        ctx.save_for_backward(x, y, *weights)
        # The next layer may work in place, and the sweep needs y as it is now.
        return y.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *weights = ctx.saved_tensors
        higher_order = torch.is_grad_enabled()
        with _leaving_no_trace(ctx.network, x.device):
            if not higher_order:
                rebuilt, to_x, totals = _sweep_back(ctx.shears, y, cotangent)
                if (rebuilt - x).norm() <= torch.finfo(x.dtype).eps ** (2 / 3) * x.norm():
                    return None, to_x, *(totals.get(weight) for weight in weights)
            # Dropout, or rounding that the inverse amplified, led elsewhere: go forwards from the true input.
            _set_random_state(x.device, ctx.random_state)
            with torch.enable_grad():
                return None, *_gradients(_apply(ctx.shears, x), [x, *weights], cotangent, higher_order)


class ReversibleResNet(nn.Module):
    """Blocks y₁ = x₁ + step·F(x₂); y₂ = x₂ + step·G(y₁), on the two halves of the features or channels.

    `f` and `g` are each one module, for tied weights, or a list. Of an odd count, x₁ is the larger half.
    The backward pass rebuilds each block's input from its output, so memory does not grow with depth. If that
    does not lead back to the true input, the gradient is computed again in the ordinary way. Gradients reach
    the input and the fields' parameters, and no other tensor that a field may hold.
    """

    def __init__(self, f: Fields, g: Fields, depth: int | None = None, *, step: float = 1.0) -> None:
        super().__init__()
        self.f, self.g = as_list(f), as_list(g)
        if len(self.f) != len(self.g):
            raise ModelError(f"Each block needs an F and a G, but there are {len(self.f)} and {len(self.g)}.")
        self.depth, self.step = checked_depth(depth, len(self.f)), step

    def shears(self) -> list[_Shear]:
        blocks = zip(by_block(self.f, self.depth), by_block(self.g, self.depth), strict=True)
        return [shear for f, g in blocks for shear in self._block(f, g)]

    def _block(self, f: nn.Module, g: nn.Module) -> list[_Shear]:
        return [_Shear(0, f, self.step), _Shear(1, g, self.step)]

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] < 2:
            raise ModelError(f"A reversible block halves [batch, features, ...], and got {list(x.shape)}.")
        weights = list(self.parameters())
        # torch.func puts the true weights back before the backward pass could run the fields again.
        functional = torch._C._are_functorch_transforms_active() or not all(
            isinstance(weight, nn.Parameter) for weight in weights
        )
        if functional or not torch.is_grad_enabled():
            return _apply(self.shears(), x)
        return _WithoutActivations.apply(self, x, *weights)

    def inverse(self, y: Tensor) -> Tensor:
        """The input that gives the output y."""
        return _apply([shear._replace(scale=-shear.scale) for shear in reversed(self.shears())], y)


class _Gradient(nn.Module):
    """Kᵀσ(Kx + b), which is the gradient of the energy Σ S(Kx + b), where S' = σ."""

    def __init__(self, size: int, width: int, activation: ActivationLike, window: tuple[int, ...]) -> None:
        super().__init__()
        self.kernel = random_kernel(width, size, window)
        self.bias = nn.Parameter(torch.zeros(width))
        self.activation = Activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return apply_kernel(transposed(self.kernel), self.activation(apply_kernel(self.kernel, x, self.bias)))


class HamiltonianResNet(ReversibleResNet):
    """Verlet steps across [0, duration] of q' = ∇T(p), p' = −∇V(q), on a state (q, p) of even `size`.

    Both energies are learned, with `width` units each. The map is symplectic, and so keeps volume.
    A `window` such as (3, 3) makes the layers convolutions.
    """

    def __init__(
        self,
        size: int,
        width: int,
        depth: int,
        *,
        activation: ActivationLike = "tanh",
        tied: bool = False,
        duration: float = 1.0,
        window: tuple[int, ...] = (),
    ) -> None:
        if size % 2:
            raise ModelError(
                f"A Hamiltonian state pairs positions with momenta, so its size cannot be {size}."
            )
        count = 1 if tied else depth
        kinetic, potential = (
            [_Gradient(size // 2, width, activation, window) for _ in range(count)] for _ in range(2)
        )
        super().__init__(kinetic, potential, depth)
        self.step = duration / depth

    def _block(self, f: nn.Module, g: nn.Module) -> list[_Shear]:
        kick = _Shear(1, g, -self.step / 2)
        return [kick, _Shear(0, f, self.step), kick]
