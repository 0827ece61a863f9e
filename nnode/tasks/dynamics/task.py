"""`task: dynamics`: fit a system to records, and score it by free runs."""

import logging
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.data import read_table, split
from nnode.errors import ConfigError, DataError
from nnode.tasks.dynamics import kinds
from nnode.tasks.dynamics.amortised import AmortisedFit
from nnode.tasks.dynamics.diagnostics import warn_of_failures, warn_of_ranges, warn_of_warmup
from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.intervals import Calibration
from nnode.tasks.dynamics.layouts import Dosing, Reshaping, with_columns_named
from nnode.tasks.dynamics.likelihood.black_box import NeuralSDEFit
from nnode.tasks.dynamics.likelihood.fit import LikelihoodFit
from nnode.tasks.dynamics.likelihood.paths import PathPredictor
from nnode.tasks.dynamics.likelihood.prediction import Predictor
from nnode.tasks.dynamics.likelihood.stage import likelihood_stages
from nnode.tasks.dynamics.likelihood.variability import Variability
from nnode.tasks.dynamics.multistart import ShootingFit
from nnode.tasks.dynamics.portable import as_step
from nnode.tasks.dynamics.records import ColumnEncoding, Records, check_clock, read_records
from nnode.tasks.dynamics.residuals import ErrorModel
from nnode.tasks.dynamics.results import results, row_keys, scores
from nnode.tasks.dynamics.scales import Scales, inputs_are_switched
from nnode.tasks.dynamics.settings import Config, Encoded, Equations, NeuralField, NeuralSDE
from nnode.tasks.dynamics.simulator import Simulator
from nnode.tasks.dynamics.splits import Splits, check_scorable, check_training
from nnode.tasks.dynamics.stage import shooting_stages
from nnode.tasks.dynamics.state import FitState

log = logging.getLogger(__name__)


