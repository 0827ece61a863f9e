"""The `trees` baseline: scikit-learn's histogram gradient boosting, at a bounded cost."""

from collections.abc import Callable

import numpy as np

from nnode.data import Scaler

MAX_ROWS, MAX_CELLS = 100_000, 4_000_000
"""Bound the rows that are fitted, and those rows times the features. A larger table is subsampled."""
MAX_WORK = 1e9
"""The cells that all trees together may visit, which takes a few seconds."""
HISTOGRAM_ROWS, TREE_CELLS = 10_000, 300_000
"""A tree's fixed costs: its histograms cost as much as so many rows, and the rest as so many cells."""
MIN_ITERATIONS, MAX_ITERATIONS = 10, 500
UNVALIDATED_ITERATIONS = 100
"""scikit-learn's default, used where there are no validation rows to stop on."""
PATIENCE = 20

Rows = tuple[np.ndarray, np.ndarray]
"""Features `[rows, features]`, and a target `[rows]`."""


def fit_trees(
    train: Rows,
    validation: Rows | None,
    *,
    class_weights: np.ndarray | None = None,
    share: float = 1.0,
    max_iterations: int = MAX_ITERATIONS,
    refit: bool = False,
    **overrides: float,
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Fit boosted trees, and return the function from features to `[rows]` numbers or `[rows, classes]`.

    Returns None if the budget does not allow `MIN_ITERATIONS`, as with hundreds of classes.

    Args:
        train: The rows to fit. Those whose target is NaN are left out.
        validation: The rows on which to stop early, or None.
        class_weights: A weight for each class, if the target holds class indices. Default: it is a number.
        share: This fit's share of `MAX_WORK`, where there are several. Default: 1.
        max_iterations: A further bound, for a caller that has many rows to predict. Default: 500.
        refit: Whether a regression is fitted again on both parts, with the number of trees that validated
            best. Default: False.
        **overrides: Further settings of scikit-learn's estimator, such as `min_samples_leaf`. Default: none.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    features, classes = train[0].shape[1], 0 if class_weights is None else len(class_weights)
    limit = max(min(MAX_ROWS, MAX_CELLS // features), 1)
    x, y = _subsample(train, limit)
    work = (classes if classes > 2 else 1) * (features * (len(x) + HISTOGRAM_ROWS) + TREE_CELLS)
    iterations = min(int(share * MAX_WORK / work), max_iterations)
    if iterations < MIN_ITERATIONS or not len(x) or (classes and len(np.unique(y)) < 2):
        return None
    stopping = {}
    if validation is not None:
        held_x, held_y = _subsample(validation, limit // 4 + 1)
        usable = np.isin(held_y, y) if classes else np.ones(len(held_y), bool)
        if usable.any():
            stopping = {"X_val": held_x[usable], "y_val": held_y[usable]}
    settings = {
        "max_iter": iterations if stopping else min(iterations, UNVALIDATED_ITERATIONS),
        # Fewer trees take larger steps, so as to get as far.
        "learning_rate": float(np.clip(10 / iterations, 0.1, 0.5)),
        "early_stopping": bool(stopping),
        "n_iter_no_change": PATIENCE,
        "random_state": 0,
        **overrides,
    }
    if class_weights is None:
        # Standardised, since the tolerance of early stopping is absolute and the gradients are float32.
        scaler = Scaler.fit(y[:, None])
        y = scaler.transform(y)
        if stopping:
            stopping["y_val"] = scaler.transform(stopping["y_val"])
        regressor = HistGradientBoostingRegressor(**settings).fit(x, y, **stopping)
        if refit and stopping:
            regressor.set_params(early_stopping=False, max_iter=max(regressor.validation_score_.argmax(), 1))
            regressor.fit(np.vstack([x, stopping["X_val"]]), np.append(y, stopping["y_val"]))
        return lambda rows: scaler.inverse(regressor.predict(rows))
    weights = class_weights[y.astype(int)] if np.ptp(class_weights) else None
    if stopping and weights is not None:
        stopping["sample_weight_val"] = class_weights[stopping["y_val"].astype(int)]
    # Without a penalty, the leaves of a rare class diverge.
    classifier = HistGradientBoostingClassifier(**settings, l2_regularization=1.0)
    classifier.fit(x, y, weights, **stopping)

    def probabilities(rows: np.ndarray) -> np.ndarray:
        found = np.zeros((len(rows), classes))
        found[:, classifier.classes_.astype(int)] = classifier.predict_proba(rows)
        return found

    return probabilities


def _subsample(rows: Rows, limit: int) -> Rows:
    """Return at most `limit` of the rows that have a target, always the same ones."""
    kept = np.flatnonzero(~np.isnan(rows[1]))
    if len(kept) > limit:
        kept = np.sort(np.random.default_rng(0).choice(kept, limit, replace=False))
    return rows[0][kept], rows[1][kept]
