"""A few of the random problems that `scripts/fuzz_solver.py` runs by the thousand."""

import pytest
import torch

import nnode
from tests.ode.random_fields import BLOCKS, compare_with_torch, linear_system_errors


@pytest.mark.parametrize("first", range(0, 8 * len(BLOCKS), len(BLOCKS)))
def test_random_fields_give_what_torch_does(first):
    executors = [compare_with_torch(seed) for seed in range(first, first + len(BLOCKS))]
    assert sum("fused" in used for used in executors) >= len(BLOCKS) // 3


@pytest.mark.parametrize("method", ["tsit5", "dopri5", "stiff"])
def test_derivatives_of_linear_systems_match_the_matrix_exponential(method, executor):
    for seed in range(12 if executor == "auto" else 3):
        assert max(linear_system_errors(seed, method, executor)) < 3e-4, seed


@pytest.mark.parametrize("seed", [28, 20057])
def test_a_stiff_system_near_rest_has_accurate_gradients(seed):
    """Its slope is mostly error, so the reverse sweep must not match the phase by it."""
    assert linear_system_errors(seed, "stiff", "auto")[0] < 1e-4


def test_stiff_steps_do_not_damp_the_gradient_of_a_fast_oscillation_at_rest(executor):
    frequency, end = (1000, 2.0) if executor == "auto" else (200, 0.5)
    a = torch.tensor([[-0.01, 0, 0], [0, 0, frequency], [0, -frequency, 0]], dtype=torch.float64)
    y0 = torch.tensor([[1.0, 0, 0]], dtype=torch.float64, requires_grad=True)
    rtol = 1e-7 if executor == "auto" else 1e-4
    ys = nnode.solve(lambda t, y: y @ a.T, y0, [0, end], method="stiff", rtol=rtol, executor=executor).ys
    (found,) = torch.autograd.grad(ys[-1].sum(), y0)
    torch.testing.assert_close(found[0], torch.matrix_exp(end * a).sum(0), rtol=0, atol=0.1)
