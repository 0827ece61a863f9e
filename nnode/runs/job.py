"""A task that is built from its data and ready to train. Building one writes nothing."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nnode.config.base import is_frame
from nnode.config.code import Code
from nnode.config.loading import leaves
from nnode.config.run import RunConfig
from nnode.contract import Task
from nnode.errors import DataError, counted
from nnode.nn import MLP
from nnode.runs.configs import task_class
from nnode.runs.placement import build_on_device
from nnode.tasks.parameters import Bounded
from nnode.training.loop import Loop
from nnode.training.plan import plan, resolve
from nnode.training.processes import Processes


def data_hash(config: RunConfig) -> str:
    """Return one SHA-256 over the contents of every table that the config names."""
    digest = hashlib.sha256()
    for _, value in leaves(config):
        if isinstance(value, Path) and value.is_file():
            with value.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        elif is_frame(value):
            digest.update(_frame_digest(value))
    return digest.hexdigest()


def _frame_digest(frame: Any) -> bytes:
    from pandas.util import hash_pandas_object

    try:
        rows = hash_pandas_object(frame)
    except TypeError:  # Cells such as lists have no hash.
        rows = hash_pandas_object(frame.astype(str))
    return repr(list(frame.columns)).encode() + rows.to_numpy().tobytes()


def _build_task(config: RunConfig, stored: Collection[str]) -> Task:
    """Seed torch, import the code that the config names, and build its task. `stored` is as for `Job`."""
    torch.manual_seed(config.seed)
    for key, value in leaves(config):
        if isinstance(value, Code):
            value.load(key)
    task_type = task_class(config.task)
    return task_type.for_checkpoint(config, stored) if stored else task_type.from_data(config)


class Job:
    """A `task`, its `config` with all defaults filled in, and its training `loop`.

    Building one reads the data, and seeds torch's global generator.

    Args:
        config: The validated settings.
        processes: The processes that train together.
        stored: On resume, the names in the checkpoint's state dict. By default the run is new.
    """

    def __init__(self, config: RunConfig, processes: Processes, stored: Collection[str] = ()) -> None:
        self.task = task = build_on_device(partial(_build_task, stored=stored), config, processes)
        defaults = task.defaults() | {"dtype": str(task.dtype).removeprefix("torch.")}
        train = resolve(config.train, defaults, task.rows)
        self.config = task.config = task.config.model_copy(update={"train": train})
        phases = plan(task.stages(train), train)
        self.loop = Loop(task, phases, train, config.seed, processes)
        self.data_hash = data_hash(config)
        # Processes exchange floats, in which 48 bits of the hash are exact.
        prefix = float(int(self.data_hash[:12], 16))
        if processes.broadcast([prefix]) != [prefix]:
            raise DataError(
                f"Process {processes.rank} reads other data than process 0. Give them the same files."
            )

    def description(self) -> str:
        """Return the start of the first log line, such as "Training 62 weights" or "Fitting 6 parameters"."""
        named = {name for part in self.task.modules() if isinstance(part, Bounded) for name in part.unknowns}
        if not named:
            return f"Training {counted(self.summary()['weights'], 'weight')}"
        # What else is fitted, such as sizes of the noise or scales, has no name that the user would know.
        networks = [part for part in self.task.modules() if isinstance(part, MLP)]
        weights = sum(one.numel() for network in networks for one in network.parameters())
        rest = f" and {counted(weights, 'network weight')}" if weights else ""
        return f"Fitting {counted(len(named), 'parameter')}{rest}"

    def summary(self) -> dict[str, Any]:
        """Return the size of the job, as `nnode.check` reports it."""
        return {
            "task": str(self.config.task),
            "rows": self.task.rows,
            "weights": sum(parameter.numel() for parameter in self.task.parameters()),
            "stages": len({phase.number for phase in self.loop.phases}),
            "steps": sum(self.loop.record.lengths),
        }
