import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import nnode
from nnode.errors import ConfigError, DataError
from nnode.tasks.supervised.ranks import Ranks, fit_knots

BRIEF = {"train.steps": 10}


def table(rows=400, seed=0):
    """y = 1000 + 10·(a² + b + an offset for the site), with holes in b and an idle date."""
    rng = np.random.default_rng(seed)
    a, b, site = rng.normal(size=rows), rng.normal(size=rows), rng.integers(0, 3, rows)
    b[holes := rng.random(rows) < 0.1] = 2
    return pd.DataFrame(
        {
            "a": a,
            "b": np.where(holes, np.nan, b),
            "site": np.array(["north", "south", "east"])[site],
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
            "y": 1000 + 10 * (a**2 + b + site),
        }
    )


def same_weights(first, second):
    pairs = zip(first.model.state_dict().values(), second.model.state_dict().values(), strict=True)
    return first.model.fitted == second.model.fitted and all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("kind", ["mlp", "resnet", "neural_ode"])
def test_each_family_learns_from_numbers_categories_and_gaps(fit, kind):
    run = fit("regression", table(), "y", {"model.kind": kind, "train.steps": 250})
    assert run.metrics["test"]["rmse"] < 0.3 * run.metrics["baselines"]["linear"]["rmse"]
    assert "better than every baseline" in run.about["verdict"]


def test_scores_and_baselines_are_those_of_the_test_rows_in_the_users_units(fit):
    frame = table()[["a", "y"]]
    run = fit("regression", frame, "y", BRIEF, test={"rows": "300:"}, validation=0)
    written, test = pd.read_csv(run.path / "predictions.csv"), frame[300:]
    np.testing.assert_allclose(written[["row", "y_true"]], np.c_[test.index, test.y])
    assert run.metrics["test"]["rmse"] == pytest.approx(np.sqrt(np.mean((written.y - written.y_true) ** 2)))
    assert run.evaluate(test)["mae"] == pytest.approx(run.metrics["test"]["mae"])
    line = LinearRegression().fit(frame[["a"]][:300], frame.y[:300]).predict(test[["a"]])
    assert run.metrics["baselines"]["linear"]["mse"] == pytest.approx(np.mean((line - test.y) ** 2), 1e-5)


def test_predict_takes_any_order_extra_columns_and_unseen_categories(fit, tmp_path):
    run = nnode.load(fit("regression", table(), "y", BRIEF).path)
    new = table(20, seed=1).drop(columns="y")
    expected = run.predict(new)
    new[new.columns[::-1]].assign(note="x").to_csv(tmp_path / "new.csv", index=False)
    np.testing.assert_allclose(run.predict(tmp_path / "new.csv"), expected, rtol=1e-6)
    pd.testing.assert_frame_equal(run.predict(new.assign(site="west")), run.predict(new.assign(site=None)))
    assert list(run.predict(new[5:7]).index) == [5, 6]
    with pytest.raises(DataError, match="no column a"):
        run.predict(new.drop(columns="a"))
    with pytest.raises(DataError, match="overflows"):
        run.predict(new.assign(a=1e300))


def test_targets_of_any_size_count_equally_and_may_have_gaps(fit):
    frame = table().assign(tiny=lambda frame: 1e-6 * np.sin(frame.a))
    frame.loc[::3, "tiny"] = np.nan
    run = fit("regression", frame, ["y", "tiny"], {"train.steps": 300})
    assert all(scores["r2"] > 0.9 for scores in run.metrics["test"]["per_output"].values())
    assert list(run.predict(frame).columns) == ["y", "tiny"]


@pytest.mark.parametrize("seed", range(3))
def test_nothing_in_the_test_rows_changes_a_weight(fit, seed):
    frame, other = table(seed=seed), table(seed=seed + 10).assign(site="west", y=lambda frame: -frame.y)
    first = fit("regression", frame, "y", BRIEF, split_seed=seed)
    rows = pd.read_csv(first.path / "predictions.csv").row
    frame.loc[rows] = other.loc[rows]
    assert same_weights(first, fit("regression", frame, "y", BRIEF, split_seed=seed))


