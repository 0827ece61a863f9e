"""Scores of predictions, in the units of the values that are given."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

SMALLEST_PROBABILITY = 1e-15
"""Keeps the log loss finite when a class that was ruled out turns up."""


def regression_metrics(truth: ArrayLike, prediction: ArrayLike, names: Sequence[str]) -> dict[str, Any]:
    """Return RMSE, MSE, MAE, NRMSE and R² of arrays shaped `[..., len(names)]`; `prediction` may broadcast.

    A NaN in `truth` is not scored. A NaN in `prediction` is, so a failure cannot improve a score.
    Several outputs are pooled over all their cells and also listed under `per_output`. NRMSE and R²
    measure each output's spread about its own mean, so that the mean scores 1 and 0; both are left
    out where the truth is constant. With nothing to score, the result is empty.
    """
    truth = np.asarray(truth)
    prediction = np.broadcast_to(prediction, truth.shape)
    sums = {name: _sums(truth[..., k], prediction[..., k]) for k, name in enumerate(names)}
    metrics = _scores(*np.sum(list(sums.values()), axis=0).tolist())
    if metrics and len(names) > 1:
        metrics["per_output"] = {name: _scores(*output) for name, output in sums.items()}
    return metrics


def _sums(truth: np.ndarray, prediction: np.ndarray) -> tuple[float, float, float, float]:
    """Return the count, the summed squared and absolute errors, and the truth's total sum of squares."""
    observed = ~np.isnan(truth)
    values = truth[observed].astype(np.float64)
    if not len(values):
        return 0.0, 0.0, 0.0, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs(prediction[observed] - values)
        squared = float(np.square(errors).sum())
    # Shifting first makes the variance of a constant exactly zero.
    total_squares = float(np.var(values - values[0])) * len(values)
    return len(values), squared, float(errors.sum()), total_squares


def _scores(count: float, squared: float, absolute: float, total_squares: float) -> dict[str, Any]:
    if not count:
        return {}
    scores = {"rmse": math.sqrt(squared / count), "mse": squared / count, "mae": absolute / count}
    if total_squares > 0:
        scores |= {"nrmse": math.sqrt(squared / total_squares), "r2": 1 - squared / total_squares}
    return scores


def classification_metrics(truth: ArrayLike, probabilities: ArrayLike) -> dict[str, Any]:
    """Return accuracy, balanced accuracy and log loss (nats) of class indices against `[rows, classes]`.

    An index past the last class is a label that the model does not know, and counts as a mistake. So
    does a row of NaN. Balanced accuracy is the mean recall of the classes that occur in `truth`. Two classes
    that both occur also get `auc`, the area under the ROC curve.
    """
    truth = np.asarray(truth)
    if not len(truth):
        return {}
    probabilities = np.atleast_2d(probabilities)
    classes = probabilities.shape[1]
    probabilities = np.broadcast_to(probabilities, (len(truth), classes))
    correct = (probabilities.argmax(axis=1) == truth) & ~np.isnan(probabilities).any(axis=1)
    known = truth < classes
    assigned = known * probabilities[np.arange(len(truth)), truth * known].astype(np.float64)
    counts = np.bincount(truth)
    recalls = np.bincount(truth, weights=correct)[counts > 0] / counts[counts > 0]
    scores = {
        "accuracy": float(correct.mean()),
        "balanced_accuracy": float(recalls.mean()),
        "log_loss": float(np.abs(np.log(np.maximum(assigned, SMALLEST_PROBABILITY))).mean()),
    }
    if classes == 2 and len(counts) > 1 and counts[:2].all():
        scores["auc"] = _auc(truth[known] == 1, probabilities[known, 1])
    return scores


def _auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the probability that a positive row outranks a negative one, with a tie counting half.

    Validation asks for this a hundred times a run, which scikit-learn's checks of its input would slow.
    """
    negatives, positives = np.sort(scores[~is_positive]), scores[is_positive]
    if np.isnan(scores).any():
        return math.nan
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))
