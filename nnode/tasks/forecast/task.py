"""Forecasting: the next `horizon` rows of some columns, from the last `lags` rows of others."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import nn

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.errors import ConfigError, DataError, counted
from nnode.nn import losses
from nnode.tasks.forecast import scoring, uncertainty
from nnode.tasks.forecast.autoregression import Autoregression
from nnode.tasks.forecast.cross_validation import CrossValidation, validation_split
from nnode.tasks.forecast.frequency import CYCLE_INPUTS
from nnode.tasks.forecast.model import OPTIONAL_PARTS, Design, Forecaster
from nnode.tasks.forecast.portable import portable
from nnode.tasks.forecast.preparation import Fold, prepare
from nnode.tasks.forecast.reading import last_windows, read_series, windows_of
from nnode.tasks.forecast.results import Scorer, verdict_metric
from nnode.tasks.forecast.series import Preprocessing
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.shape import MAX_TARGET_REGRESSORS, WindowShape
from nnode.tasks.forecast.stage import REFIT_SHARE, ForecastStage
from nnode.tasks.forecast.steps import StepInputs
from nnode.tasks.intervals import Intervals, uncalibrated, with_bounds
from nnode.tasks.own_loss import OwnLoss
from nnode.tasks.training import chosen_loss, default_weight_decay, optimizer_names

SEPARATE_GAIN = 0.95
"""Separate channels hide the targets from each other, so they must lower the linear error to this part."""
ROOT_ODDS = 10
"""The prior odds on square roots, for targets that were never negative. They usually do better, and a short
validation period decides little."""
KNOTS = (-1.0, 0.0, 1.0)
HARMONICS = 8
"""The fastest then has a period of three days, which resolves a holiday."""
MEMBERS = {"mlp": 4, "resnet": 4, "neural_ode": 2, "rnn": 2}
"""The default size of the ensemble. A Neural ODE or a recurrent network costs several times an MLP."""


def _is_plain(config: Any) -> bool:
    """Return whether to train one plain network: the user's own module, or under a second-order optimiser."""
    return config.model.kind == "custom" or bool(optimizer_names(config.train) & {"lbfgs", "lm"})


def _seasons(data: ForecastData, preprocessing: Preprocessing) -> list[int]:
    """Return the rows in `data.season` and in a day, a week and a year, or nothing if there is no season."""
    return [rows for rows in [*preprocessing.clock.seasons(), data.season] if rows > 1] if data.season else []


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
        max((rows for rows in _seasons(data, preprocessing) if rows < data.lags), default=0),
    )


def _channel_choices(joint: WindowShape) -> list[str]:
    """Return the values of `model.channels` worth comparing. A joint model may be too large."""
    if not 1 < joint.targets == len(joint.seen):
        return ["joint"]
    is_large = joint.targets * max(joint.lags, joint.horizon) > MAX_TARGET_REGRESSORS
    return ["separate"] if is_large else ["joint", "separate"]


def _with_best_scale(fit: Autoregression, fold: Fold, preprocessing: Preprocessing) -> Autoregression:
    """Return `fit`, or the same regression on square roots if that is the more probable.

    The season and the noise of a count often grow with its level, which no linear rule can follow.
    """
    if min((min(level.sign) for level in (preprocessing.levels or {}).values()), default=0) < 1:
        return fit
    rooted = Autoregression(replace(fit.shape, roots=True), *validation_split(fold))
    return rooted if rooted.error < fit.error * ROOT_ODDS ** (2 / fit.observations) else fit


def _design(config: Any, data: ForecastData, preprocessing: Preprocessing, shape: WindowShape) -> Design:
    """Return the parts of a new forecaster, whose linear forecast has this `shape`."""
    assert data.lags
    is_known = bool(preprocessing.known_channels(data))
    decoder = is_known or (data.horizon > 1 and not _is_plain(config))
    return Design(
        normalised=True,
        decoder=decoder,
        period=min((rows for rows in _seasons(data, preprocessing) if rows <= data.lags), default=0),
        roots=shape.roots,
        volatile_intervals=True,
        knots=KNOTS * is_known,
        harmonics=HARMONICS * (decoder and "year" in (data.calendar or [])),
    )


