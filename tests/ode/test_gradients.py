"""Gradients that adjoint solvers are known to get wrong."""

import copy
import math
from functools import partial
from math import e, log, sin

import pytest
import torch
import torchdiffeq
from pytest import approx
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck

import nnode
from nnode.errors import SolverError
from nnode.ode import Impulses, Signal, tally


def span(*times):
    return torch.tensor(times or (0.0, 1.0))


def leaf(value):
    return torch.tensor(value, requires_grad=True)


class Scaled(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.a, self.c = nn.Parameter(torch.tensor(1.0)), c

    def forward(self, t, y):
        return self.a * self.c * y


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
def test_an_attribute_that_is_no_parameter_gets_its_gradient(integrate, gradient):
    w = leaf(0.5)
    y = integrate(Scaled(2 * w), torch.ones(1), span(), gradient=gradient)[-1]
    assert grad(y, w)[0] == approx(2 * e, rel=1e-6)


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
def test_a_tensor_listed_twice_or_with_one_derived_from_it_counts_once(executor, gradient):
    w = leaf(0.25)
    c = 3 * w
    settings = {"adjoint_params": (w, w, c), "executor": executor, "gradient": gradient}
    y = nnode.odeint_adjoint(lambda t, y: (c + w) * y, torch.ones(1), span(), **settings)[-1]
    assert grad(y, w)[0] == approx(4 * e, rel=1e-6)


def two_legs(integrate, kind=Scaled, **settings):
    field = kind(1.0)
    y = integrate(field, torch.ones(1), span(), **settings)[-1]
    field.c = 2.0
    return grad(integrate(field, y, span(1.0, 2.0), **settings)[-1], field.a)[0]


def test_a_field_changed_before_backward_keeps_its_gradient(integrate):
    assert two_legs(integrate) == approx(3 * e**3, rel=1e-6)


class Branching(Scaled):
    def forward(self, t, y):
        return super().forward(t, y) if t < 10 else y


def test_steps_that_are_taken_again_use_the_field_as_it_was(tiny_budget):
    assert two_legs(nnode.odeint_adjoint, executor="torch") == approx(3 * e**3, rel=1e-6)


@pytest.mark.parametrize(("kind", "gradient"), [(Branching, "checkpoint"), (Scaled, "continuous")])
def test_a_changed_field_that_cannot_be_replayed_is_refused(tiny_budget, kind, gradient):
    with pytest.raises(SolverError, match=r"not what it was|changed"):
        two_legs(nnode.odeint_adjoint, kind, executor="torch", gradient=gradient)


def test_a_contracting_flow_has_a_vanishing_gradient(integrate):
    y0 = leaf([2.0])
    y = integrate(lambda t, y: y - y**3, y0, span(0.0, 10.0), rtol=1e-3, atol=1e-5)[-1]
    assert abs(grad(y, y0)[0]) < 1e-3


def test_the_continuous_adjoint_refuses_a_contracting_flow():
    y0 = leaf([2.0])
    y = nnode.odeint_adjoint(
        lambda t, y: y - y**3, y0, span(0.0, 10.0), rtol=1e-3, atol=1e-5, adjoint_rtol=2e-3
    )
    with pytest.raises(SolverError, match="drifted"):
        y[-1].backward()


def test_a_fixed_step_gradient_is_that_of_the_steps_taken(integrate):
    a = leaf(-1.0)
    y = integrate(lambda t, y: a * y, torch.ones(1), span(), method="euler", options={"step_size": 0.5})[-1]
    assert grad(y, a)[0] == approx(0.5)


@pytest.mark.parametrize("method", ["dopri5", "stiff"])
def test_second_derivatives_are_right(integrate, method):
    a = leaf(1.0)
    y = integrate(lambda t, y: a * y, torch.ones(1), span(), method=method)[-1]
    (g,) = grad(y, a, create_graph=True)
    assert grad(y + g**2, a)[0] == approx(e + 2 * e**2, rel=1e-5 if method == "stiff" else 1e-6)


def test_second_derivatives_survive_repeated_steps(tiny_budget):
    test_second_derivatives_are_right(partial(nnode.odeint_adjoint, executor="torch"), "dopri5")


def test_the_continuous_adjoint_refuses_second_derivatives(integrate):
    a = leaf(1.0)
    y = integrate(lambda t, y: a * y, torch.ones(1), span(), rtol=1e-3, gradient="continuous")[-1]
    with pytest.raises(SolverError, match="second derivatives"):
        grad(y, a, create_graph=True)


def descent(t, y):
    with torch.enable_grad():
        y = y.requires_grad_()
        return grad(-(y**2).sum() / 2, y, create_graph=True)[0]


@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "continuous"])
def test_a_field_may_call_autograd(integrate, tiny_budget, gradient):
    y0 = leaf([1.0])
    y = integrate(descent, y0, span(), gradient=gradient)[-1]
    assert [y.item(), grad(y, y0)[0].item()] == approx([1 / e, 1 / e], rel=1e-6)


