"""Standardisation as a layer, for models that take or return values in the user's units."""

from typing import Any

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """Compute `(x - mean) / scale`, or with `inverse=True` its inverse, `x * scale + mean`.

    `mean` and `scale` are lists or arrays that broadcast against `x`, usually `[columns]` from a fitted
    `nnode.data.Scaler`. They are float64 until the module is cast with `.to`. They are not in the
    state dict, because a run stores its scalers in `model.json`.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Any, scale: Any, *, inverse: bool = False) -> None:
        super().__init__()
        self.inverse = inverse
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64), persistent=False)
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.mean if self.inverse else (x - self.mean) / self.scale
