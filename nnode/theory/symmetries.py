"""Changes of an MLP's weights that keep its function.

Each returns a new network. `layer` is the number of a hidden layer and `unit` that of a unit in it, from 0.
"""

from collections.abc import Sequence
from math import isfinite

import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP, Activation
from nnode.theory.layers import Layer, assemble, layers_of

DEGREES = {"relu": 1, "leaky_relu": 1, "identity": 1, "relu3": 3, "heaviside": 0}
"""The positively homogeneous activations, each with the p in φ(cz) = cᵖφ(z) for c > 0."""


def reflection(activation: Activation) -> tuple[float, float, float] | None:
    """Return the (s, m, k) with φ(z) = m·φ(s − z) + k, or None if the activation has no such symmetry."""
    match activation.name:
        case "tanh" | "sine" | "piecewise_linear" | "identity":
            return 0.0, -1.0, 0.0
        case "sigmoid":
            return 0.0, -1.0, 1.0
        case "gaussian":
            return 2 * activation.constants["c"], 1.0, 0.0
    return None


def select_units(layers: list[Layer], index: int, units: Tensor) -> None:
    """Replace hidden layer `index` in the list by the given `units` of it, with their outgoing weights."""
    weight, bias, activation = layers[index]
    layers[index] = Layer(weight[units], bias[units], activation)
    layers[index + 1] = layers[index + 1]._replace(weight=layers[index + 1].weight[:, units])


def _checked_layers(network: MLP, layer: int, unit: int = 0) -> list[Layer]:
    """Return copies of the network's layers. Raise `ModelError` if it has no such hidden layer or unit."""
    layers = layers_of(network)
    if not 0 <= layer < len(layers) - 1:
        raise ModelError(
            f"There is no hidden layer {layer}: the network has {len(layers) - 1}, counted from 0."
        )
    if not 0 <= unit < len(layers[layer].bias):
        raise ModelError(f"There is no unit {unit}: layer {layer} has {len(layers[layer].bias)}, from 0.")
    return layers


def permute(network: MLP, layer: int, order: Sequence[int] | Tensor) -> MLP:
    """Return the network in which unit i of hidden `layer` is the former `order[i]`. All count from 0."""
    layers, units = _checked_layers(network, layer), torch.as_tensor(order)
    size = len(layers[layer].bias)
    if sorted(units.tolist()) != list(range(size)):
        raise ModelError(f"The order must hold each number from 0 to {size - 1} once.")
    select_units(layers, layer, units.long())
    return assemble(layers)


def rescale(network: MLP, layer: int, unit: int, factor: float) -> MLP:
    """Return the network with a unit's incoming weights and bias multiplied by `factor` > 0.

    Its outgoing weights undo that. `layer` and `unit` count from 0, and the activation must be relu,
    leaky_relu, relu3, heaviside or identity.
    """
    layers = _checked_layers(network, layer, unit)
    weight, bias, activation = layers[layer]
    if activation.name not in DEGREES:
        raise ModelError(
            f"Scaling a {activation.name} unit changes the function. {', '.join(DEGREES)} allow it."
        )
    if not (factor > 0 and isfinite(factor)):
        raise ModelError(f"Only a positive factor passes through {activation.name}, not {factor}.")
    weight[unit] *= factor
    bias[unit] *= factor
    layers[layer + 1].weight[:, unit] /= factor ** DEGREES[activation.name]
    return assemble(layers)


def negate(network: MLP, layer: int, unit: int) -> MLP:
    """Return the network with a unit's incoming weights negated, and the biases and next layer corrected.

    `layer` and `unit` count from 0. The activation must be tanh, sigmoid, sine, piecewise_linear, gaussian or
    identity.
    """
    layers = _checked_layers(network, layer, unit)
    (weight, bias, activation), after = layers[layer], layers[layer + 1]
    mirror = reflection(activation)
    if mirror is None:
        raise ModelError(
            f"Negating a {activation.name} unit changes the function. tanh and sigmoid allow it."
        )
    shift, sign, constant = mirror
    weight[unit] *= -1
    bias[unit] = shift - bias[unit]
    after.bias.add_(constant * after.weight[:, unit])
    after.weight[:, unit] *= sign
    return assemble(layers)


def duplicate_unit(network: MLP, layer: int, unit: int, share: float = 0.5) -> MLP:
    """Return the network with a copy of `unit` appended to hidden `layer`. Both count from 0.

    The copy takes `share` of the unit's outgoing weights, by default half, and the unit keeps the rest.
    """
    layers = _checked_layers(network, layer, unit)
    select_units(layers, layer, torch.tensor([*range(len(layers[layer].bias)), unit]))
    layers[layer + 1].weight[:, -1] *= share
    layers[layer + 1].weight[:, unit] *= 1 - share
    return assemble(layers)


def add_dead_unit(network: MLP, layer: int) -> MLP:
    """Return the network with a unit appended to hidden `layer`: random weights in, and zero weights out."""
    layers = layers_of(duplicate_unit(network, layer, 0, share=0))
    layers[layer].weight[-1].normal_()
    layers[layer].bias[-1].normal_()
    return assemble(layers)
