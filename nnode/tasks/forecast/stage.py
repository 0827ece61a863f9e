"""Training the networks of one forecaster on the windows of one fold.

A *block* is a stretch of time in the cross-validation, and each *member*, a network of the ensemble, leaves
one out. A *step* of a window is one row of its horizon.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.contract import Draw, Loss, Stage
from nnode.nn import losses
from nnode.tasks.forecast.cross_validation import BLOCKS, CrossValidation
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.steps import pick
from nnode.tasks.forecast.windows import Inputs, Windows
from nnode.tasks.training import DIFFERENCE_LOSSES

MAX_WINDOWS, MAX_CELLS = 20_000, 4_000_000
"""Bound the memory of windows that are gathered at once: for validation, scaling or a second-order step."""
MAX_CACHED_VALUES = 10_000_000
"""Up to this many, and `MAX_WINDOWS`, the linear forecasts are computed once and not in every epoch."""
MAX_SCALED_VALUES = 50_000
"""The forecast values from which the networks' scales are measured."""
MAX_VALIDATION_WINDOWS = 5000
DECODED_STEPS = 4
"""The step decoder's cost grows with the horizon, so it trains on this many steps of each window."""
PHASE_STRIDE = 40_503
"""2¹⁶ over the golden ratio. Its multiples spread neighbouring windows' steps, and follow no season."""
REFIT_SHARE = 0.3
"""The steps of a refit, as a share of the first fit's. It starts from trained weights."""
HUBER_UNIT = 2
"""The Huber loss is quadratic up to this many times the residuals' RMS. Less would make a network ignore rare
but foreseeable events, such as holidays; much more would let it chase unforeseeable ones."""
SHORT_SERIES = 1000
"""Half of the networks' correction is kept if their gain has the t-statistic c. That c is this number divided
by the windows of one series, and at least 0.5.
In a short series the windows of neighbouring blocks overlap so much that memorising passes for a gain."""
VALIDATION_BLOCKS = 10
"""Neighbouring forecast errors are correlated, so a standard error is taken from the losses of this many
groups of consecutive windows. These groups are unrelated to the blocks of the cross-validation."""


class Batch(NamedTuple):
    """Some windows: their `Inputs`, the `steps` that are forecast, and the truth at those steps."""

    past: Tensor
    calendar: Tensor
    known: Tensor
    zeros: Tensor
    steps: Tensor
    """`[windows, n]`"""
    blocks: Tensor
    """`[windows, n]`: the cross-validation block of each step."""
    linear: Tensor
    """`[windows, n, targets]`, as are `future` and `mask`: the cross-fitted linear forecast, standardised."""
    future: Tensor
    mask: Tensor
    mean: Tensor
    """`[windows, 1, targets]`, as is `scale`: they give the user's units."""
    scale: Tensor

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.past, self.calendar, self.known, self.zeros)


