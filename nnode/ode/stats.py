"""What solves cost, one at a time and added up."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass
class Tally:
    solves: int = 0
    evaluations: int = 0
    backward_evaluations: int = 0
    steps: int = 0
    rejected: int = 0
    """Like `steps`, those of each solve's slowest sample."""
    executors: set[str] = field(default_factory=set)
    reasons: set[str] = field(default_factory=set)
    stiff: bool = False
    scratch_bytes: int = 0


_tallies: ContextVar[tuple[Tally, ...]] = ContextVar("tallies", default=())


@contextmanager
def tally() -> Iterator[Tally]:
    """Adds up the solves that this thread starts within the block, and their gradients whenever taken."""
    counts = Tally()
    token = _tallies.set((*_tallies.get(), counts))
    try:
        yield counts
    finally:
        _tallies.reset(token)


class Stats:
    def __init__(self, rows: int) -> None:
        self.executor = "torch"
        self.reason: str | None = None
        """What kept the field off the fused executor."""
        self.evaluations = 0
        """Of the field, for the slowest sample."""
        self.backward_evaluations = 0
        """Pullbacks through the field, and evaluations repeated for them."""
        self.scratch_bytes = 0
        """What the fused executor held beside torch's tensors, its tape included."""
        self.clocks: np.ndarray | None = None
        self._rows, self._tallies = rows, _tallies.get()

    def _by_sample(self, name: str) -> Tensor:
        counts = 0 if self.clocks is None else self.clocks[name]
        return torch.tensor(np.broadcast_to(counts, self._rows))

    @property
    def accepted(self) -> Tensor:
        return self._by_sample("accepted")

    @property
    def rejected(self) -> Tensor:
        return self._by_sample("rejected")

    @property
    def stiff(self) -> Tensor:
        """For each sample, whether stability held its steps back, so that method="stiff" may be faster."""
        return self._by_sample("stiff").bool()

    def finish(self) -> None:
        for counts in self._tallies:
            counts.solves += 1
            counts.evaluations += self.evaluations
            counts.scratch_bytes += self.scratch_bytes
            counts.executors.add(self.executor)
            if self.reason:
                counts.reasons.add(self.reason)
            if self.clocks is not None:
                counts.steps += int(self.clocks["accepted"].max())
                counts.rejected += int(self.clocks["rejected"].max())
                counts.stiff |= bool(self.clocks["stiff"].any())

    def count_backward(self, evaluations: int) -> None:
        for counts in (self, *self._tallies):
            counts.backward_evaluations += evaluations  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        names = ("executor", "reason", "evaluations", "backward_evaluations")
        return f"Stats({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
