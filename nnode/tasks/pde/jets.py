"""A network's partial derivatives in its inputs, by Taylor-mode automatic differentiation.

A jet is a tensor [derivatives, points, features]. Its first axis follows a tuple of multi-indices, in which
`()` is the value and `(0, 0, 1)` is ∂³/∂x₀²∂x₁. Linear maps act on every derivative alike, and activations by
Faà di Bruno's formula. A second-order residual then costs a few forward passes, where nested autograd costs
dozens, and one backward pass gives every point's own gradient in the weights.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cache, partial, reduce
from inspect import signature
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.methods import METHODS
from nnode.nn import MLP, Activation, ODEBlock, ResNet
from nnode.nn.families import ZeroPad
from nnode.nn.fields import TimeInput
from nnode.ode import solve

Index = tuple[int, ...]
"""One partial derivative, as the sorted indices of the coordinates that it is taken in."""
Indices = tuple[Index, ...]

MAX_FIXED_STEPS = 64
"""The most Runge-Kutta steps that stand in for an adaptive solve. Each keeps four evaluations in memory."""
SOLVER_DEFAULTS = {key: signature(solve).parameters[key].default for key in ("rtol", "atol")}


def with_lower_orders(wanted: Iterable[Index]) -> Indices:
    """Return the `wanted` derivatives and all that the chain rule needs for them, by rising order.

    For example, `[(0, 1)]` gives `((), (0,), (1,), (0, 1))`.
    """
    found = {part for index in wanted for size in range(len(index)) for part in combinations(index, size + 1)}
    return ((), *sorted(found, key=lambda index: (len(index), index)))


def _partitions(index: Index) -> Iterator[Indices]:
    """Yield each way to split the entries of `index` into non-empty blocks."""
    if not index:
        yield ()
        return
    for blocks in _partitions(index[1:]):
        yield (index[:1], *blocks)
        for position, block in enumerate(blocks):
            yield (*blocks[:position], index[:1] + block, *blocks[position + 1 :])


@cache
def _chain_rule(indices: Indices) -> list[Counter[tuple[int, ...]]]:
    """Return the terms of Faà di Bruno's formula for each derivative of φ(z) in `indices[1:]`.

    A term is φ⁽ᵏ⁾(z) times k derivatives of z. Each counter maps the positions in `indices` of those k
    factors to the term's coefficient.
    """
    return [
        Counter(tuple(sorted(map(indices.index, blocks))) for blocks in _partitions(index))
        for index in indices[1:]
    ]


def add_constant(jet: Tensor, constant: Tensor) -> Tensor:
    """Add `constant` [features] to the jet's value, in place. Its derivatives do not change."""
    return jet.add_(F.pad(constant[None, None], (0, 0, 0, 0, 0, len(jet) - 1)))


def activate(activation: Activation, jet: Tensor, indices: Indices) -> Tensor:
    """Return the jet of activation(z), given the jet of z, by Faà di Bruno's formula."""
    if activation.name == "identity":
        return jet
    z = jet.unbind()
    outer = activation.derivatives(z[0], len(indices[-1]))
    result = outer[:1]
    for products in _chain_rule(indices):
        terms = []
        for factors, count in products.items():
            term = reduce(torch.mul, (z[factor] for factor in factors), outer[len(factors)])
            terms.append(term if count == 1 else count * term)
        result.append(reduce(torch.add, terms))
    return torch.stack(result)


