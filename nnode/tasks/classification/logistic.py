"""The linear baseline of classification: logistic regression."""

import warnings

import numpy as np

from nnode.data import Scaler
from nnode.tasks.linear import Linear

MAX_ROWS = 50_000
MAX_CELLS = 5_000_000
MAX_MULTIPLICATIONS = 50_000_000
"""Bounds rows × features × classes, the work of one iteration."""


def logistic_probabilities(
    train_x: np.ndarray, train_y: np.ndarray, weights: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Fit a logistic regression, and return the probabilities `[rows, classes]` of the rows of `x`.

    `train_x` is `[rows, features]`, `train_y` holds class indices (negative for no label), and `weights` has
    one for each class. A large table is subsampled, so that the baseline costs less than the model.
    """
    from scipy.special import softmax
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    rows = np.flatnonzero(train_y >= 0)
    features = train_x.shape[1]
    limit = max(min(MAX_ROWS, MAX_CELLS // features, MAX_MULTIPLICATIONS // (features * len(weights))), 1)
    if len(rows) > limit:
        one_of_each = rows[np.unique(train_y[rows], return_index=True)[1]]
        rows = np.union1d(np.random.default_rng(0).choice(rows, limit, replace=False), one_of_each)
    sample = train_x[rows].astype(np.float32)
    # One scale for all: columns come standardised, and a pixel that is nearly always dark should stay small.
    mean, scale = sample.mean(axis=0), Scaler.fit(sample.reshape(-1, 1)).scale[0]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression().fit((sample - mean) / scale, train_y[rows], weights[train_y[rows]])
    slopes = model.coef_.T.astype(np.float64) / scale
    logits = Linear(slopes, model.intercept_ - mean @ slopes)(x)
    return softmax(np.hstack([np.zeros_like(logits), logits]) if len(weights) == 2 else logits, axis=1)