class ForecastStage(Stage):
    """Trains all members of a forecaster on the same batches. Each one's loss omits its left-out block.

    Args:
        split: The forecaster and the blocks of its fold.
        loss: A function of (forecast, truth).
        number: The number of the fold.
        previous: For a refit, the forecaster of the fold before, from whose weights it starts.
    """

    rowwise = True

    def __init__(
        self, split: CrossValidation, loss: losses.Loss, number: int, previous: Forecaster | None
    ) -> None:
        self.model, self.split, self.loss_function, self.previous = split.model, split, loss, previous
        # The verdict judges a model that was trained on the Huber loss by its squared error, so do the same.
        self.validation_loss = losses.mse if loss is losses.huber else loss
        self.least_squares = loss is losses.mse
        self.optional = self.model.has_linear
        if previous is not None:
            self.name, self.share = f"refit {number}", REFIT_SHARE
        self.train = split.fitted if len(self.model.members) > 1 else split.train

    def parameters(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def begin(self) -> None:
        """Fit the networks' scales or, for a refit, copy all of the previous model but its linear part."""
        model = self.model
        if self.previous is None:
            # The decoder's inputs are some dozens of numbers for each step.
            windows = _subsample(self.train, MAX_CELLS // 4)
            values = windows.horizon * model.shape.targets
            batch = self._gather(windows.sample(max(MAX_SCALED_VALUES / values, 50)), None)
            model.fit_scales(batch.inputs, batch.linear, batch.future, batch.mask, self.split.is_stationary)
            return
        own = ("weights", "effects", "trust")
        state = {name: value for name, value in self.previous.state_dict().items() if name not in own}
        model.load_state_dict(state, strict=False)

    def batch(self, draw: Draw) -> Batch:
        windows = _subsample(self.train) if draw.second_order else self.train
        rows = draw.rows(len(windows)).numpy()
        # The steps follow from the window, so that they do not depend on how processes share a batch.
        seed = int(draw.rng(0 if draw.second_order else None).integers(2**31))
        values = len(windows) * windows.horizon * self.model.shape.targets
        is_cached = not draw.second_order and len(windows) <= MAX_WINDOWS and values <= MAX_CACHED_VALUES
        return self._gather(windows.take(rows), seed, self._train_linear[rows] if is_cached else None)

    def loss(self, batch: Batch) -> Loss:
        """Return the loss of all members. In an ensemble, each omits the steps in its own left-out block."""
        batch = Batch(*batch)
        forecasts = self.model.member_forecasts(batch.inputs, batch.linear, batch.steps)
        members = forecasts.shape[1]
        future, mask, mean, scale = (x.repeat_interleave(members, 0) for x in batch[-4:])
        forecasts = forecasts.flatten(0, 1)
        if members == 1:
            return self._loss(self.loss_function, forecasts, future, mask, mean, scale)
        left_out = torch.arange(members, device=mask.device)[:, None] % BLOCKS
        is_kept = (batch.blocks[:, None] != left_out).flatten(0, 1)
        rows = is_kept.any(1)
        return self._loss(
            self.loss_function,
            *(x[rows] for x in (forecasts, future, mask & is_kept[..., None], mean, scale)),
        )

    def validate(self) -> dict[str, float]:
        """Return the `loss`, and the `rmse` in the user's units, of each member on its left-out block."""
        forecasts, _, future, mask, mean, scale = self._out_of_block()
        errors = ((forecasts - future).double() * scale)[mask]
        loss = self._loss(self.validation_loss, forecasts, future, mask, mean, scale).total
        return {"loss": loss.item(), "rmse": errors.square().mean().sqrt().item()}

    def end(self) -> None:
        """Shrink the network's correction by the significance of its gain over the linear forecast.

        The best of many validations always looks a little better than the linear forecast, by chance.
        With t the mean gain over its standard error across groups of windows, the correction is
        multiplied by t² / (t² + c²r), where r is the corrected loss over the linear one, and c follows
        from `SHORT_SERIES`. So a small gain with t = c keeps half of it, and a large gain nearly all.
        """
        tensors = self._out_of_block()
        is_scored = tensors[-3].flatten(1).any(1)
        forecasts, uncorrected, *truth = (x[is_scored] for x in tensors)
        vars(self).pop("_held_out")
        if not self.model.has_linear or len(forecasts) < VALIDATION_BLOCKS:
            return
        linear, corrected = (self._group_losses(one, *truth) for one in (uncorrected, forecasts))
        gains = linear - corrected
        signal = VALIDATION_BLOCKS * gains.mean().clamp(min=0).square()
        threshold = max(SHORT_SERIES / self.train.distinct_times, 0.5) ** 2
        noise = threshold * gains.var() * (corrected.mean() / linear.mean()).abs()
        self.model.trust.copy_((signal / (signal + noise)).nan_to_num(0.0))

    def _group_losses(self, *tensors: Tensor) -> Tensor:
        """Return the validation loss on each of `VALIDATION_BLOCKS` groups of consecutive windows."""
        parts = (tensor.tensor_split(VALIDATION_BLOCKS) for tensor in tensors)
        return torch.stack(
            [self._loss(self.validation_loss, *group).total for group in zip(*parts, strict=True)]
        )

    @cached_property
    def _train_linear(self) -> Tensor:
        """The cross-fitted linear forecasts of all training windows, `[windows, horizon, targets]`."""
        return torch.cat([self.split.linear(part) for part in self.train.blocks()])

    @cached_property
    def _held_out(self) -> list[tuple[int, Batch]]:
        """Batches of the block that each member leaves out, with the member's number."""
        members, batches = len(self.model.members), []
        for member in range(members):
            windows = _subsample(self.split.held_out(member), MAX_CELLS // members)
            for part in windows.sample(MAX_VALIDATION_WINDOWS / members).blocks():
                batch = self._gather(part, 0)
                # The end of a window's horizon may lie in the next block, on which the member trains.
                is_unseen = batch.blocks[..., None] == member % BLOCKS
                batches.append((member, batch._replace(mask=batch.mask & is_unseen)))
        return batches

    def _out_of_block(self) -> list[Tensor]:
        """Return each member's forecasts for its left-out block, and the last five fields of a `Batch`."""
        forecast = self.model.member_forecasts
        rows = [
            (forecast(batch.inputs, batch.linear, batch.steps, slice(k, k + 1))[:, 0], *batch[-5:])
            for k, batch in self._held_out
        ]
        return [torch.cat(part) for part in zip(*rows, strict=True)]

    def _loss(
        self,
        function: losses.Loss,
        forecasts: Tensor,
        future: Tensor,
        mask: Tensor,
        mean: Tensor,
        scale: Tensor,
    ) -> Loss:
        """Return `function` of the standardised `forecasts` against `future`, over the cells in `mask`.

        A loss that depends on their difference alone is computed in units of the RMS of `model.spread`, the
        residuals that the network learns. Any other is in the user's units, from `mean` and `scale`.
        """
        if function in DIFFERENCE_LOSSES:
            unit = self.model.spread.square().mean().sqrt() * (HUBER_UNIT if function is losses.huber else 1)
            forecasts, future = forecasts / unit, future / unit
        else:
            forecasts, future = forecasts * scale + mean, future * scale + mean
        if not mask.all():
            forecasts, future = forecasts[mask], future[mask]
        residuals = (forecasts - future) / math.sqrt(future.numel()) if self.least_squares else None
        return Loss(function(forecasts, future), residuals=residuals, count=future.numel())

    def _gather(self, windows: Windows, seed: int | None, linear: Tensor | None = None) -> Batch:
        """Return `windows` as a `Batch`, with every step of the horizon or only a few.

        It has a few if the model has a step decoder and `seed` is not None. They are evenly spaced over the
        horizon, from an offset that depends on `seed` and on the window. `linear` is the windows'
        cross-fitted linear forecast, which by default is computed here.
        """
        horizon, count = windows.horizon, windows.horizon
        if seed is not None and self.model.decoder is not None:
            count = min(
                horizon, -(-DECODED_STEPS // (self.model.shape.targets if self.model.shape.separate else 1))
            )
        first = ((seed or 0) + windows.origins * PHASE_STRIDE % 2**16 * horizon // 2**16) * (count < horizon)
        steps = torch.from_numpy((first[:, None] + np.arange(count) * horizon // count) % horizon)
        device, blocks = self.model.weights.device, torch.from_numpy(self.split.blocks(windows)).long()
        inputs, steps, blocks = windows.inputs().to(device), steps.to(device), blocks.to(device)
        by_step = (blocks, self.split.linear(windows) if linear is None else linear, *windows.future())
        units = (torch.from_numpy(x).to(device) for x in windows.units())
        return Batch(*inputs, steps, *(pick(x.to(device), steps) for x in by_step), *units)


def _subsample(windows: Windows, cells: int = MAX_CELLS) -> Windows:
    """Return as many of `windows` as hold `cells` numbers, but from 50 to `MAX_WINDOWS`."""
    return windows.sample(min(MAX_WINDOWS, max(cells / windows.cells, 50)))
