"""How often the intervals of `task: dynamics` hold the truth, over simulated studies.

    python scripts/check_dynamics_intervals.py [REPEATS] [STUDY ...]

It prints the coverage of the parameters' 95% intervals, and of the 90% intervals of new observations.
"""

import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import nnode

TIMES = np.array([0, 0.5, 1, 2, 4, 6, 9])
ELIMINATION = {"equations": {"body": "-k*body"}, "initial": {"body": 100}, "observe": {"y": "body/V"}}


def guesses(varies=False, **values):
    return {name: {"init": value, "min": 0, "varies": varies} for name, value in values.items()}


def subjects(rng):
    """24 subjects whose rate and volume vary by 30%, with 10% noise."""
    k, volume = np.array([0.2, 5])[:, None, None] * rng.lognormal(0, 0.3, (2, 24, 1))
    y = 100 / volume * np.exp(-k * TIMES) * rng.normal(1, 0.1, (24, len(TIMES)))
    return pd.DataFrame(
        {"record": np.repeat(np.arange(24), len(TIMES)), "t": np.tile(TIMES, 24), "y": y.ravel()}
    )


def drifting(rng):
    """One decay, whose errors have a lag-1 autocorrelation of 0.8."""
    t, errors = np.linspace(0, 10, 200), lfilter([1], [1, -0.8], rng.normal(0, 0.3, 250))[50:]
    return pd.DataFrame({"record": 0, "t": t, "y": 20 * np.exp(-0.2 * t) + errors})


def diffusing(rng):
    """An Ornstein-Uhlenbeck process with rate 0.5 and diffusion 1, observed with noise."""
    decay = np.exp(-0.25)
    x = lfilter([1], [1, -decay], rng.normal(0, (1 - decay**2) ** 0.5, 350))[50:]
    return pd.DataFrame({"record": 0, "t": 0.5 * np.arange(300), "y": x + rng.normal(0, 0.3, 300)})


def oscillating(rng):
    """Six records of x'' = −2x − 0.4x' + 0.5·noise. x' is hidden, and 15% of the samples of x are missing."""
    x, v = rng.normal(size=(2, 6))
    path = []
    for kick in rng.normal(0, 0.5 * 0.005**0.5, (4000, 6)):
        path.append(x)
        v = v + 0.005 * (-2 * x - 0.4 * v) + kick
        x = x + 0.005 * v
    y = np.array(path[::50]).T.ravel() + rng.normal(0, 0.1, 480)
    y[rng.random(480) < 0.15] = np.nan
    return pd.DataFrame({"record": np.repeat(np.arange(6), 80), "t": np.tile(np.arange(80) / 4, 6), "y": y})


STUDIES = {
    "population": (
        subjects,
        ELIMINATION | {"parameters": guesses(True, k=0.4, V=3), "noise": {"y": "proportional"}},
        {"k": 0.2, "V": 5},
    ),
    "drift": (drifting, ELIMINATION | {"parameters": guesses(k=0.4, V=3)}, {"k": 0.2, "V": 5}),
    "process": (
        diffusing,
        {"parameters": guesses(k=1, s=0.5), "equations": {"y": "-k*y"}, "diffusion": {"y": "s"}},
        {"k": 0.5, "s": 1},
    ),
    "hidden": (
        oscillating,
        {
            "parameters": guesses(k=1, c=1, s=1),
            "equations": {"y": "v", "v": "-k*y - c*v"},
            "diffusion": {"v": "s"},
        },
        {"k": 2, "c": 0.4, "s": 0.5},
    ),
    "neural_sde": (oscillating, {"kind": "neural_sde", "states": 2}, {}),
}


def coverage(study, seed):
    """Fit one study, and return which parameters are covered, and the share of a new study that is."""
    (simulate, model, truth), rng = STUDIES[study], np.random.default_rng(seed)
    data = {"file": simulate(rng), "group": "record", "time": "t", "outputs": "y", "test": 0, "validation": 0}
    config = {"task": "dynamics", "data": data, "model": {"kind": "equations", **model}}
    with tempfile.TemporaryDirectory() as folder:
        run = nnode.train(config, out=Path(folder, "run"))
        limits = {name: one["interval"] for name, one in run.metrics.get("parameters", {}).items()}
        held = [limits[name][0] <= value <= (limits[name][1] or np.inf) for name, value in truth.items()]
        return *held, run.evaluate(simulate(rng))["coverage"]


def main():
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    logging.disable(logging.WARNING)
    # The figures would take most of the time.
    with (
        mock.patch("nnode.tasks.dynamics.results.run_plots", lambda *_: []),
        mock.patch("nnode.tasks.dynamics.results.check_plots", lambda *_: []),
        mock.patch("nnode.runs.figures.draw", lambda _: b""),
    ):
        for study in sys.argv[2:] or STUDIES:
            shares = np.mean([coverage(study, seed) for seed in range(repeats)], 0)
            names = [*STUDIES[study][2], "new observations"]
            print(
                study,
                ", ".join(f"{name} {share:.1%}" for name, share in zip(names, shares, strict=True)),
                flush=True,
            )


if __name__ == "__main__":
    main()
