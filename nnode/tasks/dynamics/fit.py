"""The base of the fits by multiple shooting and by an encoder: each split's records, the loss, and scoring.

A *free run* simulates a record from its inputs, and reads its outputs only during the *warm-up*, its first
points. A *node* is the initial state of a window, and the *horizon* is the length of a window.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nnode.config.train import Train
from nnode.errors import ConfigError, ModelError
from nnode.nn.losses import get_loss, requiring_gradient
from nnode.tasks.dynamics.baseline import fit_linear_system
from nnode.tasks.dynamics.free_run import FreeRun, free_run, free_run_error, start_nodes
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import FAILED, LEAST_SQUARES, ErrorModel
from nnode.tasks.dynamics.schedule import growing_horizons
from nnode.tasks.dynamics.splits import Splits
from nnode.tasks.dynamics.state import FitState
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.systems.statespace import Linear
from nnode.tasks.dynamics.uncertainty import Uncertainty
from nnode.tasks.dynamics.windows import Windows

Split = Literal["train", "validation", "test"]

RESIDUAL_POINTS = 65_536
"""The most points whose residuals size the noise."""
BASELINE_HORIZON = 256
"""The longest window of the linear baseline, unless the system is so slow that it needs longer ones."""


class Fit(ABC):
    """A system with its data, for the length of one training run.

    Args:
        config: The task's settings.
        system: The model to fit.
        linear: The linear baseline, which `fit_baseline` fits.
        error_model: Turns the system's errors into residuals.
        splits: The source of every split's records.
        train: The training records.
    """

    def __init__(
        self,
        config: Any,
        system: System,
        linear: Linear,
        error_model: ErrorModel,
        splits: Splits,
        train: Records,
    ) -> None:
        self.config, self.system, self.linear, self.error_model = config, system, linear, error_model
        self.splits, self.train, self.state = splits, train, FitState()
        self.has_validation = len(splits.parts.validation) > 0
        self.longest_horizon = int(np.bincount(train.record, train.observed).max())
        """The observed points of the longest training record."""
        self.loss_function: Callable[[Tensor, Tensor], Tensor] | None = None
        """The function that `train.loss` names, or None for least squares and the ELBO."""

    @abstractmethod
    def defaults(self) -> dict[str, Any]:
        """Return the `train.*` defaults."""

    def validation(self) -> Records:
        """Return the validation records. The training rows just before one serve as its warm-up."""
        return self.splits.validation(self.config.data.warmup)

    def test(self) -> Records:
        """Return the test records."""
        return self.splits.test()

    def scored_run(self, split: Split) -> tuple[Records, FreeRun]:
        """Return the records of a split, and the trained model's free run over them."""
        records = self.train if split == "train" else self.test() if split == "test" else self.validation()
        return records, free_run(self.system, self.error_model, records)

    def baseline_run(self, records: Records, split: Split) -> FreeRun:
        """Return the linear baseline's free run over the records that `scored_run` gave for that split."""
        records = self.with_training_warmup(records) if split == "train" else records
        return free_run(self.linear, ErrorModel.standardised(self.system.scales), records)

    def with_training_warmup(self, train: Records) -> Records:
        """Return `train` with a warm-up of the points from which training estimates each initial state.

        Here those are the first `data.warmup` points of each record, or all of a shorter one.
        """
        return replace(train, warmup=np.minimum(self.config.data.warmup, np.diff(train.edges)))

    def set_typical_start(self, run: FreeRun) -> None:
        """Set the system's `centre` to the mean start of `run`, a free run over the training records."""
        system, centre = self.system, start_nodes(self.system, self.train, run).nanmean(0)
        system.centre.copy_(centre.where(centre.isfinite(), system.centre))

    @property
    def flexible(self) -> bool:
        """Whether the model can overfit, so that validation must judge it."""
        return True

    def uncertainty(self) -> Uncertainty | None:
        """Return the covariance of the trained weights, or None if it is not estimated, as here."""
        return None

    def residuals(self) -> Tensor:
        """Return [points, windows, outputs]: the residuals that training left, NaN where there is none."""
        records, run = self.scored_run("train")
        windows = Windows.cover(records, self.longest_horizon, RESIDUAL_POINTS, self.system.centre)
        errors = self.error_model(self.system.constant(run.outputs)[windows.points], windows.outputs)[0][
            :, :, 0
        ]
        return errors.where(~windows.outputs[:, :, 0].isnan() & (errors < FAILED), torch.nan)

    @cached_property
    def shortest_horizon(self) -> int:
        """The length of the shortest windows, in observed points.

        A window spans at least twice the time in which the fastest output changes by its standard deviation.
        So that it determines its node, it also holds over two observed values for each of up to 16 states.
        """
        density = (~np.isnan(self.train.outputs)).any(1).sum() / self.train.observed.sum()
        return max(2 * self.system.scales.rows, int(2 * min(self.system.size, 16) / density) + 1)

    def fit_baseline(self) -> None:
        """Fit `linear`, the linear baseline, in place.

        With more states than it needs, it overfits slow drifts in the data. So a model with one state for
        each output, and at least two, is fitted too. It is copied into `linear` if its free run has the
        smaller error on the validation records, or on the training records if there are none.
        """
        linear, data, shortest = self.linear, self.config.data, self.shortest_horizon
        horizons = growing_horizons(shortest, min(self.longest_horizon, max(BASELINE_HORIZON, 2 * shortest)))
        fit_linear_system(linear, self.train, horizons)
        least = max(len(data.outputs), 2)
        if linear.size > least:
            small = Linear(data, linear.scales, least, linear.options).to(linear.centre).requires_grad_(False)
            fit_linear_system(small, self.train, horizons)
            lead, model = max(data.warmup, 2 * shortest), ErrorModel.standardised(linear.scales)
            records = self.splits.validation(lead) if self.has_validation else self.train
            errors = [
                free_run_error(model, records, free_run(one, model, records)) for one in (small, linear)
            ]
            if errors[0] < errors[1]:
                linear.initialise_from(small)
                linear.centre.zero_()[:least] = small.centre

    def choose_loss(self, train: Train, *own_losses: str) -> None:
        """Set `loss_function` from `train.loss`, unless it is least squares or among `own_losses`."""
        if train.loss not in (*LEAST_SQUARES, *own_losses):
            try:
                self.loss_function = requiring_gradient(get_loss(train.loss or "mse"))
            except ModelError as error:
                known = ", ".join([*LEAST_SQUARES, *own_losses])
                raise ConfigError(
                    f"train.loss: {error} Dynamics usually takes {known}.", "train.loss"
                ) from None

    def apply_loss_function(self, simulated: Tensor, observed: Tensor) -> Tensor:
        """Return `loss_function` of the observed cells, passed as one column of standardised outputs.

        `simulated` is [points, windows, outputs], and `observed` is [points, windows, replicates, outputs].
        """
        assert self.loss_function
        scaler, seen = self.system.scales.outputs, ~observed.isnan()
        mean, scale = self.system.constant(scaler.mean), self.system.constant(scaler.scale)
        simulated = ((simulated - mean) / scale).nan_to_num(FAILED)[:, :, None].expand_as(observed)
        return self.loss_function(simulated[seen][:, None], ((observed - mean) / scale)[seen][:, None])
