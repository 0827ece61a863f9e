import numpy as np
import pytest
import torch
from scipy import special

from nnode.errors import ModelError
from nnode.nn import LOSSES, get_loss

GUESS, TRUTH = np.random.default_rng(0).uniform(0.1, 3, (2, 6, 3))
ERROR = GUESS - TRUTH
P, Q = TRUTH / TRUTH.sum(1, keepdims=True), special.softmax(GUESS, 1)
DEFINITIONS = {
    "mse": (TRUTH, (ERROR**2).mean()),
    "sse": (TRUTH, (ERROR**2).sum()),
    "quadratic": (TRUTH, (ERROR**2).sum(1).mean() / 2),
    "mae": (TRUTH, np.abs(ERROR).mean()),
    "huber": (TRUTH, special.huber(1, ERROR).mean()),
    "sup": (TRUTH, np.abs(ERROR).max()),
    "log_mse": (TRUTH, (np.log(GUESS / TRUTH) ** 2).mean()),
    "cross_entropy": (P, -(P * np.log(Q)).sum(1).mean()),
    "kl": (P, special.rel_entr(P, Q).sum(1).mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_its_definition(name):
    target, expected = DEFINITIONS[name]
    assert get_loss(name)(torch.tensor(GUESS), torch.tensor(target)).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cross_entropy", "kl"])
def test_class_numbers_and_a_single_logit_mean_the_same_as_probabilities(name):
    loss, odds, classes = get_loss(name), torch.tensor(ERROR[:, :1]), torch.tensor([0, 1, 1, 0, 1, 0])
    both = torch.cat([torch.zeros_like(odds), odds], 1)
    expected = loss(both, torch.eye(2)[classes])
    torch.testing.assert_close([loss(both, classes), loss(odds, classes)], [expected] * 2)


def test_the_divergence_of_a_distribution_from_itself_is_zero():
    p = torch.tensor(P)
    assert abs(get_loss("kl")(p.log(), p)) < 1e-15
    assert abs(get_loss("kl")(p[:, 0].logit(), p[:, 0])) < 1e-15


def test_a_flat_target_is_not_broadcast_against_a_column():
    y = torch.arange(4.0)
    assert get_loss("mse")(y[:, None], y) == 0


def test_log_mse_pulls_a_negative_prediction_back():
    prediction = torch.tensor([-2.0], requires_grad=True)
    get_loss("log_mse")(prediction, torch.ones(1)).backward()
    assert -torch.inf < prediction.grad < 0


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("msee", torch.ones(2, 3), "Did you mean mse"),
        ("mse", torch.ones(2), r"predicts shape \[2, 3\]"),
        ("log_mse", torch.zeros(2, 3), "positive targets"),
        ("cross_entropy", torch.tensor([0, 3]), "from 0 to 2"),
        ("cross_entropy", torch.tensor([0, 0.5]), "from 0 to 2"),
    ],
)
def test_refusals(name, target, message):
    with pytest.raises(ModelError, match=message):
        get_loss(name)(torch.ones(2, 3), target)
