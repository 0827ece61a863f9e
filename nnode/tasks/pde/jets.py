"""Partial derivatives carried forward through a network's layers.

A jet is a tensor [derivatives, points, features]. Its first axis follows a tuple of indices, in which `()`
is the value and `(0, 0, 1)` is ∂³/∂x₀²∂x₁. Affine maps act on every derivative alike, and activations by
Faà di Bruno's formula. A second-order residual then costs a few forward passes, where nested autograd
costs dozens, and one backward pass gives every point's own gradient.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from itertools import combinations

import torch
from torch import Tensor, nn

from nnode.methods import METHODS
from nnode.nn import MLP, Activation, ODEBlock, ResNet

Index = tuple[int, ...]
"""The coordinates of a partial derivative, sorted."""
Indices = tuple[Index, ...]


def closure(wanted: Iterable[Index]) -> Indices:
    """These derivatives and all that they are built from, by rising order."""
    found = {part for index in wanted for size in range(len(index)) for part in combinations(index, size + 1)}
    return ((), *sorted(found, key=lambda index: (len(index), index)))


def _partitions(index: Index) -> Iterator[Indices]:
    if not index:
        yield ()
        return
    for blocks in _partitions(index[1:]):
        yield (index[:1], *blocks)
        for place, block in enumerate(blocks):
            yield (*blocks[:place], index[:1] + block, *blocks[place + 1 :])


@cache
def _chain_rule(indices: Indices) -> list[Counter[tuple[int, ...]]]:
    """For each derivative of φ(z), the products of z's derivatives in it, and how often each occurs."""
    return [
        Counter(tuple(sorted(map(indices.index, blocks))) for blocks in _partitions(index))
        for index in indices[1:]
    ]


def _slopes(activation: Activation, z: Tensor, order: int) -> list[Tensor]:
    """φ(z), φ'(z), ... up to `order`."""
    slopes = [activation(z)]
    if order:
        slopes.append(activation.derivative(z, slopes[0]))
    if order > 1 and activation.name == "tanh":
        slopes.append(-2 * slopes[0] * slopes[1])
    if order > 1 and activation.name == "sine":
        while len(slopes) <= order:
            slopes.append(-(activation.constants["frequency"] ** 2) * slopes[-2])
    if len(slopes) <= order:
        with torch.enable_grad():
            z = z if z.requires_grad else z.detach().requires_grad_()
            slopes = _slopes(activation, z, 1)
            while len(slopes) <= order:
                slopes += torch.autograd.grad(slopes[-1].sum(), z, create_graph=True)
    return slopes


def activate(activation: Activation, jet: Tensor, indices: Indices, bias: Tensor | None = None) -> Tensor:
    """The jet of activation(z + bias) from the jet of z."""
    z = list(jet.unbind())
    if bias is not None:
        z[0] = z[0] + bias
    if activation.name == "identity":
        return torch.stack(z)
    slopes = _slopes(activation, z[0], len(indices[-1]))
    result = slopes[:1]
    for products in _chain_rule(indices):
        terms = []
        for factors, count in products.items():
            term = reduce(torch.mul, (z[factor] for factor in factors), slopes[len(factors)])
            terms.append(term if count == 1 else count * term)
        result.append(reduce(torch.add, terms))
    return torch.stack(result)


IDENTITY = Activation("identity")


class Tape:
    """One forward pass of jets, which remembers what entered and left each affine map."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices
        self.layers: list[nn.Linear] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def push(self, module: nn.Module, jet: Tensor) -> Tensor:
        """The jet of the module's output, for a module of which `carries` holds."""
        if isinstance(module, nn.Linear):
            return self._layer(module, IDENTITY, jet)
        if isinstance(module, Activation):
            return activate(module, jet, self.indices)
        if isinstance(module, MLP):
            return reduce(lambda jet, pair: self._layer(pair[0], pair[1], jet), module.pairs(), jet)
        if isinstance(module, nn.Sequential):
            return reduce(lambda jet, part: self.push(part, jet), module, jet)
        flow = module.to_resnet() if isinstance(module, ODEBlock) else module
        assert isinstance(flow, ResNet)
        # A Runge-Kutta step is linear in its slopes, so the jet of a step is the step of the jets.
        fields = [_Pushed(self, field) for field in flow.fields]
        return ResNet(fields, flow.depth, method=flow.method, duration=flow.duration)(jet)

    def _layer(self, layer: nn.Linear, activation: Activation, jet: Tensor) -> Tensor:
        z = jet @ layer.weight.T
        if z.requires_grad:
            self.layers.append(layer)
            self.inputs.append(jet.detach())
            self.outputs.append(z)
        return activate(activation, z, self.indices, layer.bias)

    def fill(self, cotangents: Iterable[Tensor | None], rows: dict[Tensor, Tensor]) -> None:
        """Add each point's gradient to `rows`, zeroed [weights, points] tensors, one for each parameter.

        `cotangents` are those of `outputs`.
        """
        for layer, jet, cotangent in zip(self.layers, self.inputs, cotangents, strict=True):
            if cotangent is None:
                continue
            # With the points last, each product runs along contiguous memory.
            jet, cotangent = jet.mT.contiguous(), cotangent.mT.contiguous()
            weight = rows[layer.weight].unflatten(0, layer.weight.shape)
            for entering, leaving in zip(jet, cotangent, strict=True):
                weight.addcmul_(leaving[:, None], entering)
            rows[layer.bias] += cotangent[0]


class _Pushed(nn.Module):
    def __init__(self, tape: Tape, field: nn.Module) -> None:
        super().__init__()
        self.tape, self.field = tape, field

    def forward(self, jet: Tensor) -> Tensor:
        return self.tape.push(self.field, jet)


def carries(module: nn.Module) -> bool:
    """Whether a `Tape` can push jets through this module."""
    if type(module) is nn.Sequential:
        return all(map(carries, module))
    if type(module) is ResNet or (type(module) is ODEBlock and not METHODS[module.method].adaptive):
        return not module.augment and all(map(carries, module.fields))
    if type(module) is nn.Linear:
        return module.bias is not None and module.weight.requires_grad and module.bias.requires_grad
    return type(module) is Activation or (type(module) is MLP and all(map(carries, module.layers)))


def by_autograd(outputs: Tensor, points: Tensor, indices: Indices) -> Tensor:
    """The jet of `outputs` [points, features] by nested autograd, which serves any module."""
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
