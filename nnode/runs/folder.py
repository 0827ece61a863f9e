"""The run folder: its files, its format version and its lock."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnode.errors import RunError
from nnode.runs import storage

FORMAT = 1
"""The version of a run folder's layout. Raise it when a change would make older releases misread a run."""


def check_free(path: Path) -> None:
    """Raise a `RunError` unless `path` is an empty folder or does not exist."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        advice = ", or use nnode resume to train that run further" * RunFolder(path).about.exists()
        raise RunError(f"{path} already exists, and is never overwritten. Choose another --out{advice}.")


def new_folder(name: str) -> Path:
    """Make and return a new folder `runs/NAME-DATE-TIME`, with a number appended if that exists."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def discard(path: Path, made: bool) -> None:
    """Delete what a failed start wrote into `path`, and the folder too if this process `made` it.

    Release the folder's lock first, since Windows deletes no open file. What still cannot be deleted stays,
    so that the caller goes on to report why the start failed.
    """
    with suppress(OSError):
        for child in [path] if made else path.iterdir():
            shutil.rmtree(child) if child.is_dir() else child.unlink()


class RunFolder:
    """The paths of the files of the run in `path`. `about` is run.json, the run's status and metadata."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.about = self.path / "run.json"
        self.metrics = self.path / "metrics.json"
        self.weights = self.path / "model.safetensors"
        self.fitted = self.path / "model.json"
        self.checkpoint = self.path / "checkpoint" / "state.safetensors"
        self.tensorboard = self.path / "tensorboard"
        self.predictions = self.path / "predictions.csv"
        self.report = self.path / "report.html"

    @property
    def files(self) -> list[Path]:
        """The folder and everything in it that nnode writes."""
        return list(vars(self).values())

    def read_about(self) -> dict[str, Any]:
        """Return the contents of run.json, or raise if this version of nnode cannot read the folder."""
        if not self.about.exists():
            if (self.path / "sweep.json").exists():
                raise RunError(
                    f"{self.path} is a sweep. Its winner is {self.path / 'best'}, "
                    "and nnode sweep with the same --out continues it."
                )
            problem = (
                "has no run.json, so it is not a run folder" if self.path.is_dir() else "is not a folder"
            )
            raise RunError(f"{self.path} {problem}.")
        about = storage.read_json(self.about)
        version = about.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise RunError(
                f"{self.path} has format {version}, newer than this nnode's {FORMAT}. Upgrade nnode."
            )
        if version != FORMAT or not {"status", "data_hash"} <= about.keys():
            raise RunError(f"{self.about} is damaged: it lacks its format, status or data hash.")
        return about

    def write_about(self, about: dict[str, Any]) -> None:
        """Replace run.json."""
        storage.write(self.about, storage.as_json(about))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other processes, or raise. The system frees the lock if its holder dies."""
        from filelock import FileLock, Timeout

        self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.checkpoint.parent / "lock").acquire(blocking=False)
        except Timeout:
            raise RunError(
                f"Another process is training {self.path}. Wait for it, or stop it first."
            ) from None
        with lock:
            yield
