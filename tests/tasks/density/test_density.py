import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import nnode
from nnode.errors import ConfigError, DataError
from nnode.tasks.density.baselines import baselines, likelihood_verdict
from nnode.tasks.density.model import SinhArcsinh

pytestmark = pytest.mark.usefixtures("no_figures")


def config(frame, steps=1, **model):
    model = {"kind": "neural_ode", "width": 16} | model
    return {"task": "density", "data": {"file": frame}, "model": model, "train": {"steps": steps}}


def cloud(rows=300, columns="abc"):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, len(columns))), columns=list(columns))


def two_hills(points):
    """The true log-density: two hills along a slanted line, in units far from 1."""
    u = (points[:, 0] - 5000) / 100
    hills = (stats.norm.pdf(u, -2, 0.5) + stats.norm.pdf(u, 2, 0.5)) / 200
    return np.log(hills) + stats.norm.logpdf(points[:, 1], u / 100, 0.01)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng = np.random.default_rng(0)
    u = rng.choice([-2, 2], 2000) + rng.normal(0, 0.5, 2000)
    frame = pd.DataFrame({"mass": 5000 + 100 * u, "rate": rng.normal(u / 100, 0.01)})
    return nnode.train(config(frame, 200), out=tmp_path_factory.mktemp("density") / "run")


def test_the_likelihood_is_close_to_the_true_one_in_the_users_units(run):
    test = pd.read_csv(run.path / "predictions.csv")
    floor = -two_hills(test.to_numpy()).mean()
    assert run.metrics["test"]["nll"] == pytest.approx(floor, abs=0.06)
    assert run.metrics["test"]["nll"] == pytest.approx(-test["log_density"].mean())
    assert run.metrics["baselines"]["gaussian"]["nll"] > floor + 0.5
    assert nnode.load(run.path).evaluate(test) == pytest.approx(run.metrics["test"], abs=1e-5)
    assert run.about["executor"] == "fused"


def test_the_density_integrates_to_one(run):
    mass, rate = np.meshgrid(np.arange(4400, 5600, 10.0), np.arange(-0.1, 0.1, 0.002))
    found = run.predict(pd.DataFrame({"rate": rate.ravel(), "mass": mass.ravel()}))
    assert np.exp(found["log_density"]).sum() * 10 * 0.002 == pytest.approx(1, abs=2e-3)


def test_samples_have_the_two_hills_and_follow_their_seed(run):
    samples = run.sample(2000, seed=3)
    distance = (samples["mass"] - 5000).abs()
    assert distance.mean() == pytest.approx(200, abs=10) and distance.std() == pytest.approx(50, abs=10)
    assert (samples["rate"] - (samples["mass"] - 5000) / 1e4).std() == pytest.approx(0.01, rel=0.1)
    pd.testing.assert_frame_equal(run.sample(5, seed=3), samples[:5], rtol=1e-4)
    with pytest.raises(DataError, match="whole number from 1"):
        run.sample(0)


def test_every_row_gets_an_answer(run):
    found = run.predict(pd.DataFrame({"mass": [5200, np.nan, 9e4, 1e300], "rate": 0.02}, index=list("wxyz")))
    usual, empty, far, beyond = found["log_density"][list("wxyz")]
    assert np.isnan(empty) and usual > far > beyond == -np.inf


def test_the_portable_module_gives_the_same_log_density(run):
    with torch.no_grad():
        portable = run.model.portable()
        found = portable.module(portable.example)
    expected = run.predict(pd.DataFrame(portable.example.numpy(), columns=portable.inputs))
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_coarse_steps_in_training_do_not_reach_the_scores(tmp_path):
    frame = pd.DataFrame({"x": np.random.default_rng(0).uniform(-1, 1, 400)})
    run = nnode.train(config(frame, 100, solver={"method": "euler", "steps": 1}), out=tmp_path / "run")
    x = np.linspace(-6, 6, 2001)
    assert np.trapezoid(np.exp(run.predict(pd.DataFrame({"x": x}))["log_density"]), x) == pytest.approx(
        1, abs=2e-3
    )


