"""Which device trains a model."""

import torch
from torch import nn

from nnode.config import launch
from nnode.contract import Task
from nnode.training.processes import Processes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _is_large(model: nn.Module) -> bool:
    """Return whether `model` has convolutions, or more weights than the compiled training step takes."""
    from nnode.training.fusing import MAX_WEIGHTS

    weights = model.network_size() if isinstance(model, Task) else sum(map(torch.numel, model.parameters()))
    return weights > MAX_WEIGHTS or any(isinstance(part, _CONVOLUTIONS) for part in model.modules())


def automatic_device(model: nn.Module, processes: Processes) -> str:
    """Return what `train.device: auto` means for `model`: "cuda" or "cpu". Every process must call this.

    A small model stays on the CPU. On a GPU it would leave the fused executor, and launch a kernel for each
    of many tiny operations. Several processes use CUDA only if each has a GPU, since they sum their
    gradients on one kind of device.
    """
    own_gpu = launch.local_rank() if processes.count > 1 else 0
    wants_gpu = torch.cuda.is_available() and own_gpu < torch.cuda.device_count() and _is_large(model)
    votes = processes.sum(torch.tensor([float(wants_gpu)]))
    return "cuda" if votes.item() == processes.count else "cpu"
