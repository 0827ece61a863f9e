"""The step decoder: one small network, shared by all steps of the horizon, that refines each forecast.

The main network, which reads the whole window, has separate output weights for every step. So it must learn a
rule such as "rain halves the morning peak" once for each distance ahead. The decoder learns it once.

A *sample* is one window, or one target of one window where the targets are forecast separately.
"""

import torch
from torch import Tensor, nn

from nnode.nn.mlp import MLP
from nnode.tasks.forecast.scaling import ClampedStandardize

CODE = 8
"""The size of the latent vector that the main network gives the decoder, beside its output at each step."""
WIDTH = 64


class StepDecoder(nn.Module):
    """Maps a step's inputs to a correction for each of `targets`.

    Args:
        measured: The inputs that are measurements, which are clamped to their training range.
        bounded: The inputs that are of order 1 already, such as the calendar.
        targets: The number of corrections.
        members: The networks of the ensemble, each of which has a decoder of its own.
    """

    def __init__(self, measured: int, bounded: int, targets: int, members: int) -> None:
        super().__init__()
        self.measured = ClampedStandardize(measured)
        sizes = [measured + bounded + targets + CODE, WIDTH, WIDTH, targets]
        networks = [MLP(sizes, "relu") for _ in range(members)]
        for network in networks:
            for parameter in network.layers[-1].parameters():
                nn.init.zeros_(parameter)
        self.networks = nn.ModuleList(networks)

    def inputs(self, measured: Tensor, bounded: Tensor) -> Tensor:
        """Return the inputs that all members share. They and the arguments are `[samples, steps, ...]`."""
        return torch.cat([self.measured(measured), bounded], 2)

    def forward(self, member: int, inputs: Tensor, forecast: Tensor, code: Tensor) -> Tensor:
        """Return `forecast` plus the decoder's output, `[samples, steps, targets]`.

        Args:
            member: The index of the ensemble member whose decoder is used.
            inputs: `[samples, steps, measured + bounded]`, from the method `inputs`.
            forecast: `[samples, steps, targets]`, the main network's output, before it is scaled and added to
                any linear forecast.
            code: `[samples, CODE]`, the main network's latent vector.
        """
        code = code.unsqueeze(1).expand(-1, forecast.shape[1], -1)
        return forecast + self.networks[member](torch.cat([inputs, forecast, code], 2))
