"""A continuous normalising flow: the density that an ODE transports to the standard normal."""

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


def _closed_form_trace(weights: list[Tensor]) -> Trace:
    """Return the exact trace for one or two hidden layers, at a cost that does not grow with the dimension.

    With Dₖ = diag φ'(zₖ), the trace is cyclic: tr(W₂D₁W₁) = tr(D₁·W₁W₂) is linear in D₁, and tr(W₃D₂W₂D₁W₁) =
    tr(D₂W₂D₁·W₁W₃) is bilinear in D₁ and D₂.
    """
    last_to_first = weights[0] @ weights[-1]
    if len(weights) == 2:
        diagonal = last_to_first.diagonal().contiguous()
        return lambda derivatives: (derivatives[0] * diagonal).sum(1, keepdim=True)
    coupling = weights[1] * last_to_first.T
    return lambda derivatives: (F.linear(derivatives[0], coupling) * derivatives[1]).sum(1, keepdim=True)


def _probed_trace(weights: list[Tensor], probes: Sequence[Tensor]) -> Trace:
    """Return Σ eᵀJe over the probes e, by forward mode. Unit vectors give the exact trace."""
    ends = [(probe @ weights[0].T, probe @ weights[-1]) for probe in probes]

    def trace(derivatives: list[Tensor]) -> Tensor:
        terms = []
        for forward_tangent, cotangent in ends:
            tangent = derivatives[0] * forward_tangent
            for weight, derivative in zip(weights[1:-1], derivatives[1:], strict=True):
                tangent = derivative * F.linear(tangent, weight)
            terms.append(tangent * cotangent)
        return sum(terms[1:], terms[0]).sum(1, keepdim=True)

    return trace


def _with_divergence(network: MLP, probe: Tensor | None) -> Field:
    """Return the field of the state (z, ∫ div f), with Hutchinson's estimate of div f if there is a `probe`.

    It uses no autograd, so that the solver can compile it.
    """
    size = network.sizes[-1]
    time_dependent = network.sizes[0] > size
    *hidden, (last, _) = network.pairs()
    weights = [network.weights[0][:, :size], *network.weights[1:]]
    if probe is not None:
        trace = _probed_trace(weights, [probe])
    elif network.depth <= 3:
        trace = _closed_form_trace(weights)
    else:
        trace = _probed_trace(weights, torch.eye(size).to(last.weight).unbind())

    def field(t: Tensor, state: Tensor) -> Tensor:
        x = torch.cat([state[:, :size], t], 1) if time_dependent else state[:, :size]
        derivatives = []
        for layer, activation in hidden:
            z = layer(x)
            x = activation(z)
            derivatives.append(activation.derivative(z, x))
        return torch.cat([last(x), trace(derivatives)], 1)

    return field


class _Divergence(nn.Module):
    """`_with_divergence` as a module, for `ODEBlock`."""

    def __init__(self, network: MLP) -> None:
        super().__init__()
        self.network = network

    def forward(self, t: Tensor, state: Tensor) -> Tensor:
        return _with_divergence(self.network, None)(t, state)


def log_normal(z: Tensor) -> Tensor:
    """Return the standard normal's log-density at each row of z [batch, size], as [batch]."""
    return -(z.square().sum(1) + z.shape[1] * log(2 * pi)) / 2


def _reversed(network: MLP) -> Field:
    """Return the field whose flow from 0 to 1 undoes that of `network`."""
    if network.sizes[0] > network.sizes[-1]:
        return lambda t, z: -network(torch.cat([z, 1 - t], 1))
    return lambda _, z: -network(z)


class NormalizingFlow(nn.Module):
    """A continuous normalising flow: the density of x such that z(1) is standard normal, where z(0) = x.

    Along z' = f(t, z), ln p(x) = ln N(z(1)) + ∫ div f dt. Each method takes solver keywords too, which
    replace the constructor's for that call.

    Args:
        field: an `MLP` with hidden layers, or a list of them that apply in turn, each for unit time. It has
            an output for each coordinate. If it has one input more than that, the last input is the time.
        **solver: passed to `nnode.solve`, as in `ODEBlock`.

    Example:
        >>> NormalizingFlow(MLP([3, 16, 2])).log_density(torch.zeros(5, 2)).shape
        torch.Size([5])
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

    def _solve(self, field: Field, state: Tensor, solver: dict[str, Any]) -> Tensor:
        return ode.solve(field, state, state.new_tensor([0.0, 1.0]), **self.solver | solver).ys[-1]

    def forward(self, x: Tensor, probe: Tensor | None = None, **solver: Any) -> tuple[Tensor, Tensor]:
        """Return the image z [batch, size] of x [batch, size], and ln|det ∂z/∂x| [batch].

        The logarithm is exact. With a `probe` of random signs in the shape of x, it is Hutchinson's unbiased
        estimate, which is cheaper for a field of depth 4 or more in many dimensions.
        """
        if x.ndim != 2 or x.shape[1] != self.size:
            raise ModelError(f"This flow takes points of shape [batch, {self.size}], not {list(x.shape)}.")
        state = F.pad(x, (0, 1))
        for network in self.fields:
            state = self._solve(_with_divergence(network, probe), state, solver)
        return state[:, :-1], state[:, -1]

    def inverse(self, z: Tensor, **solver: Any) -> Tensor:
        """Return the points x [batch, size] that the flow maps to z [batch, size]."""
        for network in reversed(self.fields):
            z = self._solve(_reversed(network), z, solver)
        return z

    def log_density(self, x: Tensor, probe: Tensor | None = None, **solver: Any) -> Tensor:
        """Return ln p(x) [batch] for x [batch, size]. `probe` is as in `forward`."""
        z, log_determinant = self(x, probe, **solver)
        return log_normal(z) + log_determinant

    def sample(self, count: int, generator: torch.Generator | None = None, **solver: Any) -> Tensor:
        """Return `count` points drawn from the density, [count, size]. `generator` must be on the CPU."""
        like = next(self.parameters())
        return self.inverse(torch.randn(count, self.size, generator=generator).to(like), **solver)

    def to_blocks(self, **solver: Any) -> nn.Sequential:
        """Return the flow as `ODEBlock`s that share its weights, which map x to (z, ln|det ∂z/∂x|)."""
        return nn.Sequential(
            *(
                ODEBlock(_Divergence(network), augment=int(index == 0), **self.solver | solver)
                for index, network in enumerate(self.fields)
            )
        )
