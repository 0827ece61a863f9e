"""Judging a model by the loss that it was trained on, where the RMSE would mislead.

A pinball loss aims at a quantile, and the MAE at the median. A model that finds them has a worse RMSE than
one that finds the mean.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from nnode.config.train import Train
from nnode.errors import ConfigError, ModelError
from nnode.tasks.training import chosen_loss

JUDGED_BY_RMSE = ("mse", "sse", "quadratic", "huber")
SHIFT_QUANTILES = np.linspace(0.01, 0.99, 99)


@dataclass(frozen=True)
class OwnLoss:
    """The loss that `train.loss` names, as a score of predictions in the user's units."""

    train: Train
    dtype: torch.dtype

    @classmethod
    def of(cls, train: Train, dtype: torch.dtype) -> Self | None:
        """Return the loss of the settings `train`, or None if it is one that the RMSE stands for."""
        return None if (train.loss or "mse") in JUDGED_BY_RMSE else cls(train, dtype)

    @property
    def metric(self) -> str:
        """The name of this loss among the scores."""
        return "mae" if self.train.loss == "mae" else "loss"

    def __call__(self, truth: np.ndarray, predictions: np.ndarray) -> float:
        """Return the loss of `predictions`, which broadcast against `truth`, `[..., targets]`.

        It is NaN if the loss is undefined there, or was a function of a Python session that has ended.
        """
        predictions, gaps = np.broadcast_to(predictions, truth.shape), np.isnan(truth)
        complete = ~gaps.reshape(len(truth), -1).any(1)
        if complete.mean() > 0.5:
            truth, predictions = truth[complete], predictions[complete]
        else:
            # As in training, a missing value and its prediction both become 1, where every loss is defined.
            truth, predictions = np.where(gaps, 1, truth), np.where(gaps, 1, predictions)
        try:
            loss = chosen_loss(self.train, "mse")
            return float(loss(*(torch.tensor(values, dtype=self.dtype) for values in (predictions, truth))))
        except ConfigError, ModelError:
            return math.nan

    def best_shift(
        self, truth: np.ndarray, predictions: np.ndarray, scale: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Return the constants `[targets]` to add to `predictions`, in units of `scale`, for the least loss.

        The baselines are fitted by least squares, so without a shift they would be too easy to beat.
        The candidates are zero and the quantiles of the residuals.
        """
        residuals = ((truth - predictions) / scale).reshape(-1, truth.shape[-1])
        columns = [column[~np.isnan(column)] for column in residuals.T]
        quantiles = np.array([np.quantile(one if len(one) else [0.0], SHIFT_QUANTILES) for one in columns])
        shifts = [np.zeros(len(columns)), *quantiles.T]
        return min(shifts, key=lambda shift: self(truth, predictions + shift * scale))