class Dynamics(Task):
    """A system fitted to records, and scored by free runs.

    `fitted` holds the `ColumnEncoding`, the `Scales`, the `Dosing` and the `Calibration` of the intervals.
    Only a task from `from_data` has a `fit`.
    """

    fit: AmortisedFit | ShootingFit

    def __init__(self, config: Config, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted, "float32" if isinstance(config.model, Encoded) else "float64")
        self.reshape = Reshaping(config.data, Dosing(**fitted.get("dosing", {})))
        self.data, model = self.reshape.dosing.plain(config.data, config.model)
        self.encoding, self.scales = ColumnEncoding(**fitted["layout"]), Scales(**fitted["scales"])
        self.system = kinds.build_system(model, self.data, self.scales, self.encoding).to(self.dtype)
        self.linear = kinds.build_baseline(self.system).double().requires_grad_(False)
        spread = np.array(self.scales.outputs.scale)
        if config.train.loss == "mse":
            spread[:] = np.sqrt(np.mean(spread**2))
        logarithmic = config.train.loss == "log_mse"
        self.variability, predictor = None, None
        if isinstance(model, NeuralSDE) or (isinstance(model, Equations) and model.by_likelihood):
            if self.dtype != torch.float64:
                raise ConfigError("A fit by likelihood needs train.dtype: float64.", "train.dtype")
            self.variability = Variability(
                model, self.data.outputs, "log" if logarithmic else "additive"
            ).double()
            predictor = (PathPredictor if isinstance(model, NeuralSDE) else Predictor)(
                self.system, self.variability
            )
            logarithmic = set(self.variability.kinds) == {"log"}
        self.error_model = ErrorModel(tuple(spread.tolist()), logarithmic)
        calibration = Calibration(**fitted["intervals"]) if "intervals" in fitted else None
        self.simulator = Simulator(self.system, self.error_model, predictor, calibration)

    @classmethod
    def sweep_score(cls, config: Any) -> str:
        """Return `rmse` for one named output, and otherwise a score in which the outputs count equally."""
        return cls.score if len(config.data.outputs) == 1 else "standardized_mse"

    @classmethod
    def from_data(cls, config: Config) -> Self:
        """Read and split the records, measure their scales, fill in the model's defaults and set up `fit`."""
        table = read_table(config.data.file, config.data)
        named = with_columns_named(table, config.data.model_copy(update=table.reading))
        dosing = Dosing.fit(table, named, config.model)
        parts = Reshaping(named, dosing).parts(
            split(table, named, time=named.time, ordered=True, group=named.group)
        )
        data = dosing.plain(named, config.model)[0]
        for part in {id(part.columns): part for part in vars(parts).values()}.values():
            check_clock(part.whole(), data)
        encoding = ColumnEncoding.fit(parts.train, data)
        if encoding.epoch is not None and config.model.kind == "equations":
            log.warning(
                f"The times are dates, so rates are per {data.time_unit}. data.time_unit changes that."
            )
        if data.interpolation is None:
            # An input that is mostly empty has been filled by holding, so it counts as switched.
            switched = dosing.infusions or inputs_are_switched(
                Splits(parts, data, encoding).records(parts.train)
            )
            data = data.model_copy(update={"interpolation": "hold" if switched else "fit"})
        splits = Splits(parts, data, encoding)
        train = splits.records(parts.train)
        check_training(train, data)
        named = named.model_copy(update={"interpolation": data.interpolation})
        config = config.model_copy(
            update={"data": named, "model": kinds.with_defaults(config.model, data, len(parts.train))}
        )
        fitted = {"layout": encoding, "scales": Scales.fit(train), "dosing": dosing}
        task = cls(config, {name: part.model_dump() for name, part in fitted.items()})
        arguments = config, task.system, task.linear, task.error_model, splits, train
        if predictor := task.simulator.predictor:
            task.fit = (NeuralSDEFit if isinstance(config.model, NeuralSDE) else LikelihoodFit)(
                predictor, *arguments
            )
        else:
            task.fit = (AmortisedFit if isinstance(config.model, Encoded) else ShootingFit)(*arguments)
        task.rows = len(parts.train)
        task._check_parts()
        return task

    @classmethod
    def for_checkpoint(cls, config: Config, names: Collection[str]) -> Self:
        """Return the task for a resumed run, as `from_data` does.

        A config without `model.degree` is from release 0.1.0, whose field had no polynomial and no
        feedthrough, so those are turned off.
        """
        if isinstance(config.model, NeuralField) and config.model.degree is None:
            model = config.model.model_copy(update={"degree": 1, "feedthrough": False})
            config = config.model_copy(update={"model": model})
        return cls.from_data(config)

    def _check_parts(self) -> None:
        """Refuse, before training, any split that could not be fitted or scored."""
        fit = self.fit
        self._check_positive(fit.train)
        for part, read in (("validation", fit.validation), ("test", fit.test)):
            if len(getattr(fit.splits.parts, part)):
                advice = f"Lower data.warmup, hold out more rows, or set data.{part}: 0."
                records = read()
                check_scorable(records, self.data, f"The {part} rows have", advice)
                self._check_positive(records, everywhere=part == "validation")

    def _check_positive(self, records: Records, everywhere: bool = True) -> None:
        """Refuse an output that has no logarithm but needs one: `everywhere`, or in the warm-up only."""
        noise = self.variability.kinds if self.variability else []
        logarithmic = np.array([kind == "log" for kind in noise] or self.error_model.logarithmic)
        wrong = (records.outputs <= 0).any(1) & (everywhere | ~records.scored)[:, None] & logarithmic
        for point, output in np.argwhere(wrong)[:1]:
            name = self.data.outputs[output]
            row = np.argmax((records.point == point) & (records.table.values(name, missing=True) <= 0))
            cause, other = ("log noise", "combined") if noise else ("train.loss log_mse", "nmse")
            raise DataError(
                f"{records.table.where(row, name)}: {cause} needs values above zero. "
                f"Empty the cell or use {other}."
            )

    def defaults(self) -> dict[str, Any]:
        return self.fit.defaults()

    def stages(self, train: Train) -> list[Stage]:
        if isinstance(self.fit, LikelihoodFit):
            return likelihood_stages(self.fit, train)
        return (
            self.fit.stages(train) if isinstance(self.fit, AmortisedFit) else shooting_stages(self.fit, train)
        )

    def save_scratch(self) -> dict[str, Tensor]:
        """Return the state of the fit as named tensors, for a checkpoint."""
        return self.fit.state.to_tensors()

    def load_scratch(self, tensors: dict[str, Tensor]) -> None:
        """Restore the state of the fit from what `save_scratch` returned."""
        self.fit.state = FitState.from_tensors(tensors)

    def results(self) -> Results:
        """Score a free run on each split against the baselines, and keep what intervals need."""
        found = results(self.fit, self.simulator)
        assert self.simulator.calibration
        self.fitted["intervals"] = self.simulator.calibration.model_dump()
        return found

    def _simulate(self, source: Any, only_warmup: bool) -> tuple[Records, FreeRun]:
        """Read a new table, warn of what is doubtful in it, and return its records with their free run."""
        data = self.data
        needed = [
            data.time,
            data.group,
            *data.inputs,
            *data.covariates,
            *data.impulses.values(),
            *data.outputs,
        ]
        table = self.reshape(read_table(source, data, original=False).matching(filter(None, needed)))
        if data.group not in table:
            data = data.model_copy(update={"group": None})
        check_clock(table, data)
        records = read_records(table, data, self.encoding, only_warmup=only_warmup)
        self._check_positive(records, everywhere=False)
        if not only_warmup:
            check_scorable(records, data, f"{table.source} has", "Give a longer record.")
        warn_of_warmup(self.system, records)
        warn_of_ranges(self.system, self.encoding, records)
        run = self.simulator.run(records)
        warn_of_failures(self.system, records, run)
        return records, run

    def _by_row(self, records: Records, columns: dict[str, np.ndarray]) -> pd.DataFrame:
        """Return `columns` [points] for each row of the file, beside its group and time."""
        values = pd.DataFrame({name: column[records.point] for name, column in columns.items()})
        return pd.concat([row_keys(records.table, self.data), values], axis=1)[records.in_file]

    def predict(self, source: Any) -> pd.DataFrame:
        """Return the simulated outputs for each row of `source`, beside its group and time."""
        records, run = self._simulate(source, only_warmup=True)
        return self._by_row(records, dict(zip(self.data.outputs, run.outputs.T, strict=True)))

    def predict_interval(self, source: Any, level: float) -> pd.DataFrame:
        """Return what `predict` does, with the limits that hold a new observation with the chance `level`."""
        records, run = self._simulate(source, only_warmup=True)
        lower, upper = self.simulator.bounds(records, run, level)
        columns: dict[str, np.ndarray] = {}
        for k, name in enumerate(self.data.outputs):
            columns |= {name: run.outputs[:, k], f"{name}_lower": lower[:, k], f"{name}_upper": upper[:, k]}
        return self._by_row(records, columns)

    @torch.no_grad()
    def states(self, source: Any) -> pd.DataFrame:
        """Return the simulated states for each row of `source`.

        Those of the first row can serve as the initial state of an exported model.
        """
        records, run = self._simulate(source, only_warmup=True)
        return self._by_row(records, dict(zip(self.system.names, run.states.T, strict=True)))

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the scores of a free run over the records of `source`, after their warm-up."""
        records, run = self._simulate(source, only_warmup=False)
        limits = self.simulator.bounds(records, run) if self.simulator.calibration else None
        return scores(records, run.outputs, self.system, limits)

    def portable(self) -> Portable:
        """Return one step of the system as a module for export."""
        return as_step(self.system, self.encoding)


TASK = Dynamics
