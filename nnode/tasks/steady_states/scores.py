"""How well predicted sets of states match the true ones, and a baseline to compare with."""

import numpy as np

from nnode.tasks.steady_states.observations import StateSets


def set_scores(truth: StateSets, found: StateSets, span: np.ndarray) -> dict[str, float]:
    """Return the metrics of `found` against `truth`, after pairing each point's states by least distance.

    Positions and stability are scored only where the count is right. `set_error` covers all points: it is the
    mean distance in units of `span`, each state column's range, where a missed or surplus state counts as 1.
    """
    from scipy.optimize import linear_sum_assignment

    distances, errors, agreements = [], [], []
    where_none_is_stable: list[float] = []
    for point, (true, predicted) in enumerate(zip(truth.counts, found.counts, strict=True)):
        differences = truth.states[point, :true, None] - found.states[point, :predicted]
        costs = np.linalg.norm(differences / span, axis=2)
        rows, columns = linear_sum_assignment(costs)
        errors.append(
            (costs[rows, columns].clip(max=1).sum() + abs(true - predicted)) / max(true, predicted, 1)
        )
        if true == predicted > 0:
            distances += np.linalg.norm(differences[rows, columns], axis=1).tolist()
            stable = truth.stable[point, rows]
            agree = (stable == found.stable[point, columns])[~np.isnan(stable)].tolist()
            agreements += agree
            where_none_is_stable += agree if (stable == 0).all() else []
    samples = {
        "count_accuracy": truth.counts == found.counts,
        "position_error": distances,
        "stability_accuracy": agreements,
        "stability_accuracy_none_stable": where_none_is_stable,
        "set_error": errors,
    }
    return {name: float(np.mean(values)) for name, values in samples.items() if len(values)}


def nearest(train: StateSets, parameters: np.ndarray, scale: np.ndarray) -> StateSets:
    """Return the states of the training point nearest to each of `parameters`, in units of `scale`."""
    from scipy.spatial import KDTree

    closest = KDTree(train.parameters / scale).query(parameters / scale)[1]
    return StateSets(parameters, train.states[closest], train.stable[closest])
