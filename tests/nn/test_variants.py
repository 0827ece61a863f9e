import pytest
import torch
from torch import nn

from nnode.errors import ModelError
from nnode.nn import MLP, AntisymmetricField, Highway, MomentumResNet


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_momentum_follows_its_recurrence():
    field = MLP.from_weights([torch.tensor([[2.0]])], [torch.zeros(1)])
    # v = 1, x = 2; then v = 0.5 + 2, x = 4.5
    assert MomentumResNet(field, 2, gamma=0.5)(torch.ones(1, 1)).item() == 4.5


def test_momentum_inverts():
    network = MomentumResNet([MLP([3, 8, 3]) for _ in range(20)]).double()
    x, v = torch.randn(2, 5, 3, dtype=torch.float64)
    torch.testing.assert_close(network.inverse(*network.advance(x, v)), (x, v), atol=1e-11, rtol=0)


@pytest.mark.parametrize(("window", "shape"), [((), (1, 6)), ((3, 3), (1, 6, 3, 2))])
@pytest.mark.parametrize("gamma", [0.0, 0.3])
def test_antisymmetric_spectrum_is_imaginary_until_damped(window, shape, gamma):
    field = AntisymmetricField(6, gamma, window=window).double()
    x = 0.3 * torch.randn(shape, dtype=torch.float64)
    spectrum = torch.linalg.eigvals(torch.autograd.functional.jacobian(field, x).reshape(x.numel(), -1))
    assert spectrum.imag.abs().max() > 0.5
    assert spectrum.real.max() < -0.01 if gamma else spectrum.real.abs().max() < 1e-12


def test_a_closed_highway_gate_is_the_identity_and_an_open_one_the_transform():
    transform, gate, x = MLP([3, 8, 3]), nn.Linear(3, 3), torch.randn(5, 3)
    assert torch.equal(Highway(transform, gate, 4, gate_bias=-torch.inf)(x), x)
    assert torch.equal(Highway(transform, gate, 2, gate_bias=torch.inf)(x), transform(transform(x)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MomentumResNet(MLP([2, 2]), gamma=0), "between 0 and 1"),
        (lambda: AntisymmetricField(2, gamma=-1), "negative"),
        (lambda: AntisymmetricField(2, window=(2, 2)), "odd"),
        (lambda: Highway([MLP([2, 2])] * 2, MLP([2, 2])), "as many gates"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()
