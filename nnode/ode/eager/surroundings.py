"""The state of torch that a field depends on without being given it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Surroundings:
    """The random generators, autocast and grad mode, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        self.grad = torch.is_grad_enabled()
        self.random = self._random()

    def _random(self) -> tuple[Any, ...]:
        if self.device.type == "cpu":
            return (torch.get_rng_state(),)
        return torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)

    def _set_random(self, states: tuple[Any, ...]) -> None:
        torch.set_rng_state(states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(states[1], self.device)

    def precision(self) -> Any:
        return torch.autocast(self.device.type, self.autocast[1], enabled=self.autocast[0])

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within the block, all is as it was. Afterwards, no random number has been drawn."""
        current = self._random()
        self._set_random(self.random)
        try:
            with self.precision(), torch.set_grad_enabled(self.grad):
                yield
        finally:
            self._set_random(current)
