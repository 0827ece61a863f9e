"""Times at the edges: gradients by them, empty spans, and clocks that are far from zero."""

import math

import pytest
import torch
from torch.autograd import grad

import nnode


def test_the_gradient_by_a_switching_time(executor):
    switch = torch.tensor([0.3], requires_grad=True)
    ys = nnode.odeint(
        lambda t, y: torch.where(t < switch, 2.0, -1.0) + 0 * y,
        torch.zeros(1),
        torch.tensor([0.0, 1.0]),
        options={"jump_t": switch},
        executor=executor,
    )
    assert grad(ys[-1], switch)[0].item() == pytest.approx(3)


def test_the_gradient_by_the_times_of_an_empty_span(integrate):
    t = torch.tensor([2.0, 2.0], requires_grad=True)
    ys = integrate(lambda t, y: 3 * y, torch.ones(1, 1), t)
    assert grad(ys[-1].sum(), t)[0].tolist() == pytest.approx([-3, 3])


def test_an_event_at_the_last_time_is_found(solve):
    solution = solve(lambda t, y: -y, torch.ones(1, 1), [0, 2], event=lambda t, y: 2 - t[:, 0])
    assert solution.event_t.item() == 2


def test_a_purely_relative_tolerance_follows_a_long_decay(integrate):
    ys = integrate(lambda t, y: -2 * y, torch.ones(1, 1), torch.tensor([0.0, 50.0]), atol=0)
    assert ys[-1].item() * math.exp(100) == pytest.approx(1, rel=1e-4)


def test_a_float32_state_switches_at_a_unix_time():
    start = 1.8e9

    def field(t, y):
        return torch.where(t < start + 20, 0.25, 2.0) + 0 * y

    solution = nnode.solve(field, torch.zeros(1, 1, dtype=torch.float32), [start, start + 50])
    assert solution.ys[-1].item() == pytest.approx(65, rel=1e-3)
