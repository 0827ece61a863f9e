"""Forecasting: the next `horizon` rows of some columns, from the last `lags` rows of others."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.errors import ConfigError, DataError, counted
from nnode.nn import losses
from nnode.nn.standardize import Standardize
from nnode.tasks.forecast import plots, scoring
from nnode.tasks.forecast.autoregression import fit_autoregression
from nnode.tasks.forecast.frequency import CYCLE_INPUTS
from nnode.tasks.forecast.model import MAX_TARGET_REGRESSORS, Forecaster, WindowShape
from nnode.tasks.forecast.portable import portable
from nnode.tasks.forecast.preparation import Fold, prepare, read_series, series_of, windows_of
from nnode.tasks.forecast.series import Preprocessing
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.stage import REFIT_SHARE, ForecastStage
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.training import chosen_loss, default_weight_decay, optimizer_names

log = logging.getLogger(__name__)

MAX_SCORED_CELLS = 4_000_000
"""The forecast values that are scored at most. More windows than that are subsampled."""
SEPARATE_GAIN = 0.95
"""Separate channels hide the targets from each other, so they must lower the linear error to this part."""


def _window_shape(data: ForecastData, preprocessing: Preprocessing, channels: str) -> WindowShape:
    """Return the sizes of a window's inputs and outputs, for `channels` "joint" or "separate"."""
    assert data.lags and data.features is not None and data.calendar is not None
    seen = tuple(k for k, name in enumerate(data.target) if name in data.features)
    if channels == "separate" and len(seen) < len(data.target):
        raise ConfigError(
            "model.channels: separate needs every target among data.features.", "model.channels"
        )
    calendar = sum(CYCLE_INPUTS[cycle] for cycle in data.calendar)
    return WindowShape(
        data.lags,
        data.horizon,
        len(data.target),
        seen,
        preprocessing.others.width,
        calendar,
        channels == "separate",
    )


def _channel_choices(joint: WindowShape) -> list[str]:
    """Return the values of `model.channels` worth comparing. A joint model may be too large."""
    if not 1 < joint.targets == len(joint.seen):
        return ["joint"]
    is_large = joint.targets * max(joint.lags, joint.horizon) > MAX_TARGET_REGRESSORS
    return ["separate"] if is_large else ["joint", "separate"]


