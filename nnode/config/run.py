"""The top level of a config, which each task extends with `data` or `problem`, and `model`."""

from typing import Annotated

from pydantic import Field

from nnode.config.base import Settings, Whole
from nnode.config.sweep import Sweep
from nnode.config.train import Train


class RunConfig(Settings):
    task: str
    """What is learned."""
    train: Train = Field(default_factory=Train)
    """How the weights are optimised."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Decides the split, the initial weights and the batches."""
    sweep: Sweep | None = None
    """What `nnode sweep` searches."""
