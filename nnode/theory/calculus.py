"""Networks built exactly from others, with known sizes.

The size bounds are those of Elbrächter, Perekrestenko, Grohs and Bölcskei. L is a network's depth, W its
width and M its connectivity, the number of nonzero weights and biases. Operands must be MLPs without an
output activation, and each result has its own copies of the weights.
"""

from collections.abc import Sequence
from functools import reduce
from numbers import Integral

import torch

from nnode.config.model import MAX_DEPTH, MAX_WEIGHTS
from nnode.errors import ModelError
from nnode.nn import MLP, Activation
from nnode.nn.activations import ActivationLike
from nnode.theory.layers import LINEAR, Layer, assemble, layers_of


def _operands(networks: Sequence[MLP]) -> list[list[Layer]]:
    """Return each network's layers, checked and converted to a common dtype."""
    if isinstance(networks, MLP) or not networks:
        raise ModelError("This operation needs a list of at least one network.")
    listed = [layers_of(network) for network in networks]
    if any(layers[-1].activation.name != "identity" for layers in listed):
        raise ModelError("The calculus takes networks that end on an affine map, with no output activation.")
    dtype = reduce(torch.promote_types, (layers[0].weight.dtype for layers in listed))
    return [[Layer(w.to(dtype), b.to(dtype), a) for w, b, a in layers] for layers in listed]


def _composed(inner: list[Layer], outer: list[Layer]) -> list[Layer]:
    """Return the layers of outer(inner(x)), with inner's last and outer's first affine map merged."""
    last, first = inner[-1], outer[0]
    if len(last.weight) != first.weight.shape[1]:
        raise ModelError(
            f"The inner network has {len(last.weight)} outputs, "
            f"but the outer one takes {first.weight.shape[1]} inputs."
        )
    merged = Layer(first.weight @ last.weight, first.weight @ last.bias + first.bias, first.activation)
    return [*inner[:-1], merged, *outer[1:]]


def _identity_factor(activation: Activation) -> float:
    """Return the k ≠ 0 with φ(x) − φ(−x) = kx. Raise `ModelError` if there is none."""
    factors = {"relu": 1.0, "softplus": 1.0, "silu": 1.0, "gelu": 1.0, "identity": 2.0}
    if activation.name == "leaky_relu":
        factors["leaky_relu"] = 1 + activation.constants["slope"]
    if not factors.get(activation.name):
        raise ModelError(
            f"No exact identity can be built from {activation.extra_repr()}, as φ(x) − φ(−x) is no nonzero "
            "multiple of x. Use relu, leaky_relu, softplus, silu or gelu."
        )
    return factors[activation.name]


def _identity_layers(size: int, depth: int, activation: Activation, like: torch.Tensor) -> list[Layer]:
    """Return `depth` layers that compute the identity, holding x as φ(x) and φ(−x) in between."""
    factor = _identity_factor(activation)
    if not (isinstance(size, Integral) and isinstance(depth, Integral)):
        raise ModelError(f"A size and a depth are whole numbers, not {size} and {depth}.")
    if depth > MAX_DEPTH or 4 * size**2 * depth > MAX_WEIGHTS:
        raise ModelError(
            f"An identity of size {size:,} and depth {depth:,} is too large. "
            f"The limits are {MAX_DEPTH:,} layers and {MAX_WEIGHTS:,} stored weights."
        )
    eye = torch.eye(size).to(like)
    if depth == 1:
        return [Layer(eye, eye.new_zeros(size), LINEAR)]
    split, join = torch.cat([eye, -eye]), torch.cat([eye, -eye], dim=1) / factor
    # A ReLU leaves its own output alone, so the two parts need not be joined and split again.
    middle = torch.block_diag(eye, eye) if activation.name == "relu" else split @ join
    hidden = [
        Layer(weight, eye.new_zeros(2 * size), activation) for weight in [split, *[middle] * (depth - 2)]
    ]
    return [*hidden, Layer(join, eye.new_zeros(size), LINEAR)]


def _own_activation(*networks: list[Layer]) -> Activation:
    """Return the last hidden activation of the first network that has one, or else ReLU."""
    return next((layers[-2].activation for layers in networks if len(layers) > 1), Activation("relu"))


def identity(
    size: int, depth: int = 2, activation: ActivationLike = "relu", dtype: torch.dtype | None = None
) -> MLP:
    """Return an MLP that computes x ↦ x. With ReLU and depth ≥ 2, its connectivity is 2·size·depth.

    Args:
        size: the number of inputs.
        depth: the number of affine maps, 2 by default.
        activation: `"relu"` by default, or leaky_relu, softplus, silu or gelu.
        dtype: that of the weights; torch's default if None.
    """
    if size < 1 or depth < 1:
        raise ModelError(f"An identity needs a positive size and depth, not {size} and {depth}.")
    return assemble(_identity_layers(size, depth, Activation(activation), torch.empty(0, dtype=dtype)))


