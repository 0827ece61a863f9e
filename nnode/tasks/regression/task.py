"""Regression: the network predicts standardised targets, and everything reported is in the user's units."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnode.config.model import NetworkSettings, parse_activation
from nnode.contract import Loss, Plot
from nnode.data import Scaler, Table
from nnode.errors import ConfigError, DataError
from nnode.nn import losses
from nnode.nn.standardize import Standardize
from nnode.tasks.intervals import REPORTED_LEVEL, coverage, uncalibrated, with_bounds
from nnode.tasks.linear import fit_linear
from nnode.tasks.metrics import regression_metrics
from nnode.tasks.own_loss import OwnLoss
from nnode.tasks.regression.plots import fit_plots
from nnode.tasks.regression.uncertainty import TargetIntervals
from nnode.tasks.supervised.columns import ColumnInputs
from nnode.tasks.supervised.inputs import Prepared, read_training_table
from nnode.tasks.supervised.stage import TargetLoss
from nnode.tasks.supervised.task import MAX_PLOTTED_TARGETS, Part, Supervised
from nnode.tasks.training import DIFFERENCE_LOSSES

MAX_LINEAR_INPUTS = 4000
"""The linear baseline costs the cube of the inputs, and is left out above this many."""
MAX_SHIFT_ROWS = 20_000
"""The rows on which a baseline is adapted to the user's loss."""
ONE_SIDED = ("relu", "softplus", "relu3")
SQUARES = tuple(losses.DIVISORS)


class RegressionLoss(TargetLoss):
    """A loss over the cells that have a value.

    A loss of differences gets standardised targets, so that several targets count equally. Any other,
    `log_mse` or the user's own, may depend on where zero lies, and gets the user's units.
    """

    def __init__(self, loss: losses.Loss, task: Regression) -> None:
        self.loss, self.scaler, self.dtype = loss, task.scaler, task.dtype
        self.least_squares = loss in SQUARES and any(
            optimizer.name == "lm" for optimizer in task.config.train.chain
        )
        self.has_gaps = any(np.isnan(part.truth).any() for name, part in task.parts.items() if name != "test")
        self.to_user_units = task.decoder()[0].to(task.device, task.dtype)

    def encode(self, truth: np.ndarray) -> Tensor:
        """Return the targets [rows, targets] as a tensor, standardised if the loss is one of differences."""
        if self.loss is losses.log_mse and (truth <= 0).any():
            raise ConfigError("train.loss: log_mse needs targets above zero. Use mse.", "train.loss")
        return torch.tensor(
            self.scaler.transform(truth) if self.loss in DIFFERENCE_LOSSES else truth, dtype=self.dtype
        )

    def __call__(self, outputs: Tensor, targets: Tensor) -> Loss:
        if self.loss not in DIFFERENCE_LOSSES:
            outputs = self.to_user_units(outputs)
        if self.has_gaps:
            # A missing target and its output both become 1, where every loss is defined and has no gradient.
            gaps = targets.isnan()
            outputs, targets = outputs.masked_fill(gaps, 1), targets.masked_fill(gaps, 1)
        total = self.loss(outputs, targets)
        if not self.least_squares:
            return Loss(total)
        return Loss(total, residuals=(outputs - targets) / math.sqrt(losses.DIVISORS[self.loss](targets)))

    def divisor(self, targets: Tensor) -> float | None:
        """Return c if the loss is ‖outputs − targets‖²/c, and otherwise None."""
        return losses.DIVISORS[self.loss](targets) if self.loss in SQUARES and not self.has_gaps else None


