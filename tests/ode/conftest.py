from functools import partial

import pytest
import torch

import nnode


@pytest.fixture(autouse=True)
def in_float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(before)


@pytest.fixture(params=["auto", "torch"])
def executor(request):
    return request.param


@pytest.fixture
def solve(executor):
    """`nnode.solve`, checked to have run on the executor that the test is for."""

    def run(*arguments, **keywords):
        solution = nnode.solve(*arguments, executor=executor, **keywords)
        assert solution.stats.executor == ("fused" if executor == "auto" else "torch"), solution.stats.reason
        return solution

    return run


def _through_solve(f, y0, t, method="dopri5", rtol=1e-7, atol=1e-9, options=None, **keywords):
    if options:
        keywords["steps"] = round(float(t[1] - t[0]) / options["step_size"])
    return nnode.solve(f, y0, t, method=method, rtol=rtol, atol=atol, **keywords).ys


@pytest.fixture(params=["odeint", "odeint_adjoint", "solve"])
def integrate(request, executor):
    """Each way in, with odeint's signature."""
    function = _through_solve if request.param == "solve" else getattr(nnode, request.param)
    return partial(function, executor=executor)


@pytest.fixture
def tiny_budget(monkeypatch):
    """Makes the torch executor repeat every step for its gradient."""
    monkeypatch.setattr("nnode.ode.eager.swept.ACTIVATION_BUDGET", 1)
