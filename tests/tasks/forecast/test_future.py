"""Known columns, and the rows to forecast."""

import numpy as np
import pandas as pd
import pytest
import torch

import nnode
from nnode.errors import ConfigError, DataError
from tests.tasks.forecast.test_linear_forecast import linear_rmse, untrained


def shop(rows=400, effect=lambda price: -3 * price):
    rng = np.random.default_rng(0)
    price = rng.normal(size=rows)
    y = 50 + np.array([0, 1, 2, 1, 0, -3, -4])[np.arange(rows) % 7] + effect(price) + rng.normal(0, 0.1, rows)
    return pd.DataFrame({"day": pd.date_range("2021-01-04", periods=rows), "price": price, "y": y})


def to_forecast(frame, rows):
    return frame.assign(y=frame.y[:-rows])


def test_a_linear_effect_is_found_down_to_the_noise_with_trees_as_a_baseline(fit):
    metrics = fit(shop(), horizon=3, known="price").metrics
    assert metrics["baselines"]["linear"]["rmse"] < 0.2
    assert metrics["test"]["rmse"] < 0.2 < metrics["baselines"]["trees"]["rmse"] < 1.5
    assert metrics["baselines"]["seasonal"]["rmse"] > 3


def test_the_linear_forecast_follows_an_effect_that_has_a_least_value():
    task = untrained(shop(effect=lambda price: 3 * np.abs(price)), horizon=3, known="price")
    assert linear_rmse(task) < 0.3


def test_a_holiday_on_a_fixed_date_is_learned_without_a_column(fit):
    days = pd.date_range("2001-01-01", periods=2900)
    is_holiday = (days.month == 7) & (days.day <= 4)
    frame = pd.DataFrame({"day": days, "y": np.random.default_rng(0).normal(size=2900) - 20 * is_holiday})
    run = fit(frame, 120, {"members": 1}, {"lr": 0.02, "batch_size": 256, "loss": "mse"}, horizon=4, lags=2)
    june = frame[frame.day < "2008-07-01"]
    assert run.predict(june).y.mean() < -10
    assert run.predict(june[:-30]).y.abs().max() < 2


@pytest.mark.parametrize("kind", ["mlp", "resnet", "neural_ode", "rnn"])
def test_each_family_learns_a_nonlinear_effect(fit, kind):
    # An interaction of today's price with yesterday's, which no sum of effects can express.
    frame = shop(600, lambda price: 3 * np.abs(price - np.roll(price, 1)))
    metrics = fit(
        frame, 90, {"kind": kind}, {"lr": 0.02, "batch_size": 32}, horizon=2, lags=7, known="price"
    ).metrics
    assert metrics["test"]["rmse"] < 0.5 * metrics["baselines"]["linear"]["rmse"]


def test_appended_rows_are_the_rows_that_are_forecast(fit, caplog):
    frame = shop()
    run = nnode.load(fit(frame, horizon=3, known="price").path)
    expected = pd.read_csv(run.path / "predictions.csv")[-3:]
    forecast = run.predict(to_forecast(frame, 3))
    assert forecast.day.tolist() == frame.day[-3:].tolist()
    np.testing.assert_allclose(forecast.y, expected.y, rtol=1e-6)
    pd.testing.assert_frame_equal(run.predict(to_forecast(frame, 3)[:-1]), forecast[:2])
    assert run.predict(to_forecast(frame, 5)).day.tolist() == frame.day[-5:-2].tolist()
    assert "row 398 is past the horizon" in caplog.text
    with pytest.raises(DataError, match=r"needs the future of price\. Append the rows"):
        run.predict(frame)
    with pytest.raises(DataError, match="row 399, column price: a row to forecast has no value"):
        run.predict(to_forecast(frame, 3).assign(price=frame.price[:-1]))


def test_a_model_of_working_days_without_holidays_refuses_appended_rows_that_skip_a_week(fit, caplog):
    frame = shop().assign(day=pd.bdate_range("2021-01-04", periods=400))
    run, appended = fit(frame, horizon=3, lags=12), to_forecast(frame, 6)
    run.predict(appended.drop(index=range(10, 15)))
    assert "skips" not in caplog.text
    run.predict(appended.drop(index=range(386, 391)))
    assert "row 386: the history skips a time" in caplog.text
    with pytest.raises(DataError, match="row 394: the rows to forecast skip a time"):
        run.predict(appended.drop(index=range(394, 399)))


