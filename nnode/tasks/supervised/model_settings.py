"""The `model` settings that regression and classification share."""

from typing import Annotated

from pydantic import Field

from nnode.config.base import Count, Settings
from nnode.config.model import CustomSettings, MLPSettings, NeuralODESettings, ResNetSettings


class EnsembleSettings(Settings):
    """What every network on a table has."""

    members: Annotated[Count, Field(le=100)] | None = None
    """How many networks are trained, side by side, and averaged. The default is up to 4, but 1 if the length
    of training or a second-order optimiser is set."""


class TableMLP(EnsembleSettings, MLPSettings):
    """A feedforward network."""


class TableResNet(EnsembleSettings, ResNetSettings):
    """A residual network."""


class TableNeuralODE(EnsembleSettings, NeuralODESettings):
    """A Neural ODE."""


TableModel = Annotated[TableMLP | TableResNet | TableNeuralODE | CustomSettings, Field(discriminator="kind")]
