"""A whole trajectory fit, start-up included: `nnode train` beside `diffrax_fit.py`, to the same test error.

nnode runs with its defaults. The Diffrax script doubles its steps until its median error over the seeds is
as low, or the steps reach their limit. It needs the `peers` extra.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from measuring import ROOT, train

FEWEST_STEPS = 600


def with_nnode(file, seed):
    clock, *states = file.read_text().partition("\n")[0].split(",")
    data = {"file": file, "time": clock, "outputs": states}
    run = train({"task": "dynamics", "data": data, "model": {"kind": "neural_ode"}, "seed": seed})
    return run.metrics["test"]["rmse"], run.seconds


def with_diffrax(file, seed, steps):
    line = [sys.executable, ROOT / "scripts/diffrax_fit.py", file, f"--seed={seed}", f"--steps={steps}"]
    began = time.perf_counter()
    error = float(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    return error, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a plain CSV with a header: the time, then the states")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--most-steps", type=int, default=4800)
    arguments = parser.parse_args()

    def medians(fit, *rest):
        runs = [fit(arguments.file, seed, *rest) for seed in range(arguments.seeds)]
        return map(median, zip(*runs, strict=True))

    goal, ours = medians(with_nnode)
    print("| Fit | Test RMSE | Seconds | Times nnode's |\n|---|---|---|---|")
    print(f"| nnode, defaults | {goal:.3g} | {ours:.1f} | 1 |", flush=True)
    steps = FEWEST_STEPS
    while steps <= arguments.most_steps:
        error, seconds = medians(with_diffrax, steps)
        print(
            f"| Diffrax, {steps:,} steps | {error:.3g} | {seconds:.1f} | {seconds / ours:.1f} |", flush=True
        )
        if error <= goal:
            break
        steps *= 2


if __name__ == "__main__":
    main()
