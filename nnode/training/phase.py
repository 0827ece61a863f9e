"""One optimiser running on one stage: its steps, its recovery from failures and its best weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw
from nnode.errors import SolverError, TrainingError, counted
from nnode.training import schedule
from nnode.training.compiled_adam import compiled_adam
from nnode.training.lbfgs import LBFGS
from nnode.training.levenberg import LevenbergMarquardt
from nnode.training.objective import Objective
from nnode.training.optimizer import SGD, Adam, AdamW, Optimizer
from nnode.training.plan import Phase
from nnode.training.processes import Processes
from nnode.training.record import PhaseState
from nnode.training.weights import FlatWeights

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adam": Adam,
    "adamw": AdamW,
    "lbfgs": LBFGS,
    "lm": LevenbergMarquardt,
}
MAX_BACKOFFS = 10
"""Each failed step halves the learning rate. If a thousandth of it still fails, the rate is not the cause."""
RECOVERY = 0.05
"""The part of one halving that each successful step undoes."""
BLOW_UP = 1e4
"""A phase has diverged if its last loss is this many times its first."""
LARGE_MODEL, LARGE_BACKUP_EVERY = 250_000, 10
"""With more weights than this, a copy to fall back on is a real part of a step, so it is made less often."""
MAX_STEPS_AT_ONCE = 64
"""In compiled code, which a signal does not interrupt."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode without gradients, and give each submodule its own mode back afterwards.

    This is not `inference_mode`, under which the residual of a PDE could not be differentiated.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


