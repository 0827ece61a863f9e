import random

import pytest
import torch
from torch.testing import assert_close

from nnode.config.activations import ACTIVATIONS
from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.theory import add_dead_unit, canonical_form, duplicate_unit, equivalent, negate, permute, rescale

SCALABLE = ("relu", "leaky_relu", "relu3", "heaviside", "identity")
MIRRORED = ("tanh", "sigmoid", "sine", "piecewise_linear", "gaussian", "identity")


def disguised(network, name, rng):
    """The network after a dozen random symmetries."""
    for _ in range(12):
        layer = rng.randrange(network.depth - 1)
        size = network.sizes[layer + 1]
        unit = rng.randrange(size)
        moves = [
            (permute, rng.sample(range(size), size)),
            (duplicate_unit, unit, rng.uniform(-1, 2)),
            (add_dead_unit,),
            *[(rescale, unit, 10 ** rng.uniform(-2, 2))] * 2 * (name in SCALABLE),
            *[(negate, unit)] * 2 * (name in MIRRORED),
        ]
        move, *arguments = rng.choice(moves)
        network = move(network, layer, *arguments)
    return network


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "close", "seed"), [(torch.float64, 1e-10, 0), (torch.float32, 1e-4, 1)])
def test_symmetries_keep_the_function_and_the_canonical_form(name, dtype, close, seed):
    torch.manual_seed(seed)
    activation = {"name": name, "c": 0.3} if name == "gaussian" else name
    network, x = MLP([3, 5, 4, 4, 2], activation).to(dtype), torch.randn(50, 3, dtype=dtype)
    other = disguised(network, name, random.Random(seed))
    canonical = canonical_form(network)
    for same in (other, canonical):
        assert_close(same(x), network(x), atol=close, rtol=close)
    for same in (other, canonical):
        assert_close(canonical_form(same).state_dict(), canonical.state_dict(), atol=close, rtol=close)
    assert equivalent(network, other)
    other.biases[-1].data[0] += 1e-2
    assert not equivalent(network, other)


def tensors(*lists):
    return [torch.tensor(values) for values in lists]


def test_cancelling_units_vanish_with_all_that_fed_them():
    weights = tensors([[1.0], [2.0]], [[1.0, 3.0], [2.0, 6.0]], [[2.0, -1.0]])
    canonical = canonical_form(MLP.from_weights(weights, tensors([0.0, 1.0], [1.0, 2.0], [7.0])))
    assert (canonical.sizes, canonical.connectivity) == ([1, 1, 1, 1], 1)
    assert canonical(torch.tensor([5.0])).item() == 7


def test_a_constant_unit_moves_into_the_next_bias():
    network = MLP.from_weights(tensors([[0.0], [1.0]], [[2.0, 1.0]]), tensors([3.0, 0.0], [1.0]))
    assert equivalent(network, MLP.from_weights(tensors([[1.0]], [[1.0]]), tensors([0.0], [7.0])))


def test_units_that_differ_on_an_input_of_large_scale_are_not_merged():
    network = MLP.from_weights(tensors([[1.0, 1e-7], [1.0, 2e-7]], [[1.0, -1.0]]), tensors([0.0, 0.0], [0.0]))
    x = torch.tensor([[0.0, 1e7]])
    assert_close(canonical_form(network)(x), network(x))


def test_unrelated_networks_are_not_equivalent():
    torch.manual_seed(0)
    network = MLP([2, 4, 1], "tanh")
    assert not equivalent(network, MLP([2, 4, 1], "tanh"))
    assert not equivalent(network, MLP([2, 5, 1], "tanh"))
    assert not equivalent(network, MLP.from_weights(network.weights, network.biases, "sine"))


def test_wide_networks_are_recognised():
    torch.manual_seed(0)
    network = MLP([2, 1000, 30, 1], "relu")
    assert equivalent(network, permute(rescale(network, 0, 5, 3.7), 0, torch.randperm(1000)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rescale(MLP([1, 2, 1], "tanh"), 0, 0, 2), "changes the function"),
        (lambda: rescale(MLP([1, 2, 1], "relu"), 0, 0, -1), "positive"),
        (lambda: negate(MLP([1, 2, 1], "relu"), 0, 0), "changes the function"),
        (lambda: negate(MLP([1, 2, 1]), 1, 0), "no hidden layer 1"),
        (lambda: duplicate_unit(MLP([1, 2, 1]), 0, 2), "no unit 2"),
        (lambda: permute(MLP([1, 2, 1]), 0, [0, 0]), "once"),
        (lambda: canonical_form(MLP.from_weights(tensors([[torch.nan]]), tensors([0.0]))), "NaN"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()
