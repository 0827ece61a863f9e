"""`resume`: continue from a run's checkpoint, or refuse and change nothing."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.config.launch import is_main_process
from nnode.config.loading import Draft, leaves, within
from nnode.config.run import RunConfig
from nnode.errors import ConfigError, DataError, NnodeError, RunError
from nnode.runs import configs, hints, integrity, storage
from nnode.runs.folder import RunFolder
from nnode.runs.run import Run
from nnode.runs.training import Overrides, prepared

if TYPE_CHECKING:
    from nnode.runs.job import Job
    from nnode.training.loop import Snapshot

log = logging.getLogger(__name__)


def _changes(before: RunConfig, after: RunConfig) -> dict[str, Any]:
    """Return the settings that differ. Those that may not change during a run are refused."""
    old, new = (dict(leaves(configs.as_data(config))) for config in (before, after))
    changes = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
    fixed = [key for key in changes if not within(key, *configs.changeable(after))] + ["sweep"] * bool(
        after.sweep
    )
    if fixed:
        allowed = ", ".join(configs.RESUMABLE)
        raise ConfigError(
            f"{fixed[0]} cannot change on resume; only {allowed} and the data's path can. Start a new run."
        )
    return changes


def resume(run: str | Path | Run, overrides: Overrides = None, *, allow_code: bool = False) -> Run:
    """Finish an interrupted run, or train a finished one for longer. Returns the `Run`.

    Args:
        run: The run folder, or a `Run`.
        overrides: New values by dotted key. Only the data's path and `train.steps`, `epochs`, `lr`,
            `patience`, `checkpoint_every`, `device` and `callbacks` may change. A finished run needs a larger
            `train.steps`. A run that was trained on a DataFrame needs it again, as `{"data.file": frame}`.
        allow_code: Allow importing the Python code that the config names. Default: False, which refuses such
            a config.
    """
    folder = RunFolder(run.path if isinstance(run, Run) else run)
    folder.read_about()  # Refuses a folder that is no run, before the lock writes into it.
    with folder.locked() if is_main_process() else nullcontext():
        about, stored = folder.read_about(), Draft(folder.config)
        draft = stored.with_overrides(overrides)
        config = configs.validate(draft, allow_code, trains=False)
        before = stored.validate(type(config))
        integrity.check_config(folder, about, stored.data, before)
        changes = _changes(before, config)
        if about["status"] == "finished" and not changes:
            log.info(f"{folder.path} is already finished.")
            return Run(folder.path, config)
        trainable = configs.validate(draft, allow_code)
        snapshot = _read_checkpoint(folder, about, trainable)
        with prepared(draft, trainable, snapshot.part("model") if snapshot else ()) as (job, warnings):
            from nnode.runs import session

            if about["status"] == "finished" and job.config.train.steps == before.train.steps:
                raise ConfigError(
                    f"{folder.path} is finished, so {next(iter(changes))} would change nothing. "
                    "Raise train.steps."
                )
            _restore(job, folder, about, snapshot)
            _check_lr_is_used(job, list(changes))
            if not job.loop.processes.leads:
                job.loop.run()
                return Run(folder.path, job.config, job.task)
            step = job.loop.record.steps
            log.info(f"Resuming {folder.path} at step {step}")
            about["resumes"] = [*about.get("resumes", []), {"step": step, "overrides": changes}]
            session.write_start(job, folder, about)
            session.train_and_write(job, folder, warnings)
    return Run(folder.path, job.config, job.task)


def _check_lr_is_used(job: Job, changed: list[str]) -> None:
    """Refuse a change of `train.lr` that no remaining phase would use."""
    specs = [job.config.train.chain[phase.place] for phase in job.loop.phases[job.loop.record.phase :]]
    if "train.lr" in changed and all(spec.second_order or spec.lr for spec in specs):
        raise ConfigError("train.lr would change nothing, as no optimiser that is still to run reads it.")


def _restart_advice(folder: RunFolder, config: RunConfig) -> str:
    return f"To start again: {hints.command(config, 'train', folder.config)}"


def _read_checkpoint(folder: RunFolder, about: dict[str, Any], config: RunConfig) -> Snapshot | None:
    """Return the run's checkpoint, or None if it was interrupted before the first."""
    from nnode.training.loop import Snapshot

    if not folder.checkpoint.exists() and about["status"] != "finished":
        return None
    try:
        tensors, state = storage.read_tensors(folder.checkpoint)
    except RunError as error:
        raise RunError(f"{error} {_restart_advice(folder, config)}") from error
    integrity.check_checkpoint(folder, about, state)
    return Snapshot(state, tensors)


def _restore(job: Job, folder: RunFolder, about: dict[str, Any], snapshot: Snapshot | None) -> None:
    """Load the checkpoint into `job`, if there is one, after checking that the data is unchanged."""
    if job.data_hash != about["data_hash"]:
        raise DataError(f"The data has changed since {folder.path} began. Restore it, or train a new run.")
    if snapshot is not None:
        again = _restart_advice(folder, job.config)
        try:
            job.loop.restore(snapshot)
        except NnodeError:
            raise
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            raise RunError(f"{folder.checkpoint} does not fit this run's model or stages. {again}") from error
    steps_taken = float(job.loop.record.steps)
    if job.loop.processes.broadcast([steps_taken]) != [steps_taken]:
        raise RunError(
            f"The processes see different checkpoints in {folder.path}. Share that folder between them."
        )
