"""The config of `task: steady_states`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnode.config.base import Count, Settings
from nnode.config.data import DataSettings, Holdout, Name, Names, check_one_role_each
from nnode.config.model import MapSettings, MLPSettings
from nnode.config.run import RunConfig


class StateData(DataSettings):
    """A table with a row for each observed state. A row with empty state cells says that there is none."""

    parameters: Annotated[Names, Field(min_length=1)]
    """The columns of parameters. Rows that agree in them belong together."""
    states: Annotated[Names, Field(min_length=1)]
    """The columns of the state."""
    stable: Name | None = None
    """The column that marks stable states: true or false, 1 or 0, yes or no, stable or unstable."""
    validation: Holdout = 0.1
    """The validation rows, which choose the best weights, in the same forms as `test`. A fraction is taken of
    what remains after the test: with `test: 0.2`, 0.1 means 8% of the whole.
    """

    def output_columns(self) -> list[str]:
        """Return the columns that are predicted: the states, and the stability if there is one."""
        return [*self.states, *filter(None, [self.stable])]

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        check_one_role_each(self, "parameters", "states", "stable")
        return self


class Solution(Settings):
    """The solution function of parameters θ and state U, which is built on ⟨P(θ), S(U)⟩."""

    rank: Annotated[Count, Field(le=1024)] = 16
    """The number of outputs of each of the networks P and S."""
    cut: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """A state is the centre of the points where the function exceeds this share of its peak."""


class Config(RunConfig):
    task: Literal["steady_states"]
    """What is learned."""
    data: StateData
    """The observed states, and their split."""
    model: MapSettings = Field(default_factory=MLPSettings)
    """The form of each network."""
    solution: Solution = Field(default_factory=Solution)
    """The size of the learned function whose peaks are the steady states, and how a peak is located."""
