"""`task: steady_states`: learns a system's steady states from observed ones, without its equations."""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Portable, Results, Stage, Task, reported_part
from nnode.data import Scaler, Table, read_table
from nnode.errors import ConfigError, DataError
from nnode.nn.standardize import Standardize
from nnode.tasks.steady_states import plots
from nnode.tasks.steady_states.network import SolutionNetwork, bump_widths, solution_function
from nnode.tasks.steady_states.observations import (
    StateSets,
    points_of,
    split_points,
    stability_words,
    state_sets,
)
from nnode.tasks.steady_states.scores import nearest, set_scores
from nnode.tasks.steady_states.stages import CountStage, SolutionStage, StateTensors
from nnode.tasks.verdict import verdict

DEFAULT_SIZES = {
    "mlp": {"width": 64, "depth": 4},
    "resnet": {"width": 48, "depth": 3},
    "neural_ode": {"width": 48},
}
DEFAULT_SOLVER = {"method": "rk4", "steps": 1, "rtol": 1e-3, "atol": 1e-4}
LANDMARKS = 8192
"""The number of starting points for the search for states."""
FAR_AWAY = 100.0
"""The coordinate, in the unit box's units, that fills unused slots in training."""


class SteadyStates(Task):
    """Predicts the steady states at given parameters.

    `scaler` standardises the parameters, and `box` maps the training states to the unit box.
    """

    score = "set_error"

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.scaler, self.box = (
            Scaler.model_validate(fitted["parameters"]),
            Scaler.model_validate(fitted["box"]),
        )
        self.network = SolutionNetwork(config, fitted["most"], LANDMARKS).to(self.dtype)
        self.parts: dict[str, StateSets] = {}

    @classmethod
    def from_data(cls, config: Any) -> Self:
        """Read and split the observed states, and fit the scalers and the landmarks to the training part."""
        table = read_table(config.data.file, config.data)
        data = config.data.model_copy(update=table.reading)
        tables = split_points(table, data)
        parts = {name: state_sets(part, data) for name, part in tables.items()}
        train = parts["train"]
        states = train.states[train.filled]
        if not len(states):
            raise DataError(f"{table.source} has no state in any of its training rows.")
        if data.stable and np.isnan(train.stable).all():
            raise DataError(
                f"{table.source}, column {data.stable} is empty in every training row with a state."
            )
        box = Scaler(
            mean=states.min(axis=0).tolist(), scale=[span or 1.0 for span in np.ptp(states, axis=0).tolist()]
        )
        fitted = {
            "parameters": Scaler.fit(train.parameters).model_dump(),
            "box": box.model_dump(),
            "most": int(train.counts.max()),
            "stability_words": stability_words(tables["train"], data.stable) if data.stable else [],
        }
        model = config.model.with_defaults(
            **DEFAULT_SIZES.get(config.model.kind, {}), activation="silu", solver=DEFAULT_SOLVER
        )
        task = cls(config.model_copy(update={"data": data, "model": model}), fitted)
        task.parts, task.rows = parts, len(train)
        task.network.landmarks.copy_(torch.from_numpy(_landmarks(box.transform(train.states), train.filled)))
        return task

    def defaults(self) -> dict[str, Any]:
        return {"steps": 6000, "batch_size": 64, "lr": 1e-2, "warmup": 0.05, "clip": 1.0, "loss": "mse"}

    def stages(self, train: Train) -> list[Stage]:
        """Return the stage for the number of states, then that for the solution function."""
        if train.loss != "mse":
            raise ConfigError("The solution function is fitted by mse. Leave train.loss out.", "train.loss")
        parts = {name: self._as_tensors(sets) for name, sets in self.parts.items() if name != "test"}
        return [CountStage(self.network, parts), SolutionStage(self.network, parts)]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def _as_tensors(self, sets: StateSets) -> StateTensors:
        """Return `sets` as the scaled tensors that training reads."""
        states = self.box.transform(sets.states)
        return StateTensors(
            self._tensor(self.scaler.transform(sets.parameters)),
            self._tensor(np.nan_to_num(states, nan=FAR_AWAY)),
            self._tensor(sets.stable),
            self._tensor(sets.counts).long(),
            self._tensor(bump_widths(states)),
        )

    def find(self, parameters: np.ndarray) -> StateSets:
        """Return the states at each row of `parameters`, in increasing order of their first column."""
        scaled = self._tensor(self.scaler.transform(parameters).clip(-1e6, 1e6))
        states, stable = (found.cpu().double().numpy() for found in self.network.find(scaled))
        order = np.arange(len(states))[:, None], states[..., 0].argsort(axis=1)
        stable = stable if self.config.data.stable else np.full_like(stable, np.nan)
        return StateSets(parameters, self.box.inverse(states[order]), stable[order])

    def _scores(self, truth: StateSets, found: StateSets) -> dict[str, float]:
        return set_scores(truth, found, np.array(self.box.scale))

    def _frame(self, sets: StateSets) -> pd.DataFrame:
        return sets.frame(self.config.data, self.fitted["stability_words"])

    def results(self) -> Results:
        """Score each part, and compare with copying the states of the nearest training point."""
        data, train = self.config.data, self.parts["train"]
        found = {name: self.find(sets.parameters) for name, sets in self.parts.items()}
        metrics: dict[str, Any] = {name: self._scores(sets, found[name]) for name, sets in self.parts.items()}
        part = reported_part(self.parts)
        truth, scores = self.parts[part], metrics[part]
        # On the training points this baseline would be exact, so it is left out there.
        baselines = (
            {}
            if part == "train"
            else {"nearest": nearest(train, truth.parameters, np.array(self.scaler.scale))}
        )
        metrics["baselines"] = {name: self._scores(truth, guess) for name, guess in baselines.items()}
        opening = f"The number of states is right at {scores['count_accuracy']:.1%} of the {part} parameters."
        figures = plots.branches(self.find, train, data)
        if len(data.parameters) > 1:
            figures.insert(0, plots.phase_diagram(self.find, train, data))
        return Results(
            metrics,
            f"{opening} {verdict(scores, metrics['baselines'], self.score, part)}",
            self._side_by_side(truth, found[part]) if part == "test" else None,
            figures,
        )

    def _side_by_side(self, truth: StateSets, found: StateSets) -> pd.DataFrame:
        """Return a table of each point's true states beside those found, both in increasing order."""
        data = self.config.data
        frames = [self._frame(sets).sort_values(data.states[0], kind="stable") for sets in (truth, found)]
        keys = [
            [*(frame[name] for name in data.parameters), frame.groupby(data.parameters).cumcount()]
            for frame in frames
        ]
        true, predicted = (
            frame.set_index(key)[data.output_columns()] for frame, key in zip(frames, keys, strict=True)
        )
        return true.add_suffix("_true").join(predicted, how="outer").sort_index().droplevel(-1).reset_index()

    def _read(self, source: Any) -> Table:
        data = self.config.data
        return read_table(source, data, original=False).matching([*data.parameters, *data.output_columns()])

    def predict(self, source: Any) -> pd.DataFrame:
        """Return a row for each predicted state, at each distinct setting of the parameters in `source`."""
        return self._frame(self.find(points_of(self._read(source), self.config.data.parameters)[1]))

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return `set_scores` on a table of observed states."""
        truth = state_sets(self._read(source), self.config.data)
        return self._scores(truth, self.find(truth.parameters))

    def portable(self) -> Portable:
        """Return the networks' outputs as one module for export. It leaves out the search for peaks."""
        data, rng = self.config.data, np.random.default_rng(0)
        parameters = self.scaler.inverse(rng.uniform(-1, 1, (32, len(data.parameters))))
        states = self.box.inverse(self.network.landmarks[:32].cpu().numpy())
        outputs = ["solution function", "probability of stability"]
        outputs += [f"probability of {count} states" for count in range(self.network.max_states + 1)]
        example = self._tensor(np.hstack([parameters, states]))
        return Portable(SolutionFunction(self), example, [*data.parameters, *data.states], outputs)


