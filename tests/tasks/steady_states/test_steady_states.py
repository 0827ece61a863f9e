import numpy as np
import pandas as pd
import pytest
import torch

import nnode
from nnode.data.builtin import simulate
from nnode.errors import DataError
from nnode.tasks.steady_states.network import bump_widths
from nnode.tasks.steady_states.observations import StateSets
from nnode.tasks.steady_states.scores import set_scores

COLUMNS = {"parameters": "r", "states": "x", "stable": "kind"}


def pitchfork(rates):
    """x' = rx − x³ in thousands, with no state at all below r = −0.5."""
    rows = []
    for r in rates:
        if r > 0:
            rows += [(r, -1000 * r**0.5, "Stable"), (r, 0, "Unstable"), (r, 1000 * r**0.5, "Stable")]
        else:
            rows.append((r, 0, "Stable") if r > -0.5 else (r, None, None))
    return pd.DataFrame(rows, columns=["r", "x", "kind"])


TABLE = pitchfork(np.random.default_rng(0).uniform(-1, 1, 200))


@pytest.fixture
def fit(tmp_path, no_figures):
    def train(frame, steps, name="run", **data):
        config = {"task": "steady_states", "data": {"file": frame, **COLUMNS, **data}}
        return nnode.train(config, {"train.steps": steps, "model.width": 32}, out=tmp_path / name)

    return train


def test_it_finds_the_branches_of_a_pitchfork(fit):
    run = nnode.load(fit(TABLE.sample(frac=1, random_state=0), 900).path)
    assert run.metrics["test"]["count_accuracy"] >= 0.95
    assert run.metrics["test"]["stability_accuracy"] >= 0.95
    truth = pitchfork([0.64, -0.8, -0.25, 0.3])
    found = run.predict(truth[["r"]])
    np.testing.assert_allclose(found[["r", "x"]], truth[["r", "x"]], atol=40)
    assert found.kind.fillna("").tolist() == truth.kind.fillna("").tolist()
    assert run.evaluate(truth)["position_error"] == pytest.approx((found.x - truth.x).abs().mean(), abs=1e-2)
    written = pd.read_csv(run.path / "predictions.csv")
    assert (written.x - written.x_true).abs().median() < 30
    outputs = run.model.portable().module(torch.tensor([[0.64, 800], [0.64, 400], [0.64, 0]]))
    assert outputs[:, 0].round().tolist() == [1, 0, 1]
    assert outputs[::2, 1].round().tolist() == [1, 0]


def test_the_states_of_a_point_stay_together_and_repeats_count_once(fit):
    run = fit(pd.concat([TABLE, TABLE]).drop(columns="kind"), 4, stable=None)
    counts = pd.read_csv(run.path / "predictions.csv").groupby("r").x_true.count()
    assert counts.tolist() == [3 if r > 0 else int(r > -0.5) for r in counts.index]
    assert "stability_accuracy" not in run.metrics["test"]


def test_the_built_in_states_are_steady_and_rightly_marked():
    f, k, u, v, stable = simulate("gray_scott").dropna().to_numpy().T
    np.testing.assert_allclose([-u * v**2 + f * (1 - u), u * v**2 - (f + k) * v], 0, atol=1e-4)
    jacobians = np.array([[-(v**2) - f, -2 * u * v], [v**2, 2 * u * v - f - k]]).transpose(2, 0, 1)
    np.testing.assert_array_equal(np.linalg.eigvals(jacobians).real.max(axis=1) < 0, stable)


def test_a_width_is_a_quarter_of_the_least_gap_within_limits():
    states = np.array([[0, 0.9, 0.5], [0.3, np.nan, np.nan], [0.3, 0.3001, np.nan]])[..., None]
    np.testing.assert_allclose(bump_widths(states), [0.1, 0.2, 0.001])


def test_scores_pair_states_whatever_their_order():
    nan = np.nan
    truth = StateSets(np.zeros((3, 1)), np.array([[0, 5], [1, 2], [nan, nan]])[..., None], np.zeros((3, 2)))
    found = StateSets(np.zeros((3, 1)), np.array([[6, 0], [1, nan], [nan, nan]])[..., None], np.eye(3, 2))
    assert set_scores(truth, found, np.array([10.0])) == pytest.approx(
        {
            "count_accuracy": 2 / 3,
            "position_error": 0.5,
            "stability_accuracy": 0.5,
            "stability_accuracy_none_stable": 0.5,
            "set_error": (0.05 + 0.5 + 0) / 3,
        }
    )


@pytest.mark.parametrize(
    ("frame", "data", "message"),
    [
        (TABLE.assign(y=1.0), {"states": ["x", "y"]}, "the state has other values"),
        (pd.concat([TABLE, TABLE.assign(x=None)]), {}, "have no state, but"),
        (TABLE.replace("Unstable", "saddle?"), {}, "does not say whether"),
        (TABLE, {"states": "y"}, r"Its columns are: r, x, kind\."),
        (TABLE.assign(x=np.nan), {}, "no state in any"),
        (pitchfork([1, 2, 3, 4, 5]), {"test": {"rows": "10:"}}, "stay together"),
    ],
)
def test_tables_that_make_no_sense_are_refused(frame, data, message):
    with pytest.raises(DataError, match=message):
        nnode.check({"task": "steady_states", "data": {"file": frame, **COLUMNS, **data}})
