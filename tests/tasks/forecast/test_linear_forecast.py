"""The linear forecast and its structural prior, against closed forms."""

import numpy as np
import pandas as pd
import pytest

from nnode.tasks.forecast.settings import Config
from nnode.tasks.forecast.structural import NO_SEASON, forecast_weights
from nnode.tasks.forecast.task import Forecast


def untrained(frame, **data):
    return Forecast.from_data(
        Config.model_validate({"task": "forecast", "data": {"file": frame, "target": "y", **data}})
    )


def linear_rmse(task):
    test = task.folds[0].test.complete()
    return np.sqrt(np.mean((test.forecasts(task.forecaster(0).linear, task.device) - test.truth()) ** 2))


@pytest.mark.parametrize("variance", [0.1, 1.0, 10.0])
def test_a_local_level_model_forecasts_by_exponential_smoothing(variance):
    gain = (np.sqrt(variance**2 + 4 * variance) - variance) / 2
    smoothing = gain * (1 - gain) ** np.arange(60)[::-1]
    weights = forecast_weights(60, 3, 0, variance, NO_SEASON, False)
    np.testing.assert_allclose(weights, np.tile(smoothing[:, None], 3), atol=1e-7)


def test_a_model_with_a_slope_and_a_fixed_season_continues_them():
    t = np.arange(17)
    y = 5 + 0.3 * t + np.array([2, -1, 0, 4])[t % 4]
    weights = forecast_weights(12, 5, 4, 1.0, (1e8, 1.0), True).numpy()
    np.testing.assert_allclose(y[:12] @ weights, y[12:], atol=1e-5)


def test_a_short_series_whose_season_drifts_is_forecast_near_its_noise():
    # A seasonal random walk with drift: the best forecast is last year's value plus 2, with an error of 1.
    errors = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = (rng.normal(2, 1, (8, 12)).cumsum(0) + rng.normal(0, 10, 12)).ravel()
        errors.append(linear_rmse(untrained(pd.DataFrame({"y": y}), season=12, horizon=3)))
    assert np.sqrt(np.mean(np.square(errors))) < 1.15


def test_a_turbulent_start_does_not_decide_the_forecast_of_a_calm_series():
    noise, y = np.random.default_rng(0).normal(size=3000), np.zeros(3000)
    for t in range(1, 3000):
        y[t] = -0.8 * y[t - 1] + 30 * noise[t] if t < 100 else 0.8 * y[t - 1] + noise[t]
    # The last value has an error of 1.054, and least squares one of 2.6.
    assert linear_rmse(untrained(pd.DataFrame({"y": y}), lags=8)) < 1.1


def test_each_of_several_series_has_its_own_zero_under_the_square_root():
    t, season = np.arange(80), np.random.default_rng(0).normal(size=4)
    frames = [
        pd.DataFrame({"y": size * (start + 0.2 * t + season[t % 4]) ** 2, "shop": size})
        for size, start in ((1, 5), (3, 40))
    ]
    task = untrained(pd.concat(frames).assign(t=np.tile(t, 2)), group="shop", time="t", season=4, horizon=2)
    assert linear_rmse(task) < 0.05
