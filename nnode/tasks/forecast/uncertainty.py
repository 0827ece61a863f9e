"""The intervals of forecasts: what their width depends on, and their calibration on validation windows."""

import numpy as np
import torch

from nnode.tasks.forecast.cross_validation import CrossValidation
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.scaling import window_statistics
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.intervals import Errors, Intervals

MAX_VALUES = 40_000
"""The forecast values that fit the width, and again those that calibrate it."""
MIN_WINDOWS = 300
RECENT_ROWS = 8
FLOOR = 0.02
"""Added to a standardised size before its logarithm is taken."""


def calibrate(split: CrossValidation) -> Intervals | None:
    """Return the prediction intervals of a fold's forecaster, or None if there are no errors to fit them to.

    The errors are those of the linear fit and the network that were trained without the validation windows.
    Their errors on the training windows fit the width, and those on the validation windows calibrate it.
    """
    model = split.model

    def errors(windows: Windows) -> Errors:
        values = windows.horizon * model.shape.targets
        windows = windows.sample(max(MAX_VALUES / values, MIN_WINDOWS))
        share, generator, parts = MAX_VALUES / (values * len(windows)), np.random.default_rng(0), []
        for block in windows.blocks():
            forecasts = block.forecasts(split.validation_forecast, model.weights.device)
            features, unit = _features(model, block, forecasts)
            kept = generator.random(forecasts.shape) < share
            parts.append((features[kept], (np.abs(forecasts - block.truth()) / unit)[kept]))
        return np.concatenate([x for x, _ in parts]), np.concatenate([sizes for _, sizes in parts])

    observations = len(split.validation) * model.shape.targets
    return Intervals.fit(errors(split.train), errors(split.validation), observations)


def bounds(
    model: Forecaster, intervals: Intervals, windows: Windows, forecasts: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper bounds around `forecasts`, `[windows, horizon, targets]`."""
    half_widths, start = np.empty_like(forecasts), 0
    for block in windows.blocks():
        rows = slice(start, start + len(block))
        features, unit = _features(model, block, forecasts[rows])
        half_widths[rows], start = intervals.half_width(features, level) * unit, rows.stop
    levels = windows.series.levels
    return (
        levels.with_signs(forecasts - half_widths, windows.origins),
        levels.with_signs(forecasts + half_widths, windows.origins),
    )


def _features(model: Forecaster, windows: Windows, forecasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the features that predict an error's size, and the scale by which errors are first divided.

    Their shapes are `[windows, horizon, targets, features]` and `[windows, horizon, targets]`. The scale, in
    the user's units, is the expected size of the residuals that the network learns. It makes the width follow
    the step and the window's standard deviation even where the features add nothing.
    """
    inputs, (mean, scale) = windows.inputs().to(model.weights.device), windows.units()
    own = inputs.past[..., : model.shape.targets]
    changes = own.diff(dim=1, prepend=own[:, :1]).abs()
    centre, deviation = (x.cpu().numpy() for x in window_statistics(own))
    volatility = [part.mean(1, keepdim=True).cpu().numpy() for part in (changes, changes[:, -RECENT_ROWS:])]
    relative = ((forecasts - mean) / scale - centre) / deviation
    steps = torch.arange(windows.horizon, device=own.device).expand(len(own), -1)
    of_step = torch.cat([model.steps.positions[steps], model.steps.calendar(inputs.calendar, steps)], 2)
    of_value = [np.log(size + FLOOR) for size in (*volatility, deviation, np.abs(forecasts) / scale)]
    of_value += [relative.clip(-3, 0), relative.clip(0, 3)]
    features = np.concatenate(
        [
            np.stack(np.broadcast_arrays(*of_value), 3),
            np.broadcast_to(of_step.cpu().numpy()[:, :, None], (*forecasts.shape, of_step.shape[2])),
        ],
        3,
        dtype=np.float32,
    )
    return features, (model.spread * model.unit(inputs.past)).cpu().numpy() * scale
