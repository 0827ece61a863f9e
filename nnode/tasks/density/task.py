"""`task: density`: maximum likelihood for a continuous normalising flow."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnode.config.train import Train
from nnode.contract import Draw, Loss, Portable, Results, Stage, Task, reported_part
from nnode.data import Table, read_table, split
from nnode.errors import ConfigError, DataError
from nnode.methods import METHODS
from nnode.tasks.density.baselines import baselines, likelihood_verdict
from nnode.tasks.density.model import LogDensity, Model
from nnode.tasks.density.plots import plots
from nnode.tasks.density.points import Whitening, chosen_columns, complete_rows, identifying_columns
from nnode.tasks.density.settings import Config, DensityModel

OUTPUT = "log_density"
BLOCK_ROWS = 4096
"""How many rows go through the flow at once outside training."""
MAX_SCORED_ROWS = 8192
"""The most rows in the training and validation scores. Test rows are all scored."""
MAX_SAMPLE_ENTRIES = 10**8
"""The most numbers, rows times columns, that `sample` returns."""
FARTHEST = 1e6
"""A point this many standard deviations from the mean has density zero, without a solve."""
SCORING_TOLERANCE = 1e-5
"""The loosest rtol and atol of the solves behind scores, predictions and samples."""


def _with_defaults(model: DensityModel, columns: int) -> DensityModel:
    """Return the model's settings, with those that the user left unset chosen for this many columns."""
    model = model.with_defaults(
        width=max(48, min(4 * columns, 256)),
        depth=3,
        activation="tanh",
        time_dependent=True,
        # Looser tolerances save little time, and their noisy gradients end on a clearly worse fit.
        solver={"method": "tsit5", "rtol": 2e-4, "atol": 2e-4, "steps": 8},
    )
    return model.with_defaults(trace="exact" if model.affine_maps <= 3 or columns <= 4 else "hutchinson")


