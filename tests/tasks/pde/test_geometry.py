"""Points, measures and normals, against geometry."""

import math

import numpy as np
import pytest
import torch

from nnode.tasks.pde.geometry import Domain
from nnode.tasks.pde.settings import Condition, Problem
from nnode.tasks.pde.variables import Variables

SQUARE = {"x": [-1, 1], "y": [-1, 1]}


def sample(condition, domain=SQUARE, **problem):
    problem = Problem(domain=domain, residual="u", **problem)
    subdomain = Domain(problem, Variables(problem)).subdomain(Condition(**condition), "key")
    return subdomain.sample(4096, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("domain", "region", "volume", "surface"),
    [
        ({"x": [0, 1], "y": [0, 2], "z": [0, 3]}, [], 6, 22),
        (SQUARE, "x^2 + y^2 < 1", math.pi, 2 * math.pi),
        (SQUARE, lambda x, y: 1 - x**2 - y**2, math.pi, 2 * math.pi),
        (SQUARE, "(x < 0) + (y < 0)", 3, 8),
        (SQUARE, "min(x, y) <= 0", 3, 8),
        (SQUARE, ["x^2 + y^2 < 1", "y > 0"], math.pi / 2, math.pi + 2),
        ({"x": [0, 4], "y": [0, 3]}, "(3*x + 4*y < 12)*(x >= 0)", 6, 12),
        (SQUARE | {"z": [-2, 2]}, "x^2 + y^2 + z^2 < 1", 4 / 3 * math.pi, 4 * math.pi),
        ({"x": [0, 1]}, "x > 0.25", 0.75, 2),
    ],
)
def test_measures_and_normals_meet_the_divergence_theorem(domain, region, volume, surface):
    inside, edge = (sample({"where": where}, domain, region=region) for where in ("interior", "boundary"))
    assert inside.weights.sum() == pytest.approx(volume, rel=0.01)
    assert edge.weights.sum() == pytest.approx(surface, rel=0.02)
    flux = edge.weights @ (edge.points * edge.normals).sum(1)
    assert flux == pytest.approx(len(domain) * volume, rel=0.02)


def test_a_named_edge_moves_with_time_and_has_its_normal_in_space():
    region = {"hole": "x^2 + y^2 > (0.2 + 0.5*t)^2"}
    edge = sample({"where": "hole", "when": "y > 0"}, SQUARE | {"t": [0, 1]}, region=region)
    x, y, t = edge.points.T
    torch.testing.assert_close(torch.hypot(x, y), 0.2 + 0.5 * t)
    torch.testing.assert_close(edge.normals, -torch.stack([x, y, 0 * t], 1) / (0.2 + 0.5 * t)[:, None])
    assert y.min() >= 0


def test_the_boundary_leaves_out_time_families_and_periodic_coordinates():
    problem = {"family": {"k": [1, 2]}, "conditions": [{"periodic": "y"}]}
    edge = sample({"where": "boundary"}, SQUARE | {"t": [0, 1]}, **problem)
    assert set(edge.points[:, 0].tolist()) == {-1, 1}


def test_a_list_is_points_and_a_span_is_a_range():
    ends = sample({"where": {"x": [0, "2*pi"]}}, {"x": [0, "2*pi"]})
    assert ends.points.tolist() == [[0], [2 * math.pi]]
    slit = sample({"where": {"y": 0, "x": {"from": 0, "to": 1}}})
    assert slit.weights.sum() == pytest.approx(1)
    assert slit.points.mean(0).tolist() == pytest.approx([0.5, 0], abs=1e-3)
