import copy
import random

import pytest
import torch
from torch import nn

from nnode import Trainer
from nnode.errors import ModelError
from nnode.nn import MLP, Highway, ODEBlock, ResNet


class Scaled(nn.Module):
    """A linear map with a gain, which each kind keeps in another way."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.gain = kind, nn.Linear(3, 2), 1.0
        self.register_buffer("table", torch.tensor([0.5, 2.0]))

    def forward(self, x):
        gain = {
            "attribute": lambda: self.gain,
            "buffer": lambda: self.table[1],
            "derived": lambda: self.linear.bias.exp(),
            "detached": lambda: self.linear.bias.detach() + 1,
            "random": random.random,
            "mixing": lambda: x.mean(),
            "branch": lambda: 2 if x[0, 0] > 0 else 1,
            "branch on a weight": lambda: 2 if self.linear.bias[0] > 0.1 else 1,
        }[self.kind]()
        return self.linear(x) * gain


def around(module):
    return nn.Sequential(nn.Linear(3, 4), module, nn.Linear(4, 2))


def both(model, loss="mse", **settings):
    """The executor that `auto` chose, after checking that it ends on the weights of torch's."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(37, 3, generator=generator)
    y = (x[:, 0] > 0).long() if loss == "cross_entropy" else x[:, :2].sin()
    ends = []
    for executor in ("torch", "auto"):
        random.seed(0)
        twin = copy.deepcopy(model)
        options = {"steps": 12, "batch_size": 20, "optimizer": "sgd", "lr": 0.1, "progress": False} | settings
        record = Trainer(executor=executor, **options).fit(twin, (x, y), loss)
        ends.append((twin.state_dict(), [entry["train/loss"] for entry in record.history]))
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)
    return record.executor


@pytest.mark.parametrize(
    "make",
    [
        lambda: MLP([3, 20, 17, 2], "silu"),
        lambda: around(ResNet(MLP([5, 8, 4]), 3, method="rk4", time_dependent=True)),
        lambda: around(Highway([MLP([4, 4])], [MLP([4, 4])], 2)),
        lambda: around(nn.LayerNorm(4)),
        lambda: around(nn.Linear(4, 4).requires_grad_(False)),
        lambda: around(nn.ReLU(inplace=True)),
        *(lambda kind=kind: Scaled(kind) for kind in ("buffer", "derived", "detached")),
    ],
)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_fused_network_trains_as_on_torch(make, optimizer):
    assert both(make(), optimizer=optimizer, lr=0.1 if optimizer == "sgd" else 0.003) == "fused"


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adam", "weight_decay": 0.1, "clip": 0.2},
        {"optimizer": "adamw", "weight_decay": 0.5, "average": 0.9},
        {"optimizer": "adam", "sampling": "replacement", "batch_size": 50},
        {"optimizer": "adam", "batch_size": "all", "schedule": "linear", "warmup": 0.2},
    ],
)
def test_many_compiled_steps_at_once_equal_torchs_adam(settings, monkeypatch):
    monkeypatch.setattr("nnode.training.loop.LOG_ENTRIES", 1)
    assert both(MLP([3, 9, 2], "tanh"), steps=150, lr=0.003, **settings) == "fused"


