import copy

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares
from torch import nn

from nnode import Trainer
from nnode.contract import Draw
from nnode.errors import ConfigError


def problem(rows=24):
    torch.manual_seed(0)
    x = torch.randn(rows, 3, dtype=torch.float64)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    return model, x, torch.sin(x.sum(1, keepdim=True))


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    ("name", "reference", "extra"),
    [
        ("sgd", "SGD", {}),
        ("sgd", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("adam", "Adam", {"weight_decay": 0.1}),
        ("adamw", "AdamW", {"weight_decay": 0.1}),
    ],
)
def test_first_order_optimisers_match_torch(name, reference, extra):
    model, x, y = problem()
    twin = copy.deepcopy(model)
    settings = {"optimizer": name, "lr": 0.02, "steps": 30, "batch_size": "all", "clip": 0.5, **extra}
    Trainer(progress=False, **settings).fit(model, (x, y))

    matrices, biases = ([p for p in twin.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices}, {"params": biases, "weight_decay": 0}]
    optimizer = getattr(torch.optim, reference)(groups, lr=0.02, **extra)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.mse_loss(twin(x), y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(flat(model), flat(twin), rtol=0, atol=1e-6)


def test_textbook_sgd_takes_one_uniform_sample_with_replacement():
    _, x, y = problem(6)
    model = nn.Linear(3, 1, bias=False).double()
    weights = flat(model).clone()
    settings = {"optimizer": "sgd", "batch_size": 1, "sampling": "replacement", "schedule": "constant"}
    Trainer(progress=False, lr=0.05, steps=60, **settings).fit(model, (x, y), "quadratic")
    rows = [int(Draw(step=step, batch_size=1, replacement=True).rows(6)) for step in range(60)]
    for row in rows:
        weights -= 0.05 * (weights @ x[row] - y[row]) * x[row]
    torch.testing.assert_close(flat(model), weights)
    assert set(rows) == set(range(6))
    assert any(len(set(rows[start : start + 6])) < 6 for start in range(0, 60, 6))


class Decay(nn.Module):
    def __init__(self, through=lambda value: value):
        super().__init__()
        self.p = nn.Parameter(torch.tensor([0.2, 3.0, 1.0], dtype=torch.float64))
        self.unused = nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.through = through

    def forward(self, t):
        return self.through(self.p[0] * torch.exp(-self.p[1] * t) + self.p[2])


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, cotangent):
        return torch.from_numpy(cotangent.numpy().copy())


@pytest.mark.parametrize(
    ("optimizer", "steps", "model"),
    [
        ("lm", 25, Decay()),
        ("lm", 25, Decay(ThroughNumpy.apply)),
        ("lbfgs", 60, Decay()),
        (["adam", "lm"], 400, Decay()),
    ],
)
def test_second_order_optimisers_find_scipys_minimum(optimizer, steps, model):
    t = np.linspace(0, 4, 30)
    y = 2 * np.exp(-0.7 * t) + 0.5 + np.random.default_rng(0).normal(0, 0.02, 30)
    best = least_squares(lambda p: p[0] * np.exp(-p[1] * t) + p[2] - y, [2, 1, 0], xtol=1e-14, ftol=1e-14).x
    Trainer(progress=False, optimizer=optimizer, steps=steps).fit(model, (t, y))
    np.testing.assert_allclose(model.p.detach(), best, rtol=1e-6)


def test_lbfgs_solves_rosenbrock_in_few_steps():
    model = nn.Linear(1, 2, bias=False).double()
    model.weight.data = torch.tensor([[-1.2], [1.0]], dtype=torch.float64)

    def rosenbrock(p, _):
        return (1 - p[0, 0]) ** 2 + 100 * (p[0, 1] - p[0, 0] ** 2) ** 2

    Trainer(progress=False, optimizer="lbfgs", steps=50).fit(
        model, (torch.ones(1, 1), torch.ones(1)), rosenbrock
    )
    np.testing.assert_allclose(flat(model), [1, 1], atol=1e-7)


def test_lm_is_refused_for_a_loss_that_is_not_least_squares():
    model, x, y = problem()
    with pytest.raises(ConfigError, match="least-squares"):
        Trainer(optimizer="lm").fit(model, (x, y), "mae")


@pytest.mark.parametrize("rows", [4, 24])
def test_an_lm_step_solves_the_damped_normal_equations(rows, monkeypatch):
    monkeypatch.setattr("nnode.leastsq.normal.PANEL_COLUMNS", 3)
    monkeypatch.setattr("nnode.leastsq.normal.BLOCK_ROWS", 3)
    _, x, y = problem(rows)
    x = torch.cat([(k * x).sin() for k in range(1, 8)], 1)
    model = nn.Linear(21, 1, bias=False).double()
    start, curvature = flat(model).clone(), x.T @ x
    Trainer(progress=False, optimizer="lm", steps=1).fit(model, (x, y), "sse")
    damped = curvature + 1e-3 * curvature.diagonal().max() * torch.eye(21)
    torch.testing.assert_close(flat(model), start - torch.linalg.solve(damped, x.T @ (x @ start - y[:, 0])))


@pytest.mark.parametrize("loss", ["mse", "sse"])
@pytest.mark.parametrize("layer", [nn.Tanh(), nn.BatchNorm1d(5)])
def test_splitting_the_rows_leaves_an_lm_step_as_it_is(monkeypatch, loss, layer):
    model, x, y = problem(150)
    model[1] = layer.double()
    twin, trainer = copy.deepcopy(model), Trainer(progress=False, optimizer="lm", steps=2)
    trainer.fit(model, (x, y), loss)
    monkeypatch.setattr("nnode.training.trainer.Supervised.rowwise", False)
    trainer.fit(twin, (x, y), loss)
    torch.testing.assert_close(flat(model), flat(twin))


def test_lm_bends_its_steps_along_a_narrow_valley(monkeypatch):
    class Valley(nn.Module):
        def __init__(self):
            super().__init__()
            self.p = nn.Parameter(torch.tensor([-1.2, 1.44], dtype=torch.float64))

        def forward(self, _):
            return torch.stack([1 - self.p[0], 100 * (self.p[1] - self.p[0] ** 2)])

    def steps():
        record = Trainer(progress=False, optimizer="lm", steps=150).fit(Valley(), (np.zeros(2), np.zeros(2)))
        return sum(entry["train/loss"] > 1e-16 for entry in record.history)

    bent = steps()
    monkeypatch.setattr("nnode.leastsq.levenberg.MAX_CORRECTION", 0)
    assert bent < steps() / 2
