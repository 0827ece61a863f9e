import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import least_squares
from scipy.signal import lsim

import nnode
from nnode.data.builtin import simulate
from nnode.errors import ConfigError, TrainingError
from nnode.tasks.dynamics.initialisation import initialise_attempt

EVERY_ROW = {"test": 0, "validation": 0}


def positive(**guesses):
    return {name: {"init": guess, "min": 0} for name, guess in guesses.items()}


def reference(residuals, start):
    """SciPy's least squares, with the textbook standard errors."""
    found = least_squares(residuals, start, x_scale=start, xtol=1e-12, ftol=1e-12, diff_step=1e-6)
    variance = 2 * found.cost / (len(found.fun) - len(start))
    return found.x, np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)) * variance)


def columns(run):
    return np.array([[one["value"], one["std_error"]] for one in run.metrics["parameters"].values()]).T


def test_a_poor_guess_reaches_scipys_fit_from_the_truth(fit, truth):
    frame = simulate("predator_prey")[:20]
    model = {
        "kind": "equations",
        "parameters": positive(a=1, b=0.1, c=1, d=0.1),
        "equations": {"prey": "a*prey - b*prey*predators", "predators": "d*prey*predators - c*predators"},
        "restarts": 0,
    }
    run = fit(
        frame,
        {"time": "year", "outputs": ["prey", "predators"], **EVERY_ROW},
        model,
        train={"loss": "log_mse"},
    )

    def residuals(p):
        states = truth(
            lambda _, y: y * [p[0] - p[1] * y[1], p[3] * y[0] - p[2]], p[4:], frame.year.to_numpy()
        )
        return np.log(states / frame[["prey", "predators"]].to_numpy()).ravel()

    values, errors = reference(residuals, [0.6, 0.03, 0.8, 0.025, 30, 6])
    np.testing.assert_allclose(columns(run), [values[:4], errors[:4]], rtol=2e-3)
    assert run.about["executor"] == "fused"


def test_doses_and_covariates_agree_with_the_closed_form(fit):
    frame = simulate("doses").query("subject <= 8")
    data = {"group": "subject", "time": "time", "outputs": ["conc"], "covariates": ["weight"], **EVERY_ROW}
    model = {
        "kind": "equations",
        "parameters": positive(CL=1, V=1),
        "equations": {"body": "-CL/V*body"},
        "initial": {"body": 0},
        "observe": {"conc": "body/(V*weight)"},
        "restarts": 0,
    }
    run = fit(frame.sample(frac=1, random_state=0), data | {"impulses": {"body": "dose"}}, model)
    elapsed = frame.time.to_numpy()[:, None] - frame.time.to_numpy()
    doses = frame.dose.fillna(0).to_numpy() * (frame.subject.to_numpy()[:, None] == frame.subject.to_numpy())

    def conc(p):
        return (doses * np.exp(-p[0] / p[1] * np.abs(elapsed)) * (elapsed >= 0)).sum(1) / (
            p[1] * frame.weight
        )

    values, _ = reference(lambda p: (conc(p) - frame.conc).dropna(), [0.1, 0.8])
    np.testing.assert_allclose(columns(run)[0], values, rtol=1e-3)
    # The noise is not of one size, and the truth lies four textbook standard errors from the estimate of V.
    assert (np.abs(values - [0.1, 0.8]) < 2 * columns(run)[1]).all()
    np.testing.assert_allclose(
        nnode.load(run.path).predict(frame.drop(columns="conc")).conc, conc(values), rtol=1e-4
    )


def test_a_fit_that_has_reached_its_minimum_stops(fit, decay):
    assert fit(*decay).about["steps"] < 40


def test_replicates_in_any_order_each_count(fit, decay):
    frame, data, model = decay
    frame = pd.concat([frame, frame[2:9].assign(y=frame.y + 0.05)]).sample(frac=1, random_state=0)
    values, errors = reference(lambda p: p[1] * np.exp(-p[0] * frame.t) - frame.y, [0.5, 3])
    run = fit(frame, data, model)
    np.testing.assert_allclose(columns(run), [values[:1], errors[:1]], rtol=1e-4)
    assert "several observations" in " ".join(run.about["notes"])


