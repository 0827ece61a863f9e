"""Residual networks that can be run backwards, and so need not store their activations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnode.compiler import internals
from nnode.errors import ModelError
from nnode.nn.activations import Activation, ActivationLike
from nnode.nn.fields import Fields, as_list, checked_depth, checked_shape, field_per_block
from nnode.nn.variants import apply_kernel, random_kernel, transposed
from nnode.ode.ambient import Ambient, random_state, set_random_state


class _Coupling(NamedTuple):
    """An additive coupling: scale·field(one half of the state) is added to the other, number `half`."""

    half: int
    field: nn.Module
    scale: float


def _apply(couplings: Sequence[_Coupling], x: Tensor) -> Tensor:
    """Return x [batch, features, ...] after the `couplings`, in order."""
    halves = list(x.tensor_split(2, dim=1))
    for half, field, scale in couplings:
        halves[half] = halves[half] + scale * checked_shape(field(halves[1 - half]), halves[half])
    return torch.cat(halves, dim=1)


def _vjp(output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor, graph: bool = False) -> list:
    """Return the vector-Jacobian product in each input, or None for one that requires no gradient."""
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, cotangent, create_graph=graph, materialize_grads=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _reverse_pass(
    couplings: Sequence[_Coupling], y: Tensor, cotangent: Tensor
) -> tuple[Tensor, Tensor, dict]:
    """Undo the couplings one by one. Returns the rebuilt input, its gradient, and that of each weight."""
    halves, cotangents = list(y.detach().tensor_split(2, dim=1)), list(cotangent.tensor_split(2, dim=1))
    totals: dict[Tensor, Tensor] = {}
    for half, field, scale in reversed(couplings):
        weights = [weight for weight in field.parameters() if weight.requires_grad]
        other = halves[1 - half].detach().requires_grad_()
        with torch.enable_grad():
            change = scale * field(other)
        other_gradient, *weight_gradients = _vjp(change, [other, *weights], cotangents[half])
        halves[half] = halves[half] - change
        cotangents[1 - half] = cotangents[1 - half] + other_gradient
        for weight, gradient in zip(weights, weight_gradients, strict=True):
            totals[weight] = totals[weight] + gradient if weight in totals else gradient
    return torch.cat(halves, dim=1), torch.cat(cotangents, dim=1), totals


class _ReversibleBackprop(torch.autograd.Function):
    """Stores only the network's input and output. The backward pass rebuilds the states between them."""

    @staticmethod
    def forward(ctx: Any, network: ReversibleResNet, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.network, ctx.couplings, ctx.random_state = network, network.couplings(), random_state(x.device)
        y = _apply(ctx.couplings, x)
        ctx.save_for_backward(x, y, *weights)
        # The next layer may work in place, and the backward pass needs y as it is now.
        return y.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, y, *weights = ctx.saved_tensors
        higher_order = torch.is_grad_enabled()
        # Running the fields again must change neither the random state nor buffers such as BatchNorm's.
        with Ambient(x.device).restored(ctx.network.buffers()):
            if not higher_order:
                rebuilt, x_gradient, totals = _reverse_pass(ctx.couplings, y, cotangent)
                if (rebuilt - x).norm() <= torch.finfo(x.dtype).eps ** (2 / 3) * x.norm():
                    return None, x_gradient, *(totals.get(weight) for weight in weights)
            # Second derivatives are wanted, or the rebuilt input is wrong because of dropout or amplified
            # rounding. Recompute the forward pass from the stored input, and use ordinary autograd.
            set_random_state(x.device, ctx.random_state)
            with torch.enable_grad():
                return None, *_vjp(_apply(ctx.couplings, x), [x, *weights], cotangent, higher_order)


class ReversibleResNet(nn.Module):
    """A RevNet: blocks y₁ = x₁ + step·F(x₂); y₂ = x₂ + step·G(y₁), on [batch, features, ...].

    x₁ and x₂ are the halves of the features or channels; of an odd number, x₁ is the larger. The backward
    pass rebuilds each block's input from its output, so memory does not grow with depth. If dropout or
    rounding makes that inexact, the gradient is recomputed by ordinary autograd. Gradients reach the input
    and the fields' parameters, and no other tensor that a field holds.

    Args:
        f: the module F, from x₂ to the shape of x₁, or a list. One module ties the weights of all blocks.
        g: the same for G, from y₁ to the shape of x₂.
        depth: the number of blocks, a multiple of the number of modules. By default, one for each.
        step: the factor on F and G, 1 by default.
    """

    def __init__(self, f: Fields, g: Fields, depth: int | None = None, *, step: float = 1.0) -> None:
        super().__init__()
        self.f, self.g = as_list(f), as_list(g)
        if len(self.f) != len(self.g):
            raise ModelError(f"Each block needs an F and a G, but there are {len(self.f)} and {len(self.g)}.")
        self.depth, self.step = checked_depth(depth, len(self.f)), step

    def couplings(self) -> list[_Coupling]:
        """Return the network as a list of additive couplings, first to last."""
        blocks = zip(field_per_block(self.f, self.depth), field_per_block(self.g, self.depth), strict=True)
        return [coupling for f, g in blocks for coupling in self._block(f, g)]

    def _block(self, f: nn.Module, g: nn.Module) -> list[_Coupling]:
        return [_Coupling(0, f, self.step), _Coupling(1, g, self.step)]

    def forward(self, x: Tensor) -> Tensor:
        """Return the state after the last block, in the shape of x [batch, features, ...]."""
        if x.ndim < 2 or x.shape[1] < 2:
            raise ModelError(f"A reversible block halves [batch, features, ...], and got {list(x.shape)}.")
        weights = list(self.parameters())
        # torch.func puts the true weights back before the backward pass could run the fields again.
        functional = internals.func_transform_is_active() or not all(
            isinstance(weight, nn.Parameter) for weight in weights
        )
        if functional or not torch.is_grad_enabled():
            return _apply(self.couplings(), x)
        return _ReversibleBackprop.apply(self, x, *weights)

    def inverse(self, y: Tensor) -> Tensor:
        """Return the input that gives the output y, exactly up to rounding."""
        return _apply(
            [coupling._replace(scale=-coupling.scale) for coupling in reversed(self.couplings())], y
        )


class _EnergyGradient(nn.Module):
    """Kᵀσ(Kx + b), which is the gradient of the energy Σ S(Kx + b), where S' = σ."""

    def __init__(self, size: int, width: int, activation: ActivationLike, window: tuple[int, ...]) -> None:
        super().__init__()
        self.kernel = random_kernel(width, size, window)
        self.bias = nn.Parameter(torch.zeros(width))
        self.activation = Activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return apply_kernel(transposed(self.kernel), self.activation(apply_kernel(self.kernel, x, self.bias)))


class HamiltonianResNet(ReversibleResNet):
    """Störmer-Verlet steps of q' = ∇T(p), p' = −∇V(q), on a state (q, p) of shape [batch, size, ...].

    Both energies are learned, each with the gradient Kᵀσ(Kx + b). The map is symplectic, so it preserves
    volume, and it has the `inverse` and the constant memory of `ReversibleResNet`.

    Args:
        size: the features or channels of the state, an even number.
        width: the hidden units of each energy.
        depth: the number of steps.
        activation: σ, `"tanh"` by default.
        tied: whether all steps share their energies; False by default.
        duration: the total time, 1 by default.
        window: a kernel size such as (3, 3), which makes K a convolution. By default K is a matrix.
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
            [_EnergyGradient(size // 2, width, activation, window) for _ in range(count)] for _ in range(2)
        )
        super().__init__(kinetic, potential, depth)
        self.step = duration / depth

    def _block(self, f: nn.Module, g: nn.Module) -> list[_Coupling]:
        """Return one step: half a step of p under V, a whole one of q under T, and the other half of p."""
        kick = _Coupling(1, g, -self.step / 2)
        return [kick, _Coupling(0, f, self.step), kick]
