import math

import pytest
import torch
from torch import nn

from nnode.errors import ModelError
from nnode.nn import MLP, SDEBlock


class Scaled(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(rate))

    def forward(self, x):
        return self.rate * x


class Shared(nn.Module):
    """One Brownian motion for both states, of size t."""

    def forward(self, t, x):
        return (t * torch.ones_like(x))[..., None]


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_geometric_brownian_motion_has_its_moments_and_their_gradient(method):
    block = SDEBlock(Scaled(0.2), Scaled(0.3), method=method, steps=40, duration=2.0)
    x = block(torch.ones(10_000, 1), seed=0)
    second = math.exp(2 * (2 * 0.2 + 0.3**2))
    assert x.mean().item() == pytest.approx(math.exp(0.4), rel=0.02)
    assert x.square().mean().item() == pytest.approx(second, rel=0.04)
    x.square().mean().backward()
    assert block.drift.rate.grad.item() == pytest.approx(4 * second, rel=0.05)
    assert block.diffusion.rate.grad.item() == pytest.approx(4 * 0.3 * second, rel=0.15)


def test_states_may_share_noise_that_depends_on_the_time():
    path = SDEBlock(Scaled(0.0), Shared(), steps=50).trajectory(torch.zeros(5000, 2), [0, 1, 2], seed=0)
    assert path[..., 0].equal(path[..., 1])
    assert path[..., 0].var(1).tolist() == pytest.approx([0, 1 / 3, 8 / 3], rel=0.08)


def test_the_noise_follows_the_seed_or_torch():
    block, x = SDEBlock(MLP([3, 8, 2]), MLP([3, 2]), time_dependent=True), torch.zeros(4, 2)
    assert block(x, seed=1).equal(block(x, seed=1))
    torch.testing.assert_close(block(x[0], seed=1), block(x, seed=1)[0])
    torch.manual_seed(0)
    first, second = block(x), block(x)
    torch.manual_seed(0)
    assert block(x).equal(first)
    assert len(torch.cat([first, second]).unique(dim=0)) == 8


def test_bad_arguments_are_refused():
    with pytest.raises(ModelError, match="rk4"):
        SDEBlock(Scaled(1.0), Scaled(1.0), method="rk4")
    with pytest.raises(ModelError, match="shape of its state"):
        SDEBlock(nn.Linear(2, 1), Scaled(1.0))(torch.zeros(3, 2))
    with pytest.raises(ModelError, match="increase"):
        SDEBlock(Scaled(1.0), Scaled(1.0)).trajectory(torch.zeros(3, 2), [1, 0.5])
