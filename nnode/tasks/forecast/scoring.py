"""Scoring forecasts: the metrics, the verdict and the table of predictions."""

from typing import Any

import numpy as np
import pandas as pd

from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.intervals import coverage_sentence, unused
from nnode.tasks.metrics import regression_metrics
from nnode.tasks.verdict import MARGIN, verdict

NEGLIGIBLE_R2 = 0.02
"""Within this distance of zero, an R² against the historical mean is reported as no skill."""


def scores(windows: Windows, truth: np.ndarray, forecasts: np.ndarray, data: ForecastData) -> dict[str, Any]:
    """Return `regression_metrics`, `standardized_mse` and, with `data.group`, the scores `per_series`.

    `truth` is `[windows, horizon, targets]`, and `forecasts` broadcast against it.
    """
    levels, known = windows.series.levels, ~np.isnan(truth)
    forecasts = np.broadcast_to(forecasts, truth.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.where(known, np.square((forecasts - truth) / windows.units()[1]), 0).sum((1, 2))

    def summary(rows: np.ndarray | slice, centres: np.ndarray | float) -> dict[str, Any]:
        metrics = regression_metrics(truth[rows] - centres, forecasts[rows] - centres, data.target)
        return metrics | {"standardized_mse": float(squares[rows].sum() / max(known[rows].sum(), 1))}

    if data.group is None:
        return summary(slice(None), 0.0)
    # Each series is centred on its own mean, so that R² gives no credit for telling their levels apart.
    numbers, centres, each = levels.series_of(windows.origins), np.zeros_like(truth[:, :1]), {}
    order = np.argsort(numbers, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        centres[rows] = np.nansum(truth[rows], (0, 1)) / np.maximum(known[rows].sum((0, 1)), 1)
        each[levels.labels[numbers[rows[0]]]] = summary(rows, 0.0)
    return summary(slice(None), centres) | {"per_series": each}


def forecast_verdict(metrics: dict[str, Any], part: str, targets: list[str], metric: str) -> str:
    """Return sentences that compare the `metric` of `part` with that of the baselines."""
    own, baselines = metrics[part], metrics["baselines"]
    sentences = verdict(own, baselines, metric, part)
    beaten = [
        name.replace("_", " ")
        for name, baseline in baselines.items()
        if own[metric] < (1 - MARGIN) * baseline[metric]
    ]
    if 0 < len(beaten) < len(baselines):
        sentences += f" It does beat these baselines: {', '.join(beaten)}."
    if len(own.get("per_series", {})) > 1:
        errors = {label: one["standardized_mse"] for label, one in own["per_series"].items()}
        worst = max(errors, key=errors.__getitem__)
        sentences += (
            f" Over the {len(errors):,} series, the standardized MSE ranges from {min(errors.values()):.3g} "
            f"to {errors[worst]:.3g}, for {worst[:40]}."
        )
    sentences += coverage_sentence(own, part)
    r2 = own.get("r2_vs_mean")
    if r2 is None or not r2 < NEGLIGIBLE_R2 or metric not in ("rmse", "standardized_mse"):
        return sentences
    subject = targets[0] if len(targets) == 1 else "the targets"
    meaning = (
        f"the model finds next to nothing in the past that predicts {subject}, as is usual for market returns"
        if r2 > -NEGLIGIBLE_R2
        else "always forecasting that mean would have done better"
    )
    return f"{sentences} R² against the historical mean is {r2:.2%}: {meaning}."


def forecast_table(
    windows: Windows, times: np.ndarray, columns: dict[str, np.ndarray], data: ForecastData
) -> pd.DataFrame:
    """Return a row for each window and step. `times` and the `columns` are `[windows, horizon]`."""
    frame: dict[str, Any] = {}
    if data.group is not None:
        frame[data.group] = windows.series.table.take(windows.origins).labels(data.group).repeat(data.horizon)
    stamps = windows.series.timeline.as_in_file(times.ravel(), windows.ahead()[0].ravel())
    frame[data.time or unused("row", list(columns))] = stamps
    return pd.DataFrame(frame | {name: values.ravel() for name, values in columns.items()})


def test_table(
    windows: Windows, truth: np.ndarray, forecasts: np.ndarray, data: ForecastData
) -> pd.DataFrame:
    """Return the rows of predictions.csv: each scored forecast beside its truth."""
    rows, scored = windows.ahead()
    columns = {}
    if data.horizon > 1:
        columns[unused("step", [*data.target, data.time, data.group])] = rows - windows.origins[:, None]
    for k, name in enumerate(data.target):
        columns |= {unused(f"{name}_true", data.target): truth[..., k], name: forecasts[..., k]}
    return forecast_table(windows, windows.series.times[rows], columns, data)[scored.ravel()]