def test_groups_stay_whole_and_are_no_feature(fit):
    frame = table().assign(patient=np.arange(400) // 10)
    run = fit("regression", frame, "y", BRIEF, group="patient")
    assert set(frame.patient[pd.read_csv(run.path / "predictions.csv").row].value_counts()) == {10}
    assert len(run.predict(frame.drop(columns="patient"))) == 400


def test_replicates_of_a_few_settings_are_split_within_each_setting(fit):
    dose = np.repeat([0.0, 1, 2, 3], 50)
    frame = pd.DataFrame({"dose": dose, "y": (dose % 2) + np.random.default_rng(0).normal(0, 0.1, 200)})
    assert fit("regression", frame, "y").metrics["test"]["rmse"] < 0.15


def test_an_id_cannot_give_away_a_sorted_target(fit):
    frame = table().sort_values("y").assign(ID=np.arange(400))
    run = fit("regression", frame, "y", BRIEF)
    assert "ID" not in run.model.inputs.encoder.names
    assert any("Left out as IDs" in note for note in run.about["notes"])


def test_weight_decay_silences_idle_columns(fit):
    x = np.random.default_rng(0).normal(size=(1500, 8))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.abs(x[:, 0]))
    run = fit("regression", frame, "y", {"train.steps": 1000}, ranks=False)
    sizes = run.model.network.model.layers[0].weight.norm(dim=0)
    assert sizes[1:].max() < 0.02 * sizes[0]


def test_levenberg_marquardt_fits_a_smooth_curve_closely(fit):
    frame = pd.DataFrame({"x": np.linspace(-2, 2, 100)}).assign(y=lambda frame: np.sin(2 * frame.x))
    settings = {"train.optimizer": "lm", "train.steps": 40, "model.width": 8}
    assert fit("regression", frame, "y", settings).metrics["test"]["rmse"] < 1e-3


def test_an_output_activation_bounds_the_predictions(fit):
    run = fit("regression", table().assign(y=lambda f: f.a**2), "y", {"model.output_activation": "softplus"})
    assert run.predict(table(seed=1).assign(b=-1e3)).y.min() >= 0


def test_the_portable_module_takes_the_users_units(fit):
    frame = table()
    run = fit("regression", frame, "y", BRIEF | {"train.dtype": "float64"})
    portable = run.model.portable()
    assert portable.inputs[2] == "site (0 = east, 1 = north, 2 = south)"
    frame.loc[:9, "site"] = None
    seconds = (frame.day - pd.Timestamp(0)).dt.total_seconds()
    x = np.c_[frame.a, frame.b, frame.site.map({"east": 0, "north": 1, "south": 2}), seconds].astype(float)
    np.testing.assert_allclose(portable.module(torch.tensor(x)).detach(), run.predict(frame), rtol=1e-12)


def test_ranks_follow_the_empirical_distribution_and_keep_rising_beyond_it():
    x = np.sort(np.random.default_rng(0).lognormal(size=(4000, 1)), axis=0)
    layer = Ranks(fit_knots(x))
    shares = layer(torch.tensor(x))[:, 1] / 12**0.5 + 0.5
    assert np.abs(shares.numpy() - np.linspace(0, 1, 4000)).max() < 1 / 16
    assert layer(torch.tensor([[-9.0], [-1], [1], [1e3], [1e4]]).double())[:, 1].diff().min() > 0
    ramps = Ranks(fit_knots(x), 4, 0.5)(torch.tensor(x))[:, 2:]
    expected = 2 * np.clip(4 * shares.numpy()[:, None] - np.arange(4), 0, 1)
    np.testing.assert_allclose(ramps / 0.5, expected - [1.75, 1.25, 0.75, 0.25], atol=1e-12)


@pytest.mark.parametrize(
    ("target", "settings", "error", "message"),
    [
        ("site", {}, DataError, "task: classification"),
        ("yy", {}, DataError, "Did you mean y"),
        ("y", {"data.features": ["a", "y"]}, ConfigError, "Keep one"),
        ("y", {"train.loss": "cross_entropy"}, ConfigError, "compares probabilities"),
        ("a", {"train.loss": "log_mse"}, ConfigError, "above zero"),
        ("y", {"data.features": ["constant"]}, DataError, "nothing to predict from"),
    ],
)
def test_mistakes_are_named(fit, target, settings, error, message):
    with pytest.raises(error, match=message):
        fit("regression", table().assign(constant=1), target, settings)


def test_a_number_far_outside_the_training_range_is_pointed_out(fit, caplog):
    run, new = fit("regression", table(), "y", BRIEF), table(5, seed=1)
    run.predict(new)
    assert "outside" not in caplog.text
    run.predict(new.assign(a=[0, 0, 2000, 0, 0]))
    assert "column a: 2000 is far outside" in caplog.text


def test_an_unseen_label_is_pointed_out_with_its_file_and_line(fit, caplog, tmp_path):
    run = fit("regression", table(), "y", BRIEF)
    table(3).assign(site=["east", "west", "west"]).to_csv(tmp_path / "new.csv", index=False)
    run.predict(tmp_path / "new.csv")
    assert "new.csv, line 3, column site: the label 'west'" in caplog.text
