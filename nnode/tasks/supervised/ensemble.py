"""An ensemble of networks that read numbers at different resolutions, weighted on the validation rows.

No one resolution suits every table. A price may jump from street to street, where a fine encoding of the
coordinates pays, while on a smooth and noisy target the same encoding only fits the noise.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Resolution(NamedTuple):
    """How one member encodes each column of numbers."""

    ramps: int
    frequency: float
    """The standard deviation of the initial frequencies of a `PeriodicEmbedding`, or 0 for none."""


RESOLUTIONS = (Resolution(8, 0), Resolution(8, 12), Resolution(32, 0), Resolution(8, 5))
"""The members take these in turn."""
WAVES, EMBEDDING = 16, 4
SELECTIONS_PER_MEMBER = 2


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

        This is forward selection with replacement. It starts from one copy of each member and adds few, so
        that a small validation set cannot move the weights far from equal.
        """
        counts, total = [1] * len(outputs), torch.stack(outputs).sum(0)
        for _ in range(SELECTIONS_PER_MEMBER * len(outputs)):
            losses = [loss((total + one) / (sum(counts) + 1)) for one in outputs]
            best = losses.index(min(losses))
            counts[best], total = counts[best] + 1, total + outputs[best]
        self.shares.copy_(torch.tensor(counts, dtype=torch.float64) / sum(counts))
