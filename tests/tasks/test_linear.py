import numpy as np
from sklearn.linear_model import LinearRegression

from nnode.tasks.linear import fit_linear, fit_linear_blocks


def sample(rows=200):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    y = x @ rng.normal(size=(3, 2)) + rng.normal(size=(rows, 2))
    return x, y


def test_offsets_and_units_change_no_prediction():
    x, y = sample()
    awkward = x * [1e-6, 1, 1e6] + [0, 1e8, 0]
    np.testing.assert_allclose(
        fit_linear(awkward, y)(awkward), LinearRegression().fit(x, y).predict(x), atol=1e-6
    )


def test_constant_and_repeated_features_are_harmless():
    x, y = sample()
    padded = np.column_stack([x, x[:, 0], np.full(len(x), 0.1)])
    np.testing.assert_allclose(fit_linear(padded, y)(padded), fit_linear(x, y)(x), atol=1e-6)


def test_each_output_keeps_its_own_observed_rows():
    x, y = sample()
    y[:50, 0] = np.nan
    weights = fit_linear(x, y).weights
    np.testing.assert_allclose(weights[:, 0], LinearRegression().fit(x[50:], y[50:, 0]).coef_, atol=1e-7)
    np.testing.assert_allclose(weights[:, 1], LinearRegression().fit(x, y[:, 1]).coef_, atol=1e-7)


def test_blocks_give_the_fit_of_all_rows():
    x, y = sample()
    blocks = [(x[:0], y[:0]), (x[:70], y[:70]), (x[70:], y[70:])]
    np.testing.assert_allclose(fit_linear_blocks(blocks)(x), fit_linear(x, y)(x))
