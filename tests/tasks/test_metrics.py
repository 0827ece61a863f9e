import math

import numpy as np
import pytest
from sklearn import metrics as reference

from nnode.tasks.metrics import classification_metrics, regression_metrics


def test_one_output_agrees_with_scikit_learn():
    truth, prediction = np.random.default_rng(0).normal(3, 2, (2, 50, 1))
    assert regression_metrics(truth, prediction, ["y"]) == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(truth, prediction),
            "mse": reference.mean_squared_error(truth, prediction),
            "mae": reference.mean_absolute_error(truth, prediction),
            "nrmse": reference.root_mean_squared_error(truth, prediction) / truth.std(),
            "r2": reference.r2_score(truth, prediction),
        }
    )


def test_outputs_are_pooled_over_observed_cells():
    truth = np.array([[1.0, 100], [3, np.nan], [5, 104]])
    scores = regression_metrics(truth, np.array([3.0, 102]), ["a", "b"])
    assert scores["mse"] == pytest.approx(16 / 5)
    assert scores["nrmse"] == pytest.approx(1)
    assert scores["per_output"]["a"]["mae"] == pytest.approx(4 / 3)
    assert scores["per_output"]["b"]["rmse"] == pytest.approx(2)


def test_a_failed_prediction_is_not_skipped():
    assert math.isnan(regression_metrics([[1.0], [2.0]], [[1.0], [np.nan]], ["y"])["rmse"])


def test_undefined_scores_are_left_out():
    assert set(regression_metrics(np.full((7, 1), 0.1), 0.0, ["y"])) == {"rmse", "mse", "mae"}
    assert regression_metrics(np.full((3, 2), np.nan), 0.0, ["a", "b"]) == {}


def test_classification_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    truth, probabilities = rng.integers(0, 3, 60), rng.dirichlet(np.ones(3), 60)
    assert classification_metrics(truth, probabilities) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(truth, probabilities.argmax(1)),
            "balanced_accuracy": reference.balanced_accuracy_score(truth, probabilities.argmax(1)),
            "log_loss": reference.log_loss(truth, probabilities),
        }
    )


def test_an_unknown_label_is_a_mistake_with_a_finite_loss():
    scores = classification_metrics([0, 2], [[1.0, 0.0], [1.0, 0.0]])
    assert scores["accuracy"] == 0.5
    assert scores["log_loss"] == pytest.approx(-math.log(1e-15) / 2)


def test_a_row_of_nan_improves_no_score():
    scores = classification_metrics([0, 0, 1], [[np.nan, np.nan], [0.9, 0.1], [0.2, 0.8]])
    assert scores["accuracy"] == pytest.approx(2 / 3) and np.isnan([scores["auc"], scores["log_loss"]]).all()
