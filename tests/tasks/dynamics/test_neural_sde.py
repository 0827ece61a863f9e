import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import nnode
from nnode.errors import ConfigError
from nnode.tasks.dynamics.likelihood.differences import expand
from nnode.tasks.dynamics.likelihood.recursion import expand_filter
from nnode.tasks.dynamics.systems.base import shared

SDE = {"kind": "neural_sde"}


def test_the_derivatives_of_the_filter_match_finite_differences(untrained):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(3, 1, (21, 3)), columns=["a", "b", "u"])
    frame = frame.assign(t=np.cumsum(rng.uniform(0.1, 0.5, 21)), record=np.arange(21) // 12)
    frame = frame.assign(dose=np.arange(21) % 6 == 0, a=frame.a.mask(frame.index % 4 == 0)).astype(
        {"dose": float}
    )
    data = {"time": "t", "group": "record", "outputs": ["a", "b"], "inputs": "u", "impulses": {"a": "dose"}}
    model = SDE | {"states": 3, "width": 2, "degree": 2, "noise": {"b": "combined"}}
    model["solver"] = {"rtol": 1e-9, "atol": 1e-10}
    fit = untrained(frame, data | {"test": 0, "validation": 0}, model).fit
    with torch.no_grad():
        for weight in fit.shared:
            weight.copy_(torch.from_numpy(rng.normal(0, 0.15, weight.shape)))
        innovations, blocks = fit.innovations(fit.train), torch.arange(2)
        coordinates = innovations.coordinates(innovations.first_locals())
        expected = expand(innovations, blocks, coordinates, list(range(innovations.common)), [])
        found = expand_filter(innovations, blocks)
    assert expected.first.abs().amax((0, 1, 2)).min() > 1e-3
    torch.testing.assert_close(found.value, expected.value)
    torch.testing.assert_close(found.first, expected.first, rtol=1e-3, atol=1e-3)


def test_a_double_well_is_learned_and_its_interval_spans_both_wells(fit):
    run = nnode.load(fit("builtin:double_well", {"time": "t", "outputs": "x"}, SDE).path)
    system, x = run.model.system, torch.linspace(-1.25, 1.25, 11).double()[:, None]
    (offset, factor), time = system.units(), system.scales.time
    with torch.no_grad():
        drift, diffusion = (part(shared)((x - offset) / factor) for part in (system.field, system.diffusion))
    np.testing.assert_allclose(drift * factor / time, x - x**3, atol=0.3)
    np.testing.assert_allclose(diffusion * factor / time**0.5, 0.7, atol=0.12)
    assert 0.8 < run.metrics["test"]["coverage"] < 0.96  # 500 strongly correlated points

    # The stationary density is proportional to exp((x² − x⁴/2)/0.7²).
    grid = np.linspace(-3, 3, 601)
    shares = np.cumsum(np.exp((grid**2 - grid**4 / 2) / 0.49))
    limit = np.interp(0.95, shares / shares[-1], grid)
    plan = pd.DataFrame({"t": np.arange(41.0), "x": [1] + [np.nan] * 40})
    late = run.predict(plan, interval=0.9)[30:].mean()
    np.testing.assert_allclose([late.x_lower, late.x_upper], [-limit, limit], atol=0.15)


def test_a_hidden_state_an_input_and_gaps_give_the_likelihood_of_the_true_model(fit):
    rng = np.random.default_rng(0)
    u, shocks = np.repeat(rng.normal(size=100), 5), rng.normal(0, 0.2, 500)
    y = lfilter([1], [1, -1.6, 0.8], 0.3 * np.roll(u, 1) + shocks)
    frame = pd.DataFrame({"u": u, "y": y}).assign(y=lambda frame: frame.y.mask(frame.index % 50 == 25))
    data = {"dt": 1, "inputs": "u", "outputs": "y", "warmup": 5}
    run = fit(frame, data, SDE | {"width": 2, "penalty": 10}, train={"steps": 24})
    truth = np.sum(np.log(2 * np.pi * 0.04) + shocks[:375] ** 2 / 0.04)
    assert run.metrics["train"]["minus_2_log_likelihood"] == pytest.approx(truth, abs=60)
    assert run.metrics["test"]["coverage"] > 0.75
    assert run.metrics["test"]["rmse"] < 0.6 * run.metrics["baselines"]["mean"]["rmse"]


def test_noise_must_name_an_output(untrained):
    with pytest.raises(ConfigError, match="not an output"):
        untrained("builtin:double_well", {"time": "t", "outputs": "x"}, SDE | {"noise": {"y": "log"}})
