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
    data = {"time": "t", "outputs": "x", "validation": 0}
    run = nnode.load(fit("builtin:double_well", data, SDE).path)
    system, x = run.model.system, torch.linspace(-1.25, 1.25, 11).double()[:, None]
    (offset, factor), time = system.units(), system.scales.time
    with torch.no_grad():
        drift, diffusion = (part(shared)((x - offset) / factor) for part in (system.field, system.diffusion))
    np.testing.assert_allclose(drift * factor / time, x - x**3, atol=0.3)
    np.testing.assert_allclose(diffusion * factor / time**0.5, 0.7, atol=0.12)

    # The test rows are one path with few hops between the wells, so coverage is measured on 3,000 true ones.
    rng, start = np.random.default_rng(0), np.linspace(-1.4, 1.4, 6)
    path = [start[:, None] + rng.normal(0, 0.05, (6, 500))]
    for _ in range(200):
        path.append(path[-1] + 0.01 * (path[-1] - path[-1] ** 3) + rng.normal(0, 0.07, (6, 500)))
    plans = (pd.DataFrame({"t": np.arange(5) / 2, "x": first}) for first in start)
    limits = np.array([run.predict(plan, interval=0.9)[["x_lower", "x_upper"]][1:] for plan in plans]).T
    seen = np.array(path[50::50]) + rng.normal(0, 0.05, (4, 6, 500))
    assert 0.87 < np.mean((limits[0, ..., None] < seen) & (seen < limits[1, ..., None])) < 0.93

    # The stationary density is proportional to exp((x² − x⁴/2)/0.7²).
    grid = np.linspace(-3, 3, 601)
    shares = np.cumsum(np.exp((grid**2 - grid**4 / 2) / 0.49))
    limit = np.interp(0.95, shares / shares[-1], grid)
    plan = pd.DataFrame({"t": np.arange(41.0), "x": [1] + [np.nan] * 40})
    late = run.predict(plan, interval=0.9)[30:].mean()
    np.testing.assert_allclose([late.x_lower, late.x_upper], [-limit, limit], atol=0.15)


def test_a_linear_system_with_a_hidden_state_and_gaps_is_not_overfitted(fit):
    def study(records, rng):
        u, shocks = rng.normal(size=(records, 8)).repeat(5, 1), rng.normal(0, 0.2, (records, 40))
        y = lfilter([1], [1, -1.6, 0.8], 0.3 * np.pad(u, [(0, 0), (1, 0)])[:, :-1] + shocks)
        frame = pd.DataFrame({"record": np.repeat(np.arange(records), 40), "u": u.ravel(), "y": y.ravel()})
        return frame.assign(y=frame.y.mask(frame.index % 50 == 25)), shocks

    rng = np.random.default_rng(0)
    frame, shocks = study(10, rng)
    data = {"dt": 1, "group": "record", "inputs": "u", "outputs": "y", "warmup": 5, "test": 0}
    run = fit(frame, data | {"validation": 0}, SDE | {"width": 4})
    truth = np.sum(np.log(2 * np.pi * 0.04) + shocks[:, 1:] ** 2 / 0.04)
    assert run.metrics["train"]["minus_2_log_likelihood"] == pytest.approx(truth, abs=60)
    scores = run.evaluate(study(40, rng)[0])
    assert 0.86 < scores["coverage"] < 0.94
    assert scores["nrmse"] < 0.6


def test_noise_must_name_an_output(untrained):
    with pytest.raises(ConfigError, match="not an output"):
        untrained("builtin:double_well", {"time": "t", "outputs": "x"}, SDE | {"noise": {"y": "log"}})
