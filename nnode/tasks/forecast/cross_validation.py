"""Blocked cross-validation, by which a forecaster learns from its validation rows as well.

The training and validation rows are cut into blocks in time, and block 0 is the validation rows. Each network
of the ensemble leaves one block out, and is validated on it. The networks learn the residuals of a linear
forecast that was fitted without the window's own block (cross-fitting), since its errors on its own
training rows are smaller than those that it will make later, and of another kind.
"""

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.forecast.autoregression import Autoregression
from nnode.tasks.forecast.effects import fit_effects
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.preparation import Fold
from nnode.tasks.forecast.windows import Inputs, Windows

BLOCKS = 6
"""With the default split, each block is then about as long as the validation rows."""
FALLBACK_VALIDATION = 0.15
"""With `data.validation: 0`, the share of the latest training windows that serves as block 0."""


def validation_split(fold: Fold) -> tuple[Windows, Windows]:
    """Return the training and validation windows. If `fold` has none of the latter, they are cut off."""
    train = fold.train
    if len(fold.validation):
        return train, fold.validation
    cut = len(train) - max(round(FALLBACK_VALIDATION * len(train)), 1)
    # The last windows before the cut would forecast rows after it, so they are dropped.
    gap = min(train.horizon - 1, cut // 2)
    return train.take(slice(cut - gap)), train.take(slice(cut, None))


class CrossValidation:
    """The blocks of one fold. Building it fits the linear forecast of `model`, to all of them.

    Args:
        model: The fold's forecaster.
        fold: The windows.
        first: The autoregression of `validation_split(fold)`, if it is already fitted. Default: None.

    Attributes:
        train: The windows outside block 0.
        validation: The windows of block 0.
        fitted: The windows of all blocks.
        is_stationary: That of the `Autoregression`.
    """

    def __init__(self, model: Forecaster, fold: Fold, first: Autoregression | None = None) -> None:
        self.model, self.fitted = model, fold.fitted
        self.train, self.validation = train, validation = validation_split(fold)
        series = train.series
        # Block 0 is the validation rows, and the others are numbered backwards in time.
        cuts = np.quantile(series.times[train.origins + 1], np.arange(1, BLOCKS - 1) / (BLOCKS - 1))
        self._row_blocks = (BLOCKS - 1 - np.searchsorted(cuts, series.times)).astype(np.int8)
        if validation.series is series:
            self._row_blocks[validation.origins + 1] = 0
        first = first or Autoregression(model.shape, train, validation)
        # This sets the coefficients of the known columns in `model`, and refits the lags to what they leave.
        autoregression = fit_effects(model, first, train, validation)
        self.is_stationary = autoregression.is_stationary
        # The coefficients of the fit to all blocks and, by block, those of the fit without it.
        weights, without = autoregression.refit(self.fitted, lambda windows: self.blocks(windows)[:, 0])
        model.weights.copy_(weights)
        without[0] = autoregression.weights  # fitted without block 0 already, and with no approximation
        self._weights = torch.stack([without.get(k, weights) for k in range(BLOCKS)]).to(model.weights)

    def blocks(self, windows: Windows) -> np.ndarray:
        """Return the block of each row that `windows` forecast, as `[windows, horizon]`."""
        rows = windows.ahead()[0]
        # A validation file is a series of its own.
        return (
            self._row_blocks[rows] if windows.series is self.train.series else np.zeros(rows.shape, np.int8)
        )

    def held_out(self, member: int) -> Windows:
        """Return the windows that start in the block which the network number `member` leaves out."""
        if member % BLOCKS == 0:
            return self.validation
        return self.train.take(self._row_blocks[self.train.origins + 1] == member % BLOCKS)

    def linear(self, windows: Windows) -> Tensor:
        """Return `[windows, horizon, targets]`, each from the fit without the block in which it starts."""
        device = self.model.weights.device
        each = self.model.linear(windows.inputs().to(device), self._weights.to(device))
        return each[self.blocks(windows)[:, 0].astype(np.int64), np.arange(len(windows))]

    def linear_without(self, inputs: Inputs, block: int = 0) -> Tensor:
        """Return the linear forecasts `[windows, horizon, targets]` of the fit that left out `block`."""
        return self.model.linear(inputs, self._weights[block].to(inputs.past.device))

    def forecast_without(self, inputs: Inputs, block: int = 0) -> Tensor:
        """Return the forecasts of the linear fit and the network that left out `block`."""
        linear = self.linear_without(inputs, block)
        return self.model.member_forecasts(inputs, linear, members=slice(block, block + 1))[:, 0]
