"""The forecast of a structural time series model, as a weighted sum of a window's values.

The model is noise, plus a level that follows a random walk, plus optionally a constant slope and a seasonal
pattern that changes slowly (Harvey 1989). Its best forecast is that of exponential smoothing: with much noise
the window's mean, with little the last value, and with a season the Holt-Winters forecast. It has so few
parameters that a short series determines them, so they are taken from a grid.
"""

from itertools import product

import torch
from torch import Tensor

LEVEL_VARIANCES = (0.01, 0.1, 1.0, 10.0, 1000.0)
"""The variance of a step of the level, over that of the noise."""
SEASONS = ((1.0, 1.0), (3.0, 0.9), (30.0, 0.99), (30.0, 0.9))
"""The variance of the seasonal pattern, over that of the noise and a step of the level together; and the
correlation of the pattern from one season to the next."""
NO_SEASON = (0.0, 0.0)


def likelihood_shares(errors: Tensor, observations: float) -> Tensor:
    """Return a weight for each of some models, from their mean squared `errors` on so many `observations`.

    The weights sum to 1, and follow the Gaussian likelihood with the variance profiled out.
    """
    errors = errors.double().nan_to_num(1e100, 1e100).clamp(min=1e-100)
    return torch.softmax(-observations / 2 * errors.log(), 0)


def fit_structural(past: Tensor, future: Tensor, scales: Tensor, season: int, observations: float) -> Tensor:
    """Return `[lags, horizon]`: the forecast weights of the grid's models, averaged by their likelihood.

    Args:
        past: `[samples, lags]`, windows of one target each.
        future: `[samples, horizon]`, the values that followed them.
        scales: `[samples, horizon]`, a factor for each error, which is 0 where there is no observation.
        season: The rows in a season, or 0 for none.
        observations: The number of independent errors that the samples amount to.
    """
    lags, horizon = past.shape[1], future.shape[1]
    seasons = (NO_SEASON, *SEASONS) if 0 < season < lags else (NO_SEASON,)
    # Three values are the fewest that tell a slope from noise.
    grid = list(product(LEVEL_VARIANCES, seasons, (False, True) if lags > 2 else (False,)))
    # With a long horizon the weights of all models would not fit in memory, so they are computed twice.
    forecasts = (past @ forecast_weights(lags, horizon, season, *model).to(past) for model in grid)
    errors = torch.stack([((one - future) * scales).square().mean() for one in forecasts])
    shares = likelihood_shares(errors, observations)
    shares = shares.where(shares > 1e-4, 0)
    terms = (
        share * forecast_weights(lags, horizon, season, *model)
        for share, model in zip(shares / shares.sum(), grid, strict=True)
        if share
    )
    return sum(terms, torch.zeros(())).contiguous()


def forecast_weights(
    lags: int, horizon: int, season: int, level: float, pattern: tuple[float, float], has_slope: bool
) -> Tensor:
    """Return `[lags, horizon]`: the best linear unbiased predictor of one model, by universal kriging.

    `level` is one of `LEVEL_VARIANCES` and `pattern` one of `SEASONS`. The initial level, and the slope if
    the model `has_slope`, are unknown, so the weights are constrained to be exact for any value of them.
    """
    times = torch.arange(lags + horizon, dtype=torch.float64)
    variance, correlation = pattern
    # The covariance at each distance. A random walk has none, but under the constraints minus half its
    # variogram serves as one.
    seasonal = (times % max(season, 1) == 0) * correlation ** (times // max(season, 1))
    by_distance = (times == 0) + (1 + level) * variance * seasonal - level / 2 * times
    covariance = by_distance[(times[:lags, None] - times).abs().long()]
    trend = torch.stack([torch.ones_like(times), times / lags])[: 1 + has_slope]
    rows = torch.cat([covariance, trend])
    constraints = torch.cat([trend[:, :lags].T, trend.new_zeros(len(trend), len(trend))])
    return torch.linalg.solve(torch.cat([rows[:, :lags], constraints], 1), rows[:, lags:])[:lags]
