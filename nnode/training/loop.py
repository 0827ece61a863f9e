"""The training loop: phases in order, with logging, validation and checkpoints between steps."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw, Task
from nnode.errors import ConfigError, TrainingError
from nnode.ode import tally
from nnode.training.phase import PhaseRunner, evaluating
from nnode.training.plan import Phase, apportion
from nnode.training.processes import Processes
from nnode.training.record import PhaseState, Progress, Record

log = logging.getLogger(__name__)

LOG_ENTRIES = 200
"""About this many in a run, which is enough for a curve."""
VALIDATIONS = 20
"""In each phase, unless `train.validate_every` is set."""
CHECKPOINT_SECONDS = 30
STIFF_WARNING = "The field turned stiff, which makes explicit steps tiny. Try model.solver.method: stiff."


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint: everything that decides the rest of training, as JSON `state` and named `tensors`."""

    state: dict[str, Any]
    tensors: dict[str, Tensor]

    def part(self, name: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `name/`, without that prefix."""
        prefix = f"{name}/"
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }


class Loop:
    """Trains a model through its phases: set `observers` and `save`, `restore` to resume, and `run`.

    Args:
        model: The module that holds the stages' parameters. If it is a `Task`, checkpoints also hold its
            further training state, `scratch`.
        phases: The phases in order, from `plan`.
        train: The final `train.*` settings, from `resolve`.
        seed: Decides the batches.
        processes: The processes that train together.

    Attributes:
        record: What training has done so far.
        observers: Functions that receive each log entry. Default: none.
        save: Stores a checkpoint. The default, None, makes none.
    """

    def __init__(
        self,
        model: nn.Module,
        phases: list[Phase],
        train: Train,
        seed: int,
        processes: Processes,
    ) -> None:
        self.model, self.phases, self.train, self.seed = model, phases, train, seed
        self.processes = processes
        self.record = Record([phase.steps for phase in phases])
        self.observers: Sequence[Callable[[Progress], object]] = ()
        self.save: Callable[[Snapshot], None] | None = None
        self.interruption: BaseException | None = None
        """Set by a signal handler. It is raised after the step in progress and a checkpoint."""
        self._resumed: tuple[PhaseState, dict[str, Tensor]] | None = None
        self._saved_at = time.monotonic()

    def restore(self, snapshot: Snapshot) -> None:
        """Go on from `snapshot`. Steps planned beyond its own go to the phases that it had not finished."""
        planned = sum(self.record.lengths)
        self.record = record = Record(**snapshot.state["record"])
        state = PhaseState.from_json(snapshot.state["position"])
        if extra := planned - sum(record.lengths):
            if extra < 0:
                raise ConfigError(
                    f"train.steps can only grow from {sum(record.lengths)} on resume.", "train.steps"
                )
            rest = record.lengths[record.phase :]
            more = apportion(extra + len(rest), [float(length) for length in rest])
            record.lengths[record.phase :] = [
                length + part - 1 for length, part in zip(rest, more, strict=True)
            ]
            state.since_best = 0
        self.phases = [
            replace(phase, steps=steps) for phase, steps in zip(self.phases, record.lengths, strict=True)
        ]
        self.model.load_state_dict(snapshot.part("model"))
        device = next(self.model.parameters()).device
        if isinstance(self.model, Task):
            self.model.load_scratch(
                {name: tensor.to(device) for name, tensor in snapshot.part("scratch").items()}
            )
        torch.set_rng_state(snapshot.tensors["random/cpu"])
        if device.type == "cuda" and "random/cuda" in snapshot.tensors:
            torch.cuda.set_rng_state(snapshot.tensors["random/cuda"], device)
        self._resumed = state, snapshot.part("descent")

    def run(self) -> None:
        """Train to the end. Whether or not that succeeds, the model is left with the best weights."""
        self._started_at = time.perf_counter() - self.record.seconds
        if self.record.solver.get("stiff"):
            log.warning(STIFF_WARNING)
        try:
            with torch.enable_grad():
                for index in range(self.record.phase, len(self.phases)):
                    self.record.phase = index
                    self._run_phase(self.phases[index])
        finally:
            self.record.seconds = time.perf_counter() - self._started_at
        if self.record.skipped:
            log.warning(
                f"{self.record.skipped} steps were skipped after a non-finite loss or a failed solve."
            )
        if not self.record.improved:
            log.warning(
                "The validation loss never fell, so the model has its initial weights. "
                "Check the data, or lower train.lr."
            )

    def _run_phase(self, phase: Phase) -> None:
        """Run one phase, with the stage's `begin` before its first phase and `end` after its last."""
        siblings = [other for other in self.phases if other.number == phase.number]
        earlier = [other for other in self.phases[: self.record.phase] if other.number == phase.number]
        if not earlier and not self._resumed:
            with torch.no_grad():
                phase.stage.begin()
        runner = PhaseRunner(self.model, phase, self.train, self.processes)
        draw = Draw(
            seed=self.seed,
            stage=phase.number,
            steps=sum(other.steps for other in siblings),
            batch_size=None
            if phase.optimizer.second_order or self.train.batch_size == "all"
            else self.train.batch_size,
            second_order=phase.optimizer.second_order,
            replacement=self.train.sampling == "replacement",
            rank=self.processes.rank,
            processes=self.processes.count,
        )
        try:
            if self._resumed:
                runner.restore(*self._resumed)
                self._resumed = None
            else:
                runner.validate()
            self._take_steps(runner, draw, sum(other.steps for other in earlier))
            if reason := runner.early_stop():
                self.record.early_stops.append(reason)
            self.record.improved |= (
                runner.state.best_step > 0 or runner.converged or not runner.state.validated
            )
            self.record.improved |= phase.stage.optional
            runner.finish()
        except TrainingError as error:
            if not self._may_fail(phase):
                raise
            log.info(str(error))
        finally:
            runner.weights.release()
        if len(earlier) + 1 == len(siblings):
            with evaluating(self.model):
                phase.stage.end()

    def _may_fail(self, phase: Phase) -> bool:
        """Return whether training goes on if `phase` diverges: its stage is optional, and another follows."""
        return phase.stage.optional and phase.number < self.phases[-1].number

    def _take_steps(self, runner: PhaseRunner, draw: Draw, offset: int) -> None:
        """Run a phase to its end. `offset` counts the steps that earlier optimisers took on its stage."""
        state, record, length = runner.state, self.record, runner.phase.steps
        log_every = max(length // max(LOG_ENTRIES // len(self.phases), VALIDATIONS), 1)
        validate_every = self._validation_period(runner.phase)
        while not runner.over:
            # Steps run without a pause up to the next log entry, validation or checkpoint.
            waits = [
                length - state.step,
                *(period - state.step % period for period in (log_every, validate_every)),
            ]
            if period := self.train.checkpoint_every:
                waits.append(period - record.steps % period)
            with tally() as counts:
                pause = state.step + min(waits)
                while state.step < pause:
                    draw.step, draw.weight = offset + state.step, 1.0
                    if taken := runner.compiled_steps(draw, pause - state.step):
                        record.steps += taken
                    else:
                        record.skipped += not runner.step(draw)
                        record.steps += 1
                    if runner.keeps_failing or self.interruption or runner.converged:
                        break
            record.fused |= runner.objective.fused
            if counts.solves:
                # An attempt that is allowed to fail says nothing about the model that is kept.
                counts.stiff = counts.stiff and not self._may_fail(runner.phase)
                if counts.stiff and not record.solver.get("stiff"):
                    log.warning(STIFF_WARNING)
                record.count_solves(counts)
                for name in ("evaluations", "backward_evaluations", "steps", "rejected"):
                    state.sums[f"solver/{name}"] = state.sums.get(f"solver/{name}", 0) + int(
                        getattr(counts, name)
                    )
            if runner.keeps_failing:
                break
            validates = state.step % validate_every == 0 or state.step == length or runner.converged
            if validates or state.step % log_every == 0:
                self._log(runner.scalars() | (runner.validate() if validates else {}), runner)
                # A callback may have changed the model. Make its parameters views of the flat weight vector
                # again, and have any compiled form of the network checked against it.
                if self.train.callbacks and not runner.over:
                    runner.weights.check_unchanged(runner.phase.stage.parameters())
                    runner.weights.attach()
                if self.train.callbacks and runner.objective.fusing:
                    runner.objective.fusing.refresh()
            if self._checkpoint_due():
                self._checkpoint(runner)
            if self.interruption:
                raise self.interruption
        # The last checkpoint precedes the return to the best weights, so training can go on from it.
        if record.phase == len(self.phases) - 1:
            self._checkpoint(runner)

    def _validation_period(self, phase: Phase) -> int:
        """Return the steps between validations. In a mixed list, `validate_every` is for first-order ones."""
        if phase.optimizer.second_order and not all(spec.second_order for spec in self.train.chain):
            return max(phase.steps // VALIDATIONS, 1)
        return self.train.validate_every or max(
            phase.steps // VALIDATIONS, 1 if phase.optimizer.second_order else 5
        )

    def _log(self, scalars: dict[str, float], runner: PhaseRunner) -> None:
        """Add `scalars` to the history, and pass them to each observer."""
        record, phase = self.record, runner.phase
        if len(self.phases) > 1:
            scalars["train/stage"] = phase.number
        record.history.append({"step": record.steps, **scalars})
        left = sum(record.lengths[record.phase + 1 :]) + (
            0 if runner.over else phase.steps - runner.state.step
        )
        progress = Progress(record.steps, record.steps + left, phase.stage.name, scalars, self.model)
        for observer in self.observers:
            observer(progress)

    def _checkpoint_due(self) -> bool:
        if self.interruption:
            return True
        if self.train.checkpoint_every:
            return self.record.steps % self.train.checkpoint_every == 0
        return time.monotonic() - self._saved_at > CHECKPOINT_SECONDS

    def _checkpoint(self, runner: PhaseRunner) -> None:
        """Pass a `Snapshot` to `save`. "descent" and "position" name the optimiser's and phase's state."""
        # After a divergence, the checkpoint before it is the one to go on from with a lower rate.
        if self.save is None or (runner.divergence() and not self._may_fail(runner.phase)):
            return
        self.record.seconds = time.perf_counter() - self._started_at
        random = {"cpu": torch.get_rng_state()}
        if runner.weights.values.is_cuda:
            random["cuda"] = torch.cuda.get_rng_state(runner.weights.values.device)
        parts = {
            "model": self.model.state_dict(),
            "scratch": self.model.save_scratch() if isinstance(self.model, Task) else {},
            "descent": runner.tensors(),
            "random": random,
        }
        tensors = {
            f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()
        }
        self.save(Snapshot({"record": vars(self.record), "position": runner.state.to_json()}, tensors))
        self._saved_at = time.monotonic()
