"""The config of `task: sequences`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnode.config.base import Count, Fraction, NonNegative, Settings
from nnode.config.data import DataSettings, Holdout, Name, Names, check_one_role_each
from nnode.config.model import NetworkSettings, SolverSettings
from nnode.config.run import RunConfig

MAX_STATE = 2048
SOLVER = {"method": "midpoint", "rtol": 1e-3, "atol": 1e-4}
"""The default solver. Euler's method would let noise in the rows add a drift to a Neural CDE's state."""


class SequenceData(DataSettings):
    """A long table: each record has a row for each time at which it was observed."""

    group: Name
    """The column that tells the records apart, such as a patient's ID."""
    time: Name | None = None
    """The column of times or dates. By default a record's rows are evenly spaced, in the file's order."""
    target: Name
    """The column to predict. It has one value in each record, in all of its rows or in some."""
    target_kind: Literal["label", "number"] | None = None
    """What the target holds. By default text, two values, and integers that count from 0 or 1 are labels."""
    features: Annotated[Names, Field(min_length=1)] | None = None
    """The columns to predict from. The default is every other one that is not an ID."""
    validation: Holdout = 0.1
    """The validation records, in the same forms as `test`. A fraction is taken of those left after it."""
    noise: NonNegative | None = None
    """The standard deviation of the noise that training adds to each standardised number. By default it
    is 0 if the target is a number, and for a label at most 0.5, less with more records for each feature."""
    dropout: Fraction | None = None
    """The share of a record's rows that each training step leaves out at random. By default it is 0 if the
    target is a number, and for a label at most 0.3, less with more records for each feature."""

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        check_one_role_each(self, "group", "time", "target", "features")
        return self


class ContinuousSettings(NetworkSettings):
    """What the two models with a vector field share."""

    width: Annotated[Count, Field(le=MAX_STATE)] | None = None
    """The size of the state, and of the field's hidden layers."""
    depth: Annotated[Count, Field(le=100)] | None = None
    """Affine maps in the vector field."""
    solver: SolverSettings = Field(default_factory=SolverSettings)

    @model_validator(mode="after")
    def _has_no_output_activation(self) -> Self:
        if self.output_activation is not None:
            raise ValueError("output_activation does not apply to task: sequences.")
        return self


class NeuralCDESettings(ContinuousSettings):
    """A neural controlled differential equation, driven by the straight lines between a record's rows."""

    kind: Literal["neural_cde"] = "neural_cde"


class ODERNNSettings(ContinuousSettings):
    """A state that follows a Neural ODE between rows, and that a gated recurrent unit updates at each."""

    kind: Literal["ode_rnn"] = "ode_rnn"

    @model_validator(mode="after")
    def _has_an_adjoint(self) -> Self:
        solver = self.solver.with_defaults(**SOLVER)
        if solver.gradient == "continuous" and "rtol" not in solver.options():
            raise ValueError("solver.gradient: continuous needs an adaptive method here, such as tsit5.")
        return self


class RNNSettings(Settings):
    """A gated recurrent unit that reads each row, its time, and the time since the row before."""

    kind: Literal["rnn"] = "rnn"
    width: Annotated[Count, Field(le=MAX_STATE)] = 32
    """The size of the hidden state."""
    depth: Annotated[Count, Field(le=100)] = 1
    """Stacked cells."""


ModelSettings = NeuralCDESettings | ODERNNSettings | RNNSettings


class Config(RunConfig):
    task: Literal["sequences"]
    """What is learned."""
    data: SequenceData
    """The records, their columns and their split."""
    model: Annotated[ModelSettings, Field(discriminator="kind")] = Field(default_factory=NeuralCDESettings)
    """The network."""
