import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.linalg import expm
from scipy.optimize import minimize

import nnode
from nnode.errors import ConfigError, DataError
from nnode.tasks.dynamics.likelihood.conditional import fit_locals
from nnode.tasks.dynamics.likelihood.marginal import linearise, minus_2_log_likelihood

EVERY_ROW = {"test": 0, "validation": 0}
TIMES = np.array([0.5, 2, 5, 9])
STUDY = {"layout": "nonmem", **EVERY_ROW}
POPULATION = {
    "kind": "equations",
    "parameters": {"k": {"init": 0.3, "min": 0, "varies": True}, "V": {"init": 4, "min": 0, "varies": True}},
    "equations": {"body": "-k*body"},
    "initial": {"body": 0},
    "observe": {"DV": "body/V"},
    "noise": {"DV": "proportional"},
    "restarts": 0,
}


def study(subjects, seed=0):
    rng = np.random.default_rng(seed)
    k, volume = np.array([[0.2], [5]])[..., None] * rng.lognormal(0, 0.3, (2, subjects, 1))
    conc = 100 / volume * np.exp(-k * TIMES) * rng.normal(1, 0.1, (subjects, len(TIMES)))
    time = np.tile([0, *TIMES], subjects)
    values = np.c_[np.zeros(subjects), conc].ravel()
    return pd.DataFrame(
        {"ID": np.repeat(np.arange(subjects), 5), "TIME": time, "AMT": 100 * (time == 0), "DV": values}
    )


def foce(frame, k, volume, additive, proportional, *spreads):
    """The objective from its definition, with the closed form of the solution."""
    total, omega = 0, np.square(spreads)
    for y in frame.DV.to_numpy().reshape(-1, 5)[:, 1:]:

        def moments(eta):
            f = 100 / volume * np.exp(-eta[1] - k * np.exp(eta[0]) * TIMES)
            return f, additive**2 + (proportional * f) ** 2

        def inner(eta, y=y):
            f, v = moments(eta)
            return np.sum(np.log(2 * np.pi * v) + (y - f) ** 2 / v) + np.sum(eta**2 / omega)

        best = minimize(inner, [0, 0], jac="3-point", tol=1e-9)
        f, v = moments(best.x)
        by_f = np.c_[-k * np.exp(best.x[0]) * TIMES * f, -f]
        by_v = 2 * proportional**2 * f[:, None] * by_f
        curvature = np.diag(1 / omega) + by_f.T / v @ by_f + by_v.T / v**2 @ by_v / 2
        total += best.fun + np.log(omega).sum() + np.linalg.slogdet(curvature)[1]
    return total


@torch.no_grad()
def objective(task, log_noise):
    """−2 ln L and its gradient at the first guess, with this noise and spreads of 1/e."""
    fit = task.fit
    task.system.calibrate(fit.train)
    task.variability.log_noise.copy_(torch.tensor(log_noise))
    task.variability.log_spread.fill_(-1)
    innovations = fit.innovations(fit.train)
    conditional = fit_locals(innovations, innovations.first_locals())
    return minus_2_log_likelihood(innovations, conditional), linearise(
        innovations, conditional.local
    ).gradient.sum(0)


def test_the_population_objective_and_its_gradient_match_the_definition(untrained):
    frame, point = study(4), np.array([np.log(0.3), np.log(4), -1, -2, -1, -1])
    value, gradient = objective(untrained(frame, STUDY, POPULATION | {"noise": {"DV": "combined"}}), [-1, -2])
    assert value == pytest.approx(foce(frame, *np.exp(point)), abs=1e-3)
    moves = 1e-3 * np.eye(6)
    expected = [
        (foce(frame, *np.exp(point + move)) - foce(frame, *np.exp(point - move))) / 2e-3 for move in moves
    ]
    np.testing.assert_allclose(gradient, expected, rtol=2e-3, atol=2e-3)


def test_a_population_fit_is_the_maximum_and_predicts_new_subjects(fit):
    frame = study(30)
    run = fit(frame, STUDY | {"warmup": 3}, POPULATION)
    k, volume = run.metrics["parameters"].values()
    found = np.array(
        [
            k["value"],
            volume["value"],
            0,
            run.metrics["noise"]["DV"]["proportional"],
            k["spread"],
            volume["spread"],
        ]
    )
    least = run.metrics["train"]["minus_2_log_likelihood"]
    assert least == pytest.approx(foce(frame, *found), abs=2e-3)
    assert least < foce(frame, 0.2, 5, 0, 0.1, 0.3, 0.3) < least + stats.chi2.isf(0.01, 5)
    # With precise records, the typical value is as uncertain as the mean of 30 effects.
    assert volume["std_error"] / volume["value"] == pytest.approx(volume["spread"] / 30**0.5, rel=0.1)
    individuals = pd.read_csv(run.path / "individuals.csv")
    assert individuals.columns.tolist() == ["ID", "k", "V"]
    first = frame.DV[frame.TIME == 0.5].to_numpy()
    assert np.log(100 / individuals.V * np.exp(-individuals.k / 2) / first).std() < 0.1

    stored, new = nnode.load(run.path), study(150, seed=1)
    later, widths = new.TIME > 2, []
    for table in (new, new.assign(DV=np.nan)):
        predicted = stored.predict(table, interval=0.9)[later]
        assert 0.82 < new.DV[later].between(predicted.DV_lower, predicted.DV_upper).mean() < 0.97
        widths.append((predicted.DV_upper - predicted.DV_lower).mean())
    assert widths[0] < 0.85 * widths[1]


