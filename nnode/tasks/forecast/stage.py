"""Training the network of one forecaster on the windows of one fold."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nnode.contract import Draw, Loss, Stage
from nnode.nn import losses
from nnode.nn.standardize import Standardize
from nnode.tasks.forecast.autoregression import fit_autoregression
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.preparation import Fold
from nnode.tasks.forecast.windows import Windows
from nnode.tasks.training import DIFFERENCE_LOSSES

MAX_WINDOWS, MAX_CELLS = 20_000, 4_000_000
"""Bound the memory of windows that are gathered at once: for validation, scaling or a second-order step."""
REFIT_SHARE = 0.3
"""The steps of a refit, as a share of the first fit's. It starts from trained weights."""
VALIDATION_BLOCKS = 10
"""Neighbouring forecast errors are correlated, so a standard error is taken over this many blocks in time."""
FALLBACK_VALIDATION = 0.15
"""With `data.validation: 0`, the share of the latest training windows that serves for early stopping."""


class Batch(NamedTuple):
    """Some windows, as `Windows.inputs` and `Windows.future` return them."""

    past: Tensor
    calendar: Tensor
    future: Tensor
    mask: Tensor


class ForecastStage(Stage):
    """Trains `model` on `fold`.

    Args:
        model: The forecaster to train.
        fold: Its training and validation windows.
        loss: A function of (forecast, truth).
        to_user_units: Undoes the standardisation of the targets.
        previous: For a refit, the forecaster of the fold before, from whose weights it starts.
    """

    rowwise = True

    def __init__(
        self,
        model: Forecaster,
        fold: Fold,
        loss: losses.Loss,
        to_user_units: Standardize,
        previous: Forecaster | None = None,
    ) -> None:
        self.model, self.fold, self.loss_function = model, fold, loss
        self.to_user_units, self.previous = to_user_units, previous
        self.least_squares = loss is losses.mse
        self.starts_fitted = model.has_linear
        if previous is not None:
            self.name, self.share = f"refit {fold.number}", REFIT_SHARE
        self.train, validation = fold.train, fold.validation
        if model.has_linear and not len(validation):
            # Without early stopping, the network memorises the linear forecast's errors and spoils it.
            cut = len(self.train) - max(round(FALLBACK_VALIDATION * len(self.train)), 1)
            overlap = min(self.train.horizon - 1, cut // 2)
            self.train, validation = self.train.take(slice(cut - overlap)), self.train.take(slice(cut, None))
        self.validation = _subsample(validation)

    def parameters(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def begin(self) -> None:
        """Fit the network's scales or, for a refit, copy the previous model and fit its linear part anew."""
        if self.previous is None:
            self.model.fit_scales(*self._gather(_subsample(self.fold.train, MAX_CELLS // 4)))
            return
        self.model.load_state_dict(self.previous.state_dict())
        self.model.trust.fill_(1)
        self.model.weights.copy_(
            fit_autoregression(self.model.shape, self.fold.train, self.fold.validation)[0]
        )

    def batch(self, draw: Draw) -> Batch:
        windows = _subsample(self.train) if draw.second_order else self.train
        return self._gather(windows.take(draw.rows(len(windows)).numpy()))

    def loss(self, batch: Batch) -> Loss:
        past, calendar, future, mask = batch
        return self._loss(self.model(past, calendar), future, mask)

    def validate(self) -> dict[str, float]:
        """Return the `loss` and the `rmse` in the user's units on the validation windows, if any."""
        if not len(self.validation):
            return {}
        forecasts, future, mask = self._on_validation(self.model)
        errors = ((forecasts - future).double() * self.to_user_units.scale)[mask]
        loss = self._loss(forecasts, future, mask).total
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

    def _block_losses(self, model: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return the loss of `model` on each of `VALIDATION_BLOCKS` consecutive blocks of windows."""
        parts = (tensor.tensor_split(VALIDATION_BLOCKS) for tensor in self._on_validation(model))
        return torch.stack([self._loss(*block).total for block in zip(*parts, strict=True)])

    def _on_validation(self, model: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        """Return the forecasts, the true future and its mask, each `[windows, horizon, targets]`."""
        blocks = map(self._gather, self.validation.blocks())
        rows = [(model(past, calendar), *rest) for past, calendar, *rest in blocks]
        return [torch.cat(part) for part in zip(*rows, strict=True)]

    def _loss(self, forecasts: Tensor, future: Tensor, mask: Tensor) -> Loss:
        """A loss of differences is in units of the linear forecast's RMS error; any other, in the user's."""
        if self.loss_function in DIFFERENCE_LOSSES:
            unit = self.model.spread.square().mean().sqrt()
            forecasts, future = forecasts / unit, future / unit
        else:
            forecasts, future = self.to_user_units(forecasts), self.to_user_units(future)
        if not mask.all():
            forecasts, future = forecasts[mask], future[mask]
        residuals = (forecasts - future) / math.sqrt(future.numel()) if self.least_squares else None
        return Loss(self.loss_function(forecasts, future), residuals=residuals, count=future.numel())

    def _gather(self, windows: Windows) -> Batch:
        return Batch(*(x.to(self.model.weights.device) for x in (*windows.inputs(), *windows.future())))


def _subsample(windows: Windows, cells: int = MAX_CELLS) -> Windows:
    """Return as many of `windows` as hold `cells` numbers, but from 50 to `MAX_WINDOWS`."""
    return windows.sample(min(MAX_WINDOWS, max(cells / windows.cells, 50)))
