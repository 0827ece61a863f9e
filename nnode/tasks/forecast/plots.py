"""Pictures of forecasts."""

import numpy as np

from nnode.contract import Plot, Series
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.intervals import REPORTED_LEVEL

MAX_TARGETS = 4
MAX_ROWS = 600
MAX_SERIES = 12


def forecast_plots(
    windows: Windows, forecasts: np.ndarray, bounds: tuple[np.ndarray, ...], time: str, part: str
) -> list[Plot]:
    """Plot each target over the end of the last series, beside non-overlapping forecasts.

    `forecasts` and the `bounds`, if there are any, are `[windows, horizon, targets]`. `time` labels the
    x axis, and `part` is train, validation or test.
    """
    series, (rows, scored) = windows.series, windows.ahead()
    end = int(rows.max())
    start = end - min(int(series.positions[end]), max(MAX_ROWS, 2 * windows.horizon))
    start = max(start, int(windows.origins.min()) + 1 - max(windows.lags, len(windows) // 4))
    joined = np.full((1 + len(bounds), end + 1 - start, len(series.targets)), np.nan)
    covered = start - 1
    for window in np.argsort(windows.origins):
        if windows.origins[window] >= covered:
            joined[:, rows[window, scored[window]] - start] = [
                one[window, scored[window]] for one in (forecasts, *bounds)
            ]
            covered = rows[window, -1]
    shown = np.arange(start, end + 1)
    times, truth = series.timeline.clock.as_in_file(series.timeline.local(shown)), series.truth(shown)
    label = "one step ahead" if windows.horizon == 1 else f"up to {windows.horizon} steps ahead"
    return [
        Plot(
            f"Forecasts of {name} on the {part} rows",
            time,
            name,
            [
                Series("truth", times, truth[:, k]),
                Series(label, times, joined[0, :, k]),
                *(
                    Series(f"{REPORTED_LEVEL:.0%} interval", times, bound[:, k], "dashed")
                    for bound in joined[1:]
                ),
            ],
        )
        for k, name in enumerate(series.targets[:MAX_TARGETS])
    ]


def series_plot(scores: dict[str, dict], part: str) -> Plot:
    """Plot the standardized MSE of the series that have the largest, from their `scores` by label."""
    labels = sorted(scores, key=lambda label: -scores[label]["standardized_mse"])[:MAX_SERIES]
    bars = Series("", labels, [scores[label]["standardized_mse"] for label in labels], "bars")
    title = "Error by series" if len(labels) == len(scores) else "The series with the largest errors"
    return Plot(title, "series", f"standardized MSE on the {part} rows", [bars])


def step_errors(truth: np.ndarray, forecasts: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Return the RMSE at each step of the horizon, in units of `scale`."""
    squares = np.square((forecasts - truth) / scale)
    counts = (~np.isnan(truth)).sum((0, 2))
    return np.sqrt(np.nansum(squares, (0, 2)) / np.where(counts, counts, np.nan))


def horizon_plot(errors: dict[str, np.ndarray], standardised: bool) -> Plot:
    """Plot the `step_errors` of the model and of each baseline, given by name."""
    lines = [
        Series(
            name.replace("_", " "), np.arange(1, len(rmse) + 1), rmse, "line" if name == "model" else "dashed"
        )
        for name, rmse in errors.items()
    ]
    return Plot("Error by step", "steps ahead", "standardized RMSE" if standardised else "RMSE", [*lines])
