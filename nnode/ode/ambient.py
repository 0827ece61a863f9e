"""The state of torch that a field depends on without being given it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def random_state(device: torch.device) -> tuple[Tensor, ...]:
    """That of torch's generator for the CPU, and for the device."""
    if device.type == "cpu":
        return (torch.get_rng_state(),)
    return torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: tuple[Tensor, ...]) -> None:
    """Go back to what `random_state` returned."""
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def unchanged(buffers: Iterable[Tensor]) -> Iterator[None]:
    """After the block, the tensors have the values that they had before it."""
    saved = [(x, x.clone()) for x in buffers]
    try:
        yield
    finally:
        for buffer, value in saved:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


class Ambient:
    """The random generators and autocast, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.random = device, random_state(device)
        self.autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)

    def has_drawn(self) -> bool:
        """Whether a random number has been drawn since."""
        return not all(map(torch.equal, self.random, random_state(self.device), strict=True))

    def precision(self) -> Any:
        """A context with autocast as it was."""
        return torch.autocast(self.device.type, self.autocast[1], enabled=self.autocast[0])

    @contextmanager
    def restored(self, buffers: Iterable[Tensor] = ()) -> Iterator[None]:
        """Within the block, all is as it was.

        Afterwards, no random number has been drawn, and `buffers`, such as running statistics, are
        `unchanged`.
        """
        current = random_state(self.device)
        set_random_state(self.device, self.random)
        try:
            with self.precision(), unchanged(buffers):
                yield
        finally:
            set_random_state(self.device, current)
