import pytest
import torch

from nnode.errors import ModelError
from nnode.nn import MLP, Recurrent


def test_affine_maps_alternate_with_activations():
    weights = [torch.tensor([[1.0, -1.0], [0.0, 2.0], [0.0, 0.0]]), torch.tensor([[1.0, 3.0, 0.0]])]
    network = MLP.from_weights(weights, [torch.tensor([0.0, -1.0, 0.0]), torch.tensor([-5.0])], "relu")
    # The hidden layer is (−1, 3, 0) before ReLU, and the last map has no activation.
    assert network(torch.tensor([[1.0, 2.0], [0.0, 0.0]])).tolist() == [[4.0], [-5.0]]
    assert (network.depth, network.width, network.connectivity) == (2, 3, 7)


def test_width_counts_input_and_output():
    assert (MLP([9, 2, 1]).width, MLP([1, 2, 7]).width, MLP([8, 64]).depth) == (9, 7, 1)


def test_each_layer_may_have_its_own_activation():
    network, x = MLP([2, 3, 4, 1], ["relu", {"name": "sine", "frequency": 2}], "sigmoid"), torch.randn(5, 2)
    first, second, last = network.layers
    torch.testing.assert_close(network(x), last((2 * second(first(x).relu())).sin()).sigmoid())


def test_from_weights_copies_and_leaves_the_random_stream_alone():
    weight, state = torch.ones(1, 1, dtype=torch.float64), torch.get_rng_state()
    network = MLP.from_weights([weight], [torch.zeros(1)])
    weight += 1
    assert network(torch.ones(1, dtype=torch.float64)).item() == 1
    assert torch.equal(state, torch.get_rng_state())


def test_the_recurrent_network_follows_its_recurrence():
    network, window = Recurrent(2, 3, 1, "rnn"), torch.randn(4, 5, 2)
    cell, h = network.cell, torch.zeros(4, 3)
    for u in window.unbind(1):
        h = (h @ cell.weight_hh_l0.T + u @ cell.weight_ih_l0.T + cell.bias_hh_l0 + cell.bias_ih_l0).tanh()
    torch.testing.assert_close(network(window), network.readout(h))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MLP([3]), "two or more"),
        (lambda: MLP(3), "a list"),
        (lambda: MLP([3, 0, 1]), "positive"),
        (lambda: MLP([3, 2.5]), "positive"),
        (lambda: MLP([3, 4, 1], ["relu", "tanh"]), "2 activations were given for 1 hidden"),
        (lambda: MLP([3, 1], "rleu"), "Did you mean relu"),
        (lambda: MLP([3, 4, 1])(torch.zeros(5, 2)), r"takes \[..., 3\], not \[5, 2\]"),
        (lambda: MLP.from_weights([torch.ones(2, 1)] * 2, [torch.ones(2)] * 2), "map 1 receives 2 values"),
        (lambda: MLP.from_weights([torch.ones(2, 1)], []), "as many biases"),
        (lambda: Recurrent(1, 2, 1, "lstm"), "recurrent cell"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ModelError, match=message):
        build()
