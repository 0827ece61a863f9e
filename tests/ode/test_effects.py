"""A field's side effects on Python objects happen as often as under torchdiffeq, wherever they hide."""

import itertools
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn
from torch.autograd import grad

import nnode


def bound_method():
    log = []
    note = log.append
    return lambda t, y: note(0) or -y, log.__len__


def long_list():
    counts = [0] * 1000

    def field(t, y):
        counts[7] += 1
        return -y

    return field, lambda: counts[7]


def default_argument():
    def field(t, y, log=[]):  # noqa: B006
        log += [0]
        return -y

    return field, field.__defaults__[0].__len__


def loop_over_an_iterator():
    rates = itertools.count()

    def field(t, y):
        for rate in rates:
            return -y * (rate > 9)
        return y

    return field, rates.__next__


def drawing(make):
    def build():
        draw = make()
        return lambda t, y: -y * float(draw() > 0.2), lambda: float(draw())

    return build


def latch():
    state = SimpleNamespace()

    def field(t, y):
        if y < 0.5 and not hasattr(state, "since"):
            state.since = t.item()
        return 1 - y if hasattr(state, "since") else -y

    return field, lambda: state.since


def running_statistics():
    norm = nn.BatchNorm1d(1)
    return lambda t, y: norm(torch.cat([y, 2 * y]))[:1], lambda: norm.state_dict()


FIELDS = [
    bound_method,
    long_list,
    default_argument,
    loop_over_an_iterator,
    latch,
    running_statistics,
    drawing(lambda: random.Random(0).random),
    drawing(lambda: np.random.default_rng(0).random),
    drawing(lambda: partial(torch.rand, (), generator=torch.Generator().manual_seed(0))),
    drawing(lambda: itertools.cycle([1] * 8 + [0]).__next__),
]


@pytest.mark.parametrize("build", FIELDS)
@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])
def test_the_solution_and_the_state_afterwards_are_those_of_torchdiffeq(build, name):
    results = []
    for odeint in (torchdiffeq.odeint, *[getattr(nnode, name)] * 2):
        (field, read), y0 = build(), torch.ones(1, 1, requires_grad=True)
        ys = odeint(field, y0, torch.linspace(0, 2, 17), method="rk4")
        results.append((ys, grad(ys.sum(), y0), read()))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_constants_that_are_replaced_before_backward_leave_a_resting_mode_its_gradient(integrate):
    model, y0 = (
        SimpleNamespace(rates=torch.tensor([0.2, 5.0])),
        torch.tensor([[1.0, 0.0]], requires_grad=True),
    )
    end = integrate(lambda t, y: -model.rates * y, y0, torch.tensor([0.0, 1.0]))[-1]
    truth, model.rates = (-model.rates).exp(), torch.tensor([0.2, 9.0])
    torch.testing.assert_close(grad(end.sum(), y0)[0][0], truth, rtol=1e-4, atol=0)


def test_a_boolean_event_is_where_it_changes(executor):
    settings = {"event_fn": lambda t, y: y > 2, "executor": executor}
    t, _ = nnode.odeint_event(lambda t, y: y, torch.ones(1), torch.tensor(0.0), **settings)
    assert t.item() == pytest.approx(np.log(2), rel=1e-6)
