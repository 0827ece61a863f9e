"""The config of `task: regression`."""

from typing import Annotated, Literal

from pydantic import Field

from nnode.config.data import Names
from nnode.config.model import MapSettings, MLPSettings
from nnode.config.run import RunConfig
from nnode.tasks.supervised.schema import SupervisedData


class RegressionData(SupervisedData):
    """A table with a row for each example."""

    target: Annotated[Names, Field(min_length=1)]
    """The column of numbers to predict, or a list of them."""


class Config(RunConfig):
    task: Literal["regression"]
    """What is learned."""
    data: RegressionData
    """The table, its columns and its split."""
    model: MapSettings = Field(default_factory=MLPSettings)
    """The network."""
