"""What is learned: networks, scalers, data, objectives and scores, as one module."""

from abc import ABC, abstractmethod
from collections.abc import Collection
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


def device_named(name: str, needs_float64: bool = True) -> torch.device:
    """Return the device that `train.device` names, or raise a `ConfigError`.

    `auto` gives the CPU: for a model that turns out to be large, nnode asks again for `cuda`. Tasks compute
    scalers, scores and least squares in float64 whatever their dtype, so by default a device must have it.
    """
    if name == "auto":
        return torch.device("cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"train.device {name!r} is not available here. Use cpu or auto.", "train.device"
        ) from error
    try:
        probe.to(torch.float64 if needs_float64 else probe.dtype)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(
            f"train.device {name!r} has no float64, which this training needs. Use cpu or auto.",
            "train.device",
        ) from error
    return probe.device


class Task(nn.Module, ABC):
    """A learning problem: its networks, scalers, data, objectives and scores.

    To train, nnode calls `from_data`, `defaults` and `stages`, optimises the stages, and calls `results`.
    To open a stored run, it calls `cls(config, fitted)` and `load_state_dict`, then `predict` or `evaluate`.
    torch's global generator is seeded before `from_data`, and is part of a checkpoint.
    Whatever the package logs as a warning is shown to the user, and kept among the run's notes.
    """

    Config: ClassVar[type[RunConfig]] = RunConfig
    """The settings of a task from outside the package. Those inside have theirs in `settings.py`."""
    score: ClassVar[str] = "rmse"
    """The entry of `metrics["validation"]` that a sweep minimises."""

    def __init__(self, config: RunConfig, fitted: dict[str, Any], dtype: str = "float32") -> None:
        """Subclasses take (config, fitted), and build every parameter and buffer from those alone.

        Make networks and data in `self.dtype`. The parameters and buffers are moved to `self.device`
        afterwards, but plain attributes are not.

        Args:
            config: The validated settings, an instance of `Config`.
            fitted: What `from_data` learned from the data, as JSON values: columns, categories, shapes.
            dtype: The task's precision unless `train.dtype` is set. Default: "float32".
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

    @classmethod
    def sweep_score(cls, config: Any) -> str:
        """Return the entry of `metrics["validation"]` that a sweep minimises. The default is `score`."""
        return cls.score

    @classmethod
    def for_checkpoint(cls, config: Any, names: Collection[str]) -> Self:
        """Build the task that a checkpoint continues, given the `names` in its state dict.

        The default is `from_data`. A task whose model has changed between releases builds the earlier one.
        """
        return cls.from_data(config)

    def defaults(self) -> dict[str, Any]:
        """Return this task's `train.*` defaults by key, such as {"lr": 0.01}. The user's settings win.

        They may depend on the user's choices: see `self.config.train.given`.
        """
        return {}

    @abstractmethod
    def stages(self, train: Train) -> list[Stage]:
        """Return the stages in order, given the final settings, which `self.config.train` holds too.

        This is called on resume as well, so leave any change to the model to `Stage.begin`. Raise a
        `ConfigError` here for a `train.loss` that the task does not know.
        """

    @abstractmethod
    def results(self) -> Results:
        """Score the trained model and its baselines. It runs in eval mode under `no_grad`."""

    @abstractmethod
    def predict(self, source: Any) -> pd.DataFrame:
        """Predict for a `Path` or a DataFrame, in eval mode under `no_grad`, without the training data."""

    @abstractmethod
    def evaluate(self, source: Any) -> dict[str, Any]:
        """Score the predictions for a `Path` or a DataFrame, in the form of `metrics["test"]`."""

    def network_size(self) -> int:
        """Return the number of weights that train together, by which `train.device: auto` chooses.

        The default counts all parameters. A task that trains several networks in turn counts one.
        """
        return sum(parameter.numel() for parameter in self.parameters())

    def save_scratch(self) -> dict[str, Tensor]:
        """Return the training state for a checkpoint: `scratch`, unless the task keeps it in another form."""
        return self.scratch

    def load_scratch(self, tensors: dict[str, Tensor]) -> None:
        """Take back what `save_scratch` returned, on resume. The tensors are on the task's device."""
        self.scratch.update(tensors)

    def predict_interval(self, source: Any, level: float) -> pd.DataFrame:
        """Return what `predict` does, with `NAME_lower` and `NAME_upper` for each predicted column `NAME`.

        A new observation falls between them with probability `level`, which is strictly between 0 and 1.
        The default refuses.
        """
        raise RunError(f"A {self.config.task} model gives no prediction intervals. Predict without one.")

    def sample(self, count: int, seed: int = 0) -> pd.DataFrame:
        """Draw `count` new rows from the model, the same for the same `seed`. The default refuses."""
        raise RunError(f"Only a density model can be sampled, and this one is of task {self.config.task}.")

    def portable(self) -> Portable:
        """Return the model in the form that `nnode export` writes. The default refuses."""
        raise RunError(
            f"A {self.config.task} model of this kind cannot be exported. Use nnode.load to run it."
        )