class Forecast(Task):
    """`task: forecast`. It holds one `Forecaster` for the first fit, and one for each refit."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.data: ForecastData = config.data
        self.preprocessing = Preprocessing.model_validate(fitted["layout"])
        design = Design.model_validate(fitted.get("design", {}))
        shape = replace(
            _window_shape(self.data, self.preprocessing, config.model.channels), roots=design.roots
        )
        known = self.preprocessing.known_channels(self.data)
        cycles, clock = self.data.calendar or [], self.preprocessing.clock
        steps = StepInputs(shape.lags, shape.horizon, design.period, known, cycles, clock, design.harmonics)
        self.models = nn.ModuleList(
            Forecaster(shape, config.model, design, steps) for _ in range(self.data.refits + 1)
        )
        self.models.to(self.dtype)
        self.folds: list[Fold] = []
        self.splits: list[CrossValidation] = []

    def forecaster(self, number: int) -> Forecaster:
        """Return the model of fold `number`; -1 is the last."""
        return cast(Forecaster, self.models[number])

    @classmethod
    def from_data(cls, config: Any) -> Self:
        """Prepare the windows, fit the linear forecast, and choose `model.channels` by validation error."""
        return cls.for_checkpoint(config, ())

    @classmethod
    def for_checkpoint(cls, config: Any, names: Collection[str]) -> Self:
        """Do what `from_data` does, for the model whose state dict has these `names`, if there are any.

        One without `exponent` is from release 0.1.0, and keeps that release's design: one scaling for all
        series, the default `Design`, and by default a single network.
        """
        is_first_release = bool(names) and "models.0.exponent" not in names
        absent = [part for part in OPTIONAL_PARTS if names and f"models.0.has_{part}" not in names]
        data, preprocessing, folds = prepare(config.data, config.train.dtype, pooled=is_first_release)
        first = folds[0]
        choices = (
            [config.model.channels]
            if config.model.channels
            else _channel_choices(_window_shape(data, preprocessing, "joint"))
        )
        fits = {
            name: Autoregression(_window_shape(data, preprocessing, name), *validation_split(first))
            for name in choices
        }
        channels = min(fits, key=lambda name: fits[name].error * (SEPARATE_GAIN if name == "joint" else 1))
        fit = fits[channels] if "roots" in absent else _with_best_scale(fits[channels], first, preprocessing)
        is_flow = config.model.kind == "neural_ode"
        # A second-order optimiser needs a smooth network.
        model = config.model.with_defaults(
            width=64,
            depth=2 if is_flow else 3,
            activation="silu" if _is_plain(config) else "relu",
            solver={"method": "rk4", "steps": 2},
        )
        members = model.members or (1 if is_first_release or _is_plain(config) else MEMBERS[model.kind])
        config = config.model_copy(
            update={
                "data": data,
                "model": model.model_copy(update={"channels": channels, "members": members}),
            }
        )
        design = Design() if is_first_release else _design(config, data, preprocessing, fit.shape)
        # A part that the checkpoint lacks takes its default, which turns it off.
        design = Design(**design.model_dump(exclude={*absent}))
        task = cls(config, {"layout": preprocessing.model_dump(), "design": design.model_dump()})
        task.splits = [
            CrossValidation(task.forecaster(k), fold, None if k else fit) for k, fold in enumerate(folds)
        ]
        task.folds, task.rows = folds, len(first.train)
        return task

    @classmethod
    def sweep_score(cls, config: Any) -> str:
        return verdict_metric(config.data, OwnLoss.of(config.train, torch.float64))

    def network_size(self) -> int:
        """Return the number of weights of one member of one fold's forecaster."""
        model = self.forecaster(0)
        return sum(parameter.numel() for parameter in model.parameters()) // len(model.members)

    def defaults(self) -> dict[str, Any]:
        given, fits = self.config.train, 1 + REFIT_SHARE * self.data.refits
        if optimizer_names(given) <= {"lbfgs", "lm"}:
            return {"loss": "mse", "steps": round(200 * fits)}
        batch_size = 64 if self.forecaster(0).shape.separate else 128
        # 200 epochs, within bounds.
        steps = int(np.clip(200 * len(self.folds[0].train) / batch_size, 500, 1500))
        length = given.steps or (given.epochs or 0) * -(-len(self.folds[0].train) // batch_size) or steps
        return {
            "loss": "mse" if "lm" in optimizer_names(given) else "huber",
            "optimizer": "adamw",
            "steps": round(steps * fits),
            "batch_size": batch_size,
            "lr": 6e-3,
            "weight_decay": default_weight_decay(given, 1.0 if self.forecaster(0).decoder else 0.1),
            "warmup": 0.05,
            "clip": 1.0,
            "average": 0.99,
            "validate_every": max(length // 40, 1),
            "patience": 12,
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
            ForecastStage(split, loss, k, self.forecaster(k - 1) if k else None)
            for k, split in enumerate(self.splits)
        ]

    def results(self) -> Results:
        """Calibrate the intervals, score each part, and compare the model with the baselines."""
        intervals = [uncertainty.calibrate(split) for split in self.splits]
        if intervals[-1]:
            self.fitted["intervals"] = intervals[-1].model_dump()
        return self._scorer.results(self.folds, self.splits, intervals)

    def predict(self, source: Any) -> pd.DataFrame:
        """Forecast each series in a file or DataFrame: its last rows without a target, or else a horizon."""
        return self._forecast(source, None)

    def predict_interval(self, source: Any, level: float) -> pd.DataFrame:
        """Return what `predict` does, with bounds that hold a new observation with probability `level`."""
        return self._forecast(source, level)

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the scores of the last model on every window of a file or DataFrame."""
        table = read_series(source, self.data, self.preprocessing)
        windows = windows_of(table, self.data, self.preprocessing, self.config.train.dtype)
        if not len(windows):
            history = counted(windows.lags + self.preprocessing.derivation.reach, "row")
            raise DataError(f"{table.source} has no value of the target with {history} before it.")
        selected = self._scorer.selected(windows, warn=True)
        return self._scorer.evaluate([selected], [self.forecaster(-1)], [self._intervals])[0]

    def portable(self) -> Portable:
        """Return the forecaster with its scalers, as one module for export."""
        return portable(self.forecaster(-1), self.data, self.preprocessing)

    @property
    def _scorer(self) -> Scorer:
        return Scorer(
            self.data, OwnLoss.of(self.config.train, self.dtype), self.preprocessing.columns(self.data)
        )

    @property
    def _intervals(self) -> Intervals | None:
        return Intervals.model_validate(self.fitted["intervals"]) if "intervals" in self.fitted else None

    def _forecast(self, source: Any, level: float | None) -> pd.DataFrame:
        data, model = self.data, self.forecaster(-1)
        table = read_series(source, data, self.preprocessing)
        windows = last_windows(table, data, self.preprocessing, self.config.train.dtype)
        forecasts, timeline = windows.forecasts(model, self.device), windows.series.timeline
        rows, is_wanted = windows.ahead()
        times, lines = timeline.times[rows], windows.series.table.lines[windows.series.table.rows]
        # A row that fills a gap has the line of the row before it, and was not asked for.
        is_wanted &= lines[rows] != lines[rows - 1]
        for window in np.flatnonzero(windows.scored_steps == 0):
            times[window], is_wanted[window] = timeline.after(windows.origins[window], data.horizon), True
        columns = {name: forecasts[..., k] for k, name in enumerate(data.target)}
        frame = scoring.forecast_table(windows, times, columns, data)
        if level is not None:
            if (intervals := self._intervals) is None:
                raise uncalibrated()
            bounds = uncertainty.bounds(model, intervals, windows, forecasts, level)
            frame = with_bounds(frame, data.target, *(side.reshape(len(frame), -1) for side in bounds))
        return frame[is_wanted.ravel()].reset_index(drop=True)


TASK = Forecast
