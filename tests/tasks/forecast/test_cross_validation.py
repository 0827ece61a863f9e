"""Learning from the validation rows, without scoring on rows that were learned."""

import numpy as np
import pandas as pd
import pytest
import torch

import nnode
from nnode.contract import Draw
from nnode.errors import ConfigError
from nnode.tasks.forecast.settings import Config
from nnode.tasks.forecast.task import Forecast
from nnode.tasks.trees import fit_trees
from tests.tasks.forecast.test_future import shop, to_forecast


def test_the_validation_rows_are_learned_but_scored_as_unseen(fit):
    noise, y = np.random.default_rng(0).normal(size=4000), np.zeros(4000)
    for t in range(1, 4000):
        y[t] = (-0.5 if t < 1500 else -0.9) * y[t - 1] + noise[t]
    run = fit(pd.DataFrame({"y": y}), lags=1, validation=0.5)
    early, whole = (np.polyfit(y[: end - 1], y[1:end], 1) for end in (1500, 3000))
    assert float(run.model.forecaster(0).weights[0]) == pytest.approx(whole[0], abs=0.01)
    errors = np.polyval(early, y[1499:2999]) - y[1500:3000]
    assert run.metrics["validation"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.02)


@pytest.mark.parametrize(
    "data",
    [
        {"validation": {"file": shop(60)}},
        {"validation": {"rows": "30:60"}, "horizon": 3},
        {"validation": 0, "test": 0, "horizon": 90, "lags": 7},
        {"test": 0, "horizon": 20},
    ],
)
def test_any_split_can_be_cross_validated_with_trees(fit, data, monkeypatch):
    monkeypatch.setattr("nnode.tasks.forecast.baselines.TREE_VISITS", 0)  # The fewest trees.
    run = fit(shop(100), **data)
    assert np.isfinite(run.predict(shop(100)).y).all()
    assert np.isfinite([one["rmse"] for one in run.metrics["baselines"].values()]).all()


def test_a_member_gets_no_gradient_from_the_block_that_it_leaves_out():
    config = Config.model_validate(
        {"task": "forecast", "data": {"file": shop(), "target": "y", "horizon": 3}}
    )
    task = Forecast.from_data(config)
    (stage,) = task.stages(config.train)
    with torch.no_grad():
        stage.begin()
    batch, members = stage.batch(Draw()), task.forecaster(0).members

    def gradients(future):
        loss = stage.loss(batch._replace(future=future)).total
        return torch.autograd.grad(loss, [member.layers[-1].weight for member in members])

    before = gradients(batch.future)
    for k in range(4):
        after = gradients(batch.future + (batch.blocks == k)[..., None])
        assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [j == k for j in range(4)]


def test_refitted_trees_learn_from_the_validation_rows():
    x = np.random.default_rng(0).uniform(size=(600, 1)) * np.repeat([1, 2], 300)[:, None]
    parts = (x[:300], x[:300, 0]), (x[300:], x[300:, 0])
    assert fit_trees(*parts)([[1.5]])[0] < 1
    assert fit_trees(*parts, refit=True)([[1.5]])[0] == pytest.approx(1.5, abs=0.1)


def test_importance_finds_the_known_column_and_a_wild_value_of_it_is_pointed_out(fit, caplog):
    frame = shop(1200).assign(idle=np.random.default_rng(1).normal(size=1200))
    run = fit(frame, horizon=2, known="price")
    # Shuffling the price adds twice the variance of 3·price to the squared error.
    assert run.metrics["importance"]["price"] == pytest.approx(18**0.5, rel=0.2)
    assert abs(run.metrics["importance"]["idle"]) < 0.05
    run.predict(to_forecast(frame, 2))
    assert "outside" not in caplog.text
    frame.loc[1199, "price"] = 500
    run.predict(to_forecast(frame, 2))
    assert "column price: 500 is far outside" in caplog.text


def test_a_sweep_ranks_by_the_loss_that_was_trained_on(tmp_path, no_figures):
    config = {
        "task": "forecast",
        "data": {"file": shop(100), "target": "y"},
        "train": {"steps": 2, "loss": "mae"},
        "sweep": {"space": {"model.width": [4]}},
    }
    found = nnode.sweep(config, out=tmp_path / "sweep")
    assert found.table.validation_mae[0] == found.best.metrics["validation"]["mae"]


def test_a_sweep_ranks_several_series_as_the_verdict_does():
    for data, score in (({"group": "shop"}, "standardized_mse"), ({}, "rmse")):
        config = {"task": "forecast", "data": {"file": shop(), "target": "y", **data}}
        assert Forecast.sweep_score(Config.model_validate(config)) == score


def test_init_takes_the_horizon_and_the_known_columns():
    text = nnode.init(shop(), "y", {"data.horizon": 7, "data.known": "price"})
    assert all(line in text for line in ("task: forecast", "horizon: 7", "known: [price]"))
    with pytest.raises(ConfigError, match="setting of task forecast"):
        nnode.init(shop(), "y", {"data.horizon": 7, "task": "regression"})
