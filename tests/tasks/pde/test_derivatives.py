"""Forward derivatives, `d` and the Jacobians, against nested autograd and closed forms."""

import numpy as np
import pytest
import torch
from torch import nn

from nnode.contract import Draw
from nnode.leastsq import NormalEquations
from nnode.tasks.pde import jets
from nnode.tasks.pde.expressions import Expression
from nnode.tasks.pde.scope import Scope
from nnode.tasks.pde.settings import Problem
from nnode.tasks.pde.solution import flat
from nnode.tasks.pde.variables import Variables

SYSTEM = {
    "domain": {"x": [-1, 3], "y": [0, 1], "t": [0, 2]},
    "unknowns": ["u", "v"],
    "parameters": {"k": {"init": 2, "min": 0}},
    "residual": ["d(u, t) + d(v*u, x) - k*laplace(u)", "d(v, t) - u^2"],
    "ansatz": {"v": "cos(x) + t*net"},
    "conditions": [{"periodic": "y"}, {"where": "boundary", "residual": "dn(u) + k*u - 3"}],
    "points": 16,
}
MODELS = [
    *({"kind": "mlp", "activation": name} for name in ("tanh", "silu", "gelu", "softplus", "gaussian")),
    {"kind": "mlp", "activation": {"name": "sine", "frequency": 2}, "output_activation": "sigmoid"},
    {"kind": "mlp", "fourier": {"features": 3}},
    {"kind": "resnet", "tied": True, "solver": {"method": "midpoint"}},
    {"kind": "neural_ode", "solver": {"steps": 2}},
    {"kind": "neural_ode", "time_dependent": True, "augment": 2},
]
WITHOUT_JETS = [
    {"kind": "resnet", "variant": "highway"},
    {"kind": "custom", "module": lambda n, m: nn.Sequential(nn.Linear(n, 3), nn.Tanh(), nn.Linear(3, m))},
]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_carried_derivatives_equal_nested_autograd(build, model):
    network = build(SYSTEM, model=model | {"width": 4}).solution.network
    indices = jets.with_lower_orders([(0, 0, 1, 2), (1, 1, 1)])
    points = torch.rand(5, 3, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():
        carried = network.propagate_jet(points, jets.JetTape(indices))
    torch.testing.assert_close(carried, jets.by_autograd(network(points), points, indices))


@pytest.mark.parametrize("model", MODELS[-4:] + WITHOUT_JETS, ids=lambda model: model["kind"])
def test_the_jacobian_equals_that_of_autograd(build, model):
    task = build(SYSTEM, model=model if "module" in model else model | {"width": 4})
    assert task.defaults()["optimizer"] == "lm"
    (stage,) = task.stages(task.config.train)
    batch = stage.batch(Draw(second_order=True))
    residuals, jacobian = map(torch.cat, zip(*stage.jacobian(batch), strict=True))
    loss = stage.loss(batch)
    rows = [torch.autograd.grad(r, stage.parameters(), retain_graph=True) for r in loss.residuals]
    true = torch.stack([flat(row) for row in rows])
    torch.testing.assert_close(jacobian.T @ jacobian, true.T @ true)
    torch.testing.assert_close(jacobian.T @ residuals, true.T @ loss.residuals)


def test_a_module_that_vmap_refuses_trains_by_adam(build):
    def module(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 3), nn.Dropout(0.1), nn.Tanh(), nn.Linear(3, outputs))

    assert (
        build(SYSTEM, model={"kind": "custom", "module": module}).defaults()["optimizer"][0]["name"] == "adam"
    )


def test_the_energy_blocks_hold_its_gradient_and_its_curvature(build):
    problem = {
        "domain": {"x": [0, 2]},
        "energy": "(1 + x)*d(u, x)^2/2 + u^2 - u",
        "conditions": [{"where": {"x": 0}, "u": 1}, {"where": {"x": 2}, "energy": "u^2 - 3*u"}],
        "points": 4096,
    }
    task = build(problem, model={"kind": "mlp", "width": 3, "depth": 2})
    (stage,) = task.stages(task.config.train)
    batch = stage.batch(Draw(second_order=True))
    system = NormalEquations(stage.jacobian(batch), flat(stage.parameters()).detach())
    gradient = torch.autograd.grad(
        stage.loss(batch).total, stage.parameters(), create_graph=True, materialize_grads=True
    )
    torch.testing.assert_close(2 * system.gradient, flat(gradient))
    # The energy is quadratic in the last layer, so there the curvature is its Hessian.
    last = stage.parameters()[2]
    hessian = torch.stack([torch.autograd.grad(g, last, retain_graph=True)[0][0] for g in gradient[2][0]])
    assert system.factor(damping=1.0)
    identity = torch.eye(10, dtype=torch.float64)
    curvature = torch.stack([system.solve(column) for column in identity]).inverse() - identity
    torch.testing.assert_close(2 * curvature[6:9, 6:9], hessian, rtol=0.03, atol=0.01)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("d(u, y, x)", "2*x*cos(y)"),
        ("d(exp(x)*d(u, x), x)", "2*(1 + x)*exp(x)*sin(y)"),
        ("d(u^2/2, x, x)", "6*x^2*sin(y)^2"),
        ("laplace(u + x^3)", "(2 - x^2)*sin(y) + 6*x"),
        ("d(flux, y) + d(3, x)", "x^3*cos(y)"),
    ],
)
def test_d_is_the_total_derivative_of_any_expression(formula, expected):
    variables = Variables(Problem(domain={"x": [0, 1], "y": [0, 1]}, residual="u", define={"flux": "x*u"}))
    points = torch.rand(6, 2, dtype=torch.float64)
    x, y = points.T

    def derivative(symbol):
        return [x**2, 2 * x, 2 + 0 * x][symbol.index.count(0)] * torch.sin(
            y + symbol.index.count(1) * np.pi / 2
        )

    scope = Scope(variables, points, derivative)
    torch.testing.assert_close(*(scope.column(Expression(text, "key")) for text in (formula, expected)))


def test_a_periodic_network_repeats_with_fourier_features_too(build):
    network = build(SYSTEM, model={"kind": "mlp", "fourier": {}}).solution.network
    points = torch.rand(5, 3, dtype=torch.float64)
    torch.testing.assert_close(network(points), network(points + torch.tensor([0, 1, 0])))