def test_backward_sees_the_dropout_masks_of_the_solve(integrate, tiny_budget):
    y0 = torch.ones(5, 8, requires_grad=True)
    field = lambda t, y: nn.functional.dropout(y)  # noqa: E731
    y = integrate(field, y0, span(), method="euler", options={"step_size": 0.1})[-1]
    before = torch.get_rng_state()
    assert y.std() > 0.1
    assert torch.allclose(grad(y.sum(), y0)[0], y)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
def test_backward_leaves_running_statistics_alone(integrate, tiny_budget, gradient):
    norm = nn.BatchNorm1d(3)
    y = integrate(lambda t, y: norm(y), torch.randn(6, 3), span(), rtol=1e-4, gradient=gradient)[-1]
    before = [buffer.clone() for buffer in norm.buffers()]
    y.square().sum().backward()
    assert norm.weight.grad.abs().min() > 0
    assert all(map(torch.equal, norm.buffers(), before, strict=True))


@pytest.mark.parametrize(
    "settings", [{}, {"odeint_interface": nnode.odeint_adjoint}, {"gradient": "continuous"}]
)
def test_an_event_time_has_a_gradient_for_its_threshold(executor, settings):
    theta = leaf(0.5)
    time, ys = nnode.odeint_event(
        lambda t, y: -y,
        torch.tensor(1.0),
        torch.tensor(0.0),
        event_fn=lambda t, y: y - theta,
        executor=executor,
        **settings,
    )
    assert time.item() == approx(log(2), rel=1e-6)
    assert grad(time, theta, retain_graph=True)[0] == approx(-2, rel=1e-6)
    assert grad(ys[-1], theta)[0] == approx(1, rel=1e-6)


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
def test_a_complex_state_gives_a_real_parameter_its_gradient(integrate, gradient):
    w = leaf(1.0)
    y = integrate(lambda t, y: 1j * w * y, torch.ones(1, dtype=torch.complex128), span(), gradient=gradient)[
        -1
    ]
    assert grad(y.real, w)[0] == approx(-sin(1), rel=1e-6)


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
def test_a_tuple_state_takes_a_tolerance_for_each_member(integrate, gradient):
    a = leaf(1.0)
    settings = {"rtol": (1e-7, 1e-8), "atol": (1e-9, torch.tensor([1e-9, 1e-10])), "gradient": gradient}
    p, q = integrate(
        lambda t, y: (a * y[0], -a * y[1]), (torch.ones(1), torch.ones(1, 2)), span(), **settings
    )
    assert grad(p[-1].sum() + q[-1].sum(), a)[0] == approx(e - 2 / e, rel=1e-6)


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
def test_backward_runs_in_the_precision_of_the_solve(integrate, tiny_budget, gradient):
    layer, seen = nn.Linear(2, 2, dtype=torch.float32), []

    def field(t, y):
        seen.append(layer(y))
        return seen[-1]

    with torch.autocast("cpu", torch.bfloat16):
        y0 = torch.ones(1, 2, dtype=torch.float32)
        ys = integrate(field, y0, span(), method="rk4", options={"step_size": 0.25}, gradient=gradient)
    ys.sum().backward()
    assert {slope.dtype for slope in seen} == {torch.bfloat16}


def test_the_backward_work_does_not_grow_with_the_outputs(integrate):
    """Outputs within a step can make its error estimate cost one more pullback for each stage."""
    work = []
    for count in (2, 2001):
        with tally() as counts:
            integrate(lambda t, y: -y, leaf([1.0]), torch.linspace(0, 1, count)).sum().backward()
        work.append(counts.backward_evaluations)
    assert 0 < work[0] <= work[1] <= 2.2 * work[0]


def test_unused_parameters_get_zeros_under_the_adjoint(executor):
    field = Scaled(1.0)
    field.unused = nn.Linear(1, 1)
    nnode.odeint_adjoint(field, torch.ones(1), span(), executor=executor).sum().backward()
    assert field.unused.weight.grad == 0
    assert field.a.grad == approx(e, rel=1e-6)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("method", ["rk4", "tsit5", "stiff"])
