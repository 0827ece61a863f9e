"""The course of a fit by multiple shooting: attempts, their growing horizons, and the choice among them."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from nnode.config.train import Train
from nnode.contract import Stage
from nnode.errors import ConfigError, TrainingError
from nnode.tasks.dynamics.guesses import draw_guess, match_slopes
from nnode.tasks.dynamics.lesson import Lesson, Plan
from nnode.tasks.dynamics.misfit import FAILED, Misfit
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.running import FreeRun, free_error, free_run
from nnode.tasks.dynamics.scales import filled, means
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.study import Study, ladder
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.systems.statespace import Neural, Refinement
from nnode.tasks.dynamics.track import Track
from nnode.tasks.dynamics.uncertainty import describe
from nnode.tasks.dynamics.windows import Windows, tile

log = logging.getLogger(__name__)

EQUATION_HORIZON, NETWORK_HORIZON = 2048, 1024
PENALTIES = [1.0, 0.5, 1.0]
"""For the attempts in turn."""
OPENING = 0.03
MOST_LM_WEIGHTS = 1000
LM_STEPS, ADAM_STEPS = 12, 150
"""For each unit of a stage's share."""
FEW_POINTS, MANY_POINTS = 4096, 65_536
"""The most points in a stage of an attempt, and in the last stage."""
KEPT = ("track", "horizon", "chaotic", "firmness")
STRIDE = 1.0
FOLLOWS, IN_BOUNDS = 0.25, 5.0
"""Errors of a free run. One that follows the record is not chaotic, and beats any in short windows."""
CLEARLY_BETTER = 0.999
"""Equally good fits, such as mirror images, leave the one from the user's own guess in place."""


