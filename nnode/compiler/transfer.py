"""Moves tensors between the host, where compiled code runs, and an accelerator."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals

HOST = torch.device("cpu")


def transferred(tensors: Sequence[Tensor | None], devices: Sequence[torch.device]) -> list[Any]:
    """Each tensor on its device, without a gradient if it was moved. None stays None.

    A copy to or from a GPU costs far more than its few bytes do, and one from it waits for all queued work.
    So the tensors that have the same dtype and make the same journey are packed into one copy.
    """
    results: list[Any] = list(tensors)
    groups = defaultdict(list)
    for index, (x, device) in enumerate(zip(tensors, devices, strict=True)):
        if x is not None and x.device != device:
            groups[x.device, x.dtype, device].append(index)
    for (*_, device), indices in groups.items():
        members = [results[index].detach() for index in indices]
        packed = internals.concatenate_flat(members).to(device)
        for index, moved in zip(indices, internals.split_like(packed, members), strict=True):
            results[index] = moved
    return results


def on_host(tensors: Sequence[Tensor | None]) -> list[Any]:
    """The tensors, `transferred` to the CPU."""
    if all(x is None or x.is_cpu for x in tensors):
        return list(tensors)
    return transferred(tensors, [HOST] * len(tensors))
