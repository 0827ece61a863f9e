"""The settings of `task: dynamics`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from nnode.config.base import OR_NUMBER, Count, NonNegative, Positive, Settings, Whole
from nnode.config.data import DataSettings, Name, Names
from nnode.config.model import (
    FlowSettings,
    MLPSettings,
    NetworkSettings,
    NeuralODESettings,
    ResNetSettings,
    SolverSettings,
)
from nnode.config.parameters import Unknown, bare_number
from nnode.config.run import RunConfig
from nnode.formula import parse

MAX_STATES = 256
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "year": 365.25 * 86_400}


def _parsed(text: str) -> str:
    """Return a formula's text unchanged, or raise `FormulaError` if it cannot be parsed."""
    parse(text)
    return text


FormulaText = Annotated[str, OR_NUMBER, AfterValidator(_parsed)]
NoiseKind = Literal["additive", "proportional", "combined", "log", "none"]
States = Annotated[Count, Field(le=MAX_STATES)]


class Pivot(Settings):
    """The two columns of a long table, which has a row for each measurement."""

    names: Name
    """The column that says what was measured. Each of its labels becomes an output."""
    values: Name
    """The column of measured values."""


class Data(DataSettings):
    """Records of a system in time."""

    outputs: Names = Field(default_factory=list)
    """The measured columns that the model simulates. An empty cell is a missing observation. With `layout` or
    `pivot`, the default is all that the file has.
    """
    layout: Literal["nonmem"] | None = None
    """Reads subjects, times, doses and observations from the columns ID, TIME, DV, AMT and their like."""
    pivot: Pivot | None = None
    """Makes an output of each label in a long table."""
    time: Name | None = None
    """The column of times or dates. They may be irregular, unsorted or repeated."""
    dt: Positive | None = None
    """The time between rows, for a file with no time column."""
    time_unit: Literal["second", "minute", "hour", "day", "year"] = "day"
    """The unit in which dates are counted, and so the unit of the rates in equations."""
    inputs: Names = Field(default_factory=list)
    """Columns that drive the system and are known at all times."""
    interpolation: Literal["hold", "linear", "fit"] | None = None
    """The inputs between rows. `fit` tries both ways, and is the default unless they rarely change."""
    group: Name | None = None
    """The column that tells one record from another."""
    covariates: Names = Field(default_factory=list)
    """Columns with one value for each record, such as a weight."""
    impulses: dict[Name, Name] = Field(default_factory=dict)
    """For a state, the column whose value is added to it at that row's time."""
    warmup: Whole = 1
    """The first rows of a new record whose outputs the model may see. They are not scored."""
    refit: bool = True
    """Whether to end by fitting the validation rows too, once they have been scored."""

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        if self.time is not None and self.dt is not None:
            raise ValueError("takes time or dt, not both")
        if not (self.outputs or self.layout or self.pivot):
            raise ValueError("needs outputs, the measured columns")
        if self.layout and (self.dt or self.impulses):
            raise ValueError("takes neither dt nor impulses with layout nonmem, which reads TIME and AMT")
        if self.pivot and self.dt:
            raise ValueError("needs time with pivot, since several rows of a long table share a time")
        if self.time is None and self.dt is None and not self.layout:
            raise ValueError("needs time, the column of times, or dt, the time between rows")
        columns = [self.time, self.group, *self.outputs, *self.inputs, *self.covariates]
        columns += set(self.impulses.values())
        for name in columns:
            if name is not None and columns.count(name) > 1:
                raise ValueError(f"names the column {name} twice. Give each column one role")
        if len(self.outputs) > MAX_STATES:
            raise ValueError(f"takes at most {MAX_STATES} outputs")
        return self

    def missing_markers(self, column: str) -> list[str]:
        """Return what `missing` lists for this column, and the point that NONMEM takes for an empty cell."""
        return super().missing_markers(column) + ["."] * (self.layout == "nonmem")

    def possible_columns(self) -> Iterator[str]:
        """Yield every text in the settings that may be the name of a column."""
        yield from super().possible_columns()
        yield from (self.pivot.names, self.pivot.values) if self.pivot else ()


class Fitting(Settings):
    """How a system is fitted to windows of its records."""

    horizon: Annotated[Count, Field(ge=2)] | None = None
    """The observed rows in the longest training window. Windows start short and grow to this."""
    restarts: Annotated[Whole, Field(le=100)] | None = None
    """Further fits from other first guesses. The best one is kept."""
    penalty: NonNegative | None = None
    """The weight of the L2 penalty on network weights, relative to the residual variance. 0 turns it off."""


class StateSpace(Fitting):
    states: States | None = None
    """The size of the state. Those beyond the outputs are hidden."""


class NeuralField(StateSpace):
    """A black box whose field has a network."""

    degree: Annotated[Count, Field(le=5)] | None = None
    """The degree of a polynomial in the states that is added to the network. 1 leaves it out."""
    feedthrough: bool | None = None
    """Whether a multiple of the inputs is added to the outputs. By default it is if a state is hidden,
    except in a `neural_sde`."""


class NeuralODE(NeuralODESettings, NeuralField):
    """x' = Ax + Bu + c + polynomial(x) + network(x, u)."""


