import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import nnode
from nnode.config.loading import Draft
from nnode.runs import configs
from nnode.tasks.dynamics.task import Dynamics


def _config(frame, data, model, **rest):
    return {"task": "dynamics", "data": {"file": frame, **data}, "model": model, **rest}


@pytest.fixture
def fit(tmp_path_factory, no_figures):
    """Trains a run from a table and the `data` and `model` sections."""
    return lambda *parts, **rest: nnode.train(_config(*parts, **rest), out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def untrained():
    """The task with its data, before any training."""
    return lambda *parts, **rest: Dynamics.from_data(configs.validate(Draft(_config(*parts, **rest)), False))


@pytest.fixture
def truth():
    """Integrates with SciPy, and gives [times, states]."""

    def integrate(field, start, times):
        span = times[0], times[-1]
        return solve_ivp(field, span, start, "DOP853", times, rtol=1e-10, atol=1e-12).y.T

    return integrate


@pytest.fixture
def decay():
    """y = 3·exp(−t/2) with a little noise, its `data` section, and its equation."""
    t = np.linspace(0, 4, 21)
    frame = pd.DataFrame({"t": t, "y": 3 * np.exp(-t / 2) + np.random.default_rng(0).normal(0, 0.01, len(t))})
    model = {"kind": "equations", "parameters": {"k": {"init": 1, "min": 0}}, "equations": {"y": "-k*y"}}
    return frame, {"time": "t", "outputs": ["y"], "test": 0, "validation": 0}, model | {"restarts": 0}
