"""`task: pde`: builds the stages of a problem, and scores, evaluates and exports its solution."""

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
from nnode.tasks.pde.collocation import Collocation, GuessFit
from nnode.tasks.pde.geometry import sobol
from nnode.tasks.pde.measurements import observed, points_of
from nnode.tasks.pde.plots import plots
from nnode.tasks.pde.problem import PreparedProblem
from nnode.tasks.pde.ritz import Ritz
from nnode.tasks.pde.settings import Config
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.stage import VALIDATION_FACTOR, ProblemStage
from nnode.tasks.pde.uncertainty import standard_errors
from nnode.tasks.pde.variables import Variables

log = logging.getLogger(__name__)

LBFGS_PERIOD = 500
"""Steps of L-BFGS on the same points. Each resampling invalidates its estimate of the curvature."""
GUESS_SHARE = 0.1
"""The steps for fitting `problem.guess`, relative to those for solving."""
GUESS_TOLERANCE = 1e-2
"""The scaled error at which that fit stops. A guess only has to select a branch of solutions."""
PREDICTION_ROWS = 1024
"""The test points that are written to predictions.csv."""


class PDE(Task):
    """A differential equation solved by a network. `solution` is the module from coordinates to unknowns."""

    score = "loss"
    prepared: PreparedProblem

    def __init__(self, config: Config, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted, "float64")
        self.variables = Variables(config.problem)
        self.solution = Solution(config, self.variables).to(self.dtype)

    @classmethod
    def from_data(cls, config: Config) -> Self:
        """Check and scale the problem, read any measurements, and initialise a network for it."""
        prepared, problem = PreparedProblem(config), config.problem
        is_singular = prepared.singularities is not None
        model = defaults.model(config.model, problem, is_singular)
        chosen: dict[str, Any] = {
            "model": model,
            "problem": defaults.completed(problem, model, config.train, is_singular),
        }
        if config.data and prepared.measured:
            chosen["data"] = config.data.model_copy(update=prepared.measured.reading)
        task = cls(config.model_copy(update=chosen), {})
        check_activations(task.solution.network, prepared.terms)
        task.prepared, scales = prepared, prepared.scales
        task.solution.network.initialise(scales.offset, scales.scale, scales.lengths)
        task.solution.store_iterate()
        prepared.check_finite(task.solution)
        return task

    def defaults(self) -> dict[str, Any]:
        """Return the default optimiser and number of steps for this problem and network."""
        small = sum(weights.numel() for weights in self.solution.trained()) <= defaults.MAX_LM_WEIGHTS
        takes_lm = (small or self.config.train.given("optimizer")) and self.solution.network.has_jacobian
        return defaults.training(
            self.config.problem, self.config.train, takes_lm, self.variables.time is not None
        )

    def stages(self, train: Train) -> list[Stage]:
        """Return a stage that fits the guess, if any, then one that solves or one for each iterate."""
        problem, optimizers = self.config.problem, {spec.name for spec in train.chain}
        if train.loss is not None:
            raise ConfigError(
                "A pde task takes no train.loss: its loss is the residual or the energy.", "train.loss"
            )
        if "lm" in optimizers and not self.solution.network.has_jacobian:
            raise ConfigError(
                "For a pde, lm needs a model that torch.func.vmap can differentiate, and that solves no ODE "
                "within a custom module. Use adam or lbfgs for this model.",
                "train.optimizer",
            )
        if "lbfgs" in optimizers and problem.energy is not None:
            message = "lbfgs needs fixed points, on which an energy has no minimum. Use lm or adam."
            raise ConfigError(message, "train.optimizer")
        stages = [self._stage() for _ in range(problem.picard.iterations if problem.picard else 1)]
        if problem.picard:
            for number, stage in enumerate(stages, 1):
                stage.name, stage.is_picard_iterate = f"iterate {number}", True
        elif isinstance(stages[0], Collocation) and optimizers == {"lm"}:
            stages[0].marching = self.prepared.time_marching()
            stages[0].relaxes_data = self.prepared.measured is not None
        if self.prepared.guess:
            guess = GuessFit(self.solution, self.prepared.guess, problem.points, self.scratch)
            guess.name, guess.goal = "guess", GUESS_TOLERANCE**2
            guess.share = GUESS_SHARE * len(stages)
            stages.insert(0, guess)
        for stage in stages:
            if isinstance(stage, Collocation) and "lbfgs" in optimizers:
                stage.resample_every = LBFGS_PERIOD
        return list(stages)

    def _stage(self) -> ProblemStage:
        """Return a new stage for the problem's form: Deep Ritz or collocation."""
        problem = self.config.problem
        if problem.energy is not None:
            return Ritz(self.solution, self.prepared.terms, problem.points, self.scratch)
        stage = Collocation(self.solution, self.prepared.terms, problem.points, self.scratch)
        stage.goal, stage.singularities = problem.tolerance**2, self.prepared.singularities
        return stage

    def results(self) -> Results:
        """Score the residuals at new points, and the errors against the exact solution and measurements."""
        prepared, solution, stage, names = (
            self.prepared,
            self.solution,
            self._stage(),
            self.variables.unknowns,
        )
        rng = np.random.default_rng(3)
        test = stage.uniform_batch(2 * VALIDATION_FACTOR * stage.points, rng)
        batches = {
            "train": stage.uniform_batch(stage.points, rng),
            "validation": stage.validation_batch(),
            "test": test,
        }
        metrics: dict[str, Any] = {
            part: scores.residual_scores(solution, batch) for part, batch in batches.items()
        }
        points = test[prepared.terms[0]].points.double().cpu()
        truth = prepared.exact_solution(points).numpy()
        metrics["test"] |= (exact := scores.errors(truth, solution.predict(points).numpy(), names))
        points, truth = points[:PREDICTION_ROWS], truth[:PREDICTION_ROWS]
        for part in prepared.measured.parts if prepared.measured else ():
            assert prepared.measured
            at, measured = prepared.measured.observations(part)
            found = scores.errors(measured, solution.predict(at).numpy(), names)
            if part == "test":
                points, truth = at, measured
                found |= {key: exact[key] for key in ("relative_l2", "max_error") if key in exact}
            metrics[part] |= found
        if self.config.problem.parameters:
            std_errors = standard_errors(stage)
            values = solution.constants().items()
            metrics["parameters"] = {
                name: {"value": x.item(), "std_error": std_errors[name]} for name, x in values
            }
        if "changes" in self.scratch:
            metrics["picard"] = scores.contraction(self.scratch["changes"])
        figures = plots(prepared, solution, metrics.get("picard", {}).get("changes", []))
        verdict = scores.verdict(metrics, bool(exact), prepared.singularities is not None)
        return Results(metrics, verdict, self._prediction_table(points, truth), figures)

    def _prediction_table(self, points: torch.Tensor, truth: np.ndarray) -> pd.DataFrame:
        """Return the coordinates, each unknown's true values where there are any, and its predictions."""
        columns = dict(zip(self.variables.axes, points.T.numpy(), strict=True))
        for name, true, predicted in zip(
            self.variables.unknowns, truth.T, self.solution.predict(points).T, strict=True
        ):
            if not np.isnan(true).all():
                columns[f"{name}_true"] = true
            columns[name] = predicted.numpy()
        return pd.DataFrame(columns)

    def _read(self, source: Any) -> Table:
        """Read a table of points, and warn if some lie outside the domain's box."""
        variables = self.variables
        table = read_table(source, self.config.data, original=False).matching(
            [*variables.axes, *variables.unknowns]
        )
        points = points_of(table, variables)
        beyond = (2 * points - variables.low - variables.high).abs() > 1.002 * (
            variables.high - variables.low
        )
        beyond[:, variables.periodic] = False
        if count := int(beyond.any(1).sum()):
            log.warning(f"{count:,} of the points lie outside the domain, where the equation was not solved.")
        return table

    def predict(self, source: Any) -> pd.DataFrame:
        """Return the coordinates in a file or DataFrame, with a column for each unknown."""
        points = points_of(self._read(source), self.variables)
        values = torch.cat([points, self.solution.predict(points)], dim=1)
        return pd.DataFrame(values.numpy(), columns=[*self.variables.axes, *self.variables.unknowns])

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the errors against a file or DataFrame with the coordinates and at least one unknown."""
        points, truth = observed(self._read(source), self.variables)
        return scores.errors(truth, self.solution.predict(points).numpy(), self.variables.unknowns)

    def portable(self) -> Portable:
        """Return the map from coordinates to unknowns, for export."""
        example = sobol(16, self.variables.low, self.variables.high, np.random.default_rng(0))
        return Portable(
            self.solution, example.to(self.solution.network.low), self.variables.axes, self.variables.unknowns
        )


TASK = PDE
