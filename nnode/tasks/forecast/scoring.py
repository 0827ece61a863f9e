"""Forecasts beside the truth: the simple rules, the scores, the verdict and the table."""

from typing import Any

import numpy as np
import pandas as pd

from nnode.tasks.forecast.series import Layout, last_known
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.metrics import regression_metrics
from nnode.tasks.verdict import MARGIN, verdict

NEGLIGIBLE_R2 = 0.02


def repeated(windows: Windows, season: int, fallback: list[float]) -> np.ndarray:
    """The forecast that repeats the last `season` rows. With 1, it is the last value."""
    series, origins = windows.series, windows.origins[:, None]
    back = season - 1 - np.arange(windows.horizon) % season
    rows = origins - np.where(back <= series.ages[origins], back, 0)
    forecasts = np.empty((*rows.shape, len(series.targets)))
    for k, name in enumerate(series.targets):
        known = last_known(series.observed[k].numpy(), series.ages)[rows]
        forecasts[..., k] = np.nan_to_num(
            series.table.columns[name].values[series.table.rows[known]], nan=fallback[k]
        )
    return forecasts


def historical_mean(train: Windows) -> np.ndarray:
    """Each target's mean over the rows up to the end of training."""
    series = train.series
    is_known = np.zeros(len(series), bool)
    is_known[train.origins + 1] = True
    first = train.origins[np.diff(train.origins, prepend=-2) > 1]
    for origin in first:
        is_known[origin + 1 - train.lags : origin + 1] = True
    rows = series.table.take(is_known)
    return np.array([np.nanmean(rows.values(name, missing=True)) for name in series.targets])


def scores(truth: np.ndarray, forecasts: np.ndarray, data: ForecastData, layout: Layout) -> dict[str, Any]:
    """The usual scores, and the MSE with each target in units of its deviation in training."""
    metrics = regression_metrics(truth, forecasts, data.target)
    outputs = metrics.get("per_output", {data.target[0]: metrics})
    errors = [
        outputs[name].get("mse", 0) / scale / scale
        for name, scale in zip(data.target, layout.scaler.scale, strict=True)
    ]
    counts = (~np.isnan(truth)).sum((0, 1))
    return metrics | {"standardized_mse": float(np.average(errors, weights=counts))}


def forecast_verdict(metrics: dict[str, Any], part: str, targets: list[str]) -> str:
    metric = "rmse" if len(targets) == 1 else "standardized_mse"
    sentences = verdict(metrics[part], metrics["baselines"], metric, part)
    beaten = [
        name.replace("_", " ")
        for name, rival in metrics["baselines"].items()
        if metrics[part][metric] < (1 - MARGIN) * rival[metric]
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
    windows: Windows, times: np.ndarray, columns: dict[str, np.ndarray], data: ForecastData, layout: Layout
) -> pd.DataFrame:
    """A row for each window and step. `times` and each of the `columns` are `[windows, horizon]`."""
    frame: dict[str, Any] = {}
    if data.group is not None:
        frame[data.group] = windows.series.table.take(windows.origins).labels(data.group).repeat(data.horizon)
    frame[data.time or _unused("row", columns)] = layout.clock.shown(times.ravel())
    return pd.DataFrame(frame | {name: values.ravel() for name, values in columns.items()})


def test_table(
    windows: Windows, truth: np.ndarray, forecasts: np.ndarray, data: ForecastData, layout: Layout
) -> pd.DataFrame:
    """Each scored forecast, with how many steps ahead it was made if that varies."""
    rows, scored = windows.ahead()
    columns = {}
    if data.horizon > 1:
        columns[_unused("step", [*data.target, data.time, data.group])] = rows - windows.origins[:, None]
    for k, name in enumerate(data.target):
        columns |= {_unused(f"{name}_true", data.target): truth[..., k], name: forecasts[..., k]}
    return forecast_table(windows, windows.series.times[rows], columns, data, layout)[scored.ravel()]


def _unused(name: str, taken: Any) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