class Regression(Supervised):
    """`task: regression`. The baselines are the training mean, least squares and boosted trees."""

    default_loss = "mse"

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted, ColumnInputs(config, fitted), len(config.data.target))
        self.scaler = Scaler.model_validate(fitted["scaler"])

    @classmethod
    def prepare(cls, config: Any) -> Prepared:
        return ColumnInputs.prepare(*read_training_table(config), stratified=False)

    @classmethod
    def sweep_score(cls, config: Any) -> str:
        own, is_pooled = OwnLoss.of(config.train, torch.float64), len(config.data.target or ()) > 1
        return own.metric if own else "standardized_mse" if is_pooled else cls.score

    @classmethod
    def fit_targets(cls, train: Table, config: Any) -> dict[str, Any]:
        """Return the `scaler` of the targets, fitted to the training rows."""
        for name in config.data.target:
            if not train.present(name).any():
                raise DataError(f"{train.source} has no value of {name} in any of the train rows.")
            if train.kind(name) == "text" and np.isnan(train.column(name).values).all():
                raise DataError(
                    f"{train.where(int(train.present(name).argmax()), name)}: the target holds labels, "
                    "not numbers. To predict labels, use task: classification."
                )
        scaler = Scaler.fit(train.numbers(config.data.target, missing=True))
        return {"scaler": _for_output_activation(scaler, config.model).model_dump()}

    def truth(self, table: Table) -> np.ndarray:
        """Return the observed targets as [rows, targets], with NaN for an empty cell."""
        return table.numbers(self.targets, missing=True)

    def target_loss(self, loss: losses.Loss) -> TargetLoss:
        if loss in (losses.cross_entropy, losses.kl):
            message = f"train.loss: {loss.__name__} compares probabilities. Use mse, or task: classification."
            raise ConfigError(message, "train.loss")
        return RegressionLoss(loss, self)

    def decoder(self) -> tuple[nn.Module, list[str]]:
        """Return the module that maps the network's outputs to the user's units, and the targets' names."""
        return Standardize(self.scaler.mean, self.scaler.scale, inverse=True), self.targets

    @property
    def own_loss(self) -> OwnLoss | None:
        """The training loss, if the model is to be judged by it and not by the RMSE."""
        return OwnLoss.of(self.config.train, self.dtype)

    @property
    def error_metric(self) -> str:
        return self.sweep_score(self.config)

    @property
    def verdict_metric(self) -> str:
        return self.error_metric

    def scores(self, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        own = {loss.metric: loss(truth, predictions)} if (loss := self.own_loss) else {}
        scores = own | regression_metrics(truth, predictions, self.targets)
        if "per_output" in scores:
            scale = np.array(self.scaler.scale)
            scores["standardized_mse"] = regression_metrics(truth / scale, predictions / scale, self.targets)[
                "mse"
            ]
        return scores

    def baselines(self, part: Part) -> dict[str, np.ndarray]:
        """Return the predictions for `part` of the mean, least squares and boosted trees."""
        train = self.parts["train"]
        fits: dict[str, Callable[[np.ndarray], np.ndarray] | None] = {
            "mean": lambda _: np.nanmean(train.truth, axis=0),
            "linear": fit_linear(train.inputs, train.truth)
            if train.x.shape[1] <= MAX_LINEAR_INPUTS
            else None,
            "trees": self.boosted_trees(),
        }
        loss, held_out, rows = self.own_loss, self.parts.get("validation", train), slice(MAX_SHIFT_ROWS)
        return {
            name: fit(part.inputs)
            + (loss.best_shift(held_out.truth[rows], fit(held_out.inputs[rows])) if loss else 0)
            for name, fit in fits.items()
            if fit
        }

    def calibrate(self, predictions: dict[str, np.ndarray]) -> None:
        """Store the `intervals` of the targets in `fitted`, if each has validation rows."""
        if "validation" not in self.parts:
            return
        fits = []
        for k in range(len(self.targets)):
            train, validation = (
                (self.parts[name].inputs, predictions[name][:, k], self.parts[name].truth[:, k])
                for name in ("train", "validation")
            )
            if (fit := TargetIntervals.fit(train, validation, 1 / len(self.targets))) is None:
                return
            fits.append(fit.model_dump(mode="json"))
        self.fitted["intervals"] = fits

    def interval_scores(self, x: Tensor, truth: np.ndarray, predictions: np.ndarray) -> dict[str, Any]:
        """Return the `coverage` and the `interval_width`, if there were enough validation rows for them."""
        if not self._intervals or not all(one.intervals.supports(REPORTED_LEVEL) for one in self._intervals):
            return {}
        return coverage(truth, *self._bounds(x.cpu().numpy(), predictions, REPORTED_LEVEL))

    def predict_interval(self, source: Any, level: float) -> pd.DataFrame:
        """Return what `predict` does, with bounds that hold a new observation with probability `level`."""
        if not self._intervals:
            raise uncalibrated()
        examples = self.inputs.read(source, labelled=False)
        predictions = self.predictions(examples)
        frame = with_bounds(
            self.frame(predictions), self.targets, *self._bounds(examples.x, predictions, level)
        )
        return self.identified(frame, examples.table, source)

    @property
    def _intervals(self) -> list[TargetIntervals]:
        return [TargetIntervals.model_validate(one) for one in self.fitted.get("intervals", [])]

    def _bounds(self, x: np.ndarray, predictions: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bounds around `predictions`, `[rows, targets]`."""
        widths = [one.half_width(x, predictions[:, k], level) for k, one in enumerate(self._intervals)]
        return predictions - np.column_stack(widths), predictions + np.column_stack(widths)

    def frame(self, predictions: np.ndarray) -> pd.DataFrame:
        """Return `predictions` [rows, targets] as a table with the targets' names."""
        return pd.DataFrame(predictions, columns=self.targets)

    def truth_frame(self, truth: np.ndarray) -> pd.DataFrame:
        """Return the observed targets [rows, targets] as a table with their names."""
        return self.frame(truth)

    def plots(self, part: Part, predictions: np.ndarray, name: str) -> list[Plot]:
        return [
            plot
            for k, target in enumerate(self.targets[:MAX_PLOTTED_TARGETS])
            for plot in fit_plots(part.truth[:, k], predictions[:, k], target, name)
        ]


def _for_output_activation(scaler: Scaler, model: Any) -> Scaler:
    """Return a scaler that keeps the range of the model's output activation in the user's units.

    A non-negative activation allows scaling but no shift, and a bounded one neither.
    """
    spec = model.output_activation if isinstance(model, NetworkSettings) else None
    name = parse_activation(spec or "identity")[0]
    if name == "identity":
        return scaler
    scale = np.hypot(scaler.mean, scaler.scale).tolist() if name in ONE_SIDED else [1.0] * len(scaler.scale)
    return Scaler(mean=[0.0] * len(scale), scale=scale)


TASK = Regression
