"""One stage of multiple shooting: one attempt, at one horizon, under one penalty."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nnode.contract import Draw, Loss, Stage
from nnode.leastsq import LocalModel, StepLimit
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.shooting import Shooting

if TYPE_CHECKING:
    from nnode.tasks.dynamics.course import Course

SETTLE_EVERY, NOISE_EVERY = 20, 5
CHAOTIC_GROWTH, LOST_ERROR = 100.0, 0.05
LEAPS, MOST_RISE = (4, 2, 1.4), 3.0
LEAST_NOISE, EXACT = 1e-5, 1e-16
CALM_STEPS = 3
MOST_SLOWING = 30.0
MOST_PERSISTENCE = 30.0


@dataclass(frozen=True)
class Plan:
    attempt: int
    horizon: int
    penalty: float
    share: float = 1
    tolerance: float = 1e-2
    """The part of the objective by which it must still change, for the stage to go on."""
    first: bool = False
    opens: bool = False
    """Whether it starts its attempt."""
    competes: bool = False
    """Whether its result may be the one that is kept."""
    holds: bool = False
    """Whether it takes up the best result and tries it with the inputs held between rows."""
    last: bool = False
    """The stage that takes up the best result and fits it to every row."""

    @property
    def name(self) -> str:
        if self.last or self.holds:
            return "final fit" if self.last else "held inputs"
        return f"attempt {self.attempt + 1}, horizon {self.horizon}"


class Lesson(Stage):
    """Under Levenberg-Marquardt the nodes follow the weights. Otherwise they are settled now and then."""

    def __init__(self, course: "Course", plan: Plan) -> None:
        self.course, self.plan, self.system, self.scratch = course, plan, course.system, course.scratch
        self.name = plan.name
        self.share, self.may_fail, self.least_squares = plan.share, not plan.last, course.loss is None
        self.optimizers = "all" if plan.competes or plan.last else "first"
        # An error of the field adds up along a window, so longer ones need smaller steps.
        swings = max(min(plan.horizon, course.longest) / course.shortest, 1.0) if course.flexible else 1.0
        self.lr_scale = (0.3 if plan.last else 1.0) / min(swings, MOST_SLOWING)
        self._scored: tuple[Tensor, float] | None = None
        self._cut: tuple[int, Records, Shooting] | None = None

    @property
    def shooting(self) -> Shooting:
        horizon = self.course.horizon
        if self._cut is None or self._cut[0] != horizon:
            self._cut = horizon, *self.course.shooting(horizon, self.plan.last)
        return replace(self._cut[2], pull=self.course.pull)

    @property
    def records(self) -> Records:
        return self.course.everything if self.plan.last else self.course.train

    def parameters(self) -> list[Tensor]:
        return self.course.weights

    def begin(self) -> None:
        course, plan, scratch = self.course, self.plan, self.scratch
        scratch.pop("recent", None)
        if plan.first:
            course.prepare()
        if plan.opens:
            scratch.pop("firmness", None)
            course.open(plan)
        if plan.last or plan.holds:
            course.take_best()
            if plan.last:
                course.score_validation()
            else:
                self.system.holds.fill_(True)
            reached = course.horizon
            self._place(reached if "chaotic" in scratch else plan.horizon)
        else:
            scratch.pop("chaotic", None)
            reached = plan.horizon if plan.opens else course.horizon
            nodes = self._place(plan.horizon)
            if not plan.opens and self._lost and self.shooting.growth(nodes) > CHAOTIC_GROWTH:
                scratch["chaotic"] = torch.tensor(True)
                self._place(reached)
        if course.flexible and reached < course.horizon and self._lost:
            self._place(reached)
            self._grow()
        # Longer windows begin with errors that a few steps remove. A penalty to match flattens a network.
        if plan.opens:
            self._measure_noise()

    @property
    def _lost(self) -> bool:
        return self.shooting.variance(self.scratch["nodes"]) > LOST_ERROR

    @property
    def _growing(self) -> bool:
        return self.course.horizon < self.plan.horizon and "chaotic" not in self.scratch

    def _grow(self) -> None:
        """Move towards the planned horizon, in small leaps while the model cannot follow longer windows.

        One window that takes a wrong turn would block every step of a flexible model.
        """
        if not self._growing:
            return
        start, goal, nodes = self.course.horizon, self.plan.horizon, self.scratch["nodes"]
        allowed = max(MOST_RISE * self.shooting.variance(nodes), LOST_ERROR)
        self.course.track.follow(self.records, self.shooting, nodes)
        self.scratch.pop("recent", None)
        for horizon in sorted({min(math.ceil(start * factor), goal) for factor in LEAPS}, reverse=True):
            nodes = self._place(horizon)
            if self.shooting.variance(nodes) <= allowed:
                return

    def _place(self, horizon: int) -> Tensor:
        self.scratch["horizon"] = torch.tensor(horizon)
        shooting = self.shooting
        self.scratch["nodes"] = shooting.settle(self.course.track.nodes(self.records, shooting.windows), 5)
        return self.scratch["nodes"]

    def _measure_noise(self) -> None:
        """The penalty is a prior of unit variance on the weights, against errors of the present size.

        Errors that persist from row to row are less evidence than independent ones. A small change is passed
        over, so that the objective comes to rest.
        """
        shooting, nodes, scratch = self.shooting, self.scratch["nodes"], self.scratch
        noise = min(max(shooting.variance(nodes, failures=False) ** 0.5, LEAST_NOISE), 1)
        firmness = noise * min(shooting.persistence(nodes), MOST_PERSISTENCE) ** 0.5
        if "firmness" not in scratch or abs(firmness / float(scratch["firmness"]) - 1) > 0.05:
            self.system.noise.fill_(noise)
            scratch["firmness"] = self.system.constant(firmness)

    def _flat(self) -> Tensor:
        return torch.cat([weight.flatten() for weight in self.course.weights])

    def _nodes(self) -> Tensor:
        scratch = self.scratch
        if "follow" not in scratch:
            return scratch["nodes"]
        return scratch["nodes"] + scratch["follow"] @ (self._flat() - scratch["anchor"])

    def _forget(self) -> None:
        for name in ("follow", "move", "anchor"):
            self.scratch.pop(name, None)

    @torch.no_grad()
    def batch(self, draw: Draw) -> Tensor | None:
        """The windows of the step, or None for all."""
        scratch = self.scratch
        if "follow" in scratch:
            scratch["nodes"] = self.shooting.improved(self._nodes(), scratch["move"])[0]
            self._forget()
            if draw.step % NOISE_EVERY == 0 and self.course.flexible:
                self._measure_noise()
                self._grow()
            self._watch()
        elif draw.step and draw.step % SETTLE_EVERY == 0 and not self._resting:
            scratch["nodes"] = self.shooting.settle(scratch["nodes"], 1)
            self._measure_noise()
            self._grow()
        return None if draw.second_order else draw.rows(len(scratch["nodes"])).to(scratch["nodes"].device)

    def _watch(self) -> None:
        """Keep the objective of the latest steps."""
        value = self.loss(None).total[None]
        self.scratch["recent"] = torch.cat([self.scratch.get("recent", value[:0])[-CALM_STEPS:], value])

    @property
    def _resting(self) -> bool:
        """Whether the objective has stopped falling. The rest of the stage's steps then cost nothing."""
        recent = self.scratch.get("recent")
        if recent is None or len(recent) <= CALM_STEPS or self._growing:
            return False
        # While the damping is being lowered, small steps grow.
        falls = recent.diff().abs()
        return bool(
            falls[-1] <= falls[-2] + EXACT and falls.sum() <= self.plan.tolerance * recent[-1] + EXACT
        )

    @property
    def _penalty(self) -> float:
        return float(self.scratch["best/penalty"]) if self.plan.last or self.plan.holds else self.plan.penalty

    def _restraints(self) -> Tensor:
        """For each weight, the factor that makes it a residual."""
        held = set(map(id, self.system.penalised()))
        firmness = self._penalty**0.5 * float(self.scratch["firmness"])
        return torch.cat([w.new_full((w.numel(),), firmness * (id(w) in held)) for w in self.course.weights])

    def loss(self, batch: Tensor | None) -> Loss:
        whole, nodes = self.shooting, self._nodes()
        shooting, nodes = (whole, nodes) if batch is None else (whole.take(batch), nodes[batch])
        held = self._restraints() * self._flat() / whole.count**0.5
        if self.course.loss:
            outputs = shooting.run(nodes).outputs
            total = self.course.other_loss(outputs, shooting.windows.outputs) + held.square().sum()
            return Loss(total, count=shooting.count)
        residuals = torch.cat([shooting.residuals(nodes).flatten() / shooting.count**0.5, held])
        return Loss(residuals.square().sum(), residuals=residuals, count=shooting.count)

    @torch.no_grad()
    def jacobian(self, batch: Tensor | None) -> LocalModel:
        shooting, scratch, moves, follows = self.shooting, self.scratch, [], []
        scale, restraints, flat = shooting.count**-0.5, self._restraints(), self._flat()
        if self._resting:
            return
        if self.course.strides is not None:
            yield StepLimit(self.course.strides)
        for part in shooting.linearise(scratch["nodes"], self.course.weights):
            residuals, jacobian, move, follow = part.eliminate()
            moves.append(move)
            follows.append(follow)
            yield residuals * scale, jacobian.mul_(scale)
        scratch.update(move=torch.cat(moves), follow=torch.cat(follows), anchor=flat)
        yield restraints * flat * scale, restraints.diag() * scale

    def validate(self) -> dict[str, float]:
        course = self.course
        refits = self.plan.last and course.everything is not course.train
        if refits or not (course.validates and course.flexible and (self.plan.competes or self.plan.last)):
            return {}
        if self._scored is None or not torch.equal(self._scored[0], self._flat()):
            self._scored = self._flat(), course.validation_error()
        return {"loss" if course.stops_early else "free_run": self._scored[1]}

    def end(self) -> None:
        course, scratch, shooting = self.course, self.scratch, self.shooting
        nodes = self._nodes()
        self._forget()
        nodes = scratch["nodes"] = shooting.settle(
            shooting.improved(scratch["nodes"], nodes - scratch["nodes"])[0], 5
        )
        self._measure_noise()
        course.track.follow(self.records, shooting, nodes)
        if self.plan.competes:
            if self._growing and not course.validates:
                # Training errors compare only on the same windows.
                nodes, shooting = self._place(self.plan.horizon), self.shooting
            course.compete(self._penalty, shooting.variance(nodes))
        if self.plan.last:
            course.conclude(shooting, nodes)
        self._cut = None
