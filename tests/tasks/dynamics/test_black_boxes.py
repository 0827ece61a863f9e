"""What keeps a black box stable, and lets it extrapolate and use long records."""

from itertools import combinations_with_replacement
from math import factorial

import numpy as np
import pandas as pd
import pytest
import torch

import nnode
from nnode.tasks.dynamics.stability import ExpansionPrior
from nnode.tasks.dynamics.systems.statespace import monomials

EVERY_ROW = {"test": 0, "validation": 0}


def test_monomials_are_the_terms_of_a_taylor_series():
    x = torch.tensor([[2.0, 3.0, 5.0]])
    terms = (one for order in (2, 3) for one in combinations_with_replacement([2, 3, 5], order))
    np.testing.assert_allclose(
        monomials(x, 3)[0], [np.prod(one) / factorial(len(one)) for one in terms], 1e-6
    )


@pytest.mark.parametrize(
    ("matrix", "rate"), [([[-1, 0], [0, 2]], 2), ([[0, 4], [0, 0]], 2), ([[-1, 3], [-3, -1]], 0)]
)
@torch.no_grad()
def test_the_expansion_prior_at_rest_is_the_positive_part_of_the_logarithmic_norm(untrained, matrix, rate):
    system = untrained(
        "builtin:pendulum", {"time": "t", "outputs": ["angle", "velocity"]}, {"kind": "neural_ode"}
    ).system
    system.set_linear_field(torch.nn.functional.pad(system.constant(matrix), (0, 1)))
    residuals, _ = ExpansionPrior(system, torch.zeros(3, 2).double(), 1.0).linearise(
        list(system.parameters())
    )
    np.testing.assert_allclose(residuals, rate, atol=1e-9)


def test_a_fast_variable_is_not_learned_as_one_that_repels(fit, truth):
    def field(_, y):
        uptake = y[0] * y[1] / (1 + 0.48 * y[0] ** 2)
        return [18.3 - y[0] - uptake, 11.23 - uptake]

    rng, t = np.random.default_rng(0), np.linspace(0, 10, 120)
    states = np.vstack([truth(field, start, t) for start in ([0.1, 30], [13, 5])])
    keys = {"record": np.repeat([0, 1], len(t)), "t": np.tile(t, 2)}
    clean, noisy = (
        pd.DataFrame(values, columns=["x", "y"]).assign(**keys)
        for values in (states, states + 0.03 * states.std(0) * rng.normal(size=states.shape))
    )
    data = {"group": "record", "time": "t", "outputs": ["x", "y"], **EVERY_ROW}
    run = fit(noisy, data, {"kind": "neural_ode"})
    assert (run.predict(clean)[["x", "y"]] - states).std().max() < 0.3 * states.std(0).min()


def test_a_cubic_field_and_a_feedthrough_extrapolate(fit, truth, tmp_path):
    def record(amplitude):
        def push(t):
            return amplitude * (np.sin(t) + np.sin(2.3 * t))

        t = np.arange(300) / 10
        x = truth(lambda t, y: [push(t) - y[0] - y[0] ** 3], [0], t)[:, 0]
        return pd.DataFrame({"t": t, "u": push(t), "y": x + 0.3 * push(t)})

    data = {"time": "t", "inputs": "u", "outputs": "y", "interpolation": "linear", **EVERY_ROW}
    model = {"kind": "neural_ode", "states": 1, "width": 2, "degree": 3, "feedthrough": True, "restarts": 0}
    run = fit(record(1), data, model)
    assert run.evaluate(record(3))["nrmse"] < 0.02

    exported = nnode.export(run, tmp_path / "model.pt2")
    assert list(exported.deviations) == ["next y", "output y"]
    assert all(f"{size:.2g} in {name}" in str(exported) for name, size in exported.deviations.items())


@torch.no_grad()
def test_a_polynomial_law_is_found_without_the_network_and_holds_from_another_start(fit, truth):
    def duffing(_, x):
        return [x[1], x[0] - 0.2 * x[1] - x[0] ** 3]

    t = np.linspace(0, 8, 100)
    frame, other = (pd.DataFrame(truth(duffing, [x, 0], t), columns=["x", "v"]).assign(t=t) for x in (2, 1.8))
    frame[["x", "v"]] += np.random.default_rng(0).normal(0, 0.01, (100, 2))
    model = {"kind": "neural_ode", "width": 4, "restarts": 1}
    run = fit(frame, {"time": "t", "outputs": ["x", "v"], **EVERY_ROW}, model)
    assert not next(run.model.system.network.parameters()).any()
    np.testing.assert_allclose(run.predict(other[:40]).x, other.x[:40], atol=0.05)


def test_a_polynomial_cannot_blow_up_beyond_the_data_and_such_a_start_is_pointed_out(untrained, caplog):
    t = np.linspace(0, 6, 30)
    frame = pd.DataFrame({"t": t, "x": np.sin(t), "v": np.cos(t)})
    task = untrained(frame, {"time": "t", "outputs": ["x", "v"], **EVERY_ROW}, {"kind": "neural_ode"})
    with torch.no_grad():
        task.system.set_linear_field(torch.zeros(2, 3))
        task.system.polynomial.weight.fill_(1)
        near, far, farther = task.system.field(lambda p: p)(task.system.constant([[1, 1], [5, 5], [50, 50]]))
        assert (near < far).all() and torch.equal(far, farther)
        assert np.isfinite(task.predict(frame.assign(x=frame.x + 3)).x).all()
    assert "x starts at 3, outside the training range" in caplog.text


def test_a_simulation_that_runs_away_gets_a_warning(untrained, caplog):
    frame = pd.DataFrame({"t": np.linspace(0, 10, 40)}).eval("x = 1 + sin(t)/10")
    task = untrained(frame, {"time": "t", "outputs": "x", **EVERY_ROW}, {"kind": "neural_ode"})
    task.fit.fit_baseline()
    for rate, warns in ((-1.0, False), (1.0, True)):
        with torch.no_grad():
            task.system.set_linear_field(torch.tensor([[rate, 0.0]], dtype=task.dtype))
            task.predict(frame)
        assert ("may be unstable there" in caplog.text) == warns


def test_an_oversampled_record_is_fitted_whole_and_its_baseline_is_stable(untrained):
    # A mass with viscous friction: y'' = u − 5y', in its steady response.
    t, rates = np.arange(20_000) / 1000, np.array([[0.7], [1.9]])
    y = (np.exp(1j * rates * t) / (5j * rates - rates**2)).real.sum(0)
    frame = pd.DataFrame({"t": t, "u": np.cos(rates * t).sum(0), "y": y})
    data = {"time": "t", "inputs": "u", "outputs": "y", "warmup": 20, **EVERY_ROW}
    fit = untrained(frame, data, {"kind": "neural_ode"}).fit
    windows = fit.shooting(fit.train, fit.shortest_horizon).windows
    assert windows.inside.sum() < 5000
    assert windows.time.diff(dim=0).nansum() > 19
    fit.fit_baseline()
    np.testing.assert_allclose(fit.baseline_run(fit.train, "train").outputs[:, 0], y, atol=0.01 * y.std())
