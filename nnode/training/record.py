"""What training has done so far, in a form that JSON holds.

A phase is one optimiser running on one stage of the task.
"""

from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

from torch import nn

if TYPE_CHECKING:
    from nnode.ode import Tally

STORED_NAMES = {"validated": "selects", "since_best": "stale", "backoffs": "trouble"}
"""The fields of `PhaseState` that have another name in a checkpoint, where format 1 fixed them."""


@dataclass(frozen=True)
class Progress:
    """What a callback receives at each log entry, a few hundred times in a run.

    Attributes:
        step: The steps taken so far.
        steps: Those and the steps still planned. It falls when a stage ends early.
        stage: The name of the current stage.
        scalars: As in TensorBoard: `train/loss`, `validation/loss` if there was a validation, and so on.
        model: The module in training.
    """

    step: int
    steps: int
    stage: str
    scalars: dict[str, float]
    model: nn.Module


@dataclass
class Record:
    """What training has done, over all phases. `Trainer.fit` returns it."""

    lengths: list[int]
    """The planned steps of each phase."""
    phase: int = 0
    """The index of the current phase."""
    steps: int = 0
    """The steps taken."""
    skipped: int = 0
    """Steps lost to a non-finite loss or a failed solve."""
    fused: bool = False
    """Whether the network's own steps, apart from any solve, ran on the fused kernels."""
    improved: bool = False
    """False if every phase went back to the weights that it began with, and no stage was optional."""
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    """Each entry has `step`, and the scalars that were logged there."""
    solver: dict[str, Any] = field(default_factory=dict)
    """The ODE solver's counts, as in `nnode.ode.Tally`, summed over training. Empty if nothing was solved."""
    early_stops: list[str] = field(default_factory=list)
    """For each phase that ended before its last planned step, the reason."""

    @property
    def executor(self) -> str:
        """`fused` if every solve, or without solves the network, ran as compiled code; else `torch`."""
        fused = self.solver["executors"] == ["fused"] if self.solver else self.fused
        return "fused" if fused else "torch"

    def count_solves(self, counts: Tally) -> None:
        """Add the solver's counts over some steps to the totals in `solver`."""
        solver = self.solver
        for name in ("solves", "evaluations", "backward_evaluations", "steps", "rejected"):
            solver[name] = solver.get(name, 0) + int(getattr(counts, name))
        for name in ("executors", "reasons"):
            solver[name] = sorted({*solver.get(name, []), *filter(None, getattr(counts, name))})
        solver["stiff"] = solver.get("stiff", False) or bool(counts.stiff)


@dataclass
class PhaseState:
    """How far the current phase has come."""

    step: int = 0
    """The steps taken in this phase."""
    best: float | None = None
    """The least loss so far, at `best_step`."""
    best_step: int = 0
    validated: bool = False
    """Whether `best` is a validation loss. If not, it is a training loss, whose weights the phase returns
    to only if it keeps failing."""
    since_best: int = 0
    """Validations without improvement, for early stopping."""
    backoffs: float = 0.0
    """The learning rate is scaled by 2^−backoffs. A failed step adds 1, and a good one takes some off."""
    first_loss: float | None = None
    last_loss: float | None = None
    """The training losses of the phase's first and latest steps."""
    sums: dict[str, float] = field(default_factory=dict)
    """By tag, the sums of the scalars that the next log entry averages, and under "steps" their count."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields under the names that a checkpoint gives them."""
        return {STORED_NAMES.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read what `to_json` returned."""
        return cls(**{one.name: stored[STORED_NAMES.get(one.name, one.name)] for one in fields(cls)})
