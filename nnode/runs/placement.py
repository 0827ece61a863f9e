"""Building a task on the device that `train.device` asks for."""

import logging
from collections.abc import Callable
from typing import Any

from nnode.config.run import RunConfig
from nnode.contract import Task
from nnode.runs.notes import silenced
from nnode.training.devices import automatic_device
from nnode.training.processes import Processes


def with_device(config: RunConfig, device: str) -> Any:
    """Return a copy of `config` with this `train.device`."""
    return config.model_copy(update={"train": config.train.model_copy(update={"device": device})})


def build_on_device(build: Callable[[Any], Task], config: RunConfig, processes: Processes) -> Task:
    """Return `build(config)` on its device. The task's config keeps `train.device: auto`.

    `auto` depends on the model's size, which is known only once the task is built, and by then its data is
    on a device. So the task is built for the CPU, and a large one is built again for CUDA.
    """
    task = build(config)
    if config.train.device == "auto" and automatic_device(task, processes) == "cuda":
        del task
        # The first build has given the same warnings.
        with silenced(logging.WARNING):
            task = build(with_device(config, "cuda"))
        task.config = with_device(task.config, "auto")
    return task.to(task.device)
