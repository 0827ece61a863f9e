"""`task: dynamics`: fit a system to records, and score it by free runs."""

import logging
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.data import Table, read_table, split
from nnode.errors import DataError
from nnode.tasks.dynamics import kinds
from nnode.tasks.dynamics.amortised import AmortisedFit
from nnode.tasks.dynamics.diagnostics import warn_of_failures, warn_of_ranges, warn_of_warmup
from nnode.tasks.dynamics.fit import Split
from nnode.tasks.dynamics.free_run import FreeRun, free_run
from nnode.tasks.dynamics.layouts import Dosing, Reshaping, with_columns_named
from nnode.tasks.dynamics.multistart import ShootingFit
from nnode.tasks.dynamics.plots import run_plots
from nnode.tasks.dynamics.portable import as_step
from nnode.tasks.dynamics.records import ColumnEncoding, Records, check_clock, read_records
from nnode.tasks.dynamics.residuals import ErrorModel
from nnode.tasks.dynamics.scales import Scales, inputs_are_switched
from nnode.tasks.dynamics.settings import Config, Encoded
from nnode.tasks.dynamics.splits import Splits, check_scorable, check_training
from nnode.tasks.dynamics.stage import shooting_stages
from nnode.tasks.dynamics.state import FitState
from nnode.tasks.dynamics.uncertainty import parameter_warnings
from nnode.tasks.metrics import regression_metrics
from nnode.tasks.verdict import verdict

log = logging.getLogger(__name__)

HELD_OUT: tuple[Split, ...] = ("validation", "test")


class Dynamics(Task):
    """A system fitted to records, and scored by free runs.

    `fitted` holds the `ColumnEncoding` and the `Scales`. Only a task from `from_data` has a `fit`.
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
        self.error_model = ErrorModel(tuple(spread.tolist()), logarithmic=config.train.loss == "log_mse")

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
        kind = AmortisedFit if isinstance(config.model, Encoded) else ShootingFit
        task.fit = kind(config, task.system, task.linear, task.error_model, splits, train)
        task.rows = len(parts.train)
        task._check_parts()
        return task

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
        """Under `log_mse`, refuse an output that is not above zero: `everywhere`, or in the warm-up only."""
        if self.error_model.logarithmic:
            wrong = (records.outputs <= 0).any(1) & (everywhere | ~records.scored)[:, None]
            for point, output in np.argwhere(wrong)[:1]:
                place = records.table.where(int(np.argmax(records.point == point)), self.data.outputs[output])
                raise DataError(
                    f"{place}: train.loss log_mse needs values above zero. Empty the cell or use nmse."
                )

    def defaults(self) -> dict[str, Any]:
        return self.fit.defaults()

    def stages(self, train: Train) -> list[Stage]:
        return (
            self.fit.stages(train) if isinstance(self.fit, AmortisedFit) else shooting_stages(self.fit, train)
        )

    def save_scratch(self) -> dict[str, Tensor]:
        """Return the state of the fit as named tensors, for a checkpoint."""
        return self.fit.state.to_tensors()

    def load_scratch(self, tensors: dict[str, Tensor]) -> None:
        """Restore the state of the fit from what `save_scratch` returned."""
        self.fit.state = FitState.from_tensors(tensors)

    def _scores(self, records: Records, outputs: np.ndarray) -> dict[str, Any]:
        scored = records.scored
        return regression_metrics(records.outputs[scored], outputs[scored][:, None], self.data.outputs)

    def results(self) -> Results:
        """Score a free run on each split, and compare the most held-out one with the baselines."""
        fit = self.fit
        parameters = fit.parameter_estimates()
        runs: dict[Split, tuple[Records, FreeRun]] = {"train": fit.scored_run("train")}
        fit.set_typical_start(runs["train"][1])
        runs |= {part: fit.scored_run(part) for part in HELD_OUT if len(getattr(fit.splits.parts, part))}
        metrics: dict[str, Any] = {
            part: self._scores(records, run.outputs) for part, (records, run) in runs.items()
        }
        part, (records, run) = list(runs.items())[-1]
        linear = fit.baseline_run(records, part)
        baselines = {
            "linear": linear.outputs,
            "mean": np.broadcast_to(self.scales.outputs.mean, run.outputs.shape),
        }
        baselines["last_value"] = self._last_values(records)
        metrics["baselines"] = {name: self._scores(records, outputs) for name, outputs in baselines.items()}
        if parameters:
            metrics["parameters"] = parameters
        warn_of_failures(records, run)
        if part == "test":
            warn_of_ranges(self.system, self.encoding, records)
        for remark in parameter_warnings(parameters):
            log.warning(remark)
        words = " ".join(
            [verdict(metrics[part], metrics["baselines"], part=part), *parameter_warnings(parameters)]
        )
        plots = run_plots(self.system, records, run, linear, part)
        return Results(metrics, words, self._predictions(records, run, part), plots)

    def _last_values(self, records: Records) -> np.ndarray:
        """Return the `last_value` baseline: each record's last observation before the scored points."""
        values, point = records.mean_outputs, np.arange(len(records.time))[:, None]
        first = records.edges[:-1][records.record, None]
        usable = ~np.isnan(values) & (~records.scored[:, None] | (point == first))
        latest = np.maximum.accumulate(np.where(usable, point, -1))
        return np.where(latest >= first, np.take_along_axis(values, latest, 0), self.scales.outputs.mean)

    def _keys(self, table: Table) -> pd.DataFrame:
        """Return the table's group and time columns, which identify its rows."""
        return table.frame([name for name in (self.data.group, self.data.time) if name and name in table])

    def _predictions(self, records: Records, run: FreeRun, part: str) -> pd.DataFrame:
        """Return predictions.csv: the rows of a split, with each simulated output beside the observed one."""
        own = np.isin(records.table.rows, getattr(self.fit.splits.parts, part).rows) & records.in_file
        table, point = records.table.take(own), records.point[own]
        columns = {} if self.data.time else {"time": records.time[point]}
        for k, name in enumerate(self.data.outputs):
            columns |= {f"{name}_true": table.values(name, missing=True), name: run.outputs[point, k]}
        columns["warmup"] = ~records.scored[point]
        return pd.concat([self._keys(table), pd.DataFrame(columns)], axis=1)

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
        run = free_run(self.system, self.error_model, records)
        warn_of_failures(records, run)
        return records, run

    def predict(self, source: Any) -> pd.DataFrame:
        """Return the simulated outputs for each row of `source`, beside its group and time."""
        records, run = self._simulate(source, only_warmup=True)
        outputs = pd.DataFrame(run.outputs[records.point], columns=self.data.outputs)
        return pd.concat([self._keys(records.table), outputs], axis=1)[records.in_file]

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the scores of a free run over the records of `source`, after their warm-up."""
        records, run = self._simulate(source, only_warmup=False)
        return self._scores(records, run.outputs)

    def portable(self) -> Portable:
        """Return one step of the system as a module for export."""
        return as_step(self.system, self.encoding)


TASK = Dynamics
