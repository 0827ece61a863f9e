"""Residuals: how far simulated outputs are from the observations, in units of the assumed noise."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nnode.tasks.dynamics.scales import Scales

LEAST_SQUARES = ("nmse", "mse", "log_mse")
"""The values of `train.loss` that an `ErrorModel` stands for."""
FAILED = 1e3
"""The residual of an observation that the simulation never reached, and the largest of any other. It is
finite so that one failed window does not make a loss that cannot be compared."""
LOG_FLOOR = 1e-3
"""Where the output is below this fraction of the observation, the logarithm goes on as a line. A negative
output then has a gradient."""


@dataclass(frozen=True)
class ErrorModel:
    """Divides each output's error by its `scale`, in that output's units.

    If `logarithmic`, the residual is instead the error of the logarithm, and `scale` is not used.
    """

    scale: tuple[float, ...]
    logarithmic: bool = False

    @classmethod
    def standardised(cls, scales: Scales) -> Self:
        """Return the model of `nmse`: each error is divided by its output's standard deviation."""
        return cls(tuple(scales.outputs.scale))

    def __call__(self, simulated: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residuals and their derivatives in `simulated`, both shaped like `observed`.

        `simulated` is [points, windows, outputs], and `observed` is [points, windows, replicates, outputs].
        Both results are zero where `observed` is NaN.
        """
        missing, failed = observed.isnan(), ~simulated.isfinite()[:, :, None]
        observed = observed.where(~missing, 1.0)
        simulated = simulated[:, :, None].where(~failed, observed)
        if self.logarithmic:
            ratio = simulated / observed
            floored = ratio.clamp(min=LOG_FLOOR)
            residuals, derivatives = floored.log() + (ratio - floored) / LOG_FLOOR, 1 / (floored * observed)
        else:
            derivatives = 1 / observed.new_tensor(self.scale)
            residuals = (simulated - observed) * derivatives
        failed = failed | (residuals.abs() > FAILED)
        residuals = residuals.masked_fill(failed, FAILED).masked_fill(missing, 0.0)
        return residuals, torch.where(failed | missing, 0.0, derivatives)
