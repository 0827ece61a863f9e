"""The config of `task: density`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnode.config.activations import parse_activation
from nnode.config.base import Count
from nnode.config.data import DataSettings, Name, Names, check_one_role_each
from nnode.config.model import NeuralODESettings
from nnode.config.run import RunConfig
from nnode.errors import ConfigError


class DensityData(DataSettings):
    """A table with a row for each point."""

    features: Annotated[Names, Field(min_length=1)] | None = None
    """The columns whose joint density is learned. The default is every column of numbers that is no ID."""
    group: Name | None = None
    """A column such as patient or site. Each of its groups lies wholly in one part of the split."""
    time: Name | None = None
    """A column of dates or times. The latest rows are then held out, in place of random ones."""

    @model_validator(mode="after")
    def _each_column_once(self) -> Self:
        check_one_role_each(self, "features")
        return self


class DensityModel(NeuralODESettings):
    """A continuous normalising flow, each of whose fields has `depth` affine maps."""

    flows: Annotated[Count, Field(le=100)] = 1
    """How many flows follow one another, each with its own field."""
    trace: Literal["exact", "hutchinson"] | None = None
    """How training computes the trace of the field's Jacobian: `exact`, or `hutchinson`, a cheaper random
    estimate. The default is `hutchinson` if `depth` is above 3 and the data has more than 4 columns, and
    otherwise `exact`. Scores always use the exact trace.
    """

    @model_validator(mode="after")
    def _is_a_valid_flow(self) -> Self:
        activations = self.activation if isinstance(self.activation, list) else [self.activation or "tanh"]
        faults = {
            "augment": (self.augment, "A density's flow keeps the dimension"),
            "output_activation": (self.output_activation, "A density's field ends on an affine map"),
            "depth": (self.affine_maps < 2, "A field without a hidden layer gives only a Gaussian"),
            "activation": (
                any(parse_activation(one)[0] == "heaviside" for one in activations),
                "A field that jumps has no divergence",
            ),
        }
        for key, (wrong, reason) in faults.items():
            if wrong:
                raise ConfigError(f"{reason}, so model.{key} cannot be {getattr(self, key)}.", f"model.{key}")
        return self


class Config(RunConfig):
    task: Literal["density"]
    """What is learned."""
    data: DensityData
    """The table, its columns and its split."""
    model: Annotated[DensityModel, Field(discriminator="kind")] = Field(default_factory=DensityModel)
    """The flow."""