def test_counts_are_spread_over_their_cells_and_split_at_random(tmp_path):
    counts = np.random.default_rng(0).poisson(2, 1500)
    run = nnode.train(config(pd.DataFrame({"n": counts}), 150), out=tmp_path / "run")
    found = np.exp(run.predict(pd.DataFrame({"n": range(5)}))["log_density"])
    np.testing.assert_allclose(found, stats.poisson.pmf(range(5), 2), atol=0.05)
    assert set(range(5)) <= set(pd.read_csv(run.path / "predictions.csv")["n"])


def test_only_coordinates_and_complete_rows_are_learned_and_copies_stay_together(tmp_path):
    frame = pd.concat([cloud()] * 2, ignore_index=True).assign(id=range(600), site="north", version=2.0)
    frame.loc[[7, 307], "b"] = np.nan
    run = nnode.train(config(frame, depth=4, flows=2, trace="hutchinson"), out=tmp_path / "run")
    test = pd.read_csv(run.path / "predictions.csv")
    assert list(test) == ["a", "b", "c", "log_density"] and set(test["a"].value_counts()) == {2}
    notes = " ".join(run.about["notes"])
    assert "id (an ID), site (not numbers), version (constant)" in notes and "Skipped 2" in notes


def test_the_map_of_the_tails_has_its_inverse_and_its_derivative():
    torch.manual_seed(0)
    tails, x = SinhArcsinh(2).double(), (30 * torch.randn(9, 2)).double().requires_grad_()
    torch.testing.assert_close(tails(x), (x, torch.zeros(9).double()))
    for weight in tails.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    y, log_determinant = tails(x)
    torch.testing.assert_close(tails.inverse(y), x)
    torch.testing.assert_close(log_determinant, torch.autograd.grad(y.sum(), x)[0].log().sum(1))


def test_the_baselines_are_densities():
    x = torch.linspace(-9, 9, 2001)
    found = baselines(torch.tensor(cloud(columns="a").to_numpy()), x[:, None])
    np.testing.assert_allclose(found["gaussian"], stats.norm.logpdf(x))
    assert np.trapezoid(np.exp(found["kernel"]), x) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("units", [0, 1000])
@pytest.mark.parametrize(
    ("gain", "words"), [(0.1, "better than every"), (0, "no better than the"), (-0.1, "worse")]
)
def test_the_verdict_does_not_depend_on_the_units(units, gain, words):
    rival = cloud()["a"].to_numpy() + units
    assert words in likelihood_verdict(rival + gain, {"gaussian": rival - 1, "kernel": rival}, "test")


@pytest.mark.parametrize(
    ("frame", "overrides", "error", "message"),
    [
        (cloud().eval("d = a - 2*b + 1"), {}, DataError, "column d is constant or a linear function"),
        (cloud().assign(d=1), {"data.features": ["a", "d"]}, DataError, "column d is constant"),
        (cloud(6), {}, DataError, "two more training rows"),
        (pd.DataFrame({"word": list("abcdefgh")}), {}, DataError, "no column that can have a density"),
        (cloud(), {"data.features": ["a", "aa"]}, DataError, "no column aa"),
        (cloud(), {"data.features": ["a", "a"]}, ConfigError, "twice"),
        (cloud(), {"model.kind": "resnet"}, ConfigError, "neural_ode"),
        (cloud(), {"model.augment": 1}, ConfigError, "keeps the dimension"),
        (cloud(), {"model.depth": 1}, ConfigError, "only a Gaussian"),
        (cloud(), {"model.activation": "heaviside"}, ConfigError, "no divergence"),
        (cloud(), {"model.output_activation": "relu"}, ConfigError, "affine map"),
        (cloud(), {"train.loss": "mse"}, ConfigError, "likelihood"),
    ],
)
def test_refusals(frame, overrides, error, message):
    with pytest.raises(error, match=message):
        nnode.check(config(frame), overrides)