class PhaseRunner:
    """Runs one `Phase`: call `step` and `validate` until it is `over`, then `finish` and `weights.release`.

    Args:
        model: The module that holds the stage's parameters.
        phase: The stage, the optimiser and the number of steps.
        train: The final `train.*` settings.
        processes: The processes that train together.
    """

    def __init__(self, model: nn.Module, phase: Phase, train: Train, processes: Processes) -> None:
        self.model, self.phase, self.train, self.processes = model, phase, train, processes
        self.state = PhaseState()
        self.weights = FlatWeights(phase.stage.parameters())
        first_order = not phase.optimizer.second_order
        autocast = train.mixed_precision and first_order
        fuses = first_order and not autocast and train.executor == "auto"
        self.objective = Objective(phase.stage, self.weights, processes, autocast, fuses)
        self.optimizer = OPTIMIZERS[phase.optimizer.name](self.objective, train)
        self.lr = 0.0
        # A forward pass changes running statistics too, so a failed one must be undone in them as well.
        normalisers = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self.live = [self.weights.values, *(buffer for module in normalisers for buffer in module.buffers())]
        # Copies of `live`: the latest with a finite loss, the best so far, and room for a temporary one.
        self.last_good, self.best, self.spare = ([tensor.clone() for tensor in self.live] for _ in range(3))
        large = first_order and len(self.weights.values) > LARGE_MODEL
        self.backup_every = LARGE_BACKUP_EVERY if large else 1
        self.average = self.weights.values.clone() if train.average and first_order else None
        self.compiled = None if normalisers else compiled_adam(self.optimizer)

    def tensors(self) -> dict[str, Tensor]:
        """Return what a checkpoint needs beside the model and `state`."""
        tensors = {f"optimizer.{name}": tensor for name, tensor in self.optimizer.state.items()}
        tensors |= {f"safe.{index}": tensor for index, tensor in enumerate(self.last_good)}
        tensors |= {f"best.{index}": tensor for index, tensor in enumerate(self.best)}
        return tensors if self.average is None else tensors | {"average": self.average}

    def restore(self, state: PhaseState, tensors: dict[str, Tensor]) -> None:
        """Go on from a checkpoint's `state`, and from what `tensors` returned then."""
        self.state = state
        for name, tensor in self.tensors().items():
            tensor.resize_(tensors[name].shape).copy_(tensors[name])

    def step(self, draw: Draw) -> bool:
        """Take one step. After a failure, go back to the last weights that worked and return False."""
        state, phase = self.state, self.phase
        self.objective.draw(draw)
        self.lr = self._rate(state.step)
        if backs_up := state.step % self.backup_every == 0 or state.backoffs > 0:
            _copy(self.live, self.spare)
        value = self.optimizer.step(self.lr)
        state.step += 1
        if value == math.inf:
            _copy(self.last_good, self.live)
            state.backoffs += 1
            return False
        if backs_up:
            self.last_good, self.spare = self.spare, self.last_good
        state.backoffs = max(state.backoffs - RECOVERY, 0.0)
        if self.average is not None:
            self.average.lerp_(self.weights.values, self._averaging_weight(state.step))
        self._count_losses([value])
        if state.step == phase.steps and not (phase.optimizer.second_order or state.validated):
            # No later step or validation will try this last update.
            with evaluating(self.model):
                if self.objective.value() == math.inf:
                    _copy(self.last_good, self.live)
        return True

    def compiled_steps(self, draw: Draw, most: int) -> int:
        """Take up to `most` steps from `draw.step` on in compiled code, and return how many that were.

        A step that fails, those that recover from it, and the phase's last are left to `step`.
        """
        state = self.state
        steps = range(state.step, min(state.step + min(most, MAX_STEPS_AT_ONCE), self.phase.steps - 1))
        if self.compiled is None or state.backoffs or not steps:
            return 0
        rates = [self._rate(step) for step in steps]
        shares = [] if self.average is None else [self._averaging_weight(step + 1) for step in steps]
        losses = self.compiled.run(draw, rates, self.last_good[0], self.average, shares)
        if losses is None:
            self.compiled = None
        if not losses:
            return 0
        state.step += len(losses)
        self.lr = rates[len(losses) - 1]
        self._count_losses(losses)
        return len(losses)

    def _rate(self, step: int) -> float:
        train, phase = self.train, self.phase
        peak = (phase.optimizer.lr or train.lr) * 0.5**self.state.backoffs
        return peak * schedule.factor(train.schedule, train.warmup, step, phase.steps)

    def _averaging_weight(self, steps_taken: int) -> float:
        """Return the share of the newest weights in the update of their exponential moving average.

        It is 1 − `train.average`, but larger in the first steps, so that the initial weights are forgotten.
        """
        return max(1 - self.train.average, 9 / (9 + steps_taken))

    def _count_losses(self, losses: list[float]) -> None:
        state = self.state
        state.first_loss = losses[0] if state.first_loss is None else state.first_loss
        state.last_loss = losses[-1]
        state.sums["steps"] = state.sums.get("steps", 0) + len(losses)
        state.sums["train/loss"] = state.sums.get("train/loss", 0) + sum(losses)

    def scalars(self) -> dict[str, float]:
        """Return the log entry: means since the last call, and the latest step's other numbers."""
        sums, self.state.sums = self.state.sums, {}
        steps = sums.pop("steps", 0)
        if not steps:
            return {}
        scalars = {name: total / steps for name, total in sums.items()}
        scalars |= {f"train/{name}": term.item() for name, term in self.objective.terms.items()}
        scalars["train/gradient_norm"] = self.objective.gradient_norm
        if not self.phase.optimizer.second_order:
            scalars["train/learning_rate"] = self.lr
        return {name: value for name, value in scalars.items() if math.isfinite(value)}

    def validate(self) -> dict[str, float]:
        """Score the weights, or their average, and keep them if they are the best. Return the log entry.

        If the stage gives no validation loss, the training loss chooses the best weights instead. Those are
        then used only if the phase diverges.
        """
        state = self.state
        _copy(self.live, self.spare)
        if self.average is not None:
            self.weights.values.copy_(self.average)
        try:
            with evaluating(self.model):
                scores = {name: float(score) for name, score in self.phase.stage.validate().items()}
        except SolverError:
            scores = {"loss": math.inf}
        state.validated = state.validated or "loss" in scores
        loss = scores.get("loss", state.first_loss if state.best is None else state.last_loss)
        (loss,) = self.processes.broadcast([math.nan if loss is None else loss])
        if math.isfinite(loss) and (state.best is None or loss < state.best):
            state.best, state.since_best, state.best_step = loss, 0, state.step
            # A training loss is that of the weights before the step.
            _copy(self.live if state.validated else self.last_good, self.best)
        elif state.validated and state.best is not None:
            state.since_best += 1
        _copy(self.spare, self.live)
        return {f"validation/{name}": score for name, score in scores.items() if math.isfinite(score)}

    @property
    def keeps_failing(self) -> bool:
        """Whether steps fail at any learning rate."""
        return self.state.backoffs > MAX_BACKOFFS

    @property
    def converged(self) -> bool:
        """Whether the stage says that it needs no more steps."""
        state = self.state
        return self.phase.stage.converged(
            state.best if state.validated and state.best is not None else math.inf
        )

    @property
    def over(self) -> bool:
        """Whether the phase has taken its last step, for any reason."""
        return (
            self.keeps_failing
            or self.state.step >= self.phase.steps
            or 0 < self.train.patience <= self.state.since_best
            or self.converged
        )

    def early_stop(self) -> str:
        """Return a clause that says why a phase that is `over` skipped steps, or "" if it took them all."""
        if self.state.step >= self.phase.steps:
            return ""
        if self.converged:
            return "the fit converged"
        if self.keeps_failing:
            return "its steps kept failing"
        wait = counted(self.train.patience, "validation")
        return f"the validation loss did not improve in {wait} (train.patience)"

    def finish(self) -> None:
        """Leave the best weights in the model, and raise a `TrainingError` if the phase diverged."""
        state, cause = self.state, self.divergence()
        if cause or (state.validated and state.best is not None):
            _copy(self.best, self.live)
        elif self.average is not None:
            self.weights.values.copy_(self.average)
        if cause:
            if state.first_loss is None:
                advice = "No step succeeded, so check the data, the loss and the initial values."
            else:
                advice = "Lower train.lr or set train.clip."
            raise TrainingError(
                f"Training diverged at step {state.step} of {self.phase.stage.name}. {cause} {advice}"
            )

    def divergence(self) -> str:
        """Return a sentence that says why the phase counts as diverged, or "" if it does not."""
        first, last = self.state.first_loss, self.state.last_loss
        if self.converged:
            return ""
        if self.keeps_failing or first is None or last is None:
            return self.objective.cause or "The loss is not finite."
        if last > BLOW_UP * max(abs(first), 1.0):
            return f"The loss grew from {first:.3g} to {last:.3g}."
        return ""


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
