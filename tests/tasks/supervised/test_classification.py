import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss

import nnode
from nnode.data.builtin import simulate
from nnode.errors import ConfigError, DataError

BRIEF = {"train.steps": 10}
RINGS = simulate("rings")


@pytest.mark.parametrize("kind", ["mlp", "resnet", "neural_ode"])
def test_each_family_separates_what_no_line_does(fit, kind):
    run = fit("classification", RINGS, "ring", {"model.kind": kind})
    assert run.metrics["test"]["accuracy"] > 0.93
    assert run.metrics["baselines"]["linear"]["accuracy"] < 0.6


def test_scores_are_those_of_the_written_predictions(fit):
    run = fit("classification", RINGS, "ring", BRIEF)
    written = pd.read_csv(run.path / "predictions.csv")
    probabilities = written[["probability_inner", "probability_middle", "probability_outer"]]
    assert run.metrics["test"]["accuracy"] == pytest.approx(accuracy_score(written.ring_true, written.ring))
    assert run.metrics["test"]["log_loss"] == pytest.approx(log_loss(written.ring_true, probabilities))
    shares = written.ring_true.value_counts() / RINGS.ring.value_counts()
    np.testing.assert_allclose(shares, 0.25, atol=0.01)


@pytest.mark.parametrize("labels", [[10, 2], [True, False], [0.5, 1.5], ["=1+1", "<b>"], ["Ünï", "b c"]])
def test_predictions_have_the_original_labels(fit, labels):
    frame = pd.DataFrame({"x": np.linspace(-1, 1, 60), "y": np.repeat(labels, 30)})
    run = nnode.load(fit("classification", frame, "y", {"train.steps": 40}).path)
    predicted = run.predict(pd.DataFrame({"x": [-1, 1]}))
    assert predicted.y.tolist() == labels
    assert predicted[f"probability_{labels[0]}"][0] > 0.5
    np.testing.assert_allclose(predicted.drop(columns="y").sum(axis=1), 1)


def test_class_weights_move_the_probabilities_as_bayes_rule_says(fit):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000), "y": np.where(np.arange(2000) % 10, "ok", "fraud")})
    for weights, expected in [(None, 0.1), ("balanced", 0.5), ({"fraud": 3}, 0.25)]:
        run = fit("classification", frame, "y", class_weights=weights)
        assert run.predict(frame).probability_fraud.mean() == pytest.approx(expected, abs=0.04)


def test_several_targets_may_each_have_gaps(fit):
    frame = RINGS.assign(side=np.where(RINGS.x > 0, "right", "left"))
    frame.loc[::4, "side"] = None
    run = fit("classification", frame, ["ring", "side"], {"train.steps": 300})
    assert all(scores["accuracy"] > 0.9 for scores in run.metrics["test"]["per_output"].values())
    assert {"ring", "side", "probability_side_left"} <= set(run.predict(frame).columns)


def test_a_test_label_that_training_lacks_is_a_mistake_and_changes_no_weight(fit):
    altered = RINGS.copy()
    altered.loc[800:, "ring"] = "new"
    runs = [fit("classification", frame, "ring", BRIEF, test={"rows": "800:"}) for frame in (RINGS, altered)]
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), rtol=0, atol=0)
    assert runs[1].metrics["test"]["accuracy"] == 0
    assert set(pd.read_csv(runs[1].path / "predictions.csv").ring_true) == {"new"}


def test_the_textbook_classifier_with_sigmoids_and_squares_learns(fit):
    settings = {"model.output_activation": "sigmoid", "train.loss": "quadratic"}
    assert fit("classification", RINGS, "ring", settings).metrics["test"]["accuracy"] > 0.9


def test_the_portable_module_gives_the_probabilities(fit):
    run = fit("classification", RINGS, "ring", BRIEF)
    portable = run.model.portable()
    found = portable.module(torch.tensor(RINGS[portable.inputs].to_numpy(np.float32))).detach()
    np.testing.assert_allclose(found, run.predict(RINGS)[portable.outputs], atol=1e-5)


@pytest.mark.parametrize(
    ("target", "data", "error", "message"),
    [
        ("x", {}, DataError, "task: regression"),
        ("constant", {}, DataError, "two or more classes"),
        (None, {}, ConfigError, "data.target is missing"),
        ("ring", {"class_weights": {"iner": 2}}, ConfigError, "Did you mean inner"),
        ("ring", {"jitter": 0.1}, ConfigError, "data.image"),
    ],
)
def test_mistakes_are_named(fit, target, data, error, message):
    with pytest.raises(error, match=message):
        fit("classification", RINGS.assign(constant=1), target, **data)


def test_the_case_of_a_word_makes_no_other_class(fit):
    clean = pd.DataFrame({"x": np.arange(60) % 7, "y": ["no", "yes", "not sure"] * 20}).assign(
        z=np.arange(60)
    )
    typed = clean.copy()
    typed.loc[[0, 1, 2, 4], "y"] = ["No", "YES", "Not Sure", "Yes"]
    one, other = (fit("classification", frame, "y", {"train.steps": 5}) for frame in (clean, typed))
    pd.testing.assert_frame_equal(one.predict(clean), other.predict(clean))
    assert other.evaluate(typed) == one.evaluate(clean)
    apart = fit("classification", typed, "y", {"train.steps": 1}, merge_spellings=False)
    assert len(apart.model.classes[0].labels) > 3


def test_the_case_of_yes_and_no_as_initials_makes_no_other_class(fit):
    frame = pd.DataFrame({"x": np.arange(60), "y": list("YYyNNn") * 10})
    assert fit("classification", frame, "y", {"train.steps": 1}).model.classes[0].labels == ["N", "Y"]


@pytest.mark.parametrize("labels", [["A", "a"], ["AA", "Aa", "aa"], ["MW", "mW"]])
def test_the_case_of_a_symbol_does(fit, labels):
    frame = pd.DataFrame({"x": np.arange(60), "y": labels * (60 // len(labels))})
    assert fit("classification", frame, "y", {"train.steps": 1}).model.classes[0].labels == labels


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        (["<=50K.", ">50K."], r"'<=50K\.', but .* have '<=50K'\."),
        (["no", "yes"], "'no', but .* '<=50K', '>50K'"),
    ],
)
def test_a_test_file_that_spells_the_classes_differently_is_refused(fit, spelling, message):
    frame = pd.DataFrame({"x": np.arange(40), "y": ["<=50K", ">50K"] * 20})
    with pytest.raises(DataError, match=f"row 0, column y: the label is {message}"):
        fit("classification", frame, "y", test={"file": frame.assign(y=spelling * 20)})
