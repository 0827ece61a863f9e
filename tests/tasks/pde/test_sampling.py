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


def test_points_gather_on_a_ridge_and_still_integrate(build):
    interior, integrals = build(RECTANGLE).prepared.domain.interior, []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        pool = interior.sample(POOL_FACTOR * 1000, rng, graded=True)
        sample = adaptive_sample(pool, 1000, ridge, torch.tensor([2.0, 1.0]), rng)
        # The ridge covers 3% of the rectangle.
        assert (ridge(sample) > 0.1).sum() > 200
        assert sample.weights @ sample.points.prod(1) == pytest.approx(1, rel=0.03)
        integrals.append((sample.weights @ ridge(sample)).item())
    # The ridge is thinner than the probes' spacing, so one estimate is noisy. It must not be biased.
    errors = np.array(integrals) / (0.02 * math.sqrt(math.pi)) - 1
    assert abs(errors.mean()) < 0.04 and errors.std() < 0.08 and abs(errors).max() < 0.12
