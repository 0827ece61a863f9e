import math

import pytest

from nnode.tasks.verdict import verdict

BASELINES = {"mean": {"rmse": 2.0}, "last_value": {"rmse": 1.0}, "linear": {"rmse": math.nan}}


@pytest.mark.parametrize(
    ("rmse", "words"),
    [
        (0.5, "better than every baseline; the closest is the last value baseline (1)"),
        (0.99, "no better than the last value baseline"),
        (1.5, "worse than the last value baseline"),
        (math.nan, "no finite RMSE"),
    ],
)
def test_the_model_is_held_against_the_best_baseline(rmse, words):
    assert words in verdict({"rmse": rmse}, BASELINES)


def test_higher_accuracy_is_better():
    baselines = {"linear": {"accuracy": 0.98}}
    assert "is better than the linear baseline (98.0%)" in verdict({"accuracy": 0.99}, baselines, "accuracy")
    assert "worse" in verdict({"accuracy": 0.97}, baselines, "accuracy")


def test_a_score_on_training_rows_comes_with_a_caution():
    assert "new data may score worse" in verdict({"rmse": 0.5}, BASELINES, part="train")