class SolutionFunction(nn.Module):
    """Maps rows of (parameters, state) in the user's units to Φ, P(stable), and P(count) for each count."""

    def __init__(self, task: SteadyStates) -> None:
        super().__init__()
        self.network, self.split = task.network, len(task.scaler.mean)
        mean, scale = task.scaler.mean + task.box.mean, task.scaler.scale + task.box.scale
        self.standardize = Standardize(mean, scale).to(task.device, task.dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = self.standardize(x)
        parameters, states = x[:, : self.split], x[:, None, self.split :]
        y = self.network.inner_products(self.network.parameter_features(parameters)[0], states)[:, 0]
        return torch.cat(
            [solution_function(y[:, :1]), y[:, 1:].sigmoid(), self.network.counter(parameters).softmax(1)], 1
        )


def _landmarks(states: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """Return the starting points [LANDMARKS, size] of the search for peaks. A grid would be too large.

    They are random ones of the training `states` [points, slots, size], each moved by up to a few widths δ
    of its peak. `filled` [points, slots] marks the slots that hold a state.
    """
    rng = np.random.default_rng(0)
    points, slots = rng.choice(np.argwhere(filled), LANDMARKS).T
    spread = (bump_widths(states)[points] + 0.02) * rng.uniform(0, 2, LANDMARKS) / states.shape[2] ** 0.5
    return states[points, slots] + spread[:, None] * rng.standard_normal((LANDMARKS, states.shape[2]))


TASK = SteadyStates
