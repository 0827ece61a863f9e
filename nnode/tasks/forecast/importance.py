"""Permutation importance of a forecaster's columns: each window gets one column from another window."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.windows import Inputs, Windows
from nnode.tasks.importance import permutation_importance

MAX_VALUES = 300_000
"""Bounds the values that are forecast for all columns together."""
MAX_CELLS = 4_000_000
"""Bounds the numbers in the windows that are shuffled."""


def column_importance(
    model: Forecaster,
    windows: Windows,
    columns: dict[str, slice],
    error: Callable[[Windows, np.ndarray, np.ndarray], float],
) -> dict[str, float]:
    """Return by column the rise in the error when its past, and any known future, is shuffled among windows.

    Args:
        model: The forecaster.
        windows: The windows to forecast.
        columns: The channels of each column.
        error: A function of some windows, their truth and their forecasts.
    """
    known, lags, channels = model.steps.known, windows.lags, len(windows.series.channels)
    count = min(
        MAX_VALUES // (windows.horizon * model.shape.targets * max(len(columns), 1)),
        MAX_CELLS // (channels * (lags + windows.horizon)),
    )
    windows = windows.sample(count)
    inputs = windows.inputs().to(model.weights.device)
    future = inputs.past.new_zeros(len(windows), windows.horizon, channels)
    future[..., known] = inputs.known

    def error_of(x: Tensor, rows: np.ndarray) -> float:
        x, chosen = x.transpose(1, 2), windows.take(rows)
        calendar, zeros = inputs.calendar[rows], inputs.zeros[rows]
        forecasts = model(Inputs(x[:, :lags], calendar, x[:, lags:, known], zeros))
        return error(chosen, chosen.truth(), chosen.in_user_units(forecasts.cpu().numpy()))

    x = torch.cat([inputs.past, future], 1).transpose(1, 2)
    return permutation_importance(x, np.arange(len(windows)), columns, error_of, count)
