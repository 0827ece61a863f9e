"""Bringing a window's values to the range in which a network learns well."""

import torch
from torch import Tensor, nn

from nnode.data.encoding import mean_and_std

ADDED_VARIANCE = 0.01
"""Added to each window's variance, where the whole series has 1. Dividing a flat window by its standard
deviation would otherwise magnify its noise."""


def window_statistics(past: Tensor) -> tuple[Tensor, Tensor]:
    """Return each window's mean and its standard deviation √(variance + `ADDED_VARIANCE`).

    `past` is standardised and `[windows, lags, k]`. Both results are `[windows, 1, k]`.
    """
    mean = past.mean(1, keepdim=True)
    return mean, ((past - mean).square().mean(1, keepdim=True) + ADDED_VARIANCE).sqrt()


def error_exponent(past: Tensor, errors: Tensor, mask: Tensor) -> float:
    """Return the p from 0 to 1 for which |error| ∝ stdᵖ, where std is the window's standard deviation.

    It is the slope of a log-log regression. `past` is `[windows, lags, targets]`, and `errors` and their
    `mask` are `[windows, horizon, targets]`.
    """
    sizes = errors.abs().sum(1) / mask.sum(1).clamp(min=1)
    x, y = window_statistics(past)[1][:, 0].log(), sizes.log().where(sizes > 0, torch.nan)
    x = x.where(sizes > 0, torch.nan)
    x, y = x - x.nanmean(0), y - y.nanmean(0)
    return float(((x * y).nansum() / (x.square().nansum() + 1e-6)).clamp(0, 1))


class ClampedStandardize(nn.Module):
    """Standardises the last axis, after clamping it to its training range widened by one standard deviation.

    A network extrapolates badly, so far from the training data the trend is left to the linear forecast.
    Until it is fitted, it returns zeros.
    """

    statistics: Tensor
    """`[4, size]`: the lower bound, upper bound, mean and scale."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("statistics", torch.ones(4, size))

    def fit(self, values: Tensor) -> None:
        """Set the statistics from `[..., size]` standardised training values."""
        if values.numel():
            values = values.flatten(0, -2)
            mean, std = values.new_tensor(mean_and_std(values.cpu().numpy()))
            scale = torch.where(std > 1e-6, std, 1)
            self.statistics.copy_(torch.stack([values.amin(0) - std, values.amax(0) + std, mean, scale]))

    def forward(self, values: Tensor, columns: slice = slice(None)) -> Tensor:
        """Standardise `values`, whose last axis holds these `columns`, by default all."""
        low, high, mean, scale = self.statistics[:, columns]
        return (torch.clamp(values, low, high) - mean) / scale
