"""Training a job into its run folder, whether from the start or from a checkpoint."""

import logging
import platform
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import nnode
from nnode.config import document
from nnode.errors import NnodeError, RunError, TrainingError
from nnode.runs import hints, integrity, outputs, storage
from nnode.runs.configs import as_data
from nnode.runs.folder import FORMAT, RunFolder
from nnode.runs.job import Job
from nnode.training.loop import Loop, Snapshot
from nnode.training.progress_bar import ProgressBar
from nnode.training.tensorboard_writer import TensorBoardWriter

log = logging.getLogger(__name__)

SIGNAL_GRACE_SECONDS = 1.0
"""How long a step may go on after Ctrl-C or SIGTERM, before it is abandoned without a checkpoint."""
VERSIONS = {
    "nnode": nnode.__version__,
    "python": platform.python_version(),
    **{name: version(name) for name in ("torch", "numpy", "llvmlite", "pandas")},
}


def initial_about(job: Job) -> dict[str, Any]:
    """Return the contents of run.json before training. Throughout `runs`, they are called `about`."""
    return {
        "format": FORMAT,
        "status": "running",
        "task": str(job.config.task),
        "versions": VERSIONS,
        "data_hash": job.data_hash,
        "origin": integrity.origin(job.config, job.data_hash),
    }


@contextmanager
def _deferring_signals(loop: Loop) -> Iterator[None]:
    """Make Ctrl-C and SIGTERM wait for the current step and a checkpoint. A second signal acts at once.

    A step that outlasts `SIGNAL_GRACE_SECONDS` is abandoned, and `resume` repeats it.
    """
    save, timer = loop.save, threading.Timer(SIGNAL_GRACE_SECONDS, signal.raise_signal, [signal.SIGTERM])

    def save_undisturbed(snapshot: Snapshot) -> None:
        if loop.interruption:
            timer.cancel()
        if save:
            save(snapshot)

    def defer(number: int, frame: object) -> None:
        if loop.interruption:
            raise loop.interruption
        loop.interruption = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        # Several processes must stop at the same step.
        if loop.processes.count == 1:
            timer.start()

    loop.save = save and save_undisturbed
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
    if loop.interruption:
        raise loop.interruption


def _outcome(loop: Loop) -> dict[str, Any]:
    """Return the entries of run.json that say how training went."""
    record = loop.record
    return {
        "executor": record.executor,
        "device": str(loop.model.device),
        "processes": loop.processes.count,
        "steps": record.steps,
        "skipped_steps": record.skipped,
        "training_seconds": round(record.seconds, 3),
        "solver": record.solver,
    }


def write_start(job: Job, folder: RunFolder, about: dict[str, Any]) -> None:
    """Write config.yaml, and `about` as run.json with the status `running`."""
    about = about | {"status": "running"} | integrity.config_entries(job.config)
    about.pop("error", None)
    config = document.dump(as_data(job.config))
    storage.write_together({folder.config: config, folder.about: storage.as_json(about)})


def train_and_write(job: Job, folder: RunFolder, notes: list[str]) -> None:
    """Train, and write the files of a finished run. The caller must have locked the folder.

    On an error or an interruption, run.json gets that status, and the exception is raised again.
    """
    about, loop = folder.read_about(), job.loop
    origin = {"origin": about.get("origin")}
    try:
        with ExitStack() as stack:
            # The curve is rewritten from the checkpoint, so steps that are taken again appear once.
            shutil.rmtree(folder.tensorboard, ignore_errors=True)
            writer = stack.enter_context(closing(TensorBoardWriter(folder.tensorboard)))
            for entry in loop.record.history:
                writer.scalars(
                    {name: value for name, value in entry.items() if name != "step"}, int(entry["step"])
                )
            loop.save = lambda snapshot: storage.write(
                folder.checkpoint, storage.as_safetensors(snapshot.tensors, snapshot.state | origin)[0]
            )
            with (
                closing(ProgressBar(sum(loop.record.lengths), loop.record.steps)) as bar,
                _deferring_signals(loop),
            ):
                loop.observers = [writer, bar, *job.config.train.callbacks]
                loop.run()
                bar.finish(loop.record)
            about |= _outcome(loop)
            outputs.write_results(job, folder, writer, about, notes)
    except BaseException as error:
        status = "failed" if isinstance(error, Exception) else "interrupted"
        about |= _outcome(loop) | {"status": status, "error": str(error), "notes": notes}
        with suppress(NnodeError):
            folder.write_about(about)
        if isinstance(error, TrainingError):
            # A run that had finished before it was resumed keeps the model that its scores describe.
            if not folder.metrics.exists():
                outputs.write_model(job.task, folder, about)
            raise TrainingError(f"{error} The best weights so far are in {folder.path}.") from error
        # There is nothing to continue after a failure before the first step: the caller deletes that folder.
        if status == "interrupted" or (isinstance(error, OSError | RunError) and loop.record.steps):
            log.info(f"To continue, run: {hints.command(job.config, 'resume', folder.path)}")
        raise
    folder.write_about(about | {"status": "finished"})
