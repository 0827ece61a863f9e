"""`train`, `check` and `resume`. Each refuses what it can before it imports torch or writes anything."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.config.base import is_frame
from nnode.config.loading import ConfigSource, Draft, leaves
from nnode.config.run import RunConfig
from nnode.errors import ConfigError, DataError, NnodeError, RunError, TrainingError
from nnode.runs import configs, notes, storage
from nnode.runs.folder import RunFolder, check_free, leads, new_folder
from nnode.runs.run import Run

if TYPE_CHECKING:
    from nnode.runs.job import Job

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | None
RESUMABLE = ("steps", "epochs", "lr", "patience", "checkpoint_every", "device", "callbacks")


@contextmanager
def _prepared(draft: Draft, config: RunConfig) -> Iterator[tuple["Job", list[str]]]:
    import torch

    from nnode.runs.job import Job
    from nnode.training.processes import joined

    with (
        joined() as processes,
        torch.random.fork_rng(devices=[]),
        notes.collected() as noted,
        draft.locating(),
    ):
        yield Job(config, processes), noted


def check(config: ConfigSource, overrides: Overrides = None, *, allow_code: bool = False) -> dict[str, Any]:
    """Validate a config and its data without training, and return the size of the job."""
    draft = Draft(config).with_overrides(overrides)
    with _prepared(draft, configs.validate(draft, allow_code)) as (job, noted):
        return job.summary() | {"notes": noted}


def train(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    allow_code: bool = False,
) -> Run:
    """Train from a YAML file or a dict into `out`, by default a new folder under runs/.

    `overrides` maps dotted keys to values. A file that names Python code needs `allow_code`.
    """
    return train_draft(Draft(config).with_overrides(overrides), out, allow_code)


def train_draft(draft: Draft, out: str | Path | None, allow_code: bool) -> Run:
    settings = configs.validate(draft, allow_code)
    if out is not None and leads():
        check_free(Path(out))
    with _prepared(draft, settings) as (job, noted):
        from nnode.runs import session

        if not job.loop.processes.leads:
            job.loop.run()
            return Run(out or "runs", job.config, job.task)
        made = out is None or not Path(out).exists()
        folder = RunFolder(
            out or new_folder(draft.path.stem if draft.path else str(settings.task).replace(":", "-"))
        )
        check_free(folder.path)
        with folder.held():
            if folder.about.exists():
                check_free(folder.path)
            try:
                session.write_start(job, folder, session.first_about(job))
                log.info(f"Training {job.summary()['weights']:,} weights into {folder.path}")
                session.conduct(job, folder, noted)
            except NnodeError as error:
                if not job.loop.record.steps and not isinstance(error, TrainingError):
                    _discard(folder.path, made)
                raise
    return Run(folder.path, job.config, job.task)


def _discard(path: Path, made: bool) -> None:
    """A mistake that showed only at the first step leaves no half-made run."""
    for child in [path] if made else path.iterdir():
        shutil.rmtree(child) if child.is_dir() else child.unlink()


def _changes(stored: Draft, draft: Draft, config: RunConfig) -> dict[str, Any]:
    """The overrides that change something. Those that a run in progress cannot honour are refused."""
    before = dict(leaves(configs.as_data(configs.validate(stored, allow_code=True, trains=False))))
    after = dict(leaves(configs.as_data(config)))
    tables = {key for key, value in leaves(config) if isinstance(value, Path) or is_frame(value)}
    changes = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    for key in changes.keys() - tables:
        if not any(key.split(".")[:2] == ["train", name] for name in RESUMABLE):
            allowed = ", ".join(f"train.{name}" for name in RESUMABLE)
            raise ConfigError(
                f"{key} cannot change on resume; only {allowed} and the data's path can. Train anew."
            )
    if any(key.split(".")[0] == "sweep" for key in draft.overridden):
        raise ConfigError("A sweep cannot be set on resume. Use nnode sweep.")
    return changes


def resume(run: str | Path, overrides: Overrides = None, *, allow_code: bool = False) -> Run:
    """Finish an interrupted run, or with a larger `train.steps` train a finished one for longer."""
    folder = RunFolder(run)
    folder.read_about()
    with folder.held() if leads() else nullcontext():
        about = folder.read_about()
        stored = Draft(folder.config)
        draft = stored.with_overrides(overrides)
        config = configs.validate(draft, allow_code, trains=False)
        changes = _changes(stored, draft, config)
        if about["status"] == "finished" and not changes:
            log.info(f"{folder.path} is already finished.")
            return Run(folder.path, config)
        with _prepared(draft, configs.validate(draft, allow_code)) as (job, noted):
            from nnode.runs import session

            _restore(job, folder, about, stored.data["train"]["steps"], list(changes))
            if not job.loop.processes.leads:
                job.loop.run()
                return Run(folder.path, job.config, job.task)
            step = job.loop.record.steps
            log.info(f"Resuming {folder.path} at step {step}")
            about["resumes"] = [*about.get("resumes", []), {"step": step, "overrides": changes}]
            session.write_start(job, folder, about)
            session.conduct(job, folder, noted)
    return Run(folder.path, job.config, job.task)


def _restore(job: "Job", folder: RunFolder, about: dict[str, Any], steps: int, changed: list[str]) -> None:
    from nnode.training.loop import Snapshot

    if job.data_hash != about["data_hash"]:
        raise DataError(f"The data has changed since {folder.path} began. Restore it, or train a new run.")
    if about["status"] == "finished" and job.config.train.steps == steps:
        raise ConfigError(
            f"{folder.path} is finished, so {changed[0]} would change nothing. Raise train.steps too."
        )
    if folder.checkpoint.exists() or about["status"] == "finished":
        try:
            tensors, state = storage.read_tensors(folder.checkpoint)
        except RunError as error:
            raise RunError(f"{error} To start again, use nnode train {folder.config}.") from error
        try:
            job.loop.restore(Snapshot(state, tensors))
        except NnodeError:
            raise
        except (RuntimeError, ValueError) as error:
            raise RunError(
                f"{folder.checkpoint} does not fit {folder.config}. Was the config edited?"
            ) from error
    steps_taken = float(job.loop.record.steps)
    if job.loop.processes.leaders([steps_taken]) != [steps_taken]:
        raise RunError(
            f"The processes see different checkpoints in {folder.path}. Share that folder between them."
        )
