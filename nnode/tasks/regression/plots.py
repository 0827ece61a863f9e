"""Pictures of a regression's errors."""

import numpy as np

from nnode.contract import Plot, Series

MAX_POINTS = 2000


def fit_plots(truth: np.ndarray, prediction: np.ndarray, target: str, part: str) -> list[Plot]:
    """Plot the predictions of one target against the truth, and the residuals against the predictions."""
    observed = np.flatnonzero(~np.isnan(truth))
    if not len(observed):
        return []
    shown = observed[:: -(-len(observed) // MAX_POINTS)]
    truth, prediction = truth[shown], prediction[shown]
    true_ends, predicted_ends = [truth.min(), truth.max()], [prediction.min(), prediction.max()]
    fit = [
        Series(f"{part} rows", truth, prediction, "points"),
        Series("exact", true_ends, true_ends, "dashed"),
    ]
    errors = [
        Series(f"{part} rows", prediction, prediction - truth, "points"),
        Series("exact", predicted_ends, [0, 0], "dashed"),
    ]
    return [
        Plot(f"Predicted against true {target}", f"true {target}", f"predicted {target}", [*fit]),
        Plot(f"Errors in {target}", f"predicted {target}", "predicted − true", [*errors]),
    ]
