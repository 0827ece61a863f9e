import pytest
import torch
from torch import nn

from nnode.errors import ModelError, SolverError
from nnode.nn import MLP, ContractiveEquilibrium, Equilibrium


class Cell(nn.Module):
    def __init__(self, gain=1.0, activation=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.state, self.input = nn.Linear(4, 4), nn.Linear(3, 4)
        self.gain, self.activation = gain, activation

    def forward(self, z, x):
        return self.activation(self.gain * self.state(z) + self.input(x))


def test_value_and_gradient_equal_long_unrolling():
    cell = Cell().double()
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    unrolled = torch.zeros(5, 4, dtype=torch.float64)
    for _ in range(200):
        unrolled = cell(unrolled, x)
    found = [
        [z, *torch.autograd.grad(z.cos().sum(), [x, *cell.parameters()])]
        for z in (Equilibrium(cell, 4)(x), unrolled)
    ]
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-10)


def test_a_tiny_cotangent_is_solved_as_accurately_as_a_large_one():
    layer, x = Equilibrium(Cell(), 4), torch.randn(5, 3, requires_grad=True)
    large, tiny = (torch.autograd.grad(scale * layer(x).sum(), x)[0] for scale in (1.0, 1e-12))
    torch.testing.assert_close(tiny * 1e12, large)


@pytest.mark.parametrize(("window", "shape"), [((), (2, 3)), ((3, 3), (1, 3, 2, 2))])
def test_the_contractive_layer_converges_with_huge_weights(window, shape):
    torch.manual_seed(0)
    layer = ContractiveEquilibrium(nn.Identity(), 3, window).double()
    x, kernel = torch.randn(shape).double().requires_grad_(), (100 * layer.kernel).detach().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, kernel: torch.func.functional_call(layer, {"kernel": kernel}, x),
        (x, kernel),
        fast_mode=True,
    )


def test_an_expanding_cell_is_refused():
    with pytest.raises(SolverError, match="contraction"):
        Equilibrium(Cell(10.0, lambda z: z), 4)(torch.ones(2, 3))


def test_second_derivatives_are_refused_rather_than_wrong():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(ModelError, match="first derivatives"):
        torch.autograd.grad(ContractiveEquilibrium(MLP([3, 3]), 3)(x).sum(), x, create_graph=True)
