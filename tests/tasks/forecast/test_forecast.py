import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file

import nnode
from nnode.errors import ConfigError, DataError
from nnode.tasks.forecast.settings import Config
from nnode.tasks.forecast.task import Forecast

KINDS = ["mlp", "resnet", "neural_ode", "rnn"]


def sales(rows=240):
    rng = np.random.default_rng(0)
    price = rng.normal(size=rows)
    weekly = np.array([0, 1, 2, 1, 0, -3, -4])[np.arange(rows) % 7]
    y = 50 + weekly + 3 * np.abs(np.roll(price, 1)) + rng.normal(0, 0.1, rows)
    return pd.DataFrame({"day": pd.date_range("2021-01-04", periods=rows), "price": price, "y": y})


def predictions(run):
    return pd.read_csv(run.path / "predictions.csv")


@pytest.mark.parametrize("kind", KINDS)
def test_each_family_learns_what_no_linear_rule_can(fit, kind):
    run = fit(sales(600), 150, {"kind": kind}, {"lr": 0.02}, lags=2)
    assert run.metrics["test"]["rmse"] < 0.5 * run.metrics["baselines"]["linear"]["rmse"]


def test_scores_and_baselines_follow_their_definitions(fit):
    frame = sales()
    run = fit(frame, horizon=3)
    y, table = frame.y.to_numpy(), predictions(run)
    rows = np.arange(180, 238)[:, None] + np.arange(3)
    assert list(table) == ["day", "step", "y_true", "y"]
    assert table.day.tolist() == frame.day[rows.ravel()].astype(str).tolist()
    np.testing.assert_allclose(table.y_true, y[rows].ravel())
    assert run.metrics["test"]["mae"] == pytest.approx((table.y - table.y_true).abs().mean())
    for name, guess in {
        "mean": y[:153].mean(),
        "last_value": y[rows[:, :1] - 1],
        "seasonal": y[rows - 7],
    }.items():
        assert run.metrics["baselines"][name]["mse"] == pytest.approx(np.mean((y[rows] - guess) ** 2))


def test_the_linear_forecast_recovers_an_exact_recurrence_beyond_the_training_range(fit):
    t = np.arange(200.0)
    run = fit(
        pd.DataFrame({"y": 0.3 * t + np.sin(t) + np.cos(0.37 * t)}), horizon=5, train={"dtype": "float64"}
    )
    assert run.metrics["baselines"]["linear"]["rmse"] < 1e-4
    assert run.metrics["test"]["rmse"] < 1e-3


def test_noise_gets_a_verdict_that_says_so(fit):
    run = fit(pd.DataFrame({"y": np.random.default_rng(0).normal(size=3000)}), 100)
    assert abs(run.metrics["test"]["r2_vs_mean"]) < 0.01
    report = (run.path / "run.json").read_text(encoding="utf-8")
    assert "no better than" in report
    assert "next to nothing in the past" in report


def test_a_short_series_without_validation_rows_is_not_learned_by_heart(fit):
    months = np.arange(120)
    y = months + 10 * np.sin(np.pi * months / 6) + np.random.default_rng(0).normal(size=120)
    run = fit(pd.DataFrame({"y": y}), 200, {"width": 64}, {"lr": 0.01}, validation=0, horizon=6)
    assert run.metrics["test"]["rmse"] < 1.1 * run.metrics["baselines"]["linear"]["rmse"]


def test_a_season_that_grows_with_the_level_is_followed_by_a_stored_and_an_exported_run(fit):
    # The square root is a trend plus a season, so a linear rule is exact on it alone.
    t = np.arange(100)
    frame = pd.DataFrame({"y": (10 + 0.2 * t + np.random.default_rng(0).normal(size=12)[t % 12]) ** 2})
    run = nnode.load(fit(frame[:94], season=12, horizon=6, train={"dtype": "float64"}).path)
    np.testing.assert_allclose(run.predict(frame[:94]).y, frame.y[94:], rtol=1e-5)
    window = torch.tensor(frame.to_numpy()[None, 94 - run.model.data.lags : 94])
    np.testing.assert_allclose(run.model.portable().module(window).detach()[0], frame.y[94:], rtol=1e-5)


