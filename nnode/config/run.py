"""The top level of a config, which each task extends with `data` or `problem`, and `model`."""

from pydantic import Field

from nnode.config.base import Seed, Settings
from nnode.config.code import Code
from nnode.config.sweep import Sweep
from nnode.config.train import Train


class RunConfig(Settings):
    task: Code | str = Field(union_mode="left_to_right")
    """What is learned: a task's name, or the import path of a `nnode.Task` subclass."""
    train: Train = Field(default_factory=Train)
    """How the weights are optimised."""
    seed: Seed = 0
    """Decides the initial weights and the batches. The split follows `data.split_seed`."""
    sweep: Sweep | None = None
    """What `nnode sweep` searches."""
