"""Training the network of one forecaster on the windows of one fold."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.contract import Draw, Loss, Stage
from nnode.nn import losses
from nnode.tasks.forecast.autoregression import fit_autoregression
from nnode.tasks.forecast.effects import fit_effects
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.preparation import Fold
from nnode.tasks.forecast.steps import pick
from nnode.tasks.forecast.windows import Inputs, Windows
from nnode.tasks.training import DIFFERENCE_LOSSES

MAX_WINDOWS, MAX_CELLS = 20_000, 4_000_000
"""Bound the memory of windows that are gathered at once: for validation, scaling or a second-order step."""
MAX_SCALED_VALUES = 50_000
"""The forecast values from which the networks' scales are measured."""
DECODED_STEPS = 8
"""The step decoder's cost grows with the horizon, so it trains on this many steps of each window."""
PHASE_STRIDE = 40_503
"""2¹⁶ over the golden ratio. Its multiples spread neighbouring windows' steps, and follow no season."""
REFIT_SHARE = 0.3
"""The steps of a refit, as a share of the first fit's. It starts from trained weights."""
VALIDATION_BLOCKS = 10
"""Neighbouring forecast errors are correlated, so a standard error is taken over this many blocks in time."""
FALLBACK_VALIDATION = 0.15
"""With `data.validation: 0`, the share of the latest training windows that serves for early stopping."""


class Batch(NamedTuple):
    """Some windows: their `Inputs`, the `steps` that are forecast, and the truth at those steps."""

    past: Tensor
    calendar: Tensor
    known: Tensor
    steps: Tensor
    """`[windows, n]`"""
    future: Tensor
    """`[windows, n, targets]`, standardised."""
    mask: Tensor
    mean: Tensor
    """`[windows, 1, targets]`, as is `scale`: they give the user's units."""
    scale: Tensor

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.past, self.calendar, self.known)