def test_gradcheck_for_the_state_parameters_inputs_and_impulses(solve, method, rows):
    t = torch.tensor([0.0, 0.3, 0.55, 1.0])[:, None] + 0.02 * torch.arange(rows)
    t[-1, 1:] = torch.nan

    def run(y0, weight, u, kick):
        return solve(
            lambda t, y, u: torch.tanh(y @ weight) * torch.cos(t) + u * y,
            y0,
            t,
            method=method,
            rtol=1e-6,
            atol=1e-6,
            inputs=Signal(torch.tensor([0.0, 0.4, 0.9]), u, "linear"),
            impulses=Impulses(torch.tensor([0.5]), kick),
        ).ys.nan_to_num()

    shapes = (rows, 2), (2, 2), (3, rows, 1), (1, rows, 2)
    assert gradcheck(run, [torch.randn(shape, requires_grad=True) for shape in shapes], fast_mode=True)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("method", ["midpoint", "dopri5", "dopri8"])
def test_gradcheck_for_the_times(method, sign):
    def run(y0, t):
        u = Signal(torch.tensor([-0.7, 0.4, 2.0]), torch.tensor([1.0, -1.0, 0.5]), "linear")
        return nnode.solve(
            lambda t, y, u: u * y.sin() + t, y0, t, method=method, rtol=1e-9, atol=1e-9, inputs=u
        ).ys

    t = sign * torch.tensor([[0.0, 0.1], [0.3, 0.6], [1.0, 0.9]])
    assert gradcheck(run, (torch.randn(2, 1, requires_grad=True), t.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "continuous"])
@pytest.mark.parametrize(
    "settings", [{}, {"method": "rk4", "options": {"step_size": 0.043, "interp": "cubic"}}]
)
def test_gradcheck_through_odeint(tiny_budget, gradient, settings):
    def run(y0, t, a):
        return nnode.odeint(lambda t, y: a * y.flip(0) * t.cos(), y0, t, gradient=gradient, **settings)

    assert gradcheck(run, (leaf([1.0, 0.5]), leaf([0.1, 0.4, 1.0]), leaf(0.7)), fast_mode=True)


def test_gradgradcheck(solve):
    def run(y0, a):
        return solve(lambda t, y: torch.sin(a * y + t), y0, span(0.0, 0.4, 1.0), method="rk4").ys

    assert gradgradcheck(run, (torch.randn(3, 2, requires_grad=True), leaf([0.7, -0.2])))


def test_gradcheck_through_events_of_each_row(solve):
    def run(y0, g):
        solution = solve(
            lambda t, y: torch.stack([y[:, 1], -g - 0.1 * y[:, 1]], 1),
            y0,
            [0, 9],
            event=lambda t, y: y[:, :1] - 0.1 * t,
            rtol=1e-9,
            atol=1e-9,
        )
        return solution.event_t, solution.event_y

    assert gradcheck(run, (leaf([[4.0, 1], [9, 0], [1, 2]]), leaf(9.8)), fast_mode=True)


def test_the_seminorm_saves_evaluations_and_keeps_the_gradient():
    net, results = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)), []
    y0 = torch.randn(4, 2)
    for gradient, options in (("checkpoint", None), ("continuous", {}), ("continuous", {"norm": "seminorm"})):
        with tally() as counts:
            settings = {"gradient": gradient, "adjoint_options": options}
            ys = nnode.odeint_adjoint(lambda t, y: net(y), y0, span(0.0, 3.0), **settings)
            results.append((grad(ys.square().sum(), net[0].weight)[0], counts))
    assert all(torch.allclose(found, results[0][0], rtol=1e-4, atol=1e-4) for found, _ in results)
    assert results[2][1].backward_evaluations < results[1][1].backward_evaluations


def test_torch_func_differentiates_a_solve():
    found = torch.func.grad(lambda a: nnode.odeint_adjoint(lambda t, y: a * y, torch.ones(1), span())[-1, 0])
    assert found(torch.tensor(1.0)) == approx(e, rel=1e-6)


def test_a_vectorised_jacobian_is_right(integrate):
    def run(y0):
        return integrate(lambda t, y: -y, y0, span())[-1]

    jacobian = torch.autograd.functional.jacobian(run, torch.ones(3), vectorize=True)
    assert torch.allclose(jacobian, torch.eye(3) / e)


