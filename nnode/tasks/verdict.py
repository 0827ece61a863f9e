"""A model's score against its baselines, in plain words."""

import math
from collections.abc import Mapping
from typing import Any

MARGIN = 0.02
"""Errors within this fraction of each other count as the same."""

WORDS = {
    "rmse": "RMSE",
    "mse": "MSE",
    "mae": "MAE",
    "nrmse": "NRMSE",
    "nll": "NLL",
    "standardized_mse": "standardized MSE",
}


def metric_name(metric: str) -> str:
    """Return the key of a score as a sentence spells it."""
    return WORDS.get(metric, metric.replace("_", " "))


def verdict(
    scores: Mapping[str, Any],
    baselines: Mapping[str, Mapping[str, Any]],
    metric: str = "rmse",
    part: str = "test",
    margin: float | None = None,
) -> str:
    """Return sentences that say whether a model beats the best of its baselines.

    Args:
        scores: The model's scores by name.
        baselines: Each baseline's scores on the same rows. The key `last_value` is written as "the last value
            baseline".
        metric: The score to compare: an error, or an accuracy, of which 1 − accuracy is compared. Default:
            "rmse".
        part: The name of those rows. Default: "test".
        margin: The largest difference that counts as a tie. Default: `MARGIN` times the baseline's error.
    """
    word = metric_name(metric)
    if not math.isfinite(scores.get(metric, math.nan)):
        return f"The model has no finite {word} on the {part} rows."
    is_accuracy = metric.endswith("accuracy")

    def error(value: float) -> float:
        return 1 - value if is_accuracy else value

    def show(value: float) -> str:
        return f"{value:.1%}" if is_accuracy else f"{value:.4g}"

    opening = f"The {part} {word} is {show(scores[metric])}"
    caution = " These rows trained the model, so new data may score worse." if part == "train" else ""
    baseline_scores = {
        name: one[metric] for name, one in baselines.items() if math.isfinite(one.get(metric, math.nan))
    }
    if not baseline_scores:
        return f"{opening}.{caution}"
    best = min(baseline_scores, key=lambda name: error(baseline_scores[name]))
    baseline = f"the {best.replace('_', ' ')} baseline ({show(baseline_scores[best])})"
    ours, theirs = error(scores[metric]), error(baseline_scores[best])
    margin = MARGIN * abs(theirs) if margin is None else margin
    if ours < theirs - margin:
        comparison = (
            "better than every baseline; the closest is" if len(baseline_scores) > 1 else "better than"
        )
    elif ours <= theirs + margin:
        comparison = "no better than"
    elif best == "trees":  # Boosted trees are no simple rule.
        comparison = "worse than"
    else:
        return f"{opening}. The model is no better than a simple rule: it is worse than {baseline}.{caution}"
    return f"{opening}. The model is {comparison} {baseline}.{caution}"
