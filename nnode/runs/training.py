"""`train` and `check`. Each refuses what it can before it imports torch or writes anything."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnode.config.loading import ConfigSource, Draft
from nnode.config.run import RunConfig
from nnode.errors import TrainingError
from nnode.runs import configs, notes
from nnode.runs.folder import RunFolder, check_free, discard, leads, new_folder
from nnode.runs.run import Run

if TYPE_CHECKING:
    from nnode.runs.job import Job

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | None


@contextmanager
def prepared(draft: Draft, config: RunConfig) -> Iterator[tuple["Job", list[str]]]:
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
    with prepared(draft, configs.validate(draft, allow_code)) as (job, noted):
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
    with prepared(draft, settings) as (job, noted):
        from nnode.runs import session

        if not job.loop.processes.leads:
            job.loop.run()
            return Run(out or "runs", job.config, job.task)
        made = out is None or not Path(out).exists()
        about = session.first_about(job)
        folder = RunFolder(out or new_folder(draft.name))
        check_free(folder.path)
        with folder.held():
            if folder.about.exists():
                check_free(folder.path)
            try:
                session.write_start(job, folder, about)
                log.info(f"Training {job.summary()['weights']:,} weights into {folder.path}")
                session.conduct(job, folder, noted)
            except Exception as error:
                if not job.loop.record.steps and not isinstance(error, TrainingError):
                    discard(folder.path, made)
                raise
    return Run(folder.path, job.config, job.task)
