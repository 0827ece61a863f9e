"""The config of `task: regression`."""

from typing import Annotated, Literal

from pydantic import Field

from nnode.config.data import Holdout, Names
from nnode.config.run import RunConfig
from nnode.tasks.supervised.data_settings import SupervisedData
from nnode.tasks.supervised.model_settings import TableMLP, TableModel


class RegressionData(SupervisedData):
    """A table with a row for each example."""

    target: Annotated[Names, Field(min_length=1)]
    """The column of numbers to predict, or a list of them."""
    validation: Holdout = 0.1
    """The rows that decide when to stop and calibrate the intervals, in the same forms as `test`. A fraction
    is taken of the rows that remain after the test rows."""


class Config(RunConfig):
    task: Literal["regression"]
    """What is learned."""
    data: RegressionData
    """The table, its columns and its split."""
    model: TableModel = Field(default_factory=TableMLP)
    """The network."""
