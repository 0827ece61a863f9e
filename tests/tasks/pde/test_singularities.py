"""Where conditions jump or have a kink, against places that are known from their formulas."""

import pytest
import torch

from nnode.contract import Draw

HEAT = {"domain": {"x": [0, 2], "t": [0, 1]}, "residual": "d(u, t) - d(u, x, x)"}
SQUARE = {"domain": {"x": [0, 1], "y": [0, 1]}, "residual": "laplace(u)"}
WALLS = {"where": "boundary", "u": 0}


def heat(initial, sides=WALLS):
    return HEAT | {"conditions": [{"where": {"t": 0}, "u": initial}, sides]}


def square(*conditions, **rest):
    return SQUARE | {"conditions": list(conditions)} | rest


CASES = {
    "a corner": (heat("x"), [[2, 0]]),
    "in other units": (heat("300 + 1e-6*x", {"where": "boundary", "residual": "7*(300 - u)"}), [[2, 0]]),
    "a jump in a formula": (heat("where(x > 0.7, sin(pi*x), 0)"), [[0.7, 0]]),
    "a Python function": (heat(lambda x: (x > 0.7) * torch.sin(torch.pi * x)), [[0.7, 0]]),
    "a kink": (heat("1 - abs(x - 1)"), [[1, 0]]),
    "a kink across periodic sides": (heat("(x - 1)^2", {"periodic": "x"}), [[0, 0], [2, 0]]),
    "a flux that is switched on": (heat(0, {"where": "boundary", "dn(u)": "t > 0.5"}), [[0, 0.5], [2, 0.5]]),
    "two halves of a circle": (
        square(
            {"where": "boundary", "when": "y > 0.5", "u": 1},
            {"where": "boundary", "when": "y < 0.5", "u": 0},
            region="(x - 0.5)^2 + (y - 0.5)^2 < 0.16",
        ),
        [[0.1, 0.5], [0.9, 0.5]],
    ),
    "many waves": (heat("sin(40*pi*x)"), []),
    "a steep front": (heat("tanh(100*(x - 1)) + 1 - x"), []),
    "smooth and periodic": (heat("sin(pi*x)", {"periodic": "x"}), []),
}


@pytest.mark.parametrize("name", CASES)
def test_singular_points_are_found_and_no_others(build, name):
    problem, places = CASES[name]
    found = build(problem).prepared.singularities
    if not places:
        assert found is None
        return
    distances = torch.cdist(found.points, torch.tensor(places, dtype=torch.float64))
    assert distances.amin(0).max() < 5e-3 and distances.amin(1).max() < 5e-3


def test_in_three_coordinates_they_are_edges(build):
    domain = {"domain": {"x": [0, 1], "y": [0, 1], "t": [0, 1]}, "residual": "d(u, t) - laplace(u)"}
    x, _, t = build(heat("sin(pi*y)*x") | domain).prepared.singularities.points.T
    assert x.min() > 0.97 and t.max() < 0.03


def test_conditions_that_contradict_each_other_along_a_side_are_not_excused(solve):
    run = solve(square(WALLS, {"where": {"y": 1}, "u": 1}), steps=8)
    assert run.metrics["test"]["scaled_residual"] > 0.3
    assert "too large to trust" in run.about["verdict"]


def test_a_jump_in_the_boundary_values_is_solved(solve):
    angle = {"exact": "atan2(y, x - 0.5)"}
    problem, deep = square({"where": "boundary", "u": angle["exact"]}) | angle, {"width": 6, "depth": 6}
    run = solve(problem, steps=40, points=256, model={"kind": "mlp"} | deep)
    assert run.metrics["test"]["relative_l2"] < 0.01
    assert "jump or have a kink" in run.about["verdict"]


def test_a_jump_does_not_shorten_the_length_scale(build):
    assert build(heat("x > 1")).prepared.scales.lengths[0] > 0.5


def test_points_gather_at_a_jump_before_the_network_shows_it(build):
    task = build(heat("where(x > 0.7, sin(pi*x), 0)") | {"points": 512})
    stage = task.stages(task.config.train)[0]
    sample = stage.batch(Draw(second_order=True, step=70, steps=100))[stage.terms[0]]
    x, t = sample.points.T
    # This rectangle is a thousandth of the domain.
    assert (((x - 0.7).abs() < 0.05) & (t < 0.02)).sum() > 25
    assert sample.weights @ (x * t) == pytest.approx(0.5, rel=0.03)


def test_a_jump_gets_the_deep_network_and_a_tight_tolerance(build):
    smooth, jump = (build(square({"where": "boundary", "u": u})).config for u in ("x", "x > 0.5"))
    assert jump.model.depth > smooth.model.depth and jump.problem.tolerance < smooth.problem.tolerance
