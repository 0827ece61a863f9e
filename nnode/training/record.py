"""What training has done so far, in a form that JSON holds."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from nnode.ode import Tally


@dataclass(frozen=True)
class Progress:
    """What a callback receives, a few hundred times in a run."""

    step: int
    """Steps taken so far."""
    steps: int
    """Steps planned in all."""
    stage: str
    scalars: dict[str, float]
    """As in TensorBoard: `train/loss`, `validation/loss` where there was a validation, and so on."""
    model: nn.Module


@dataclass
class Record:
    """The whole run."""

    lengths: list[int]
    """The planned steps of each phase."""
    phase: int = 0
    steps: int = 0
    skipped: int = 0
    """Steps lost to a non-finite loss or a failed solve."""
    fused: bool = False
    """Whether the network's own steps, apart from any solve, ran on the fused kernels."""
    improved: bool = False
    """False if every phase went back to the weights that it began with."""
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    """Each entry has `step`, and the scalars that were logged there."""
    solver: dict[str, Any] = field(default_factory=dict)
    """Totals over the training steps, if they solved anything."""

    @property
    def executor(self) -> str:
        fused = self.solver["executors"] == ["fused"] if self.solver else self.fused
        return "fused" if fused else "torch"

    def count_solves(self, counts: "Tally") -> None:
        solver = self.solver
        for name in ("solves", "evaluations", "backward_evaluations", "steps", "rejected"):
            solver[name] = solver.get(name, 0) + int(getattr(counts, name))
        for name in ("executors", "reasons"):
            solver[name] = sorted({*solver.get(name, []), *filter(None, getattr(counts, name))})
        solver["stiff"] = solver.get("stiff", False) or bool(counts.stiff)


@dataclass
class Position:
    """The current phase."""

    step: int = 0
    best: float | None = None
    best_step: int = 0
    selects: bool = False
    """Whether `best` is a validation loss. If not, it is a training loss, used only after a failure."""
    stale: int = 0
    trouble: float = 0.0
    """Recent failures. Each halves the learning rate, and good steps wear it off."""
    first_loss: float | None = None
    last_loss: float | None = None
    sums: dict[str, float] = field(default_factory=dict)
    """Totals since the last log entry."""
