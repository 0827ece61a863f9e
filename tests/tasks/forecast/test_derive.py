import numpy as np
import pandas as pd
import pytest

from nnode.data import read_table
from nnode.errors import ConfigError
from nnode.tasks.forecast.derive import LOOK_BACK, DerivedColumns

PRICES = np.exp(np.random.default_rng(0).normal(0, 0.1, 40).cumsum())


def derived(formula, prices=PRICES, positions=None):
    plan = DerivedColumns.plan({"z": formula}, ["p"], ["z"])
    table = plan.apply(
        read_table(pd.DataFrame({"p": prices})), np.arange(40) if positions is None else positions
    )
    return table.values("z", missing=True), plan.reach


@pytest.mark.parametrize(
    ("formula", "reach", "last"),
    [
        ("diff(log(p))", 1, np.log(PRICES[-1] / PRICES[-2])),
        ("log_return(p, 5)", 5, np.log(PRICES[-1] / PRICES[-6])),
        ("pct_change(p)", 1, PRICES[-1] / PRICES[-2] - 1),
        ("p / lag(p, 2*3)", 6, PRICES[-1] / PRICES[-7]),
        ("rolling_std(diff(p), 10)", 10, np.diff(PRICES)[-10:].std(ddof=1)),
        ("rolling_max(p, 4) - rolling_mean(p, 8)", 7, PRICES[-4:].max() - PRICES[-8:].mean()),
        ("ewm(p, 3)", 0, np.average(PRICES, weights=0.5 ** np.arange(40)[::-1])),
    ],
)
def test_values_and_the_history_that_they_need(formula, reach, last):
    values, found = derived(formula)
    assert (found, values[-1]) == (reach, pytest.approx(last))
    assert not np.isnan(values[reach:]).any()


@pytest.mark.parametrize("name", LOOK_BACK)
def test_no_function_reads_a_later_row_or_another_series(name):
    positions, changed = np.arange(40) % 25, PRICES.copy()
    changed[15:25] *= 3
    before, after = (derived(f"{name}(p, 4)", prices, positions)[0] for prices in (PRICES, changed))
    np.testing.assert_array_equal(np.delete(before, np.s_[15:25]), np.delete(after, np.s_[15:25]))
    assert not np.array_equal(before, after, equal_nan=True)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("lag(p, -1)", "only look back"),
        ("lag(p, p)", "only look back"),
        ("rolling_mean(p, 2.5)", "whole number"),
        ("rolling_mean(p)", "takes 2 arguments"),
        ("lag(3)", "must be a column"),
        ("lag(z)", "Unknown name z"),
        ("2*pi", "reads no column"),
    ],
)
def test_a_formula_that_cannot_work_is_refused(formula, message):
    with pytest.raises(ConfigError, match=message):
        derived(formula)


def test_only_the_columns_that_are_needed_are_read():
    plan = DerivedColumns.plan({"p": "log(p)", "unused": "q", "r": "diff(p) * pi"}, ["p", "q"], ["r"])
    assert (list(plan.formulas), plan.sources) == (["p", "r"], ["p"])
