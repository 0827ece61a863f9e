"""Deep optimal stopping (Becker, Cheridito and Jentzen, 2019): a network for each date, from the last."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from nnode.config.data import Reading
from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task, reported_part
from nnode.data import Table, read_table
from nnode.errors import ConfigError, RunError
from nnode.nn.families import build_map
from nnode.tasks.stopping import bounds, defaults, plots, recorded
from nnode.tasks.stopping.longstaff_schwartz import RegressionRule
from nnode.tasks.stopping.payoff import Payoff
from nnode.tasks.stopping.processes import GBM, Process, Simulator
from nnode.tasks.stopping.rule import Features, NetworkRule, PortableRule, Rule
from nnode.tasks.stopping.settings import GBMSettings
from nnode.tasks.stopping.simulation import (
    BASELINE,
    LOWER,
    SAMPLE,
    TRAINING,
    VALIDATION,
    BackwardInduction,
    SimulatedPaths,
    random_stream,
)
from nnode.tasks.stopping.stages import LOSSES, DateStage, TrainingData

SAMPLE_ENTRIES = 2**21
"""About how many numbers are in the sample of paths that fits the input scaling, or that is plotted."""


def _process(problem: Any, times: np.ndarray) -> Process | None:
    if problem.process is None:
        return None
    return (GBM if isinstance(problem.process, GBMSettings) else Simulator)(problem.process, times)


def _payoff(problem: Any, names: list[str], times: np.ndarray) -> Payoff:
    rate = getattr(problem.process, "rate", 0.0) if problem.rate is None else problem.rate
    return Payoff(problem.payoff, names, times, rate)


def _sample_paths(process: Process, seed: int, purpose: int) -> np.ndarray:
    """Return a small set of paths, [dates, paths, size]. For `TRAINING`, they start spread out."""
    rng = random_stream(seed, SAMPLE, purpose)
    count = int(np.clip(SAMPLE_ENTRIES // (len(process.times) * len(process.start)), 64, 8192))
    starts = process.training_starts(count, rng) if purpose == TRAINING else process.starts(count)
    return np.stack(list(process.simulate(starts, rng)))


def _lower_bound_metrics(estimate: tuple[float, float]) -> dict[str, float]:
    return {"lower": estimate[0], "lower_std_error": estimate[1]}


class Stopping(Task):
    """An optimal stopping problem, with a network for each date but the last. `rule` makes the decisions."""

    score = "loss"

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.names: list[str] = fitted["states"]
        self.times = np.array(fitted["times"])
        self.process = _process(config.problem, self.times)
        self.networks = nn.ModuleList(build_map(config.model, len(self.names) + 1, 1) for _ in self.times[1:])
        self.networks.to(self.dtype)
        features = Features.model_validate(fitted["features"])
        self.rule = NetworkRule(_payoff(config.problem, self.names, self.times), features, self.networks)
        self.recorded: dict[str, np.ndarray] = {}

    @classmethod
    def from_data(cls, config: Any) -> Self:
        """Read or simulate sample paths, fit the input scaling to them, and build the networks."""
        problem = config.problem
        parts: dict[str, np.ndarray] = {}
        if config.data is None:
            times = np.linspace(0, problem.maturity, problem.dates + 1)
            process = _process(problem, times)
            assert process is not None
            names = getattr(problem.process, "names", None) or recorded.default_names(len(process.start))
            sample, exchangeable = _sample_paths(process, config.seed, TRAINING), process.exchangeable
        else:
            data, times, parts = recorded.read_paths(config)
            config = config.model_copy(update={"data": data})
            names = data.states if data.group else recorded.default_names(1)
            sample, exchangeable = parts["train"][:, :: -(-parts["train"].size // SAMPLE_ENTRIES)], False
        features = Features.fit(sample, _payoff(problem, names, times), exchangeable=exchangeable)
        fitted = {"states": names, "times": times.tolist(), "features": features.model_dump()}
        task = cls(defaults.with_defaults(config, len(names), len(times) - 1), fitted)
        task.recorded = parts
        task.rows = parts["train"].shape[1] if parts else task.config.problem.paths.train
        return task

    def network_size(self) -> int:
        """Return the number of weights of one date's network."""
        return sum(parameter.numel() for parameter in self.networks[0].parameters())

    def defaults(self) -> dict[str, Any]:
        """Return the default loss, steps, batch size and learning rate."""
        assert self.rows is not None
        return defaults.training(self.rule.last, self.rows if self.recorded else None)

    def stages(self, train: Train) -> list[Stage]:
        """Return a stage for each date with a decision, the latest first."""
        if not isinstance(train.loss, str) or train.loss not in LOSSES:
            raise ConfigError(f"train.loss of a stopping rule is one of {', '.join(LOSSES)}.", "train.loss")
        assert self.rows is not None
        data = TrainingData(
            self.networks, BackwardInduction(self._training_states(self.rows, TRAINING), self.rule)
        )
        return [DateStage(date, data, LOSSES[train.loss]) for date in reversed(range(self.rule.last))]

    def _training_states(self, count: int, purpose: int) -> Callable[[int], np.ndarray]:
        """Return the function from a date to the training paths' states: the file's, or `count` simulated."""
        if self.process is None:
            return self.recorded["train"].__getitem__
        return SimulatedPaths(self.process, count, self.config.seed, purpose)

    def results(self) -> Results:
        """Estimate the rule's value, its upper bound if the process is simulated, and the baseline's."""
        assert self.rows is not None
        states = self._training_states(min(self.rows, defaults.BASELINE_PATHS), BASELINE)
        baseline_rule = RegressionRule(self.rule.payoff, self.rule.features, states)
        if self.process is None:
            metrics: dict[str, Any] = {
                name: _path_metrics(self.rule, paths) for name, paths in self.recorded.items()
            }
            part = reported_part(metrics)
            paths = self.recorded[part]
            baseline = _path_metrics(baseline_rule, paths)
        else:
            part, paths = "test", _sample_paths(self.process, self.config.seed, LOWER)
            metrics, baseline = self._simulated_scores(self.process, baseline_rule)
        if "validation" in metrics:
            metrics["validation"]["loss"] = -metrics["validation"]["lower"]
        metrics["baselines"] = {"longstaff_schwartz": baseline}
        dates, earned = self.rule.apply_to_paths(paths)
        stopped = pd.DataFrame(paths[dates, np.arange(len(dates))], columns=self.names)
        when = pd.DataFrame({"date": dates, "t": self.times[dates], "discounted_payoff": earned})
        figures = plots.exercise_regions(self.rule, paths)
        figures.append(
            plots.stopping_times({"network": self.rule, "Longstaff-Schwartz": baseline_rule}, paths)
        )
        predictions = pd.concat([when, stopped], axis=1) if part == "test" else None
        return Results(metrics, _verdict(metrics[part], baseline, part), predictions, figures)

    def _simulated_scores(
        self, process: Process, baseline_rule: Rule
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """Return the rule's validation and test metrics, and the baseline's, each from new paths."""
        counts, seed = self.config.problem.paths, self.config.seed
        fewer = max(counts.lower // 8, 100)
        test = _lower_bound_metrics(bounds.lower_bound(self.rule, process, counts.lower, seed, LOWER))
        if counts.outer:
            gap, error = bounds.duality_gap(self.rule, process, counts.outer, counts.inner, seed)
            test |= {
                "upper": test["lower"] + gap,
                "upper_std_error": math.hypot(test["lower_std_error"], error),
            }
        validation = _lower_bound_metrics(bounds.lower_bound(self.rule, process, fewer, seed, VALIDATION))
        baseline = _lower_bound_metrics(bounds.lower_bound(baseline_rule, process, 2 * fewer, seed, LOWER))
        return {"validation": validation, "test": test}, baseline

    def _read(self, source: Any) -> tuple[Table, list[str]]:
        """Return the table and the names of its state columns. A single state may be called S."""
        data = self.config.data
        table = read_table(source, data or Reading(), original=False).matching([*self.names, "t", "date"])
        if self.names == ["S1"] and "S1" not in table and "S" in table:
            return table, ["S"]
        return table, self.names

    def predict(self, source: Any) -> pd.DataFrame:
        """Return `decision` and the undiscounted `payoff` for each row, which has a time and the states."""
        table, names = self._read(source)
        dates = recorded.dates_in(table, self.times, self.config.data and self.config.data.time)
        states = table.numbers(names)
        stops, rewards = np.zeros(len(table), bool), np.zeros(len(table))
        for date in np.unique(dates).tolist():
            rows = dates == date
            stops[rows], rewards[rows] = (
                self.rule.decide(date, states[rows])[0],
                self.rule.payoff(date, states[rows]),
            )
        index = source.index if isinstance(source, pd.DataFrame) and len(source) == len(table) else None
        return pd.DataFrame({"decision": np.where(stops, "stop", "continue"), "payoff": rewards}, index)

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the rule's mean discounted reward, `lower`, and its standard error on a table of paths."""
        table, names = self._read(source)
        data = self.config.data
        layout = (
            (data.group, data.time, data.states) if data else ("path", "t" if "t" in table else None, names)
        )
        if not data and "date" in table:
            table = table.take(np.argsort(table.values("date"), kind="stable"))
        paths, times = recorded.paths_in(table, *layout)
        recorded.check_dates(table.source, paths, times, self.times)
        return _path_metrics(self.rule, paths)

    def portable(self) -> Portable:
        """Return the rule as one module for export. The payoff must be a formula."""
        if self.rule.payoff.formula is None:
            raise RunError("A rule whose payoff is Python code cannot be exported. Use nnode.load to run it.")
        scaler, rng = self.rule.features.scaler, np.random.default_rng(0)
        states = scaler.inverse(rng.uniform(-1, 1, (32, len(scaler.mean))))[:, :-1]
        example = torch.tensor(np.column_stack([np.arange(32) % len(self.times), states]), dtype=self.dtype)
        return Portable(PortableRule(self.rule), example.to(self.device), ["date", *self.names], ["stop"])


def _path_metrics(rule: Rule, paths: np.ndarray) -> dict[str, float]:
    """Return the rule's mean reward and its standard error on `paths` [dates, paths, size]."""
    return _lower_bound_metrics(bounds.mean_and_error([rule.apply_to_paths(paths)[1]]))


def _verdict(scores: dict[str, float], baseline: dict[str, float], part: str) -> str:
    """Return the report's summary. A difference from the baseline counts if over two standard errors."""

    def shown(values: dict[str, float], name: str) -> str:
        return f"{values[name]:.5g} ± {values[f'{name}_std_error']:.2g}"

    opening = f"The rule earns {shown(scores, 'lower')} on the {part} paths"
    if "upper" in scores:
        opening += f", and no rule can earn more than {shown(scores, 'upper')}"
    lead = scores["lower"] - baseline["lower"]
    clear = abs(lead) > 2 * math.hypot(scores["lower_std_error"], baseline["lower_std_error"])
    comparison = "within sampling error of" if not clear else "better than" if lead > 0 else "worse than"
    caution = " These paths trained it, so new ones may earn less." if part == "train" else ""
    return f"{opening}. It is {comparison} Longstaff-Schwartz ({shown(baseline, 'lower')}).{caution}"


TASK = Stopping
