from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import gmean, norm

import nnode
from nnode.errors import ConfigError, DataError
from nnode.tasks.stopping import bounds, simulation
from nnode.tasks.stopping.payoff import Payoff
from nnode.tasks.stopping.processes import GBM
from nnode.tasks.stopping.rule import Features, Rule
from nnode.tasks.stopping.settings import GBMSettings

PROCESS = {"kind": "gbm", "spot": 36, "rate": 0.06, "volatility": 0.2}
PUT = {"process": PROCESS, "payoff": "max(40 - S, 0)", "maturity": 1, "dates": 4}
TIMES = np.linspace(0, 1, 5)


@pytest.fixture
def fit(tmp_path, no_figures):
    runs = count()

    def train(problem, settings=None, **sections):
        small = {"model.width": 16, "train.steps": 400, "train.batch_size": 512} | (settings or {})
        config = {"task": "stopping", "problem": problem, **sections}
        return nnode.train(config, small, out=tmp_path / f"run{next(runs)}")

    return train


def put_by_tree(steps=2000):
    """The Bermudan put on a binomial tree."""
    up, growth = np.exp(0.2 / steps**0.5), np.exp(0.06 / steps)
    chance, values = (growth - 1 / up) / (up - 1 / up), np.zeros(steps + 2)
    for step in range(steps, -1, -1):
        values = (chance * values[1:] + (1 - chance) * values[:-1]) / growth
        if step % (steps // 4) == 0:
            values = np.maximum(values, 40 - 36 * up ** (2 * np.arange(step + 1) - step))
    return values[0]


def put_paths(paths, seed=0):
    steps = np.random.default_rng(seed).normal((0.06 - 0.02) / 4, 0.1, (paths, 4))
    return 36 * np.exp(np.c_[np.zeros(paths), steps.cumsum(axis=1)])


def as_rows(paths):
    return pd.DataFrame(
        {"path": np.arange(len(paths)).repeat(5), "t": np.tile(TIMES, len(paths)), "S": paths.ravel()}
    )


def test_the_bounds_close_on_the_value_of_a_put(fit):
    run, value = fit(PUT), put_by_tree()
    test, baseline = run.metrics["test"], run.metrics["baselines"]["longstaff_schwartz"]
    assert test["lower"] == pytest.approx(value, abs=0.01 + 3 * test["lower_std_error"])
    assert 0 <= test["upper"] - test["lower"] < 0.03
    assert baseline["lower"] == pytest.approx(value, abs=0.01 + 3 * baseline["lower_std_error"])
    asked = pd.DataFrame({"S": [30, 39.5, 45, 45, 36], "t": [0.5, 0.5, 0.5, 1, 0]})
    answers = nnode.load(run.path).predict(asked)
    assert answers.decision.tolist() == ["stop", "continue", "continue", "stop", "continue"]
    assert answers.payoff.tolist() == [10, 0.5, 0, 0, 4]
    pd.testing.assert_frame_equal(run.predict(asked.assign(date=asked.pop("t") * 4)), answers)
    assert run.evaluate(as_rows(put_paths(20_000)))["lower"] == pytest.approx(value, abs=0.1)
    with pytest.raises(DataError, match=r"The nearest is 0\.25"):
        run.predict(pd.DataFrame({"S": [30], "t": [0.3]}))


@pytest.mark.parametrize("stops_early", [False, True])
def test_the_upper_bound_of_a_bad_rule_still_lies_above_the_value(stops_early):
    class Stubborn(Rule):
        def scores(self, date, inputs):
            return np.full(len(inputs), 1 if stops_early and date else -1)

    process, payoff = GBM(GBMSettings(**PROCESS), TIMES), Payoff("max(40 - S, 0)", ["S1"], TIMES, 0.06)
    rule = Stubborn(payoff, Features.fit(put_paths(500).T[..., None], payoff, exchangeable=False))
    lower, error = bounds.lower_bound(rule, process, 100_000, 0, simulation.LOWER)
    gap, gap_error = bounds.duality_gap(rule, process, 300, 1024, 0)
    assert lower + 3 * error < put_by_tree() < lower + gap + 3 * gap_error < put_by_tree() + 0.7
    if not stops_early:
        d = (np.log(36 / 40) + 0.06 + 0.02) / 0.2
        assert lower == pytest.approx(
            40 * np.exp(-0.06) * norm.cdf(0.2 - d) - 36 * norm.cdf(-d), abs=3 * error
        )


def test_correlated_assets_have_the_stated_law():
    correlation = [[1, -0.6, 0], [-0.6, 1, 0.5], [0, 0.5, 1]]
    settings = GBMSettings(
        spot=[1, 2, 3], rate=0.1, dividend=[0, 0.1, 0.3], volatility=[0.1, 0.2, 0.4], correlation=correlation
    )
    process = GBM(settings, TIMES)
    *_, last = process.simulate(process.starts(50_000), np.random.default_rng(0))
    np.testing.assert_allclose(last.mean(axis=0), [1, 2, 3] * np.exp([0.1, 0, -0.2]), rtol=0.01)
    np.testing.assert_allclose(np.log(last).std(axis=0), [0.1, 0.2, 0.4], rtol=0.02)
    np.testing.assert_allclose(np.corrcoef(np.log(last).T), correlation, atol=0.02)
    assert not process.exchangeable


@pytest.mark.parametrize("spot", [0.01, 100])
def test_a_geometric_mean_of_many_assets_neither_overflows_nor_vanishes(spot):
    states = spot * np.random.default_rng(0).lognormal(0, 0.2, (5, 50)).astype(np.float32)
    payoff = Payoff("prod(S)**(1/50)", [f"S{k}" for k in range(50)], TIMES, 0)
    np.testing.assert_allclose(payoff(0, states), gmean(states, axis=1), rtol=1e-5)
    np.testing.assert_allclose(
        payoff.evaluate(torch, 0.0, torch.tensor(states))[:, 0], payoff(0, states), rtol=1e-5
    )


def test_a_small_window_replays_the_same_paths(monkeypatch):
    process = GBM(GBMSettings(**PROCESS), TIMES)
    whole, narrow = (simulation.SimulatedPaths(process, 1000, 0, simulation.TRAINING) for _ in range(2))
    expected = [whole(date) for date in range(4, -1, -1)]
    monkeypatch.setattr(simulation, "WINDOW_ENTRIES", 2000)
    for date in range(4, -1, -1):
        np.testing.assert_array_equal(narrow(date), expected[4 - date])
        assert len(narrow.window) <= 2


@pytest.mark.parametrize(
    ("payoff", "sorts"), [("max(max(S) - 36, 0)", True), ("max(S1 - mean(S), 0) + t", False)]
)
def test_only_a_symmetric_problem_is_sorted_and_the_portable_rule_agrees(fit, payoff, sorts):
    run = fit(
        PUT | {"process": PROCESS | {"assets": 3, "dividend": 0.2}, "payoff": payoff}, {"train.steps": 60}
    )
    assert run.model.rule.features.sorts == sorts
    portable = run.model.portable()
    decisions = run.predict(pd.DataFrame(portable.example.numpy(), columns=portable.inputs)).decision
    assert (portable.module(portable.example)[:, 0] > 0.5).tolist() == (decisions == "stop").tolist()
    assert decisions.nunique() == 2


def test_a_simulator_and_payoff_in_python_with_negative_rewards(fit):
    # The best of up to four uniform draws on [-2, -1] follows v ← (1 + v²)/2 from v = ½.
    process = {"kind": "custom", "step": lambda t, dt, states, rng: rng.random(states.shape), "start": 0}
    run = fit(PUT | {"process": process, "payoff": lambda t, states: states[:, 0] - 2})
    assert run.metrics["test"]["lower"] == pytest.approx(0.74173 - 2, abs=0.003)
    assert run.metrics["test"]["upper"] == pytest.approx(0.74173 - 2, abs=0.006)


def test_paths_from_a_file_in_either_layout_and_any_order(fit):
    paths, problem = put_paths(4000), {"payoff": "max(40 - S, 0)", "rate": 0.06}
    long = {"group": "path", "time": "t", "test": {"groups": list(range(3000, 4000))}, "validation": 0}
    first = fit(problem, data={"file": as_rows(paths).sample(frac=1, random_state=0), **long})
    assert first.evaluate(as_rows(put_paths(20_000, 1)))["lower"] == pytest.approx(put_by_tree(), abs=0.12)
    assert "upper" not in first.metrics["test"]
    runs = []
    for _ in range(2):
        wide = {"file": pd.DataFrame(paths).add_prefix("s"), "test": {"rows": "3000:"}}
        runs.append(fit(problem | {"maturity": 1}, data=wide))
        paths[3000:] *= 2
    assert runs[0].metrics["test"]["lower"] == pytest.approx(first.metrics["test"]["lower"], abs=0.15)
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"payoff": "max(K - S, 0)"}, "Unknown name K"),
        ({"payoff": "S[0]"}, "such as S1"),
        ({"payoff": "log(S - 36)"}, "not finite"),
        ({"process": PROCESS | {"assets": 2}}, "one number for each path"),
        ({"process": PROCESS | {"assets": 3, "correlation": -0.9}}, "negative eigenvalue"),
        ({"process": PROCESS | {"correlation": [[1, 0.5], [0.4, 1]]}}, "not symmetric"),
        ({"process": PROCESS | {"correlation": [[2, 0], [0, 1]]}}, "diagonal"),
        ({"process": PROCESS | {"assets": 3, "spot": [1, 2]}}, "2 values for 3 assets"),
        (
            {"process": {"kind": "custom", "step": lambda t, dt, x, rng: x[:, 0], "start": 1}},
            "must return shape",
        ),
        ({"process": None}, "either problem.process"),
        ({"dates": None}, "problem.dates is missing"),
    ],
)
def test_an_ill_posed_problem_is_refused_before_training(change, message):
    with pytest.raises(ConfigError, match=message):
        nnode.check({"task": "stopping", "problem": PUT | change})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rows: rows.drop(index=range(0, 100, 7)), "a row for every date"),
        (lambda rows: rows.assign(t=rows.t * (1 + rows.path)), "share their times"),
        (lambda rows: rows.assign(t=rows.t.round()), "that time twice"),
    ],
)
def test_uneven_paths_are_refused(damage, message):
    data = {"file": damage(as_rows(put_paths(40))), "group": "path", "time": "t"}
    with pytest.raises(DataError, match=message):
        nnode.check({"task": "stopping", "problem": {"payoff": "S"}, "data": data})