LEAKS = {
    "derive": {"r": "diff(log(y))", "calm": "rolling_std(r, 5)", "drift": "ewm(price, 9)"},
    "horizon": 2,
    "model": {"linear": False},
}


@pytest.mark.parametrize(
    ("test", "rows"),
    [(0.25, np.s_[180:]), ({"rows": "60:100"}, np.s_[60:100]), ({"rows": ":50"}, np.s_[:50])],
)
def test_changing_test_rows_changes_no_weight(fit, test, rows):
    frame, changed = sales(), sales()
    changed.iloc[rows, 1:] *= np.random.default_rng(1).uniform(1, 9, changed.iloc[rows, 1:].shape)
    changed.iloc[changed.index[rows][3], 1:] = np.nan
    first, second = (fit(one, test=test, **LEAKS) for one in (frame, changed))
    weights = [load_file(run.path / "model.safetensors") for run in (first, second)]
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])
    assert first.metrics["validation"] == second.metrics["validation"]
    assert first.metrics["test"] != second.metrics["test"]


@pytest.mark.parametrize(("refits", "start"), [(0, 190), (0, 225), (2, 199), (2, 200), (2, 213)])
def test_changing_the_future_changes_no_earlier_forecast(fit, refits, start):
    frame, changed = sales(), sales()
    changed.iloc[start:, 1:] += 5
    first, second = (predictions(fit(one, refits=refits, **LEAKS)) for one in (frame, changed))
    made = pd.to_datetime(first.day) - pd.to_timedelta(first.step, "D")
    earlier = made < frame.day[start]
    assert first.y[earlier].tolist() == second.y[earlier].tolist()
    assert (first.y[~earlier] != second.y[~earlier]).all()


def test_refits_follow_a_change_that_one_fit_misses(fit):
    noise, y = np.random.default_rng(0).normal(size=1000), np.zeros(1000)
    for t in range(1, 1000):
        y[t] = (0.8 if t < 200 else -0.8) * y[t - 1] + noise[t]
    once, walked = (fit(pd.DataFrame({"y": y}), 12, lags=1, test=0.8, refits=refits) for refits in (0, 5))
    assert walked.metrics["test"]["rmse"] < 0.7 * once.metrics["test"]["rmse"]
    assert walked.metrics["validation"]["rmse"] == pytest.approx(once.metrics["validation"]["rmse"], rel=0.05)


def test_a_stored_run_forecasts_past_the_end_of_any_file_as_it_did_in_the_test(fit):
    frame = sales()
    run = nnode.load(
        fit(frame, horizon=3, derive={"calm": "rolling_std(y, 5)"}, model={"linear": False}).path
    )
    expected = predictions(run)[-3:]
    placeholders = frame.assign(price=frame.price[:-3], y=frame.y[:-3])
    for past in (frame[:-3], frame[-21:-3].iloc[::-1, ::-1], placeholders):
        forecast = run.predict(past)
        assert list(forecast) == ["day", "y"]
        assert forecast.day.astype(str).tolist() == expected.day.tolist()
        np.testing.assert_allclose(forecast.y, expected.y, rtol=1e-6)
    assert run.evaluate(frame[180 - 18 :])["rmse"] == pytest.approx(run.metrics["test"]["rmse"])
    with pytest.raises(DataError, match="ends after 17 rows, and a forecast needs 18"):
        run.predict(frame[:17])


def test_the_resolved_config_holds_every_choice_and_gives_the_same_run(fit, tmp_path):
    sales()[::-1].to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    run = fit(tmp_path / "a.csv")
    data = yaml.safe_load((run.path / "config.yaml").read_text())["data"]
    chosen = {
        "time": "day",
        "lags": 14,
        "season": 7,
        "calendar": ["weekday"],
        "decimal": ",",
        "dates": "day_first",
    }
    assert chosen.items() <= data.items()
    assert nnode.train(run.path / "config.yaml", out=tmp_path / "again").metrics == run.metrics
    assert fit(sales()).metrics["test"] == pytest.approx(run.metrics["test"])


def test_a_test_file_that_follows_has_the_training_file_as_its_history(fit):
    frame = sales()
    assert fit(frame[:180], test={"file": frame[180:]}).metrics == fit(frame).metrics
    assert len(predictions(fit(frame, test={"file": frame[:50]}, lags=10))) == 40