@pytest.mark.parametrize(("size", "pace"), [(1e-9, 1e6), (1e9, 1e-6)])
def test_units_do_not_matter(fit, decay, size, pace):
    frame, data, model = decay
    values, _ = reference(lambda p: p[1] * np.exp(-p[0] * frame.t) - frame.y, [0.5, 3])
    run = fit(frame * [pace, size], data, model | {"parameters": positive(k=3 / pace)})
    assert columns(run)[0] == pytest.approx(values[0] / pace, rel=1e-5)


def test_dates_count_in_the_chosen_unit(fit, decay):
    frame, data, model = decay
    frame["t"] = pd.Timestamp("2030-01-01") + pd.to_timedelta(frame.t, "h")
    assert columns(fit(frame, data | {"time_unit": "hour"}, model))[0] == pytest.approx(0.5, rel=0.02)


def test_parameters_that_the_data_cannot_separate_are_named(fit, decay):
    frame, data, model = decay
    changes = {"parameters": positive(a=1, b=1, unused=1) | {"c": 0.1}, "equations": {"y": "c - a*b*y"}}
    run = fit(frame, data, model | changes)
    found = run.metrics["parameters"]
    assert [one["determined"] for one in found.values()] == [False, False, False, True]
    assert found["a"]["std_error"] is None
    assert found["a"]["value"] * found["b"]["value"] == pytest.approx(0.5, rel=0.03)
    assert "cannot determine a, b, unused" in run.about["verdict"]


def test_bounds_hold_and_are_reported(fit, decay):
    frame, data, model = decay
    run = fit(frame, data, model | {"parameters": {"k": {"init": 0, "min": 0, "max": 0.3}}})
    assert 0.2999 < run.metrics["parameters"]["k"]["value"] <= 0.3
    assert "bound of k" in run.about["verdict"]


def test_initial_formulas_hold_at_the_start_of_a_record_not_of_its_test_rows(fit, truth):
    t = np.arange(60.0)
    states = truth(lambda _, y: [-0.4 * y[0] * y[1] / 1e3, 0.4 * y[0] * y[1] / 1e3 - 0.1 * y[1]], [999, 1], t)
    model = {
        "kind": "equations",
        "parameters": positive(**{"lambda": 1, "gamma": 0.3}),
        "constants": {"N": 1000},
        "equations": {"S": "-lambda*S*I/N", "I": "lambda*S*I/N - gamma*I"},
        "initial": {"S": "N - 1", "I": 1},
        "observe": {"sick people": "I"},
        "restarts": 0,
    }
    run = fit(
        pd.DataFrame({"day": t, "sick people": states[:, 1]}),
        {"time": "day", "outputs": "sick people"},
        model,
    )
    np.testing.assert_allclose(columns(run)[0], [0.4, 0.1], rtol=1e-5)
    assert run.metrics["test"]["rmse"] < 1e-3
    assert len(pd.read_csv(run.path / "predictions.csv")) == 15


def test_formulas_read_the_files_own_time(fit):
    t = np.linspace(100, 110, 40)
    model = {
        "kind": "equations",
        "parameters": {"a": 1},
        "equations": {"y": "a*cos(`the time`)"},
        "restarts": 0,
    }
    run = fit(pd.DataFrame({"the time": t, "y": 2 * np.sin(t)}), {"time": "the time", "outputs": "y"}, model)
    assert columns(run)[0] == pytest.approx(2, rel=1e-6)
    assert run.metrics["test"]["rmse"] < 1e-5


