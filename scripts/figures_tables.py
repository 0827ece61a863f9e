"""Regression and classification on public tables, and on a million simulated rows."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from measuring import ROOT, main, train

FAMILIES = ("mlp", "resnet", "neural_ode")

# In a process of its own, so that the peak is that of one run.
WATCHED_RUN = """
import resource, sys, time
start = time.perf_counter()
import nnode

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

def run(file, **train):
    config = {"task": "regression", "data": {"file": file, "target": "y"}, "train": train}
    return nnode.train(config, out=file + ".run")

began = []
result = run(sys.argv[1], callbacks=lambda _: began.append(time.perf_counter()), steps=int(sys.argv[2]))
print(began[0] - start, peak())
"""


def concrete(data):
    for kind in FAMILIES:
        table = {"file": data / "tables/concrete.csv", "target": "strength"}
        run = train({"task": "regression", "data": table, "model": {"kind": kind}})
        yield f"Concrete, {kind}, test RMSE", run.metrics["test"]["rmse"], run.seconds


def penguins(data):
    for kind in FAMILIES:
        table = {"file": data / "tables/penguins.csv", "target": "species"}
        run = train({"task": "classification", "data": table, "model": {"kind": kind}})
        yield f"Penguins, {kind}, test accuracy", run.metrics["test"]["accuracy"], run.seconds


def splits(data):
    lines = (data / "tables/concrete_raw_test_rows.txt").read_text().splitlines()
    for kind in FAMILIES[:2]:
        runs = []
        for line in lines:
            test = {"rows": [int(row) for row in line.split()]}
            table = {"file": data / "tables/concrete_raw.txt", "target": "column_9", "test": test}
            runs.append(train({"task": "regression", "data": table, "model": {"kind": kind}}))
        score = mean(run.metrics["test"]["rmse"] for run in runs)
        yield f"Concrete, 20 splits, {kind}, mean test RMSE", score, mean(run.seconds for run in runs)


def million(_):
    x = np.random.default_rng(0).normal(size=(1_000_000, 19))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.sin(x[:, 0]) + x[:, 1] * x[:, 2])
    measured = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1000, len(frame)):
            file = Path(folder) / f"{rows}.csv"
            frame[:rows].to_csv(file, index=False, float_format="%.5f")
            line = [sys.executable, "-c", WATCHED_RUN, str(file), "200"]
            printed = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stdout
            measured.append([float(word) for word in printed.split()])
    (_, small), (seconds, large) = measured
    ratio = (large - small) / (frame.size * 4 / 2**20)
    yield "A million rows: memory over the table as float32; seconds to the first step", ratio, seconds


main({figure.__name__: figure for figure in (concrete, penguins, splits, million)})
