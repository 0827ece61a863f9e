"""A program that has been given machine code of its own must give the interpreter's results, bit for bit."""

import pytest
import torch

import nnode
from nnode.compiler.backend import unrolling
from nnode.ode.fused import launch


def kinetics(k, t, y):
    a, b, c = y.unbind(1)
    binding = k[0] * a * b - k[1] * c
    return torch.stack([k[2] - binding - a * a, -binding + k[3] * c / (1 + c.abs()), binding - k[3] * c], 1)


def kinked(k, t, y):
    a, b, c = y.unbind(1)
    overflow = torch.where(a > b, a - b, k[1] * b).clamp(-0.3, 0.4) + torch.maximum(b, c).relu().sqrt()
    return torch.stack([k[0] * t - overflow, torch.minimum(a, k[2] * c) - b.sign() * b**2, k[3] * a - c], 1)


def beside_a_network(k, t, y):
    """Its unrolled instructions alternate with interpreted ones."""
    hidden = (y @ torch.outer(k[:3], torch.linspace(-1, 1, 20, dtype=k.dtype))).tanh().mean(1)
    a, b, c = y.unbind(1)
    return torch.stack(
        [k[0] * b * hidden - a, (-k[1] * a * c).exp() * b - b, (a * b + t).sin() * k[3] - c], 1
    )


@pytest.fixture
def executables(monkeypatch):
    """Those of the solves so far. None is unrolled unless the test does it."""
    seen = []
    monkeypatch.setattr(launch, "count_runs", lambda executable, runs: seen.append(executable))
    return seen


def solution_and_gradients(field, rows, dtype, method):
    k = torch.tensor([1.3, 0.7, 0.4, 0.9], dtype=dtype, requires_grad=True)
    y0 = (
        torch.rand(rows, 3, dtype=dtype, generator=torch.Generator().manual_seed(0)).add(0.5).requires_grad_()
    )
    times = torch.linspace(0, 1, 4, dtype=dtype)
    ys = nnode.odeint(lambda t, y: field(k, t, y), y0, times, method=method, rtol=1e-4, atol=1e-6)
    return ys, *torch.autograd.grad(ys.square().sum(), [k, y0])


@pytest.mark.parametrize("field", [kinetics, kinked, beside_a_network])
@pytest.mark.parametrize(
    ("rows", "dtype", "method"),
    [
        (1, torch.float32, "dopri5"),
        (2, torch.float64, "stiff"),
        (19, torch.float32, "rk4"),
        (5, torch.float64, "stiff"),
    ],
)
def test_unrolling_changes_no_bit(executables, field, rows, dtype, method):
    interpreted = solution_and_gradients(field, rows, dtype, method)
    (executable,) = set(executables)
    unrolling.unroll(executable)
    assert (executable.tables["routines"][:, 0] != executable.interpreter).sum() >= 2
    unrolled = solution_and_gradients(field, rows, dtype, method)
    assert set(executables) == {executable}
    torch.testing.assert_close(unrolled, interpreted, rtol=0, atol=0)


def test_a_program_is_unrolled_once_and_only_after_it_has_run_for_long(executables):
    solution_and_gradients(kinetics, 3, torch.float32, "euler")
    engine_counts = []
    for runs in (unrolling.RUNS_BEFORE_UNROLLING - 1, 1, unrolling.RUNS_BEFORE_UNROLLING):
        unrolling.count_runs(executables[0], runs)
        engine_counts.append(len(executables[0].engines))
    assert engine_counts == [0, 1, 1]
