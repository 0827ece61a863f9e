import pytest
import torch
from torch.testing import assert_close

from nnode import Trainer
from nnode.config.activations import ACTIVATIONS
from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.nn.losses import get_loss
from nnode.theory import backpropagate, measure_convergence


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("batch", [(), (7,)])
def test_the_recursion_equals_autograd(name, batch):
    torch.manual_seed(0)
    network = MLP([3, 5, 4, 2], [name, "tanh"], output_activation=name).double()
    x, y = 2 * torch.randn(*batch, 3).double(), torch.randn(*batch, 2).double()
    z = []
    for layer in network.layers:
        layer.register_forward_hook(lambda _, __, output: z.append(output))
    output = network(x)
    total, samples = (y - output).square().sum() / 2, x.numel() // 3

    found = backpropagate(network, x, y)
    assert_close(found.loss, total / samples)
    assert_close(found.z, list(torch.atleast_2d(z)))
    assert_close(found.a[-1], torch.atleast_2d(output))
    assert_close(found.delta, torch.atleast_2d(torch.autograd.grad(total, z, retain_graph=True)))
    expected = torch.autograd.grad(total / samples, network.weights + network.biases)
    assert_close(found.weight_gradients + found.bias_gradients, expected)


def test_mismatched_data_is_refused():
    with pytest.raises(ModelError, match=r"y of shape \[samples, 1\]"):
        backpropagate(MLP([3, 1]), torch.zeros(5, 3), torch.zeros(4))


def test_the_trainers_textbook_sgd_follows_the_recursion():
    torch.manual_seed(0)
    network, x, y = MLP([3, 4, 2], "sigmoid").double(), torch.randn(5, 3).double(), torch.randn(5, 2).double()
    by_hand, seen = MLP.from_weights(network.weights, network.biases, "sigmoid"), []

    def quadratic(output, target):
        seen.append(int((y == target).all(1).int().argmax()))
        return get_loss("quadratic")(output, target)

    textbook = {"optimizer": "sgd", "batch_size": 1, "sampling": "replacement", "schedule": "constant"}
    Trainer(steps=20, lr=0.3, progress=False, **textbook).fit(network, (x, y), loss=quadratic)
    seen = seen[:20]  # The trainer then checks the last weights once more.
    assert len({seen.count(row) for row in range(5)}) > 1
    for row in seen:
        step = backpropagate(by_hand, x[row], y[row])
        for weight, gradient in zip(
            by_hand.weights + by_hand.biases, step.weight_gradients + step.bias_gradients, strict=True
        ):
            weight.data -= 0.3 * gradient
    assert_close(list(network.parameters()), list(by_hand.parameters()))


def noisy_plane(seed=0):
    torch.manual_seed(seed)
    x = torch.randn(100, 3) * torch.tensor([1.0, 0.7, 1.2])
    return x, x.sum(1) + 0.5 * torch.randn(100)


@pytest.mark.parametrize("seed", range(2))
def test_the_three_rates(seed):
    found = measure_convergence(*noisy_plane(seed))
    assert found.linear_rate == pytest.approx(found.predicted_linear_rate, abs=1e-6)
    assert found.plateau_ratio == pytest.approx(2, abs=0.2)
    assert found.decay_exponent == pytest.approx(-1, abs=0.2)
    assert [line.get_label() for line in found.plot().axes[0].lines] == list(found.gaps)


def test_the_measured_descent_is_that_of_backpropagation():
    x, y = noisy_plane()
    found = measure_convergence(x, y, steps=20, runs=1)
    weight, bias, losses = torch.zeros(1, 3).double(), torch.zeros(1).double(), []
    for _ in range(20):
        step = backpropagate(MLP.from_weights([weight], [bias]), x, y)
        weight, bias = weight - found.lr * step.weight_gradients[0], bias - found.lr * step.bias_gradients[0]
        losses.append(step.loss)
    assert_close(torch.stack(losses).diff(), torch.from_numpy(found.gaps["gradient descent"]).diff())


def test_problems_without_the_rates_are_refused():
    x, y = noisy_plane()
    with pytest.raises(ModelError, match="not strongly convex"):
        measure_convergence(x[:, [0, 0]], y)
    with pytest.raises(ModelError, match="never stalls"):
        measure_convergence(x, x[:, 0])
    with pytest.raises(ModelError, match="lr must lie"):
        measure_convergence(x, y, lr=5)
    with pytest.raises(ModelError, match="Standardised"):
        measure_convergence(x * torch.tensor([1e3, 1, 1]), y)
