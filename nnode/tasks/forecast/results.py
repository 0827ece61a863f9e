"""The results of a trained forecaster: its scores beside the baselines', its verdict and its pictures."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nnode.contract import Results
from nnode.tasks.forecast import plots, scoring
from nnode.tasks.forecast.baselines import Baseline, boosted_trees, historical_mean, seasonal_naive
from nnode.tasks.forecast.cross_validation import CrossValidation
from nnode.tasks.forecast.importance import column_importance
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.preparation import Fold
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.uncertainty import bounds
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.importance import importance_plot
from nnode.tasks.intervals import REPORTED_LEVEL, Intervals, coverage
from nnode.tasks.own_loss import OwnLoss
from nnode.tasks.verdict import metric_name

log = logging.getLogger(__name__)

MAX_SCORED_CELLS = 4_000_000
"""The forecast values that are scored at most. More windows than that are subsampled."""
MAX_SHIFT_CELLS = 20_000
"""The forecast values on which a baseline is adapted to the user's loss."""


def verdict_metric(data: ForecastData, own_loss: OwnLoss | None) -> str:
    """Return the score by which a model is judged. Several targets or series count equally in it."""
    return (
        own_loss.metric if own_loss else "standardized_mse" if len(data.target) > 1 or data.group else "rmse"
    )


