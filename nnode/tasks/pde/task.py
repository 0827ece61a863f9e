"""`task: pde`."""

import logging
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.data import Table, read_table
from nnode.errors import ConfigError
from nnode.tasks.pde import defaults, scores
from nnode.tasks.pde.checks import check_activations
from nnode.tasks.pde.collocation import Collocation
from nnode.tasks.pde.fit import CHECK_POINTS, Fit
from nnode.tasks.pde.measurements import observed, points_of
from nnode.tasks.pde.places import sobol
from nnode.tasks.pde.plots import plots
from nnode.tasks.pde.ritz import Ritz
from nnode.tasks.pde.settings import Config
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.statement import Statement
from nnode.tasks.pde.uncertainty import standard_errors

log = logging.getLogger(__name__)

LBFGS_PERIOD = 500
"""Steps on the same points. New ones spoil what L-BFGS remembers of the curvature."""
GUESS_SHARE, GUESS_TOLERANCE = 0.1, 1e-2
LISTED_POINTS = 1024


class PDE(Task):
    score = "loss"
    statement: Statement

    def __init__(self, config: Config, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted, "float64")
        self.space = Space(config.problem)
        self.solution = Solution(config, self.space).to(self.dtype)

    @classmethod
    def from_data(cls, config: Config) -> Self:
        statement, problem = Statement(config), config.problem
        chosen: dict[str, Any] = {
            "model": defaults.model(config.model, problem),
            "problem": problem.model_copy(update={"points": problem.points or defaults.points(problem)}),
        }
        if config.data and statement.measured:
            chosen["data"] = config.data.model_copy(update=statement.measured.reading)
        task = cls(config.model_copy(update=chosen), {})
        check_activations(task.solution.network, statement.terms)
        task.statement, scales = statement, statement.scales
        task.solution.network.start(scales.offset, scales.scale, scales.lengths)
        task.solution.freeze()
        statement.check_start(task.solution)
        return task

    def defaults(self) -> dict[str, Any]:
        small = sum(weights.numel() for weights in self.solution.trained()) <= defaults.MOST_WEIGHTS
        takes_lm = self.solution.network.carries_jets and (small or self.config.train.given("optimizer"))
        return defaults.training(
            self.config.problem, self.config.train, takes_lm, self.space.time is not None
        )

    def stages(self, train: Train) -> list[Stage]:
        problem, optimizers = self.config.problem, {link.name for link in train.chain}
        if train.loss is not None:
            raise ConfigError(
                "A pde task takes no train.loss: its loss is the residual or the energy.", "train.loss"
            )
        if "lm" in optimizers and not self.solution.network.carries_jets:
            raise ConfigError(
                "For a pde, lm needs an mlp, a plain resnet or a neural_ode with fixed steps, without "
                "time_dependent or augment. Use adam or lbfgs for this model.",
                "train.optimizer",
            )
        if "lbfgs" in optimizers and problem.energy is not None:
            message = "lbfgs needs fixed points, on which an energy has no minimum. Use lm or adam."
            raise ConfigError(message, "train.optimizer")
        stages = [self._fit() for _ in range(problem.picard.iterations if problem.picard else 1)]
        if problem.picard:
            for number, stage in enumerate(stages, 1):
                stage.name, stage.iterates = f"iterate {number}", True
        elif isinstance(stages[0], Collocation) and optimizers == {"lm"}:
            stages[0].march = self.statement.march()
        if self.statement.guess:
            guess = Collocation(self.solution, self.statement.guess, problem.points, self.scratch)
            guess.name, guess.optimizers, guess.goal = "guess", "first", GUESS_TOLERANCE**2
            guess.share = GUESS_SHARE * len(stages)
            stages.insert(0, guess)
        for stage in stages:
            if isinstance(stage, Collocation) and "lbfgs" in optimizers:
                stage.period = LBFGS_PERIOD
        return list(stages)

    def _fit(self) -> Fit:
        problem = self.config.problem
        if problem.energy is not None:
            return Ritz(self.solution, self.statement.terms, problem.points, self.scratch)
        stage = Collocation(self.solution, self.statement.terms, problem.points, self.scratch)
        stage.goal = problem.tolerance**2
        return stage

    def results(self) -> Results:
        statement, solution, fit, names = self.statement, self.solution, self._fit(), self.space.unknowns
        rng = np.random.default_rng(3)
        test = fit.even(2 * CHECK_POINTS * fit.points, rng)
        batches = {"train": fit.even(fit.points, rng), "validation": fit.unseen(), "test": test}
        metrics: dict[str, Any] = {part: scores.misfits(solution, batch) for part, batch in batches.items()}
        points = test[statement.terms[0]].points.double().cpu()
        truth = statement.truth(points).numpy()
        metrics["test"] |= (exact := scores.errors(truth, solution.at(points).numpy(), names))
        points, truth = points[:LISTED_POINTS], truth[:LISTED_POINTS]
        for part in statement.measured.parts if statement.measured else ():
            assert statement.measured
            at, measured = statement.measured.compared(part)
            found = scores.errors(measured, solution.at(at).numpy(), names)
            if part == "test":
                points, truth = at, measured
                found |= {key: exact[key] for key in ("relative_l2", "max_error") if key in exact}
            metrics[part] |= found
        if self.config.problem.parameters:
            spread = standard_errors(fit)
            values = solution.constants().items()
            metrics["parameters"] = {
                name: {"value": x.item(), "std_error": spread[name]} for name, x in values
            }
        if "changes" in self.scratch:
            metrics["picard"] = scores.contraction(self.scratch["changes"])
        pictures = plots(statement, solution, metrics.get("picard", {}).get("changes", []))
        return Results(metrics, scores.verdict(metrics, bool(exact)), self._compared(points, truth), pictures)

    def _compared(self, points: torch.Tensor, truth: np.ndarray) -> pd.DataFrame:
        columns = dict(zip(self.space.axes, points.T.numpy(), strict=True))
        for name, true, predicted in zip(
            self.space.unknowns, truth.T, self.solution.at(points).T, strict=True
        ):
            if not np.isnan(true).all():
                columns[f"{name}_true"] = true
            columns[name] = predicted.numpy()
        return pd.DataFrame(columns)

    def _read(self, source: Any) -> Table:
        space = self.space
        table = read_table(source, self.config.data, original=False).matching([*space.axes, *space.unknowns])
        points = points_of(table, space)
        beyond = (2 * points - space.low - space.high).abs() > 1.002 * (space.high - space.low)
        beyond[:, space.periodic] = False
        if count := int(beyond.any(1).sum()):
            log.warning(f"{count:,} of the points lie outside the domain, where the equation was not solved.")
        return table

    def predict(self, source: Any) -> pd.DataFrame:
        points = points_of(self._read(source), self.space)
        values = torch.cat([points, self.solution.at(points)], dim=1)
        return pd.DataFrame(values.numpy(), columns=[*self.space.axes, *self.space.unknowns])

    def evaluate(self, source: Any) -> dict[str, Any]:
        points, truth = observed(self._read(source), self.space)
        return scores.errors(truth, self.solution.at(points).numpy(), self.space.unknowns)

    def portable(self) -> Portable:
        example = sobol(16, self.space.low, self.space.high, np.random.default_rng(0))
        return Portable(
            self.solution, example.to(self.solution.network.low), self.space.axes, self.space.unknowns
        )


TASK = PDE
