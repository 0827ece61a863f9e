"""The baselines of a forecast, other than the linear one: naive rules, and boosted trees."""

from collections.abc import Callable

import numpy as np
import torch

from nnode.data.dates import DAY
from nnode.tasks.forecast.frequency import YEAR
from nnode.tasks.forecast.model import RECENT_ROWS, Forecaster
from nnode.tasks.forecast.scaling import window_statistics
from nnode.tasks.forecast.series import last_observed
from nnode.tasks.forecast.steps import MAX_SEASONS
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.trees import MIN_ITERATIONS, Rows, fit_trees

Baseline = Callable[[Windows], np.ndarray]
"""Returns forecasts in the user's units that broadcast to `[windows, horizon, targets]`."""

TREE_ROWS = 40_000
TREE_LAGS, TREE_CHANNELS = 12, 32
"""The trees read so many of a target's latest values, and the latest of at most so many channels."""
TREE_VISITS = 4e7
"""Bounds the forecast values times the trees."""
TREE_FEATURE_SHARE, MAX_LEAF_ROWS, TREE_PATIENCE = 0.3, 100, 50
"""Overlapping windows repeat each value many times, so trees with scikit-learn's defaults overfit and stop
early. Each split gets a random share of the features, and a leaf at least 1% of the rows, up to this many."""


def seasonal_naive(windows: Windows, season: int) -> np.ndarray:
    """Return the forecasts `[windows, horizon, targets]` that repeat the last `season` rows.

    With `season=1` that is the last value. Where a target has no value yet, it is its series' mean.
    """
    series, origins = windows.series, windows.origins[:, None]
    back = season - 1 - np.arange(windows.horizon) % season
    rows = origins - np.where(back <= series.positions[origins], back, 0)
    forecasts = np.empty((*rows.shape, len(series.targets)))
    for k, name in enumerate(series.targets):
        known = last_observed(series.observed[k].numpy(), series.positions)[rows]
        forecasts[..., k] = series.table.columns[name].values[series.table.rows[known]]
    return np.where(np.isnan(forecasts), windows.units()[0], forecasts)


def historical_mean(train: Windows) -> Baseline:
    """Return the forecast of each series' mean over the rows that the `train` windows cover."""
    series = train.series
    is_known = np.zeros(len(series), bool)
    is_known[train.origins + 1] = True
    first = train.origins[np.diff(train.origins, prepend=-2) > 1]
    for origin in first:
        is_known[origin + 1 - train.lags : origin + 1] = True
    rows, means = np.flatnonzero(is_known), series.levels.mean.copy()
    numbers = series.levels.series_of(rows)
    for k, name in enumerate(series.targets):
        values = series.table.take(rows).values(name, missing=True)
        sums, counts = (
            np.bincount(numbers, x, len(means)) for x in (np.nan_to_num(values), ~np.isnan(values))
        )
        np.divide(sums, counts, out=means[:, k], where=counts > 0)
    by_label = dict(zip(series.levels.labels, means, strict=True))

    def forecast(windows: Windows) -> np.ndarray:
        levels = windows.series.levels
        own = np.array([by_label.get(*pair) for pair in zip(levels.labels, levels.mean, strict=True)])
        return own[levels.series_of(windows.origins), None]

    return forecast


