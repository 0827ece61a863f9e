from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import nnode
from nnode.errors import RunError
from nnode.tasks.dynamics.verdicts import dynamics_verdict

EVERY_ROW = {"test": 0, "validation": 0}
LINE = {"kind": "equations", "parameters": {"a": 1}, "equations": {"y": "a"}, "initial": {"y": 0}}


def test_a_line_gets_the_textbook_intervals_and_its_restarts_stop(fit):
    t = np.arange(12.0)
    y = 2 * t + 0.5 * (-1) ** t
    run = fit(pd.DataFrame({"t": t, "y": y}), {"time": "t", "outputs": "y", **EVERY_ROW}, LINE)
    slope = t @ y / (t @ t)
    noise = np.sqrt(np.sum((y - slope * t) ** 2) / 11)
    expected = stats.t.interval(0.95, 11, slope, noise / np.sqrt(t @ t))
    np.testing.assert_allclose(run.metrics["parameters"]["a"]["interval"], expected, rtol=1e-5)
    far = np.array([0, 5, 50.0])
    predicted = nnode.load(run.path).predict(pd.DataFrame({"t": far}), interval=0.8)
    expected = stats.t.interval(0.8, 11, slope * far, noise * np.sqrt(1 + far**2 / (t @ t)))
    np.testing.assert_allclose([predicted.y_lower, predicted.y_upper], expected, rtol=1e-4)
    assert run.model.fit.state.agreements == 1
    assert "baseline" not in run.about["verdict"]


def test_records_that_differ_give_the_standard_error_of_their_mean(fit):
    rng, t = np.random.default_rng(0), np.arange(10.0)
    slopes = rng.normal(2, 0.3, 12)
    y = slopes[:, None] * t + rng.normal(0, 0.01, (12, 10))
    frame = pd.DataFrame({"record": np.repeat(np.arange(12), 10), "t": np.tile(t, 12), "y": y.ravel()})
    run = fit(frame, {"group": "record", "time": "t", "outputs": "y", **EVERY_ROW}, LINE | {"restarts": 0})
    expected = stats.ttest_1samp(slopes, 0).confidence_interval()
    np.testing.assert_allclose(run.metrics["parameters"]["a"]["interval"], expected, rtol=1e-3)


def test_a_record_with_most_of_the_information_leaves_few_degrees_of_freedom(fit):
    rng, spans = np.random.default_rng(0), np.array([3, 2, 2, 1, 1, 1, 1, 1.0])
    t = spans[:, None] * np.arange(10)
    y = rng.normal(2, 0.3, (8, 1)) * t
    frame = pd.DataFrame({"record": np.repeat(np.arange(8), 10), "t": t.ravel(), "y": y.ravel()})
    run = fit(frame, {"group": "record", "time": "t", "outputs": "y", **EVERY_ROW}, LINE | {"restarts": 0})
    found, satterthwaite = run.metrics["parameters"]["a"], np.sum(spans**2) ** 2 / np.sum(spans**4)
    half = found["interval"][1] - found["value"]
    assert half == pytest.approx(stats.t.isf(0.025, satterthwaite) * found["std_error"], rel=1e-3)


def test_a_black_box_is_less_sure_under_inputs_that_it_has_not_seen(fit):
    data = {"time": "t", "inputs": "pump", "outputs": "level", "warmup": 20, "interpolation": "hold"}
    run = fit("builtin:tanks", data, {"kind": "neural_ode", "restarts": 0}, train={"steps": 25})
    assert run.metrics["test"]["coverage"] > 0.7
    widths = []
    for pump in (1.0, 6.0):
        plan = pd.DataFrame(
            {"t": np.arange(60), "pump": np.where(np.arange(60) < 20, 1.0, pump), "level": 1.44}
        )
        last = run.predict(plan, interval=0.9).iloc[-1]
        widths.append(last.level_upper - last.level_lower)
    assert widths[1] > 3 * widths[0]
    assert run.model.states(plan).columns.tolist() == ["t", "level", "state 2"]


def test_the_report_draws_the_peak_between_two_samples(fit):
    t = np.array([0, 24, 36, 48, 72.0])
    frame = pd.DataFrame({"t": t, "c": 100 / 0.9 * (np.exp(-0.05 * t) - np.exp(-0.5 * t))})
    model = {
        "kind": "equations",
        "parameters": {"k": {"init": 0.1, "min": 0}},
        "equations": {"gut": "-0.5*gut", "c": "0.5*gut - k*c"},
        "initial": {"gut": 100, "c": 0},
        "restarts": 0,
    }
    task = fit(frame, {"time": "t", "outputs": "c", **EVERY_ROW}, model).model
    with torch.no_grad():
        curve = task.results().plots[0].layers[1]
    assert curve.x[curve.y.argmax()] == pytest.approx(np.log(10) / 0.45, abs=0.3)


def test_the_verdict_gives_each_output_in_its_own_units():
    def scores(mm, volts):
        return {"rmse": 1.0, "per_output": {"mm": {"rmse": mm}, "volts": {"rmse": volts}}}

    metrics = {"train": {}, "test": scores(30, 0.2), "baselines": {"linear": scores(90, 0.1)}}
    assert dynamics_verdict(metrics, "test", mechanistic=False, stochastic=False) == (
        "The test RMSE is 30 for mm, 0.2 for volts. "
        "The model is no better than the linear baseline for volts (0.1)."
    )


def test_a_run_without_a_covariance_says_that_it_has_no_intervals():
    folder = Path(__file__).parents[2] / "stored/format-1/dynamics"
    with pytest.raises(RunError, match="Train it again"):
        nnode.load(folder).predict(folder / "rows.csv", interval=0.9)