@pytest.mark.parametrize("frequency", ["D", "MS"])
def test_a_missing_row_counts_as_an_empty_one(fit, frequency, caplog):
    frame = (
        shop(200).assign(day=pd.date_range("2001-01-01", periods=200, freq=frequency)).drop(columns="price")
    )
    frame.loc[[20, 50, 51, 120, 170, 194], "y"] = np.nan
    split = {"test": {"from": str(frame.day[160])}, "validation": {"from": str(frame.day[130])}, "horizon": 3}
    whole, gapped = fit(frame, **split), fit(frame.dropna(), **split)
    assert "skips 6 times" in caplog.text
    assert gapped.metrics == whole.metrics
    appended = to_forecast(frame, 3)
    expected = whole.predict(appended).drop(index=1).reset_index(drop=True)
    pd.testing.assert_frame_equal(gapped.predict(appended.drop(index=[194, 198])), expected)


def test_the_other_columns_of_appended_rows_are_not_read(fit):
    frame = shop()
    run = fit(frame, horizon=2)
    pd.testing.assert_frame_equal(run.predict(to_forecast(frame, 2)), run.predict(frame[:-2]))


def test_known_columns_of_test_rows_change_no_weight(fit):
    frame, changed = shop(), shop()
    changed.loc[300:, "price"] *= 5
    first, second = (fit(one, horizon=12, known="price").model for one in (frame, changed))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.fitted == second.fitted


def test_a_known_column_cannot_give_the_target_away(fit):
    with pytest.raises(ConfigError, match="smooth is derived from y"):
        fit(shop(), derive={"smooth": "rolling_mean(y, 3)"}, known="smooth")
    with pytest.raises(ConfigError, match="known cannot name a target"):
        fit(shop(), known="y")


def test_the_exported_model_takes_the_known_future_and_the_series(fit, tmp_path):
    small = shop().assign(shop="a")
    large = small.assign(shop="b", y=1000 * small.y)
    run = fit(
        pd.concat([small, large]),
        30,
        train={"lr": 0.02},
        model={"linear": False},
        group="shop",
        horizon=2,
        known="price",
    )
    exported = nnode.export(run, tmp_path / "model.pt2")
    assert exported.inputs[-1] == "shop (0 = a, 1 = b)"
    future = to_forecast(large, 2)
    rows = np.hstack([future[["y", "price"]], np.eye(7)[future.day.dt.day_of_week], np.ones((400, 1))])
    found = torch.export.load(exported.path).module()(torch.tensor(rows[None, -16:]).float())
    np.testing.assert_allclose(found[0].detach(), run.predict(future).y, rtol=1e-5)


def test_a_missing_day_does_not_spoil_the_next_forecast_for_its_weekday(fit):
    days = pd.date_range("2024-01-01", periods=140)
    means = np.array([20, 21, 22, 25, 30, 40, 1.0])[days.day_of_week]
    frame = pd.DataFrame({"day": days, "y": means + np.random.default_rng(0).uniform(-1, 1, 140)})
    run = fit(frame, target="y", time="day", horizon=7)
    np.testing.assert_allclose(run.predict(frame.drop([126, 133])).y, means[:7], atol=1.5)


def test_a_series_that_turns_negative_after_training_keeps_its_trend(fit):
    t, rng = np.arange(72), np.random.default_rng(0)
    frame = pd.DataFrame(
        {"t": t, "y": (100 + 5 * t) * (1 + 0.2 * np.sin(t * np.pi / 6) + rng.normal(0, 0.01, 72))}
    )
    run = fit(frame, target="y", time="t", horizon=6, season=12)
    assert run.model.models[0].design.roots
    falling = frame.assign(y=300 - 5.0 * t)
    above = run.predict(falling.assign(y=falling.y + 1000)).y - 1000
    np.testing.assert_allclose(run.predict(falling).y, above, atol=25)
