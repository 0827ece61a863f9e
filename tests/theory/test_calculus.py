import pytest
import torch
from torch.testing import assert_close

from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.theory import compose, identity, linear_combination, pad, parallel, sparse_compose

CARRIERS = ["relu", {"name": "leaky_relu", "slope": 0.2}, "softplus", "silu", "gelu"]
EXACT = {"atol": 1e-12, "rtol": 0}


@pytest.fixture(params=range(12))
def seed(request):
    torch.manual_seed(request.param)


def draw(low=1, high=5):
    return int(torch.randint(low, high + 1, ()))


def network(inputs, outputs, depth=None, activation="relu"):
    """Of random sizes, and dense or with half of its weights zero."""
    made = MLP([inputs, *(draw() for _ in range((depth or draw()) - 1)), outputs], activation).double()
    if draw(0, 1):
        for weight in made.parameters():
            weight.data *= torch.rand_like(weight) < 0.5
    return made


def points(size):
    return 5 * torch.randn(20, size, dtype=torch.float64)


def test_composition(seed):
    middle, x = draw(), points(3)
    outer, inner = network(middle, 2, activation="tanh"), network(3, middle)
    both = compose(outer, inner)
    assert_close(both(x), outer(inner(x)), **EXACT)
    assert both.depth == outer.depth + inner.depth - 1


def test_sparse_composition(seed):
    middle, x = draw(), points(3)
    outer, inner = network(middle, 2), network(3, middle)
    both = sparse_compose(outer, inner)
    assert_close(both(x), outer(inner(x)), **EXACT)
    assert both.depth == outer.depth + inner.depth
    assert both.connectivity <= 2 * outer.connectivity + 2 * inner.connectivity


@pytest.mark.parametrize("activation", CARRIERS)
@pytest.mark.parametrize("depth", [2, 3, 7])
def test_identity(activation, depth):
    made, x = identity(3, depth, activation, torch.float64), torch.linspace(-50, 50, 300).double().view(-1, 3)
    assert_close(made(x), x, **EXACT)
    assert made.depth == depth
    assert activation != "relu" or made.connectivity == 2 * 3 * depth


def test_padding(seed):
    outputs, x = draw(), points(3)
    short = network(3, outputs)
    depth = short.depth + draw(0, 3)
    padded = pad(short, depth)
    assert_close(padded(x), short(x), **EXACT)
    assert padded.depth == depth
    assert padded.connectivity <= short.connectivity + outputs * (short.width + 2 * (depth - short.depth))


def test_padding_meets_its_bound_on_a_dense_network_and_works_with_softplus():
    dense = MLP([4, 4, 4], "relu")
    assert pad(dense, 3).connectivity == dense.connectivity + 4 * 4 + 2 * 4
    smooth, x = MLP([3, 4, 2], "softplus").double(), points(3)
    assert_close(pad(smooth, 5)(x), smooth(x), **EXACT)


@pytest.mark.parametrize("shared", [True, False])
def test_parallel_networks_and_linear_combinations(seed, shared):
    depth = draw()
    parts = [network(3, 2, depth) for _ in range(3)]
    x = points(3 if shared else 9)
    f, g, h = (part(own) for part, own in zip(parts, [x] * 3 if shared else x.split(3, 1), strict=True))
    stacked = parallel(parts, shared_input=shared)
    summed = linear_combination(parts, [2, -0.1, 0], shared_input=shared)
    assert_close(stacked(x), torch.cat([f, g, h], 1), **EXACT)
    assert_close(summed(x), 2 * f - 0.1 * g, **EXACT)
    assert stacked.depth == summed.depth == depth
    assert summed.connectivity <= stacked.connectivity == sum(part.connectivity for part in parts)


def test_a_result_is_trainable_and_shares_nothing_with_its_parts():
    inner = MLP([2, 3, 2], "relu")
    both = compose(MLP([2, 3, 1], "relu").double(), inner)
    both(torch.ones(1, 2).double()).backward()
    assert all(weight.grad is not None for weight in both.parameters())
    assert all(weight.grad is None for weight in inner.parameters())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: identity(2, 3, "tanh"), "No exact identity can be built from tanh"),
        (lambda: identity(2, 3, {"name": "leaky_relu", "slope": -1}), "No exact identity"),
        (lambda: identity(0), "positive size"),
        (lambda: pad(MLP([2, 3, 1], "tanh"), 4), "No exact identity"),
        (lambda: pad(MLP([2, 3, 1]), 1), "as shallow as 1"),
        (lambda: compose(MLP([3, 1]), MLP([1, 2])), "2 outputs, but the outer one takes 3"),
        (lambda: sparse_compose(MLP([3, 1]), MLP([1, 2])), "2 outputs, but the outer one takes 3"),
        (lambda: compose(MLP([2, 1]), MLP([1, 2], output_activation="relu")), "output activation"),
        (lambda: compose(torch.nn.Linear(1, 1)), "not a Linear"),
        (lambda: parallel([]), "at least one"),
        (lambda: parallel([MLP([1, 1]), MLP([1, 2, 1])]), r"pad\(network, 2\)"),
        (lambda: parallel([MLP([1, 1]), MLP([2, 1])]), "cannot share"),
        (lambda: parallel([MLP([1, 2, 1], "relu"), MLP([1, 2, 1], "tanh")]), "relu, tanh"),
        (lambda: linear_combination([MLP([1, 1]), MLP([1, 2])], [1, 1]), "cannot be added"),
        (lambda: linear_combination([MLP([1, 1])], [1, 1]), "as many coefficients"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()
