"""The additive effects of known columns: one regression that all steps of the horizon share.

A *known* column is one whose future values are given with each forecast. Its *views* are its regressors for a
step: its values at that step, at the step before, at the forecast origin, and at the latest row of the window
that lies whole seasons before the step. Without a season, the last is its mean over the window. The effect
of each view is piecewise linear, since that of a column such as the temperature often has a least value.
"""

import numpy as np
import torch

from nnode.tasks.forecast.autoregression import Autoregression
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.linear import fit_linear

PENALTIES = (1e-8, 0.01, 0.3, 1e9)
"""Ridge penalties on standardised columns, from least squares to no effect at all."""
MAX_CELLS = 2_000_000
"""Bounds the steps that are fitted, times their inputs."""


def fit_effects(
    model: Forecaster, first: Autoregression, train: Windows, validation: Windows
) -> Autoregression:
    """Fit the known columns' coefficients, `model.effects`, and return an autoregression that suits them.

    This is one round of backfitting. The effects are fitted to the residuals of `first`, which ignored the
    known columns. A second autoregression is fitted to what they leave unexplained, and the effects are
    fitted again to its residuals. Its coefficients are also copied to `model.weights`. Without known columns,
    `first` is returned and nothing changes.
    """
    if not model.steps.known:
        return first
    _fit_to_residuals(model, first, train, validation)
    second = Autoregression(
        model.shape,
        train,
        validation,
        lambda inputs: model.known_effects(inputs.to(model.effects.device)).cpu(),
    )
    _fit_to_residuals(model, second, train, validation)
    return second


def _fit_to_residuals(
    model: Forecaster, autoregression: Autoregression, train: Windows, validation: Windows
) -> None:
    """Regress the autoregression's residuals on the known columns, with the penalty that validates best."""
    model.weights.copy_(autoregression.weights)
    model.effects.zero_()
    x, y = _residuals(model, train)
    held_x, held_y = _residuals(model, validation)
    fits = (fit_linear(x, y, penalty) for penalty in PENALTIES)
    best = min(fits, key=lambda fit: np.nansum(np.square(fit(held_x) - held_y)))
    model.effects.copy_(torch.from_numpy(np.vstack([best.weights, best.intercept])))


def _residuals(model: Forecaster, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Return a row for each step of some `windows`: its known inputs, and its residuals or NaN."""
    width = len(model.effects) + model.shape.targets
    views, residuals = [], []
    for block in windows.sample(max(MAX_CELLS / (width * windows.horizon), 50)).blocks():
        inputs, (future, mask) = block.inputs().to(model.effects.device), block.future()
        views.append(model.effect_inputs(inputs).flatten(0, 1).cpu())
        residuals.append((future - model.linear(inputs).cpu()).where(mask, torch.nan).flatten(0, 1))
    return torch.cat(views).numpy(), torch.cat(residuals).numpy()
