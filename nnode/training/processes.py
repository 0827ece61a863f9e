"""The processes that `torchrun` started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor

from nnode.errors import NnodeError


@dataclass(frozen=True)
class Processes:
    """This process's `rank`, from 0, among the `count` that train together. The default is one alone."""

    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is process 0, the only one that writes and prints."""
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Sum `values` over the processes in place, and return it. Every process must call this."""
        if self.count > 1:
            try:
                distributed.all_reduce(values)
            except RuntimeError as error:
                raise NnodeError(
                    f"Process {self.rank} stops, because another one has gone: {error}"
                ) from error
        return values

    def broadcast(self, values: list[float]) -> list[float]:
        """Return process 0's `values`, so that every process takes the same decision."""
        if self.count == 1:
            return values
        own = torch.tensor(values, dtype=torch.float64)
        return self.sum(own if self.leads else torch.zeros_like(own)).tolist()


@contextmanager
def joined() -> Iterator[Processes]:
    """Join the process group that `torchrun` describes in the environment, if any, and yield its size."""
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield Processes(distributed.get_rank(), distributed.get_world_size())
        else:
            yield Processes()
    finally:
        if starts:
            distributed.destroy_process_group()
