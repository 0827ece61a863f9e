"""A network as a plain list of matrices, biases and activations, which is the form that proofs use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP, Activation

LINEAR = Activation("identity")


class Layer(NamedTuple):
    """The map x ↦ activation(weight @ x + bias)."""

    weight: Tensor
    bias: Tensor
    activation: Activation


def layers_of(network: MLP) -> list[Layer]:
    """Return copies of the network's layers, which may be changed in place."""
    if not isinstance(network, MLP):
        raise ModelError(f"This takes an nnode.nn.MLP, not a {type(network).__name__}.")
    return [
        Layer(layer.weight.detach().clone(), layer.bias.detach().clone(), activation)
        for layer, activation in network.pairs()
    ]


def assemble(layers: Sequence[Layer]) -> MLP:
    """Return the MLP with these layers. It undoes `layers_of`."""
    weights, biases, activations = zip(*layers, strict=True)
    return MLP.from_weights(weights, biases, activations[:-1], activations[-1])


def relu_network(*maps: tuple[Sequence[Sequence[float]], Sequence[float]]) -> MLP:
    """Return the float64 ReLU network with these (matrix, bias) pairs."""
    weights = [torch.tensor(weight, dtype=torch.float64) for weight, _ in maps]
    return MLP.from_weights(weights, [torch.tensor(bias, dtype=torch.float64) for _, bias in maps])
