"""Whole runs, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import curve_fit

import nnode
from nnode.contract import Draw
from nnode.tasks.pde.scores import verdict

ZERO_ENDS = [{"where": "boundary", "u": 0}]
LINE = {"domain": {"x": [0, 1]}, "conditions": ZERO_ENDS}
STRING = LINE | {"residual": "d(u, x, x) + pi^2*sin(pi*x)", "exact": "sin(pi*x)"}
BRATU = "2*log(cosh(theta/4)/cosh(theta*(x - 0.5)/2))"

PROBLEMS = {
    "Robin and Neumann": {
        "domain": {"x": [0, 1]},
        "residual": "d(u, x, x) - u",
        "conditions": [{"where": {"x": 0}, "dn(u)": -1}, {"where": {"x": 1}, "residual": "u + dn(u) - 2*e"}],
        "exact": "exp(x)",
    },
    "a system": {
        "domain": {"t": [0, 6]},
        "unknowns": ["p", "q"],
        "residual": ["d(q, t) - 1000*p", "d(p, t) + q/1000"],
        "conditions": [{"where": {"t": 0}, "q": 1, "p": 0}],
        "exact": {"q": "cos(t)", "p": "-sin(t)/1000"},
    },
    "a terminal condition": {
        "domain": {"t": [0, 4]},
        "residual": "d(u, t) + u*(1 - u)",
        "conditions": [{"where": {"t": 4}, "u": 0.2}],
        "exact": "1/(1 + 4*exp(t - 4))",
    },
    "fourth order": {
        "domain": {"x": [0, 1]},
        "residual": "d(u, x, x, x, x) - 24",
        "conditions": [{"where": "boundary", "u": 0, "d(u, x)": 0}],
        "exact": "x^2*(1 - x)^2",
    },
    "periodic": {
        "domain": {"x": [0, "2*pi"], "t": [0, 1]},
        "residual": "d(u, t) + d(u, x)",
        "conditions": [{"periodic": "x"}, {"where": {"t": 0}, "u": "sin(x)"}],
        "exact": "sin(x - t)",
    },
    "a disc": {
        "domain": {"x": [-1, 1], "y": [-1, 1]},
        "region": "x^2 + y^2 < 1",
        "residual": "laplace(u) + 4",
        "conditions": ZERO_ENDS,
        "exact": "1 - x^2 - y^2",
    },
    "a family": {
        "domain": {"t": [0, 1]},
        "family": {"k": [0.5, 2]},
        "residual": "d(u, t) + k*u",
        "ansatz": {"u": "1 + t*net"},
        "exact": "exp(-k*t)",
    },
    "an energy with a flux": {
        "domain": {"x": [0, 1]},
        "energy": "(1 + x)*d(u, x)^2/2",
        "ansatz": {"u": "x*net"},
        "conditions": [{"where": {"x": 1}, "energy": "-u"}],
        "exact": "log(1 + x)",
    },
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_it_solves(solve, name):
    scores = solve(PROBLEMS[name], steps=36, points=160).metrics["test"]
    for output in scores.get("per_output", {"u": scores}).values():
        assert output["relative_l2"] < 2e-3


@pytest.mark.parametrize(
    ("model", "train", "bound"),
    [
        ({"kind": "resnet"}, {}, 1e-3),
        ({"kind": "neural_ode"}, {}, 1e-3),
        ({"kind": "neural_ode", "solver": {"method": "tsit5", "rtol": 1e-4}}, {}, 1e-3),
        ({"kind": "resnet", "variant": "momentum"}, {}, 1e-3),
        ({"kind": "mlp", "fourier": {"features": 4, "scale": 1}}, {}, 1e-3),
        ({"kind": "mlp"}, {"dtype": "float32"}, 1e-3),
        ({"kind": "mlp"}, {"optimizer": [{"name": "adam", "steps": 20}, "lbfgs"], "steps": 70}, 0.05),
        ({"kind": "resnet", "variant": "highway"}, {"optimizer": "lbfgs", "steps": 50}, 0.05),
    ],
    ids=str,
)
def test_other_models_and_optimisers(solve, model, train, bound):
    run = solve(STRING, steps=16, points=48, model=model | {"width": 6}, train=train)
    assert run.metrics["test"]["relative_l2"] < bound


def test_units_do_not_matter(solve):
    plain = solve(STRING, steps=8).metrics["test"]
    converted = {
        "domain": {"x": [0, 1e-4]},
        "residual": "1e-20*(d(u, x, x) + 1e14*pi^2*sin(1e4*pi*x))",
        "conditions": [{"where": "boundary", "u": 3e8}],
        "exact": "3e8 + 1e6*sin(1e4*pi*x)",
    }
    assert solve(converted, steps=8).metrics["test"]["rmse"] == pytest.approx(1e6 * plain["rmse"], rel=0.3)


def test_python_functions_train_as_their_formulas_do(solve):
    functions = LINE | {
        "residual": lambda u, x, d: d(u, x, x) + np.pi**2 * torch.sin(np.pi * x),
        "conditions": [{"where": "boundary", "u": lambda x: 0 * x}],
        "exact": lambda x: np.sin(np.pi * x.numpy()),
    }
    run, written = solve(functions, steps=6), solve(STRING, steps=6)
    assert run.metrics["test"] == pytest.approx(written.metrics["test"], rel=1e-4)
    points = pd.DataFrame({"x": [0.3]})
    assert nnode.load(run.path, allow_code=True).predict(points).equals(run.predict(points))


def test_picard_contracts_at_the_rate_of_the_linearised_map(solve):
    problem = {"residual": "d(u, x, x) + exp(previous(u))", "constants": {"theta": 1.5171645990507543}}
    metrics = solve(
        LINE | problem | {"picard": {"iterations": 6}, "exact": BRATU}, steps=90, points=48
    ).metrics
    assert metrics["test"]["max_error"] < 1e-5 and metrics["picard"]["error_bound"] > 0
    assert metrics["picard"]["contraction"] == pytest.approx(np.exp(0.122) / np.pi**2, rel=0.05)


def test_picard_says_when_it_does_not_contract(solve):
    problem = {"residual": "d(u, x, x) + 1 + 20*previous(u)", "picard": {"iterations": 4}}
    assert "does not contract" in solve(LINE | problem, steps=48, points=48).about["verdict"]


def test_a_guess_picks_the_other_solution(solve):
    problem = {"residual": "d(u, x, x) + exp(u)", "constants": {"theta": 10.938702772122106}, "exact": BRATU}
    run = solve(LINE | problem | {"guess": "4*sin(pi*x)"}, steps=60)
    assert run.metrics["test"]["relative_l2"] < 1e-3


def test_a_fitted_constant_and_its_error_agree_with_least_squares(solve):
    t = np.linspace(0, 2, 80)
    frame = pd.DataFrame({"t": t, "u": 5 * np.exp(-1.5 * t) + np.random.default_rng(0).normal(0, 0.05, 80)})
    (_, rate), covariance = curve_fit(lambda t, a, k: a * np.exp(-k * t), t, frame["u"])
    problem = {
        "domain": {"t": [0, 2]},
        "residual": "d(u, t) + k*u",
        "parameters": {"k": {"init": 0.3, "min": 0}},
    }
    fitted = solve(problem, data={"file": frame, "test": 0}).metrics["parameters"]["k"]
    assert fitted["value"] == pytest.approx(rate, abs=0.3 * covariance[1, 1] ** 0.5)
    assert fitted["std_error"] == pytest.approx(covariance[1, 1] ** 0.5, rel=0.2)


def test_a_few_noisy_measurements_do_not_bend_the_solution(solve):
    def logistic(t, start, rate, capacity):
        return capacity / (1 + (capacity / start - 1) * np.exp(-rate * t))

    t = np.linspace(0, 10, 20)
    frame = pd.DataFrame(
        {"t": t, "u": logistic(t, 0.1, 1.1, 3) + np.random.default_rng(0).normal(0, 0.3, 20)}
    )
    best, covariance = curve_fit(logistic, t, frame.u, [0.1, 1, 3])
    parameters = {"r": {"init": 0.5, "min": 0}, "K": {"init": 1, "min": 0}}
    problem = {"domain": {"t": [0, 10]}, "residual": "d(u, t) - r*u*(1 - u/K)", "parameters": parameters}
    run = solve(problem | {"points": 96}, data={"file": frame, "test": 0}, train={"steps": 100})
    assert run.metrics["parameters"]["r"]["value"] == pytest.approx(
        best[1], abs=0.05 * covariance[1, 1] ** 0.5
    )
    assert run.metrics["train"]["rmse"] == pytest.approx((frame.u - logistic(t, *best)).std(ddof=0), rel=0.01)


def test_the_error_of_a_constant_allows_for_noise_that_drifts(solve):
    t, rng = np.linspace(0, 2, 400), np.random.default_rng(0)
    covariance = 0.05**2 * 0.8 ** np.abs(np.subtract.outer(range(400), range(400)))
    frame = pd.DataFrame({"t": t, "u": rng.multivariate_normal(5 * np.exp(-1.5 * t), covariance)})
    # How least squares on a·exp(−kt) moves k with each measurement.
    response = np.linalg.pinv(np.stack([np.exp(-1.5 * t), -5 * t * np.exp(-1.5 * t)], 1))[1]
    problem = {"domain": {"t": [0, 2]}, "residual": "d(u, t) + k*u", "parameters": {"k": 1}}
    run = solve(problem, data={"file": frame.sample(frac=1, random_state=0), "test": 0})
    expected = (response @ covariance @ response) ** 0.5
    assert expected > 2.5 * 0.05 * np.linalg.norm(response)
    assert run.metrics["parameters"]["k"]["std_error"] == pytest.approx(expected, rel=0.3)


def test_constants_that_the_data_cannot_tell_apart_get_no_error(solve):
    t = np.linspace(0, 2, 80)
    frame = pd.DataFrame({"t": t, "u": 1 + np.exp(-2 * t) + np.random.default_rng(0).normal(0, 0.01, 80)})
    problem = {"domain": {"t": [0, 2]}, "residual": "d(u, t) + a*b*(u - c)"}
    run = solve(problem | {"parameters": {"a": 1, "b": 1, "c": 0.5}}, data={"file": frame, "test": 0})
    a, b, c = run.metrics["parameters"].values()
    assert a["value"] * b["value"] == pytest.approx(2, abs=0.05)
    assert a["std_error"] is None and b["std_error"] is None
    assert abs(c["value"] - 1) < 3 * c["std_error"] < 0.02


def test_training_stops_at_the_tolerance_and_predicts_from_a_file(solve, tmp_path, caplog):
    run = solve(STRING | {"tolerance": 1e-3}, steps=200)
    assert run.about["steps"] < 40
    (tmp_path / "points.csv").write_text("u,x\n0.5,0.16666667\n1,0.5\n")
    assert run.predict(tmp_path / "points.csv")["u"].tolist() == pytest.approx([0.5, 1], abs=2e-3)
    assert run.evaluate(tmp_path / "points.csv")["relative_l2"] < 2e-3
    assert list(pd.read_csv(run.path / "predictions.csv")) == ["x", "u_true", "u"]
    run.predict(pd.DataFrame({"x": [0.5, 2]}))
    assert "1 of the points lie outside the domain" in caplog.text


def test_the_verdict_distrusts_a_problem_without_a_solution(solve):
    run = solve(LINE | {"residual": "d(u, x) - 1"}, steps=8)
    assert "too large to trust" in run.about["verdict"]


def test_points_gather_where_the_residual_is_large(build):
    task = build(LINE | {"residual": "d(u, x, x) + exp(-(50*(x - 0.3))^2)", "scale": {"u": 1e-9}})
    (stage,) = task.stages(task.config.train)
    x = stage.batch(Draw(second_order=True))[stage.terms[0]].points
    assert ((x - 0.3).abs() < 0.03).double().mean() > 2.5 * 0.06


def test_the_last_steps_have_more_points(build):
    task = build(STRING)
    (stage,) = task.stages(task.config.train)
    early, late = (stage.batch(Draw(second_order=True, step=step, steps=100)) for step in (50, 96))
    assert len(late[stage.terms[0]]) > 2.5 * len(early[stage.terms[0]])


def test_the_processes_losses_average_to_the_whole(build):
    task = build(STRING | {"conditions": [{"where": {"x": end}, "u": 1} for end in (0, 1)]})
    (stage,) = task.stages(task.config.train)
    whole, *parts = (
        stage.loss(stage.batch(Draw(second_order=True, rank=rank, processes=count))).total.item()
        for rank, count in [(0, 1), (0, 3), (1, 3), (2, 3)]
    )
    assert np.mean(parts) == pytest.approx(whole)


def test_no_fit_is_sought_beyond_the_tolerance_of_an_adaptive_solver(build):
    assert (
        build(STRING, model={"kind": "neural_ode", "solver": {"rtol": 1e-3}}).config.problem.tolerance == 1e-3
    )
    assert build(STRING, model={"kind": "neural_ode"}).config.problem.tolerance < 1e-6


@pytest.mark.parametrize(
    ("scatter", "residual", "trusted"), [(0, 0.004, False), (0.07, 0.004, True), (0.9, 0.015, False)]
)
def test_the_verdict_allows_for_the_pull_of_noisy_measurements(scatter, residual, trusted):
    metrics = {"train": {"nrmse": scatter}, "test": {"scaled_residual": residual}}
    assert ("too large to trust" not in verdict(metrics, False, False)) == trusted
