"""Where the time goes in every task: through the command and through Python, on two sizes of input.

The larger input is the example's table ten times over, or ten times the points or paths of its problem.
Start-up is what the command takes beyond the same call in a Python that has already made one.
"""

import argparse
import io
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, redirect_stderr
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import pandas as pd
from measuring import ROOT, command, start

EXAMPLES = {
    "regression": "regression_mlp.yaml",
    "classification": "classification_resnet.yaml",
    "dynamics": "pendulum.yaml",
    "forecast": "forecast_mlp.yaml",
    "sequences": "sequences_neural_cde.yaml",
    "density": "density_neural_ode.yaml",
    "steady_states": "steady_states_mlp.yaml",
    "pde": "pde_mlp.yaml",
    "stopping": "stopping_mlp.yaml",
}
PROBLEMS = {
    "pde": ({"problem.points": 256}, {"x": 0.5, "t": 0.5}),
    "stopping": (
        {"problem.paths.train": 20_000, "problem.paths.lower": 100_000, "problem.paths.outer": 100},
        {"date": 5, "S1": 120, "S2": 90},
    ),
}
"""For a task without a table: the smaller size, and a row to predict."""
PARTS = {
    "reading": "nnode.runs.job.Job.__init__",
    "training": "nnode.training.loop.Loop.run",
    "validation": "nnode.training.phase.PhaseRunner.validate",
    "logging": "nnode.training.loop.Loop._log",
    "checkpoints": "nnode.training.loop.Loop._checkpoint",
    "scoring": "nnode.runs.outputs.write_results",
    "figures": "nnode.runs.figures.draw",
}


class Clock:
    """Seconds in each part, without those of the parts that it calls."""

    def __init__(self):
        self.seconds, self.current = Counter(), None

    def timed(self, part, function):
        @wraps(function)
        def call(*arguments, **keywords):
            outer, self.current, began = self.current, part, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self.current, spent = outer, time.perf_counter() - began
                self.seconds.update({part: spent, outer: -spent})

        return call


def repeated(frame, data, times):
    """Copies of a table as further records, or later in time."""
    copies = []
    for index in range(times):
        copy = frame.copy()
        if group := data.get("group"):
            copy[group] = copy.get(group, pd.Series("", copy.index)).astype(str) + f"-{index}"
        elif column := data.get("time"):
            span = frame[column].iloc[-1] - frame[column].iloc[0]
            copy[column] += index * (span + span / (len(frame) - 1))
        copies.append(copy)
    return pd.concat(copies)


def measure(task, times, folder, overrides):
    import nnode
    from nnode.config.loading import Draft, parse_overrides
    from nnode.data.builtin import simulate

    config, table = ROOT / "configs" / EXAMPLES[task], folder / "table.csv"
    if data := Draft(config).data.get("data"):
        if task == "dynamics" and times > 1:
            # Joined end to end, the copies would be no trajectory of any system.
            data, overrides = data | {"group": "record"}, ["data.group=record", *overrides]
        repeated(simulate(data["file"].removeprefix("builtin:")), data, times).to_csv(table, index=False)
        overrides = [f"data.file={table}", *overrides]
    else:
        settings, inputs = PROBLEMS[task]
        overrides = [*(f"{key}={value * times}" for key, value in settings.items()), *overrides]
        pd.DataFrame(inputs, range(1000 * times)).to_csv(table, index=False)
    clock = Clock()
    with ExitStack() as stack, redirect_stderr(io.StringIO()):
        nnode.train(config, parse_overrides(overrides) | {"train.steps": 20}, out=folder / "warm")
        for part, name in PARTS.items():
            stack.enter_context(patch(name, clock.timed(part, resolve_name(name))))
        began = time.perf_counter()
        run = nnode.train(config, parse_overrides(overrides), out=folder / "python")
        python = time.perf_counter() - began
        clock.timed("predict", nnode.predict)(run.path, table)
    _, whole = command("train", config, *overrides, "--out", folder / "command")
    pd.read_csv(table, nrows=100).to_csv(table, index=False)
    predicting = min(command("predict", run.path, table)[1] for _ in range(2))
    # The two training loops do the same work, so only noise sets them apart.
    noise = nnode.load(folder / "command").about["training_seconds"] - run.about["training_seconds"]
    return [
        whole,
        whole - python - noise,
        python,
        *map(clock.seconds.__getitem__, [*PARTS, "predict"]),
        predicting,
    ]


def start_up():
    def seconds(launch):
        began = time.perf_counter()
        launch().wait()
        return time.perf_counter() - began

    def quietly(*arguments):
        return lambda: start(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    launches = {
        "`nnode --help`": quietly("--help"),
        "A config error": quietly("train", ROOT / "configs/dynamics_neural_ode.yaml", "model.widht=8"),
        "`import torch`": lambda: subprocess.Popen([sys.executable, "-c", "import torch"]),
    }
    print("| Command | Seconds |\n|---|---|")
    for label, launch in launches.items():
        print(f"| {label} | {statistics.median(seconds(launch) for _ in range(5)):.2f} |", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["start-up", *EXAMPLES], default=["start-up", *EXAMPLES])
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="such as train.steps=200")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    arguments = parser.parse_args()
    logging.getLogger("nnode").setLevel(logging.ERROR)
    if "start-up" in arguments.only:
        start_up()
    if tasks := [task for task in EXAMPLES if task in arguments.only]:
        columns = ["Task", "Input", "`nnode train`", "start-up", "`nnode.train`", *PARTS]
        columns += ["`nnode.predict`", "`nnode predict`, 100 rows"]
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for task in tasks:
        for times in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                cells = " | ".join(
                    f"{value:.2f}" for value in measure(task, times, Path(folder), arguments.set)
                )
            print(f"| {task} | ×{times} | {cells} |", flush=True)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
