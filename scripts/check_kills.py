"""Kill training at random moments, resume it, and compare the result with an unbroken run's, bit for bit.

Each job is a config of configs/, cut down to about a second. Every command runs in a fork of this process,
which has imported nnode and done nothing else, so a resumed run knows only what its folder holds.
"""

import argparse
import importlib
import json
import math
import os
import pkgutil
import random
import signal
import sys
import tempfile
import threading
import time
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import sklearn.ensemble  # noqa: F401 (for the baselines, which every fork would else import)
from measuring import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

sys.path.insert(0, str(ROOT))
import nnode.cli
import nnode.runs.figures

CHAIN = "train.optimizer=[{name: adam, steps: 12}, {name: lbfgs, steps: 4}, {name: lm, steps: 4}]"
SMALL_PDE = ["problem.points=64", "model.width=6", "model.depth=3"]
JUMP = "problem.conditions=[{where: {t: 0}, u: x > 0}, {where: boundary, u: 0}]"
JOBS = {
    "regression_ensemble": ["regression_mlp", "model.members=3", "model.width=8", "train.steps=150"],
    "classification": ["classification_resnet", "model.width=8", "train.steps=100"],
    "images": ["images_resnet", "model.width=4", "train.steps=24", "train.batch_size=16"],
    "forecast_cross_validated": ["forecast_mlp", "model.members=3", "model.width=8", "train.steps=200"],
    "sequences": ["sequences_neural_cde", "model.width=4", "train.steps=16", "train.batch_size=16"],
    "density": ["density_neural_ode", "model.width=4", "train.steps=48", "train.batch_size=32"],
    "dynamics_three_optimisers": ["dynamics_neural_ode", "model.width=4", CHAIN],
    "dynamics_equations": ["dynamics_equations", "train.steps=24"],
    "dynamics_likelihood": ["dynamics_population", "train.steps=12"],
    "dynamics_neural_sde": ["dynamics_neural_sde", "model.width=4", "train.steps=8"],
    "steady_states": ["steady_states_mlp", "model.width=8", "train.steps=60"],
    "stopping": ["stopping_mlp", "model.width=8", "train.steps=100", "problem.dates=3"],
    "pde_marching": ["pde_mlp", *SMALL_PDE, JUMP, "train.steps=24"],
    "pde_energy": ["pde_ritz", *SMALL_PDE, "train.steps=16"],
    "pde_guess_and_picard": [
        *("pde_picard", *SMALL_PDE, "train.steps=24"),
        *("problem.guess=x*(1 - x)", "problem.picard.iterations=3"),
    ],
}
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
KILLS_OF_A_RUN = 5
"""Each resume is killed in turn, up to this many. If the result then differs, all of them count as failed."""
POLL_SECONDS = 0.002


def written_at(run):
    """Return when run.json was last written, or None if it has not been."""
    return (run / "run.json").stat().st_mtime_ns if (run / "run.json").exists() else None


def about(run):
    return json.loads((run / "run.json").read_bytes())


def kill_at(moment, how, run, before, elapsed):
    """Send this process the signal `how`, `moment` seconds after `written_at(run)` ceases to be `before`.

    They are seconds of processor time, which other programs do not stretch. `elapsed` keeps their count.
    """
    while written_at(run) == before:
        time.sleep(POLL_SECONDS)
    began = time.process_time()
    while elapsed.value < moment:
        time.sleep(POLL_SECONDS)
        elapsed.value = time.process_time() - began
    os.kill(os.getpid(), how)


def forked(line, run, moment=math.inf, how=None):
    """Run `nnode LINE RUN` in a fork, and return the seconds that `kill_at` counted. Exit if it fails."""

    def child():
        with run.with_suffix(".log").open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        arguments = moment, how, run, written_at(run), elapsed
        threading.Thread(target=kill_at, args=arguments, daemon=True).start()
        sys.exit(nnode.cli.main([*map(str, line), str(run)]))

    context = get_context("fork")
    elapsed, process = context.RawValue("d"), context.Process(target=child)
    process.start()
    process.join()
    if process.exitcode not in ((0, -how, 128 + how) if how else (0,)):
        sys.exit(f"nnode {' '.join(map(str, line))} failed:\n{run.with_suffix('.log').read_text()}")
    return elapsed.value


def outcome(run):
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    files = ("model.safetensors", "model.json", "metrics.json", "predictions.csv")
    curve = [(event.step, event.value) for event in events.Scalars("train/loss")]
    return {name: (run / name).read_bytes() for name in files} | {"the curve": curve}


def check(name, kills, folder):
    """Print how many kills leave the job's result as it is without them, and return whether all do."""
    config, *overrides = JOBS[name]
    train = ["train", ROOT / f"configs/{config}.yaml", *overrides, "train.checkpoint_every=3", "--out"]
    span, expected = forked(train, folder / "unbroken"), outcome(folder / "unbroken")
    rng, steps, identical = random.Random(0), [], 0
    while len(steps) < kills:
        run, line = Path(tempfile.mkdtemp(dir=folder)), train
        moments = sorted(rng.uniform(0, span) for _ in range(min(KILLS_OF_A_RUN, kills - len(steps))))
        for earlier, moment in pairwise([0, *moments]):
            forked(line, run, moment - earlier, rng.choice(SIGNALS))
            line = ["resume"]
            if about(run)["status"] == "finished":
                span = moment  # The unbroken run took longer, as it does if it has to compile.
                break
        else:
            forked(line, run)
        resumed = [resume["step"] for resume in about(run).get("resumes", [])]
        if different := [part for part, found in outcome(run).items() if found != expected[part]]:
            print(f"{name}: after resumes from steps {resumed}, these differ: {', '.join(different)}.")
        steps += resumed
        identical += 0 if different else len(resumed)
    print(f"{name}: {identical} of {kills} identical; resumed from steps {sorted(set(steps))}", flush=True)
    return identical == kills


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--kills", type=int, default=20, help="for each job; default: 20")
    arguments = parser.parse_args()
    for module in pkgutil.walk_packages(nnode.__path__, "nnode."):
        if module.name != "nnode.__main__":
            importlib.import_module(module.name)
    # The report's pictures would take most of a small job's time, and so most of the kills.
    picture = (ROOT / "docs/pictures/pendulum.png").read_bytes()
    nnode.runs.figures.draw = lambda plot: picture
    passed = True
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            passed &= check(name, arguments.kills, Path(folder))
    return not passed


if __name__ == "__main__":
    sys.exit(main())
