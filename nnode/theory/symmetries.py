"""Changes of a network's weights that keep its function. Hidden layers and units count from 0."""

from collections.abc import Sequence
from math import isfinite

import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP, Activation
from nnode.theory.layers import Layer, assemble, layers_of

DEGREES = {"relu": 1, "leaky_relu": 1, "identity": 1, "relu3": 3, "heaviside": 0}
"""The p in φ(cz) = cᵖφ(z), for c > 0."""


def reflection(activation: Activation) -> tuple[float, float, float] | None:
    """The (s, m, k) in φ(z) = m·φ(s − z) + k, if there are any."""
    match activation.name:
        case "tanh" | "sine" | "piecewise_linear" | "identity":
            return 0.0, -1.0, 0.0
        case "sigmoid":
            return 0.0, -1.0, 1.0
        case "gaussian":
            return 2 * activation.constants["c"], 1.0, 0.0
    return None


def select_units(layers: list[Layer], index: int, units: Tensor) -> None:
    """Rebuild a hidden layer from these of its units, in this order."""
    weight, bias, activation = layers[index]
    layers[index] = Layer(weight[units], bias[units], activation)
    layers[index + 1] = layers[index + 1]._replace(weight=layers[index + 1].weight[:, units])


def _opened(network: MLP, layer: int, unit: int = 0) -> list[Layer]:
    layers = layers_of(network)
    if not 0 <= layer < len(layers) - 1:
        raise ModelError(
            f"There is no hidden layer {layer}: the network has {len(layers) - 1}, counted from 0."
        )
    if not 0 <= unit < len(layers[layer].bias):
        raise ModelError(f"There is no unit {unit}: layer {layer} has {len(layers[layer].bias)}, from 0.")
    return layers


def permute(network: MLP, layer: int, order: Sequence[int] | Tensor) -> MLP:
    """The network with the units of a hidden layer in another order."""
    layers, units = _opened(network, layer), torch.as_tensor(order)
    size = len(layers[layer].bias)
    if sorted(units.tolist()) != list(range(size)):
        raise ModelError(f"The order must hold each number from 0 to {size - 1} once.")
    select_units(layers, layer, units.long())
    return assemble(layers)


def rescale(network: MLP, layer: int, unit: int, factor: float) -> MLP:
    """The network with a ReLU-like unit's input scaled by `factor` > 0, and its output scaled back."""
    layers = _opened(network, layer, unit)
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
    """The network with a unit mirrored: odd like tanh, logistic (which corrects a bias), or Gaussian."""
    layers = _opened(network, layer, unit)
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
    """The network with a copy of a unit, placed last, that takes over `share` of its outgoing weights."""
    layers = _opened(network, layer, unit)
    select_units(layers, layer, torch.tensor([*range(len(layers[layer].bias)), unit]))
    layers[layer + 1].weight[:, -1] *= share
    layers[layer + 1].weight[:, unit] *= 1 - share
    return assemble(layers)


def add_dead_unit(network: MLP, layer: int) -> MLP:
    """The network with one more unit, placed last, with random incoming weights and no outgoing ones."""
    layers = layers_of(duplicate_unit(network, layer, 0, share=0))
    layers[layer].weight[-1].normal_()
    layers[layer].bias[-1].normal_()
    return assemble(layers)
