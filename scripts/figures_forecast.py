"""The figures of reading tables and of forecasting."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import ROOT, main, train

sys.path.insert(0, str(ROOT))

FAMILIES = ("mlp", "resnet", "neural_ode", "rnn")
TABLES = {
    # The rows, and the kind of each column: n for numbers, d for dates and t for text.
    "dynamics/lynx_hare.csv": (21, "nnn"),
    "dynamics/pendulum.csv": (556, "nnn"),
    "dynamics/pendulum_raw.txt": (556, "nnnn"),
    "dynamics/phenobarbital.csv": (744, "nnnntnnn"),
    "dynamics/silverbox.csv": (131_072, "nn"),
    "dynamics/tanks.csv": (1024, "nnnnn"),
    "dynamics/theophylline.csv": (132, "nnnnnn"),
    "images/mnist_5k.csv.gz": (5000, "n" * 785),
    "series/ETTh1.csv": (17_420, "d" + "n" * 7),
    "series/^GSPC.csv": (24_114, "d" + "n" * 6),
    "series/air_quality.csv": (9357, "d" + "n" * 14),
    "series/airline.csv": (144, "dn"),
    "series/melbourne.csv": (3650, "dn"),
    "series/shiller.csv": (1866, "d" + "n" * 9),
    "tables/auto_mpg.data": (398, "n" * 8 + "t"),
    "tables/concrete.csv": (1030, "n" * 9),
    "tables/concrete_raw.txt": (1030, "n" * 9),
    "tables/energy.xlsx": (768, "n" * 10),
    "tables/penguins.csv": (344, "ttnnnntn"),
    "tables/penguins_raw.csv": (344, "tnttttttdnnnntnnt"),
    "tables/wine_red.csv": (1599, "n" * 12),
}

# Prints the peak memory, and the time at which the first step was done.
PROBE = """
import re, sys, time, nnode
times = []
data = {"file": sys.argv[2], "target": "x0"} | ({"lags": 48} if sys.argv[1] == "forecast" else {})
train = {"steps": 20, "callbacks": [lambda progress: times.append(time.time())]}
nnode.train({"task": sys.argv[1], "data": data, "train": train}, out=sys.argv[3])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], times[0])
"""


def files(data):
    from nnode.data import read_table

    start, right = time.perf_counter(), 0
    for name, expected in TABLES.items():
        table = read_table(data / name, quiet=True)
        right += (len(table), "".join(table.kind(column)[0] for column in table.names)) == expected
    yield (
        "Files read with the right shape and types",
        f"{right} of {len(TABLES)}",
        time.perf_counter() - start,
    )


def million(_):
    """Linux only, where a process can read its own peak memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1_000_000, 20))).add_prefix("x")
        frame.round(6).to_csv(folder / "large.csv", index=False)
        frame[:2000].to_csv(folder / "small.csv", index=False)
        for task in ("regression", "forecast"):
            peaks = []
            for file in ("small.csv", "large.csv"):
                line = [sys.executable, "-c", PROBE, task, folder / file, folder / f"{task}-{file}.run"]
                start = time.time()
                kilobytes, first_step = subprocess.check_output(line, cwd=ROOT).split()
                peaks.append(1024 * int(kilobytes))
            label = f"A million rows, {task}: memory in tables, and seconds to the first step"
            yield label, (peaks[1] - peaks[0]) / (4 * frame.size), float(first_step) - start


def _families(data):
    for kind in FAMILIES:
        yield kind, train({"task": "forecast", "data": data, "model": {"kind": kind}})


def _coverage(label, run):
    return f"{label}: coverage of the 90% interval", f"{run.metrics['test']['coverage']:.1%}", 0


def bikes(data):
    settings = {"file": data / "series/bike.csv", "time": "when", "target": "cnt", "horizon": 24}
    for known in ([], ["holiday", "workingday", "weathersit", "temp", "hum", "windspeed"]):
        label = f"Bike rentals, {len(known)} known columns"
        for kind, run in _families(settings | {"known": known}):
            yield f"{label}, {kind}: RMSE", run.metrics["test"]["rmse"], run.seconds
            yield _coverage(f"{label}, {kind}", run)
        for name in ("linear", "trees"):
            yield f"{label}, {name} baseline", run.metrics["baselines"][name]["rmse"], 0


def etth1(data):
    settings = {
        "file": data / "series/ETTh1.csv",
        "time": "date",
        "target": ["HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT"],
        "lags": 336,
        "horizon": 96,
        "rows": "0:8640",
        "validation": {"rows": "8640:11520"},
        "test": {"rows": "11520:14400"},
    }
    for kind, run in _families(settings):
        yield f"ETTh1, {kind}: standardized MSE", run.metrics["test"]["standardized_mse"], run.seconds
        yield _coverage(f"ETTh1, {kind}", run)
    for name in ("linear", "last_value"):
        yield f"ETTh1, {name} baseline", run.metrics["baselines"][name]["standardized_mse"], 0


def airline(data):
    file = data / "series/airline.csv"
    settings = {"file": file, "time": "Month", "target": "Passengers", "test": {"from": "1959-01-01"}}
    for horizon in (1, 24):
        for kind, run in _families(settings | {"horizon": horizon}):
            yield f"Airline, horizon {horizon}, {kind}: RMSE", run.metrics["test"]["rmse"], run.seconds
            yield _coverage(f"Airline, horizon {horizon}, {kind}", run)
        for name in ("linear", "trees", "seasonal"):
            yield f"Airline, horizon {horizon}, {name} baseline", run.metrics["baselines"][name]["rmse"], 0


def returns(data):
    settings = {
        "file": data / "series/^GSPC.csv",
        "time": "Date",
        "derive": {"r": "diff(log(`Adj Close`))", "volatility": "rolling_std(r, 21)"},
        "target": "r",
        "features": ["r", "volatility", "Volume"],
        "lags": 5,
        "test": {"from": "2015-01-01"},
    }
    for kind, run in _families(settings):
        r2 = run.metrics["test"]["r2_vs_mean"]
        yield f"S&P 500, {kind}: R² against the historical mean", f"{r2:.2%}", run.seconds
        yield _coverage(f"S&P 500, {kind}", run)


if __name__ == "__main__":
    main({figure.__name__: figure for figure in (files, million, bikes, etth1, airline, returns)})