def early_stopping_split(fold: Fold, has_linear: bool) -> tuple[Windows, Windows]:
    """Return the windows that train the network, and those that validate it."""
    train = fold.train
    if len(fold.validation) or not has_linear:
        return train, fold.validation
    # Without early stopping, the network memorises the linear forecast's errors and spoils it.
    cut = len(train) - max(round(FALLBACK_VALIDATION * len(train)), 1)
    overlap = min(train.horizon - 1, cut // 2)
    return train.take(slice(cut - overlap)), train.take(slice(cut, None))


class ForecastStage(Stage):
    """Trains `model` on `fold`.

    Args:
        model: The forecaster to train.
        fold: Its training and validation windows.
        loss: A function of (forecast, truth).
        previous: For a refit, the forecaster of the fold before, from whose weights it starts.
    """

    rowwise = True

    def __init__(
        self,
        model: Forecaster,
        fold: Fold,
        loss: losses.Loss,
        previous: Forecaster | None = None,
    ) -> None:
        self.model, self.fold, self.loss_function = model, fold, loss
        self.previous = previous
        self.least_squares = loss is losses.mse
        self.starts_fitted = model.has_linear
        if previous is not None:
            self.name, self.share = f"refit {fold.number}", REFIT_SHARE
        self.train, validation = early_stopping_split(fold, model.has_linear)
        self.validation = _subsample(validation)

    def parameters(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def begin(self) -> None:
        """Fit the network's scales or, for a refit, copy the previous model and fit its linear part anew."""
        if self.previous is None:
            # The decoder's inputs are some dozens of numbers for each step.
            windows = _subsample(self.fold.train, MAX_CELLS // 4)
            values = windows.horizon * self.model.shape.targets
            batch = self._gather(windows.sample(max(MAX_SCALED_VALUES / values, 50)), None)
            self.model.fit_scales(batch.inputs, batch.future, batch.mask)
            return
        self.model.load_state_dict(self.previous.state_dict())
        self.model.trust.fill_(1)
        self.model.weights.copy_(
            fit_autoregression(self.model.shape, self.fold.train, self.fold.validation)[0]
        )
        fit_effects(self.model, self.fold.train, self.fold.validation)

    def batch(self, draw: Draw) -> Batch:
        windows = _subsample(self.train) if draw.second_order else self.train
        rows = draw.rows(len(windows)).numpy()
        # The steps follow from the window, so that they do not depend on how processes share a batch.
        return self._gather(
            windows.take(rows), int(draw.rng(0 if draw.second_order else None).integers(2**31))
        )

    def loss(self, batch: Batch) -> Loss:
        batch = Batch(*batch)
        return self._loss(self.model(batch.inputs, batch.steps), *batch[-4:])

    def validate(self) -> dict[str, float]:
        """Return the `loss` and the `rmse` in the user's units on the validation windows, if any."""
        if not len(self.validation):
            return {}
        forecasts, future, mask, mean, scale = self._on_validation(self.model)
        errors = ((forecasts - future).double() * scale)[mask]
        loss = self._loss(forecasts, future, mask, mean, scale).total
        return {"loss": loss.item(), "rmse": errors.square().mean().sqrt().item()}

    def end(self) -> None:
        """Shrink the network's correction by the significance of its gain over the linear forecast.

        The best of many validations always looks a little better than the linear forecast, by chance.
        With t the mean gain over its standard error across blocks, the correction is multiplied by
        t² / (t² + 4r), where r is the ratio of the two losses. So a small gain with t = 2 keeps half of it,
        and a large gain keeps nearly all.
        """
        if not self.model.has_linear or len(self.validation) < VALIDATION_BLOCKS:
            return
        linear, corrected = self._block_losses(self.model.linear), self._block_losses(self.model)
        gains = linear - corrected
        signal = VALIDATION_BLOCKS * gains.mean().clamp(min=0).square()
        noise = 4 * gains.var() * (corrected.mean() / linear.mean()).abs()
        self.model.trust.copy_((signal / (signal + noise)).nan_to_num(1.0))

    def _block_losses(self, model: Callable[[Inputs, Tensor], Tensor]) -> Tensor:
        """Return the loss of `model` on each of `VALIDATION_BLOCKS` consecutive blocks of windows."""
        parts = (tensor.tensor_split(VALIDATION_BLOCKS) for tensor in self._on_validation(model))
        return torch.stack([self._loss(*block).total for block in zip(*parts, strict=True)])

    def _on_validation(self, model: Callable[[Inputs, Tensor], Tensor]) -> list[Tensor]:
        """Return the forecasts, and the last four fields of a `Batch`, for all validation windows."""
        batches = (self._gather(block, 0) for block in self.validation.blocks())
        rows = [(model(batch.inputs, batch.steps), *batch[-4:]) for batch in batches]
        return [torch.cat(part) for part in zip(*rows, strict=True)]

    def _loss(self, forecasts: Tensor, future: Tensor, mask: Tensor, mean: Tensor, scale: Tensor) -> Loss:
        """A loss of differences is in units of the linear forecast's RMS error; any other, in the user's."""
        if self.loss_function in DIFFERENCE_LOSSES:
            unit = self.model.spread.square().mean().sqrt()
            forecasts, future = forecasts / unit, future / unit
        else:
            forecasts, future = forecasts * scale + mean, future * scale + mean
        if not mask.all():
            forecasts, future = forecasts[mask], future[mask]
        residuals = (forecasts - future) / math.sqrt(future.numel()) if self.least_squares else None
        return Loss(self.loss_function(forecasts, future), residuals=residuals, count=future.numel())

    def _gather(self, windows: Windows, seed: int | None) -> Batch:
        """Return a batch at evenly spread steps, whose first depends on `seed`, or at all if that is None."""
        horizon, count = windows.horizon, windows.horizon
        if seed is not None and self.model.decoder is not None:
            count = min(
                horizon, -(-DECODED_STEPS // (self.model.shape.targets if self.model.shape.separate else 1))
            )
        first = ((seed or 0) + windows.origins * PHASE_STRIDE % 2**16 * horizon // 2**16) * (count < horizon)
        steps = torch.from_numpy((first[:, None] + np.arange(count) * horizon // count) % horizon)
        future, mask = (pick(x, steps) for x in windows.future())
        fields = (*windows.inputs(), steps, future, mask, *map(torch.from_numpy, windows.units()))
        return Batch(*(x.to(self.model.weights.device) for x in fields))


def _subsample(windows: Windows, cells: int = MAX_CELLS) -> Windows:
    """Return as many of `windows` as hold `cells` numbers, but from 50 to `MAX_WINDOWS`."""
    return windows.sample(min(MAX_WINDOWS, max(cells / windows.cells, 50)))