def boosted_trees(
    model: Forecaster, train: Windows, validation: Windows, values: int, share: float, refit: bool
) -> Baseline | None:
    """Fit one model of boosted trees for all steps and targets, on what `model` may see.

    `values` is how many values it will forecast. `share` and `refit` are as in `fit_trees`.
    """

    def rows(windows: Windows, count: float) -> Rows:
        # Different windows tell more than the steps of one, so each gives few steps.
        windows = windows.sample(max(count / model.shape.targets, 1))
        steps = int(np.clip(count / (len(windows) * model.shape.targets), 1, windows.horizon))
        generator, xs, ys = np.random.default_rng(0), [], []
        for block in windows.blocks():
            first = generator.integers(block.horizon, size=(len(block), 1))
            chosen = (first + np.arange(steps) * block.horizon // steps) % block.horizon
            x, centre, deviation = _tree_inputs(model, block, chosen)
            future, mask = (np.take_along_axis(part.numpy(), chosen[..., None], 1) for part in block.future())
            xs.append(x)
            ys.append(np.where(mask, (future - centre) / deviation, np.nan).ravel())
        return np.concatenate(xs), np.concatenate(ys)

    train_rows = rows(train, TREE_ROWS)
    trees = fit_trees(
        train_rows,
        rows(validation, TREE_ROWS / 4) if len(validation) else None,
        share=share,
        max_iterations=max(int(share * TREE_VISITS / max(values, 1)), MIN_ITERATIONS),
        refit=refit,
        max_features=TREE_FEATURE_SHARE,
        min_samples_leaf=min(len(train_rows[1]) // 100 + 3, MAX_LEAF_ROWS),
        n_iter_no_change=TREE_PATIENCE,
    )

    def forecast(windows: Windows) -> np.ndarray:
        assert trees
        parts = []
        for block in windows.blocks():
            x, centre, deviation = _tree_inputs(
                model, block, np.tile(np.arange(block.horizon), (len(block), 1))
            )
            parts.append(trees(x).reshape(len(block), block.horizon, -1) * deviation + centre)
        return windows.in_user_units(np.concatenate(parts))

    return forecast if trees else None


def _tree_inputs(model: Forecaster, windows: Windows, steps: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a row of features for each window, each of its `steps` `[windows, n]`, and each target.

    Trees cannot extrapolate, so a target's values are standardised by the window's mean and deviation.
    Those are returned too, each as `[windows, 1, targets]`.
    """
    (past, _, known, _), shape = windows.inputs(), model.shape
    own = past[..., : shape.targets] * torch.tensor([k in shape.seen for k in range(shape.targets)])
    centre, deviation = window_statistics(own)
    relative = (own - centre) / deviation
    phases = model.steps.same_phase.cpu()[torch.from_numpy(steps)]
    seasonal = relative[torch.arange(len(own))[:, None, None], phases]
    # Trees cannot add or subtract inputs, so they also get statistics of the rows that lie whole seasons
    # before the step: the mean, median, maximum, and the sum of every seventh (the same weekday, if a season
    # is a day). And they get how far the latest values lie from the same phase one season, seven seasons and
    # all seasons before.
    if model.steps.seasons:
        usual = [seasonal.mean(2), seasonal.median(2).values, seasonal.amax(2), seasonal[:, :, 6::7].sum(2)]
        seasonal = torch.cat([seasonal, torch.stack(usual, 2)], 2)
    period = min(model.design.period or 1, (shape.lags + 1) // 2)
    recent = min(RECENT_ROWS, period)
    seasons = relative.flip(1).unfold(1, recent, period)[:, :MAX_SEASONS].transpose(2, 3)
    summaries = [
        x[:, -period:].mean(1, keepdim=True) for x in (relative, relative - relative.roll(period, 1))
    ]
    summaries += [
        seasons[:, 0] - seasons[:, earlier].mean(1) for earlier in (slice(2), slice(0, 8, 7), slice(None))
    ]
    latest = torch.cat([own[:, -1, list(shape.seen)], past[:, -1, shape.targets :]], 1)[:, :TREE_CHANNELS]
    times = windows.series.timeline.local(np.take_along_axis(windows.ahead()[0], steps, 1))
    days = (times // DAY).astype("datetime64[D]")
    places = {
        "hour": times % DAY,
        "weekday": times // DAY % 7,
        "day": (days - days.astype("datetime64[M]")).astype(int),
    }
    calendar = [places.get(cycle, times % YEAR) for cycle in windows.cycles]
    # Each part broadcasts to [windows, n, targets, features].
    parts = [
        seasonal.transpose(2, 3).numpy(),
        torch.cat([relative[:, -TREE_LAGS:], centre, *summaries], 1).transpose(1, 2)[:, None].numpy(),
        latest[:, None, None].numpy(),
        np.take_along_axis(known.numpy(), steps[..., None], 1)[:, :, None],
        np.stack([steps, *calendar], 2)[:, :, None],
        np.arange(shape.targets)[:, None],
    ]
    size = (*steps.shape, shape.targets)
    x = np.concatenate(
        [np.broadcast_to(part, (*size, part.shape[-1])) for part in parts], 3, dtype=np.float64
    )
    return x.reshape(-1, x.shape[-1]), centre.numpy(), deviation.numpy()
