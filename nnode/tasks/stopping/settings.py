"""The config of `task: stopping`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnode.config.base import OR_NUMBER, Count, NonNegative, OneOrMore, Positive, Settings, Whole
from nnode.config.code import Code
from nnode.config.data import DataSettings, Name, Names
from nnode.config.model import MapSettings, MLPSettings
from nnode.config.run import RunConfig
from nnode.errors import ConfigError

MAX_STATES = 1000
MAX_DATES = 1000

Correlation = Annotated[float, Field(ge=-1, le=1)]


class GBMSettings(Settings):
    """Correlated geometric Brownian motions. A number holds for all assets, and a list has one for each."""

    kind: Literal["gbm"] = "gbm"
    assets: Annotated[Count, Field(le=MAX_STATES)] | None = None
    """How many there are. The default is the length of the lists, or 1."""
    spot: OneOrMore[Positive]
    """The prices at time 0."""
    rate: float = 0.0
    """The interest rate, continuously compounded. It sets the drift, and discounts the payoff."""
    dividend: OneOrMore[float] = Field(default_factory=lambda: [0.0])
    """The dividend yields."""
    volatility: OneOrMore[NonNegative]
    """The standard deviations of the log prices after one unit of time."""
    correlation: Correlation | list[list[float]] = 0.0
    """One number for every pair of assets, or the matrix."""

    @property
    def size(self) -> int:
        """The number of assets."""
        rows = len(self.correlation) if isinstance(self.correlation, list) else 1
        return self.assets or max(len(self.spot), len(self.dividend), len(self.volatility), rows, 1)

    @model_validator(mode="after")
    def _one_for_each_asset(self) -> Self:
        for key in ("spot", "dividend", "volatility"):
            if (count := len(getattr(self, key))) not in (1, self.size):
                raise ConfigError(
                    f"problem.process.{key} has {count} values for {self.size} assets.",
                    f"problem.process.{key}",
                )
        return self


class SimulatorSettings(Settings):
    """A Markov process that the user's function simulates."""

    kind: Literal["custom"] = "custom"
    step: Code
    """Called as `step(t, dt, states, rng)` on a NumPy array [paths, states]. Returns them at t + dt."""
    start: Annotated[OneOrMore[float], Field(min_length=1, max_length=MAX_STATES)]
    """The state at time 0."""
    names: Names | None = None
    """What the payoff and `predict` call the states. The default is S1, S2 and so on."""

    @model_validator(mode="after")
    def _one_name_each(self) -> Self:
        if self.names is not None and not len(set(self.names)) == len(self.names) == len(self.start):
            raise ValueError(f"needs a different name for each of the {len(self.start)} states in start")
        return self


class PathCounts(Settings):
    """How many paths are simulated. The defaults shrink for many dates, and for a short training."""

    train: Annotated[Count, Field(ge=100, le=2 * 10**7)] | None = None
    """The paths that the rule is learned from."""
    lower: Annotated[Count, Field(ge=100, le=10**10)] | None = None
    """The fresh paths of the lower bound."""
    outer: Annotated[Whole, Field(le=10**6)] | None = None
    """The fresh paths of the upper bound. 0 leaves that bound out."""
    inner: Annotated[Count, Field(ge=16, le=10**6)] | None = None
    """The most paths that branch off an outer path at one date."""


class Problem(Settings):
    """The process, the reward for stopping it, and the dates on which that is allowed."""

    process: Annotated[GBMSettings | SimulatorSettings, Field(discriminator="kind")] | None = None
    """What is simulated. Leave it out to learn from the paths in `data`."""
    payoff: Annotated[Code | str, Field(union_mode="left_to_right"), OR_NUMBER]
    """The undiscounted reward: a formula in `t`, `S` and the states' names, or `payoff(t, states)`."""
    maturity: Positive | None = None
    """The time of the last date."""
    dates: Annotated[Count, Field(le=MAX_DATES)] | None = None
    """The equally spaced dates after time 0. Stopping at time 0 is allowed too."""
    rate: float | None = None
    """The rate at which the payoff is discounted. The default is the process's rate, or 0."""
    paths: PathCounts = Field(default_factory=PathCounts)
    """How many paths of `process` are simulated, to learn the rule and to bound its value. More paths give
    narrower confidence intervals, and take longer.
    """


class PathData(DataSettings):
    """Recorded paths, with a row for each path and date. A single state may have a column for each date."""

    group: Name | None = None
    """The column that names each row's path. Without it, each row is a path."""
    time: Name | None = None
    """The column of times. Dates count in years from a path's first. Without it, rows are in order."""
    states: Names | None = None
    """The columns of the state. The default is all the others."""


class Config(RunConfig):
    task: Literal["stopping"]
    """What is learned."""
    problem: Problem
    """The stopping problem."""
    data: PathData | None = None
    """Paths from a file, in place of `problem.process`."""
    model: MapSettings = Field(default_factory=MLPSettings)
    """The network of each date."""

    @model_validator(mode="after")
    def _one_source_of_paths(self) -> Self:
        problem, data = self.problem, self.data
        if (problem.process is None) == (data is None):
            raise ConfigError("Give either problem.process, or paths in data.file.", "problem.process")
        needed = ["maturity", "dates"] if data is None else [] if data.time else ["maturity"]
        for key in needed:
            if getattr(problem, key) is None:
                raise ConfigError(f"problem.{key} is missing.", f"problem.{key}")
        if data is not None and any(count is not None for _, count in problem.paths):
            raise ConfigError("problem.paths is for a process. A file has its own paths.", "problem.paths")
        if data is not None and data.time and not data.group:
            raise ConfigError("data.time needs data.group, the column that names the paths.", "data.time")
        return self
