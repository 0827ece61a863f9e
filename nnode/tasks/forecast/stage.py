"""Training one forecaster on one round's windows."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nnode.contract import Draw, Loss, Stage
from nnode.errors import ConfigError, ModelError
from nnode.nn import losses
from nnode.tasks.forecast.autoregression import fit_autoregression
from nnode.tasks.forecast.windows import Windows

if TYPE_CHECKING:
    from nnode.tasks.forecast.task import Forecast

Batch = tuple[Tensor, Tensor, Tensor, Tensor]

MOST_CELLS = 4_000_000
"""In the windows that are gathered at once: for validation, for scaling, or for a second-order step."""
REFIT_SHARE = 0.3
STRETCHES = 10
WATCHED = 0.15
"""Without validation rows, this part of the windows tells the network when to stop."""
OF_DIFFERENCES = (losses.mse, losses.sse, losses.quadratic, losses.mae, losses.huber, losses.sup)


def chosen_loss(task: "Forecast") -> losses.Loss:
    choice = task.config.train.loss or "mse"
    try:
        loss = losses.get_loss(choice if isinstance(choice, str) else choice.load())
    except ModelError as error:
        raise ConfigError(f"train.loss: {error}", "train.loss") from None
    if loss in (losses.cross_entropy, losses.kl):
        raise ConfigError(f"train.loss: {choice} compares probabilities. Use mse or mae.", "train.loss")
    if loss is losses.log_mse and any((part.truth() <= 0).any() for part in task.rounds[-1].train.blocks()):
        raise ConfigError("train.loss: log_mse needs targets above zero. Use mse.", "train.loss")
    return loss


def _stretches(tensors: list[Tensor]) -> Iterable[tuple[Tensor, ...]]:
    return zip(*(tensor.tensor_split(STRETCHES) for tensor in tensors), strict=True)


class Fit(Stage):
    rowwise = True

    def __init__(self, task: "Forecast", number: int, loss: losses.Loss) -> None:
        self.task, self.number, self.function = task, number, loss
        self.model, self.round = task.forecaster(number), task.rounds[number]
        self.least_squares = loss is losses.mse
        self.starts_fitted = self.model.corrects
        if number:
            self.name, self.share = f"refit {number}", REFIT_SHARE
        self.train, validation = self.round.train, self.round.validation
        if self.model.corrects and not len(validation):
            # Unwatched, a network learns the linear forecast's errors by heart and spoils it.
            cut = len(self.train) - max(round(WATCHED * len(self.train)), 1)
            apart = min(self.train.horizon - 1, cut // 2)
            self.train, validation = self.train.take(slice(cut - apart)), self.train.take(slice(cut, None))
        self.validation = self._bounded(validation, 20_000)

    def parameters(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def begin(self) -> None:
        if self.number:
            self.model.load_state_dict(self.task.forecaster(self.number - 1).state_dict())
            self.model.trust.fill_(1)
            self.model.weights.copy_(
                fit_autoregression(self.model.shape, self.round.train, self.round.validation)[0]
            )
        else:
            self.model.calibrate(*self._gathered(self._bounded(self.round.train, 20_000, MOST_CELLS // 4)))

    def batch(self, draw: Draw) -> Batch:
        windows = self._bounded(self.train, 20_000) if draw.second_order else self.train
        return self._gathered(windows.take(draw.rows(len(windows)).numpy()))

    def loss(self, batch: Batch) -> Loss:
        past, calendar, answers, counted = batch
        return self._loss(self.model(past, calendar), answers, counted)

    def validate(self) -> dict[str, float]:
        if not len(self.validation):
            return {}
        forecasts, answers, counted = self._on_validation(self.model)
        errors = ((forecasts - answers).double() * self.task.scale)[counted]
        loss = self._loss(forecasts, answers, counted).total
        return {"loss": loss.item(), "rmse": errors.square().mean().sqrt().item()}

    def end(self) -> None:
        """Weigh the correction by the evidence for it: a small gain of two standard errors earns half.

        The best of many validations always looks a little better than the linear forecast, and a series
        that drifts makes such luck last for months. The stretches of the validation rows tell it from skill.
        """
        if not self.model.corrects or len(self.validation) < STRETCHES:
            return
        linear, corrected = (
            torch.stack([self._loss(*stretch).total for stretch in _stretches(self._on_validation(model))])
            for model in (self.model.linear, self.model)
        )
        gains = linear - corrected
        evidence = STRETCHES * gains.mean().clamp(min=0).square()
        doubt = 4 * gains.var() * (corrected.mean() / linear.mean()).abs()
        self.model.trust.copy_((evidence / (evidence + doubt)).nan_to_num(1.0))

    def _on_validation(self, model: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        """The forecasts, the answers, and which of them count."""
        blocks = map(self._gathered, self.validation.blocks())
        rows = [(model(past, calendar), *rest) for past, calendar, *rest in blocks]
        return [torch.cat(part) for part in zip(*rows, strict=True)]

    def _loss(self, forecasts: Tensor, answers: Tensor, counted: Tensor) -> Loss:
        """A loss of differences sees them in units of the linear forecast's; any other, in the user's."""
        if self.function in OF_DIFFERENCES:
            unit = self.model.spread.square().mean().sqrt()
            forecasts, answers = forecasts / unit, answers / unit
        else:
            forecasts, answers = (x * self.task.scale + self.task.mean for x in (forecasts, answers))
        if not counted.all():
            forecasts, answers = forecasts[counted], answers[counted]
        residuals = (forecasts - answers) / math.sqrt(answers.numel()) if self.least_squares else None
        return Loss(self.function(forecasts, answers), residuals=residuals, count=answers.numel())

    def _gathered(self, windows: Windows) -> Batch:
        past, calendar, answers, counted = (
            x.to(self.task.device) for x in (*windows.inputs(), *windows.answers())
        )
        return past, calendar, answers, counted

    @staticmethod
    def _bounded(windows: Windows, most: int, cells: int = MOST_CELLS) -> Windows:
        return windows.sample(min(most, max(cells / windows.cells, 50)))
