"""What is learned: networks, scalers, data, objectives and scores, as one module."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from nnode.config.run import RunConfig
from nnode.config.train import Train
from nnode.contract.results import Portable, Results
from nnode.contract.stage import Stage
from nnode.errors import ConfigError, RunError

if TYPE_CHECKING:
    import pandas as pd


def device_named(name: str) -> torch.device:
    """The device that `train.device` names."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"train.device {name!r} is not available here. Use cpu or auto.", "train.device"
        ) from error
    return probe.device


class Task(nn.Module, ABC):
    """A run is `from_data`, `defaults`, `stages`, the trainer, then `results`.

    A stored run is `cls(config, fitted)` and `load_state_dict`, then `predict` or `evaluate`.
    torch's global generator is seeded before `from_data`, and is part of a checkpoint.
    Whatever the package logs as a warning is shown to the user, and kept among the run's notes.
    """

    Config: ClassVar[type[RunConfig]] = RunConfig
    """The settings of a task from outside the package. Those inside have theirs in `settings.py`."""
    score: ClassVar[str] = "rmse"
    """The entry of `metrics["validation"]` that a sweep minimises."""

    def __init__(self, config: RunConfig, fitted: dict[str, Any], dtype: str = "float32") -> None:
        """Subclasses take (config, fitted), and build every parameter and buffer from those alone.

        `dtype` is the task's default, which `train.dtype` overrides. Networks and data must be made in
        `self.dtype`. The task is moved to `self.device` afterwards, but its plain attributes are not.
        """
        super().__init__()
        self.config: Any = config
        """Stored as config.yaml. `from_data` passes a copy with the reading and sizes that it chose."""
        self.fitted = fitted
        """What was learned from the data, as JSON: columns, categories, shapes. Stored after `results`."""
        self.scratch: dict[str, Tensor] = {}
        """Training state, such as collocation points or the best restart. Only checkpoints hold it."""
        self.rows: int | None = None
        """The training rows or windows in an epoch. None refuses `train.epochs`."""
        self.dtype: torch.dtype = getattr(torch, config.train.dtype if config.train.given("dtype") else dtype)
        self.device = device_named(config.train.device)

    @classmethod
    @abstractmethod
    def from_data(cls, config: Any) -> Self:
        """Read, check and split the data, fit scalers on the training part, and keep it all for training."""

    def defaults(self) -> dict[str, Any]:
        """This task's `train.*` defaults, from its data and model. What the user set overrides them.

        They may depend on the user's choices: see `self.config.train.given`.
        """
        return {}

    @abstractmethod
    def stages(self, train: Train) -> list[Stage]:
        """The stages in order, given the final settings, which `self.config.train` now holds too.

        Making them changes nothing: that is for `Stage.begin`. A wrong `train.loss` is refused here.
        """

    @abstractmethod
    def results(self) -> Results:
        """Score the trained model and its baselines. Like the next two, in eval mode under `no_grad`."""

    @abstractmethod
    def predict(self, source: Any) -> "pd.DataFrame":
        """Predictions for a `Path` or a DataFrame, without the training data."""

    @abstractmethod
    def evaluate(self, source: Any) -> dict[str, Any]:
        """Scores on a `Path` or a DataFrame, in the form of `metrics["test"]`."""

    def sample(self, count: int, seed: int = 0) -> "pd.DataFrame":
        """New rows drawn from the model."""
        raise RunError(f"Only a density model can be sampled, and this one is of task {self.config.task}.")

    def portable(self) -> Portable:
        """The model in the form that `nnode export` writes."""
        raise RunError(
            f"A {self.config.task} model of this kind cannot be exported. Use nnode.load to run it."
        )