class Density(Task):
    """A density over a table's columns `names`: a `whitening`, then a `model` of the whitened points."""

    score = "nll"

    def __init__(self, config: Config, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.whitening = Whitening.model_validate(fitted["whitening"])
        self.names = self.whitening.names
        self.model = Model(config.model, len(self.names)).to(self.dtype)
        self.tables: dict[str, Table] = {}
        self.solver = config.model.solve_options()
        # With coarse steps the density does not integrate to 1, which training can exploit. So scores,
        # predictions and samples always use an accurate solve.
        self.scoring_solver = {
            "method": self.solver["method"] if METHODS[self.solver["method"]].order == 5 else "tsit5",
            "backend": self.solver.get("backend", "nnode"),
            **{key: min(self.solver.get(key, 1), SCORING_TOLERANCE) for key in ("rtol", "atol")},
        }

    @classmethod
    def from_data(cls, config: Config) -> Self:
        """Read and split the table, choose its columns, and fit the whitening to the training rows."""
        data = config.data
        table = read_table(data.file, data)
        compared = identifying_columns(table, data.features or table.names)
        parts = split(table, data, time=data.time, group=data.group, features=compared)
        names = data.features or chosen_columns(parts.train, [data.group, data.time])
        tables = {part: complete_rows(rows, names, part) for part, rows in parts.nonempty().items()}
        whitening = Whitening.fit(tables["train"], names)
        resolved = {
            "data": data.model_copy(update=table.reading),
            "model": _with_defaults(config.model, len(names)),
        }
        task = cls(config.model_copy(update=resolved), {"whitening": whitening.model_dump()})
        task.tables, task.rows = tables, len(tables["train"])
        return task

    def defaults(self) -> dict[str, Any]:
        """Return the training defaults, which depend on the numbers of rows and columns and on the width."""
        rows, model, given = len(self.tables["train"]), self.config.model, self.config.train
        if given.only_second_order:
            return {"steps": 200}
        steps = int(np.clip(round(1200 * (rows / 5000) ** 0.3, -2), 800, 3000))
        # In two dimensions the rows are dense, and weight decay only blurs the fit. With more dimensions or
        # fewer rows the flow overfits without it.
        decay = np.clip(0.03 * (len(self.names) - 2), 0, 0.3) * min(1, 10_000 / rows)
        return {
            "steps": steps,
            "batch_size": 128 if rows < 2000 else 256,
            "optimizer": "adamw",
            "weight_decay": 0.0 if given.given("optimizer") else round(float(decay), 3),
            "lr": round(0.015 * min(1, 64 / model.width) / model.flows**0.5, 5),
            "warmup": 0.03,
            "clip": 2.0,
            "average": 0.98,
            "validate_every": max((given.steps or steps) // 40, 10),
            "patience": 12 if "validation" in self.tables else 0,
        }

    def stages(self, train: Train) -> list[Stage]:
        if train.loss not in (None, "nll"):
            raise ConfigError(
                "A density is fitted by its likelihood, nll. Leave out train.loss.", "train.loss"
            )
        return [LikelihoodStage(self)]

    def whitened(self, points: np.ndarray) -> Tensor:
        """Return [rows, columns] in the user's units as a whitened tensor on the task's device."""
        return torch.from_numpy(self.whitening.transform(points)).to(self.device, self.dtype)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return ln p in the user's units for each row of [rows, columns], and NaN for a row with NaN."""
        result = np.where(np.isnan(points).any(1), np.nan, -np.inf)
        with np.errstate(over="ignore", invalid="ignore"), torch.no_grad():
            x = self.whitened(points)
            for rows in (x.abs().amax(1) < FARTHEST).nonzero()[:, 0].split(BLOCK_ROWS):
                if len(rows):
                    result[rows.cpu().numpy()] = self.model(x[rows], **self.scoring_solver).cpu().numpy()
        return result + self.whitening.log_determinant

    def sample(self, count: int, seed: int = 0) -> pd.DataFrame:
        """Return `count` new rows drawn from the density. The same `seed` gives the same rows."""
        most = MAX_SAMPLE_ENTRIES // len(self.names)
        if not (isinstance(count, Integral) and 1 <= count <= most):
            raise DataError(f"The number of samples must be a whole number from 1 to {most:,}, not {count}.")
        if not (isinstance(seed, Integral) and seed >= 0):
            raise DataError(f"The seed must be a whole number from 0, not {seed}.")
        points = np.random.default_rng(seed).standard_normal((count, len(self.names)))
        with torch.no_grad():
            for block in torch.from_numpy(points).split(BLOCK_ROWS):
                block.copy_(self.model.inverse(block.to(self.device, self.dtype), **self.scoring_solver))
        return pd.DataFrame(self.whitening.inverse(points), columns=self.names)

    def results(self) -> Results:
        """Return the NLL of each part, and that of the baselines on the part that is reported."""
        points = {part: table.numbers(self.names) for part, table in self.tables.items()}
        part = reported_part(points)
        logs = {
            name: self.log_density(rows if name == part else _subsampled(rows))
            for name, rows in points.items()
        }
        baseline_logs = baselines(self.whitened(points["train"]), self.whitened(points[part]))
        baseline_logs = {
            name: values + self.whitening.log_determinant for name, values in baseline_logs.items()
        }
        metrics = {name: _scores(values) for name, values in logs.items()}
        metrics["baselines"] = {name: _scores(values) for name, values in baseline_logs.items()}
        given = pd.DataFrame(points[part], columns=self.names).rename(columns={OUTPUT: f"{OUTPUT}_given"})
        return Results(
            metrics,
            likelihood_verdict(logs[part], baseline_logs, part),
            given.assign(**{OUTPUT: logs[part]}) if part == "test" else None,
            plots(self.names, points[part], self.sample(4000).to_numpy(), self.log_density),
        )

    def _read(self, source: Any) -> Table:
        return read_table(source, self.config.data, original=False).matching(self.names)

    def predict(self, source: Any) -> pd.DataFrame:
        """Return the column `log_density` for each row of a file or DataFrame."""
        frame = pd.DataFrame({OUTPUT: self.log_density(self._read(source).numbers(self.names, missing=True))})
        if isinstance(source, pd.DataFrame) and len(source) == len(frame):
            frame.index = source.index
        return frame

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return `nll` and `nll_std_error` on the complete rows of a file or DataFrame."""
        table = complete_rows(self._read(source), self.names, "given")
        return _scores(self.log_density(table.numbers(self.names)))

    def portable(self) -> Portable:
        """Return the log-density as one module for export."""
        example = torch.tensor(self.sample(64).to_numpy(), dtype=self.dtype)
        return Portable(
            LogDensity(self.model, self.whitening, self.scoring_solver), example, self.names, [OUTPUT]
        )


def _subsampled(points: np.ndarray) -> np.ndarray:
    """Return at most `MAX_SCORED_ROWS` evenly spaced rows."""
    return points[:: -(-len(points) // MAX_SCORED_ROWS)]


def _scores(logs: np.ndarray) -> dict[str, Any]:
    """Return the negative log-likelihood and its standard error, from each row's log-density."""
    with np.errstate(invalid="ignore"):
        return {"nll": -float(logs.mean()), "nll_std_error": float(logs.std() / len(logs) ** 0.5)}


class LikelihoodStage(Stage):
    """Minimises the negative log-likelihood of the task's training rows, dequantised by uniform noise."""

    def __init__(self, task: Density) -> None:
        self.task, whitening = task, task.whitening
        self.points = task.whitened(task.tables["train"].numbers(task.names))
        # Each row is one column's rounding step in whitened coordinates.
        self.rounding_cell = self.points.new_tensor(np.array(whitening.spacing)[:, None] * whitening.matrix)
        self.validation_points = None
        if (table := task.tables.get("validation")) is not None:
            points = _subsampled(table.numbers(task.names))
            # Dequantised like the training points, so that spikes on the rounded values gain nothing.
            self.validation_points = (
                points + Draw(stage=1).rng().uniform(-0.5, 0.5, points.shape) * whitening.spacing
            )

    def parameters(self) -> Iterable[Tensor]:
        return self.task.parameters()

    def batch(self, draw: Draw) -> tuple[Tensor, Tensor | None]:
        """Return whitened points [rows, columns], and Hutchinson's probe of random signs if it is used."""
        # The whole batch is drawn before it is shared out, so any number of processes sees the same noise.
        rows = replace(draw, rank=0, processes=1).rows(len(self.points))
        generator = draw.generator(0 if draw.second_order else None)
        noise = torch.rand(len(rows), 2, self.points.shape[1], generator=generator) - 0.5
        offsets, signs = draw.shard(noise).to(self.points).unbind(1)
        x = self.points[draw.shard(rows).to(self.points.device)] + offsets @ self.rounding_cell
        estimated = self.task.config.model.trace == "hutchinson"
        return x, torch.ones_like(x).copysign(signs) if estimated else None

    def loss(self, batch: tuple[Tensor, Tensor | None]) -> Loss:
        """Return the batch's mean negative log-likelihood, in the user's units."""
        return Loss(-self.task.model(*batch, **self.task.solver).mean() - self.task.whitening.log_determinant)

    def validate(self) -> dict[str, float]:
        """Return the negative log-likelihood of the validation rows, solved at the scoring tolerance."""
        if self.validation_points is None:
            return {}
        logs = self.task.log_density(self.validation_points)
        # A row of zero density is skipped, since it would make the loss infinite for all weights.
        return {"loss": -float(logs[np.isfinite(logs)].sum()) / len(logs)}


TASK = Density
