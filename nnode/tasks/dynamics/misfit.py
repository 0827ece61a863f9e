"""Residuals: how far simulated outputs are from the observations, on the scale of the loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

LEAST_SQUARES = ("nmse", "mse", "log_mse")
FAILED = 1e3
"""The residual of an observation that the simulation never reached, and the largest of any other."""
FLOOR = 1e-3
"""Below this part of the observation, the logarithm goes on as a line, so a negative value is pulled back."""


@dataclass(frozen=True)
class Misfit:
    spread: tuple[float, ...]
    """What the error of each output is divided by."""
    logarithmic: bool = False

    def __call__(self, simulated: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals, shaped like `observed` and zero where it is NaN, and their slopes."""
        missing, failed = observed.isnan(), ~simulated.isfinite()[:, :, None]
        observed = observed.where(~missing, 1.0)
        simulated = simulated[:, :, None].where(~failed, observed)
        if self.logarithmic:
            ratio = simulated / observed
            floored = ratio.clamp(min=FLOOR)
            residuals, slopes = floored.log() + (ratio - floored) / FLOOR, 1 / (floored * observed)
        else:
            slopes = 1 / observed.new_tensor(self.spread)
            residuals = (simulated - observed) * slopes
        failed = failed | (residuals.abs() > FAILED)
        residuals = residuals.masked_fill(failed, FAILED).masked_fill(missing, 0.0)
        return residuals, torch.where(failed | missing, 0.0, slopes)
