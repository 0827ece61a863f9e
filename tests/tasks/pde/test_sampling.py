"""Adaptive points as a quadrature rule, against closed forms."""

import math

import numpy as np
import pytest
import torch

from nnode.tasks.pde.sampling import POOL_FACTOR, adaptive_sample

RECTANGLE = {
    "domain": {"x": [0, 2], "y": [0, 1]},
    "residual": "laplace(u)",
    "conditions": [{"where": "boundary", "u": 0}],
}


def ridge(sample):
    x, y = sample.points.T
    return torch.exp(-(((x - y - 0.5) / 0.02) ** 2))[:, None]


@pytest.mark.parametrize("seed", range(3))
def test_points_gather_on_a_ridge_and_still_integrate(build, seed):
    rng = np.random.default_rng(seed)
    pool = build(RECTANGLE).prepared.domain.interior.sample(POOL_FACTOR * 1000, rng, graded=True)
    sample = adaptive_sample(pool, 1000, ridge, torch.tensor([2.0, 1.0]), rng)
    # The ridge covers 3% of the rectangle.
    assert (ridge(sample) > 0.1).sum() > 200
    assert sample.weights @ ridge(sample)[:, 0] == pytest.approx(0.02 * math.sqrt(math.pi), rel=0.12)
    assert sample.weights @ sample.points.prod(1) == pytest.approx(1, rel=0.03)
