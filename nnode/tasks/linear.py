"""The linear baseline: least squares, accumulated a block of rows at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

BLOCK_ROWS = 16_384
RIDGE = 1e-9
"""Relative to each feature's variance: enough for collinear features, and too small to bias the fit."""


@dataclass(frozen=True)
class Linear:
    """The map `x @ weights + intercept`, with `weights` shaped `[features, outputs]`."""

    weights: np.ndarray
    intercept: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        blocks = np.array_split(x, max(1, len(x) // BLOCK_ROWS))
        return np.concatenate([block @ self.weights + self.intercept for block in blocks])


def fit_linear(x: np.ndarray, y: np.ndarray, ridge: float = RIDGE) -> Linear:
    """Least squares of `y` `[rows, outputs]` on `x` `[rows, features]` and a constant.

    Each output is fitted on the rows where it is not NaN.
    """
    starts = range(0, len(x), BLOCK_ROWS)

    def fit(outputs: slice) -> Linear:
        blocks = ((x[at : at + BLOCK_ROWS], y[at : at + BLOCK_ROWS, outputs]) for at in starts)
        return fit_linear_blocks(blocks, ridge)

    if not np.isnan(y).any():
        return fit(slice(None))
    fits = [fit(slice(k, k + 1)) for k in range(y.shape[1])]
    return Linear(np.hstack([one.weights for one in fits]), np.hstack([one.intercept for one in fits]))


def fit_linear_blocks(blocks: Iterable[tuple[np.ndarray, np.ndarray]], ridge: float = RIDGE) -> Linear:
    """`fit_linear` for rows that come in one or more blocks `(x, y)` and are never held together.

    A row with any NaN is left out; with no row left, the map is zero. `ridge` weighs the squared
    coefficients of the standardised features against the mean squared error.
    """
    count = 0
    for x, y in blocks:
        rows = np.hstack([x, y], dtype=np.float64)
        rows = rows[~np.isnan(rows).any(axis=1)]
        features = x.shape[1]
        if not count:
            # Moments about a point of the data lose no digits to a large offset.
            origin = rows[0].copy() if len(rows) else np.zeros(rows.shape[1])
            total, products = np.zeros(len(origin)), np.zeros((features, len(origin)))
        rows -= origin
        count += len(rows)
        total += rows.sum(axis=0)
        products += rows[:, :features].T @ rows
    mean = total / max(count, 1)
    covariance = products / max(count, 1) - np.outer(mean[:features], mean)
    deviations = np.sqrt(np.maximum(np.diag(covariance), 0))
    scale = np.where(deviations > 0, deviations, 1.0)[:, None]
    correlation = covariance[:, :features] / (scale * scale.T) + ridge * np.eye(features)
    weights = np.linalg.solve(correlation, covariance[:, features:] / scale) / scale
    centre = origin + mean
    return Linear(weights, centre[features:] - centre[:features] @ weights)
