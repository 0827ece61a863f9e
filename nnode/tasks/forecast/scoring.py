"""Scoring forecasts: the naive baselines, the metrics, the verdict and the table of predictions."""

from typing import Any

import numpy as np
import pandas as pd

from nnode.tasks.forecast.series import Preprocessing, last_observed
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.metrics import regression_metrics
from nnode.tasks.verdict import MARGIN, verdict

NEGLIGIBLE_R2 = 0.02
"""Within this distance of zero, an R² against the historical mean is reported as no skill."""


def seasonal_naive(windows: Windows, season: int, fallback: list[float]) -> np.ndarray:
    """Return the forecasts `[windows, horizon, targets]` that repeat the last `season` rows.

    With `season=1` that is the last value. `fallback` holds each target's forecast where it has no value yet.
    """
    series, origins = windows.series, windows.origins[:, None]
    back = season - 1 - np.arange(windows.horizon) % season
    rows = origins - np.where(back <= series.positions[origins], back, 0)
    forecasts = np.empty((*rows.shape, len(series.targets)))
    for k, name in enumerate(series.targets):
        known = last_observed(series.observed[k].numpy(), series.positions)[rows]
        forecasts[..., k] = np.nan_to_num(
            series.table.columns[name].values[series.table.rows[known]], nan=fallback[k]
        )
    return forecasts


def historical_mean(train: Windows) -> np.ndarray:
    """Return each target's mean over the rows that the `train` windows cover."""
    series = train.series
    is_known = np.zeros(len(series), bool)
    is_known[train.origins + 1] = True
    first = train.origins[np.diff(train.origins, prepend=-2) > 1]
    for origin in first:
        is_known[origin + 1 - train.lags : origin + 1] = True
    rows = series.table.take(is_known)
    return np.array([np.nanmean(rows.values(name, missing=True)) for name in series.targets])


def scores(
    truth: np.ndarray, forecasts: np.ndarray, data: ForecastData, preprocessing: Preprocessing
) -> dict[str, Any]:
    """Return `regression_metrics` and `standardized_mse`, the MSE in units of training deviations."""
    metrics = regression_metrics(truth, forecasts, data.target)
    outputs = metrics.get("per_output", {data.target[0]: metrics})
    errors = [
        outputs[name].get("mse", 0) / scale / scale
        for name, scale in zip(data.target, preprocessing.scaler.scale, strict=True)
    ]
    counts = (~np.isnan(truth)).sum((0, 1))
    return metrics | {"standardized_mse": float(np.average(errors, weights=counts))}


def forecast_verdict(metrics: dict[str, Any], part: str, targets: list[str]) -> str:
    """Return sentences that compare the `metrics` of `part` with those of the baselines."""
    metric = "rmse" if len(targets) == 1 else "standardized_mse"
    sentences = verdict(metrics[part], metrics["baselines"], metric, part)
    beaten = [
        name.replace("_", " ")
        for name, baseline in metrics["baselines"].items()
        if metrics[part][metric] < (1 - MARGIN) * baseline[metric]
    ]
    if 0 < len(beaten) < len(metrics["baselines"]):
        sentences += f" It does beat these baselines: {', '.join(beaten)}."
    r2 = metrics[part].get("r2_vs_mean")
    if r2 is None or not r2 < NEGLIGIBLE_R2:
        return sentences
    subject = targets[0] if len(targets) == 1 else "the targets"
    meaning = (
        f"the model finds next to nothing in the past that predicts {subject}, as is usual for market returns"
        if r2 > -NEGLIGIBLE_R2
        else "always forecasting that mean would have done better"
    )
    return f"{sentences} R² against the historical mean is {r2:.2%}: {meaning}."


def forecast_table(
    windows: Windows,
    times: np.ndarray,
    columns: dict[str, np.ndarray],
    data: ForecastData,
    preprocessing: Preprocessing,
) -> pd.DataFrame:
    """Return a row for each window and step. `times` and the `columns` are `[windows, horizon]`."""
    frame: dict[str, Any] = {}
    if data.group is not None:
        frame[data.group] = windows.series.table.take(windows.origins).labels(data.group).repeat(data.horizon)
    frame[data.time or _unused("row", columns)] = preprocessing.clock.as_in_file(times.ravel())
    return pd.DataFrame(frame | {name: values.ravel() for name, values in columns.items()})


def test_table(
    windows: Windows,
    truth: np.ndarray,
    forecasts: np.ndarray,
    data: ForecastData,
    preprocessing: Preprocessing,
) -> pd.DataFrame:
    """Return the rows of predictions.csv: each scored forecast beside its truth."""
    rows, scored = windows.ahead()
    columns = {}
    if data.horizon > 1:
        columns[_unused("step", [*data.target, data.time, data.group])] = rows - windows.origins[:, None]
    for k, name in enumerate(data.target):
        columns |= {_unused(f"{name}_true", data.target): truth[..., k], name: forecasts[..., k]}
    return forecast_table(windows, windows.series.times[rows], columns, data, preprocessing)[scored.ravel()]


def _unused(name: str, taken: Any) -> str:
    """Return `name` with as many underscores appended as keep it out of `taken`."""
    return _unused(f"{name}_", taken) if name in taken else name
