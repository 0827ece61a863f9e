"""Pictures of a classifier's mistakes."""

import numpy as np

from nnode.contract import Heatmap, Plot, Series
from nnode.tasks.classification.classes import Classes

MAX_SHOWN_CLASSES = 20
CALIBRATION_BINS = 10
ROWS_PER_BIN = 20


def confusion(truth: np.ndarray, probabilities: np.ndarray, classes: Classes, part: str) -> Plot:
    """Plot the confusion matrix of class indices against `[rows, classes]`. Rare classes are merged."""
    common = np.sort(np.argsort(classes.counts, kind="stable")[::-1][:MAX_SHOWN_CLASSES])
    cells = np.full(max(len(classes.labels), truth.max() + 1), len(common))
    cells[common] = np.arange(len(common))
    names = [classes.labels[number] for number in common] + ["(others)"] * (len(cells) > len(common))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (cells[truth], cells[probabilities.argmax(1)]), 1)
    target = classes.target
    layer = Heatmap(counts, names, names, f"{part} rows")
    return Plot(f"Confusion matrix of {target}", f"predicted {target}", f"true {target}", [layer])


def calibration(truth: np.ndarray, probabilities: np.ndarray, classes: Classes, part: str) -> Plot:
    """Plot the reliability diagram: accuracy against confidence, in bins of equally many rows."""
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == truth
    bins = np.array_split(
        np.argsort(confidence), int(np.clip(len(truth) // ROWS_PER_BIN, 1, CALIBRATION_BINS))
    )
    stated, observed = ([values[rows].mean() for rows in bins] for values in (confidence, correct))
    ends = [1 / len(classes.labels), 1]
    return Plot(
        f"Calibration of {classes.target}",
        "probability of the predicted class",
        "share that is right",
        [Series(f"{part} rows", stated, observed, "points"), Series("calibrated", ends, ends, "dashed")],
    )
