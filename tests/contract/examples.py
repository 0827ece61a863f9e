"""Each config in configs/, cut down to a moment's work."""

from pathlib import Path

import pandas as pd

from nnode.config.loading import Draft
from nnode.data.builtin import simulate

CONFIGS = Path(__file__).parents[2] / "configs"
EXAMPLES = {str(path.relative_to(CONFIGS).with_suffix("")): path for path in sorted(CONFIGS.rglob("*.yaml"))}
ONE_OF_EACH_TASK = [
    "classification_resnet",
    "density_neural_ode",
    "dynamics_neural_ode",
    "forecast_mlp",
    "pde_mlp",
    "regression_neural_ode",
    "sequences_neural_cde",
    "steady_states_mlp",
    "stopping_mlp",
]
MOST_ROWS = 200
SMALLER = {"pde": {"problem.points": 64, "problem.tolerance": 0}, "steady_states": {"train.steps": 90}}


class Example:
    def __init__(self, name):
        self.path = EXAMPLES[name]
        config = Draft(self.path).data
        self.task, self.data, self.problem = config["task"], config.get("data"), config.get("problem")
        self.overrides = {"train.steps": 40, "train.patience": 0} | SMALLER.get(self.task, {})
        if config.get("model", {}).get("kind") in ("mlp", "resnet", "neural_ode", "neural_cde", "ode_rnn"):
            self.overrides["model.width"] = 8
        self.frame = self.altered = None
        if self.data:
            self._split(simulate(self.data["file"].removeprefix("builtin:"))[:MOST_ROWS])

    def _split(self, frame):
        """Hold out known cells, and make a second table that differs in just those."""
        test, group = self.data.get("test"), self.data.get("group")
        kept = [self.data.get("time"), self.data.get("stable")]
        rows, columns = slice(None), frame.select_dtypes("float").columns.drop(kept, "ignore")
        if isinstance(test, dict) and "columns" in test:
            columns = list(test["columns"].values())
        else:
            start = len(frame) * 3 // 4
            start = int((frame[group] == frame[group][start]).argmax()) if group else start
            rows, self.overrides["data.test"] = slice(start, None), {"rows": f"{start}:"}
        self.frame, self.altered = frame, frame.copy()
        # A walk-forward refit trains on the earlier test rows, as it is meant to.
        self.altered.loc[slice(len(frame) - 1, None) if "refits" in self.data else rows, columns] *= 1.25

    def settings(self, frame):
        return self.overrides | ({} if frame is None else {"data.file": frame})

    @property
    def inputs(self):
        """A table to predict from."""
        if self.data:
            return self.frame
        if self.task == "pde":
            return pd.DataFrame(
                {name: [0.7, 0.9] for name in self.problem["domain"] | self.problem.get("family", {})}
            )
        if self.task == "stopping":
            return pd.DataFrame({"date": [1, 8, 9], "S1": [90, 170, 110], "S2": [100, 95, 80]})
        raise NotImplementedError
