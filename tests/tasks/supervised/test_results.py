"""What a run on a table reports beside its predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import mean_pinball_loss, roc_auc_score

import nnode
from nnode.errors import RunError
from nnode.tasks.intervals import Intervals
from nnode.tasks.regression.settings import Config
from nnode.tasks.regression.task import Regression
from nnode.tasks.supervised.ensemble import Ensemble
from nnode.tasks.trees import fit_trees

BRIEF = {"train.steps": 10}


def noisy(rows=4000):
    """y = 3·a + noise of deviation e^b, with an idle column."""
    a, b, idle, noise = np.random.default_rng(0).normal(size=(4, rows))
    b = np.tanh(b)
    return pd.DataFrame({"a": a, "b": b, "idle": idle, "y": 3 * a + np.exp(b) * noise})


def test_intervals_follow_the_noise_and_importance_the_signal(fit):
    run = nnode.load(fit("regression", noisy(), "y", validation=0.3).path)
    found = run.predict(pd.DataFrame({"a": 0.0, "b": [-0.8, 0, 0.8], "idle": 0.0}), interval=0.9)
    assert list(found) == ["y", "y_lower", "y_upper"]
    np.testing.assert_allclose(found.y_upper - found.y, 1.645 * np.exp([-0.8, 0, 0.8]), rtol=0.2)
    rows = noisy().loc[pd.read_csv(run.path / "predictions.csv").row]
    bounds = run.predict(rows, interval=0.9)
    covered = rows.y.between(bounds.y_lower, bounds.y_upper).mean()
    assert run.metrics["test"]["coverage"] == covered == run.evaluate(rows)["coverage"]
    assert covered == pytest.approx(0.9, abs=0.03)

    # Shuffling a adds twice the variance of 3·a to the squared error.
    rises, mse = run.metrics["importance"], run.metrics["test"]["mse"]
    assert rises["a"] == pytest.approx(np.sqrt(mse + 18) - np.sqrt(mse), rel=0.1)
    assert abs(rises["idle"]) < 0.02
    assert "Permutation importance" in (run.path / "report.html").read_text("utf-8")


def test_coverage_is_exact_on_average_even_from_few_errors():
    rng, constant = np.random.default_rng(0), np.zeros((19, 1))
    fits = [Intervals.fit((constant, np.zeros(19)), (constant, rng.random(19))) for _ in range(400)]
    # For uniform errors, the half-width is the coverage.
    assert np.mean([one.half_width(constant[0], 0.9) for one in fits]) == pytest.approx(0.9, abs=0.01)


def test_repeated_errors_of_few_observations_are_not_taken_for_many():
    rng, constant = np.random.default_rng(0), np.zeros((95, 1))
    errors = [rng.random(19).repeat(5) for _ in range(200)]
    fits = [Intervals.fit((constant, np.zeros(95)), (constant, sizes), 19) for sizes in errors]
    assert np.mean([one.half_width(constant[0], 0.9) for one in fits]) == pytest.approx(0.9, abs=0.015)


def test_intervals_are_as_wide_as_the_recent_errors_or_all_errors_need():
    constant, sizes = np.zeros((1000, 1)), np.r_[2 * np.linspace(0, 1, 100), np.linspace(0, 1, 900)]
    for errors, expected in ((sizes, 1.8), (np.sort(sizes), np.quantile(sizes, 0.9))):
        found = Intervals.fit((constant, np.zeros(1000)), (constant, errors), recent=100)
        assert found.half_width(constant[0], 0.9) == pytest.approx(expected, rel=0.01)


def test_a_run_without_calibration_refuses_intervals(fit):
    old = Path(__file__).parents[2] / "stored" / "format-1" / "regression"
    for run in (nnode.load(old), fit("regression", noisy(50), "y", BRIEF, validation=0)):
        with pytest.raises(RunError, match="no intervals"):
            run.predict(noisy(5), interval=0.9)


def test_the_trees_are_scikit_learns(fit):
    frame = noisy(400)
    run = fit("regression", frame, "y", BRIEF, test={"rows": "300:"}, validation=0)
    x = frame.drop(columns="y")
    predicted = HistGradientBoostingRegressor().fit(x[:300], frame.y[:300]).predict(x[300:])
    assert run.metrics["baselines"]["trees"]["mse"] == pytest.approx(
        np.mean((predicted - frame.y[300:]) ** 2), 0.02
    )


def test_trees_that_would_cost_too_much_are_left_out():
    rows = np.zeros((2000, 50)), np.arange(2000.0) % 500
    assert fit_trees(rows, None, class_weights=np.ones(500)) is None


def test_two_classes_get_the_area_under_the_roc_curve(fit):
    frame = noisy(400).round().assign(y=lambda frame: np.where(frame.y > 1, "high", "low"))
    run = fit("classification", frame, "y", BRIEF)
    written = pd.read_csv(run.path / "predictions.csv")
    assert run.metrics["test"]["auc"] == pytest.approx(
        roc_auc_score(written.y_true == "low", written.probability_low), abs=1e-3
    )
    assert run.metrics["baselines"]["majority"]["auc"] == 0.5
    assert run.metrics["baselines"]["trees"]["auc"] > 0.85


def pinball(prediction, target):
    return (0.9 * (target - prediction)).maximum(0.1 * (prediction - target)).mean()


def test_a_quantile_is_judged_by_its_loss(fit):
    run = fit("regression", noisy(1500), "y", {"train.loss": pinball})
    written = pd.read_csv(run.path / "predictions.csv")
    assert run.metrics["test"]["loss"] == pytest.approx(
        mean_pinball_loss(written.y_true, written.y, alpha=0.9)
    )
    assert run.metrics["test"]["rmse"] > 1.2 * run.metrics["baselines"]["linear"]["rmse"]
    assert run.about["verdict"].startswith("The test loss is")
    assert "better than every baseline" in run.about["verdict"]


@pytest.mark.parametrize("drop", [[], ["customer_id"]])
def test_predictions_keep_the_id_as_the_file_spells_it(fit, tmp_path, drop):
    frame = noisy(60).assign(customer_id=[f"{k:04}" for k in range(60)])
    frame.to_csv(tmp_path / "a.csv", index=False)
    run = fit("regression", tmp_path / "a.csv", "y", BRIEF, drop=drop)
    assert run.model.inputs.encoder.names == ["a", "b", "idle"]
    written = pd.read_csv(run.path / "predictions.csv", dtype={"customer_id": str})
    assert written.customer_id.tolist() == frame.customer_id[written.row].tolist()
    assert run.predict(tmp_path / "a.csv").customer_id.tolist() == frame.customer_id.tolist()
    assert list(run.predict(frame.set_index("customer_id"))) == list(run.predict(noisy(5))) == ["y"]


def test_an_ensemble_is_the_weighted_mean_of_members_that_all_learn(fit, tmp_path):
    frame = noisy(400)
    run = nnode.load(fit("regression", frame, "y", {"model.members": 3, "train.steps": 80}).path)
    task, shares = run.model, run.model.network.shares.numpy()
    x = torch.from_numpy(task.inputs.encoder.transform(nnode.data.read_table(frame)))
    each = np.hstack([task.decode(member(x).detach()) for member in task.members])
    assert (np.sqrt(np.mean((each - frame[["y"]].to_numpy()) ** 2, axis=0)) < 0.6 * frame.y.std()).all()
    np.testing.assert_allclose(run.predict(frame).y, each @ shares, atol=1e-5)
    assert nnode.export(run, tmp_path / "model.pt2").parity < 1e-4


@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_a_compiled_ensemble_trains_as_torch_does(fit, loss):
    settings = {"model.members": 2, "train.steps": 8, "train.loss": loss, "train.optimizer": "sgd"}
    fused, eager = (
        fit("regression", noisy(200), "y", settings | {"train.executor": name}) for name in ("auto", "torch")
    )
    assert (fused.about["executor"], eager.about["executor"]) == ("fused", "torch")
    torch.testing.assert_close(fused.model.state_dict(), eager.model.state_dict())


@pytest.mark.parametrize(("task", "loss"), [("regression", "mse"), ("classification", "cross_entropy")])
def test_the_members_of_an_ensemble_may_run_on_several_threads(fit, monkeypatch, task, loss):
    frame = noisy(200) if task == "regression" else noisy(200).eval("y = a > 0")
    settings = {"model.members": 3, "train.steps": 8, "train.loss": loss}
    monkeypatch.setattr("nnode.compiler.native.threads.WORK_FOR_A_THREAD", 1)
    weights = []
    for threads in (1, 2):
        monkeypatch.setattr("nnode.compiler.native.threads.available", lambda count=threads: count)
        weights.append(fit(task, frame, "y", settings).model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_sweep_over_losses_lets_several_targets_count_equally(tmp_path, no_figures):
    config = {
        "task": "regression",
        "data": {"file": noisy(100).eval("z = 1000 * b"), "target": ["y", "z"]},
        "train": {"steps": 2},
        "sweep": {"space": {"train.loss": ["mae", "mse"]}},
    }
    found = nnode.sweep(config, out=tmp_path / "sweep")
    assert found.table.validation_standardized_mse[0] == found.best.metrics["validation"]["standardized_mse"]


def test_several_targets_count_equally_in_the_verdict_and_in_a_sweep(fit):
    run = fit("regression", noisy(200).eval("z = 1000 * b"), ["y", "z"], BRIEF)
    scores, scales = run.metrics["test"], run.model.scaler.scale
    each = [one["mse"] / scale**2 for one, scale in zip(scores["per_output"].values(), scales, strict=True)]
    assert scores["standardized_mse"] == pytest.approx(np.mean(each))
    assert run.about["verdict"].startswith("The test standardized MSE")
    assert Regression.sweep_score(run.model.config) == "standardized_mse"


def test_the_weights_of_an_ensemble_minimise_the_loss_of_its_mean():
    ensemble = Ensemble([torch.nn.Sequential()] * 3)
    outputs = [torch.full((5,), value) for value in (3.0, -1.0, 100.0)]
    ensemble.weigh(outputs, lambda mean: float(mean.square().mean()))
    np.testing.assert_allclose(ensemble.shares, [1 / 4, 3 / 4, 0])


def test_each_member_ends_on_its_own_best_weights():
    config = Config.model_validate({"task": "regression", "data": {"file": noisy(100), "target": "y"}})
    task = Regression.from_data(config)
    (stage,) = task.stages(config.train)
    biases = [member.model.layers[-1].bias for member in task.members]
    with torch.no_grad():
        for time in range(4):
            for k, bias in enumerate(biases):
                bias.fill_(k / 10 if k == time else 100)
            stage.validate()
        stage.end()
    assert [bias.item() for bias in biases] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_resuming_a_finished_ensemble_trains_every_member(fit):
    frame = noisy(200)
    run = fit("regression", frame, "y", {"model.members": 2, "train.steps": 6})
    before = run.model.members
    after = nnode.resume(run.path, {"train.steps": 40, "data.file": frame}).model.members
    x = torch.eye(3)
    for old, new in zip(before, after, strict=True):
        assert (new(x) - old(x)).abs().max() > 0.05


def test_an_ensemble_that_records_no_members_keeps_its_encodings():
    config = Config.model_validate({"task": "regression", "data": {"file": noisy(400), "target": "y"}})
    task = Regression.from_data(config)
    fitted = {name: value for name, value in task.fitted.items() if name != "members"} | {"ramps": 8}
    members = Regression(task.config, fitted).members
    assert [(one.ranks.ramps, one.ranks.height, len(one)) for one in members] == [
        (8, 0.15, 2),
        (8, 0.15, 3),
        (32, 0.15, 2),
        (8, 0.15, 3),
    ]


def test_only_a_run_of_default_length_is_an_ensemble():
    config = {"task": "regression", "data": {"file": noisy(100), "target": "y"}}
    sizes = [nnode.check(config, more)["weights"] for more in ({}, {"model.members": 4}, {"train.steps": 50})]
    assert sizes[0] == sizes[1] > 4 * sizes[2]
