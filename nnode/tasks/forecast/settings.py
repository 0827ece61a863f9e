"""The config of `task: forecast`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nnode.config.base import Count, Settings, Whole
from nnode.config.data import DataSettings, Name, Names
from nnode.config.model import MAX_WIDTH, CustomSettings, MLPSettings, NeuralODESettings, ResNetSettings
from nnode.config.run import RunConfig
from nnode.formula import parse

Cycle = Literal["hour", "weekday", "day", "month", "year"]
Span = Annotated[Count, Field(le=10_000)]


def _parsed(formula: str) -> str:
    """Return a formula's text unchanged, or raise `FormulaError` if it cannot be parsed."""
    parse(formula)
    return formula


def _none_or_all(value: object) -> object:
    """Read false as no entries, true as None (the default choice), and one name as a list of it."""
    return [] if value is False else None if value is True else [value] if isinstance(value, str) else value


class ForecastData(DataSettings):
    """A table with a row for each step in time."""

    target: Annotated[Names, Field(min_length=1)]
    """The column to forecast, or a list of them. A derived column will do."""
    time: Name | None = None
    """The column of dates or times. By default the only column of dates, or else the order of the rows."""
    hour: Name | None = None
    """A column of hours, 0 to 24, to add to the days in `time`. By default one so named, if days repeat."""
    group: Name | None = None
    """The column that tells several series apart. One model learns from all of them."""
    derive: dict[Name, Annotated[str, AfterValidator(_parsed)]] = Field(default_factory=dict)
    """New columns, each a formula of the file's columns and of those above it. It can only look back."""
    features: Names | None = None
    """The columns whose past the model sees. By default the targets and all other columns of numbers."""
    known: Names = Field(default_factory=list)
    """Columns whose values are known in advance, such as holidays. The model sees them over the horizon."""
    lags: Span | None = None
    """How many past rows the model sees. By default two seasons or three horizons, if the data allows."""
    horizon: Span = 1
    """How many rows ahead to forecast."""
    calendar: Annotated[
        list[Cycle] | None, BeforeValidator(_none_or_all, list[Cycle] | Cycle | bool | None)
    ] = None
    """The calendar cycles that are inputs, or false. By default those that training spans three times."""
    season: Whole | None = None
    """The rows in a season, for the seasonal baseline, or 0 for none. By default it is detected."""
    refits: Annotated[Whole, Field(le=100)] = 0
    """Walk forward: train again this many times during the test, each time on all rows before."""

    @model_validator(mode="after")
    def _distinct_roles(self) -> Self:
        for key, names in (("target", self.target), ("features", self.features or []), ("known", self.known)):
            if len(set(names)) < len(names):
                raise ValueError(f"{key} names a column twice")
        if {self.time, self.group} & {*self.target, *self.derive} or (self.time and self.time == self.group):
            raise ValueError("time and group must be columns of their own, neither targets nor derived")
        if {self.time, self.group, *self.target} & {*self.known}:
            raise ValueError("known cannot name a target, time or group")
        return self


class ForecasterSettings(Settings):
    """What every forecasting model has."""

    linear: bool = True
    """Whether the network corrects a linear forecast. If not, it forecasts alone."""
    channels: Literal["joint", "separate"] | None = None
    """With several targets, `joint` forecasts each from the past of all, and `separate` runs one shared model
    on each target's own past. By default the linear forecast's validation error decides."""
    members: Annotated[Count, Field(le=100)] | None = None
    """How many networks are trained side by side and averaged, each leaving out another block of time. The
    default is 4; 2 for `neural_ode` and `rnn`; and 1 for `custom` or a second-order optimiser."""


class ForecastMLP(ForecasterSettings, MLPSettings):
    """A feedforward network."""


class ForecastResNet(ForecasterSettings, ResNetSettings):
    """A residual network."""


class ForecastNeuralODE(ForecasterSettings, NeuralODESettings):
    """A Neural ODE."""


class ForecastCustom(ForecasterSettings, CustomSettings):
    """The user's own module, as a map from a flattened window to the forecasts."""


class ForecastRNN(ForecasterSettings):
    """A recurrent network that reads the window from its oldest row to its newest."""

    kind: Literal["rnn"] = "rnn"
    cell: Literal["gru", "rnn"] = "gru"
    """A gated recurrent unit, or the plain h ← tanh(Ah + Bu + b)."""
    width: Annotated[Count, Field(le=MAX_WIDTH)] = 32
    """The size of the hidden state."""
    depth: Annotated[Count, Field(le=100)] = 1
    """Stacked cells."""

    def with_defaults(self, **_: Any) -> Self:
        """Return these settings unchanged: the task's default sizes are for the other families."""
        return self


Model = ForecastMLP | ForecastResNet | ForecastNeuralODE | ForecastRNN | ForecastCustom


class Config(RunConfig):
    task: Literal["forecast"]
    """What is learned."""
    data: ForecastData
    """The series, its columns and its split."""
    model: Annotated[Model, Field(discriminator="kind")] = Field(default_factory=ForecastMLP)
    """The network."""
