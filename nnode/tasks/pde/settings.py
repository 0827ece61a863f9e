"""The settings of `task: pde`."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from nnode.config.base import Count, NonNegative, OneOrMore, Positive, Settings
from nnode.config.code import Code
from nnode.config.data import DataSettings, Holdout
from nnode.config.model import CustomSettings, MLPSettings, NeuralODESettings, ResNetSettings
from nnode.config.parameters import UnknownOrNumber
from nnode.config.run import RunConfig

Number = float | str
"""A number, or a formula of constants such as `2*pi`."""
FormulaOrFunction = Annotated[float | Code | str, Field(union_mode="left_to_right")]
"""A formula, or a Python function whose arguments are named as in a formula."""
Interval = Annotated[list[Number], Field(min_length=2, max_length=2)]

MAX_COORDINATES = 200


class Span(Settings):
    """A range of a coordinate."""

    start: Number = Field(alias="from")
    """Its lower end."""
    to: Number
    """Its upper end."""


class Condition(Settings):
    """What holds at a place. Any other key is a quantity with its value there, as in `u: 0`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, FormulaOrFunction]

    where: str | dict[str, Span | OneOrMore[Number]] | None = None
    """`boundary`, `interior`, a named part of `region`, or each coordinate's value, values or range."""
    when: FormulaOrFunction | None = None
    """An inequality that keeps only a part of that place."""
    residual: OneOrMore[FormulaOrFunction] = Field(default_factory=list)
    """What is zero there."""
    energy: FormulaOrFunction | None = None
    """An energy density that is integrated over that place, in the energy form."""
    periodic: OneOrMore[str] = Field(default_factory=list)
    """Coordinates in which the solution is periodic. Write it as a condition of its own, with no place or
    value, as in `{periodic: x}`.
    """
    weight: Positive = 1.0
    """Multiplies the weight that nnode gives this condition."""

    @model_validator(mode="after")
    def _periodic_alone(self) -> Self:
        placed = any(setting is not None for setting in (self.where, self.when, self.energy))
        if self.periodic and (placed or self.values or self.residual):
            raise ValueError("periodic stands alone, as in {periodic: x}")
        return self

    @property
    def values(self) -> dict[str, Any]:
        """The quantities that this condition prescribes, such as `u` or `dn(u)`, with their values."""
        return self.model_extra or {}


class Picard(Settings):
    """Fixed-point iteration, in which `previous(u)` is the iterate before."""

    iterations: Annotated[Count, Field(le=1000)] = 12
    """The number of iterates."""


class Problem(Settings):
    """A differential equation with its domain and conditions."""

    domain: Annotated[dict[str, Interval], Field(min_length=1, max_length=MAX_COORDINATES)]
    """Each coordinate's interval."""
    time: str | None = "t"
    """The coordinate that is time, if the domain has it. `boundary` and `laplace` leave it out."""
    family: Annotated[dict[str, Interval], Field(max_length=MAX_COORDINATES)] = Field(default_factory=dict)
    """Intervals of coefficients that are inputs too, so that one network solves the whole family."""
    region: dict[str, FormulaOrFunction] | OneOrMore[FormulaOrFunction] = Field(default_factory=list)
    """Inequalities that cut the domain from its box. With names, conditions can refer to their edges."""
    unknowns: Annotated[OneOrMore[str], Field(min_length=1, max_length=100)] = Field(["u"])
    """The functions to solve for."""
    residual: OneOrMore[FormulaOrFunction] = Field(default_factory=list)
    """What is zero throughout the domain: one formula for each equation."""
    energy: FormulaOrFunction | None = None
    """The density whose integral the solution minimises, in place of `residual`."""
    conditions: Annotated[list[Condition], Field(max_length=1000)] = Field(default_factory=list)
    """Boundary, initial and periodic conditions."""
    constants: dict[str, Number] = Field(default_factory=dict)
    """Known numbers by name."""
    define: Annotated[dict[str, FormulaOrFunction], Field(max_length=100)] = Field(default_factory=dict)
    """Named formulas, which may use each other and the unknowns."""
    parameters: dict[str, UnknownOrNumber] = Field(default_factory=dict)
    """Unknown constants, which are fitted to the measurements in `data`."""
    ansatz: dict[str, FormulaOrFunction] = Field(default_factory=dict)
    """An unknown as a formula of the coordinates and of `net`, its network, with conditions built in."""
    exact: dict[str, FormulaOrFunction] | FormulaOrFunction | None = None
    """The true solution, for scoring only."""
    guess: dict[str, FormulaOrFunction] | FormulaOrFunction | None = None
    """A function that training starts from, which picks among the solutions of a nonlinear problem."""
    picard: Picard | None = None
    """Solve by fixed-point iteration."""
    points: Annotated[Count, Field(ge=16, le=10**6)] | None = None
    """Collocation points inside the domain for `lm` and `lbfgs`. Conditions get theirs in proportion."""
    scale: dict[str, Positive] = Field(default_factory=dict)
    """The size of an unknown's variation. By default it is estimated from the conditions and sources."""
    tolerance: NonNegative | None = None
    """The scaled residual at which training stops early: 5e-7, or 5e-8 if you set `train.steps` or a
    condition jumps or has a kink; and at least the `rtol` of an adaptive solver."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.residual) == (self.energy is not None):
            raise ValueError("takes exactly one of residual and energy")
        return self


class Measurements(DataSettings):
    """A table with a column for each coordinate and for each unknown that was measured."""

    validation: Holdout = 0.0
    """Rows that choose the best weights. By default there are none: the equation keeps the fit smooth."""
    weight: Positive = 1.0
    """Multiplies the weight of the measurements against the equation."""


class Fourier(Settings):
    """Sines and cosines of random combinations of the coordinates, as further inputs."""

    features: Annotated[Count, Field(le=4096)] = 16
    """The number of frequencies. Each gives a sine and a cosine."""
    scale: Positive | dict[str, NonNegative] = 3.0
    """The typical number of waves across the domain, in all coordinates or in those named."""


class Inputs(Settings):
    """The settings that every kind of network has for its inputs."""

    fourier: Fourier | None = None
    """Fourier features, for solutions with many waves."""


class MLP(MLPSettings, Inputs):
    """A feedforward network."""

    kind: Literal["mlp"] = "mlp"


class ResNet(ResNetSettings, Inputs):
    """A residual network."""

    kind: Literal["resnet"] = "resnet"


class NeuralODE(NeuralODESettings, Inputs):
    """A Neural ODE."""

    kind: Literal["neural_ode"] = "neural_ode"


class Custom(CustomSettings, Inputs):
    """The user's own module."""

    kind: Literal["custom"] = "custom"


Model = MLP | ResNet | NeuralODE | Custom


class Config(RunConfig):
    problem: Problem
    """The equation."""
    data: Measurements | None = None
    """Measurements of the solution."""
    model: Model = Field(default_factory=MLP, discriminator="kind")
    """The network."""