def test_a_compiled_step_that_overflows_is_skipped_as_on_torch():
    x, ends = torch.linspace(-1, 1, 40)[:, None], []
    y = x.where(x < 1, 1e30)  # its square overflows
    for executor in ("torch", "auto"):
        torch.manual_seed(0)
        model = MLP([1, 5, 1], "tanh")
        trainer = Trainer(steps=400, batch_size=1, executor=executor, progress=False)
        ends.append((trainer.fit(model, (x, y)).skipped, model.state_dict()))
    assert ends[0][0] == ends[1][0] == 10
    torch.testing.assert_close(ends[0][1], ends[1][1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("loss", ["quadratic", "huber", "cross_entropy", lambda p, t: (p - t).std()])
def test_any_loss_follows_a_fused_network(loss):
    assert both(MLP([3, 8, 2]), loss) == "fused"


@pytest.mark.parametrize("batch_size", [1, 2, 3, "all"])
def test_any_batch_size_fuses(batch_size):
    assert both(MLP([3, 8, 2]), batch_size=batch_size) == "fused"


@pytest.mark.parametrize(
    "make",
    [
        lambda: around(nn.Dropout(0.3)),
        lambda: around(nn.BatchNorm1d(4)),
        lambda: around(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
        *(lambda kind=kind: Scaled(kind) for kind in ("random", "mixing", "branch", "branch on a weight")),
    ],
)
def test_what_cannot_be_recorded_stays_on_torch_with_the_same_result(make):
    assert both(make()) == "torch"


def test_a_loss_may_write_into_the_prediction():
    assert both(MLP([3, 8, 2]), lambda prediction, y: prediction.sub_(y).abs().mean()) == "fused"


def test_weights_that_a_gradient_hook_prunes_stay_zero():
    layer, x = nn.Linear(3, 1), torch.randn(64, 3)
    nn.init.zeros_(layer.weight)
    layer.weight.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 1]))
    Trainer(steps=30, progress=False).fit(layer, (x, x.sum(1, keepdim=True)), "mse")
    assert (layer.weight != 0).tolist() == [[True, False, True]]


def trained(make_loss):
    """The weights after the same training on each executor, with a loss that is made for the model."""
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    for executor in ("auto", "torch"):
        torch.manual_seed(0)
        model = Scaled("attribute")
        Trainer(steps=30, progress=False, executor=executor).fit(model, (x, x[:, :2].sin()), make_loss(model))
        yield model.state_dict()


def annealing(model):
    def loss(prediction, y):
        model.calls = getattr(model, "calls", 0) + 1
        model.gain = 1.0 if model.calls < 12 else 3.0
        return (prediction - y).square().mean()

    return loss


def with_a_gradient_penalty(model):
    def loss(prediction, y):
        error = (prediction - y).square().mean()
        if not error.requires_grad:
            return error
        return error + torch.autograd.grad(error, model.linear.weight, create_graph=True)[0].square().sum()

    return loss


def with_an_activation_penalty(model):
    kept = {}
    keep = kept.__setitem__
    model.linear.register_forward_hook(lambda module, inputs, output: keep("hidden", output))
    return lambda prediction, y: (prediction - y).square().mean() + kept["hidden"].abs().mean()


@pytest.mark.parametrize("make_loss", [annealing, with_a_gradient_penalty, with_an_activation_penalty])
def test_a_loss_may_reach_into_the_model(make_loss):
    torch.testing.assert_close(*trained(make_loss))


def test_freezing_a_layer_in_a_callback_is_refused():
    model = MLP([3, 8, 2])
    with pytest.raises(ModelError, match="requires_grad"):
        both(model, callbacks=lambda progress: next(progress.model.parameters()).requires_grad_(False))


def test_a_model_with_a_solve_leaves_fusing_to_the_solver():
    both(around(ODEBlock(MLP([4, 4]), method="rk4")))


def test_a_callback_may_change_a_fused_network():
    def anneal(progress):
        progress.model.gain *= 0.9
        progress.model.table.mul_(0.9)

    assert both(Scaled("attribute"), callbacks=anneal) == both(Scaled("buffer"), callbacks=anneal) == "fused"


def replace_data(progress):
    for weight in progress.model.parameters():
        weight.data = weight.data.clone()


@pytest.mark.parametrize("executor", ["torch", "auto"])
@pytest.mark.parametrize("callback", [lambda progress: progress.model.zero_grad(), replace_data])
def test_a_callback_that_resets_gradients_or_data_does_not_stop_training(callback, executor):
    x, ends = torch.linspace(-1, 1, 40)[:, None], []
    for callbacks in ([], [callback]):
        torch.manual_seed(0)
        model = MLP([1, 5, 1], "tanh")
        Trainer(steps=30, executor=executor, callbacks=callbacks, progress=False).fit(model, (x, x.sin()))
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends)


def test_a_callback_that_replaces_a_weight_is_refused():
    def replace(progress):
        progress.model.bias = nn.Parameter(torch.zeros(1))

    with pytest.raises(ModelError, match="replaced a weight"):
        Trainer(steps=5, callbacks=[replace], progress=False).fit(nn.Linear(1, 1), (torch.ones(4, 1),) * 2)
