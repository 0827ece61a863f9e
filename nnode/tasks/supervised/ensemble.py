"""An ensemble of networks that differ in input encoding and sparsity, weighted on the validation rows.

No one setting suits every table. A price may jump from street to street, where a fine encoding of the
coordinates pays. If a few thresholds on a few columns decide the target, a network overfits the other
columns, unless a strong lasso removes them; and that lasso underfits a target that depends on all columns.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Member(NamedTuple):
    """How one network encodes each column of numbers, and how sparse it is.

    Attributes:
        ramps: The bins of the piecewise linear encoding, or 0 for none.
        height: Half the rise of each ramp. Low ramps need large weights, which the penalties resist.
        frequency: The standard deviation of the initial frequencies of a `PeriodicEmbedding`, or 0 for none.
        lasso: The L1 penalty on the first layer's weights, as a multiple of `train.weight_decay`.
        bound: The standard deviations to which its values are clipped, or 0 for none. A skewed column has
            values dozens of deviations out, and too few of them to learn their effect from.
    """

    ramps: int
    height: float = 0.15
    frequency: float = 0.0
    lasso: float = 0.25
    bound: float = 0.0


MEMBERS = (
    Member(ramps=8, height=0.3, lasso=0.2, frequency=8, bound=3),
    Member(ramps=4, height=0.45, lasso=2.5),
    Member(ramps=32, height=0.3, lasso=0.1, bound=3),
    Member(ramps=8, height=0.3, lasso=0.4, frequency=14, bound=3),
)
"""An ensemble's networks take these in turn. They were chosen together, on held-out rows of twelve tables."""
WAVES, EMBEDDING = 16, 4
SELECTIONS_PER_MEMBER = 4


class PeriodicEmbedding(nn.Module):
    """Appends to `[rows, inputs]`, for each of some columns, `EMBEDDING` learned sums of `WAVES` cosines.

    Args:
        columns: The positions of the inputs to embed, which have about unit variance.
        frequency: The standard deviation of the initial frequencies.
    """

    def __init__(self, columns: slice, frequency: float) -> None:
        super().__init__()
        self.columns, count = columns, columns.stop - columns.start
        self.added = count * EMBEDDING
        # Flat, since weight decay applies to matrices, and would pull the frequencies to zero.
        self.frequencies = nn.Parameter(frequency * torch.randn(count * WAVES))
        self.phases = nn.Parameter(2 * math.pi * torch.rand(count * WAVES))
        self.amplitudes = nn.Parameter((2 * torch.rand(count, WAVES, EMBEDDING) - 1) / WAVES**0.5)

    def forward(self, x: Tensor) -> Tensor:
        frequencies, phases = self.frequencies.view(-1, 1, WAVES), self.phases.view(-1, 1, WAVES)
        waves = (x[:, self.columns].T.unsqueeze(2) * frequencies + phases).cos()
        return torch.cat([x, torch.bmm(waves, self.amplitudes).transpose(0, 1).flatten(1)], 1)


class Ensemble(nn.Module):
    """The weighted mean of the outputs of `members`."""

    shares: Tensor
    """`[members]`: their weights, which sum to 1."""

    def __init__(self, members: list[nn.Sequential]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("shares", torch.full((len(members),), 1 / len(members)))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members], 2) @ self.shares

    def weigh(self, outputs: list[Tensor], loss: Callable[[Tensor], float]) -> None:
        """Set the `shares`, from each member's `outputs` on the validation rows and the `loss` of outputs.

        This is greedy forward selection with replacement (Caruana et al. 2004): each round adds one more
        copy of the member that lowers the loss of the mean most.
        """
        counts, total = [0] * len(outputs), torch.zeros_like(outputs[0])
        for size in range(1, SELECTIONS_PER_MEMBER * len(outputs) + 1):
            losses = [loss((total + one) / size) for one in outputs]
            best = losses.index(min(losses))
            counts[best], total = counts[best] + 1, total + outputs[best]
        self.shares.copy_(torch.tensor(counts, dtype=torch.float64) / sum(counts))
