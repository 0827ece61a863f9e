"""The intervals of forecasts: what their width depends on, and their calibration on left-out blocks."""

from functools import partial
from itertools import chain

import numpy as np
import torch

from nnode.tasks.forecast.cross_validation import BLOCKS, CrossValidation
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.scaling import window_statistics
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.intervals import Errors, Intervals

MAX_VALUES = 40_000
"""The forecast values that fit the width, and again those that calibrate it."""
MIN_WINDOWS = 300
MIN_WIDTH_WINDOWS = 1000
"""With fewer training windows, a regression of the width on its features overfits."""
RECENT_ROWS = 8
FLOOR = 0.02
"""Added to a standardised size before its logarithm is taken."""
VOLATILITY_FLOOR, LEVEL_FLOOR = 0.005, 0.1
"""Added to the standardised volatility and level, so that an error's scale is never zero."""


def calibrate(split: CrossValidation) -> Intervals | None:
    """Return the prediction intervals of a fold's forecaster, or None if there are no errors to fit them to.

    Errors on the training windows fit the width. It is calibrated on several blocks, each forecast by the
    linear fit and the network that left it out, since one block is too short to be typical. But only block 0,
    the latest, is forecast from earlier rows alone, so only its errors show how the series changes over time.
    The intervals are therefore widened, if need be, to reach their coverage on that block by itself.
    """
    model = split.model

    def errors(windows: Windows, block: int, blocks: int = 1) -> list[Errors]:
        """Return a sample of the errors of the fit without `block`, at a share 1/`blocks` of the budget."""
        values = windows.horizon * model.shape.targets
        windows = windows.sample(max(MAX_VALUES / values, MIN_WINDOWS) / blocks)
        generator, parts = np.random.default_rng(0), []
        for part in windows.blocks():
            forecasts = part.forecasts(partial(split.forecast_without, block=block), model.weights.device)
            features, unit = _features(model, part, forecasts)
            kept = generator.random(forecasts.shape) < MAX_VALUES / (blocks * values * len(windows))
            parts.append((features[kept], (np.abs(forecasts - part.truth()) / unit)[kept]))
        return parts

    # Network k left out block k. If their correction is zero, the linear fit alone can forecast every block.
    count = min(len(model.members), BLOCKS) if model.trust else BLOCKS
    held_out = [split.held_out(block) for block in range(count)]
    left_out = [errors(windows, block, count) for block, windows in enumerate(held_out)]
    train, calibration = (
        (np.concatenate([x for x, _ in parts]), np.concatenate([sizes for _, sizes in parts]))
        for parts in (errors(split.train, 0), list(chain(*left_out)))
    )
    observations = sum(map(len, held_out)) * model.shape.targets
    recent = sum(int(np.isfinite(sizes).sum()) for _, sizes in left_out[0])
    return Intervals.fit(train, calibration, observations, len(split.train) >= MIN_WIDTH_WINDOWS, recent)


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

    Their shapes are `[windows, horizon, targets, features]` and `[windows, horizon, targets]`. The scale is
    in the user's units. It makes the width follow the step, the window's volatility and the level, even where
    the features add nothing.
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
    if not model.design.volatile_intervals:
        return features, (model.spread * model.unit(inputs.past)).cpu().numpy() * scale
    # The seasonal pattern is no sign of noise, so it is differenced away if the window is long enough.
    noise, season = own.diff(dim=1), model.shape.season
    if season and noise.shape[1] > season + 3:
        noise = noise[:, season:] - noise[:, :-season]
    # One window measures the volatility poorly, so only its square root counts.
    squared_unit = noise.abs().mean(1, keepdim=True).nan_to_num().cpu().numpy() + VOLATILITY_FLOOR
    if model.shape.roots:
        squared_unit = squared_unit * (np.abs(forecasts) / scale + LEVEL_FLOOR)
    return features, model.spread.cpu().numpy() * np.sqrt(squared_unit) * scale
