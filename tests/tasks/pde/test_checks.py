"""An ill-posed statement gets one message, which names its key, before any training."""

import pandas as pd
import pytest
from torch import nn

import nnode
from nnode.errors import ConfigError, DataError

START, WALLS = {"where": {"t": 0}, "u": "sin(pi*x)"}, {"where": "boundary", "u": 0}
HEAT = {
    "domain": {"x": [0, 1], "t": [0, 1]},
    "residual": "d(u, t) - d(u, x, x)",
    "conditions": [START, WALLS],
}
ENERGY = {"residual": [], "energy": "d(u, x)^2", "conditions": [WALLS]}


def check(changes, **rest):
    return nnode.check({"task": "pde", "problem": HEAT | changes, **rest})


def plus(**condition):
    return {"conditions": [START, WALLS, condition]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual": "d(u, t) - nu*d(u, x, x)"}, "problem.residual: Unknown name nu"),
        ({"residual": "d(u, z)"}, "Unknown name z"),
        ({"residual": "d(u, 2*x)"}, "only coordinates: x, t"),
        ({"residual": "d(u, x, x, x, x, x, x, x)"}, "up to order 6"),
        ({"residual": "x + t"}, "does not depend on u"),
        ({"residual": "dn(u)"}, "only the boundary"),
        ({"residual": "d(u, t) - d(where(x < 0.5, 1, 9)*d(u, x), x)"}, "across a jump in x"),
        ({"residual": "d(u, t) - d(u, x, x) - d(where(x < 0.5, 0, 1e-4), x)"}, "across a jump in x"),
        ({"residual": "d(u, t) + sqrt(x - 0.5)"}, "not finite at x = 0"),
        ({"residual": "d(u, t, t) - d(u, x, x)"}, "need 2 conditions at a fixed t"),
        ({"residual": "d(u, t) - previous(u)"}, "Add picard"),
        ({"residual": "d(u, t) - previous(u^2)", "picard": {}}, "previous takes one unknown"),
        ({"residual": lambda u, z: u}, "takes z, which is unknown"),
        ({"residual": lambda u: u[:, None]}, "a real number for each point"),
        ({"residual": lambda u: u.nothing}, "raised AttributeError"),
        ({"picard": {}}, "nonlinear terms frozen"),
        ({"energy": "u^2"}, "exactly one of residual and energy"),
        ({"domain": {"x": [1, 0], "t": [0, 1]}}, "from a lower to a higher"),
        ({"unknowns": ["u", "v"]}, "v does not appear"),
        ({"unknowns": ["u", "v"], "residual": "u + v"}, "2 unknowns need as many equations"),
        ({"constants": {"x": 1}}, "x stands in problem.domain and again"),
        ({"define": {"a": "b", "b": "a"}, "residual": "u + a"}, "a → b → a"),
        ({"parameters": {"k": 1}}, "k appears in no formula"),
        ({"parameters": {"k": 1}, "residual": "d(u, t) - k*d(u, x, x)"}, "Give measurements"),
        ({"region": "x > 2"}, "fills less than"),
        ({"region": "x - 0.5"}, "must be an inequality"),
        ({"region": "1 - (x > 0.5)"}, "can only be joined"),
        ({"exact": {"w": 0}}, "w is not an unknown"),
        ({"exact": "log(x - 2)"}, "problem.exact is not finite"),
        ({"conditions": []}, "need 2 conditions at a fixed x"),
        ({"conditions": [WALLS]}, "need 1 condition at a fixed t"),
        (plus(where={"x": 2}, u=0), r"x = 2 is outside the domain, where x is in \[0, 1\]"),
        (plus(where={"x": 0.9}, u=0) | {"region": "x < 0.5"}, "outside what problem.region"),
        (plus(where={"y": 0}, u=0), "y is not a coordinate"),
        (plus(where={"x": [0, 1], "t": 1}, u=0), "points or a range"),
        (plus(where="boundry", u=0), "Did you mean boundary"),
        (plus(where="boundary", u=1), "two values at one place"),
        (plus(where={"t": 1}, w=0), "Unknown name w"),
        (plus(where={"t": 1}), "does not say what holds"),
        (plus(u=0), "where is missing"),
        (plus(periodic="x", u=0), "periodic stands alone"),
        (plus(where={"x": 1}, energy="u"), "belongs to the energy form"),
        (ENERGY | {"energy": "u - d(u, x)^2"}, "has no minimum"),
        (ENERGY | {"conditions": [{"where": "boundary", "dn(u)": 1}]}, "for a flux g"),
    ],
)
def test_an_ill_posed_statement_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message) as caught:
        check(changes)
    assert caught.value.key.startswith("problem")


@pytest.mark.parametrize(
    ("changes", "activation", "allowed"),
    [
        ({}, "relu", False),
        ({}, "elu", False),
        ({}, ["tanh", "leaky_relu"], False),
        ({}, "relu3", True),
        (ENERGY, "relu", True),
        (ENERGY, "heaviside", False),
    ],
)
def test_an_activation_must_be_smooth_enough(changes, activation, allowed):
    model = {"kind": "mlp", "activation": activation}
    if allowed:
        assert check(changes, model=model)["weights"]
    else:
        with pytest.raises(ConfigError, match="too rough"):
            check(changes, model=model)


def test_so_must_that_of_a_custom_module():
    def module(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 4), nn.ReLU(), nn.Linear(4, outputs))

    with pytest.raises(ConfigError, match="relu is too rough"):
        check({}, model={"kind": "custom", "module": module})


def test_what_may_be_meant_is_only_noted():
    (note,) = check({"conditions": [START, {"where": {"x": 0}, "u": 0}]})["notes"]
    assert "may not be unique" in note
    (note,) = check(ENERGY | {"conditions": []})["notes"]
    assert "any constant may be added" in note
    assert check({})["notes"] == []


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"x": [0.5, 7], "t": 0, "u": 1}, "outside the domain"), ({"x": [0, 1], "t": 0}, "no column u")],
)
def test_measurements_must_fit_the_problem(columns, message):
    with pytest.raises(DataError, match=message):
        check({}, data={"file": pd.DataFrame(columns), "test": 0})


def test_the_command_names_the_line_and_leaves_no_run(command, tmp_path):
    config = tmp_path / "heat.yaml"
    config.write_text("task: pde\nproblem:\n  domain: {x: [0, 1]}\n  residual: d(u, x) - kk\n")
    result = command("train", config, "--out", tmp_path / "run")
    assert result.code == 2
    assert "line 4: problem.residual: Unknown name kk" in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("source", ["where(x > 0.5, (x - 0.5)^2, 0)", "where(x > 0.5, x, 1 - x)"])
def test_a_source_whose_pieces_meet_may_be_differentiated(source):
    assert check({"residual": f"d(u, t) - d(u, x, x) - d({source}, x)"})["weights"]
