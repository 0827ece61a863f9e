"""The law of the Brownian motions, and what their paths depend on."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.stats import kstest

import nnode
from nnode.sde import BrownianInterval, BrownianTree


def motion(rows, seed=None, t=(0, 1, 3), steps=4, **settings):
    y0, g = torch.zeros(rows, 2), lambda t, y: torch.ones_like(y)
    return nnode.solve(lambda t, y: 0 * y, y0, t, diffusion=g, seed=seed, steps=steps, **settings).ys


def test_a_path_depends_on_its_seed_and_row_and_not_on_its_batch(executor):
    torch.testing.assert_close(motion(3, 7, executor=executor), motion(500, 7)[:, :3], rtol=0, atol=1e-13)
    assert (motion(3, 7)[1:] != motion(3, 8)[1:]).all()


def test_without_a_seed_it_follows_that_of_torch():
    torch.manual_seed(1)
    first, second = motion(3), motion(3)
    torch.manual_seed(1)
    assert motion(3).equal(first) and not first.equal(second)


def test_increments_are_normal_and_independent_across_times_rows_channels_and_seeds():
    paths = torch.cat([motion(20_000, seed, (0, 1, 2), 1) for seed in (0, 1)], 2).diff(dim=0)
    columns = paths.permute(1, 0, 2).reshape(10_000, 16)
    assert kstest(columns.flatten(), "norm").pvalue > 1e-3
    torch.testing.assert_close(columns.T.cov(), torch.eye(16), rtol=0, atol=0.05)


def test_a_million_steps():
    assert motion(1, 0, (0, 1), 10**6).abs().max() < 6
    bm = BrownianInterval(size=(1,), entropy=0)
    (increments,) = bm.increments(np.linspace(0, 1, 10**6 + 1), False, False)
    assert increments.square().sum().item() == pytest.approx(1, rel=0.01)
    torch.testing.assert_close(increments.sum(0), bm(0, 1))


@pytest.mark.parametrize("halves", [False, True])
def test_increments_and_their_integrals_have_the_joint_law_of_brownian_motion(halves):
    settings = {"levy_area_approximation": "space-time", "halfway_tree": halves, "tol": 1e-3 * halves}
    bm, times = BrownianInterval(1, 5, (30_000,), entropy=0, **settings), [1, 1.3, 1.35, 3.9, 5]
    scaled = []
    for a, b in reversed(list(pairwise(times))):
        increment, integral = bm(a, b, return_U=True)
        scaled += [increment / (b - a) ** 0.5, (integral / (b - a) - increment / 2) / ((b - a) / 12) ** 0.5]
    torch.testing.assert_close(torch.stack(scaled).cov(), torch.eye(8), rtol=0, atol=0.04)


@pytest.mark.parametrize("kind", ["davie", "foster"])
def test_the_levy_area_has_its_variance(kind):
    _, area = BrownianInterval(0, 3, (40_000, 2), entropy=0, levy_area_approximation=kind)(
        1, 3, return_A=True
    )
    assert area[:, 0, 1].var().item() == pytest.approx(2**2 / 4, rel=0.05)
    torch.testing.assert_close(area, -area.mT)


def test_a_tree_does_not_depend_on_the_order_of_the_queries():
    first, second = (BrownianTree(0, torch.ones(3), w1=torch.zeros(3), entropy=5) for _ in range(2))
    values = [first(t) for t in (0.2, 0.9, 1)]
    assert all(second(t).equal(value) for t, value in zip((1, 0.9, 0.2), values[::-1], strict=True))
    assert not values[-1].any()
