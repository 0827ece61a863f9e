"""A continuous normalising flow: a density as the pull-back of the standard normal along an ODE."""

from collections.abc import Callable, Sequence
from math import log, pi
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode import ode
from nnode.errors import ModelError
from nnode.nn.flows import Field, ODEBlock, checked_options
from nnode.nn.mlp import MLP

Trace = Callable[[list[Tensor]], Tensor]
"""From each hidden layer's φ'(z), [batch, units], to the trace of the Jacobian, [batch, 1]."""


def _closed_trace(weights: list[Tensor]) -> Trace:
    """With one or two hidden layers the trace is linear or bilinear in their slopes, in any dimension."""
    loop = weights[0] @ weights[-1]
    if len(weights) == 2:
        diagonal = loop.diagonal().contiguous()
        return lambda slopes: (slopes[0] * diagonal).sum(1, keepdim=True)
    coupling = weights[1] * loop.T
    return lambda slopes: (F.linear(slopes[0], coupling) * slopes[1]).sum(1, keepdim=True)


def _probed_trace(weights: list[Tensor], probes: Sequence[Tensor]) -> Trace:
    """Σ eᵀJe over the probes e, each carried forward through the layers as a tangent."""
    ends = [(probe @ weights[0].T, probe @ weights[-1]) for probe in probes]

    def trace(slopes: list[Tensor]) -> Tensor:
        total = None
        for entering, leaving in ends:
            tangent = slopes[0] * entering
            for weight, slope in zip(weights[1:-1], slopes[1:], strict=True):
                tangent = slope * F.linear(tangent, weight)
            total = tangent * leaving if total is None else total + tangent * leaving
        assert total is not None
        return total.sum(1, keepdim=True)

    return trace


def _with_divergence(network: MLP, probe: Tensor | None) -> Field:
    """The field of the state (z, ∫ div f). It uses no autograd, so that it can run on the fused executor."""
    size = network.sizes[-1]
    timed = network.sizes[0] > size
    *hidden, (last, _) = network.pairs()
    weights = [network.weights[0][:, :size], *network.weights[1:]]
    if probe is not None:
        trace = _probed_trace(weights, [probe])
    elif network.depth <= 3:
        trace = _closed_trace(weights)
    else:
        trace = _probed_trace(weights, torch.eye(size).to(last.weight).unbind())

    def field(t: Tensor, state: Tensor) -> Tensor:
        x = torch.cat([state[:, :size], t], 1) if timed else state[:, :size]
        slopes = []
        for layer, activation in hidden:
            z = layer(x)
            x = activation(z)
            slopes.append(activation.derivative(z, x))
        return torch.cat([last(x), trace(slopes)], 1)

    return field


class _Divergence(nn.Module):
    def __init__(self, network: MLP) -> None:
        super().__init__()
        self.network = network

    def forward(self, t: Tensor, state: Tensor) -> Tensor:
        return _with_divergence(self.network, None)(t, state)


def log_normal(z: Tensor) -> Tensor:
    """The log-density of the standard normal at each row."""
    return -(z.square().sum(1) + z.shape[1] * log(2 * pi)) / 2


def _reversed(network: MLP) -> Field:
    if network.sizes[0] > network.sizes[-1]:
        return lambda t, z: -network(torch.cat([z, 1 - t], 1))
    return lambda _, z: -network(z)


class NormalizingFlow(nn.Module):
    """The density under which the flow of each `field` in turn, for unit time, leads to the standard normal.

    A field is an `MLP` with hidden layers. With one input more than it has outputs, that last input is the
    time. The keywords go to `nnode.solve`, and each method takes keywords that replace them for one call.
    """

    def __init__(self, field: MLP | Sequence[MLP], **solver: Any) -> None:
        super().__init__()
        fields = list(field) if isinstance(field, Sequence) else [field]
        if not fields or not all(isinstance(one, MLP) and one.depth > 1 for one in fields):
            raise ModelError("The field of a normalising flow must be an MLP of depth 2 or more.")
        self.size = fields[0].sizes[-1]
        for one in fields:
            *hidden, last = (activation.name for _, activation in one.pairs())
            if one.sizes[-1] != self.size or one.sizes[0] - self.size not in (0, 1):
                raise ModelError(
                    f"A field of sizes {one.sizes} cannot move points in {self.size} dimensions."
                )
            if "heaviside" in hidden or last != "identity":
                raise ModelError(
                    "A normalising flow needs a continuous field that ends on an affine map. "
                    "Use neither heaviside nor an output activation."
                )
        self.fields: Any = nn.ModuleList(fields)
        self.solver = checked_options(solver)

    def _advance(self, field: Field, state: Tensor, solver: dict[str, Any]) -> Tensor:
        return ode.solve(field, state, state.new_tensor([0.0, 1.0]), **self.solver | solver).ys[-1]

    def forward(self, x: Tensor, probe: Tensor | None = None, **solver: Any) -> tuple[Tensor, Tensor]:
        """The image z of x [batch, size], and ln|det ∂z/∂x| [batch].

        The logarithm is exact. With a `probe` of random signs in the shape of x, it is Hutchinson's unbiased
        estimate, which is cheaper for a field of depth 4 or more in many dimensions.
        """
        if x.ndim != 2 or x.shape[1] != self.size:
            raise ModelError(f"This flow takes points of shape [batch, {self.size}], not {list(x.shape)}.")
        state = F.pad(x, (0, 1))
        for network in self.fields:
            state = self._advance(_with_divergence(network, probe), state, solver)
        return state[:, :-1], state[:, -1]

    def inverse(self, z: Tensor, **solver: Any) -> Tensor:
        """The points that the flow carries to z."""
        for network in reversed(self.fields):
            z = self._advance(_reversed(network), z, solver)
        return z

    def log_density(self, x: Tensor, probe: Tensor | None = None, **solver: Any) -> Tensor:
        """ln p(x) for each row."""
        z, log_determinant = self(x, probe, **solver)
        return log_normal(z) + log_determinant

    def sample(self, count: int, generator: torch.Generator | None = None, **solver: Any) -> Tensor:
        """`count` points drawn from the density."""
        like = next(self.parameters())
        return self.inverse(torch.randn(count, self.size, generator=generator).to(like), **solver)

    def to_blocks(self, **solver: Any) -> nn.Sequential:
        """The same flow as `ODEBlock`s that share its weights. They map x to z with ln|det ∂z/∂x| last."""
        return nn.Sequential(
            *(
                ODEBlock(_Divergence(network), augment=int(index == 0), **self.solver | solver)
                for index, network in enumerate(self.fields)
            )
        )
