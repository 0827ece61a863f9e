"""The forecaster: a linear forecast, and a network that learns what it leaves over."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nnode.data.encoding import mean_and_std
from nnode.errors import ModelError
from nnode.nn.families import build_map
from nnode.nn.recurrent import Recurrent
from nnode.tasks.forecast.settings import ForecastRNN, Model

MOST_OWN_INPUTS = 1024
MOST_OTHER_INPUTS = 256
MOST_RECURRENT_STEPS = 24


@dataclass(frozen=True)
class Shape:
    """How a window is cut into streams: one for all targets, or if `separate` one for each."""

    lags: int
    horizon: int
    targets: int
    seen: tuple[int, ...]
    """The targets whose past is among the features."""
    others: int
    calendar: int
    separate: bool

    @property
    def own(self) -> int:
        """The targets that a stream reads."""
        return 1 if self.separate else len(self.seen)

    @property
    def outputs(self) -> int:
        return self.horizon * (1 if self.separate else self.targets)

    @property
    def linear_lags(self) -> tuple[int, int]:
        """The newest lags of the targets and of the other channels that the linear forecast reads."""
        own, others = MOST_OWN_INPUTS // max(self.own, 1), MOST_OTHER_INPUTS // max(self.others, 1)
        return min(self.lags, max(own, 1)), min(self.lags, others)

    @property
    def linear_inputs(self) -> int:
        own_lags, other_lags = self.linear_lags
        return own_lags * self.own + self.calendar + other_lags * self.others

    def streams(self, past: Tensor, calendar: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The targets' past, the calendar and the other channels' past, with a row for each stream."""
        own, others = past[..., : self.targets], past[..., self.targets :]
        if not self.separate:
            return own if len(self.seen) == self.targets else own[..., list(self.seen)], calendar, others
        calendar, others = (x.unsqueeze(1).expand(-1, self.targets, *x.shape[1:]) for x in (calendar, others))
        return self.split(own).unsqueeze(2), calendar.flatten(0, 1), others.flatten(0, 1)

    def regressors(self, own: Tensor, calendar: Tensor, others: Tensor) -> Tensor:
        own_from, others_from = (self.lags - lags for lags in self.linear_lags)
        return torch.cat([own[:, own_from:].flatten(1), calendar, others[:, others_from:].flatten(1)], 1)

    def split(self, rows: Tensor) -> Tensor:
        """`[windows, rows, targets]` as a flat row for each stream."""
        return rows.transpose(1, 2).flatten(0, 1) if self.separate else rows.flatten(1)

    def join(self, outputs: Tensor) -> Tensor:
        """The streams' outputs as `[windows, horizon, targets]`."""
        if self.separate:
            return outputs.reshape(-1, self.targets, self.horizon).transpose(1, 2)
        return outputs.reshape(-1, self.horizon, self.targets)


class Bounded(nn.Module):
    """Standardises the last axis, and holds it within the range that it had in training.

    A network has no business far from its data, where the linear forecast carries trends on.
    """

    statistics: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("statistics", torch.ones(4, size))

    def fit(self, values: Tensor) -> None:
        if values.numel():
            values = values.flatten(0, -2)
            mean, std = values.new_tensor(mean_and_std(values.cpu().numpy()))
            scale = torch.where(std > 1e-6, std, 1)
            self.statistics.copy_(torch.stack([values.amin(0) - std, values.amax(0) + std, mean, scale]))

    def forward(self, values: Tensor) -> Tensor:
        low, high, mean, scale = self.statistics
        return (torch.clamp(values, low, high) - mean) / scale


class Forecaster(nn.Module):
    """Maps a standardised window and its calendar to `[windows, horizon, targets]`."""

    weights: Tensor
    """The linear forecast, with its constant in the last row."""
    spread: Tensor
    """The size of what is left for the network, at each step and target."""
    trust: Tensor
    """The weight of the network's correction, from 0 to 1."""

    def __init__(self, shape: Shape, settings: Model) -> None:
        super().__init__()
        self.shape, self.corrects = shape, settings.linear
        self.register_buffer("weights", torch.zeros(shape.linear_inputs + 1, shape.outputs))
        self.register_buffer("spread", torch.ones(shape.horizon, shape.targets))
        self.register_buffer("trust", torch.ones(()))
        channels, context = shape.own + shape.others, shape.own + shape.calendar
        self.changes, self.levels = Bounded(channels), Bounded(shape.own)
        self.patch = 0
        self.network: nn.Module
        if isinstance(settings, ForecastRNN):
            # A long window is read several rows at a time: as much is seen, in far fewer steps.
            self.patch = -(-shape.lags // MOST_RECURRENT_STEPS)
            inputs = self.patch * channels + context
            self.network = Recurrent(inputs, settings.width, shape.outputs, settings.cell, settings.depth)
        else:
            self.network = build_map(settings, shape.lags * channels + context, shape.outputs)
        if settings.kind != "custom":
            # Training starts from the linear forecast itself.
            readout = [layer for layer in self.network.modules() if isinstance(layer, nn.Linear)][-1]
            for parameter in readout.parameters():
                nn.init.zeros_(parameter)

    def calibrate(self, past: Tensor, calendar: Tensor, answers: Tensor, counted: Tensor) -> None:
        """Fit the network's scales to some training windows, once `weights` are set."""
        own, _, others = self.shape.streams(past, calendar)
        self.changes.fit(_changes(own, others))
        self.levels.fit(own[:, -1])
        errors = (answers - self.corrects * self.linear(past, calendar)) * counted
        self.spread.copy_((errors.square().sum(0) / counted.sum(0).clamp(min=1)).sqrt().clamp(min=1e-7))

    def linear(self, past: Tensor, calendar: Tensor) -> Tensor:
        return self._linear(*self.shape.streams(past, calendar))

    def forward(self, past: Tensor, calendar: Tensor) -> Tensor:
        own, calendar, others = self.shape.streams(past, calendar)
        window, context = (
            self.changes(_changes(own, others)),
            torch.cat([self.levels(own[:, -1]), calendar], 1),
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
        return self._linear(own, calendar, others) + correction if self.corrects else correction

    def _linear(self, own: Tensor, calendar: Tensor, others: Tensor) -> Tensor:
        regressors = self.shape.regressors(own, calendar, others)
        # Under mixed precision, eight bits would be too few for a level that barely moves.
        with torch.autocast(regressors.device.type, enabled=False):
            return self.shape.join(torch.addmm(self.weights[-1], regressors, self.weights[:-1]))


def _changes(own: Tensor, others: Tensor) -> Tensor:
    """The window with each target measured from its newest value, so that a trend does not move it."""
    return torch.cat([own - own[:, -1:], others], 2)
