"""Per-point Jacobians in the weights, by `torch.func`, for a network that `JetTape` cannot run.

The derivatives in the coordinates come from nested forward mode. Reverse mode then differentiates them in the
weights, and `vmap` does so for every point at once. This serves any module that `torch.func` can transform,
such as a residual variant or the user's own, and is several times slower than `JetTape`.
"""

import warnings
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp, vmap

from nnode.ode import tally
from nnode.tasks.pde.jets import Indices

Map = Callable[[Tensor], Tensor]


def _partial_derivative(function: Map, axis: int) -> Map:
    """Return the derivative along one coordinate of a map from [points, coordinates] to [points, outputs]."""

    def derivative(points: Tensor) -> Tensor:
        direction = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)[axis]
        return jvp(function, (points,), (direction.repeat(len(points), 1),))[1]

    return derivative


def weight_gradients(
    network: nn.Module, points: Tensor, indices: Indices, cotangents: Tensor
) -> dict[Tensor, Tensor]:
    """Return each point's own gradient of ⟨cotangents, jet⟩ in each trained parameter, [points, *its shape].

    Args:
        network: maps [points, coordinates] to [points, outputs], each row on its own.
        points: [points, coordinates].
        indices: the derivatives that the jet holds, each as its coordinates, so that (0, 0) is ∂²/∂x₀².
        cotangents: in the shape of the jet, [derivatives, points, outputs].
    """
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    # An equation often leaves out lower derivatives, and each costs a pass of its own.
    used = [(position, index) for position, index in enumerate(indices) if cotangents[position].any()]

    def product(weights: dict[str, Tensor], point: Tensor, cotangent: Tensor) -> Tensor:
        function: Map = partial(functional_call, network, weights)
        parts = (
            cotangent[position] @ reduce(_partial_derivative, index, function)(point[None])[0]
            for position, index in used
        )
        return sum(parts, point.new_zeros(()))

    weights = {name: parameter.detach() for name, parameter in trained.items()}
    with warnings.catch_warnings():
        # torch's first jvp scripts some rules of its own, and then warns that scripting is deprecated.
        warnings.filterwarnings("ignore", "`torch.jit.script`")
        found = vmap(grad(product), in_dims=(None, 0, 1))(weights, points, cotangents)
    return {parameter: found[name] for name, parameter in trained.items()}


def supports_forward_mode(network: nn.Module, points: Tensor) -> bool:
    """Return whether `weight_gradients` works for `network` at a usable speed, by trying it at `points`.

    `vmap` refuses dropout, batch normalisation and branches on values. It does accept an ODE solve, but with
    a gradient in the weights it makes one solve for each point, which is hundreds of times slower.
    """
    with tally() as counts, torch.no_grad():
        outputs = network(points)
    if counts.solves:
        return False
    try:
        weight_gradients(network, points, ((0, 0),), torch.ones_like(outputs)[None])
    except Exception:  # If the module is at fault, training meets that again and reports it.
        return False
    return True
