"""`task: dynamics`: fit a system to records, and score it by free runs."""

import logging
from typing import Any, Self

import numpy as np
import pandas as pd

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task
from nnode.data import Table, read_table, split
from nnode.errors import DataError
from nnode.tasks.dynamics import kinds
from nnode.tasks.dynamics.amortised import Amortised
from nnode.tasks.dynamics.course import Course
from nnode.tasks.dynamics.misfit import Misfit
from nnode.tasks.dynamics.notices import note_failures, note_ranges, note_warmup
from nnode.tasks.dynamics.parts import Cutter, check_scorable, check_training
from nnode.tasks.dynamics.plots import run_plots
from nnode.tasks.dynamics.portable import as_step
from nnode.tasks.dynamics.records import Layout, Records, read_records
from nnode.tasks.dynamics.running import FreeRun, free_run
from nnode.tasks.dynamics.scales import Scales, means, stays_level
from nnode.tasks.dynamics.settings import Config, Encoded
from nnode.tasks.dynamics.study import Study
from nnode.tasks.dynamics.uncertainty import remarks
from nnode.tasks.metrics import regression_metrics
from nnode.tasks.verdict import verdict

log = logging.getLogger(__name__)


class Dynamics(Task):
    study: Study

    def __init__(self, config: Config, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted, "float32" if isinstance(config.model, Encoded) else "float64")
        self.data = config.data
        self.layout, self.scales = Layout(**fitted["layout"]), Scales(**fitted["scales"])
        self.system = kinds.build(config.model, self.data, self.scales, self.layout).to(self.dtype)
        self.linear = kinds.build_baseline(self.system).double().requires_grad_(False)
        spread = np.array(self.scales.outputs.scale)
        if config.train.loss == "mse":
            spread[:] = np.sqrt(np.mean(spread**2))
        self.misfit = Misfit(tuple(spread.tolist()), logarithmic=config.train.loss == "log_mse")

    @classmethod
    def from_data(cls, config: Config) -> Self:
        table = read_table(config.data.file, config.data)
        data = config.data.model_copy(update=table.reading)
        parts = split(table, data, time=data.time, ordered=True, group=data.group)
        layout = Layout.fit(parts.train, data)
        if layout.epoch is not None and config.model.kind == "equations":
            log.warning(
                f"The times are dates, so rates are per {data.time_unit}. data.time_unit changes that."
            )
        if data.interpolation is None:
            # An input that is mostly empty has been filled by holding, so it counts as level.
            level = stays_level(Cutter(parts, data, layout).records(parts.train))
            data = data.model_copy(update={"interpolation": "hold" if level else "fit"})
        cutter = Cutter(parts, data, layout)
        train = cutter.records(parts.train)
        check_training(train, data)
        config = config.model_copy(
            update={"data": data, "model": kinds.resolved(config.model, data, len(parts.train))}
        )
        task = cls(config, {"layout": layout.model_dump(), "scales": Scales.fit(train).model_dump()})
        kind = Amortised if isinstance(config.model, Encoded) else Course
        task.study = kind(config, task.system, task.linear, task.misfit, cutter, train, task.scratch)
        task.rows = len(parts.train)
        task._check_parts()
        return task

    def _check_parts(self) -> None:
        study = self.study
        self._check_positive(study.train)
        for part, read in (("validation", study.validation), ("test", study.test)):
            if len(getattr(study.parts, part)):
                advice = f"Lower data.warmup, hold out more rows, or set data.{part}: 0."
                records = read()
                check_scorable(records, self.data, f"The {part} rows have", advice)
                self._check_positive(records, everywhere=part == "validation")

    def _check_positive(self, records: Records, everywhere: bool = True) -> None:
        if self.misfit.logarithmic:
            wrong = (records.outputs <= 0).any(1) & (everywhere | ~records.scored)[:, None]
            for point, output in np.argwhere(wrong)[:1]:
                place = records.table.where(int(np.argmax(records.point == point)), self.data.outputs[output])
                raise DataError(
                    f"{place}: train.loss log_mse needs values above zero. Empty the cell or use nmse."
                )

    def defaults(self) -> dict[str, Any]:
        return self.study.defaults()

    def stages(self, train: Train) -> list[Stage]:
        return self.study.stages(train)

    def _scores(self, records: Records, outputs: np.ndarray) -> dict[str, Any]:
        scored = records.scored
        return regression_metrics(records.outputs[scored], outputs[scored][:, None], self.data.outputs)

    def results(self) -> Results:
        study = self.study
        parameters = study.parameters()
        runs = {"train": study.scored("train")}
        study.recentre(runs["train"][1])
        runs |= {
            part: study.scored(part) for part in ("validation", "test") if len(getattr(study.parts, part))
        }
        metrics = {part: self._scores(records, run.outputs) for part, (records, run) in runs.items()}
        part, (records, run) = list(runs.items())[-1]
        linear = study.baseline(records, part)
        rivals = {
            "linear": linear.outputs,
            "mean": np.broadcast_to(self.scales.outputs.mean, run.outputs.shape),
        }
        rivals["last_value"] = self._last_values(records)
        metrics["baselines"] = {name: self._scores(records, outputs) for name, outputs in rivals.items()}
        if parameters:
            metrics["parameters"] = parameters
        note_failures(records, run)
        if part == "test":
            note_ranges(self.system, self.layout, records)
        for remark in remarks(parameters):
            log.warning(remark)
        words = " ".join([verdict(metrics[part], metrics["baselines"], part=part), *remarks(parameters)])
        plots = run_plots(self.system, records, run, linear, part)
        return Results(metrics, words, self._comparison(records, run, part), plots)

    def _last_values(self, records: Records) -> np.ndarray:
        """Each record's last observation before the scored rows, or its first row's, held for ever."""
        values, point = means(records), np.arange(len(records.time))[:, None]
        first = records.edges[:-1][records.record, None]
        usable = ~np.isnan(values) & (~records.scored[:, None] | (point == first))
        latest = np.maximum.accumulate(np.where(usable, point, -1))
        return np.where(latest >= first, np.take_along_axis(values, latest, 0), self.scales.outputs.mean)

    def _keys(self, table: Table) -> pd.DataFrame:
        return table.frame([name for name in (self.data.group, self.data.time) if name and name in table])

    def _comparison(self, records: Records, run: FreeRun, part: str) -> pd.DataFrame:
        own = np.isin(records.table.rows, getattr(self.study.parts, part).rows)
        table, point = records.table.take(own), records.point[own]
        columns = {} if self.data.time else {"time": records.time[point]}
        for k, name in enumerate(self.data.outputs):
            columns |= {f"{name}_true": table.values(name, missing=True), name: run.outputs[point, k]}
        columns["warmup"] = ~records.scored[point]
        return pd.concat([self._keys(table), pd.DataFrame(columns)], axis=1)

    def _simulate(self, source: Any, only_warmup: bool) -> tuple[Records, FreeRun]:
        data = self.data
        needed = [
            data.time,
            data.group,
            *data.inputs,
            *data.covariates,
            *data.impulses.values(),
            *data.outputs,
        ]
        table = read_table(source, data, original=False).matching(filter(None, needed))
        if data.group not in table:
            data = data.model_copy(update={"group": None})
        records = read_records(table, data, self.layout, only_warmup=only_warmup)
        self._check_positive(records, everywhere=False)
        if not only_warmup:
            check_scorable(records, data, f"{table.source} has", "Give a longer record.")
        note_warmup(self.system, records)
        note_ranges(self.system, self.layout, records)
        run = free_run(self.system, self.misfit, records)
        note_failures(records, run)
        return records, run

    def predict(self, source: Any) -> pd.DataFrame:
        records, run = self._simulate(source, only_warmup=True)
        outputs = pd.DataFrame(run.outputs[records.point], columns=self.data.outputs)
        return pd.concat([self._keys(records.table), outputs], axis=1)

    def evaluate(self, source: Any) -> dict[str, Any]:
        records, run = self._simulate(source, only_warmup=False)
        return self._scores(records, run.outputs)

    def portable(self) -> Portable:
        return as_step(self.system, self.layout)


TASK = Dynamics
