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
    """The sums of the `Stats` of several solves, and the sets of their executors and reasons."""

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
    """What one solve of so many samples cost, and where it ran."""

    def __init__(self, samples: int) -> None:
        self.executor = "torch"
        self.reason: str | None = None
        """What kept the field off the fused executor."""
        self.evaluations = 0
        """Of the field, for the slowest sample."""
        self.backward_evaluations = 0
        """Pullbacks through the field, and evaluations repeated for them."""
        self.scratch_bytes = 0
        """What the fused executor held beside torch's tensors, its tape included."""
        self.rows: np.ndarray | None = None
        """The step size controller's records."""
        self._samples, self._tallies = samples, _tallies.get()

    def _by_sample(self, name: str) -> Tensor:
        counts = 0 if self.rows is None else self.rows[name]
        return torch.tensor(np.broadcast_to(counts, self._samples))

    @property
    def accepted(self) -> Tensor:
        """[samples]: the steps that each took."""
        return self._by_sample("accepted")

    @property
    def rejected(self) -> Tensor:
        """[samples]: the steps that each tried and did not take."""
        return self._by_sample("rejected")

    @property
    def stiff(self) -> Tensor:
        """For each sample, whether stability held its steps back, so that method="stiff" may be faster."""
        return self._by_sample("stiff").bool()

    def finish(self) -> None:
        """Add the forward pass to the tallies."""
        for counts in self._tallies:
            counts.solves += 1
            counts.evaluations += self.evaluations
            counts.scratch_bytes += self.scratch_bytes
            counts.executors.add(self.executor)
            if self.reason:
                counts.reasons.add(self.reason)
            if self.rows is not None:
                counts.steps += int(self.rows["accepted"].max())
                counts.rejected += int(self.rows["rejected"].max())
                counts.stiff |= bool(self.rows["stiff"].any())

    def count_backward(self, evaluations: int) -> None:
        """Add the work of a backward pass, here and to the tallies."""
        for counts in (self, *self._tallies):
            counts.backward_evaluations += evaluations  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        names = ("executor", "reason", "evaluations", "backward_evaluations")
        return f"Stats({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
