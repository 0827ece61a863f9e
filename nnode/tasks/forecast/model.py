"""The forecaster: a linear forecast, plus an ensemble of networks that learn its residuals.

The networks read *samples*. A sample is one window, or one target of one window where the targets are
forecast separately.
"""

from typing import Annotated

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field
from torch import Tensor, nn

from nnode.errors import ModelError
from nnode.nn.families import build_map
from nnode.nn.recurrent import Recurrent
from nnode.tasks.forecast.decoder import CODE, StepDecoder
from nnode.tasks.forecast.scaling import ClampedStandardize, error_exponent, window_statistics
from nnode.tasks.forecast.settings import ForecastRNN, Model
from nnode.tasks.forecast.shape import WindowShape
from nnode.tasks.forecast.steps import KNOWN_VIEWS, StepInputs, pick
from nnode.tasks.forecast.windows import Inputs

MAX_RECURRENT_STEPS = 24
MAX_OTHER_INPUTS = 48
"""The past values of other columns that a network on the flattened window reads."""
RECENT_ROWS = 3
"""The latest values that the step decoder reads directly."""
OPTIONAL_PARTS = ("roots", "knots", "harmonics")


class Design(BaseModel, frozen=True):
    """Which parts a forecaster has. The defaults are those of runs stored by earlier versions."""

    normalised: bool = False
    """Whether the network works in units that follow each window's standard deviation."""
    decoder: bool = False
    """Whether there is a `StepDecoder`."""
    period: int = 0
    """The rows in the shortest season that a window holds, or 0."""
    roots: Annotated[bool, BeforeValidator(bool)] = Field(
        default=False, validation_alias=AliasChoices("roots", "zeros")
    )
    """Whether the linear forecast works on square roots. Some runs say so by listing the targets' `zeros`."""
    knots: tuple[float, ...] = ()
    """The standardised values at which the effect of a known column may change its slope."""
    harmonics: int = 0
    """The number of waves that give the decoder a step's day of the year."""
    volatile_intervals: bool = False
    """Whether intervals follow the window's volatility, in place of the unit of the network's correction."""


def _network(settings: Model, inputs: int, outputs: int) -> nn.Module:
    """Return one member's network on the window. Unless it is the user's own, its outputs start at zero."""
    network = (
        Recurrent(inputs, settings.width, outputs, settings.cell, settings.depth)
        if isinstance(settings, ForecastRNN)
        else build_map(settings, inputs, outputs)
    )
    if settings.kind != "custom":
        readout = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
        for parameter in readout.parameters():
            nn.init.zeros_(parameter)
    return network


