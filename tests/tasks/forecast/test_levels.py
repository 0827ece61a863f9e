"""Each series keeps its own scale and sign, and gets intervals that follow its errors."""

import numpy as np
import pandas as pd
import pytest

import nnode
from nnode.errors import RunError


def weekly(level, seed, rows=280):
    pattern = np.array([0, 1, 2, 1, 0, -3, -4])[np.arange(rows) % 7] + np.random.default_rng(seed).normal(
        0, 0.3, rows
    )
    return pd.DataFrame({"day": pd.date_range("2021-01-04", periods=rows), "y": level * (1 + pattern / 20)})


def test_a_small_series_beside_a_huge_one_is_forecast_as_well_as_alone(fit):
    small, large = weekly(5, 0).assign(shop="small"), weekly(1e6, 1).assign(shop="large")
    run = fit(pd.concat([small, large]), group="shop", horizon=3)
    scores, alone = run.metrics["test"], fit(small, horizon=3).metrics["test"]
    assert scores["per_series"]["small"]["rmse"] < 1.1 * alone["rmse"]
    assert scores["r2"] == pytest.approx(scores["per_series"]["large"]["r2"])
    assert run.metrics["baselines"]["mean"]["per_series"]["small"]["r2"] == pytest.approx(0, abs=0.01)
    assert "Over the 2 series" in run.about["verdict"]

    new = weekly(300, 2).assign(shop="new")
    np.testing.assert_allclose(nnode.load(run.path).predict(new[:-3]).y, new.y[-3:], rtol=0.05)


def test_a_held_out_series_is_scaled_by_its_first_window_alone(fit):
    frame = pd.concat([weekly(10**k, k).assign(shop=k) for k in range(3)], ignore_index=True)
    changed = frame.assign(y=frame.y.where(frame.index < 800, 3 * frame.y))
    first, second = (
        fit(one, group="shop", test={"groups": 2}, validation={"groups": 1}) for one in (frame, changed)
    )
    assert first.metrics["test"]["nrmse"] < 0.3
    forecasts = [pd.read_csv(run.path / "predictions.csv").y[:200].tolist() for run in (first, second)]
    assert forecasts[0] == forecasts[1]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_series_keeps_a_sign_that_it_never_changed(fit, sign):
    falling = pd.DataFrame({"y": sign * np.r_[np.arange(200.0, 0, -1)]})
    run = fit(falling, horizon=5)
    assert (run.predict(falling, interval=0.9).drop(columns="row")[1:] * sign >= 0).all(axis=None)
    assert run.predict(falling).y[1:].tolist() == [0] * 4
    crossed = pd.DataFrame({"y": sign * np.arange(200.0, -3, -1)})
    np.testing.assert_allclose(run.predict(crossed).y, sign * np.arange(-3, -8, -1), atol=0.01)


def test_intervals_of_a_random_walk_grow_as_the_root_of_the_step(fit):
    frame = pd.DataFrame({"y": np.random.default_rng(0).normal(size=8000).cumsum()})
    run = fit(frame, horizon=4, lags=4, validation=0.4)
    forecast = nnode.load(run.path).predict(frame, interval=0.9)
    assert list(forecast) == ["row", "y", "y_lower", "y_upper"]
    np.testing.assert_allclose(forecast.y_upper - forecast.y, 1.645 * np.sqrt([1, 2, 3, 4]), rtol=0.12)
    assert run.metrics["test"]["coverage"] == pytest.approx(0.9, abs=0.025)
    assert run.evaluate(frame[6000 - 4 :])["coverage"] == run.metrics["test"]["coverage"]


def test_intervals_are_wider_in_a_turbulent_spell(fit):
    sizes = np.where(np.arange(4000) // 100 % 2, 5.0, 1.0)
    frame = pd.DataFrame({"y": sizes * np.random.default_rng(0).normal(size=4000)})
    run = fit(frame)
    calm, turbulent = (run.predict(frame[:end], interval=0.9).y_upper[0] for end in (3890, 3990))
    assert turbulent > 2.5 * calm
    with pytest.raises(RunError, match=r"validated on 2,988 values, which supports intervals up to 0\.999"):
        run.predict(frame, interval=0.9999)


def pinball(prediction, target):
    return (0.9 * (target - prediction)).maximum(0.1 * (prediction - target)).mean()


def test_a_quantile_forecast_is_judged_by_its_loss(fit):
    frame = pd.DataFrame({"y": np.random.default_rng(0).normal(size=2000)})
    run = fit(frame, 60, train={"loss": pinball, "lr": 0.02}, lags=1)
    assert run.about["verdict"].startswith("The test loss is")
    # At the true quantile of a standard normal, the pinball loss is the density there.
    for scores in (run.metrics["test"], run.metrics["baselines"]["mean"]):
        assert scores["loss"] == pytest.approx(0.1755, rel=0.15)
