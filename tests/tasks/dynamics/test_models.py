import numpy as np
import pandas as pd
import pytest
import torch

import nnode
from nnode.data.builtin import simulate
from nnode.errors import DataError

PENDULUM = {"time": "t", "outputs": ["angle", "velocity"]}
TANKS = {"time": "t", "inputs": ["pump"], "outputs": ["level"], "warmup": 20}
SMALL = {"width": 6, "restarts": 0}


@pytest.mark.parametrize("kind", ["neural_ode", "resnet", "mlp"])
def test_each_family_learns_what_no_linear_model_can(fit, kind):
    metrics = fit("builtin:tanks", TANKS, {"kind": kind, **SMALL}, train={"steps": 60}).metrics
    assert metrics["test"]["rmse"] < 0.03 < metrics["baselines"]["linear"]["rmse"]
    assert metrics["baselines"]["linear"]["rmse"] < metrics["baselines"]["mean"]["rmse"] / 3


def test_adam_fits_too(fit):
    train = {"optimizer": "adam", "steps": 600}
    model = {"kind": "neural_ode", "width": 32, "depth": 3, "restarts": 0}
    metrics = fit("builtin:pendulum", PENDULUM, model, train=train).metrics
    assert metrics["test"]["rmse"] < metrics["baselines"]["linear"]["rmse"] / 2


def test_torchdiffeq_gives_the_same_fit(fit, decay):
    frame, data, _ = decay
    model = {"kind": "neural_ode", **SMALL}
    ours, theirs = (
        fit(
            frame, data, model | {"solver": {"method": "rk4", "backend": backend}}, train={"steps": 6}
        ).predict(frame)
        for backend in ("nnode", "torchdiffeq")
    )
    np.testing.assert_allclose(ours.y, theirs.y, atol=1e-3)


def test_a_guess_that_blows_up_on_torchdiffeq_is_one_failed_attempt(fit, decay):
    frame, data, model = decay
    changes = {
        "parameters": {"k": -30},
        "equations": {"y": "-k*y^2"},
        "restarts": 1,
        "solver": {"backend": "torchdiffeq", "rtol": 1e-3, "atol": 1e-3},
    }
    run = fit(frame.assign(y=1 / (1 + frame.t))[:6], data, model | changes, train={"steps": 24})
    assert run.metrics["parameters"]["k"]["value"] == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("kind", ["lotka_volterra", "riccati", "s_system"])
def test_universal_systems_hold_a_sine(fit, kind):
    x = np.linspace(0, 3, 61)
    frame, data = (
        pd.DataFrame({"x": x, "y": np.sin(3 * x)}),
        {"time": "x", "outputs": "y", "test": 0, "validation": 0},
    )
    run = fit(frame, data, {"kind": kind, "states": 3, "restarts": 0}, train={"steps": 40})
    # The first point gives the start. The others lie between the training points, and a little beyond them.
    unseen = np.r_[0, np.arange(0.025, 3.2, 0.05)]
    predicted = nnode.load(run.path).predict(pd.DataFrame({"x": unseen, "y": np.where(unseen, np.nan, 0)}))
    assert np.mean((predicted.y - np.sin(3 * unseen)) ** 2) < 1e-4


