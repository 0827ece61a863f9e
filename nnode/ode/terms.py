"""The right-hand side of a differential equation: a field, and the paths that drive it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Path:
    """An input that is a polynomial in time between each two stops of the schedule."""

    coefficients: Tensor
    """[stops, powers, *shape]: of the powers of the time since that stop, counted in the solve's
    direction."""
    shared: bool = False
    """Whether all rows have the same. If not, the first axis of `shape` is the rows."""

    def reparametrised(self, offset: Tensor, rate: Tensor | float) -> Path:
        """The path whose pieces are s ↦ p(offset + rate·s). Both broadcast against [stops, *shape]."""
        terms = list(self.coefficients.unbind(1))
        for low in range(len(terms) - 1):  # Horner's scheme, once for each derivative
            for power in range(len(terms) - 2, low - 1, -1):
                terms[power] = terms[power] + offset * terms[power + 1]
        return Path(torch.stack([term * rate**power for power, term in enumerate(terms)], 1), self.shared)


@dataclass(frozen=True)
class Term:
    """dy = field(t, y, *inputs)·dt, on packed states, where the inputs are the values of the paths at t."""

    field: Callable[..., Tensor]
    time_dtype: torch.dtype
    time_shape: tuple[int, ...] = ()
    """Of the t that the field gets: () for one number, or [rows, 1, ...]."""
    paths: tuple[Path, ...] = ()
    event: Callable[..., Tensor] | None = None
    """Takes the field's arguments. Its value, for each row or for all, is positive until the event."""

    def __call__(self, y: Tensor, t: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        """The slope, and any event's value, as one function for the compiler.

        `rest` holds the inputs and then, with an event, the time for that. The field's time may have been
        moved off a stop by a rounding error, and the event's has not.
        """
        if self.event is None:
            return (self.field(t, y, *rest),)
        return self.field(t, y, *rest[:-1]), self.event(rest[-1], y, *rest[:-1])

    def time(self, times: np.ndarray, device: torch.device) -> Tensor:
        """One time, or one for each row, as the field gets it."""
        if len(times) == 1:
            return torch.full(self.time_shape, times[0], dtype=self.time_dtype, device=device)
        return torch.tensor(times, dtype=self.time_dtype, device=device).view(self.time_shape)
