"""Backpropagation written out by the δ recursion, with no autograd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.theory.layers import layers_of


@dataclass(frozen=True)
class Backpropagation:
    """The intermediate values of `backpropagate`. Each list has an entry for each affine map, in order."""

    z: list[Tensor]
    """The pre-activations, [samples, units]."""
    a: list[Tensor]
    """The activations φ(z). The last is the network's output."""
    delta: list[Tensor]
    """The derivative of each sample's own loss in z, [samples, units]."""
    weight_gradients: list[Tensor]
    """The gradient of `loss` in each matrix, [outputs, inputs]."""
    bias_gradients: list[Tensor]
    """The gradient of `loss` in each bias, [outputs]."""
    loss: Tensor
    """The quadratic cost: the mean over samples of ½‖y − F(x)‖². The gradients are of this mean."""


def backpropagate(network: MLP, x: Tensor, y: Tensor) -> Backpropagation:
    """Differentiate the cost ½‖y − F(x)‖², averaged over samples, by the δ recursion.

    Args:
        network: the MLP F. Its weights and their `grad` are not changed.
        x: the inputs, [samples, inputs], or [inputs] for one sample.
        y: the targets, [samples, outputs], or [outputs] for one sample, or [samples] for one output.
    """
    layers = layers_of(network)
    x, y = (torch.atleast_2d(torch.as_tensor(data).detach().to(layers[0].weight)) for data in (x, y))
    inputs, outputs = network.sizes[0], network.sizes[-1]
    if outputs == 1 and y.shape == (1, len(x)):
        y = y.T
    if x.shape != (len(x), inputs) or y.shape != (len(x), outputs):
        raise ModelError(
            f"This network needs x of shape [samples, {inputs}] and y of shape [samples, {outputs}], "
            f"not {list(x.shape)} and {list(y.shape)}."
        )

    z, a = [], [x]
    for weight, bias, activation in layers:
        z.append(a[-1] @ weight.T + bias)
        a.append(activation(z[-1]))

    delta = [layers[-1].activation.derivative(z[-1]) * (a[-1] - y)]
    for index in reversed(range(len(layers) - 1)):
        delta.insert(0, layers[index].activation.derivative(z[index]) * (delta[0] @ layers[index + 1].weight))

    return Backpropagation(
        z=z,
        a=a[1:],
        delta=delta,
        weight_gradients=[error.T @ before / len(x) for error, before in zip(delta, a[:-1], strict=True)],
        bias_gradients=[error.mean(0) for error in delta],
        loss=(y - a[-1]).square().sum(1).mean() / 2,
    )