class NeuralSDE(FlowSettings, NeuralField):
    """dx = f(x, u)·dt + g(x, u)·dW, with the field of `neural_ode` as f and a second network as g."""

    kind: Literal["neural_sde"]
    noise: dict[Name, NoiseKind] = Field(default_factory=dict)
    """For an output, the kind of its measurement noise, whose size is fitted. The default is additive."""

    def solve_options(self) -> dict[str, Any]:
        """Return the keyword arguments with which `nnode.solve` integrates the mean and the covariance."""
        return self.solver.options()


class ResNet(ResNetSettings, NeuralField):
    """The same field, integrated from row to row in `depth` blocks that share their weights."""


class Stepper(MLPSettings, NeuralField):
    """A network from the state at one row to the state at the next."""


class Universal(StateSpace):
    """A black box whose equation is a closed formula with fitted coefficients, and holds no network.

    `lotka_volterra` is xᵢ' = xᵢ(λ + Ax + Bu)ᵢ, `riccati` is quadratic in x and u, and `s_system` is a
    difference of two products of powers. The outputs are a fitted affine function of the states. With enough
    `states`, each kind can approximate any trajectory.
    """

    kind: Literal["lotka_volterra", "riccati", "s_system"]
    solver: SolverSettings = Field(default_factory=SolverSettings)
    """How the differential equation is integrated: the method, with its tolerances or its number of steps."""


class Encoded(Settings):
    """A model whose initial state comes from a network that reads the warm-up."""

    states: States | None = None
    """The size of the state."""
    horizon: Annotated[Count, Field(ge=2)] | None = None
    """The rows after the warm-up in the longest training window."""
    solver: SolverSettings = Field(default_factory=SolverSettings)
    """How the differential equation is integrated: the method, with its tolerances or its number of steps."""


class Recurrent(Encoded):
    """A recurrent network."""

    kind: Literal["rnn"]
    cell: Literal["gru", "rnn", "continuous"] = "gru"
    """The gated cell, h ← tanh(Ah + Bu + b), or the flow x' = −x/τ + W tanh(x) + Bu + b."""
    width: States | None = None
    """Units in the encoder, and in the state unless `states` is given."""

    @model_validator(mode="after")
    def _solver_needs_a_flow(self) -> Self:
        if self.cell != "continuous" and self.solver.model_dump(exclude_none=True):
            raise ValueError(f"The {self.cell} cell steps from row to row. A solver needs cell: continuous.")
        return self


class LatentODE(NetworkSettings, Encoded):
    """A Neural ODE on a latent state with a distribution, trained on the evidence lower bound."""

    kind: Literal["latent_ode"]


class Parameter(Unknown):
    """A number to fit. A bare number is its `init`."""

    varies: bool = False
    """Whether it differs between records, by a random effect around its typical value."""


ParameterOrNumber = Annotated[
    Parameter, BeforeValidator(bare_number, json_schema_input_type=Parameter | float)
]


class Guess(Settings):
    init: float
    """The first guess of a state that is fitted for each record."""


Initial = Annotated[
    Annotated[FormulaText, Tag("formula")] | Annotated[Guess, Tag("guess")],
    Discriminator(lambda value: "guess" if isinstance(value, dict | Guess) else "formula"),
]


class Equations(Fitting):
    """Differential equations in the user's units, with numbers and networks to fit."""

    kind: Literal["equations"]
    equations: Annotated[dict[Name, FormulaText], Field(min_length=1, max_length=MAX_STATES)]
    """For each state, its rate of change."""
    parameters: dict[Name, ParameterOrNumber] = Field(default_factory=dict)
    """The numbers to fit."""
    constants: dict[Name, float] = Field(default_factory=dict)
    """Named numbers that stay as they are."""
    define: dict[Name, FormulaText] = Field(default_factory=dict)
    """Named formulas for use in the others. Each may use those above it."""
    networks: dict[Name, NetworkSettings] = Field(default_factory=dict)
    """Unknown functions. Each is a network with one output, called in a formula as `net(x, y)`."""
    initial: dict[Name, Initial] = Field(default_factory=dict)
    """A state at each record's first row: a formula, or `{init: 5}` to fit it. The rest are fitted."""
    observe: dict[Name, FormulaText] = Field(default_factory=dict)
    """For each output that is not itself a state, its formula."""
    noise: dict[Name, NoiseKind] = Field(default_factory=dict)
    """For an output, the kind of its measurement noise, whose size is fitted. The default is additive."""
    diffusion: dict[Name, FormulaText] = Field(default_factory=dict)
    """For a state, the factor g on its own Brownian motion, as in dx = f·dt + g·dW."""
    solver: SolverSettings = Field(default_factory=SolverSettings)
    """How the differential equation is integrated: the method, with its tolerances or its number of steps."""

    @property
    def by_likelihood(self) -> bool:
        """Whether the fit maximises a likelihood, in place of least squares."""
        return bool(self.noise or self.diffusion or any(one.varies for one in self.parameters.values()))

    def formulas(self) -> Iterator[tuple[str, str, str]]:
        """The section, name and text of each formula."""
        for section in ("define", "equations", "initial", "observe", "diffusion"):
            for name, text in getattr(self, section).items():
                if isinstance(text, str):
                    yield section, name, text


Model = NeuralODE | NeuralSDE | ResNet | Stepper | Universal | Recurrent | LatentODE | Equations


class Config(RunConfig):
    data: Data
    """The records."""
    model: Annotated[Model, Field(discriminator="kind")] = Field(default_factory=NeuralODE)
    """The system to fit."""
