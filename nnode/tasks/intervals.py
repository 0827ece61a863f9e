"""Prediction intervals by normalised split conformal prediction.

A log-linear model s(x) of the absolute error is fitted to the training rows. On the validation rows, the
ratios |error| / s(x) then give the factor by which s(x) covers a chosen share of new observations. So s has
to be right only in its shape: that training errors are smaller than new ones does not matter.
"""

import math
import warnings
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from nnode.data import Scaler
from nnode.errors import RunError, counted

REPORTED_LEVEL = 0.9
"""The level whose coverage is among the metrics."""
PENALTIES = (1.0, 0.1, 0.01)
"""Ridge penalties on the standardised features. A constant width competes with them."""
MAX_STORED_RATIOS = 400
MAX_ROWS, MAX_CELLS = 20_000, 2_000_000
"""Bound the rows on which s is fitted, and those rows times the features."""
SMALLEST_ERROR = 1e-3
"""Relative to the mean error. The gamma likelihood needs positive values."""

Errors = tuple[np.ndarray, np.ndarray]
"""Features `[rows, features]`, and the absolute errors `[rows]`, which are NaN where there is no truth."""


class Intervals(BaseModel, frozen=True):
    """The half-width of an interval, as a function of a row's features and the level."""

    slopes: list[float]
    intercept: float
    """log s(x) is x · slopes + intercept, within `bounds`."""
    bounds: tuple[float, float]
    """The range of log s on the training rows, widened by 1, so that s is not extrapolated far."""
    levels: list[float]
    ratios: list[float]
    """A new row's |error| / s(x) is below each of these with the probability in `levels`."""
    count: int
    """The number of validation errors."""

    @classmethod
    def fit(
        cls,
        train: Errors,
        validation: Errors,
        observations: float = math.inf,
        regresses: bool = True,
        recent: int = 0,
    ) -> Self | None:
        """Fit s to `train`, choose its penalty on `validation`, and calibrate there.

        Returns None if either has no errors.

        Args:
            train: The errors that s is fitted to.
            validation: Errors on rows that the model did not learn.
            observations: The number of distinct values behind those, which is less than their number for
                overlapping forecasts. Default: one for each.
            regresses: Whether s may depend on the features. Default: True.
            recent: How many of the first finite `validation` errors are the latest in time. The intervals are
                widened if need be to cover their share of those too. Default: 0.
        """
        (x, errors), (held_x, held_errors) = (
            (features[np.isfinite(sizes)], sizes[np.isfinite(sizes)])
            for features, sizes in (train, validation)
        )
        if not len(errors) or not len(held_errors):
            return None
        candidates = []
        for slopes in _candidate_slopes(x, errors) if regresses else [np.zeros(x.shape[1])]:
            intercept = -float((x @ slopes).mean())
            fitted = x @ slopes + intercept
            bounds = float(fitted.min()) - 1, float(fitted.max()) + 1
            log_scale = np.clip(held_x @ slopes + intercept, *bounds)
            ratios = held_errors / np.exp(log_scale)
            # The Laplace log-likelihood, with the common factor of the scales profiled out.
            loss = np.log(ratios.mean() + 1e-300) + log_scale.mean()
            candidates.append((loss, slopes, intercept, bounds, ratios))
        _, slopes, intercept, bounds, ratios = min(candidates, key=lambda candidate: candidate[0])
        # A new ratio is below the k-th smallest of n with probability k / (n + 1). The stored ranks are
        # denser towards the top, where the levels of interest are.
        count = len(ratios)
        from_top = np.geomspace(1, count, MAX_STORED_RATIOS).round().astype(int)
        ranks = np.unique(count + 1 - from_top)
        # Several errors of one observation are correlated, so n counts the observations. The largest ratio
        # keeps its own level, so that every level which the errors can support has an interval.
        levels = ranks / count / (1 + 1 / min(observations, count))
        levels[-1] = count / (count + 1)
        quantiles = np.sort(ratios)[ranks - 1]
        if recent:
            quantiles = np.maximum(quantiles, np.quantile(ratios[:recent], ranks / count))
        return cls(
            slopes=slopes.tolist(),
            intercept=intercept,
            bounds=bounds,
            levels=levels.tolist(),
            ratios=quantiles.tolist(),
            count=count,
        )

    def supports(self, level: float) -> bool:
        """Return whether there were enough validation errors to calibrate this `level`."""
        return level <= self.levels[-1]

    def half_width(self, features: np.ndarray, level: float) -> np.ndarray:
        """Return the half-width `[...]` at `level` for `[..., features]`, in the units of the errors."""
        if not self.supports(level):
            raise RunError(
                f"This run was validated on {counted(self.count, 'value')}, which supports intervals up to "
                f"{np.floor(1000 * self.levels[-1]) / 1000:g}. Ask for less, or raise data.validation."
            )
        scale = np.exp(np.clip(features @ np.array(self.slopes) + self.intercept, *self.bounds))
        return scale * np.interp(level, [0, *self.levels], [0, *self.ratios])


def _candidate_slopes(x: np.ndarray, errors: np.ndarray) -> list[np.ndarray]:
    """Return the slopes of log s: zeros, and a gamma regression of `errors` on `x` for each penalty."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import GammaRegressor

    candidates = [np.zeros(x.shape[1])]
    rows = np.random.default_rng(0).permutation(len(x))[: max(min(MAX_ROWS, MAX_CELLS // x.shape[1]), 2)]
    x, errors = x[rows].astype(np.float64), errors[rows]
    if len(rows) < 2 or not errors.any():
        return candidates
    scaler = Scaler.fit(x)
    x, errors = scaler.transform(x), np.maximum(errors / errors.mean(), SMALLEST_ERROR)
    model = GammaRegressor(warm_start=True, tol=1e-3)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), np.errstate(all="ignore"):
        for penalty in PENALTIES:
            candidates.append(model.set_params(alpha=penalty).fit(x, errors).coef_ / scaler.scale)
    return candidates


def uncalibrated() -> RunError:
    """Return the error for a run that stores no `Intervals`."""
    return RunError(
        "This run has no intervals, since it was trained without validation rows or by an earlier version. "
        "Train it again, with data.validation above 0."
    )


def coverage(truth: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> dict[str, float]:
    """Return the share of the values in `truth` that lie within the bounds, and the bounds' mean distance."""
    known = ~np.isnan(truth)
    if not known.any():
        return {}
    inside = (lower <= truth) & (truth <= upper)
    return {"coverage": float(inside[known].mean()), "interval_width": float((upper - lower)[known].mean())}


def coverage_sentence(scores: dict[str, float], part: str) -> str:
    """Return a sentence for the verdict, with a space before it, if `scores` have a coverage."""
    if "coverage" not in scores:
        return ""
    return f" Its {REPORTED_LEVEL:.0%} intervals hold {scores['coverage']:.1%} of the {part} values."


def with_bounds(frame: pd.DataFrame, names: list[str], lower: np.ndarray, upper: np.ndarray) -> pd.DataFrame:
    """Return `frame` with `NAME_lower` and `NAME_upper`, from `[rows, names]`, after each of `names`."""
    frame = frame.copy(deep=False)
    for k, name in enumerate(names):
        for suffix, bound in (("upper", upper), ("lower", lower)):
            frame.insert(list(frame).index(name) + 1, unused(f"{name}_{suffix}", list(frame)), bound[:, k])
    return frame


def unused(name: str, taken: list) -> str:
    """Return `name` with as many underscores appended as keep it out of `taken`."""
    return unused(f"{name}_", taken) if name in taken else name