class Forecaster(nn.Module):
    """Maps `Inputs` to standardised forecasts `[windows, horizon, targets]`.

    The forecast is `linear(inputs) + trust * spread * unit * networks(inputs)`, where `networks` is the mean
    of the ensemble's members, and `unit` is the window's standard deviation to the power `exponent`. The
    first term is left out if `settings.linear` is false.
    """

    weights: Tensor
    """The autoregression's coefficients, `[linear_inputs + 1, outputs]`, with the constant last."""
    effects: Tensor
    """The known columns' coefficients, shared by all steps: `[effect inputs + 1, targets]`."""
    spread: Tensor
    """`[horizon, targets]`: the RMS of the residuals that the network learns."""
    exponent: Tensor
    """From 0 to 1: how those residuals grow with a window's deviation. It is 0 for additive noise."""
    trust: Tensor
    """The shrinkage factor of the network's correction, from 0 to 1."""

    def __init__(self, shape: WindowShape, settings: Model, design: Design, steps: StepInputs) -> None:
        super().__init__()
        self.shape, self.has_linear, self.design, self.steps = shape, settings.linear, design, steps
        known = KNOWN_VIEWS * len(steps.known)
        self.register_buffer("weights", torch.zeros(shape.linear_inputs + 1, shape.outputs))
        self.register_buffer(
            "effects", torch.zeros(known * (1 + len(design.knots)) + 1, shape.targets), persistent=bool(known)
        )
        self.register_buffer("spread", torch.ones(shape.horizon, shape.targets))
        self.register_buffer("exponent", torch.zeros(()), persistent=design.normalised)
        # A checkpoint has no `Design`, so these names in it say which parts its model has.
        for part in OPTIONAL_PARTS:
            self.register_buffer(f"has_{part}", torch.ones(()), persistent=bool(getattr(design, part)))
        self.register_buffer("trust", torch.ones(()))
        channels, context = shape.read_targets + shape.others, shape.read_targets + shape.calendar
        self.changes, self.levels = ClampedStandardize(channels), ClampedStandardize(shape.read_targets)
        self.patch, self.outputs = 0, shape.outputs + CODE * design.decoder
        # The distant past of other columns adds many weights, and seldom anything else.
        recent = max(MAX_OTHER_INPUTS // max(shape.others, 1), 2)
        self.other_lags = min(recent, shape.lags) if design.normalised else shape.lags
        if isinstance(settings, ForecastRNN):
            # A long window is read in patches of several rows, which bounds the sequential steps.
            self.patch = -(-shape.lags // MAX_RECURRENT_STEPS)
            inputs = self.patch * channels + context
        else:
            inputs = shape.lags * shape.read_targets + self.other_lags * shape.others + context
        self.members = [_network(settings, inputs, self.outputs) for _ in range(settings.members or 1)]
        self.network = nn.ModuleList(self.members) if len(self.members) > 1 else self.members[0]
        self.decoder: StepDecoder | None = None
        if design.decoder:
            targets = shape.outputs // shape.horizon
            own_past = shape.read_targets * (steps.seasons + min(RECENT_ROWS, shape.lags))
            measured = targets + own_past + known + shape.others
            self.decoder = StepDecoder(
                measured, 2 + steps.week_inputs.shape[1] + 2 * design.harmonics, targets, len(self.members)
            )

    def fit_scales(
        self, inputs: Inputs, linear: Tensor, future: Tensor, mask: Tensor, is_stationary: bool
    ) -> None:
        """Fit the networks' input and output scales to training windows and their `linear` forecast.

        The networks see a window's level only if the series `is_stationary`. Any series seems to revert to
        its training mean within the training rows, but one with a trend does not go on to do so.
        """
        target_past, _, others = self.shape.samples(inputs.past, inputs.calendar)
        errors = (future - self.has_linear * linear) * mask
        # `exponent` stays 0 unless the past of every target is among the features.
        if len(self.shape.seen) == self.shape.targets:
            self.exponent.fill_(error_exponent(inputs.past[..., : self.shape.targets], errors, mask))
        self.changes.fit(torch.cat([self._changes(target_past), others], 2))
        if is_stationary or not self.has_linear:
            self.levels.fit(target_past[:, -1])
        errors = errors / self.unit(inputs.past)
        self.spread.copy_((errors.square().sum(0) / mask.sum(0).clamp(min=1)).sqrt().clamp(min=1e-7))
        if self.decoder is not None:
            self.decoder.measured.fit(self._step_inputs(inputs, linear, self._all_steps(linear))[0])

    def unit(self, past: Tensor) -> Tensor:
        """Return the unit of each window's correction, `[windows, 1, targets]`, from all channels' `past`."""
        return window_statistics(past[..., : self.shape.targets])[1] ** self.exponent

    def linear(self, inputs: Inputs, weights: Tensor | None = None) -> Tensor:
        """Return the linear forecast alone, `[..., windows, horizon, targets]`.

        `weights`, `[..., linear_inputs + 1, outputs]`, are coefficients in place of the default, its own.
        With `shape.roots`, the autoregression is of the targets' square roots, and is transformed back.
        """
        weights = self.weights if weights is None else weights
        zeros = self.shape.root_origins(inputs.past, inputs.zeros)
        regressors = self.shape.regressors(
            *self.shape.samples(self.shape.to_roots(inputs.past, zeros), inputs.calendar)
        )
        # Under mixed precision, eight bits would be too few for a level that barely moves.
        with torch.autocast(regressors.device.type, enabled=False):
            forecasts = self.shape.join(regressors @ weights[..., :-1, :] + weights[..., -1:, :])
            if weights.ndim > 2:
                forecasts = forecasts.unflatten(0, (len(weights), -1))
            forecasts = self.shape.from_roots(forecasts, zeros)
            if self.steps.known:
                forecasts = forecasts + self.known_effects(inputs)
        return forecasts

    def effect_inputs(self, inputs: Inputs) -> Tensor:
        """Return `[windows, horizon, len(effects) - 1]`: the known columns' views, and their hinges."""
        views = self.steps.known_views(inputs.past, inputs.known)
        return torch.cat([views, *((views - knot).relu() for knot in self.design.knots)], 2)

    def known_effects(self, inputs: Inputs) -> Tensor:
        """Return the known columns' part of the linear forecast, `[windows, horizon, targets]`."""
        return self.effect_inputs(inputs) @ self.effects[:-1] + self.effects[-1]

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the ensemble's forecasts, `[windows, horizon, targets]`."""
        return self.member_forecasts(inputs, self.linear(inputs)).mean(1)

    def member_forecasts(
        self, inputs: Inputs, linear: Tensor, steps: Tensor | None = None, members: slice = slice(None)
    ) -> Tensor:
        """Return the forecasts of each member, `[windows, members, n, targets]`.

        Args:
            inputs: The windows.
            linear: The linear forecast to correct, `[windows, n, targets]`.
            steps: The steps of each window that are forecast, `[windows, n]`. Default: all.
            members: Which members forecast. Default: all.
        """
        if not torch.compiler.is_exporting() and self.trust == 0:
            return linear.unsqueeze(1)
        shape, corrections = self.shape, []
        encoded = self._encode(*shape.samples(inputs.past, inputs.calendar))
        if self.decoder is not None:
            per_step = self.decoder.inputs(
                *self._step_inputs(inputs, linear, self._all_steps(linear) if steps is None else steps)
            )
        for member in range(len(self.members))[members]:
            outputs = self.members[member](encoded)
            if outputs.shape[1:] != (self.outputs,):
                raise ModelError(
                    f"The model must return {self.outputs} outputs, not {list(outputs.shape[1:])}."
                )
            correction = pick(shape.join(outputs[:, : shape.outputs]), steps)
            if self.decoder is not None:
                code = outputs[:, shape.outputs :]
                correction = shape.by_window(
                    self.decoder(member, per_step, shape.by_sample(correction), code)
                )
            corrections.append(correction)
        scale = self.trust * (self.spread if steps is None else self.spread[steps]) * self.unit(inputs.past)
        scaled = torch.stack(corrections, 1) * scale.unsqueeze(1)
        return linear.unsqueeze(1) + scaled if self.has_linear else scaled

    def _all_steps(self, forecasts: Tensor) -> Tensor:
        return torch.arange(self.shape.horizon, device=forecasts.device).expand(forecasts.shape[0], -1)

    def _changes(self, target_past: Tensor) -> Tensor:
        """Return each target minus its latest value, so that a trend does not shift it, in its `unit`."""
        return (target_past - target_past[:, -1:]) / window_statistics(target_past)[1] ** self.exponent

    def _encode(self, target_past: Tensor, calendar: Tensor, others: Tensor) -> Tensor:
        """Return the inputs of the window's networks, a row for each sample, from what `samples` returns."""
        shape, changes = self.shape, self._changes(target_past)
        context = torch.cat([self.levels(target_past[:, -1]), calendar], 1)
        if self.patch:
            window = nn.functional.pad(
                self.changes(torch.cat([changes, others], 2)), (0, 0, -shape.lags % self.patch, 0)
            )
            steps = window.unflatten(1, (-(-shape.lags // self.patch), self.patch)).flatten(2)
            return torch.cat([steps, context.unsqueeze(1).expand(-1, steps.shape[1], -1)], 2)
        cut = shape.lags - self.other_lags
        distant = self.changes(changes[:, :cut], slice(shape.read_targets))
        recent = self.changes(torch.cat([changes[:, cut:], others[:, cut:]], 2))
        return torch.cat([distant.flatten(1), recent.flatten(1), context], 1)

    def _step_inputs(self, inputs: Inputs, linear: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's measured and bounded inputs, each `[samples, n, inputs]`.

        The first are data: the linear forecast, the target whole seasons before the step, its latest values,
        the latest row of the other channels, and the known columns. The second have a fixed range: how far
        ahead the step is, and its calendar. `linear` `[windows, n, targets]` is the linear forecast at the
        `steps`, `[windows, n]`.
        """
        shape, lookup = self.shape, self.steps
        target_past, _, others = shape.samples(inputs.past, inputs.calendar)
        mean, deviation = window_statistics(target_past)
        unit = deviation**self.exponent
        own, linear = (target_past - mean) / unit, shape.by_sample(linear) * self.has_linear
        if len(shape.seen) == shape.targets:
            linear = (linear - mean * self.has_linear) / unit
        # The window's mean and deviation are left out: they drift slowly, so they would let the decoder
        # recognise the date and memorise its errors.
        of_window = [own[:, -RECENT_ROWS:], others[:, -1:]]
        measured = [
            linear,
            lookup.seasonal(own, shape.for_each_sample(steps)).flatten(2),
            torch.cat([part.flatten(1) for part in of_window], 1).unsqueeze(1).expand(-1, steps.shape[1], -1),
        ]
        if lookup.known:
            measured.append(shape.for_each_sample(pick(lookup.known_views(inputs.past, inputs.known), steps)))
        bounded = torch.cat(
            [
                lookup.positions[steps],
                lookup.calendar(inputs.calendar, steps),
                lookup.time_of_year(inputs.calendar, steps),
            ],
            2,
        )
        return torch.cat(measured, 2), shape.for_each_sample(bounded)
