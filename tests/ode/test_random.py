"""A few of the random problems that `scripts/fuzz_solver.py` runs by the thousand."""

import pytest

from tests.ode.random_fields import BLOCKS, compare_with_torch, linear_system_errors


@pytest.mark.parametrize("first", range(0, 8 * len(BLOCKS), len(BLOCKS)))
def test_random_fields_give_what_torch_does(first):
    executors = [compare_with_torch(seed) for seed in range(first, first + len(BLOCKS))]
    assert sum("fused" in used for used in executors) >= len(BLOCKS) // 3


@pytest.mark.parametrize("method", ["tsit5", "dopri5", "stiff"])
def test_derivatives_of_linear_systems_match_the_matrix_exponential(method, executor):
    for seed in range(12 if executor == "auto" else 3):
        assert max(linear_system_errors(seed, method, executor)) < 3e-4, seed
