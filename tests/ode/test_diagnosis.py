import math

import pytest
import torch

import nnode
from nnode.errors import UsageError


class Decay(torch.nn.Module):
    """Two Euler steps of y' = a·y."""

    def __init__(self):
        super().__init__()
        self.a = torch.nn.Parameter(torch.tensor(-1.0, dtype=torch.float32))

    def forward(self, x):
        options = {"step_size": 0.5}
        return nnode.odeint(lambda t, y: self.a * y, x, [0, 1], method="euler", options=options)[-1]


def test_the_errors_are_those_of_the_closed_form():
    model = Decay()
    table = nnode.diagnose(model, torch.ones(1, dtype=torch.float32), loss=torch.sum, tolerances=[1e-5])
    assert list(table.gradient) == ["as set", "checkpoint", "backprop", "continuous"]
    assert table.solution_error[0] == pytest.approx(1 - 0.25 * math.e, rel=1e-5)
    assert table.gradient_error[0] == pytest.approx(0.5 * math.e - 1, rel=1e-5)
    assert (table.gradient_error[1:] < 1e-4).all()
    assert (table[["evaluations", "backward_evaluations", "seconds", "megabytes"]] > 0).all(axis=None)
    assert model.a.grad is None
    assert model.a.dtype == torch.float32


def test_a_refused_gradient_is_a_row():
    table = nnode.diagnose(lambda t, y: y - y**3, torch.tensor([[2.0]]), t=[0, 10], tolerances=[1e-3])
    assert ["drifted" in refusal for refusal in table.refusal] == [False, False, False, True]


def test_a_model_without_a_solve_is_refused():
    with pytest.raises(UsageError, match="no solve"):
        nnode.diagnose(torch.nn.Linear(2, 2), torch.ones(3, 2))