@pytest.mark.parametrize("kind", ["proportional", "log"])
def test_a_noise_model_with_a_fitted_start_matches_scipy(fit, decay, kind):
    frame, data, model = decay

    def deviance(p):
        f = p[1] * np.exp(-p[0] * frame.t)
        law = stats.lognorm(np.exp(p[2]), scale=f) if kind == "log" else stats.norm(f, np.exp(p[2]) * f)
        return -2 * law.logpdf(frame.y).sum()

    best = minimize(deviance, [0.5, 3, -4], method="Nelder-Mead", options={"xatol": 1e-7})
    metrics = fit(frame, data, model | {"noise": {"y": kind}}).metrics
    assert metrics["train"]["minus_2_log_likelihood"] == pytest.approx(best.fun, abs=2e-3)
    assert metrics["noise"]["y"][kind] == pytest.approx(np.exp(best.x[2]), rel=0.01)


def test_the_filter_gives_the_joint_gaussian_likelihood_with_a_hidden_state_and_gaps(untrained):
    rng = np.random.default_rng(0)
    t = np.cumsum(np.append(0, rng.uniform(0.1, 1, 20)))
    y = np.where(np.arange(21) % 5 == 3, np.nan, np.cos(t) + rng.normal(0, 0.2, 21))
    model = {
        "kind": "equations",
        "parameters": {"s": {"init": 0.4, "min": 0}},
        "equations": {"y": "v", "v": "-y - 0.3*v"},
        "initial": {"y": 1, "v": 0},
        "diffusion": {"v": "s"},
    }
    drift, seen = np.array([[0, 1], [-1, -0.3]]), ~np.isnan(y)
    stationary = 0.4**2 / 0.6 * np.eye(2)

    def covariance(a, b):
        early, flow = min(a, b), expm(drift * min(a, b))
        return (expm(drift * (max(a, b) - early)) @ (stationary - flow @ stationary @ flow.T))[0, 0]

    joint = np.array([[covariance(a, b) for a in t[seen]] for b in t[seen]]) + np.exp(-4) * np.eye(seen.sum())
    expected = -2 * stats.multivariate_normal([expm(drift * a)[0, 0] for a in t[seen]], joint).logpdf(y[seen])
    task = untrained(pd.DataFrame({"t": t, "y": y}), {"time": "t", "outputs": "y", **EVERY_ROW}, model)
    assert objective(task, [-2])[0] == pytest.approx(expected, abs=1e-4)


def test_an_exactly_observed_process_is_its_autoregression(fit):
    x, rng = [0.0], np.random.default_rng(0)
    for _ in range(399):
        x.append(0.8 * x[-1] + 0.5 * rng.normal())
    x = np.array(x)
    model = {
        "kind": "equations",
        "parameters": {"k": {"init": 1, "min": 0}, "s": {"init": 1, "min": 0}},
        "equations": {"x": "-k*x"},
        "diffusion": {"x": "s"},
        "noise": {"x": "none"},
        "restarts": 0,
    }
    run = fit(pd.DataFrame({"x": x}), {"dt": 1, "outputs": "x", **EVERY_ROW}, model)
    slope = x[1:] @ x[:-1] / (x[:-1] @ x[:-1])
    variance = np.mean((x[1:] - slope * x[:-1]) ** 2)
    assert run.metrics["train"]["minus_2_log_likelihood"] == pytest.approx(
        399 * np.log(2 * np.pi * np.e * variance), abs=2e-3
    )
    assert run.metrics["parameters"]["k"]["value"] == pytest.approx(-np.log(slope), rel=0.005)
    ahead = nnode.load(run.path).predict(pd.DataFrame({"x": [1, *[np.nan] * 5]}), interval=0.9)
    steps = np.arange(6)
    np.testing.assert_allclose(ahead.x, slope**steps, rtol=0.01)
    widths = 1.645 * np.sqrt(variance * (1 - slope ** (2 * steps)) / (1 - slope**2))
    np.testing.assert_allclose(ahead.x_upper - ahead.x, widths, rtol=0.02, atol=1e-6)


def test_effects_work_beside_a_network(fit):
    model = POPULATION | {"networks": {"net": {"width": 2}}, "equations": {"body": "-k*body*exp(net(body))"}}
    run = fit(study(12), STUDY, model, train={"steps": 40})
    plain = foce(study(12), 0.2, 5, 0, 0.1, 0.3, 0.3)
    assert run.metrics["train"]["minus_2_log_likelihood"] < plain


def test_a_likelihood_that_cannot_exist_is_refused(fit, decay):
    frame, data, model = decay
    with pytest.raises(ConfigError, match=r"only with model\.diffusion"):
        fit(frame, data, model | {"noise": {"y": "none"}})
    with pytest.raises(ConfigError, match="several training records"):
        fit(frame, data, model | {"parameters": {"k": {"init": 1, "varies": True}}})
    with pytest.raises(DataError, match="log noise needs values above zero"):
        fit(frame - 1, data, model | {"noise": {"y": "log"}})
    with pytest.raises(DataError, match="row 0, column y: the model gives exactly 0"):
        fit(
            frame,
            data,
            model | {"equations": {"y": "1 - k*y"}, "initial": {"y": 0}, "noise": {"y": "proportional"}},
        )
