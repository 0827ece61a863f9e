"""The feedforward network."""

from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from typing import Self, cast

import torch
from torch import Tensor, nn

from nnode.errors import ModelError
from nnode.nn.activations import Activation, ActivationLike


class MLP(nn.Module):
    """A multilayer perceptron from [..., sizes[0]] to [..., sizes[-1]].

    Args:
        sizes: the units in each layer, input and output included. `[8, 64]` is a single affine map.
        activation: what follows each affine map but the last, `"tanh"` by default: anything that `Activation`
            takes, or a list with one for each hidden layer.
        output_activation: what follows the last affine map; nothing by default.

    Example:
        >>> MLP([3, 16, 1], "relu")(torch.zeros(5, 3)).shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: ActivationLike | Sequence[ActivationLike] = "tanh",
        output_activation: ActivationLike | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(sizes, Sized) or len(sizes) < 2 or any(size < 1 or size % 1 for size in sizes):
            raise ModelError(f"An MLP needs a list of two or more positive sizes, input first, not {sizes}.")
        sizes = [int(size) for size in sizes]
        hidden = len(sizes) - 2
        if isinstance(activation, str) or not isinstance(activation, Sequence):
            activation = [Activation(activation)] * hidden
        if len(activation) != hidden:
            raise ModelError(f"{len(activation)} activations were given for {hidden} hidden layers.")
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.activations = nn.ModuleList(map(Activation, [*activation, output_activation or "identity"]))

    @classmethod
    def from_weights(
        cls,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        activation: ActivationLike | Sequence[ActivationLike] = "relu",
        output_activation: ActivationLike | None = None,
    ) -> Self:
        """Return the MLP with copies of these weights, in their dtype.

        Args:
            weights: each affine map's matrix, [outputs, inputs], first to last.
            biases: each map's bias, [outputs].
            activation: as in the constructor, but `"relu"` by default.
            output_activation: as in the constructor.
        """
        if not weights or len(weights) != len(biases) or any(weight.ndim != 2 for weight in weights):
            raise ModelError("A network needs one or more matrices, and as many biases.")
        sizes = [weights[0].shape[1], *(len(weight) for weight in weights)]
        for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            if weight.shape[1] != sizes[index] or bias.shape != (len(weight),):
                raise ModelError(
                    f"Affine map {index} receives {sizes[index]} values, "
                    f"but has a matrix of shape {list(weight.shape)} and a bias of shape {list(bias.shape)}."
                )
        # The random weights are thrown away, so drawing them must not move the caller's random stream.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            network = cls(sizes, activation, output_activation)
        for (layer, _), weight, bias in zip(network.pairs(), weights, biases, strict=True):
            layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
            layer.bias = nn.Parameter(bias.detach().to(weight, copy=True))
        return network

    def pairs(self) -> Iterator[tuple[nn.Linear, Activation]]:
        """Iterate over (affine map, the activation after it). The last activation is the output's."""
        return cast(Iterator[tuple[nn.Linear, Activation]], zip(self.layers, self.activations, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        """Map x [..., inputs] to [..., outputs]. A float64 network accepts float32 inputs too."""
        pairs = list(self.pairs())
        first = pairs[0][0]
        if x.shape[-1:] != (first.in_features,):
            raise ModelError(
                f"An MLP of sizes {self.sizes} takes [..., {first.in_features}], not {list(x.shape)}."
            )
        # `nnode.theory` builds float64 networks, and torch makes float32 points by default.
        if x.dtype == torch.float32 and first.weight.dtype == torch.float64:
            x = x.double()
        for layer, activation in pairs:
            x = activation(layer(x))
        return x

    @property
    def weights(self) -> list[Tensor]:
        """The matrices, each [outputs, inputs], first to last. They are the parameters, not copies."""
        return [layer.weight for layer, _ in self.pairs()]

    @property
    def biases(self) -> list[Tensor]:
        """The biases, first to last. They are the parameters, not copies."""
        return [layer.bias for layer, _ in self.pairs()]

    @property
    def sizes(self) -> list[int]:
        """The units in each layer, input and output included."""
        return [self.weights[0].shape[1], *(len(weight) for weight in self.weights)]

    @property
    def depth(self) -> int:
        """The number of affine maps."""
        return len(self.layers)

    @property
    def width(self) -> int:
        """The size of the largest layer, input and output included."""
        return max(self.sizes)

    @property
    def connectivity(self) -> int:
        """The number of nonzero weights and biases."""
        return sum(int(tensor.count_nonzero()) for tensor in self.parameters())