@pytest.mark.parametrize("method", ["euler", "rk4"])
def test_steps_past_the_budget_are_repeated(monkeypatch, method):
    monkeypatch.setattr("nnode.ode.eager.swept.ACTIVATION_BUDGET", 2**18)
    weight = torch.randn(2, 2000, requires_grad=True)
    stats = []
    for steps in (2, 100):
        settings = {"method": method, "steps": steps, "executor": "torch"}
        solution = nnode.solve(lambda t, y: (y @ weight).tanh()[:, :2], torch.ones(1, 2), [0, 1], **settings)
        solution.ys.sum().backward()
        stats.append(solution.stats.backward_evaluations / solution.stats.evaluations)
    assert stats[0] <= 1 < 1.7 < stats[1]


@pytest.mark.parametrize(("start", "level"), [(0, 0), (1e-12, 0), (1, 5), (1 + 1e-6, 5)])
def test_a_state_at_rest_has_its_gradient(integrate, start, level):
    u, y0 = torch.tensor(float(level), requires_grad=True), torch.tensor([[start], [3.0]])
    ys = integrate(lambda t, y: u - 5 * y, y0, torch.tensor([0, 0.3, 10]))
    found = [grad(ys[index, 0, 0], u, retain_graph=True)[0].item() for index in (1, 2)]
    assert found == pytest.approx([(1 - math.exp(-1.5)) / 5, 0.2], rel=1e-4)


def test_an_oscillator_at_rest_has_its_gradient(integrate, tiny_budget):
    y0 = torch.zeros(1, 2, requires_grad=True)
    ys = integrate(lambda t, y: torch.stack([y[:, 1], -100 * y[:, 0]], 1), y0, torch.tensor([0.0, 2]))
    assert grad(ys[-1, 0, 0], y0)[0][0].tolist() == pytest.approx([math.cos(20), math.sin(20) / 10], rel=1e-3)


@pytest.mark.parametrize("method", ["dopri5", "tsit5"])
@pytest.mark.parametrize("rtol", [1e-5, 1e-7])
def test_a_weight_of_zero_on_a_changing_term_has_its_gradient(integrate, method, rtol):
    w, t = torch.zeros((), requires_grad=True), torch.tensor([0.0, 1])
    for rate in (7, 20, 33, 50):
        ys = integrate(
            lambda t, y, rate=rate: w * y * torch.sin(rate * t), torch.ones(1, 1), t, method=method, rtol=rtol
        )
        assert grad(ys[-1].sum(), w)[0].item() == pytest.approx((1 - math.cos(rate)) / rate, abs=20 * rtol)


def test_the_continuous_adjoint_of_a_field_with_kinks_costs_what_it_does_in_torchdiffeq():
    field, y0, calls = Scaled(1.0), torch.randn(64, 4), []
    field.net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 4))
    field.forward = lambda t, y: calls.append(t) or field.net(y)
    counts = []
    for library in (nnode, torchdiffeq):
        ys = library.odeint_adjoint(
            field, y0, torch.linspace(0, 2, 4), rtol=1e-4, atol=1e-6, adjoint_rtol=2e-4
        )
        calls.clear()
        ys.square().mean().backward()
        counts.append(len(calls))
    assert counts[0] <= 1.2 * counts[1]


def test_adjoint_settings_that_repeat_the_forward_ones_keep_the_exact_gradient():
    forward = {"rtol": 1e-3, "atol": 1e-5, "method": "dopri5", "options": {"step_t": torch.tensor([1.0])}}
    backward = {f"adjoint_{name}": copy.deepcopy(value) for name, value in forward.items()}
    y0 = leaf([2.0])
    y = nnode.odeint_adjoint(lambda t, y: y - y**3, y0, span(0.0, 10.0), **forward, **backward)
    assert abs(grad(y[-1], y0)[0]) < 1e-3


def test_a_field_may_use_torch_func(integrate):
    w = torch.tensor(1.0, requires_grad=True)
    ys = integrate(
        lambda t, y: torch.func.grad(lambda x: -(w * x * x).sum() / 2)(y),
        torch.ones(1),
        torch.tensor([0.0, 3]),
    )
    assert grad(ys[-1].sum(), w)[0].item() == pytest.approx(-3 * math.exp(-3), rel=1e-5)


def test_a_field_may_call_autograd_on_a_learned_start_without_gradients(integrate):
    def field(t, y):
        with torch.enable_grad():
            y = y if y.requires_grad else y.requires_grad_()
            return grad(-(y * y).sum() / 2, y, create_graph=True)[0]

    with torch.no_grad():
        ys = integrate(field, torch.ones(1, requires_grad=True), torch.tensor([0.0, 1]))
    assert ys[-1].item() == pytest.approx(1 / math.e, rel=1e-5)
