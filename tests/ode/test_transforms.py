"""`torch.func`, `torch.compile` and activation checkpoints around a solve, against the matrix exponential."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vmap
from torch.utils.checkpoint import checkpoint

import nnode
from nnode.errors import SolverError

T = [0.0, 0.4, 1.0]
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def exact(matrix, y0, t):
    return y0 @ torch.linalg.matrix_exp((t - t[0])[:, None, None] * matrix)


@pytest.fixture(params=["tsit5", "stiff"])
def solved(request, integrate):
    def solution(matrix, y0, t, **tolerances):
        return integrate(lambda t, y: y @ matrix, y0, t, method=request.param, **tolerances)

    return solution


def arguments():
    return torch.randn(2, 2) - torch.eye(2), torch.randn(3, 2), torch.tensor(T)


@pytest.mark.parametrize("mapped", range(3), ids=["weights", "states", "times"])
def test_vmap(solved, mapped):
    given, dims = list(arguments()), tuple(0 if n == mapped else None for n in range(3))
    given[mapped] = torch.stack([given[mapped], 2 * given[mapped] + 1, -0.01 * given[mapped]])
    close(vmap(solved, dims)(*given), vmap(exact, dims)(*given))


def test_vmap_over_times_that_the_field_reads_and_that_have_a_gradient(integrate):
    def end(t):
        return integrate(lambda t, y: t.cos() + 0 * y, torch.zeros(1, 1), t)[-1].sum()

    t = torch.tensor([[0.0, 0.5, 1.0], [3.0, 2.0, -1.0]])
    close(vmap(end)(t), t[:, 2].sin() - t[:, 0].sin())
    close(vmap(grad(end))(t), t.cos() * torch.tensor([-1, 0, 1]))


@pytest.mark.parametrize("transform", [grad, jacrev, jacfwd, hessian])
@pytest.mark.parametrize("argument", range(3), ids=["weights", "states", "times"])
def test_derivatives(solved, transform, argument):
    given = arguments()
    solved = partial(solved, rtol=1e-5, atol=1e-6) if transform is hessian else solved
    found, truth = (transform(lambda *x, f=f: f(*x).sin().sum(), argument)(*given) for f in (solved, exact))
    close(found, truth, atol=2e-3 if transform is hessian else 1e-4)


def test_gradients_for_each_sample_are_fused():
    matrix, y0, t = arguments()

    def by_sample(f):
        return vmap(grad(lambda matrix, y: f(matrix, y, t).square().sum()), (None, 0))(matrix, y0)

    with nnode.ode.tally() as counts:
        found = by_sample(lambda matrix, y, t: nnode.odeint(lambda t, y: y @ matrix, y, t))
    close(found, by_sample(exact))
    assert counts.executors == {"fused"}


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_the_derivatives_of_an_event(transform, executor):
    def half_life(rate):
        settings = {"event_fn": lambda t, y: y - 0.5, "executor": executor}
        t, ys = nnode.odeint_event(lambda t, y: -rate * y, torch.ones(1), torch.tensor(0.0), **settings)
        return torch.stack([t, ys[-1, 0]])

    close(transform(half_life)(torch.tensor(2.0)), torch.tensor([-math.log(2) / 4, 0]))
    for outer in (jacrev, jacfwd):
        with pytest.raises(SolverError, match="second derivatives"):
            outer(transform(half_life))(torch.tensor(2.0))


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_derivatives_with_noise(transform):
    def end(size):
        return nnode.solve(
            lambda t, y: 0 * y, torch.zeros(3, 1), T, diffusion=lambda t, y: size + 0 * y, seed=0
        ).ys.sum()

    close(transform(end)(torch.tensor(2.0)), end(torch.tensor(1.0)))


def test_a_vectorised_hessian_of_autograd(solved):
    matrix, y0, t = arguments()
    hessians = [
        torch.autograd.functional.hessian(lambda y, f=f: f(matrix, y, t).sin().sum(), y0, vectorize=True)
        for f in (solved, exact)
    ]
    close(*hessians, atol=1e-4)


class Flow(nn.Linear):
    def forward(self, y0):
        return nnode.odeint(lambda t, y: y @ self.weight, y0, torch.tensor(T))


def test_an_ensemble_is_fused():
    members, y0 = [Flow(2, 2, bias=False) for _ in range(4)], torch.randn(3, 2)
    weights, _ = stack_module_state(members)
    with nnode.ode.tally() as counts:
        found = vmap(lambda weights: functional_call(members[0], weights, y0))(weights)
    truth = vmap(exact, (0, None, None))(weights["weight"], y0, torch.tensor(T))
    close(found, truth)
    close(*(torch.autograd.grad(ys.sin().sum(), weights["weight"]) for ys in (found, truth)))
    assert counts.executors == {"fused"}


@pytest.mark.parametrize(
    "wrap",
    [partial(torch.compile, backend="aot_eager"), lambda f: partial(checkpoint, f, use_reentrant=False)],
    ids=["compile", "checkpoint"],
)
def test_a_wrapped_solve_has_its_gradient(wrap, executor):
    matrix, y0, t = arguments()
    matrix.requires_grad_()

    def solve(y0):
        return nnode.odeint(lambda t, y: y @ matrix, y0.sin(), t, executor=executor).cos()

    found, truth = wrap(solve)(y0), exact(matrix, y0.sin(), t).cos()
    close(found, truth)
    close(*(torch.autograd.grad(ys.sum(), matrix) for ys in (found, truth)))
