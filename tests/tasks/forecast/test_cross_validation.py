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
    t = np.arange(400.0)
    run = fit(pd.DataFrame({"y": np.where(t < 255, np.sin(t), np.sin(2.5 * t))}), lags=4)
    # Four lags hold a recurrence that fits both frequencies, but only the validation rows show the second.
    assert run.metrics["baselines"]["linear"]["rmse"] < 0.8 * run.metrics["validation"]["rmse"]


def test_a_member_gets_no_gradient_from_the_block_that_it_leaves_out():
    config = Config.model_validate({"task": "forecast", "data": {"file": shop(), "target": "y", "horizon": 3}})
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


def test_init_takes_the_horizon_and_the_known_columns():
    text = nnode.init(shop(), "y", {"data.horizon": 7, "data.known": "price"})
    assert all(line in text for line in ("task: forecast", "horizon: 7", "known: [price]"))
    with pytest.raises(ConfigError, match="setting of task forecast"):
        nnode.init(shop(), "y", {"data.horizon": 7, "task": "regression"})
