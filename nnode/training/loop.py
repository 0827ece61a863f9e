"""The training loop: phases in order, with logging, validation and checkpoints between steps."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw
from nnode.errors import ConfigError, TrainingError
from nnode.ode import tally
from nnode.training.descent import Descent, evaluating
from nnode.training.plan import Phase, apportion
from nnode.training.processes import Processes
from nnode.training.record import Position, Progress, Record

log = logging.getLogger(__name__)

LOG_ENTRIES = 200
VALIDATIONS = 20
CHECKPOINT_SECONDS = 30
STIFF = "The field turned stiff, which makes explicit steps tiny. Try model.solver.method: stiff."


@dataclass(frozen=True)
class Snapshot:
    """Everything that decides the rest of training."""

    state: dict[str, Any]
    tensors: dict[str, Tensor]

    def part(self, name: str) -> dict[str, Tensor]:
        prefix = f"{name}/"
        return {
            key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)
        }


class Loop:
    def __init__(
        self,
        model: nn.Module,
        phases: list[Phase],
        train: Train,
        seed: int,
        processes: Processes,
        scratch: Callable[[], dict[str, Tensor]] = dict,
    ) -> None:
        self.model, self.phases, self.train, self.seed = model, phases, train, seed
        self.processes, self.scratch = processes, scratch
        self.record = Record([phase.steps for phase in phases])
        self.observers: Sequence[Callable[[Progress], object]] = ()
        self.save: Callable[[Snapshot], None] | None = None
        self.interruption: BaseException | None = None
        """Set by a signal handler. It is raised after the step in progress and a checkpoint."""
        self._resumed: tuple[Position, dict[str, Tensor]] | None = None
        self._saved_at = time.monotonic()

    def restore(self, snapshot: Snapshot) -> None:
        """Go on from `snapshot`. Steps planned beyond its own go to the phases that it had not finished."""
        planned = sum(self.record.lengths)
        self.record = record = Record(**snapshot.state["record"])
        position = Position(**snapshot.state["position"])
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
            position.stale = 0
        self.phases = [
            replace(phase, steps=steps) for phase, steps in zip(self.phases, record.lengths, strict=True)
        ]
        self.model.load_state_dict(snapshot.part("model"))
        device = next(self.model.parameters()).device
        self.scratch().update({name: tensor.to(device) for name, tensor in snapshot.part("scratch").items()})
        torch.set_rng_state(snapshot.tensors["random/cpu"])
        if device.type == "cuda" and "random/cuda" in snapshot.tensors:
            torch.cuda.set_rng_state(snapshot.tensors["random/cuda"], device)
        self._resumed = position, snapshot.part("descent")

    def run(self) -> None:
        """Train to the end. Whether or not that succeeds, the model is left with the best weights."""
        self._clock = time.perf_counter() - self.record.seconds
        if self.record.solver.get("stiff"):
            log.warning(STIFF)
        try:
            with torch.enable_grad():
                for index in range(self.record.phase, len(self.phases)):
                    self.record.phase = index
                    self._run_phase(self.phases[index])
        finally:
            self.record.seconds = time.perf_counter() - self._clock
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
        siblings = [other for other in self.phases if other.number == phase.number]
        earlier = [other for other in self.phases[: self.record.phase] if other.number == phase.number]
        if not earlier and not self._resumed:
            with torch.no_grad():
                phase.stage.begin()
        descent = Descent(self.model, phase, self.train, self.processes)
        draw = Draw(
            seed=self.seed,
            stage=phase.number,
            steps=sum(other.steps for other in siblings),
            batch_size=None
            if phase.link.second_order or self.train.batch_size == "all"
            else self.train.batch_size,
            second_order=phase.link.second_order,
            replacement=self.train.sampling == "replacement",
            rank=self.processes.rank,
            processes=self.processes.count,
        )
        try:
            if self._resumed:
                descent.restore(*self._resumed)
                self._resumed = None
            else:
                descent.validate()
            self._descend(descent, draw, sum(other.steps for other in earlier))
            self.record.improved |= (
                descent.position.best_step > 0 or descent.arrived or not descent.position.selects
            )
            self.record.improved |= phase.stage.starts_fitted
            descent.finish()
        except TrainingError as error:
            if not phase.stage.may_fail:
                raise
            log.info(str(error))
        finally:
            descent.weights.release()
        if len(earlier) + 1 == len(siblings):
            with evaluating(self.model):
                phase.stage.end()

    def _descend(self, descent: Descent, draw: Draw, offset: int) -> None:
        position, record, length = descent.position, self.record, descent.phase.steps
        log_every = max(length // max(LOG_ENTRIES // len(self.phases), VALIDATIONS), 1)
        validate_every = self._validation_period(descent.phase)
        while not descent.over:
            waits = [
                length - position.step,
                *(period - position.step % period for period in (log_every, validate_every)),
            ]
            if period := self.train.checkpoint_every:
                waits.append(period - record.steps % period)
            with tally() as counts:
                for _ in range(min(waits)):
                    draw.step, draw.weight = offset + position.step, 1.0
                    record.skipped += not descent.step(draw)
                    record.steps += 1
                    if descent.lost or self.interruption:
                        break
            record.fused |= descent.objective.fused
            if counts.solves:
                # An attempt that is allowed to fail says nothing about the model that is kept.
                counts.stiff = counts.stiff and not descent.phase.stage.may_fail
                if counts.stiff and not record.solver.get("stiff"):
                    log.warning(STIFF)
                record.count_solves(counts)
                for name in ("evaluations", "backward_evaluations", "steps", "rejected"):
                    position.sums[f"solver/{name}"] = position.sums.get(f"solver/{name}", 0) + int(
                        getattr(counts, name)
                    )
            if descent.lost:
                break
            validates = position.step % validate_every == 0 or position.step == length
            if validates or position.step % log_every == 0:
                self._log(descent.scalars() | (descent.validate() if validates else {}), descent.phase)
                if self.train.callbacks and descent.objective.fusing:
                    descent.objective.fusing.refresh()
            if self._checkpoint_due():
                self._checkpoint(descent)
            if self.interruption:
                raise self.interruption
        # The last checkpoint precedes the return to the best weights, so training can go on from it.
        if record.phase == len(self.phases) - 1:
            self._checkpoint(descent)

    def _validation_period(self, phase: Phase) -> int:
        if phase.link.second_order and not all(link.second_order for link in self.train.chain):
            return max(phase.steps // VALIDATIONS, 1)
        return self.train.validate_every or max(
            phase.steps // VALIDATIONS, 1 if phase.link.second_order else 5
        )

    def _log(self, scalars: dict[str, float], phase: Phase) -> None:
        if len(self.phases) > 1:
            scalars["train/stage"] = phase.number
        self.record.history.append({"step": self.record.steps, **scalars})
        progress = Progress(
            self.record.steps, sum(self.record.lengths), phase.stage.name, scalars, self.model
        )
        for observer in self.observers:
            observer(progress)

    def _checkpoint_due(self) -> bool:
        if self.interruption:
            return True
        if self.train.checkpoint_every:
            return self.record.steps % self.train.checkpoint_every == 0
        return time.monotonic() - self._saved_at > CHECKPOINT_SECONDS

    def _checkpoint(self, descent: Descent) -> None:
        # After a divergence, the checkpoint before it is the one to go on from with a lower rate.
        if self.save is None or (descent.divergence() and not descent.phase.stage.may_fail):
            return
        self.record.seconds = time.perf_counter() - self._clock
        random = {"cpu": torch.get_rng_state()}
        if descent.weights.values.is_cuda:
            random["cuda"] = torch.cuda.get_rng_state(descent.weights.values.device)
        parts = {
            "model": self.model.state_dict(),
            "scratch": self.scratch(),
            "descent": descent.tensors(),
            "random": random,
        }
        tensors = {
            f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()
        }
        self.save(Snapshot({"record": vars(self.record), "position": asdict(descent.position)}, tensors))
        self._saved_at = time.monotonic()