class JetTape:
    """Runs a network on jets, and records each linear layer so that per-point weight gradients follow.

    Args:
        indices: the derivatives that the jets hold, as `with_lower_orders` returns them.
    """

    def __init__(self, indices: Indices) -> None:
        self.indices = indices
        self.layers: list[nn.Linear] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def on_jets(self, module: Any) -> nn.Module:
        """Return a view of `module`, sharing its weights, that maps a jet to the jet of its output.

        Only the linear layers and activations are replaced, and the module's own `forward` joins them. That
        is right where `supports_jets` holds: all else that such a module does, such as the sums of a
        Runge-Kutta step, is linear, and so acts on each derivative as it does on the value.
        """
        view: Any = copy(module)
        if isinstance(module, ODEBlock):
            view.forward = lambda jet: self.on_jets(_with_fixed_steps(module, jet[0]))(jet)
            return view
        view._modules = {name: self.on_jets(child) for name, child in view._modules.items()}
        if isinstance(module, nn.Linear):
            view.forward = partial(self._linear, module)
        elif isinstance(module, Activation):
            view.forward = partial(activate, module, indices=self.indices)
        elif isinstance(module, TimeInput):
            # The flow's time does not depend on the coordinates, so it joins the value alone.
            view.forward = lambda t, jet: TimeInput.forward(
                view, F.pad(t[:1], (0, 0, 0, 0, 0, len(t) - 1)), jet
            )
        return view

    def _linear(self, layer: nn.Linear, jet: Tensor) -> Tensor:
        """Apply `layer` to a jet, and record its input and output for the Jacobian in the weights."""
        output = add_constant(jet @ layer.weight.T, layer.bias)
        if output.requires_grad:
            self.layers.append(layer)
            self.inputs.append(jet.detach())
            self.outputs.append(output)
        return output

    def add_weight_gradients(self, cotangents: Iterable[Tensor | None], rows: dict[Tensor, Tensor]) -> None:
        """Add each point's own gradient in the weights to `rows`.

        Points do not interact, so one backward pass of a sum over points gives each point's cotangent at each
        layer. That point's weight gradient is the outer product of the cotangent and the layer's input.

        Args:
            cotangents: the gradient of that sum in each of `self.outputs`, or None where it is zero.
            rows: for each parameter, a tensor [its entries, points] to add to.
        """
        for layer, jet, cotangent in zip(self.layers, self.inputs, cotangents, strict=True):
            if cotangent is None:
                continue
            # With the points last, each product runs along contiguous memory.
            jet, cotangent = jet.mT.contiguous(), cotangent.mT.contiguous()
            weight = rows[layer.weight].unflatten(0, layer.weight.shape)
            for inputs, output_gradient in zip(jet, cotangent, strict=True):
                weight.addcmul_(output_gradient[:, None], inputs)
            rows[layer.bias] += cotangent[0]


@torch.no_grad()
def _with_fixed_steps(block: ODEBlock, states: Tensor) -> ResNet:
    """Return a ResNet on the block's fields that maps `states` [points, features] as the block does.

    An adaptive block gives the fewest steps of RK4, by doubling, that match its solve within its tolerances.
    A solution that is fitted through them then differs from the block's own by no more than those.
    """
    if not METHODS[block.method].adaptive:
        return block.to_resnet()
    wanted, steps, options = block(states), 1, SOLVER_DEFAULTS | block.solver
    allowed = options["atol"] + options["rtol"] * wanted.norm(dim=1)
    while True:
        network = block.to_resnet(steps * len(block.fields), "rk4")
        if steps >= MAX_FIXED_STEPS or ((network(states) - wanted).norm(dim=1) <= allowed).all():
            return network
        steps *= 2


def supports_jets(module: nn.Module) -> bool:
    """Return whether `JetTape` can run this module.

    It runs MLPs, plain ResNets and ODE blocks, if they have no frozen weights and do not pad their own
    state. Subclasses are excluded, since their `forward` may do anything.
    """
    if type(module) in (nn.Sequential, TimeInput):
        return all(map(supports_jets, module.children()))
    if type(module) is ResNet or type(module) is ODEBlock:
        return not module.augment and all(map(supports_jets, module.fields))
    if type(module) is nn.Linear:
        return module.bias is not None and module.weight.requires_grad and module.bias.requires_grad
    return type(module) in (Activation, ZeroPad) or (
        type(module) is MLP and all(map(supports_jets, module.layers))
    )


def by_autograd(outputs: Tensor, points: Tensor, indices: Indices) -> Tensor:
    """Return the jet of any module's `outputs` [points, features] by nested autograd.

    `points` [points, coordinates] must require a gradient, and each row of `outputs` depend on its own only.
    """
    columns = []
    for column in outputs.unbind(1):
        known: dict[Index, Tensor] = {(): column}
        gradients: dict[Index, Tensor] = {}
        for index in indices[1:]:
            lower = index[:-1]
            if lower not in gradients:
                # The added zero keeps a derivative that has become constant in the graph.
                total = known[lower].sum() + 0 * points.square().sum()
                (gradients[lower],) = torch.autograd.grad(total, points, create_graph=True)
            known[index] = gradients[lower][:, index[-1]]
        columns.append(torch.stack(list(known.values())))
    return torch.stack(columns, dim=2)
