"""Networks made from networks, within the size bounds of Elbrächter, Perekrestenko, Grohs and Bölcskei."""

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
    if isinstance(networks, MLP) or not networks:
        raise ModelError("This operation needs a list of at least one network.")
    listed = [layers_of(network) for network in networks]
    if any(layers[-1].activation.name != "identity" for layers in listed):
        raise ModelError("The calculus takes networks that end on an affine map, with no output activation.")
    dtype = reduce(torch.promote_types, (layers[0].weight.dtype for layers in listed))
    return [[Layer(w.to(dtype), b.to(dtype), a) for w, b, a in layers] for layers in listed]


def _joined(inner: list[Layer], outer: list[Layer]) -> list[Layer]:
    last, first = inner[-1], outer[0]
    if len(last.weight) != first.weight.shape[1]:
        raise ModelError(
            f"The inner network has {len(last.weight)} outputs, "
            f"but the outer one takes {first.weight.shape[1]} inputs."
        )
    merged = Layer(first.weight @ last.weight, first.weight @ last.bias + first.bias, first.activation)
    return [*inner[:-1], merged, *outer[1:]]


def _odd_slope(activation: Activation) -> float:
    """The k in φ(x) − φ(−x) = kx."""
    slopes = {"relu": 1.0, "softplus": 1.0, "silu": 1.0, "gelu": 1.0, "identity": 2.0}
    if activation.name == "leaky_relu":
        slopes["leaky_relu"] = 1 + activation.constants["slope"]
    if not slopes.get(activation.name):
        raise ModelError(
            f"No exact identity can be built from {activation.extra_repr()}, as φ(x) − φ(−x) is no nonzero "
            "multiple of x. Use relu, leaky_relu, softplus, silu or gelu."
        )
    return slopes[activation.name]


def _carrier(size: int, depth: int, activation: Activation, like: torch.Tensor) -> list[Layer]:
    """Layers that hand on x as φ(x) and φ(−x)."""
    slope = _odd_slope(activation)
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
    split, join = torch.cat([eye, -eye]), torch.cat([eye, -eye], dim=1) / slope
    # A ReLU leaves its own output alone, so the two parts need not be joined and split again.
    middle = torch.block_diag(eye, eye) if activation.name == "relu" else split @ join
    hidden = [
        Layer(weight, eye.new_zeros(2 * size), activation) for weight in [split, *[middle] * (depth - 2)]
    ]
    return [*hidden, Layer(join, eye.new_zeros(size), LINEAR)]


def _own_activation(*networks: list[Layer]) -> Activation:
    """The last hidden activation of the first network that has one."""
    return next((layers[-2].activation for layers in networks if len(layers) > 1), Activation("relu"))


def identity(
    size: int, depth: int = 2, activation: ActivationLike = "relu", dtype: torch.dtype | None = None
) -> MLP:
    """x ↦ x on `size` inputs. With ReLU and a depth of 2 or more, its connectivity is 2·size·depth."""
    if size < 1 or depth < 1:
        raise ModelError(f"An identity needs a positive size and depth, not {size} and {depth}.")
    return assemble(_carrier(size, depth, Activation(activation), torch.empty(0, dtype=dtype)))


def compose(*networks: MLP) -> MLP:
    """`compose(f, g)` is x ↦ f(g(x)). The affine maps that meet are merged, so the depth is L₁ + L₂ − 1."""
    layers = reduce(_joined, reversed(_operands(networks)))
    return assemble(layers)


def sparse_compose(outer: MLP, inner: MLP) -> MLP:
    """x ↦ outer(inner(x)) through an identity layer: depth L₁ + L₂ and connectivity at most 2M₁ + 2M₂."""
    second, first = _operands([outer, inner])
    bridge = _carrier(len(first[-1].weight), 2, _own_activation(first, second), first[-1].weight)
    return assemble(_joined(_joined(first, bridge), second))


def pad(network: MLP, depth: int, activation: ActivationLike | None = None) -> MLP:
    """The same function at a greater depth K. The new layers take `activation`, by default the network's.

    With ReLU and d outputs, the connectivity is at most M + dW + 2d(K − L).
    """
    (layers,) = _operands([network])
    if depth < len(layers):
        raise ModelError(f"Padding cannot make a network of depth {len(layers)} as shallow as {depth}.")
    if depth == len(layers):
        return assemble(layers)
    weight, bias, _ = layers[-1]
    carried = Activation(activation) if activation else _own_activation(layers)
    tail = _carrier(len(bias), depth - len(layers) + 1, carried, weight)
    # The bias waits for the last map. Doubled along with the matrix, it would break the bound by d.
    tail[-1] = tail[-1]._replace(bias=bias)
    return assemble(_joined([*layers[:-1], Layer(weight, torch.zeros_like(bias), LINEAR)], tail))


def _side_by_side(networks: Sequence[MLP], shared_input: bool) -> list[Layer]:
    operands = _operands(networks)
    depths, inputs = [len(layers) for layers in operands], [layers[0].weight.shape[1] for layers in operands]
    if len(set(depths)) > 1:
        raise ModelError(f"The networks have depths {depths}. Use pad(network, {max(depths)}) to level them.")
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
    """x ↦ (f₁(x), f₂(x), ...), or (f₁(x₁), f₂(x₂), ...) without a shared input. The connectivity is ΣMᵢ."""
    return assemble(_side_by_side(networks, shared_input))


def linear_combination(
    networks: Sequence[MLP], coefficients: Sequence[float], *, shared_input: bool = True
) -> MLP:
    """x ↦ Σcᵢfᵢ(x), or Σcᵢfᵢ(xᵢ) without a shared input. The connectivity is at most ΣMᵢ."""
    layers = _side_by_side(networks, shared_input)
    outputs = [network.sizes[-1] for network in networks]
    if len(coefficients) != len(networks):
        raise ModelError(f"{len(networks)} networks need as many coefficients, not {len(coefficients)}.")
    if len(set(outputs)) > 1:
        raise ModelError(f"Networks with {outputs} outputs cannot be added.")
    eye = torch.eye(outputs[0]).to(layers[0].weight)
    total = Layer(torch.cat([float(c) * eye for c in coefficients], dim=1), eye.new_zeros(len(eye)), LINEAR)
    return assemble(_joined(layers, [total]))
