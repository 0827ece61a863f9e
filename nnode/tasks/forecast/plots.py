"""Pictures of forecasts."""

import numpy as np

from nnode.contract import Plot, Series
from nnode.tasks.forecast.frequency import Frequency
from nnode.tasks.forecast.windows import Windows

MAX_TARGETS = 4
MAX_ROWS = 600


def forecast_plots(
    windows: Windows, forecasts: np.ndarray, frequency: Frequency, time: str, part: str
) -> list[Plot]:
    """Plot each target over the end of the last series, beside non-overlapping forecasts.

    `forecasts` is `[windows, horizon, targets]`, `time` labels the x axis, and `part` is train, validation or
    test.
    """
    series, (rows, scored) = windows.series, windows.ahead()
    end = int(rows.max())
    start = end - min(int(series.positions[end]), max(MAX_ROWS, 2 * windows.horizon))
    start = max(start, int(windows.origins.min()) + 1 - max(windows.lags, len(windows) // 4))
    joined = np.full((end + 1 - start, len(series.targets)), np.nan)
    covered = start - 1
    for window in np.argsort(windows.origins):
        if windows.origins[window] >= covered:
            joined[rows[window, scored[window]] - start] = forecasts[window, scored[window]]
            covered = rows[window, -1]
    shown = np.arange(start, end + 1)
    times, truth = frequency.as_in_file(series.times[shown]), series.truth(shown)
    label = "one step ahead" if windows.horizon == 1 else f"up to {windows.horizon} steps ahead"
    return [
        Plot(
            f"Forecasts of {name} on the {part} rows",
            time,
            name,
            [Series("truth", times, truth[:, k]), Series(label, times, joined[:, k])],
        )
        for k, name in enumerate(series.targets[:MAX_TARGETS])
    ]


def step_errors(truth: np.ndarray, forecasts: np.ndarray, scale: list[float]) -> np.ndarray:
    """Return the RMSE at each step of the horizon. Several targets are divided by their `scale`."""
    squares = np.square((forecasts - truth) / (scale if len(scale) > 1 else 1))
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
