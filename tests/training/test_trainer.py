import copy
import logging

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nnode import Trainer
from nnode.errors import ConfigError, DataError, ModelError, SolverError, TrainingError
from nnode.nn import MLP, ODEBlock


@pytest.fixture
def problem():
    torch.manual_seed(0)
    x = torch.randn(96, 2)
    return MLP([2, 16, 1]), x, x[:, :1] * x[:, 1:]


def error(model, x, y):
    return nn.functional.mse_loss(model(x), y).item()


@pytest.mark.parametrize("form", ["tensors", "arrays", "loader", "dataset", "flat target"])
def test_any_form_of_data_is_fitted(problem, form):
    model, x, y = problem
    data = {
        "tensors": (x, y),
        "arrays": (x.double().numpy(), y.numpy()),
        "loader": DataLoader(TensorDataset(x, y), 32, shuffle=True),
        "dataset": TensorDataset(x, y),
        "flat target": (x, y[:, 0]),
    }[form]
    record = Trainer(steps=300, lr=0.03, progress=False).fit(model, data)
    assert error(model, x, y) < 0.05 * y.var()
    assert record.steps == record.history[-1]["step"] == 300


def test_epochs_count_a_loaders_batches(problem):
    model, x, y = problem
    assert Trainer(epochs=2, progress=False).fit(model, DataLoader(TensorDataset(x, y), 10)).steps == 20


def test_a_seed_repeats_and_the_callers_random_state_is_kept(problem):
    model, x, y = problem
    model = nn.Sequential(nn.Dropout(0.2), model)
    twins, state = [copy.deepcopy(model) for _ in range(3)], torch.get_rng_state()
    for twin, seed in zip(twins, (1, 1, 2), strict=True):
        Trainer(steps=9, seed=seed, progress=False).fit(twin, (x, y))
    assert torch.equal(state, torch.get_rng_state())
    first, again, other = (error(twin.eval(), x, y) for twin in twins)
    assert first == again != other


def test_early_stopping_restores_the_best_weights(problem):
    model, x, _ = problem
    y, held = torch.randn(96, 1) + 1, (x, torch.ones(96, 1))
    record = Trainer(steps=5000, lr=0.03, patience=3, validate_every=10, progress=False).fit(
        model, (x, y), validation=held
    )
    losses = [entry["validation/loss"] for entry in record.history if "validation/loss" in entry]
    assert record.steps == 10 * (losses.index(min(losses)) + 1 + 3) < 5000
    assert error(model, *held) == pytest.approx(min(losses))


def test_frozen_and_shared_weights_stay_so_and_a_model_in_eval_mode_is_trained(problem):
    _, x, y = problem
    shared, frozen, norm = nn.Linear(2, 2), nn.Linear(2, 1).requires_grad_(False), nn.BatchNorm1d(2)
    model, before = nn.Sequential(shared, nn.Tanh(), shared, norm, frozen).eval(), frozen.weight.clone()
    Trainer(steps=20, weight_decay=0.1, progress=False).fit(model, (x, y))
    assert torch.equal(frozen.weight, before)
    assert (model[0].weight is model[2].weight, model.training, norm.num_batches_tracked) == (True, False, 20)
    assert shared.weight.untyped_storage().nbytes() == 16


class Flaky(nn.Module):
    def __init__(self, model, fails, failure):
        super().__init__()
        self.model, self.fails, self.failure, self.calls = model, fails, failure, 0

    def forward(self, x):
        self.calls += 1
        if not self.fails(self.calls):
            return self.model(x)
        if self.failure == "solve":
            raise SolverError("The solution of sample 3 grows without bound.")
        output = self.model(x)
        return output * torch.nan if self.failure == "loss" else output + (output - output.detach()).sqrt()


@pytest.mark.parametrize("failure", ["loss", "gradient", "solve"])
def test_a_few_failed_steps_are_skipped(problem, failure, caplog):
    model, x, y = problem
    record = Trainer(steps=300, lr=0.03, progress=False).fit(
        Flaky(model, (5, 6, 90).__contains__, failure), (x, y)
    )
    assert (record.skipped, "3 steps were skipped" in caplog.text) == (3, True)
    assert error(model, x, y) < 0.1 * y.var()


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("loss", "loss is not finite"), ("gradient", "gradient is not"), ("solve", "sample 3")],
)
def test_lasting_failure_stops_with_its_cause_and_the_best_weights(problem, failure, cause):
    model, x, y = problem
    flaky = Flaky(model, lambda call: call > 200, failure)
    with pytest.raises(TrainingError, match=cause):
        Trainer(steps=1000, lr=0.03, progress=False).fit(flaky, (x, y))
    assert flaky.calls < 220
    assert error(model, x, y) < 0.2 * y.var()