def test_a_network_learns_the_missing_term(fit):
    model = {
        "kind": "equations",
        "parameters": positive(friction=0.2),
        "networks": {"force": {"width": 4}},
        "equations": {"angle": "velocity", "velocity": "force(angle) - friction*velocity"},
        "restarts": 0,
    }
    run = fit("builtin:pendulum", {"time": "t", "outputs": ["angle", "velocity"]}, model)
    assert columns(run)[0] == pytest.approx(0.05, rel=0.02)
    assert run.metrics["test"]["rmse"] < 0.03


def test_a_chaotic_record_is_fitted_in_short_windows(fit, truth):
    t = np.arange(600) * 0.04
    states = truth(
        lambda _, y: [10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]],
        [-6, -7, 23],
        t,
    )
    frame = pd.DataFrame(states + np.random.default_rng(0).normal(0, 0.2, states.shape), columns=list("xyz"))
    model = {
        "kind": "equations",
        "parameters": positive(s=5, r=15, b=1),
        "equations": {"x": "s*(y - x)", "y": "x*(r - z) - y", "z": "x*y - b*z"},
        "restarts": 0,
    }
    run = fit(frame, {"dt": 0.04, "outputs": list("xyz"), **EVERY_ROW}, model)
    np.testing.assert_allclose(columns(run)[0], [10, 28, 8 / 3], rtol=0.01)
    assert "chaotic" in " ".join(run.about["notes"])


def test_equations_that_never_give_a_number_say_so(fit, decay):
    frame, data, model = decay
    with pytest.raises(TrainingError, match="No attempt could simulate"):
        fit(frame, data, model | {"equations": {"y": "log(-k - y^2)"}})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"equations": {"y": "-kk*y"}}, r"Unknown name kk. Did you mean k\?\n +-kk\*y\n +\^"),
        ({"equations": {"y": "-k*(y"}}, "never closed"),
        ({"equations": {"x": "-k*x"}}, "y is not a state"),
        ({"initial": {"yy": 1}}, "Did you mean y"),
        ({"initial": {"y": "2*y"}}, "has an initial formula itself"),
        ({"observe": {"z": "y"}}, "not one of data.outputs"),
        ({"constants": {"k": 1}}, "k is already in model.parameters"),
        ({"define": {"a": "b", "b": "1"}}, "Unknown name b"),
        ({"networks": {"net": {}}}, "is in no formula"),
        ({"networks": {"net": {}}, "equations": {"y": "net(k)"}}, "needs a state"),
        ({"networks": {"net": {}}, "equations": {"y": "net(y) + net(y, y)"}}, "takes 1 argument"),
        ({"parameters": {"k": {"init": -1, "min": 0}}}, "outside its bounds"),
        ({"parameters": {}, "equations": {"y": "-y"}}, "nothing to fit"),
    ],
)
def test_mistakes_are_named(fit, decay, change, words):
    frame, data, model = decay
    with pytest.raises(ConfigError, match=words):
        fit(frame, data, model | change)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@torch.no_grad()
def test_gradient_matching_leaves_a_guess_that_oscillates_between_the_rows(untrained, truth, dtype):
    t = np.arange(0, 30, 0.5)
    states = truth(lambda _, y: y * [1.1 - 0.4 * y[1], 0.1 * y[0] - 0.4], [10, 5], t)
    model = {
        "kind": "equations",
        "parameters": positive(a=24, b=9, c=9, d=2.4),
        "equations": {"x": "a*x - b*x*y", "y": "d*x*y - c*y"},
        "restarts": 1,
    }
    frame = pd.DataFrame(states, columns=["x", "y"])
    task = untrained(frame, {"dt": 0.5, "outputs": ["x", "y"], **EVERY_ROW}, model, train={"dtype": dtype})
    task.system.calibrate(task.fit.train)
    initialise_attempt(task.fit, next(plan for plan in task.fit.plans() if plan.attempt == 1))
    # The trapezoidal rule has an error of its own at this spacing.
    np.testing.assert_allclose(torch.cat([*task.system.unknowns().values()]), [1.1, 0.4, 0.4, 0.1], rtol=0.1)


