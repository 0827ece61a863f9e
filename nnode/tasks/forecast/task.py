"""Forecasting: the next `horizon` rows of some columns, from the last `lags` rows of others."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.errors import ConfigError, DataError, counted
from nnode.tasks.forecast import plots, scoring
from nnode.tasks.forecast.autoregression import fit_autoregression
from nnode.tasks.forecast.clock import CYCLE_INPUTS
from nnode.tasks.forecast.model import MOST_OWN_INPUTS, Forecaster, Shape
from nnode.tasks.forecast.portable import portable
from nnode.tasks.forecast.preparation import Round, prepare, read_series, series_of, windows_of
from nnode.tasks.forecast.series import Layout
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.stage import REFIT_SHARE, Fit, chosen_loss
from nnode.tasks.forecast.windows import Windows

log = logging.getLogger(__name__)

MOST_SCORED_CELLS = 4_000_000
SEPARATE_GAIN = 0.95
"""Separate channels hide the targets from each other, so they must lower the linear error to this part."""


def _shape(data: ForecastData, layout: Layout, channels: str) -> Shape:
    assert data.lags and data.features is not None and data.calendar is not None
    seen = tuple(k for k, name in enumerate(data.target) if name in data.features)
    if channels == "separate" and len(seen) < len(data.target):
        raise ConfigError(
            "model.channels: separate needs every target among data.features.", "model.channels"
        )
    calendar = sum(CYCLE_INPUTS[cycle] for cycle in data.calendar)
    return Shape(
        data.lags, data.horizon, len(data.target), seen, layout.others.width, calendar, channels == "separate"
    )


def _wirings(joint: Shape) -> list[str]:
    if not 1 < joint.targets == len(joint.seen):
        return ["joint"]
    is_large = joint.targets * max(joint.lags, joint.horizon) > MOST_OWN_INPUTS
    return ["separate"] if is_large else ["joint", "separate"]


class Forecast(Task):
    mean: Tensor
    scale: Tensor

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.data: ForecastData = config.data
        self.layout = Layout.model_validate(fitted["layout"])
        shape = _shape(self.data, self.layout, config.model.channels)
        self.models = nn.ModuleList(Forecaster(shape, config.model) for _ in range(self.data.refits + 1))
        self.models.to(self.dtype)
        for name, values in self.layout.scaler:
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)
        self.rounds: list[Round] = []

    def forecaster(self, number: int) -> Forecaster:
        return cast(Forecaster, self.models[number])

    @classmethod
    def from_data(cls, config: Any) -> Self:
        data, layout, rounds = prepare(config.data, config.train.dtype)
        first = rounds[0]
        wirings = (
            [config.model.channels] if config.model.channels else _wirings(_shape(data, layout, "joint"))
        )
        fits = {
            name: fit_autoregression(_shape(data, layout, name), first.train, first.validation)
            for name in wirings
        }
        channels = min(fits, key=lambda name: fits[name][1] * (SEPARATE_GAIN if name == "joint" else 1))
        is_flow = config.model.kind == "neural_ode"
        model = config.model.with_defaults(
            width=64, depth=2 if is_flow else 3, activation="silu", solver={"method": "rk4", "steps": 2}
        )
        config = config.model_copy(
            update={"data": data, "model": model.model_copy(update={"channels": channels})}
        )
        task = cls(config, {"layout": layout.model_dump()})
        task.forecaster(0).weights.copy_(fits[channels][0])
        task.rounds, task.rows = rounds, len(first.train)
        return task

    def defaults(self) -> dict[str, Any]:
        given, rounds = self.config.train, 1 + REFIT_SHARE * self.data.refits
        names = {link.name for link in given.chain} if given.given("optimizer") else {"adamw"}
        if names <= {"lbfgs", "lm"}:
            return {"loss": "mse", "steps": round(200 * rounds)}
        batch_size = 64 if self.forecaster(0).shape.separate else 128
        steps = int(np.clip(200 * len(self.rounds[0].train) / batch_size, 500, 3000))
        length = given.steps or (given.epochs or 0) * -(-len(self.rounds[0].train) // batch_size) or steps
        return {
            "loss": "mse",
            "optimizer": "adamw",
            "steps": round(steps * rounds),
            "batch_size": batch_size,
            "lr": 3e-3,
            # The other optimisers add the decay to the gradient, where this much would swamp it.
            "weight_decay": 0.1 if names <= {"adamw", "lbfgs", "lm"} else 0.0,
            "warmup": 0.05,
            "clip": 1.0,
            "average": 0.99,
            "validate_every": max(length // 60, 1),
            "patience": 20,
        }

    def stages(self, train: Train) -> list[Stage]:
        loss = chosen_loss(self)
        return [Fit(self, number, loss) for number in range(len(self.rounds))]

    def results(self) -> Results:
        first, data = self.rounds[0], self.data
        parts = {
            "train": [self._scored(first.train, MOST_SCORED_CELLS / 8)],
            "validation": [self._scored(first.validation, MOST_SCORED_CELLS / 2)],
            "test": [
                self._scored(one.test, MOST_SCORED_CELLS / len(self.rounds), say=True) for one in self.rounds
            ],
        }
        metrics: dict[str, Any] = {}
        for name, stretches in parts.items():
            if len(stretches[0]):
                part, truth = name, np.concatenate([stretch.truth() for stretch in stretches])
                forecasts = np.concatenate(
                    [self._forecasts(one, self.forecaster(k)) for k, one in enumerate(stretches)]
                )
                metrics[name] = scoring.scores(truth, forecasts, data, self.layout)
        stretches = parts[part]
        origins, room = (
            np.concatenate([getattr(one, key) for one in stretches]) for key in ("origins", "room")
        )
        windows = replace(stretches[0], origins=origins, room=room)

        scale = self.layout.scaler.scale
        metrics["baselines"], errors = {}, {"model": plots.step_errors(truth, forecasts, scale)}
        for name, guesses in self._baselines(windows, stretches):
            metrics["baselines"][name] = scoring.scores(truth, guesses, data, self.layout)
            errors[name] = plots.step_errors(truth, guesses, scale)
        if mean_error := metrics["baselines"]["mean"]["standardized_mse"]:
            metrics[part]["r2_vs_mean"] = 1 - metrics[part]["standardized_mse"] / mean_error
        pictures = plots.course_plots(windows, forecasts, self.layout.clock, data.time or "row", part)
        return Results(
            metrics,
            scoring.forecast_verdict(metrics, part, data.target),
            scoring.test_table(windows, truth, forecasts, data, self.layout) if part == "test" else None,
            pictures + [plots.horizon_plot(errors, len(scale) > 1)] * (data.horizon > 1),
        )

    def predict(self, source: Any) -> pd.DataFrame:
        data, layout = self.data, self.layout
        series = series_of(
            read_series(source, data, layout, trimmed=True), data, layout, self.config.train.dtype
        )
        ends = np.flatnonzero(np.append(series.ages[1:], 0) == 0)
        windows = Windows.at(series, ends, np.zeros_like(ends), data)
        history, shortest = windows.lags + layout.derivation.reach, ends[series.ages[ends].argmin()]
        if series.ages[shortest] + 1 < history:
            raise DataError(
                f"{series.table.where(int(shortest))}: the series ends after "
                f"{counted(series.ages[shortest] + 1, 'row')}, and a forecast reads the last {history:,}."
            )
        forecasts = self._forecasts(windows, self.forecaster(-1))
        times = np.stack([layout.clock.after(time, data.horizon) for time in series.times[ends]])
        columns = {name: forecasts[..., k] for k, name in enumerate(data.target)}
        return scoring.forecast_table(windows, times, columns, data, layout)

    def evaluate(self, source: Any) -> dict[str, Any]:
        table = read_series(source, self.data, self.layout)
        windows = windows_of(table, self.data, self.layout, self.config.train.dtype)
        if not len(windows):
            history = counted(windows.lags + self.layout.derivation.reach, "row")
            raise DataError(f"{table.source} has no value of the target with {history} before it.")
        windows = self._scored(windows, MOST_SCORED_CELLS, say=True)
        return scoring.scores(
            windows.truth(), self._forecasts(windows, self.forecaster(-1)), self.data, self.layout
        )

    def portable(self) -> Portable:
        return portable(self.forecaster(-1), self.data, self.layout)

    def _scored(self, windows: Windows, cells: float, say: bool = False) -> Windows:
        complete = windows.complete()
        scored = complete.sample(cells / (windows.horizon * len(self.data.target)))
        if say and len(scored) < len(complete):
            log.warning(
                "The scores are of %s forecasts, drawn from %s.", f"{len(scored):,}", f"{len(complete):,}"
            )
        return scored

    def _forecasts(self, windows: Windows, model: Callable[[Tensor, Tensor], Tensor]) -> np.ndarray:
        """`[windows, horizon, targets]` in the user's units."""
        # Small results kept between large passing blocks would fragment the heap many times over.
        forecasts, start = np.empty((len(windows), windows.horizon, len(self.data.target))), 0
        for block in windows.blocks():
            standardised = model(*(x.to(self.device) for x in block.inputs())).cpu().numpy()
            forecasts[start : start + len(block)] = self.layout.scaler.inverse(standardised)
            start += len(block)
        return forecasts

    def _baselines(self, windows: Windows, stretches: list[Windows]) -> Iterator[tuple[str, np.ndarray]]:
        """Each rule's forecasts. Those that are fitted walk forward with the model."""
        means = [scoring.historical_mean(one.train) for one in self.rounds[: len(stretches)]]
        yield "mean", np.repeat(means, [len(one) for one in stretches], axis=0)[:, None]
        yield "last_value", scoring.repeated(windows, 1, self.layout.scaler.mean)
        if self.data.season:
            yield "seasonal", scoring.repeated(windows, self.data.season, self.layout.scaler.mean)
        yield (
            "linear",
            np.concatenate(
                [self._forecasts(one, self.forecaster(k).linear) for k, one in enumerate(stretches)]
            ),
        )


TASK = Forecast
