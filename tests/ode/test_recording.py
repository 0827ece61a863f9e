"""Whatever a field does, its solution and gradients are those of backpropagation through torchdiffeq."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.interpolate import interp1d
from torch import nn
from torch.autograd import grad
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.data import DataLoader

import nnode
from nnode.ode import tally
from tests.ode.random_fields import scripted_ramp

ROWS = 4


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return -g


class Through(Reverse):
    @staticmethod
    def forward(ctx, x):
        return x


def without_gradient(net, t, y):
    with torch.no_grad():
        gate = y.sigmoid()
    return gate * net(y)


def filled_in(net, t, y):
    out = torch.zeros(ROWS, 4)
    out[:, 0] = y[:, 1]
    view = out[:, 1:]
    view += net(y)[:, :3]
    return out.mul_(0.5).relu_()


def growing_list(net, t, y):
    features = [y[:, :2]]
    features.append(torch.cat(features, 1).sin())
    return net(torch.cat(features, 1))


def differentiating(use, **keywords):
    """`use` gives the output and the input of an inner gradient."""

    def field(net, t, y):
        with torch.enable_grad():
            slope = grad(*use(net, t, y.requires_grad_()), **{"create_graph": True} | keywords)[0]
        return y * slope.sum(-1, keepdim=True).sin()

    return field


def by_a_part(net, t, y):
    part = y[:, :2]
    return (net(y).tanh() * part.repeat(1, 2).square()).sum(), part


def by_a_hidden_layer(net, t, y):
    hidden = net(y)
    return (net(hidden.sin() * t) * y).sum(), hidden


def by_a_copy(net, t, y):
    copy = y.detach().requires_grad_()
    return (net(copy).tanh() * y).sum(), copy


def laplacian(net, t, y):
    return grad(net(y).tanh().sum(), y, create_graph=True)[0].square().sum(), y


def trace_estimate(net, t, y):
    return net(y).sin(), y, net.weight.T


def with_an_unused_input(net, t, y):
    with torch.enable_grad():
        unused = 2 * y.requires_grad_()
        return grad(net(y).sin().sum(), (unused, y), create_graph=True, allow_unused=True)[1]


def with_integers(net, t, y):
    slope = net(y)
    slope[:, :2] = torch.tensor([3, 500])
    return slope


def clamped_in_place(net, t, y):
    slope = 1.5 * y
    slope.data.clamp_(-4, 4)
    return slope


def interpolated(net, t, y):
    edges = torch.tensor([-0.1, 0.3, 0.6, 1.1])
    index = torch.searchsorted(edges, t, right=True) - 1
    return y * (net.weight[index] + (t - edges[index]) * net.weight.T[index + 1])


def clamped_at_rest(net, t, y):
    """From t = 0.5, so that the first call does not show it, x is exactly at the bounds."""
    x = net(y)
    x = x - x.detach() * (t > 0.5)
    bound = net.bias - net.bias.detach()
    return x.clamp(0, 1) + 2 * x.clamp_max(0) + 3 * x.clamp(min=bound) + 5 * x.clamp_max(bound)


def ring(y):
    return torch.eye(ROWS, device=y.device).roll(1, 0)


FIELDS = {
    "a gradient by a part of y": (differentiating(by_a_part), None),
    "a gradient by a hidden layer": (differentiating(by_a_hidden_layer), None),
    "a gradient by a detached copy": (differentiating(by_a_copy), None),
    "a gradient of a gradient": (differentiating(laplacian), None),
    "a gradient with a seed": (differentiating(trace_estimate), None),
    "a gradient without a graph": (differentiating(laplacian, create_graph=False, retain_graph=True), None),
    "a gradient by a weight": (differentiating(lambda net, t, y: (net(y).sum(), net.bias)), None),
    "a table searched by t": (interpolated, None),
    "a table indexed by y": (lambda net, t, y: net.bias[(2 * y.tanh()).long()] * y, None),
    "a table of integers": (
        lambda net, t, y: torch.tensor([7, 0, 900])[(2.7 * t).long()] * net(y).sin(),
        None,
    ),
    "integers written in": (with_integers, None),
    "a gradient that does not exist": (with_an_unused_input, None),
    "a slice up to t": (
        lambda net, t, y: net.bias[: (t.max() >= torch.tensor([0, 0.5, 0.9])).sum()].sum() * y,
        None,
    ),
    "vmap": (lambda net, t, y: torch.vmap(net)(y), None),
    "a write through data": (clamped_in_place, "in place"),
    "a period of the grid": (lambda net, t, y: (t % 0.2 + (-t) % 0.3) * net(y), None),
    "a column chosen by t": (lambda net, t, y: net(y)[:, (2.7 * t).long(), None] - y, None),
    "a branch on t": (lambda net, t, y: net(y) if t < 0.45 else -y, None),
    "a branch on y": (lambda net, t, y: net(y) if y.sum() > 0 else -net(y), None),
    "math on t": (lambda net, t, y: math.sin(t) * net(y), "reads"),
    "a tensor made from t": (lambda net, t, y: torch.tensor([t]) * net(y), None),
    "detach": (lambda net, t, y: net(y.detach()) * y, None),
    "no_grad": (without_gradient, None),
    "a custom function": (lambda net, t, y: Reverse.apply(net(y)), "custom"),
    "a custom function with no ops": (lambda net, t, y: Through.apply(net(y)), ""),
    "in-place ops": (filled_in, None),
    "a list that grows": (growing_list, None),
    "tied weights": (lambda net, t, y: net(y).tanh() @ net.weight, None),
    "a tensor with a row for each sample": (lambda net, t, y: net.weight * y.sin(), None),
    "rows mixed by a mean": (lambda net, t, y: net(y - y.mean(0)), None),
    "rows mixed by a product": (lambda net, t, y: net.weight @ y.tanh(), None),
    "rows reversed": (lambda net, t, y: net(y).flip(0), None),
    "time times ones": (lambda net, t, y: net(torch.cat([y[:, :3], torch.ones(ROWS, 1) * t], 1)), None),
    "time times a vector as long as the batch": (lambda net, t, y: y * (t * net.bias).sin(), None),
    "a mask that depends on y": (lambda net, t, y: y.sin() * net(y)[y > 0].mean(), "masks"),
    "an index tensor": (lambda net, t, y: net(y)[:, torch.tensor([1, 1, 0, 3])], None),
    "index arrays": (
        lambda net, t, y: (y[..., None] * net.bias)[:, np.arange(4), np.array([2, 0, 0, 1])],
        None,
    ),
    "an index list": (lambda net, t, y: net(y)[:, [1, 1, 0, 3]], None),
    "a gradient with the rows on the second axis": (
        differentiating(lambda net, t, y: ((y * (t * net.weight[:3, None])).tanh().mean(0)[:, 0].sum(), y)),
        None,
    ),
    "an unknown op": (lambda net, t, y: net(y).sort(1).values, "has no sort"),
    "a layer made within": (lambda net, t, y: nn.init.ones_(torch.ones(4)) * net(y), None),
    "hardsigmoid": (lambda net, t, y: nn.functional.hardsigmoid(3 * net(y)), None),
    "clamps at their bounds": (clamped_at_rest, None),
    "an integer in a tensor": (lambda net, t, y: net(y).roll(torch.tensor(3), 1), "reads"),
    "a sparse product": (lambda net, t, y: torch.sparse.mm(ring(y).to_sparse(), net(y)), None),
    "a sparse matrix times y": (lambda net, t, y: ring(y).to_sparse() @ net(y), None),
    "a constant": (lambda net, t, y: net.weight, None),
}


def outcome(odeint, field, y0, parameters):
    y0 = y0.clone().requires_grad_()
    ys = odeint(field, y0, torch.linspace(0, 1, 6), method="rk4")
    return ys, *grad((ys * torch.arange(4)).sum(), (y0, *parameters), materialize_grads=True)


def check(integrate, field, parameters, y0=None):
    y0 = torch.randn(ROWS, 4) if y0 is None else y0
    with tally() as counts:
        found = outcome(integrate, field, y0, parameters)
    torch.testing.assert_close(found, outcome(torchdiffeq.odeint, field, y0, parameters), equal_nan=True)
    return counts


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_equals_plain_backpropagation(integrate, name):
    net = nn.Linear(4, 4)
    check(integrate, lambda t, y: FIELDS[name][0](net, t, y), list(net.parameters()))


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_fuses_or_says_why_not(name):
    net, (field, reason) = nn.Linear(4, 4), FIELDS[name]
    counts = check(nnode.odeint, lambda t, y: field(net, t, y), [])
    assert counts.executors == {"fused" if reason is None else "torch"}, counts.reasons
    assert reason is None or reason in counts.reasons.pop()


@pytest.mark.parametrize("name", FIELDS)
def test_solves_without_gradients_do_not_spoil_the_next(name):
    net = nn.Linear(4, 4)

    def field(t, y):
        return FIELDS[name][0](net, t, y)

    for mode in (torch.no_grad, torch.no_grad if "a gradient" in name else torch.inference_mode):
        with mode():
            nnode.odeint(field, torch.randn(ROWS, 4), torch.linspace(0, 1, 6), method="rk4")
    for _ in range(2):
        check(nnode.odeint, field, list(net.parameters()))


class Field(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net, self.gain, self.shift = nn.Sequential(nn.Linear(4, 4), *layers), 1.0, torch.zeros(4)

    def forward(self, t, y):
        return self.gain * self.net(y) + self.shift


def test_changed_attributes_are_seen(integrate):
    field = Field()
    for gain in (1.0, -2.5, 3):
        field.gain, field.shift = gain, torch.randn(4, requires_grad=True)
        check(integrate, field, [field.shift, *field.parameters()])


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_an_index_that_is_changed_in_place_is_seen(kind):
    index = kind([3, 2, 1, 0])
    for first in (3, 3, 0, 1):
        index[0] = first
        assert check(nnode.odeint, lambda t, y: y[:, index].sin(), []).executors == {"fused"}


def test_parametrised_weights_fuse():
    field = Field(weight_norm(nn.Linear(4, 4)), spectral_norm(nn.Linear(4, 4))).eval()
    assert check(nnode.odeint, field, list(field.parameters())).executors == {"fused"}
    with tally() as counts:
        nnode.odeint(
            field.train(),
            torch.ones(ROWS, 4),
            torch.tensor([0.0, 1]),
            method="euler",
            options={"step_size": 1},
        )
    assert counts.executors == {"torch"}


def test_train_and_eval_mode_differ(integrate):
    field = Field(nn.BatchNorm1d(4))
    for training in (True, False, True):
        check(integrate, field.train(training), list(field.parameters()))


def test_a_hook_added_later_runs_on_every_call(integrate):
    field, calls = Field(), []
    check(integrate, field, [])
    field.net[0].register_forward_hook(lambda *_: calls.append(1))
    with tally() as counts:
        integrate(field, torch.ones(ROWS, 4), torch.tensor([0.0, 1]))
    assert len(calls) == counts.evaluations > 6


class Counting(Field):
    calls = 0

    def forward(self, t, y):
        self.calls += 1
        return super().forward(t, y)


def test_a_counter_counts_every_call(integrate):
    module, calls, table, tensor = Counting(), 0, {"calls": 0}, torch.zeros(())

    def in_a_cell(t, y):
        nonlocal calls
        calls += 1
        return -y

    def in_a_dict(t, y):
        table["calls"] += 1
        return -y

    def in_a_tensor(t, y):
        tensor.add_(1)
        return -y

    counters = (module, lambda: module.calls), (in_a_cell, lambda: calls), (in_a_dict, lambda: table["calls"])
    for field, count in (*counters, (in_a_tensor, lambda: tensor)):
        with tally() as counts:
            integrate(field, torch.ones(ROWS, 4), torch.tensor([0.0, 1]))
        assert count() == counts.evaluations > 6


@pytest.mark.parametrize("draw", [random.random, lambda: random.random() < 2, lambda: torch.rand(())])
def test_a_random_field_does_not_fuse(draw):
    solution = nnode.solve(lambda t, y: y * draw(), torch.ones(3, 1), [0, 1], method="euler")
    assert solution.stats.executor == "torch"


def test_noise_that_is_switched_on_later_is_drawn_in_every_call():
    rng, noise = np.random.default_rng(0), SimpleNamespace(size=0.0)

    def spread():
        def field(t, y):
            return torch.from_numpy(noise.size * rng.normal(size=y.shape))

        return nnode.solve(field, torch.zeros(2000, 1), [0, 1], method="euler", steps=25).ys[-1].std().item()

    assert spread() == 0
    noise.size = 1.0
    assert spread() == pytest.approx(1 / 5, rel=0.05)


def test_torchscript_is_not_taken_for_a_constant(integrate):
    net = nn.Linear(4, 4)
    check(integrate, lambda t, y: net(y) * scripted_ramp()(t), list(net.parameters()))


def test_a_field_is_called_within_its_domain_only(integrate):
    table = interp1d([0.2, 1], [-0.2, -1])  # raises outside its range
    ys = integrate(
        lambda t, y: torch.from_numpy(table(y.numpy())), torch.full((5, 1), 0.9), torch.tensor([0.0, 1])
    )
    torch.testing.assert_close(ys[-1], torch.full((5, 1), 0.9 / math.e), rtol=1e-6, atol=0)


def test_a_hamiltonian_with_a_norm_passes_through_zero(solve):
    def field(t, y):
        with torch.enable_grad():
            q, p = y.requires_grad_().chunk(2, 1)
            energy = 2 * q.square().sum() + p.norm(dim=1).square().sum() / 2
            by_q, by_p = grad(energy, y, create_graph=True)[0].chunk(2, 1)
        return torch.cat([by_p, -by_q], 1)

    end = solve(field, torch.tensor([[1.0, 0.0]]), [0, 1], method="rk4", steps=100).ys[-1, 0]
    assert end.tolist() == pytest.approx([math.cos(2), -2 * math.sin(2)])


def test_a_member_of_the_slope_may_have_another_shape_as_in_torchdiffeq(executor):
    y0, t = (torch.ones(3, 2), torch.zeros(3, 1)), torch.tensor([0.0, 1])
    _, totals = nnode.odeint(lambda t, y: (y[0], y[0].mean(1)), y0, t, executor=executor)
    torch.testing.assert_close(totals[-1], torch.full((3, 1), math.e - 1), rtol=1e-6, atol=0)


def test_a_field_that_closes_over_its_initial_state(executor):
    y0 = torch.ones(3, 1, requires_grad=True)
    y = nnode.odeint(lambda t, y: y0 + y, y0, torch.tensor([0.0, 1]), executor=executor)[-1]
    assert torch.allclose(grad(y.sum(), y0)[0], torch.tensor(2 * math.e - 1))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.Sigmoid, nn.Softplus, nn.ELU, nn.SiLU])
def test_nan_and_infinity_pass_through_an_activation(activation):
    y0, t = torch.tensor([[math.nan, math.inf, -math.inf, 1]] * ROWS), torch.tensor([0.0, 1])
    for y in (y0, y0.float()):
        with tally() as counts:
            found, truth = (
                f(lambda t, y: activation()(y), y, t, method="euler", options={"step_size": 1})
                for f in (nnode.odeint, torchdiffeq.odeint)
            )
        torch.testing.assert_close(found, truth, equal_nan=True)
        assert counts.executors == {"fused"}


def test_threads_solve_at_once(integrate):
    fields = [Field(nn.Tanh()) for _ in range(4)]
    y0 = torch.randn(100, 4)

    def run(field):
        return outcome(integrate, field, y0, list(field.parameters()))

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, fields * 3)), [run(field) for field in fields] * 3)


class Solving(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return nnode.solve(lambda t, y: -y.tanh(), torch.ones(4000, 8), [0, 1]).ys[-1]


@pytest.mark.filterwarnings("ignore")
def test_a_forked_worker_solves_after_its_parent():
    here = Solving()[0]
    loader = DataLoader(Solving(), num_workers=1, multiprocessing_context="fork", timeout=60)
    assert torch.equal(next(iter(loader))[0], here)


def test_a_field_that_fused_before_may_change_in_any_way(integrate):
    log, state = [], {"mode": "tanh", "matrix": torch.eye(2)}

    def field(t, y):
        hidden = y @ state["matrix"]
        if state["mode"] == "logged":
            log.append(hidden)
        if state["mode"] == "branching" and y.sum() > 0:
            return -hidden
        return (torch.sin(hidden) if state["mode"] == "sin" else torch.tanh(hidden))[:, :2]

    y0, t = torch.rand(3, 2), torch.tensor([0.0, 1.0])
    changes = [{"mode": mode} for mode in ("sin", "branching", "logged")] + [{"matrix": torch.rand(2, 5)}]
    for change in changes:
        state["mode"] = "tanh"
        integrate(field, y0, t)
        state.update(change)
        found = integrate(field, y0, t)
        if state["mode"] == "logged":
            torch.testing.assert_close(log[0], y0)
        torch.testing.assert_close(found, torchdiffeq.odeint(field, y0, t), rtol=1e-5, atol=1e-6)