def test_a_run_that_never_improves_says_so(problem, caplog):
    model, x, y = problem
    with caplog.at_level(logging.WARNING):
        Trainer(steps=50, lr=0.05, progress=False).fit(model, (x, y + 5), validation=(x, y - 5))
    assert "initial weights" in caplog.text


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights(problem):
    model, x, y = problem
    seen = set()
    model.layers[0].register_forward_hook(lambda *call: seen.add(call[2].dtype))
    Trainer(steps=300, lr=0.03, mixed_precision=True, progress=False).fit(model, (x, y))
    assert (seen, model.weights[0].dtype) == ({torch.bfloat16}, torch.float32)
    assert error(model, x, y) < 0.05 * y.var()


def test_a_log_folder_and_a_callback_get_the_same_scalars(problem, tmp_path):
    model, x, y = problem
    seen = []
    Trainer(steps=30, log_dir=tmp_path, callbacks=seen.append, progress=False).fit(model, (x, y))
    logged = EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([entry.scalars["train/loss"] for entry in seen])


def test_mistakes_are_named(problem):
    model, x, y = problem
    with pytest.raises(ConfigError, match="Did you mean steps"):
        Trainer(step=3)
    with pytest.raises(DataError, match="same number of rows"):
        Trainer().fit(model, (x, y[1:]))
    with pytest.raises(ModelError, match="the target has"):
        Trainer().fit(model, (x, x))
    with pytest.raises(ModelError, match="no weights"):
        Trainer().fit(nn.Tanh(), (x, y))
    with pytest.raises(DataError, match="Row 7 of the targets"):
        Trainer().fit(model, (x, y.index_fill(0, torch.tensor(7), torch.nan)))


def test_a_stiff_field_is_named_with_its_setting_and_solves_are_logged(caplog):
    field = nn.Linear(2, 2)
    field.weight.data = torch.diag(torch.tensor([-900.0, -1.0]))
    x = torch.ones(2, 2)
    record = Trainer(steps=2, progress=False).fit(ODEBlock(field, method="dopri5"), (x, x))
    assert caplog.text.count("model.solver.method: stiff") == 1
    assert min(record.history[0][f"solver/{name}"] for name in ("evaluations", "backward_evaluations")) > 1000


def test_a_neural_ode_trains_under_mixed_precision(problem):
    _, x, y = problem
    model = nn.Sequential(MLP([2, 8]), ODEBlock(MLP([8, 8, 8])), MLP([8, 1]))
    twin, before = copy.deepcopy(model), error(model, x, y)
    record = Trainer(steps=30, lr=0.05, mixed_precision=True, progress=False).fit(model, (x, y))
    Trainer(steps=30, lr=0.05, progress=False).fit(twin, (x, y))
    assert (record.skipped, record.solver["rejected"] < 30) == (0, True)
    assert error(model, x, y) == pytest.approx(error(twin, x, y), rel=0.1)
    assert error(model, x, y) < 0.7 * before


@pytest.mark.parametrize("settings", [{}, {"executor": "torch"}, {"optimizer": "lbfgs"}], ids=str)
def test_a_loss_without_a_gradient_is_refused(settings):
    x, trainer = torch.randn(32, 2), Trainer(steps=5, progress=False, **settings)
    with pytest.raises(ModelError, match="The loss has no gradient"):
        trainer.fit(nn.Linear(2, 1), (x, x[:, :1]), lambda found, y: (found - y).square().mean().detach())


def test_a_later_batch_may_have_no_gradient():
    def masked(found, y):
        known = ~y.isnan()
        return (found - y)[known].square().mean() if known.any() else torch.zeros(())

    x, model = torch.ones(1, 1), nn.Linear(1, 1)
    batches = DataLoader(TensorDataset(x.expand(2, 1), torch.tensor([[3.0], [torch.nan]])))
    Trainer(steps=300, lr=0.1, progress=False).fit(model, batches, masked)
    assert model(x).item() == pytest.approx(3, abs=1e-2)


def test_adam_after_a_second_order_optimiser_gets_the_loaders_batches():
    sizes = []

    def loss(outputs, targets):
        sizes.append(len(targets))
        return (outputs - targets).square().mean()

    loader = DataLoader(TensorDataset(torch.randn(24, 2), torch.randn(24, 1)), batch_size=8)
    optimizers = [{"name": "lbfgs", "steps": 1}, {"name": "adam", "steps": 3}]
    Trainer(optimizer=optimizers, loss=loss, progress=False).fit(nn.Linear(2, 1), loader)
    assert (sizes[0], sizes[-3:]) == (24, [8, 8, 8])
