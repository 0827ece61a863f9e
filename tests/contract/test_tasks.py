"""What holds for every task with every family."""

import math
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import nnode
from nnode import tasks
from nnode.training.phase import PhaseRunner, evaluating
from tests.conftest import PIXEL
from tests.contract.examples import EXAMPLES, ONE_OF_EACH_TASK, Example


def stop_midway(progress):
    if progress.step > 0.6 * progress.steps:
        raise KeyboardInterrupt


def watch_phases(patch, losses):
    """At the end of each phase, note the loss on its last batch at its first and at its last weights."""
    create, finish = PhaseRunner.__init__, PhaseRunner.finish

    def creating(runner, *arguments):
        create(runner, *arguments)
        runner.first_weights = runner.weights.values.clone()

    def finishing(runner):
        # A restart is skipped once the earlier attempts agree.
        if not runner.state.step:
            finish(runner)
            return
        values, pair = runner.weights.values, []
        for weights in (runner.first_weights, values.clone()):
            values.copy_(weights)
            # Both evaluations get the same dropout and the same probes.
            with torch.random.fork_rng(), evaluating(runner.model):
                pair.append(runner.objective.value())
        losses.append((runner.phase.stage.name, *pair))
        finish(runner)

    patch.setattr(PhaseRunner, "__init__", creating)
    patch.setattr(PhaseRunner, "finish", finishing)


@pytest.fixture(scope="module", params=EXAMPLES)
def case(request, tmp_path_factory):
    """Two runs. The second starts from the first one's config.yaml, has other test rows, and is resumed."""
    example, folder, losses = Example(request.param), tmp_path_factory.mktemp("runs"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnode.runs.figures.draw", lambda plot: PIXEL)
        with pytest.MonkeyPatch.context() as watching:
            watch_phases(watching, losses)
            first = nnode.train(example.path, example.settings(example.frame), out=folder / "first")
        data = {} if example.altered is None else {"data.file": example.altered}
        stopped = data | {"train.callbacks": stop_midway, "train.checkpoint_every": 7}
        with pytest.raises(KeyboardInterrupt):
            nnode.train(first.path / "config.yaml", stopped, out=folder / "second")
        second = nnode.resume(folder / "second", data | {"train.callbacks": []})
    return SimpleNamespace(example=example, first=first, second=second, losses=losses)


def test_every_task_has_an_example():
    assert [Example(name).task for name in ONE_OF_EACH_TASK] == tasks.names()


def test_every_stage_lowers_its_loss(case):
    assert case.losses
    for stage, first, last in case.losses:
        # The final fit of equations may begin at the minimum that an attempt found.
        assert last < first or (stage == "final fit" and last == pytest.approx(first, rel=1e-9)), stage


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
    if case.example.task == "forecast":
        assert case.first.model.fitted["design"] == case.second.model.fitted["design"]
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
