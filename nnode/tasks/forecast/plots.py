"""Pictures of forecasts."""

import numpy as np

from nnode.contract import Plot, Series
from nnode.tasks.forecast.clock import Clock
from nnode.tasks.forecast.windows import Windows

MOST_TARGETS = 4
MOST_ROWS = 600


def course_plots(windows: Windows, forecasts: np.ndarray, clock: Clock, time: str, part: str) -> list[Plot]:
    """The end of the last series, with forecasts laid end to end."""
    series, (rows, scored) = windows.series, windows.ahead()
    end = int(rows.max())
    start = end - min(int(series.ages[end]), max(MOST_ROWS, 2 * windows.horizon))
    start = max(start, int(windows.origins.min()) + 1 - max(windows.lags, len(windows) // 4))
    course = np.full((end + 1 - start, len(series.targets)), np.nan)
    covered = start - 1
    for window in np.argsort(windows.origins):
        if windows.origins[window] >= covered:
            course[rows[window, scored[window]] - start] = forecasts[window, scored[window]]
            covered = rows[window, -1]
    shown = np.arange(start, end + 1)
    times, truth = clock.shown(series.times[shown]), series.truth(shown)
    label = "one step ahead" if windows.horizon == 1 else f"up to {windows.horizon} steps ahead"
    return [
        Plot(
            f"Forecasts of {name} on the {part} rows",
            time,
            name,
            [Series("truth", times, truth[:, k]), Series(label, times, course[:, k])],
        )
        for k, name in enumerate(series.targets[:MOST_TARGETS])
    ]


def step_errors(truth: np.ndarray, forecasts: np.ndarray, scale: list[float]) -> np.ndarray:
    """The RMSE at each step of the horizon. Several targets count in units of their deviations."""
    squares = np.square((forecasts - truth) / (scale if len(scale) > 1 else 1))
    counts = (~np.isnan(truth)).sum((0, 2))
    return np.sqrt(np.nansum(squares, (0, 2)) / np.where(counts, counts, np.nan))


def horizon_plot(errors: dict[str, np.ndarray], standardised: bool) -> Plot:
    lines = [
        Series(
            name.replace("_", " "), np.arange(1, len(rmse) + 1), rmse, "line" if name == "model" else "dashed"
        )
        for name, rmse in errors.items()
    ]
    return Plot("Error by step", "steps ahead", "standardized RMSE" if standardised else "RMSE", [*lines])
