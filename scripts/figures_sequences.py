"""Japanese vowels, whole and with half of the frames dropped, and simulated pen strokes."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from measuring import ROOT, main, train

sys.path.insert(0, str(ROOT))
from nnode.data.builtin import strokes

KINDS = ("neural_cde", "ode_rnn", "rnn")


def accuracy(label, kind, data, seeds):
    runs = [
        train({"task": "sequences", "data": data, "model": {"kind": kind}, "seed": seed}) for seed in seeds
    ]
    scores = [run.metrics["test"]["accuracy"] for run in runs]
    linear = runs[0].metrics["baselines"]["linear"]["accuracy"]
    each = ", ".join(f"{score:.4f}" for score in scores)
    label = f"{label}, {kind}, median test accuracy of {each} (linear: {linear:.4f})"
    return label, median(scores), median(run.seconds for run in runs)


def vowels(kind, data, dropped):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        seen, unseen = Path(folder, "vowels_train.csv"), Path(folder, "vowels_test.csv")
        for path in (seen, unseen):
            frame = pd.read_csv(data / "sequences" / path.name)
            frame[rng.random(len(frame)) >= dropped].to_csv(path, index=False)
        table = {"file": seen, "group": "utterance", "time": "frame", "target": "speaker"}
        yield accuracy(f"Vowels, {dropped:.0%} dropped", kind, table | {"test": {"file": unseen}}, range(3))


def long_strokes(kind, _):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(strokes(rng, records=2000, samples=200, shapes=20))
    with tempfile.TemporaryDirectory() as folder:
        frame[rng.random(len(frame)) >= 0.7].to_csv(path := Path(folder, "strokes.csv"), index=False)
        table = {"file": path, "group": "stroke", "time": "t", "target": "shape"}
        yield accuracy("2,000 strokes of 20 shapes, 70% dropped", kind, table, [0])


FIGURES = {
    "vowels": partial(vowels, dropped=0),
    "half": partial(vowels, dropped=0.5),
    "strokes": long_strokes,
}
main({f"{name}_{kind}": partial(figure, kind) for name, figure in FIGURES.items() for kind in KINDS})
