"""`train` and `check`. Each refuses what it can before it imports torch or writes anything."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.config.launch import is_main_process
from nnode.config.loading import ConfigSource, Draft
from nnode.config.run import RunConfig
from nnode.errors import TrainingError
from nnode.runs import configs, notes
from nnode.runs.folder import RunFolder, check_free, discard, new_folder
from nnode.runs.run import Run

if TYPE_CHECKING:
    from nnode.runs.job import Job

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | None


@contextmanager
def prepared(
    draft: Draft, config: RunConfig, stored: Collection[str] = ()
) -> Iterator[tuple[Job, list[str]]]:
    """Build the `Job` of a config, and yield it with the list that collects its warnings.

    Within the block, the processes of `torchrun` are connected, and config errors get their file and line.
    torch's random state is restored afterwards. On resume, `stored` has the names in the checkpoint's state
    dict.
    """
    import torch

    from nnode.runs.job import Job
    from nnode.training.processes import process_group

    with (
        draft.locating(),
        process_group(config.train.device) as processes,
        torch.random.fork_rng(devices=[]),
        notes.collected() as warnings,
    ):
        yield Job(config, processes, stored), warnings


def check(config: ConfigSource, overrides: Overrides = None, *, allow_code: bool = False) -> dict[str, Any]:
    """Validate a config and its data without training or writing anything.

    Args:
        config: The path of a YAML file, or a dict with the same keys.
        overrides: Values that replace the config's, by dotted key, such as `{"train.lr": 1e-3}`.
        allow_code: Allow importing the Python code that the config names. Default: False, which refuses such
            a config.

    Returns:
        A dict of the `task`, the training `rows`, the number of `weights`, `stages` and `steps`, and the
            warnings as `notes`.
    """
    draft = Draft(config).with_overrides(overrides)
    with prepared(draft, configs.validate(draft, allow_code)) as (job, warnings):
        return job.summary() | {"notes": warnings}


def train(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    allow_code: bool = False,
) -> Run:
    """Train a model, write its run folder, and return the `Run`.

    Args:
        config: The path of a YAML file, or a dict with the same keys.
        overrides: Values that replace the config's, by dotted key, such as `{"train.lr": 1e-3}`.
        out: The run folder, which must be empty or not exist. By default a new one under `runs/`.
        allow_code: Allow importing the Python code that a config file names. Default: False, which refuses
            such a file. A dict needs no permission.

    Raises:
        ConfigError, DataError: A setting or the data is wrong. No folder is left behind.
        TrainingError: Training diverged. The folder keeps the best weights so far.
    """
    return train_draft(Draft(config).with_overrides(overrides), out, allow_code)


def train_draft(draft: Draft, out: str | Path | None, allow_code: bool, as_text: Sequence[str] = ()) -> Run:
    """Do what `train` does, for a config that has been read and overridden.

    `as_text` lists the dotted keys that TensorBoard's HParams table is to get as text. Default: none.
    """
    settings = configs.validate(draft, allow_code)
    if out is not None and is_main_process():
        check_free(Path(out))
    with prepared(draft, settings) as (job, warnings):
        from nnode.runs import session

        if not job.loop.processes.leads:
            job.loop.run()
            return Run(out or "runs", job.config, job.task)
        made = out is None or not Path(out).exists()
        about = session.initial_about(job) | ({"text_hparams": as_text} if as_text else {})
        folder = RunFolder(out or new_folder(draft.name))
        check_free(folder.path)
        with ExitStack() as lock:
            lock.enter_context(folder.locked())
            if folder.about.exists():  # Another process got here between the check and the lock.
                check_free(folder.path)
            try:
                session.write_start(job, folder, about)
                log.info(f"{job.description()} into {folder.path}")
                session.train_and_write(job, folder, warnings)
            except Exception as error:
                # A mistake that shows only at the first step leaves no folder, like any other.
                if not job.loop.record.steps and not isinstance(error, TrainingError):
                    lock.close()
                    discard(folder.path, made)
                raise
    return Run(folder.path, job.config, job.task)
