"""One phase in progress: its steps, its recovery from failures and its best weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw
from nnode.errors import SolverError, TrainingError
from nnode.training import schedule
from nnode.training.lbfgs import LBFGS
from nnode.training.levenberg import LevenbergMarquardt
from nnode.training.objective import Objective
from nnode.training.optimizer import SGD, Adam, AdamW, Optimizer
from nnode.training.plan import Phase
from nnode.training.processes import Processes
from nnode.training.record import Position
from nnode.training.weights import FlatWeights

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adam": Adam,
    "adamw": AdamW,
    "lbfgs": LBFGS,
    "lm": LevenbergMarquardt,
}
MAX_TROUBLE = 10
RECOVERY = 0.05
BLOW_UP = 1e4
LARGE, LARGE_KEEP_EVERY = 250_000, 10
"""With more weights than this, a copy to fall back on is a real part of a step, so it is made less often."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Not `inference_mode`, under which a residual cannot be differentiated."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


class Descent:
    def __init__(self, model: nn.Module, phase: Phase, train: Train, processes: Processes) -> None:
        self.model, self.phase, self.train, self.processes = model, phase, train, processes
        self.position = Position()
        self.weights = FlatWeights(phase.stage.parameters())
        first_order = not phase.link.second_order
        autocast = train.mixed_precision and first_order
        fuses = first_order and not autocast and train.executor == "auto"
        self.objective = Objective(phase.stage, self.weights, processes, autocast, fuses)
        self.optimizer = OPTIMIZERS[phase.link.name](self.objective, train)
        self.lr = 0.0
        # A forward pass changes these too, so a failed one must be undone in them as well.
        normalisers = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self.live = [self.weights.values, *(buffer for module in normalisers for buffer in module.buffers())]
        self.safe, self.before, self.best = ([tensor.clone() for tensor in self.live] for _ in range(3))
        self.keep_every = LARGE_KEEP_EVERY if first_order and len(self.weights.values) > LARGE else 1
        self.average = self.weights.values.clone() if train.average and first_order else None

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint needs beside the model and `position`."""
        tensors = {f"optimizer.{name}": tensor for name, tensor in self.optimizer.state.items()}
        tensors |= {f"safe.{index}": tensor for index, tensor in enumerate(self.safe)}
        tensors |= {f"best.{index}": tensor for index, tensor in enumerate(self.best)}
        return tensors if self.average is None else tensors | {"average": self.average}

    def restore(self, position: Position, tensors: dict[str, Tensor]) -> None:
        self.position = position
        for name, tensor in self.tensors().items():
            tensor.resize_(tensors[name].shape).copy_(tensors[name])

    def step(self, draw: Draw) -> bool:
        """Take one step. After a failure, go back to the last weights that worked and return False."""
        position, train, link = self.position, self.train, self.phase.link
        self.objective.draw(draw)
        rate = (link.lr or train.lr) * self.phase.stage.lr_scale * 0.5**position.trouble
        self.lr = rate * schedule.factor(train.schedule, train.warmup, position.step, self.phase.steps)
        if keeps := position.step % self.keep_every == 0 or position.trouble > 0:
            _copy(self.live, self.before)
        value = self.optimizer.step(self.lr)
        position.step += 1
        if value == math.inf:
            _copy(self.safe, self.live)
            position.trouble += 1
            return False
        if keeps:
            self.safe, self.before = self.before, self.safe
        position.trouble = max(position.trouble - RECOVERY, 0.0)
        if self.average is not None:
            # The average starts short, so that it forgets the initial weights.
            self.average.lerp_(self.weights.values, max(1 - train.average, 9 / (9 + position.step)))
        if position.first_loss is None:
            position.first_loss = value
        position.last_loss = value
        position.sums["steps"] = position.sums.get("steps", 0) + 1
        position.sums["train/loss"] = position.sums.get("train/loss", 0) + value
        if position.step == self.phase.steps and not (link.second_order or position.selects):
            # No later step or validation will try this last update.
            with evaluating(self.model):
                if self.objective.value() == math.inf:
                    _copy(self.safe, self.live)
        return True

    def scalars(self) -> dict[str, float]:
        """Means since the last call, and the latest step's other numbers."""
        sums, self.position.sums = self.position.sums, {}
        steps = sums.pop("steps", 0)
        if not steps:
            return {}
        scalars = {name: total / steps for name, total in sums.items()}
        scalars |= {f"train/{name}": term.item() for name, term in self.objective.terms.items()}
        scalars["train/gradient_norm"] = self.objective.gradient_norm
        if not self.phase.link.second_order:
            scalars["train/learning_rate"] = self.lr
        return {name: value for name, value in scalars.items() if math.isfinite(value)}

    def validate(self) -> dict[str, float]:
        """Score the weights, or their average, and keep them if they are the best so far."""
        position = self.position
        _copy(self.live, self.before)
        if self.average is not None:
            self.weights.values.copy_(self.average)
        try:
            with evaluating(self.model):
                scores = {name: float(score) for name, score in self.phase.stage.validate().items()}
        except SolverError:
            scores = {"loss": math.inf}
        position.selects = position.selects or "loss" in scores
        loss = scores.get("loss", position.first_loss if position.best is None else position.last_loss)
        (loss,) = self.processes.leaders([math.nan if loss is None else loss])
        if math.isfinite(loss) and (position.best is None or loss < position.best):
            position.best, position.stale, position.best_step = loss, 0, position.step
            _copy(self.live if position.selects else self.safe, self.best)
        elif position.selects and position.best is not None:
            position.stale += 1
        _copy(self.before, self.live)
        return {f"validation/{name}": score for name, score in scores.items() if math.isfinite(score)}

    @property
    def lost(self) -> bool:
        return self.position.trouble > MAX_TROUBLE

    @property
    def arrived(self) -> bool:
        best = self.position.best
        return self.position.selects and best is not None and best <= self.phase.stage.goal

    @property
    def over(self) -> bool:
        return (
            self.lost
            or self.position.step >= self.phase.steps
            or 0 < self.train.patience <= self.position.stale
            or self.arrived
        )

    def finish(self) -> None:
        """Leave the best weights in the model, and raise if the phase diverged."""
        position, cause = self.position, self.divergence()
        if cause or (position.selects and position.best is not None):
            _copy(self.best, self.live)
        elif self.average is not None:
            self.weights.values.copy_(self.average)
        if cause:
            if position.first_loss is None:
                advice = "No step succeeded, so check the data, the loss and the initial values."
            else:
                advice = "Lower train.lr or set train.clip."
            raise TrainingError(
                f"Training diverged at step {position.step} of {self.phase.stage.name}. {cause} {advice}"
            )

    def divergence(self) -> str:
        """Why the phase counts as diverged, or nothing."""
        first, last = self.position.first_loss, self.position.last_loss
        if self.arrived:
            return ""
        if self.lost or first is None or last is None:
            return self.objective.cause or "The loss is not finite."
        if last > BLOW_UP * max(abs(first), 1.0):
            return f"The loss grew from {first:.3g} to {last:.3g}."
        return ""


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
