"""The fused executor against the torch one."""

import math
import random

import pytest
import torch
import torchdiffeq
from torch import nn
from torch.autograd import grad
from torch.nn import functional as F

import nnode
from nnode.compiler import specialising
from nnode.compiler.native import threads
from nnode.ode import Signal
from nnode.ode.fused import launch
from tests.ode.random_fields import BINARY, UNARY


def random_field(seed, rows, dtype):
    """Composes every op in turn, with random operands and layers around them."""
    rng, parameters = random.Random(seed), []

    def tensor(*shape):
        parameters.append(
            (torch.randn(shape, dtype=dtype) / math.sqrt(shape[-1] if shape else 1)).requires_grad_()
        )
        return parameters[-1]

    size, width = rng.choice([1, 2, 5, 19]), rng.choice([3, 16, 21, 40])
    first, last = (tensor(width, size + 2), tensor(width)), (tensor(width, size), tensor(size))
    other = tensor(*rng.choice([(), (width,), (rows, 1), (rows, width)]))

    def field(t, y, u):
        x = F.linear(torch.cat([y, t, u], 1), *first)
        for n in range(2):
            x = UNARY[(2 * seed + n) % len(UNARY)](x).tanh() + 0.5 * x.sin()
        x = BINARY[seed % len(BINARY)](x, other + (x.flip(1) if seed % 2 else 0))
        return torch.addmm(last[1], x.tanh(), last[0])

    return field, [tensor(rows, size), tensor(3, rows, 1), *parameters[:5]]


def outcome(field, tensors, **settings):
    signal = Signal([0, 0.4, 1], tensors[1], "linear")
    solution = nnode.solve(field, tensors[0], [0, 0.3, 1], inputs=signal, **settings)
    gradients = grad(solution.ys.sin().sum(), tensors, materialize_grads=True)
    return solution.stats, (solution.ys, *gradients)


@pytest.mark.parametrize("seed", range(math.ceil(len(UNARY) / 2)))
@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.float64), (21, torch.float64), (2, torch.float32), (19, torch.float32)]
)
def test_random_fields_agree_on_both_executors(seed, rows, dtype):
    field, tensors = random_field(seed, rows, dtype)
    stats, fused = outcome(field, tensors, method="midpoint")
    assert stats.executor == "fused", stats.reason
    tolerance = 1e-10 if dtype == torch.float64 else 2e-4
    _, eager = outcome(field, tensors, method="midpoint", executor="torch")
    for found, expected in zip(fused, eager, strict=True):
        # A small gradient may be the difference of large ones, and is only as accurate as they are.
        scale = max(1.0, expected.abs().max().item())
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * scale)


@pytest.mark.parametrize("seed", range(math.ceil(len(UNARY) / 2)))
def test_the_gradient_of_a_random_field_is_a_field(seed):
    potential, tensors = random_field(seed, 1 + 9 * (seed % 2), torch.float64)

    def field(t, y, u):
        with torch.enable_grad():
            return grad(potential(t, y.requires_grad_(), u).sum(), y, create_graph=True)[0].tanh()

    stats, fused = outcome(field, tensors, method="midpoint")
    # The pullback of `max` and of a computed index scatters by computed positions.
    assert stats.executor == "fused" or "writes at positions" in stats.reason, stats.reason
    torch.testing.assert_close(fused, outcome(field, tensors, method="midpoint", executor="torch")[1])


@pytest.mark.parametrize("method", ["tsit5", "bosh3", "stiff"])
def test_adaptive_steps_agree_on_both_executors(method):
    field, tensors = random_field(0, 11, torch.float64)
    (fused, ours), (eager, theirs) = (
        outcome(field, tensors, method=method, rtol=1e-4, executor=x) for x in ("auto", "torch")
    )
    assert torch.equal(fused.accepted, eager.accepted)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5 if method == "stiff" else 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", "exp expm1 log log1p sin cos tanh sigmoid erf sqrt softplus".split())
def test_elementary_functions_are_accurate_everywhere(name, dtype):
    limits, function = torch.finfo(dtype), getattr(torch, name, F.softplus)
    sizes = torch.cat(
        [torch.logspace(math.log10(limits.tiny) - 3, math.log10(limits.max) - 1, 300), 12 * torch.rand(900)]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([0, -1, math.inf, -math.inf, math.nan])]).to(dtype)
    y0, t = torch.stack([x, torch.zeros_like(x)], 1), torch.tensor([0.0, 1], dtype=dtype)
    with nnode.ode.tally() as counts:
        found = nnode.odeint(
            lambda t, y: F.pad(function(y[:, :1]), (1, 0)), y0, t, method="euler", options={"step_size": 1}
        )[1, :, 1]
    assert counts.executors == {"fused"}
    torch.testing.assert_close(
        found, function(x.double()).to(dtype), rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True
    )


def long_solve(rows, count):
    torch.manual_seed(1)
    net = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 3))
    y0 = torch.randn(rows, 3, requires_grad=True)
    solution = nnode.solve(
        lambda t, y: net(y) * (9 * t).cos() - y, y0, torch.linspace(0, count, 30), rtol=1e-8
    )
    loss, tensors = solution.ys.square().sum(), (y0, *net.parameters())
    return solution, grad(loss, tensors, retain_graph=True), grad(loss, tensors)


