import gc
import weakref
from math import nan

import pytest
import torch
from pytest import approx
from torch.autograd import grad

import nnode
from nnode.errors import SolverError, UsageError
from nnode.ode import Impulses, Signal


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blow_up_names_the_sample_and_the_time(integrate, dtype):
    with pytest.raises(AssertionError, match=r"sample 1 grows without bound.* t = (1|0\.999)"):
        integrate(
            lambda t, y: y * y, torch.tensor([0.1, 1.0], dtype=dtype), torch.tensor([0.0, 2]), rtol=1e-5
        )


def test_a_nan_weight_is_named_as_such(integrate):
    weight = torch.tensor([[nan]])
    with pytest.raises(SolverError, match="not finite at the start"):
        integrate(lambda t, y: y @ weight, torch.ones(3, 1), torch.tensor([0.0, 1]))


def test_a_stiff_field_names_the_stiff_method(integrate):
    with pytest.raises(SolverError, match=r'reached t = \d.*method="stiff"'):
        integrate(lambda t, y: -1e9 * (y - t.cos()), torch.ones(1), torch.tensor([0.0, 1]))


def test_the_step_budget_can_be_set(solve):
    with pytest.raises(SolverError, match="budget of 5 steps"):
        solve(lambda t, y: (50 * t).sin(), torch.ones(1, 1), [0, 9], max_steps=5)


@pytest.mark.parametrize("bad", [2.0, nan])
@pytest.mark.parametrize("rows", [2, 20])
def test_a_flagged_row_leaves_the_others_and_shared_gradients_sound(solve, bad, rows):
    a = torch.tensor(1.0, requires_grad=True)
    y0 = torch.tensor([0.1] * (rows - 1) + [bad], requires_grad=True)
    solution = solve(lambda t, y: a * y * y, y0, [0, 1], on_failure="flag", rtol=1e-7)
    assert solution.failed.tolist() == [False] * (rows - 1) + [True]
    assert solution.ys[-1, [0, -1]].tolist() == approx([0.111111, nan], rel=1e-5, nan_ok=True)
    by_state, by_rate = grad(solution.ys[-1].sum(), (y0, a))
    assert by_state[[0, -1]].tolist() == approx([1.234568, 0], rel=1e-5)
    assert by_rate.item() == approx((rows - 1) * 0.01234568, rel=1e-5)


def test_a_fixed_step_that_overflows_is_flagged(solve):
    solution = solve(
        lambda t, y: y * y, torch.tensor([0.1, 5.0]), [0, 1], method="rk4", steps=50, on_failure="flag"
    )
    assert solution.failed.tolist() == [False, True]
    assert solution.ys[-1, 0].item() == approx(1 / 9)


@pytest.mark.parametrize("gradient", ["checkpoint", "continuous"])
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_waits_for_the_cycle_collector(integrate, tiny_budget, gradient, backward):
    def once():
        weight = torch.ones(2, requires_grad=True)
        ys = integrate(
            lambda t, y: -weight * y, torch.ones(3, 2), torch.tensor([0.0, 1]), rtol=1e-3, gradient=gradient
        )
        if backward:
            ys.sum().backward()
        return weakref.ref(weight), weakref.ref(ys)

    once()
    gc.disable()
    try:
        assert [reference() for reference in once()] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "dopri"}, "Did you mean dopri"),
        ({"t": [0, 2, 1]}, r"t\[2\] turns back"),
        ({"t": [0, nan, 1]}, "follows a NaN"),
        ({"t": [nan, 1]}, "follows a NaN|first time"),
        ({"t": [0, float("inf")]}, "finite"),
        ({"t": []}, "empty"),
        ({"t": torch.zeros(2, 5)}, "one column a sample"),
        ({"steps": 4}, "chooses its own steps"),
        ({"method": "rk4", "steps": 0}, "positive whole number"),
        ({"rtol": -1}, "negative"),
        ({"y0": [1.0, 2.0]}, "must be a tensor"),
        ({"f": lambda t, y: y[:, :2]}, r"shape of its state, \[2, 3\]"),
        ({"f": lambda t, y: None}, "must return a tensor"),
        ({"inputs": Signal([1, 0], torch.ones(2, 2, 1))}, "turns back"),
        ({"inputs": Signal([0, 1], torch.ones(3, 2, 1))}, r"must be \[2, 2, channels\]"),
        ({"impulses": Impulses([0.5], torch.ones(1, 3))}, r"shape \[1, 2, 3\]"),
        ({"f": lambda t, y: y - y.mean(0), "t": [[0, 0], [1, 2]]}, "mixes the rows"),
        ({"event": lambda t, y: y[:, 0], "gradient": "continuous"}, "An event needs"),
    ],
)
def test_a_mistake_gets_one_clear_error(change, message):
    with pytest.raises(UsageError, match=message):
        nnode.solve(**{"f": lambda t, y: -y, "y0": torch.randn(2, 3), "t": [0, 1]} | change)
