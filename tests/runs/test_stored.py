"""Runs that scripts/store_runs.py wrote earlier, still open."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import nnode
from nnode import tasks
from nnode.runs.folder import FORMAT

STORED = Path(__file__).parents[1] / "stored"
each_run = pytest.mark.parametrize(
    "run",
    sorted(file.parent for file in STORED.glob("*/*/run.json")),
    ids=lambda run: f"{run.parent.name}-{run.name}",
)


def test_every_task_has_a_run_in_the_current_format():
    runs = [*STORED.glob(f"format-{FORMAT}/*"), *STORED.glob("unreleased/*")]
    assert sorted(run.name for run in runs) == tasks.names()


@each_run
def test_a_stored_run_predicts_what_it_did(run, command, tmp_path):
    done = command("predict", run, run / "rows.csv", "--out", tmp_path / "predicted.csv")
    assert done.code == 0, done.err
    found, expected = (pd.read_csv(folder / "predicted.csv") for folder in (tmp_path, run))
    assert len(expected) > 0
    pd.testing.assert_frame_equal(found, expected, rtol=1e-2, atol=1e-3)


def test_a_forecast_of_the_first_release_resumes_with_its_own_network(tmp_path):
    folder = shutil.copytree(STORED / "checkpoint-1", tmp_path / "run")
    run = nnode.resume(folder, {"train.steps": 50})
    assert not run.model.forecaster(0).design.normalised
    assert run.metrics["test"]["rmse"] == pytest.approx(3.56, rel=0.05)
    assert len(nnode.predict(folder, "builtin:demand")) == 1


@each_run
def test_a_stored_run_exports(run, tmp_path, monkeypatch):
    # Tracing takes time in proportion to the steps and the rows that it unrolls.
    monkeypatch.setattr("nnode.runs.export.FIXED_STEPS", (1,))
    run = nnode.load(run)
    if "longest" in run.model.fitted:
        run.model.fitted["longest"] = 2
    exported = nnode.export(run, tmp_path / "model.pt2")
    assert exported.parity < 1e-3
    assert exported.path.stat().st_size > 0