class Course(Study):
    stops_early = False
    """Whether validation also chooses among the steps of a stage, and not only among the stages."""

    @cached_property
    def weights(self) -> list[Tensor]:
        return [parameter for parameter in self.system.parameters() if parameter.numel()]

    @cached_property
    def strides(self) -> Tensor | None:
        """A long step on a logarithmic scale lands where a parameter has no effect and no slope."""
        if not isinstance(self.system, EquationSystem):
            return None
        unknowns = self.system.unknowns
        limits = self.system.constant([STRIDE if bounded else math.inf for bounded in unknowns.bounded])
        parts = [limits if w is unknowns.raw else w.new_full((w.numel(),), math.inf) for w in self.weights]
        return torch.cat(parts)

    @cached_property
    def track(self) -> Track:
        return Track(self.system, self.train.table, self.scratch)

    @cached_property
    def everything(self) -> Records:
        """The records of the last stage."""
        joined = self.cutter.joined(self.parts.train, self.parts.validation)
        refits = self.config.data.refit and len(joined) > len(self.parts.train)
        return self.cutter.records(joined) if refits else self.train

    @property
    def physical(self) -> bool:
        return isinstance(self.system, EquationSystem)

    @property
    def flexible(self) -> bool:
        """Whether the model can overfit, so that validation must choose."""
        return bool(self.system.penalised()) or not self.physical

    @property
    def validates(self) -> bool:
        return len(self.parts.validation) > 0

    def plans(self) -> list[Plan]:
        model = self.config.model
        usual = EQUATION_HORIZON if self.physical else max(NETWORK_HORIZON, 4 * self.shortest)
        limit = model.horizon or usual
        *rungs, top = ladder(self.shortest, min(limit, self.longest))
        penalties = PENALTIES if model.penalty is None else [model.penalty]
        contender = Plan(0, top, 0.0, share=2, tolerance=1e-3 if self.flexible else 1e-4, competes=True)
        plans = [] if self.flexible or not rungs else [replace(contender, opens=True)]
        for attempt in range(model.restarts + 1):
            penalty = penalties[attempt % len(penalties)]
            steps = [Plan(attempt, horizon, penalty) for horizon in rungs]
            steps.append(replace(contender, attempt=attempt, penalty=penalty))
            # A full penalty would flatten a new network before it is of any use, and it would stay flat.
            if self.system.penalised():
                opening = Plan(attempt, steps[0].horizon, OPENING * penalty, share=0.75)
                if len(self.system.measured) == self.system.size:
                    # With no hidden state, a few rows show the field, and their fit has few pitfalls.
                    brief = min(max(opening.horizon // 4, 4), opening.horizon)
                    steps.insert(0, replace(opening, horizon=brief, share=2))
                else:
                    steps[:1] = opening, replace(steps[0], share=2)
            plans += [replace(steps[0], opens=True), *steps[1:]]
        plans[0] = replace(plans[0], first=True)
        if self.config.data.interpolation == "fit" and not self.system.discrete:
            plans.append(replace(contender, holds=True))
        share, tolerance = (3, 1e-4) if self.flexible else (10, 1e-7)
        return [*plans, Plan(0, limit, 0.0, share, tolerance, last=True)]

    def defaults(self) -> dict[str, Any]:
        given, shares = self.config.train, sum(plan.share for plan in self.plans())
        small = sum(map(torch.numel, self.weights)) <= MOST_LM_WEIGHTS
        squares = given.loss in (None, "nmse", "mse", "log_mse")
        second_order = all(link.second_order for link in given.chain)
        if not given.given("optimizer"):
            second_order = small and squares
        defaults = {"loss": "nmse", "clip": 1.0, "lr": 5e-3 if self.flexible else 5e-2, "batch_size": 128}
        if second_order:
            return defaults | {"optimizer": "lm", "validate_every": 10, "steps": round(LM_STEPS * shares)}
        return defaults | {"optimizer": "adam", "steps": round(ADAM_STEPS * shares)}

    def stages(self, train: Train) -> list[Stage]:
        if not self.weights:
            message = "The equations have nothing to fit. Add model.parameters or model.networks."
            raise ConfigError(message, "model.equations")
        self.choose_loss(train)
        self.stops_early = train.patience > 0
        return [Lesson(self, plan) for plan in self.plans()]

    def shooting(self, horizon: int, last: bool = False) -> tuple[Records, Shooting]:
        records = self.everything if last else self.train
        starts, stops = tile(records, horizon, MANY_POINTS if last else FEW_POINTS)
        windows = Windows.cut(records, starts, stops, self.system.centre)
        return records, Shooting(self.system, windows, self.misfit)

    @property
    def pull(self) -> float:
        """In training, a physical state is left to the observations. A black box's needs a size."""
        return 0.0 if self.physical else float(self.system.noise)

    def prepare(self) -> None:
        """What comes before the first attempt."""
        self.fit_baseline()
        if isinstance(self.system, EquationSystem):
            self.system.calibrate(self.train)

    def open(self, plan: Plan) -> None:
        """Set the weights and the track from which an attempt starts."""
        system, records, scaler = self.system, self.everything, self.system.scales.outputs
        outputs = scaler.inverse(filled(records, scaler.transform(means(records))))
        self.track.reset(records, system.guess(system.constant(outputs)))
        _, shooting = self.shooting(plan.horizon)
        if isinstance(system, Refinement):
            system.adopt(self.linear)
            if isinstance(system, Neural) and plan.attempt % 3 == 2:
                system.sharpen()
            windows = Windows.cut(
                self.train, *tile(self.train, plan.horizon, MANY_POINTS), self.linear.centre
            )
            linear = Shooting(self.linear, windows, Misfit(tuple(scaler.scale)), self.pull)
            nodes = linear.settle(self.linear.guess(windows.outputs[0].nanmean(1)), 1)
            self.track.follow(self.train, linear, nodes)
        elif isinstance(system, EquationSystem):
            system.redraw_networks()
            if system.unknowns.raw.zero_().numel() and plan.attempt:
                if plan.attempt == 1 and len(system.measured) == system.size:
                    match_slopes(system, self.train)
                else:
                    draw_guess(system, shooting, self.track.nodes(self.train, shooting.windows), plan.attempt)

    @property
    def horizon(self) -> int:
        """The horizon of the latest stage."""
        return int(self.scratch["horizon"])

    def validation(self) -> Records:
        lead = max(self.config.data.warmup, 2 * self.shortest)
        if self.physical:
            lead = self.horizon if "chaotic" in self.scratch else EQUATION_HORIZON
        if lead not in self._validations:
            records = self.cutter.records(self.parts.validation, self.parts.train, lead, replaces=True)
            self._validations[lead] = records
        return self._validations[lead]

    @cached_property
    def _validations(self) -> dict[int, Records]:
        return {}

    def test(self) -> Records:
        """Hidden states that the warm-up cannot settle carry on from the rows before the test."""
        system, data = self.system, self.config.data
        given = isinstance(system, EquationSystem) and system.formulas.given
        unsettled = given or data.warmup * len(data.outputs) < 2 * system.size
        if len(system.measured) == system.size or not unsettled or "horizon" not in self.scratch:
            return super().test()
        lead = self.horizon if self.physical else 2 * self.shortest
        if given and "chaotic" not in self.scratch:
            lead = len(self.train.table.lines)
        before = self.cutter.joined(self.parts.train, self.parts.validation)
        return self.cutter.records(self.parts.test, before, lead)

    def _run(self, records: Records) -> FreeRun:
        led = records.warmup > self.config.data.warmup
        return free_run(self.system, self.misfit, records, self.track.starts(records, led))

    def validation_error(self) -> float:
        """The error of the free run or, if that is chaotic and in bounds, of runs one horizon long."""
        records = self.validation()
        error = free_error(self.misfit, records, self._run(records))
        if "chaotic" not in self.scratch or not FOLLOWS < error < IN_BOUNDS:
            return error
        windows = Windows.cut(records, *tile(records, self.horizon, FEW_POINTS), self.system.centre)
        shooting = Shooting(self.system, windows, self.misfit, self.pull)
        nodes = shooting.settle(self.system.guess(windows.outputs[0].nanmean(1)), 10)
        return FOLLOWS + shooting.variance(nodes)

    def compete(self, penalty: float, training_error: float) -> None:
        error = training_error + FOLLOWS * ("chaotic" in self.scratch)
        if self.flexible and self.validates:
            error = self.validation_error()
        if error < CLEARLY_BETTER * float(self.scratch.get("best/error", math.inf)):
            for key in [key for key in self.scratch if key.startswith("best/")]:
                del self.scratch[key]
            kept = {name: self.scratch.get(name) for name in KEPT}
            kept |= {"weights": parameters_to_vector(self.weights), "noise": self.system.noise}
            kept["holds"] = self.system.holds
            kept |= {"error": self.system.constant(error), "penalty": self.system.constant(penalty)}
            self.scratch |= {
                f"best/{name}": value.clone() for name, value in kept.items() if value is not None
            }

    def take_best(self) -> None:
        scratch = self.scratch
        if "best/error" not in scratch:
            raise TrainingError(self._hopeless())
        for weight, values in zip(
            self.weights, scratch["best/weights"].split(list(map(torch.numel, self.weights))), strict=True
        ):
            weight.copy_(values.view_as(weight))
        self.system.noise.copy_(scratch["best/noise"])
        self.system.holds.copy_(scratch["best/holds"])
        scratch.pop("chaotic", None)
        for name in KEPT:
            if f"best/{name}" in scratch:
                scratch[name] = scratch[f"best/{name}"].clone()

    def score_validation(self) -> None:
        """Keep the run over the validation rows, if the model is about to be fitted to them."""
        if self.everything is not self.train:
            run, scratch = self._run(self.validation()), self.scratch
            scratch["held/outputs"], scratch["held/states"] = map(torch.from_numpy, (run.outputs, run.states))

    def conclude(self, shooting: Shooting, nodes: Tensor) -> None:
        if (shooting.residuals(nodes) >= FAILED).sum() * 2 > shooting.count:
            raise TrainingError(self._hopeless())
        if self.config.data.interpolation == "fit" and not self.system.discrete:
            way = "held from row to row" if self.system.holds else "on a line between rows"
            log.info(f"The inputs fit best when {way}.")
        if "chaotic" in self.scratch:
            log.warning(
                f"The fitted system magnifies small differences, as a chaotic one does, so training "
                f"stopped at windows of {self.horizon} rows. If the real system is not chaotic, an input "
                "or a dose may be missing from the config."
            )

    def _hopeless(self) -> str:
        return (
            "No attempt could simulate the training records: the solution blows up, is not a number, or "
            "needs too many steps. Check the formulas and first guesses, or try model.solver.method: stiff."
        )

    def starting(self, train: Records) -> Records:
        if isinstance(self.system, EquationSystem) and len(self.system.formulas.given) == self.system.size:
            return super().starting(train)
        return replace(train, warmup=np.minimum(self.horizon, np.diff(train.edges)))

    def scored(self, part: str) -> tuple[Records, FreeRun]:
        if part == "train":
            starts = self.track.starts(self.train, np.ones(len(self.train), bool))
            run = free_run(self.system, self.misfit, self.starting(self.train), starts, self.pull)
            return replace(self.train, warmup=0 * self.train.warmup), run
        records = self.test() if part == "test" else self.validation()
        if part == "validation" and "held/outputs" in self.scratch:
            return records, FreeRun(
                *(self.scratch[f"held/{name}"].cpu().numpy() for name in ("outputs", "states"))
            )
        return records, self._run(records)

    def parameters(self) -> dict[str, Any]:
        system = self.system
        if not isinstance(system, EquationSystem):
            return {}
        records, shooting = self.shooting(self.horizon, last=True)
        nodes = shooting.settle(self.track.nodes(records, shooting.windows), 3)
        return describe(
            system, shooting, nodes, float(self.scratch["best/penalty"] * self.scratch["firmness"] ** 2)
        )
