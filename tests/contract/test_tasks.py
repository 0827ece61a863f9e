"""What holds for every task with every family."""

import math
from itertools import groupby
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import nnode
from nnode import tasks
from tests.conftest import PIXEL
from tests.contract.examples import EXAMPLES, ONE_OF_EACH_TASK, Example


def stop_midway(progress):
    if progress.step > 0.6 * progress.steps:
        raise KeyboardInterrupt


@pytest.fixture(scope="module", params=EXAMPLES)
def case(request, tmp_path_factory):
    """Two runs. The second starts from the first one's config.yaml, has other test rows, and is resumed."""
    example, folder, history = Example(request.param), tmp_path_factory.mktemp("runs"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnode.runs.figures.draw", lambda plot: PIXEL)
        watched = example.settings(example.frame) | {"train.callbacks": history.append}
        first = nnode.train(example.path, watched, out=folder / "first")
        data = {} if example.altered is None else {"data.file": example.altered}
        stopped = data | {"train.callbacks": stop_midway, "train.checkpoint_every": 7}
        with pytest.raises(KeyboardInterrupt):
            nnode.train(first.path / "config.yaml", stopped, out=folder / "second")
        second = nnode.resume(folder / "second", data | {"train.callbacks": []})
    return SimpleNamespace(example=example, first=first, second=second, history=history)


def test_every_task_has_an_example():
    assert [Example(name).task for name in ONE_OF_EACH_TASK] == tasks.names()


def test_the_loss_falls(case):
    stages = groupby(case.history, lambda progress: progress.scalars.get("train/stage"))
    curves = [[progress.scalars["train/loss"] for progress in stage] for _, stage in stages]
    falls = [min(curve[len(curve) // 2 :]) < curve[0] for curve in curves if len(curve) > 2]
    assert sum(falls) >= len(falls) / 2 > 0


def test_a_saved_model_predicts_and_scores_the_same(case):
    inputs, stored = case.example.inputs, nnode.load(case.first.path)
    predictions = stored.predict(inputs)
    pd.testing.assert_frame_equal(predictions, case.first.predict(inputs), check_exact=True)
    assert len(predictions.columns) > 0
    if case.example.data:
        assert stored.evaluate(inputs) == case.first.evaluate(inputs)


def test_neither_resuming_nor_the_test_rows_change_a_weight(case):
    assert case.second.about["resumes"][0]["step"] > 0
    first, second = (load_file(run.path / "model.safetensors") for run in (case.first, case.second))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    if case.example.data:
        assert case.first.metrics["test"] != case.second.metrics["test"]
    else:
        assert case.first.metrics == case.second.metrics


def test_the_run_has_a_verdict_a_figure_and_a_score_for_sweeps(case):
    run = case.first
    assert run.about["verdict"].endswith(".")
    assert (run.path / "report.html").read_text("utf-8").count("<img") > 1
    if run.metrics.get("validation"):
        assert math.isfinite(run.metrics["validation"][run.model.score])
