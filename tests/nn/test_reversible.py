import weakref

import pytest
import torch
from torch import nn

from nnode.errors import ModelError
from nnode.nn import MLP, HamiltonianResNet, ReversibleResNet


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def coupling(depth, tied=False):
    count = 1 if tied else depth
    f, g = [MLP([2, 8, 3]) for _ in range(count)], [MLP([3, 8, 2]) for _ in range(count)]
    return ReversibleResNet(f, g, depth).double()


def by_definition(network, x):
    x1, x2 = x[:, :3], x[:, 3:]
    for block in range(network.depth):
        x1 = x1 + network.f[block % len(network.f)](x2)
        x2 = x2 + network.g[block % len(network.g)](x1)
    return torch.cat([x1, x2], 1)


def assert_gradients_match_the_definition(network, x):
    inputs = [x.requires_grad_(), *network.parameters()]
    found = []
    for run in (network, lambda x: by_definition(network, x)):
        torch.manual_seed(1)
        y = run(x)
        found.append([y, *torch.autograd.grad(y.sin().sum(), inputs), torch.rand(1)])
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("tied", [False, True])
def test_values_and_gradients_are_those_of_the_definition(tied):
    assert_gradients_match_the_definition(coupling(6, tied), torch.randn(4, 5).double())


def test_dropout_keeps_the_gradient_exact():
    f = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5))
    assert_gradients_match_the_definition(
        ReversibleResNet(f, MLP([3, 8, 2]), 4).double(), torch.randn(4, 5).double()
    )


def test_an_unstable_inverse_keeps_the_gradient_exact():
    f, g = (MLP.from_weights([torch.eye(*shape)], [torch.zeros(shape[0])]) for shape in ((3, 2), (2, 3)))
    network = ReversibleResNet(f, g, 20).double()
    x = torch.randn(4, 5).double()
    assert (network.inverse(network(x)) - x).abs().max() > 1e-6
    assert_gradients_match_the_definition(network, x)


def test_running_statistics_see_each_batch_once():
    norm = nn.BatchNorm1d(2)
    ReversibleResNet(norm, MLP([2, 2]))(torch.randn(8, 4)).sum().backward()
    assert norm.num_batches_tracked == 1


def test_second_derivatives_and_torch_func_work():
    network, x = coupling(2), torch.randn(2, 5).double().requires_grad_()
    assert torch.autograd.gradgradcheck(network, x)
    torch.testing.assert_close(torch.func.jacrev(network)(x), torch.autograd.functional.jacobian(network, x))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: coupling(12), (4, 5)),
        (lambda: HamiltonianResNet(6, 8, 12), (4, 6)),
        (lambda: HamiltonianResNet(4, 3, 3, window=(3, 3)), (2, 4, 5, 5)),
    ],
)
def test_inverse(build, shape):
    network, x = build().double(), torch.randn(shape).double()
    assert (network(x) - x).abs().max() > 0.1
    torch.testing.assert_close(network.inverse(network(x)), x, atol=1e-12, rtol=0)


def peak_saved_numbers(run):
    """The most numbers that autograd holds at any time of a forward and backward pass."""
    alive, peak = weakref.WeakSet(), 0

    class Saved:
        def __init__(self, tensor):
            nonlocal peak
            self.tensor = tensor.detach()
            alive.add(self)
            peak = max(peak, sum(saved.tensor.numel() for saved in alive))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        run(torch.randn(64, 5).double()).sum().backward()
    return peak


def test_memory_is_level_in_depth():
    shallow, deep = coupling(2, tied=True), coupling(32, tied=True)
    assert peak_saved_numbers(deep) == peak_saved_numbers(shallow)
    assert peak_saved_numbers(lambda x: by_definition(deep, x)) > 10 * peak_saved_numbers(deep)


def test_verlet_is_symplectic():
    network = HamiltonianResNet(4, 8, 5).double()
    jacobian = torch.autograd.functional.jacobian(network, torch.randn(1, 4).double()).reshape(4, 4)
    form = torch.kron(torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(2)).double()
    torch.testing.assert_close(jacobian.T @ form @ jacobian, form)


def test_verlet_has_order_two_on_the_harmonic_oscillator():
    errors = []
    for depth in (8, 16):
        network = HamiltonianResNet(2, 1, depth, activation="identity", tied=True)
        for energy in (*network.f, *network.g):
            nn.init.ones_(energy.kernel)
        one = torch.tensor(1.0)
        errors.append(
            (network(torch.tensor([[1.0, 0]])) - torch.stack([one.cos(), -one.sin()])).norm().item()
        )
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.02)


def test_refusals():
    with pytest.raises(ModelError, match="cannot be 3"):
        HamiltonianResNet(3, 4, 2)
    with pytest.raises(ModelError, match="halves"):
        coupling(1)(torch.zeros(4, 1))
    with pytest.raises(ModelError, match="shape of its state"):
        ReversibleResNet(MLP([2, 1]), MLP([2, 2]))(torch.zeros(3, 4))
