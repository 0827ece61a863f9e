"""The stochastic methods against torchsde on one Brownian path, and against closed forms."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchsde
from torch import nn
from torch.autograd import grad

import nnode
from nnode.errors import UsageError
from nnode.sde import BrownianInterval, sdeint, sdeint_adjoint

METHODS = [
    *(("ito", name) for name in ("euler", "milstein", "srk")),
    *(
        ("stratonovich", name)
        for name in ("midpoint", "heun", "euler_heun", "milstein", "log_ode", "reversible_heun")
    ),
]
CHANNELS = {"diagonal": 3, "scalar": 1, "additive": 2, "general": 2}


class Model(nn.Module):
    def __init__(self, sde_type, noise_type):
        super().__init__()
        self.sde_type, self.noise_type, self.net = sde_type, noise_type, nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.rand(3, CHANNELS[noise_type]) / 2)

    def f(self, t, y):
        return self.net(y).tanh() * t.cos()

    def h(self, t, y):
        return -y

    def g(self, t, y):
        size = 1 + t + (0 * y if self.noise_type == "additive" else y.sin() / 2)
        return size * self.scale[0] if self.noise_type == "diagonal" else size[..., None] * self.scale


def compare(model, solver=sdeint, **settings):
    channels = CHANNELS[model.noise_type] + (model.noise_type == "diagonal" and "logqp" in settings)
    bm = torchsde.BrownianInterval(0, 1, (5, channels), levy_area_approximation="foster", entropy=1)
    y0, results, ours = (
        torch.randn(5, 3, requires_grad=True),
        [],
        {"executor": settings.pop("executor", "auto")},
    )
    for function, own in ((torchsde.sdeint, {}), (solver, ours)):
        with nnode.ode.tally() as counts:
            ys = function(model, y0, torch.tensor([0, 0.25, 0.33, 1]), bm, dt=0.125, **settings, **own)
        loss = sum(y.sin().sum() for y in (ys if "logqp" in settings else [ys]))
        results.append((ys, grad(loss, [y0, *model.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
    return counts


@pytest.mark.parametrize("noise_type", CHANNELS)
@pytest.mark.parametrize(("sde_type", "method"), METHODS)
def test_values_and_gradients_equal_those_of_torchsde(sde_type, method, noise_type, executor):
    model = Model(sde_type, noise_type)
    if noise_type == "general" and method in ("milstein", "srk"):
        with pytest.raises(UsageError, match="general noise"):
            sdeint(model, torch.ones(1, 3), [0, 1], method=method)
        return
    counts = compare(model, method=method, executor=executor)
    assert counts.executors == {"fused" if executor == "auto" else "torch"}, counts.reasons


@pytest.mark.parametrize(
    "settings",
    [
        {"logqp": True},
        {"names": {"drift": "h"}, "logqp": True, "method": "euler"},
        {"method": "milstein", "options": {"grad_free": True}},
        {"adaptive": True, "rtol": 1e-3, "atol": 1e-3},
    ],
)
@pytest.mark.parametrize("noise_type", ["diagonal", "scalar"])
def test_options_equal_those_of_torchsde(settings, noise_type, executor):
    model = Model("ito", noise_type)
    model.net.requires_grad_("names" not in settings)
    model.parameters = lambda: [x for x in nn.Module.parameters(model) if x.requires_grad]
    compare(model, sdeint_adjoint, executor=executor, **settings)


def strong_order(sde, method, exact, channels=1):
    """The slope of the error at t = 1 against the step size."""
    bm = BrownianInterval(size=(1000, channels), entropy=0, levy_area_approximation="foster")
    sizes, y0 = 2.0 ** -np.arange(4, 9), torch.tensor([1.0, 0.5]).repeat(1000, 1)
    errors = [(sdeint(sde, y0, [0, 1], bm, method, dt)[1] - exact(y0, bm)).norm(dim=1).mean() for dt in sizes]
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


@pytest.mark.parametrize(("sde_type", "method"), METHODS)
def test_strong_orders_on_a_linear_equation_with_coupled_noise(sde_type, method):
    matrix = torch.tensor([[0.5, 0.6], [-0.1, 0.4]])
    sde = SimpleNamespace(sde_type=sde_type, noise_type="scalar", f=lambda t, y: 0.1 * y)
    sde.g = lambda t, y: (y @ matrix)[..., None]
    drift = 0.1 * torch.eye(2) - (matrix @ matrix / 2 if sde_type == "ito" else 0)

    def exact(y0, bm):
        return (y0[:, None] @ torch.linalg.matrix_exp(drift + bm(0, 1)[..., None] * matrix))[:, 0]

    order = strong_order(sde, method, exact)
    if method == "reversible_heun":  # ½ is guaranteed, and noise that commutes gives more
        assert order > 0.5
    else:
        assert order == pytest.approx({"euler": 0.5, "srk": 1.5}.get(method, 1), abs=0.2)


@pytest.mark.parametrize("method", ["euler", "milstein", "srk"])
def test_moments_of_geometric_brownian_motion_and_their_gradients(solve, method):
    rates = torch.tensor([0.2, 0.3], requires_grad=True)
    mu, sigma = rates
    settings = {"diffusion": lambda t, y: sigma * y, "method": method, "steps": 50, "seed": 1}
    end = solve(lambda t, y: mu * y, torch.ones(20_000, 1), [0, 1], **settings).ys[-1]
    for found, truth in ((end.mean(), mu.exp()), (end.square().mean(), (2 * mu + sigma**2).exp())):
        torch.testing.assert_close(found, truth, rtol=0.015, atol=0)
        by_rates = [grad(x, rates, retain_graph=True)[0] for x in (found, truth)]
        torch.testing.assert_close(*by_rates, rtol=0.03, atol=0.03)


def test_the_variance_of_an_ornstein_uhlenbeck_process_and_its_gradient():
    rates = torch.tensor([1.5, 0.7], requires_grad=True)
    theta, sigma = rates
    sde = SimpleNamespace(sde_type="ito", noise_type="additive", f=lambda t, y: -theta * y)
    sde.g = lambda t, y: sigma.expand(len(y), 1, 1)
    found = sdeint(sde, torch.ones(40_000, 1), [0, 1], dt=0.05)[1].var()
    truth = sigma**2 * -(-2 * theta).expm1() / (2 * theta)
    torch.testing.assert_close(
        *((x, grad(x, rates, retain_graph=True)) for x in (found, truth)), rtol=0.03, atol=0
    )


def test_rows_with_their_own_times_share_channels_and_take_inputs(solve):
    mixing, rows = torch.tensor([[1.0, 0, 0], [0.6, 0.8, 0]]), 10_000
    t = torch.tensor([[0, 0], [1, 2], [math.nan, 4]]).repeat(1, rows)
    gain = nnode.ode.Signal([0], torch.full((1, 1, 1), 3.0))
    settings = {"diffusion": lambda t, y, u: u[..., None] * mixing, "inputs": gain, "seed": 0}
    ys = solve(lambda t, y, u: u, torch.zeros(2 * rows, 2), t, **settings).ys
    for end, span in ((ys[1, ::2], 1), (ys[2, 1::2], 4)):
        torch.testing.assert_close(end.mean(0), torch.full((2,), 3.0 * span), rtol=0.03, atol=0)
        torch.testing.assert_close(end.T.cov(), 9 * span * mixing @ mixing.T, rtol=0.06, atol=0)
    assert ys[2, ::2].isnan().all()


def test_a_long_solve_in_pieces_is_the_whole_one(monkeypatch):
    model, y0, results = Model("ito", "diagonal"), torch.randn(4, 3), []
    for budget in (2**24, 36):
        monkeypatch.setattr("nnode.sde.solving._MAX_NOISE", budget)
        torch.manual_seed(0)
        ys = sdeint(model, y0, [0, 0.05, 0.3, 0.95, 1], dt=0.1)
        results.append((ys, grad(ys.sum(), model.scale)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ts": [0, 1, 1]}, "increase"),
        ({"dt": 0}, "positive"),
        ({"dt": 1e-12}, "more than"),
        ({"method": "heun"}, "type ito"),
        ({"bm": BrownianInterval(size=(2, 3), entropy=0)}, "levy_area_approximation"),
        ({"bm": BrownianInterval(size=(2, 2), entropy=0), "method": "euler"}, r"shape \[2, 3\]"),
        ({"names": {"diffusion": "missing"}}, "needs the method g"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        sdeint(Model("ito", "diagonal"), torch.ones(2, 3), **{"ts": [0, 1]} | settings)