@dataclass(frozen=True)
class Scorer:
    """Scores forecasts of the targets in `data`, by the usual metrics and any `own_loss` of the run."""

    data: ForecastData
    own_loss: OwnLoss | None
    columns: dict[str, slice]
    """The channels of each feature."""

    def selected(self, windows: Windows, cells: float = MAX_SCORED_CELLS, warn: bool = False) -> Windows:
        """Return the complete windows, subsampled to at most `cells` forecast values."""
        complete = windows.complete()
        scored = complete.sample(cells / (windows.horizon * len(self.data.target)))
        if warn and len(scored) < len(complete):
            log.warning(
                "The scores are of %s forecasts, drawn from %s.", f"{len(scored):,}", f"{len(complete):,}"
            )
        return scored

    def scores(self, windows: Windows, truth: np.ndarray, forecasts: np.ndarray) -> dict[str, Any]:
        """Return the metrics of `forecasts` for `windows`, whose `truth` is `[windows, horizon, targets]`."""
        own = {self.own_loss.metric: self.own_loss(truth, forecasts)} if self.own_loss else {}
        return own | scoring.scores(windows, truth, forecasts, self.data)

    def evaluate(
        self, blocks: list[Windows], models: list[Forecaster], intervals: list[Intervals | None]
    ) -> tuple[dict[str, Any], np.ndarray, tuple[np.ndarray, ...]]:
        """Forecast the windows of each fold with its model, and score them all together.

        Args:
            blocks: The windows of each fold, in order. Later folds may be left out.
            models: The forecaster of each fold.
            intervals: The calibrated intervals of each fold, or an empty list to leave out the bounds.

        Returns:
            The scores, the forecasts `[windows, horizon, targets]`, and `(lower, upper)` bounds of the same
            shape. The last is `()` unless every block has intervals at `REPORTED_LEVEL`.
        """
        windows = _joined(blocks)
        each = [
            block.forecasts(model, model.weights.device) for block, model in zip(blocks, models, strict=False)
        ]
        truth, forecasts, limits = windows.truth(), np.concatenate(each), []
        for block, model, own, calibrated in zip(blocks, models, each, intervals, strict=False):
            if calibrated and calibrated.supports(REPORTED_LEVEL):
                limits.append(bounds(model, calibrated, block, own, REPORTED_LEVEL))
        scores = self.scores(windows, truth, forecasts)
        if len(limits) < len(blocks):
            return scores, forecasts, ()
        lower, upper = (np.concatenate(side) for side in zip(*limits, strict=True))
        return scores | coverage(truth, lower, upper), forecasts, (lower, upper)

    def results(
        self, folds: list[Fold], splits: list[CrossValidation], intervals: list[Intervals | None]
    ) -> Results:
        """Score the training, validation and test windows, and compare the models with the baselines.

        The baselines, pictures and verdict are for the last of those three parts that has windows. Training
        and validation scores are of the first fold, and test scores pool all folds.

        Args:
            folds: The windows of the first fit, and of each refit in walk-forward validation.
            splits: The cross-validation of each fold, which holds its trained model.
            intervals: The calibrated intervals of each fold, or None where there are none.
        """
        data, models = self.data, [split.model for split in splits]
        parts = {
            "train": [self.selected(folds[0].train, MAX_SCORED_CELLS / 8)],
            "validation": [self.selected(folds[0].validation, MAX_SCORED_CELLS / 2)],
            "test": [self.selected(each.test, MAX_SCORED_CELLS / len(folds), warn=True) for each in folds],
        }
        metrics: dict[str, Any] = {}
        for name, blocks in parts.items():
            if not len(blocks[0]):
                continue
            part, limits = name, tuple[np.ndarray, ...]()
            if name == "validation":
                # The ensemble has learned from these rows, so score only the linear fit and the network
                # that were trained without them.
                forecasts = blocks[0].forecasts(splits[0].forecast_without, models[0].weights.device)
                metrics[name] = self.scores(blocks[0], blocks[0].truth(), forecasts)
            else:
                # The training rows have fitted the intervals, so their coverage would say nothing.
                metrics[name], forecasts, limits = self.evaluate(blocks, models, intervals * (name == "test"))
        blocks, windows = parts[part], _joined(parts[part])
        truth, is_pooled = windows.truth(), len(data.target) > 1 or len(windows.series.levels.labels) > 1
        unit = windows.units()[1] if is_pooled else 1.0
        metrics["baselines"], errors = {}, {"model": plots.step_errors(truth, forecasts, unit)}
        for name, predicted in self._baseline_forecasts(blocks, folds, splits, part == "test"):
            metrics["baselines"][name] = self.scores(windows, truth, predicted)
            errors[name] = plots.step_errors(truth, predicted, unit)
        means = [historical_mean(fold.train)(block) for fold, block in zip(folds, blocks, strict=False)]
        if mean_error := scoring.scores(windows, truth, np.concatenate(means), data)["standardized_mse"]:
            metrics[part]["r2_vs_mean"] = 1 - metrics[part]["standardized_mse"] / mean_error
        pictures = plots.forecast_plots(windows, forecasts, limits, data.time or "row", part)
        pictures += [plots.horizon_plot(errors, is_pooled)] * (data.horizon > 1)
        if len(metrics[part].get("per_series", {})) > 1:
            pictures.append(plots.series_plot(metrics[part]["per_series"], part))
        metric = verdict_metric(data, self.own_loss)
        if importance := column_importance(
            models[0], blocks[0], self.columns, lambda *forecast: self.scores(*forecast).get(metric, np.nan)
        ):
            metrics["importance"] = importance
            pictures.append(importance_plot(importance, metric_name(metric), part))
        return Results(
            metrics,
            scoring.forecast_verdict(metrics, part, data.target, metric),
            scoring.test_table(windows, truth, forecasts, data) if part == "test" else None,
            pictures,
        )

    def _baseline_forecasts(
        self, blocks: list[Windows], folds: list[Fold], splits: list[CrossValidation], is_test: bool
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each baseline's name and its forecasts for all `blocks`, each with its own fold's fit."""
        fits = [
            self._baselines(block, fold, split, 1 / len(blocks), is_test)
            for block, fold, split in zip(blocks, folds, splits, strict=False)
        ]
        for name in fits[0]:
            if all(name in fit for fit in fits):
                yield (
                    name,
                    np.concatenate([fit[name](block) for fit, block in zip(fits, blocks, strict=True)]),
                )

    def _baselines(
        self, block: Windows, fold: Fold, split: CrossValidation, share: float, is_test: bool
    ) -> dict[str, Baseline]:
        """Return by name the baselines that are fitted to `fold`, to forecast `block`.

        For test rows, the linear forecast and the trees learn from the validation rows, as the model does.
        `share` is the fraction of the trees' compute budget that this fold may use.
        """
        model = split.model
        linear = model.linear if is_test or not len(fold.validation) else split.linear_without
        values = len(block) * block.horizon * len(self.data.target)
        baselines: dict[str, Baseline | None] = {
            "mean": historical_mean(fold.train),
            "last_value": partial(seasonal_naive, season=1),
            "seasonal": partial(seasonal_naive, season=self.data.season) if self.data.season else None,
            "linear": lambda windows: windows.forecasts(linear, model.weights.device),
            "trees": boosted_trees(model, split.train, split.validation, values, share, is_test),
        }
        held_out = self.selected(fold.validation if len(fold.validation) else fold.train, MAX_SHIFT_CELLS)
        return {name: self._adapted(one, held_out) for name, one in baselines.items() if one}

    def _adapted(self, baseline: Baseline, held_out: Windows) -> Baseline:
        """Return `baseline` with the shift that suits the run's own loss on the `held_out` windows."""
        if self.own_loss is None:
            return baseline
        shift = self.own_loss.best_shift(held_out.truth(), baseline(held_out), held_out.units()[1])
        return lambda windows: baseline(windows) + shift * windows.units()[1]


def _joined(blocks: list[Windows]) -> Windows:
    """Return the windows of all `blocks` as one `Windows` over the `series` of the first."""
    origins, scored_steps = np.hstack([(block.origins, block.scored_steps) for block in blocks])
    return replace(blocks[0], origins=origins, scored_steps=scored_steps)