def test_a_first_step_does_not_throw_a_rate_to_zero(fit, decay):
    frame, data, model = decay
    changes = {"parameters": positive(k=40), "initial": {"y": 3}, "horizon": 21}
    assert columns(fit(frame, data, model | changes))[0] == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize("way", ["hold", "linear"])
def test_the_fit_finds_how_the_inputs_run_between_rows(fit, way):
    t, u = np.arange(60) * 0.5, np.random.default_rng(0).normal(size=60)
    y = lsim(([2.0], [1.0, 0.7]), u, t, interp=way == "linear")[1]
    model = {"kind": "equations", "parameters": positive(a=1, b=1), "equations": {"y": "b*u - a*y"}}
    frame = pd.DataFrame({"t": t, "u": u, "y": y})
    run = fit(frame, {"time": "t", "inputs": "u", "outputs": "y"}, model | {"restarts": 0})
    np.testing.assert_allclose(columns(run)[0], [0.7, 2], rtol=1e-5)
    np.testing.assert_allclose(nnode.load(run.path).predict(frame).y, y, atol=1e-4)


def test_a_stiff_field_is_named_and_its_standard_errors_are_right(fit, decay):
    frame, data, model = decay
    changes = {
        "equations": {"x": "-k*x", "y": "2000*(x - y)"},
        "parameters": positive(k=1, start=2),
        "initial": {"x": "start", "y": "start"},
    }
    run = fit(frame, data, model | changes)
    expected = reference(lambda p: p[1] * np.exp(-p[0] * frame.t) - frame.y, [0.5, 3])
    np.testing.assert_allclose(columns(run), expected, rtol=0.01)
    assert "model.solver.method: stiff" in " ".join(run.about["notes"])


def test_a_guess_of_zero_works_in_any_units(fit, truth):
    t = np.linspace(0, 3e4, 40)
    y = truth(lambda t, y: 2e-4 * y - 4e-11 * y**2, [2e5], t)[:, 0]
    model = {"kind": "equations", "parameters": {"a": 0, "b": 0}, "equations": {"y": "a*y + b*y^2"}}
    run = fit(
        pd.DataFrame({"t": t, "y": y}), {"time": "t", "outputs": ["y"], **EVERY_ROW}, model | {"restarts": 0}
    )
    np.testing.assert_allclose(columns(run)[0], [2e-4, -4e-11], rtol=1e-4)


@pytest.mark.parametrize(
    ("networks", "train"), [({}, {}), ({"f": {"width": 2}}, {}), ({}, {"optimizer": "lbfgs", "steps": 60})]
)
def test_the_time_of_a_jump_is_fitted(fit, networks, train):
    t = np.linspace(0, 10, 21)
    frame = pd.DataFrame({"t": t, "y": np.where(t > 2.1, 2 - 2 * np.exp(-0.5 * (t - 2.1)), 0)})
    model = {"kind": "equations", "parameters": positive(lag=1.2), "initial": {"y": 0}, "restarts": 0}
    model |= {"networks": networks, "equations": {"y": "step(t - lag) - 0.5*y" + " + y*f(y)" * len(networks)}}
    run = fit(frame, {"time": "t", "outputs": ["y"], **EVERY_ROW}, model, train=train)
    assert run.metrics["parameters"]["lag"]["value"] == pytest.approx(2.1, abs=0.01)


def test_a_sweep_counts_outputs_equally_whatever_their_units(fit, decay):
    frame, data, model = decay
    frame, model = frame.assign(z=1000 * frame.y[::-1].to_numpy()), model | {"observe": {"z": "1000*y"}}
    run = fit(frame, data | {"outputs": ["y", "z"]}, model)
    scores = run.metrics["train"]
    each = [scores["per_output"][name]["mse"] / frame[name].var(ddof=0) for name in "yz"]
    assert scores[run.model.sweep_score(run.model.config)] == pytest.approx(np.mean(each))
