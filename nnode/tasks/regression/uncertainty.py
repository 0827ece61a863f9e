"""The intervals of a regression: what their width depends on, and their calibration."""

from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from nnode.tasks.intervals import MAX_CELLS, MAX_ROWS, Errors, Intervals
from nnode.tasks.linear import BLOCK_ROWS

BINS = 4
"""The log of the width is piecewise linear, over so many quantile bins, in each input and the prediction."""
MAX_BINNED_INPUTS = 100
"""With more inputs, the width depends on the prediction alone."""

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The encoded inputs `[rows, inputs]`, and one target's predictions and truth, each `[rows]`."""


class TargetIntervals(BaseModel, frozen=True):
    """The intervals of one target."""

    bins: list[tuple[int, float, float]]
    """Each feature of the width: an input from 1, or 0 for the prediction, and the range of its bin."""
    intervals: Intervals

    @classmethod
    def fit(cls, train: Sample, validation: Sample, share: float = 1.0) -> TargetIntervals | None:
        """Fit the width to `train` and calibrate it on `validation`, at this `share` of the usual cost."""
        inputs = train[0].shape[1] if train[0].shape[1] <= MAX_BINNED_INPUTS else 0
        count = max(int(share * min(MAX_ROWS, MAX_CELLS / (BINS * (inputs + 1)))), 200)
        train, validation = _subsample(train, count), _subsample(validation, MAX_ROWS)
        bins = []
        for k, column in enumerate([train[1], *train[0].T[:inputs]]):
            edges = np.unique(np.quantile(column, np.linspace(0, 1, BINS + 1), method="nearest")).tolist()
            bins += [(k, low, high) for low, high in pairwise(edges)]
        bins = bins or [(0, 0.0, 0.0)]

        def errors(x: np.ndarray, predictions: np.ndarray, truth: np.ndarray) -> Errors:
            return _features(bins, x, predictions), np.abs(predictions - truth)

        intervals = Intervals.fit(errors(*train), errors(*validation))
        return cls(bins=bins, intervals=intervals) if intervals else None

    def half_width(self, x: np.ndarray, predictions: np.ndarray, level: float) -> np.ndarray:
        """Return the half-widths `[rows]` at `level`, for the inputs `x` and this target's `predictions`."""
        blocks = (slice(start, start + BLOCK_ROWS) for start in range(0, len(x), BLOCK_ROWS))
        features = (_features(self.bins, x[rows], predictions[rows]) for rows in blocks)
        return np.concatenate([self.intervals.half_width(block, level) for block in features])


def _features(bins: list[tuple[int, float, float]], x: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return how far each row is through each of the `bins`, from 0 to 1, as `[rows, bins]`."""
    ramps = [
        ((x[:, k - 1] if k else predictions).clip(low, high) - low) / (high - low or 1)
        for k, low, high in bins
    ]
    return np.column_stack(ramps)


def _subsample(sample: Sample, count: int) -> Sample:
    """Return at most `count` rows, always the same ones. Those that have a truth come first."""
    rows = np.random.default_rng(0).permutation(len(sample[0]))
    rows = rows[np.argsort(np.isnan(sample[2][rows]), kind="stable")][:count]
    return sample[0][rows], sample[1][rows], sample[2][rows]
