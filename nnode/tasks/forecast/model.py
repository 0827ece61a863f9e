"""The forecaster: a linear autoregression, plus a network that learns its residuals."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nnode.data.encoding import mean_and_std
from nnode.errors import ModelError
from nnode.nn.families import build_map
from nnode.nn.recurrent import Recurrent
from nnode.tasks.forecast.settings import ForecastRNN, Model

MAX_TARGET_REGRESSORS = 1024
"""With `MAX_OTHER_REGRESSORS`, bounds the linear forecast's inputs: fitting it costs their cube."""
MAX_OTHER_REGRESSORS = 256
MAX_RECURRENT_STEPS = 24


@dataclass(frozen=True)
class WindowShape:
    """The sizes of a window, and how it is arranged into samples for the model.

    A window is one sample that forecasts all targets or, if `separate`, one sample for each target (channel
    independence). A target's sample holds its own past and the channels that are not targets.
    """

    lags: int
    horizon: int
    targets: int
    seen: tuple[int, ...]
    """The positions of the targets whose past is among the features."""
    others: int
    """The number of channels that are not targets."""
    calendar: int
    """The number of calendar inputs."""
    separate: bool

    @property
    def read_targets(self) -> int:
        """The number of targets whose past one sample holds."""
        return 1 if self.separate else len(self.seen)

    @property
    def outputs(self) -> int:
        """The number of values that are forecast from one sample."""
        return self.horizon * (1 if self.separate else self.targets)

    @property
    def linear_lags(self) -> tuple[int, int]:
        """How many of the latest lags the linear forecast reads: of the targets, and of the others."""
        target_lags = max(MAX_TARGET_REGRESSORS // max(self.read_targets, 1), 1)
        return min(self.lags, target_lags), min(self.lags, MAX_OTHER_REGRESSORS // max(self.others, 1))

    @property
    def linear_inputs(self) -> int:
        """The number of regressors of the linear forecast, without its constant."""
        target_lags, other_lags = self.linear_lags
        return target_lags * self.read_targets + self.calendar + other_lags * self.others

    def samples(self, past: Tensor, calendar: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split `past`, `[windows, lags, channels]`, and `calendar`, `[windows, calendar]`, into samples.

        Returns `[samples, lags, read_targets]`, `[samples, calendar]` and `[samples, lags, others]`.
        """
        target_past, others = past[..., : self.targets], past[..., self.targets :]
        if not self.separate:
            return (
                target_past if len(self.seen) == self.targets else target_past[..., list(self.seen)],
                calendar,
                others,
            )
        calendar, others = (x.unsqueeze(1).expand(-1, self.targets, *x.shape[1:]) for x in (calendar, others))
        return self.split(target_past).unsqueeze(2), calendar.flatten(0, 1), others.flatten(0, 1)

    def regressors(self, target_past: Tensor, calendar: Tensor, others: Tensor) -> Tensor:
        """Return the linear forecast's inputs, `[samples, linear_inputs]`, from what `samples` returns."""
        targets_from, others_from = (self.lags - lags for lags in self.linear_lags)
        return torch.cat(
            [target_past[:, targets_from:].flatten(1), calendar, others[:, others_from:].flatten(1)], 1
        )

    def split(self, rows: Tensor) -> Tensor:
        """Rearrange `[windows, rows, targets]` into one flat row for each sample."""
        return rows.transpose(1, 2).flatten(0, 1) if self.separate else rows.flatten(1)

    def join(self, outputs: Tensor) -> Tensor:
        """Rearrange `[samples, outputs]` into `[windows, horizon, targets]`."""
        if self.separate:
            return outputs.reshape(-1, self.targets, self.horizon).transpose(1, 2)
        return outputs.reshape(-1, self.horizon, self.targets)


class ClampedStandardize(nn.Module):
    """Standardises the last axis, after clamping it to its training range widened by one deviation.

    A network extrapolates badly, so far from the training data the trend is left to the linear forecast.
    """

    statistics: Tensor
    """`[4, size]`: the lower bound, upper bound, mean and scale."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("statistics", torch.ones(4, size))

    def fit(self, values: Tensor) -> None:
        """Set the statistics from `[..., size]` standardised training values."""
        if values.numel():
            values = values.flatten(0, -2)
            mean, std = values.new_tensor(mean_and_std(values.cpu().numpy()))
            scale = torch.where(std > 1e-6, std, 1)
            self.statistics.copy_(torch.stack([values.amin(0) - std, values.amax(0) + std, mean, scale]))

    def forward(self, values: Tensor) -> Tensor:
        low, high, mean, scale = self.statistics
        return (torch.clamp(values, low, high) - mean) / scale


class Forecaster(nn.Module):
    """Maps a standardised window and its calendar to standardised `[windows, horizon, targets]`.

    The forecast is `linear(window) + trust * spread * network(window)`, without the first term if
    `settings.linear` is false.
    """

    weights: Tensor
    """The linear forecast's coefficients, `[linear_inputs + 1, outputs]`, with the constant last."""
    spread: Tensor
    """`[horizon, targets]`: the RMS of the residuals that the network learns."""
    trust: Tensor
    """The shrinkage factor of the network's correction, from 0 to 1."""

    def __init__(self, shape: WindowShape, settings: Model) -> None:
        super().__init__()
        self.shape, self.has_linear = shape, settings.linear
        self.register_buffer("weights", torch.zeros(shape.linear_inputs + 1, shape.outputs))
        self.register_buffer("spread", torch.ones(shape.horizon, shape.targets))
        self.register_buffer("trust", torch.ones(()))
        channels, context = shape.read_targets + shape.others, shape.read_targets + shape.calendar
        self.changes, self.levels = ClampedStandardize(channels), ClampedStandardize(shape.read_targets)
        self.patch = 0
        self.network: nn.Module
        if isinstance(settings, ForecastRNN):
            # A long window is read in patches of several rows, which bounds the sequential steps.
            self.patch = -(-shape.lags // MAX_RECURRENT_STEPS)
            inputs = self.patch * channels + context
            self.network = Recurrent(inputs, settings.width, shape.outputs, settings.cell, settings.depth)
        else:
            self.network = build_map(settings, shape.lags * channels + context, shape.outputs)
        if settings.kind != "custom":
            # Training starts from the linear forecast itself.
            readout = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)][-1]
            for parameter in readout.parameters():
                nn.init.zeros_(parameter)

    def fit_scales(self, past: Tensor, calendar: Tensor, future: Tensor, mask: Tensor) -> None:
        """Fit the scales of the network's inputs and outputs to training windows, once `weights` are set."""
        target_past, _, others = self.shape.samples(past, calendar)
        self.changes.fit(_relative_to_last(target_past, others))
        self.levels.fit(target_past[:, -1])
        errors = (future - self.has_linear * self.linear(past, calendar)) * mask
        self.spread.copy_((errors.square().sum(0) / mask.sum(0).clamp(min=1)).sqrt().clamp(min=1e-7))

    def linear(self, past: Tensor, calendar: Tensor) -> Tensor:
        """Return the linear forecast alone, as `[windows, horizon, targets]`."""
        return self._linear(*self.shape.samples(past, calendar))

    def forward(self, past: Tensor, calendar: Tensor) -> Tensor:
        target_past, calendar, others = self.shape.samples(past, calendar)
        window, context = (
            self.changes(_relative_to_last(target_past, others)),
            torch.cat([self.levels(target_past[:, -1]), calendar], 1),
        )
        if self.patch:
            window = nn.functional.pad(window, (0, 0, -self.shape.lags % self.patch, 0))
            steps = window.unflatten(1, (-(-self.shape.lags // self.patch), self.patch)).flatten(2)
            outputs = self.network(torch.cat([steps, context.unsqueeze(1).expand(-1, steps.shape[1], -1)], 2))
        else:
            outputs = self.network(torch.cat([window.flatten(1), context], 1))
        if outputs.shape[1:] != (self.shape.outputs,):
            raise ModelError(
                f"The model must return {self.shape.outputs} outputs, not {list(outputs.shape[1:])}."
            )
        correction = self.shape.join(outputs) * (self.trust * self.spread)
        return self._linear(target_past, calendar, others) + correction if self.has_linear else correction

    def _linear(self, target_past: Tensor, calendar: Tensor, others: Tensor) -> Tensor:
        regressors = self.shape.regressors(target_past, calendar, others)
        # Under mixed precision, eight bits would be too few for a level that barely moves.
        with torch.autocast(regressors.device.type, enabled=False):
            return self.shape.join(torch.addmm(self.weights[-1], regressors, self.weights[:-1]))


def _relative_to_last(target_past: Tensor, others: Tensor) -> Tensor:
    """Return the window with each target minus its latest value, so that a trend does not shift it."""
    return torch.cat([target_past - target_past[:, -1:], others], 2)