def compose(*networks: MLP) -> MLP:
    """Return the composition of the networks: `compose(f, g)` is x ↦ f(g(x)).

    Adjacent affine maps are multiplied into one, so the depth is L₁ + L₂ − 1.
    """
    layers = reduce(_composed, reversed(_operands(networks)))
    return assemble(layers)


def sparse_compose(outer: MLP, inner: MLP) -> MLP:
    """Return x ↦ outer(inner(x)), joined by an identity layer.

    The depth is L₁ + L₂, and with ReLU the connectivity is at most 2M₁ + 2M₂, for which `compose` has no
    bound.
    """
    second, first = _operands([outer, inner])
    bridge = _identity_layers(len(first[-1].weight), 2, _own_activation(first, second), first[-1].weight)
    return assemble(_composed(_composed(first, bridge), second))


def pad(network: MLP, depth: int, activation: ActivationLike | None = None) -> MLP:
    """Return an MLP that computes the same function with `depth` affine maps, by adding identity layers.

    The new layers have `activation`, by default the network's last hidden one. With ReLU and d outputs, the
    connectivity is at most M + dW + 2d(depth − L).
    """
    (layers,) = _operands([network])
    if depth < len(layers):
        raise ModelError(f"Padding cannot make a network of depth {len(layers)} as shallow as {depth}.")
    if depth == len(layers):
        return assemble(layers)
    weight, bias, _ = layers[-1]
    new_activation = Activation(activation) if activation else _own_activation(layers)
    tail = _identity_layers(len(bias), depth - len(layers) + 1, new_activation, weight)
    # The bias moves to the last map. Left here it would be doubled with the matrix, and exceed the bound.
    tail[-1] = tail[-1]._replace(bias=bias)
    return assemble(_composed([*layers[:-1], Layer(weight, torch.zeros_like(bias), LINEAR)], tail))


def _parallel_layers(networks: Sequence[MLP], shared_input: bool) -> list[Layer]:
    """Return the layers of the networks side by side, as block-diagonal matrices."""
    operands = _operands(networks)
    depths, inputs = [len(layers) for layers in operands], [layers[0].weight.shape[1] for layers in operands]
    if len(set(depths)) > 1:
        raise ModelError(
            f"The networks have depths {depths}. Use pad(network, {max(depths)}) to make them equal."
        )
    if shared_input and len(set(inputs)) > 1:
        raise ModelError(f"Networks with {inputs} inputs cannot share one. Pass shared_input=False.")
    stacked = []
    for index, level in enumerate(zip(*operands, strict=True)):
        weights, biases, activations = zip(*level, strict=True)
        if any(activation.spec != activations[0].spec for activation in activations):
            names = ", ".join(activation.extra_repr() for activation in activations)
            raise ModelError(f"One layer has one activation, but the networks' layers {index} have {names}.")
        weight = torch.cat(weights) if shared_input and index == 0 else torch.block_diag(*weights)
        stacked.append(Layer(weight, torch.cat(biases), activations[0]))
    return stacked


def parallel(networks: Sequence[MLP], *, shared_input: bool = True) -> MLP:
    """Return x ↦ (f₁(x), f₂(x), ...), with connectivity ΣMᵢ.

    Args:
        networks: MLPs with the same depth and activations. `pad` makes depths equal.
        shared_input: True by default. With False, the input is (x₁, x₂, ...) and fᵢ reads xᵢ.
    """
    return assemble(_parallel_layers(networks, shared_input))


def linear_combination(
    networks: Sequence[MLP], coefficients: Sequence[float], *, shared_input: bool = True
) -> MLP:
    """Return x ↦ Σcᵢfᵢ(x), with connectivity at most ΣMᵢ.

    Args:
        networks: MLPs with the same depth, activations and number of outputs.
        coefficients: a number cᵢ for each.
        shared_input: True by default. With False, the input is (x₁, x₂, ...) and fᵢ reads xᵢ.
    """
    layers = _parallel_layers(networks, shared_input)
    outputs = [network.sizes[-1] for network in networks]
    if len(coefficients) != len(networks):
        raise ModelError(f"{len(networks)} networks need as many coefficients, not {len(coefficients)}.")
    if len(set(outputs)) > 1:
        raise ModelError(f"Networks with {outputs} outputs cannot be added.")
    eye = torch.eye(outputs[0]).to(layers[0].weight)
    total = Layer(torch.cat([float(c) * eye for c in coefficients], dim=1), eye.new_zeros(len(eye)), LINEAR)
    return assemble(_composed(layers, [total]))
