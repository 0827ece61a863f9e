from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from torch import nn

from nnode.errors import ModelError
from nnode.nn import MLP, ODEBlock, ResNet
from nnode.ode import tally

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def points(*shape):
    return torch.randn(shape, dtype=torch.float64)


def value_and_gradients(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])]


def reference(field, x):
    """SciPy's flow of field(t, x), with the whole batch as one system."""

    def flat(t, y):
        with torch.no_grad():
            return field(torch.tensor(t, dtype=x.dtype), torch.tensor(y).view_as(x)).flatten().numpy()

    solution = solve_ivp(flat, (0, 1), x.flatten().numpy(), "DOP853", rtol=1e-11, atol=1e-12)
    return torch.tensor(solution.y[:, -1]).view_as(x)


def test_an_euler_block_adds_its_field():
    fields, x = [MLP([2, 4, 2]) for _ in range(2)], torch.randn(3, 2)
    middle = x + fields[0](x)
    torch.testing.assert_close(ResNet(fields, duration=2)(x), middle + fields[1](middle))


@pytest.mark.parametrize(("executor", "used"), [("torch", "torch"), ("auto", "fused")])
@pytest.mark.parametrize("method", ["euler", "midpoint", "rk4"])
@pytest.mark.parametrize(("depth", "timed", "augment"), [(1, False, 0), (7, True, 0), (40, True, 2)])
def test_a_tied_resnet_is_the_ode_block_of_its_scheme(executor, used, method, depth, timed, augment):
    field, x = MLP([3 + augment + timed, 8, 3 + augment]).double(), points(5, 3)
    shared = {"method": method, "duration": 1.3, "time_dependent": timed, "augment": augment}
    with tally() as counts:
        solved = value_and_gradients(ODEBlock(field, steps=depth, executor=executor, **shared), x)
    assert set(counts.executors) == {used}
    stepped = value_and_gradients(ResNet(field, depth, **shared), x)
    torch.testing.assert_close(solved, stepped, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("fields", [1, 3])
def test_each_converts_to_the_other_and_shares_its_weights(fields):
    network = ResNet([MLP([4, 8, 3]) for _ in range(fields)], 6, method="midpoint", time_dependent=True)
    block, x = network.double().to_ode(), points(4, 3)
    back = block.to_resnet()
    assert (back.depth, back.method) == (6, "midpoint")
    assert set(network.parameters()) == set(block.parameters()) == set(back.parameters())
    expected = value_and_gradients(network, x)
    for converted in (block, back):
        torch.testing.assert_close(value_and_gradients(converted, x), expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_the_error_against_the_flow_falls_at_the_order_of_the_scheme(method, order):
    block, x = ODEBlock(MLP([3, 8, 2]), time_dependent=True).double(), points(4, 2)
    flow = reference(lambda t, y: block.velocity(t.item(), y), x)
    coarse, fine = ((block.to_resnet(depth, method)(x) - flow).norm().item() for depth in (8, 16))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.1)


def test_refining_per_layer_weights_halves_the_distance_to_their_flow():
    network, x = ResNet([MLP([2, 8, 2]) for _ in range(4)]).double(), points(4, 2)
    flow, refined = network.to_ode("tsit5", **TIGHT)(x), network.refine()
    assert (refined.depth, len(refined.fields)) == (8, 8)
    assert not set(refined.parameters()) & set(network.parameters())
    assert ((network(x) - flow).norm() / (refined(x) - flow).norm()).item() == pytest.approx(2, rel=0.1)
    torch.testing.assert_close(network.velocity(0.5, x), network.fields[2](x))


def test_a_trajectory_follows_the_matrix_exponential_through_two_fields():
    first, second = matrices = points(2, 3, 3)
    block = ODEBlock([MLP.from_weights([a], [torch.zeros(3)]) for a in matrices], duration=2, **TIGHT)
    times, x = [0, 0.3, 0.3, 1, 1.5, 2], points(4, 3)
    maps = [expm(max(t - 1, 0) * second.numpy()) @ expm(min(t, 1) * first.numpy()) for t in times]
    torch.testing.assert_close(block.trajectory(x, times), x @ torch.tensor(np.array(maps)).mT)


def test_a_resnet_trajectory_runs_from_its_padded_input_to_its_output():
    network, x = ResNet(MLP([3, 4, 3]), 5, augment=1), torch.randn(4, 2)
    states = network.trajectory(x)
    assert states.shape == (6, 4, 3)
    torch.testing.assert_close((states[0], states[-1]), (nn.functional.pad(x, (0, 1)), network(x)))


def test_images_get_time_and_zeros_as_channels():
    network = ResNet(nn.Conv2d(4, 3, 3, padding=1), 2, time_dependent=True, augment=1).double()
    x = points(2, 2, 4, 5)
    assert network(x).shape == (2, 3, 4, 5)
    torch.testing.assert_close(network.to_ode()(x), network(x))


class Written(nn.Module):
    """A field as users write one."""

    def __init__(self, formula):
        super().__init__()
        self.linear, self.formula = nn.Linear(2, 2).double(), formula

    def forward(self, t, x):
        return self.formula(t, self.linear(x).tanh())


FORMULAS = {
    "any t": lambda t, v: v * t.cos(),
    "t in Python": lambda t, v: v * float(np.cos(float(t))),
    "a branch on t": lambda t, v: v if t < 2 else -v,
    "t in one column": lambda t, v: torch.stack([v[:, 0] * t, v[:, 1]], 1),
    "the first t": lambda t, v: v * t.flatten()[0],
    "the mean row": lambda t, v: t * v - 2 * v.mean(0),
    "the reversed rows": lambda t, v: v.flip(0),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_field_may_mix_rows_or_need_a_scalar_time(name):
    field, x = Written(FORMULAS[name]), 2 * points(5, 2)
    block = ODEBlock(field, **TIGHT)
    solved = value_and_gradients(block, x)
    torch.testing.assert_close(solved[0], reference(field, x), rtol=1e-8, atol=1e-8)
    torch.testing.assert_close(solved, value_and_gradients(block.to_resnet(30, "rk4"), x), rtol=0, atol=1e-6)


def test_a_row_of_a_written_field_does_not_depend_on_its_batch():
    block, x = ODEBlock(Written(lambda t, v: 9 * v * t.cos()), rtol=1e-2, atol=1e-2), 3 * points(6, 2)
    torch.testing.assert_close(block(x), torch.stack([block(row) for row in x]), rtol=1e-12, atol=1e-12)


def test_mixing_is_seen_when_it_begins_later():
    gain, x = torch.zeros(()), 2 * points(4, 2)
    field = Written(lambda t, v: 3 * v + gain * v.mean(0))
    block = ODEBlock(field, **TIGHT)
    block(x)
    gain += 4
    torch.testing.assert_close(block(x), reference(field, x), rtol=1e-8, atol=1e-8)


def test_batch_norm_shares_a_step_in_training_and_keeps_clean_statistics():
    field = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()
    block, x = ODEBlock(field, time_dependent=True, **TIGHT), points(6, 2)
    for training in (True, False):
        twin = deepcopy(block.train(training))
        expected = reference(lambda t, y, twin=twin: twin.velocity(t.item(), y), x)
        torch.testing.assert_close(block(x), expected, rtol=1e-7, atol=1e-7)


def test_trying_a_field_draws_no_random_numbers():
    field, x = Written(lambda t, v: v + torch.rand(1)), points(4, 2)
    torch.manual_seed(1)
    y = ResNet(field, 1)(x)
    torch.manual_seed(1)
    torch.testing.assert_close(y, x + field(0, x))


@pytest.mark.parametrize("augment", [0, 1])
def test_only_an_augmented_flow_maps_x_to_minus_x(augment):
    block = ODEBlock(MLP([1 + augment, 16, 1 + augment]), augment=augment, method="rk4", steps=4)
    optimizer, x = torch.optim.Adam(block.parameters(), 0.05), torch.tensor([[-1.0], [1.0]])
    for _ in range(150):
        optimizer.zero_grad()
        (block(x)[:, :1] + x).square().mean().backward()
        optimizer.step()
    error = (block(x)[:, :1] + x).square().mean()
    assert error < 1e-3 if augment else error > 0.99


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ODEBlock(MLP([2, 4, 3])), "as many inputs as outputs"),
        (lambda: ODEBlock(MLP([3, 4, 2])), "pass time_dependent=True"),
        (lambda: ResNet(MLP([2, 2]), time_dependent=True), "one input more"),
        (lambda: ODEBlock(Written(None), time_dependent=False), r"takes \(t, x\)"),
        (lambda: ODEBlock(torch.tanh), "torch module"),
        (lambda: ResNet([]), "one or more"),
        (lambda: ResNet(MLP([2, 2]), 0), "positive number"),
        (lambda: ResNet(MLP([2, 2]), 2.5), "positive number"),
        (lambda: ResNet([MLP([2, 2])] * 2, 3), "multiple of its 2 fields"),
        (lambda: ResNet(MLP([2, 2]), method="dopri5"), "fixed-step"),
        (lambda: ODEBlock(MLP([2, 2]), method="dopri"), "Did you mean dopri5"),
        (lambda: ODEBlock(MLP([2, 2]), rtoll=1), "Did you mean rtol"),
        (lambda: ODEBlock(MLP([2, 2]), duration=0), "duration > 0"),
        (lambda: ODEBlock(MLP([2, 2]), augment=-1), "augment ≥ 0"),
        (lambda: ODEBlock(MLP([2, 2])).to_resnet(), "give the ResNet a depth"),
        (lambda: ODEBlock(MLP([2, 2])).trajectory(torch.ones(1, 2), [0.5, 0.2]), "must increase"),
        (lambda: ODEBlock(MLP([2, 2])).trajectory(torch.ones(1, 2), [0, 2]), r"within \[0, 1\]"),
        (lambda: ODEBlock(MLP([2, 2]), augment=1)(torch.ones(4, 2)), r"takes \[..., 2\], not \[4, 3\]"),
        (lambda: ODEBlock(nn.Linear(2, 1))(torch.ones(4, 2)), "shape of its state"),
        (lambda: ResNet(nn.Linear(2, 1))(torch.ones(4, 2)), "shape of its state"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()