@pytest.mark.parametrize(
    "model",
    [{"kind": "latent_ode"}, *({"kind": "rnn", "cell": cell} for cell in ("gru", "rnn", "continuous"))],
)
def test_an_encoder_reads_each_record_alone(fit, model):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 2, (160, 40)), 1)
    point = (np.exp(2j * np.pi * rng.random((160, 1)) + (1j - 0.1) * t)).ravel()
    frame = pd.DataFrame({"spiral": np.arange(6400) // 40, "t": t.ravel(), "x": point.real, "y": point.imag})
    data = {"group": "spiral", "time": "t", "outputs": ["x", "y"], "warmup": 8}
    run = fit(frame, data, model | {"width": 12}, train={"steps": 150, "batch_size": 16})
    assert run.metrics["test"]["rmse"] < 0.5 * run.metrics["baselines"]["mean"]["rmse"]
    short = frame[:5]
    together = run.predict(pd.concat([short, frame[40:80]]))[:5]
    np.testing.assert_allclose(run.predict(short)[["x", "y"]], together[["x", "y"]], atol=1e-4)


def test_the_baseline_recovers_a_linear_system(fit, truth):
    t = np.sort(np.random.default_rng(0).uniform(0, 40, 300))
    states = truth(lambda _, y: [y[1], -y[0] - 0.1 * y[1]], [2.0, 0.0], t)
    frame = pd.DataFrame({"t": 1e3 * t, "y": 5 + states[:, 0]})
    run = fit(
        frame, {"time": "t", "outputs": "y", "warmup": 10}, {"kind": "mlp", **SMALL}, train={"steps": 8}
    )
    assert run.metrics["baselines"]["linear"]["nrmse"] < 0.01


def test_prediction(fit, caplog):
    frame = simulate("tanks")[:400]
    run = nnode.load(fit(frame, TANKS, {"kind": "neural_ode", **SMALL}, train={"steps": 30}).path)
    test = frame[300:].reset_index(drop=True)
    assert run.evaluate(test) == pytest.approx(run.metrics["test"])
    whole = run.predict(test)
    np.testing.assert_allclose(whole.level, pd.read_csv(run.path / "predictions.csv").level)

    hidden = test.assign(level=test.level.where(test.index < 20, "unknown"))
    pd.testing.assert_frame_equal(run.predict(hidden), whole)
    pd.testing.assert_frame_equal(run.predict(test[::-1]), whole[::-1].reset_index(drop=True))

    caplog.clear()
    assert run.predict(test.assign(pump=3.0).drop(columns="level")).level.notna().all()
    assert "pump runs from 3 to 3, outside the training range" in caplog.text
    assert "no output in their first 20 rows" in caplog.text
    assert len(run.predict(test[:1])) == 1
    assert "shorter than the warm-up" in caplog.text
    with pytest.raises(DataError, match="no observation after the warm-up"):
        run.evaluate(test[:20])
    with pytest.raises(DataError, match="no column pump"):
        run.predict(test.drop(columns="pump"))


def test_test_rows_change_no_weight(fit):
    frame = simulate("tanks")[:200]
    other = frame.assign(
        level=frame.level + (frame.index >= 150), pump=frame.pump * (1 + (frame.index >= 150))
    )
    one, two = (
        fit(table, TANKS, {"kind": "neural_ode", **SMALL}, train={"steps": 12}).model
        for table in (frame, other)
    )
    torch.testing.assert_close(one.state_dict(), two.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["neural_ode", "mlp"])
def test_the_exported_step_retraces_the_prediction(fit, kind):
    frame = simulate("pendulum")[:120].assign(push=lambda frame: np.sin(frame.t))
    run = fit(frame, PENDULUM | {"inputs": "push"}, {"kind": kind, **SMALL}, train={"steps": 8})
    states, step = run.predict(frame)[["angle", "velocity"]].to_numpy(), run.model.portable()
    assert step.inputs == ["angle", "velocity", "push", "next push", "time", "dt"]
    rows = np.c_[states[:-1], frame.push[:-1], frame.push[1:], frame.t[:-1], np.diff(frame.t)]
    np.testing.assert_allclose(step.module(torch.tensor(rows)).detach(), np.tile(states[1:], 2), atol=1e-3)
    assert (step.exact is not None) == (kind == "neural_ode")
    if step.exact:
        np.testing.assert_allclose(step.exact(torch.tensor(rows)).detach(), np.tile(states[1:], 2), atol=1e-3)


def test_every_picture_is_there(fit):
    run = fit(simulate("tanks")[:200], TANKS, {"kind": "neural_ode", **SMALL}, train={"steps": 8})
    page = (run.path / "report.html").read_text()
    for title in ("Measured and simulated level", "Residuals", "Hidden states", "Phase portrait"):
        assert title in page


def test_a_relaxation_oscillator_is_learned_from_irregular_rows(fit, truth):
    rng = np.random.default_rng(1)
    t = np.sort(rng.uniform(0, 60, 600))
    states = truth(lambda _, y: [y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]], [0.3, 0], t)
    frame = pd.DataFrame(states + rng.normal(0, 0.03, states.shape), columns=["x", "v"]).assign(t=t)
    run = fit(frame, {"time": "t", "outputs": ["x", "v"]}, {"kind": "neural_ode", "restarts": 0})
    assert run.metrics["test"]["rmse"] < run.metrics["baselines"]["linear"]["rmse"] / 3