class Forecast(Task):
    """`task: forecast`. It holds one `Forecaster` for the first fit, and one for each refit."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.data: ForecastData = config.data
        self.preprocessing = Preprocessing.model_validate(fitted["layout"])
        shape = _window_shape(self.data, self.preprocessing, config.model.channels)
        self.models = nn.ModuleList(Forecaster(shape, config.model) for _ in range(self.data.refits + 1))
        self.models.to(self.dtype)
        self.to_user_units = Standardize(
            self.preprocessing.scaler.mean, self.preprocessing.scaler.scale, inverse=True
        )
        self.folds: list[Fold] = []

    def forecaster(self, number: int) -> Forecaster:
        """Return the model of fold `number`; -1 is the last."""
        return cast(Forecaster, self.models[number])

    @classmethod
    def from_data(cls, config: Any) -> Self:
        """Prepare the windows, fit the linear forecast, and choose `model.channels` by validation error."""
        data, preprocessing, folds = prepare(config.data, config.train.dtype)
        first = folds[0]
        choices = (
            [config.model.channels]
            if config.model.channels
            else _channel_choices(_window_shape(data, preprocessing, "joint"))
        )
        fits = {
            name: fit_autoregression(_window_shape(data, preprocessing, name), first.train, first.validation)
            for name in choices
        }
        channels = min(fits, key=lambda name: fits[name][1] * (SEPARATE_GAIN if name == "joint" else 1))
        is_flow = config.model.kind == "neural_ode"
        model = config.model.with_defaults(
            width=64, depth=2 if is_flow else 3, activation="silu", solver={"method": "rk4", "steps": 2}
        )
        config = config.model_copy(
            update={"data": data, "model": model.model_copy(update={"channels": channels})}
        )
        task = cls(config, {"layout": preprocessing.model_dump()})
        task.forecaster(0).weights.copy_(fits[channels][0])
        task.folds, task.rows = folds, len(first.train)
        return task

    def defaults(self) -> dict[str, Any]:
        given, fits = self.config.train, 1 + REFIT_SHARE * self.data.refits
        if optimizer_names(given) <= {"lbfgs", "lm"}:
            return {"loss": "mse", "steps": round(200 * fits)}
        batch_size = 64 if self.forecaster(0).shape.separate else 128
        # 200 epochs, within bounds.
        steps = int(np.clip(200 * len(self.folds[0].train) / batch_size, 500, 3000))
        length = given.steps or (given.epochs or 0) * -(-len(self.folds[0].train) // batch_size) or steps
        return {
            "loss": "mse",
            "optimizer": "adamw",
            "steps": round(steps * fits),
            "batch_size": batch_size,
            "lr": 3e-3,
            "weight_decay": default_weight_decay(given, 0.1),
            "warmup": 0.05,
            "clip": 1.0,
            "average": 0.99,
            "validate_every": max(length // 60, 1),
            "patience": 20,
        }

    def stages(self, train: Train) -> list[Stage]:
        loss = chosen_loss(train, "mse")
        if loss in (losses.cross_entropy, losses.kl):
            raise ConfigError(
                f"train.loss: {train.loss} compares probabilities. Use mse or mae.", "train.loss"
            )
        if loss is losses.log_mse and any(
            (part.truth() <= 0).any() for part in self.folds[-1].train.blocks()
        ):
            raise ConfigError("train.loss: log_mse needs targets above zero. Use mse.", "train.loss")
        return [
            ForecastStage(
                self.forecaster(k), fold, loss, self.to_user_units, self.forecaster(k - 1) if k else None
            )
            for k, fold in enumerate(self.folds)
        ]

    def results(self) -> Results:
        """Score each part, and compare the model with the baselines on the most held-out one."""
        first, data = self.folds[0], self.data
        parts = {
            "train": [self._to_score(first.train, MAX_SCORED_CELLS / 8)],
            "validation": [self._to_score(first.validation, MAX_SCORED_CELLS / 2)],
            "test": [
                self._to_score(each.test, MAX_SCORED_CELLS / len(self.folds), warn=True)
                for each in self.folds
            ],
        }
        metrics: dict[str, Any] = {}
        for name, blocks in parts.items():
            if len(blocks[0]):
                part, truth = name, np.concatenate([block.truth() for block in blocks])
                forecasts = np.concatenate(
                    [self._forecasts(each, self.forecaster(k)) for k, each in enumerate(blocks)]
                )
                metrics[name] = scoring.scores(truth, forecasts, data, self.preprocessing)
        # The last part that has windows is the one that is compared with the baselines and plotted.
        blocks = parts[part]
        origins, scored_steps = np.hstack([(block.origins, block.scored_steps) for block in blocks])
        windows = replace(blocks[0], origins=origins, scored_steps=scored_steps)

        scale = self.preprocessing.scaler.scale
        metrics["baselines"], errors = {}, {"model": plots.step_errors(truth, forecasts, scale)}
        for name, predicted in self._baselines(windows, blocks):
            metrics["baselines"][name] = scoring.scores(truth, predicted, data, self.preprocessing)
            errors[name] = plots.step_errors(truth, predicted, scale)
        if mean_error := metrics["baselines"]["mean"]["standardized_mse"]:
            metrics[part]["r2_vs_mean"] = 1 - metrics[part]["standardized_mse"] / mean_error
        pictures = plots.forecast_plots(
            windows, forecasts, self.preprocessing.clock, data.time or "row", part
        )
        return Results(
            metrics,
            scoring.forecast_verdict(metrics, part, data.target),
            scoring.test_table(windows, truth, forecasts, data, self.preprocessing)
            if part == "test"
            else None,
            pictures + [plots.horizon_plot(errors, len(scale) > 1)] * (data.horizon > 1),
        )

    def predict(self, source: Any) -> pd.DataFrame:
        """Return the `horizon` rows that follow the end of each series in a file or DataFrame."""
        data, preprocessing = self.data, self.preprocessing
        series = series_of(
            read_series(source, data, preprocessing, trimmed=True),
            data,
            preprocessing,
            self.config.train.dtype,
        )
        ends = np.flatnonzero(np.append(series.positions[1:] == 0, True))
        windows = Windows.at(series, ends, np.zeros_like(ends), data)
        history, shortest = (
            windows.lags + preprocessing.derivation.reach,
            ends[series.positions[ends].argmin()],
        )
        if series.positions[shortest] + 1 < history:
            raise DataError(
                f"{series.table.where(int(shortest))}: the series ends after "
                f"{counted(series.positions[shortest] + 1, 'row')}, and a forecast needs {history:,}."
            )
        forecasts = self._forecasts(windows, self.forecaster(-1))
        times = np.stack([preprocessing.clock.after(time, data.horizon) for time in series.times[ends]])
        columns = {name: forecasts[..., k] for k, name in enumerate(data.target)}
        return scoring.forecast_table(windows, times, columns, data, preprocessing)

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the scores of the last model on every window of a file or DataFrame."""
        table = read_series(source, self.data, self.preprocessing)
        windows = windows_of(table, self.data, self.preprocessing, self.config.train.dtype)
        if not len(windows):
            history = counted(windows.lags + self.preprocessing.derivation.reach, "row")
            raise DataError(f"{table.source} has no value of the target with {history} before it.")
        windows = self._to_score(windows, MAX_SCORED_CELLS, warn=True)
        return scoring.scores(
            windows.truth(), self._forecasts(windows, self.forecaster(-1)), self.data, self.preprocessing
        )

    def portable(self) -> Portable:
        """Return the forecaster with its scalers, as one module for export."""
        return portable(self.forecaster(-1), self.data, self.preprocessing)

    def _to_score(self, windows: Windows, cells: float, warn: bool = False) -> Windows:
        """Return the complete windows, subsampled to at most `cells` forecast values."""
        complete = windows.complete()
        scored = complete.sample(cells / (windows.horizon * len(self.data.target)))
        if warn and len(scored) < len(complete):
            log.warning(
                "The scores are of %s forecasts, drawn from %s.", f"{len(scored):,}", f"{len(complete):,}"
            )
        return scored

    def _forecasts(self, windows: Windows, model: Callable[[Tensor, Tensor], Tensor]) -> np.ndarray:
        """Return what `model` forecasts, as `[windows, horizon, targets]` in the user's units."""
        # Preallocated: small results kept between large temporary blocks would fragment the heap.
        forecasts, start = np.empty((len(windows), windows.horizon, len(self.data.target))), 0
        for block in windows.blocks():
            standardised = model(*(x.to(self.device) for x in block.inputs())).cpu().numpy()
            forecasts[start : start + len(block)] = self.preprocessing.scaler.inverse(standardised)
            start += len(block)
        return forecasts

    def _baselines(self, windows: Windows, blocks: list[Windows]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each baseline's name and forecasts. `blocks` are `windows` by fold, for the fitted ones."""
        means = [scoring.historical_mean(each.train) for each in self.folds[: len(blocks)]]
        yield "mean", np.repeat(means, [len(each) for each in blocks], axis=0)[:, None]
        yield "last_value", scoring.seasonal_naive(windows, 1, self.preprocessing.scaler.mean)
        if self.data.season:
            yield (
                "seasonal",
                scoring.seasonal_naive(windows, self.data.season, self.preprocessing.scaler.mean),
            )
        yield (
            "linear",
            np.concatenate(
                [self._forecasts(each, self.forecaster(k).linear) for k, each in enumerate(blocks)]
            ),
        )


TASK = Forecast
