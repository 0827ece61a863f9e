"""A stored run: its scores, and its model ready to predict."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.config.base import at_home, is_frame
from nnode.config.loading import Draft
from nnode.config.run import RunConfig
from nnode.errors import DataError, NnodeError, RunError
from nnode.runs import configs, storage
from nnode.runs.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

    from nnode.contract import Task


class Run:
    """What `nnode.train` and `nnode.load` return."""

    def __init__(self, path: str | Path, config: RunConfig, task: "Task | None" = None) -> None:
        self.path = Path(path).absolute()
        """The run folder."""
        self.config: Any = config
        """The resolved settings."""
        self._folder = RunFolder(self.path)
        self._task = task

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def about(self) -> dict[str, Any]:
        """run.json: the status, executor, verdict, notes and versions."""
        return self._folder.read_about()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """metrics.json: the scores in the user's units."""
        return storage.read_json(self._folder.metrics)

    @property
    def model(self) -> "Task":
        """The trained task, a torch module."""
        if self._task is None:
            self._task = self._restore()
        return self._task

    def predict(self, data: "str | Path | pd.DataFrame") -> "pd.DataFrame":
        """Predictions for a file or a DataFrame."""
        import torch

        source = _source(data)
        with torch.no_grad():
            return self.model.eval().predict(source)

    def evaluate(self, data: "str | Path | pd.DataFrame") -> dict[str, Any]:
        """Scores on a file or a DataFrame that also holds the truth."""
        import torch

        source = _source(data)
        with torch.no_grad():
            return storage.finite(self.model.eval().evaluate(source))

    def sample(self, count: int, seed: int = 0) -> "pd.DataFrame":
        """New rows drawn from a density model."""
        import torch

        with torch.no_grad():
            return self.model.eval().sample(count, seed)

    def _restore(self) -> "Task":
        import torch

        folder = self._folder
        if not folder.weights.exists() and self.about["status"] != "finished":
            raise RunError(f"{self.path} has no model yet. Finish it with nnode resume.")
        tensors, _ = storage.read_tensors(folder.weights)
        fitted = storage.read_json(folder.fitted)
        # The device that trained it need not exist here.
        train = self.config.train
        train = train.model_copy(update={"device": "cpu" if train.device == "cpu" else "auto"})
        build: Any = configs.task_class(self.config.task)
        try:
            with torch.random.fork_rng(devices=[]):
                task = build(self.config.model_copy(update={"train": train}), fitted)
            task.load_state_dict(tensors)
        except NnodeError:
            raise
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            detail = " ".join(str(error).split())
            raise RunError(
                f"The files of {self.path} do not fit together. Was one edited? {detail}"
            ) from error
        return task.to(task.device).eval()


def _source(data: Any) -> Any:
    if is_frame(data) or (isinstance(data, str) and data.startswith("builtin:")):
        return data
    if not isinstance(data, str | Path):
        raise DataError(f"The data must be a path or a DataFrame, not a {type(data).__name__}.")
    return at_home(data)


def load(run: "str | Path | Run", *, allow_code: bool = False) -> Run:
    """Open a run folder. If its config names Python code, which using it would run, pass `allow_code`."""
    if isinstance(run, Run):
        return run
    folder = RunFolder(run)
    folder.read_about()
    return Run(folder.path, configs.validate(Draft(folder.config), allow_code, trains=False))


def predict(
    run: "str | Path | Run", data: "str | Path | pd.DataFrame", *, allow_code: bool = False
) -> "pd.DataFrame":
    """The predictions of a stored run for a file or a DataFrame."""
    return load(run, allow_code=allow_code).predict(data)


def evaluate(
    run: "str | Path | Run", data: "str | Path | pd.DataFrame", *, allow_code: bool = False
) -> dict[str, Any]:
    """The scores of a stored run on a file or a DataFrame."""
    return load(run, allow_code=allow_code).evaluate(data)


def sample(run: "str | Path | Run", count: int, seed: int = 0, *, allow_code: bool = False) -> "pd.DataFrame":
    """New rows drawn from a stored density model."""
    return load(run, allow_code=allow_code).sample(count, seed)