def test_several_series_share_a_model_and_never_a_window(fit):
    frame = pd.concat([sales(100).assign(shop=name, y=level) for name, level in (("b", 1.0), ("a", 7.0))])
    run = fit(frame.sort_values("day"), group="shop", horizon=2, features="y")
    assert run.metrics["baselines"]["last_value"]["rmse"] == 0
    forecast = run.predict(frame)
    assert forecast.shop.tolist() == ["a", "a", "b", "b"]
    np.testing.assert_allclose(forecast.y, [7, 7, 1, 1], atol=1e-3)
    with pytest.raises(DataError, match=r"same time.*data\.group"):
        fit(frame)


@pytest.mark.parametrize("channels", ["joint", "separate"])
@pytest.mark.parametrize("kind", ["mlp", "rnn"])
def test_several_targets_with_gaps_and_labels(fit, kind, channels):
    frame = sales().assign(z=1000 * np.sin(np.arange(240)), sky=["sun", "rain", None] * 80)
    frame.loc[[0, 30, 31, 200], "y"] = np.nan
    model = {"kind": kind, "channels": channels}
    run = fit(frame, model=model, target=["y", "z"], features=["y", "z", "sky"], horizon=2, lags=25)
    table = predictions(run)
    assert (table.y_true.isna().sum(), table.y.isna().sum()) == (2, 0)
    assert run.metrics["test"]["per_output"]["z"]["nrmse"] < 0.3


def test_the_portable_model_takes_and_gives_the_users_units():
    frame = sales()
    config = Config.model_validate({"task": "forecast", "data": {"file": frame, "target": "y", "horizon": 2}})
    task = Forecast.from_data(config)
    portable = task.portable()
    assert (portable.inputs[:3], portable.outputs) == (["y", "price", "weekday 0"], ["y +1", "y +2"])
    window = np.hstack([frame[["y", "price"]], np.eye(7)[frame.day.dt.day_of_week]])[None, -14:]
    with torch.no_grad():
        np.testing.assert_allclose(
            portable.module(torch.tensor(window).float())[0], task.predict(frame).y, 1e-5
        )


def test_memory_does_not_grow_with_the_lags():
    def held(lags):
        data = {"file": sales(2000), "target": "y", "lags": lags}
        first = Forecast.from_data(Config.model_validate({"task": "forecast", "data": data})).folds[0]
        assert first.test.series is first.train.series
        return first.train.series.channels.untyped_storage().nbytes()

    assert held(2) == held(100) == 2000 * 2 * 4


@pytest.mark.parametrize(
    "train", [{"optimizer": "lm", "steps": 15}, {"optimizer": "lbfgs"}, {"loss": "log_mse"}]
)
def test_other_optimisers_and_losses(fit, train):
    run = fit(sales(600), 100, {"linear": False, "width": 8}, train | {"lr": 0.02}, lags=2)
    assert run.metrics["test"]["rmse"] < 0.8 * run.metrics["baselines"]["mean"]["rmse"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lags": 200}, "153 training rows"),
        ({"target": "yy"}, "Did you mean y"),
        ({"target": "name"}, "row 0, column name"),
        ({"target": "day", "time": "day"}, "columns of their own"),
        ({"derive": {"r": "diff(y"}}, "data.derive.r"),
        ({"derive": {"r": "lag(y, 500)"}}, "too few"),
        ({"time": "price", "calendar": "hour"}, "column of dates"),
        ({"test": {"rows": "60:100"}, "refits": 1}, "follows the training rows"),
        ({"test": 0, "refits": 1}, "follows the training rows"),
        ({"test": {"rows": ":5"}}, "No test row"),
        ({"features": "price", "model": {"channels": "separate"}}, "every target"),
        ({"model": {"kind": "rnn", "widht": 3}}, "Did you mean width"),
        ({"train": {"loss": "kl"}}, "compares probabilities"),
    ],
)
def test_a_mistake_gets_one_message(fit, settings, message):
    with pytest.raises((ConfigError, DataError), match=message):
        fit(sales().assign(name="shop"), **settings)