def test_results_do_not_depend_on_the_threads(monkeypatch):
    before, results, functions = torch.get_num_threads(), [], threads.host_functions()
    try:
        for count, parallel in ((1, 0), (3, functions["parallel"]), (2, 0)):
            torch.set_num_threads(count)
            monkeypatch.setitem(functions, "parallel", parallel)
            launch._template.cache_clear()
            solution, gradients, _ = long_solve(500, 1)
            results.append((solution.ys, *gradients))
    finally:
        torch.set_num_threads(before)
        launch._template.cache_clear()
    assert all(all(map(torch.equal, results[0], other, strict=True)) for other in results[1:])


@pytest.mark.parametrize("rows", [1, 9])
def test_steps_repeated_from_snapshots_give_the_same_gradient(rows):
    long_solve(rows, 0.01)  # leaves a short tape for the next solve
    short, *from_snapshots = long_solve(rows, 9)
    whole, kept, _ = long_solve(rows, 9)
    assert short.stats.backward_evaluations > whole.stats.backward_evaluations + whole.stats.evaluations / 2
    assert all(all(map(torch.equal, kept, gradients, strict=True)) for gradients in from_snapshots)


def test_equations_of_scalars_without_a_batch_axis_fuse():
    with nnode.ode.tally() as counts:
        ys = nnode.odeint(
            lambda t, y: torch.stack([-(y[0] ** 2), y[0], y[1]]), torch.ones(3), torch.tensor([0.0, 1])
        )
    assert ys[-1, :2].tolist() == pytest.approx([0.5, 1 + math.log(2)])
    assert counts.executors == {"fused"}


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells_fuse(kind):
    cell, x = kind(3, 4).double(), torch.randn(5, 3, dtype=torch.float64)
    start = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)

    def field(t, h):
        return (cell(x, (h, h.sin()))[0] if kind is nn.LSTMCell else cell(x, h)) - h

    def gradients(executor):
        solution = nnode.solve(field, start, [0, 0.5, 1], method="rk4", executor=executor)
        assert solution.stats.executor == ("fused" if executor == "auto" else "torch")
        return torch.autograd.grad(solution.ys.square().sum(), [start, *cell.parameters()])

    torch.testing.assert_close(gradients("auto"), gradients("torch"))


def test_a_wide_field_goes_to_torch():
    net = nn.Linear(1500, 1500)
    assert (
        "wide" in nnode.solve(lambda t, y: net(y), torch.ones(4, 1500), [0, 1], method="euler").stats.reason
    )


def test_a_new_batch_size_reuses_the_instructions_only_if_each_row_computes_the_same(monkeypatch):
    lowered, lower = [], specialising.lower
    monkeypatch.setattr(specialising, "lower", lambda *given: lowered.append(given[3]) or lower(*given))
    matrix = torch.randn(3, 3, requires_grad=True)

    def assert_as_exponential(field, rows, scale):
        y0 = torch.randn(rows, 3)
        solution = nnode.solve(field, y0, [0, 0.3], rtol=1e-9, atol=1e-11)
        found, expected = solution.ys[-1], y0 @ torch.linalg.matrix_exp(0.3 * scale * matrix)
        assert solution.stats.executor == "fused"
        gradients = [torch.autograd.grad(x.square().sum(), matrix) for x in (found, expected)]
        torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]], rtol=1e-6, atol=1e-7)

    for rows in (23, 29, 11):
        assert_as_exponential(lambda t, y: -(-y @ matrix).view(len(y), 3), rows, 1)
    assert lowered == [23]
    for rows in (23, 29):
        assert_as_exponential(lambda t, y: y @ matrix / len(y), rows, 1 / rows)


def test_a_field_that_keeps_changing_its_graph_is_compiled_only_for_graphs_that_recur():
    def executor_for(seed):
        source, target = torch.randint(17, (2, 30), generator=torch.Generator().manual_seed(seed))

        def field(t, y):
            return torch.zeros_like(y).index_add(0, target, y[source].asinh()) - y

        return nnode.solve(field, torch.ones(17, 1), [0, 1], method="rk4").stats.executor

    assert [executor_for(seed) for seed in (0, 1, 2, 3, 0)] == ["fused", "fused", "torch", "torch", "fused"]
    assert [executor_for(2) for _ in range(21)] == ["torch"] * 19 + ["fused"] * 2


@pytest.mark.parametrize(
    "chosen",
    [
        lambda table, t, y: table[(torch.linspace(0, 1.03, 7) - t).abs().argmin()],
        lambda table, t, y: table[y.round().argmax(1)],
        lambda table, t, y: table[y.min(1).indices] * y.argmax(1, keepdim=True),
    ],
    ids=["nearest sample", "ties", "indices of min"],
)
def test_the_position_of_an_extreme_fuses(chosen):
    table, y0, found = torch.randn(7, 3, requires_grad=True), torch.randn(5, 3), []
    for odeint in (torchdiffeq.odeint, nnode.odeint):
        with nnode.ode.tally() as counts:
            ys = odeint(lambda t, y: chosen(table, t, y) - y, y0, torch.linspace(0, 1, 9), method="midpoint")
        found.append([ys, torch.autograd.grad(ys.square().sum(), table)])
    torch.testing.assert_close(*found)
    assert counts.executors == {"fused"}, counts.reasons
