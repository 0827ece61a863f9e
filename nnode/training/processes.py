"""The processes that `torchrun` started, or this one alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor

from nnode.config import launch
from nnode.errors import ConfigError, NnodeError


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
        """Return process 0's `values`, so that every process takes the same decision.

        It is a sum to which the others add zeros, so that `sum` alone has to handle a process that has gone.
        """
        if self.count == 1:
            return values
        own = torch.tensor(values, dtype=torch.float64)
        return self.sum(own if self.leads else torch.zeros_like(own)).tolist()


def _backend(device: str) -> str:
    """Return the backend for this `train.device`, and make this process's own GPU the current one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus or not (device == "auto" or device.startswith("cuda")):
        return "gloo"
    own = launch.local_rank()
    names_another = device not in ("auto", "cuda", f"cuda:{own}")
    # With too few GPUs, "auto" trains on the CPU.
    if names_another or (device != "auto" and own >= gpus):
        raise ConfigError(
            f"train.device is {device}, which leaves process {own} of this machine no GPU of its own. "
            f"Use cuda with no more processes on a machine than its GPUs ({gpus}), or use cpu.",
            "train.device",
        )
    if own < gpus:
        torch.cuda.set_device(own)
    # Windows has no NCCL, and Gloo sums CUDA tensors too.
    return "cpu:gloo,cuda:nccl" if distributed.is_nccl_available() else "gloo"


@contextmanager
def process_group(device: str) -> Iterator[Processes]:
    """Join the process group that `torchrun` describes in the environment, if any, and yield its `Processes`.

    `device` is `train.device`.
    """
    starts = launch.world_size() > 1 and not distributed.is_initialized()
    if starts:
        launch.check_complete()
        backend = _backend(device)
        try:
            distributed.init_process_group(backend)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise NnodeError(
                f"The processes cannot connect: {cause}. Check MASTER_ADDR and MASTER_PORT."
            ) from error
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield Processes(distributed.get_rank(), distributed.get_world_size())
        else:
            yield Processes()
    finally:
        if starts:
            distributed.destroy_process_group()
