"""A stored run: its scores, and its model ready to predict."""

import html
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.config.base import expand_user, is_frame
from nnode.config.loading import Draft
from nnode.config.run import RunConfig
from nnode.errors import DataError, NnodeError, RunError
from nnode.runs import configs, integrity, storage
from nnode.runs.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

    from nnode.contract import Task


class Run:
    """A run folder, as `nnode.train` and `nnode.load` return it. A notebook shows it as its report.

    Attributes:
        path: The folder.
        config: Every setting with its default filled in, such as `run.config.train.lr`.
    """

    def __init__(self, path: str | Path, config: RunConfig, task: Task | None = None) -> None:
        self.path = Path(path).absolute()
        self.config: Any = config
        self._folder = RunFolder(self.path)
        self._task = task

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str | None:
        """Return the report for a notebook to show, or None, for the plain `repr`, if the run has none."""
        if not self._folder.report.is_file():
            return None
        # The frame keeps the report's styles out of the notebook. The sandbox lets no script run, even if
        # the folder came from someone else and its report was edited.
        page = html.escape(self._folder.report.read_text("utf-8", errors="replace"))
        style = "width: 100%; height: 40rem; border: 0"
        return f'<iframe sandbox title="Report of the run" style="{style}" srcdoc="{page}"></iframe>'

    @cached_property
    def about(self) -> dict[str, Any]:
        """The contents of run.json: the `status`, `verdict`, `notes`, `executor` and `versions`."""
        return self._folder.read_about()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of metrics.json: scores in the data's units, such as `run.metrics["test"]["rmse"]`."""
        return storage.read_json(self._folder.metrics)

    @property
    def model(self) -> Task:
        """The trained model: the `nnode.Task` object, a torch module that holds its networks and scalers.

        Its weights are read on first use.
        """
        if self._task is None:
            self._task = self._restore()
        return self._task

    def predict(self, data: str | Path | pd.DataFrame, interval: float | None = None) -> pd.DataFrame:
        """Return the predictions for `data`, a path or a DataFrame with the columns that the model reads.

        The columns may be in any order, and others are ignored. The result is in the data's units.
        With `interval`, a probability such as 0.9, each predicted column `NAME` also has `NAME_lower` and
        `NAME_upper`, between which a new observation falls with that probability. Default: no interval.
        """
        if interval is None:
            return self._call("predict", _source(data))
        if not (isinstance(interval, Real) and 0 < interval < 1):
            raise RunError(f"The interval must be above 0 and below 1, such as 0.9, not {interval!r}.")
        return self._call("predict_interval", _source(data), interval)

    def evaluate(self, data: str | Path | pd.DataFrame) -> dict[str, Any]:
        """Return the scores on `data`, a path or a DataFrame that also holds the true values.

        The keys are those of `run.metrics["test"]`. A score that is undefined is None.
        """
        return storage.finite(self._call("evaluate", _source(data)))

    def sample(self, count: int, seed: int = 0) -> pd.DataFrame:
        """Return `count` rows drawn from a `density` model. The same `seed` gives the same rows."""
        return self._call("sample", count, seed)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the trained model, in eval mode and without gradients."""
        import torch

        with torch.no_grad():
            return getattr(self.model.eval(), method)(*arguments)

    def _restore(self) -> Task:
        """Rebuild the task from model.json and load its weights, after checking both files' hashes."""
        import torch

        from nnode.runs.placement import build_on_device, with_device
        from nnode.training.processes import Processes

        folder = self._folder
        if not folder.weights.exists() and self.about["status"] != "finished":
            raise RunError(f"{self.path} has no model yet. Finish it with nnode resume.")
        tensors, _ = storage.read_tensors(folder.weights)
        fitted = storage.read_json(folder.fitted)
        # run.json is read afresh, since the run may have been resumed after it was opened.
        hashes = integrity.model_hashes(fitted, storage.checksum(tensors))
        integrity.check_model(folder, folder.read_about(), hashes)
        # The device on which the run was trained may not exist on this machine.
        config = with_device(self.config, "cpu" if self.config.train.device == "cpu" else "auto")
        task_class: Any = configs.task_class(self.config.task)
        try:
            with torch.random.fork_rng(devices=[]):
                task = build_on_device(lambda config: task_class(config, fitted), config, Processes())
            task.load_state_dict(tensors)
        except NnodeError:
            raise
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            detail = " ".join(str(error).split())
            raise RunError(
                f"The files of {self.path} do not fit together. Was one edited? {detail}"
            ) from error
        return task.eval()


def _source(data: Any) -> Any:
    """Return the user's `data` as tasks take it: a DataFrame, `builtin:NAME`, or a `Path`."""
    if is_frame(data) or (isinstance(data, str) and data.startswith("builtin:")):
        return data
    if not isinstance(data, str | Path):
        raise DataError(f"The data must be a path or a DataFrame, not a {type(data).__name__}.")
    return expand_user(data)


def load(run: str | Path | Run, *, allow_code: bool = False) -> Run:
    """Open a run folder. The training data need not exist.

    Args:
        run: The folder. A `Run` is returned as it is.
        allow_code: Allow importing the Python code that the config names. Default: False, which refuses such
            a config.

    Raises:
        RunError: The folder is missing, damaged or of a newer format, or its config was edited.
    """
    if isinstance(run, Run):
        return run
    folder = RunFolder(run)
    about, draft = folder.read_about(), Draft(folder.config)
    config = configs.validate(draft, allow_code, trains=False)
    integrity.check_config(folder, about, draft.data, config)
    return Run(folder.path, config)


def predict(
    run: str | Path | Run,
    data: str | Path | pd.DataFrame,
    interval: float | None = None,
    *,
    allow_code: bool = False,
) -> pd.DataFrame:
    """Return a stored run's predictions as a DataFrame, in the data's units.

    Args:
        run: The run folder, or a `Run`.
        data: A path or a DataFrame with the columns that the model reads, in any order.
        interval: A probability such as 0.9. Each predicted column `NAME` then also has `NAME_lower` and
            `NAME_upper`, between which a new observation falls with that probability. Default: no interval.
        allow_code: Allow importing the Python code that the run's config names. Default: False, which refuses
            such a run.
    """
    return load(run, allow_code=allow_code).predict(data, interval)


def evaluate(
    run: str | Path | Run, data: str | Path | pd.DataFrame, *, allow_code: bool = False
) -> dict[str, Any]:
    """Return a stored run's scores on new data, under the keys of its `metrics["test"]`.

    Args:
        run: The run folder, or a `Run`.
        data: A path or a DataFrame with the columns that the model reads, and the true values.
        allow_code: Allow importing the Python code that the run's config names. Default: False, which refuses
            such a run.
    """
    return load(run, allow_code=allow_code).evaluate(data)


def sample(run: str | Path | Run, count: int, seed: int = 0, *, allow_code: bool = False) -> pd.DataFrame:
    """Return new rows drawn from a stored `density` model, as a DataFrame.

    Args:
        run: The run folder, or a `Run`.
        count: The number of rows.
        seed: The same seed gives the same rows. Default: 0.
        allow_code: Allow importing the Python code that the run's config names. Default: False, which refuses
            such a run.
    """
    return load(run, allow_code=allow_code).sample(count, seed)
