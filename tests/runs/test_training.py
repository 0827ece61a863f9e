import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nnode
from nnode.contract import Results
from nnode.errors import ConfigError, RunError
from tests.toy import Curve

pytestmark = pytest.mark.usefixtures("no_figures")


def test_a_run_folder_holds_what_is_documented(toy, command):
    done = command("train", toy, "--out", "run", "train.steps=60", "--allow-code")
    assert (done.code, done.out) == (0, "y was fitted.\nRun folder: run\n")
    run = nnode.load("run", allow_code=True)
    assert sorted(path.name for path in run.path.iterdir()) == [
        *("checkpoint", "config.yaml", "metrics.json", "model.json", "model.safetensors"),
        *("predictions.csv", "report.html", "run.json", "tensorboard"),
    ]
    assert (run.about["status"], run.about["steps"], run.about["executor"]) == ("finished", 60, "torch")
    assert run.about["training_seconds"] > 0
    assert run.metrics["parameters"]["y"]["std_error"] is None
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    logged = {"train/loss", "train/bias", "train/gradient_norm", "train/learning_rate", "validation/loss"}
    assert logged | {"final/test_rmse"} <= set(events.Tags()["scalars"])
    assert events.Tags()["images"] == ["figures/y"]
    assert b"train.lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_the_stored_config_gives_the_same_run_and_another_seed_does_not(toy):
    first = nnode.train(toy, {"train.epochs": 3, "model.dropout": 0.1}, allow_code=True)
    again = nnode.train(first.path / "config.yaml", allow_code=True)
    other = nnode.train(first.path / "config.yaml", {"seed": 1}, allow_code=True)
    assert first.about["steps"] == 3 * 7
    assert len({first.path, again.path, other.path}) == 3
    weights = [(run.path / "model.safetensors").read_bytes() for run in (first, again, other)]
    assert weights[0] == weights[1] != weights[2]


def test_a_tasks_own_table_is_guarded_against_spreadsheet_formulas(toy, monkeypatch):
    results = Results({}, "", tables={"own": pd.DataFrame({"name": ["=A1"]})})
    monkeypatch.setattr(Curve, "results", lambda _: results)
    assert (nnode.train(toy, allow_code=True).path / "own.csv").read_text() == "name\n'=A1\n"


def test_a_moved_run_predicts_and_evaluates_without_its_data(toy, command):
    run = nnode.train(toy, out="run", allow_code=True)
    expected = run.predict("curve.csv")
    shutil.move("run", "moved")
    shutil.move("curve.csv", "new.csv")
    assert command("predict", "moved", "new.csv", "--out", "out/y.csv", "--allow-code").code == 0
    pd.testing.assert_frame_equal(pd.read_csv("out/y.csv"), expected)
    scores = json.loads(command("evaluate", "moved", "new.csv", "--allow-code").out)
    assert scores["rmse"] == pytest.approx(((expected.y - pd.read_csv("new.csv").y) ** 2).mean() ** 0.5)
    for kept in ("new.csv", "moved/config.yaml", "moved/predictions.csv"):
        assert "would overwrite" in command("predict", "moved", "new.csv", "--out", kept).err


def test_python_takes_a_dict_a_frame_and_objects_and_leaves_the_random_state(toy):
    seen, state = [], torch.get_rng_state()
    config = {"task": Curve, "data": {"file": pd.read_csv("curve.csv")}, "train": {"callbacks": seen.append}}
    run = nnode.train(config)
    assert torch.equal(state, torch.get_rng_state())
    assert (seen[-1].step, seen[-1].steps, seen[-1].stage) == (40, 40, "fine")
    assert run.metrics == nnode.train(toy, allow_code=True).metrics


def test_code_in_a_file_is_imported_only_with_consent(toy, command):
    toy.with_name("spy.py").write_text("open('imported', 'w')\ndef watch(progress): pass\n")
    toy.write_text("task: spy:watch\n")
    done = command("train", toy)
    assert (done.code, "line 1: task names the Python code spy:watch" in done.err) == (2, True)
    assert not toy.with_name("imported").exists()
    assert "not a subclass of nnode.Task" in command("train", toy, "--allow-code").err
    assert toy.with_name("imported").exists()


def test_loading_a_run_that_names_code_needs_consent(toy):
    run = nnode.train(toy, allow_code=True)
    with pytest.raises(ConfigError, match="--allow-code"):
        nnode.load(run.path)


def test_an_existing_run_is_never_overwritten(toy):
    run = nnode.train(toy, out="run", allow_code=True)
    before = (run.path / "model.safetensors").read_bytes()
    with pytest.raises(RunError, match="never overwritten"):
        nnode.train(toy, {"seed": 1}, out="run", allow_code=True)
    assert (run.path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("override", ["train.lrr=1", "data.file=gone.csv", "train.device=abacus", "oops"])
def test_a_mistake_exits_2_with_one_line_and_no_folder(toy, command, override):
    done = command("train", toy, override, "--allow-code")
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1)
    assert not toy.with_name("runs").exists()


def test_a_mistake_at_the_first_step_leaves_no_folder(toy, monkeypatch):
    def refuse(*_):
        raise ConfigError("No.")

    monkeypatch.setattr("tests.toy.Fit.loss", refuse)
    with pytest.raises(ConfigError):
        nnode.train(toy, out="run", allow_code=True)
    assert not toy.with_name("run").exists()


def test_a_diverging_run_says_so_and_keeps_usable_weights(toy, command):
    done = command("train", toy, "train.optimizer=sgd", "train.lr=1e9", "--out", "run", "--allow-code")
    assert done.code == 2
    assert "Training diverged" in done.err.splitlines()[-1]
    run = nnode.load("run", allow_code=True)
    assert run.about["status"] == "failed"
    assert run.evaluate("curve.csv")["rmse"] < 2


def test_a_stage_ends_at_its_goal(toy, monkeypatch):
    monkeypatch.setattr("tests.toy.Fit.converged", lambda _, loss: loss <= 0.2)
    run = nnode.train(toy, {"train.steps": 2000, "train.optimizer": ["adam", "lm"]}, allow_code=True)
    assert (run.about["steps"] < 500, run.about["notes"]) == (True, [])
    assert 0.01 < run.metrics["validation"]["rmse"] ** 2 <= 0.2


def test_check_reads_the_data_and_writes_nothing(toy, command):
    done = command("check", toy, "--allow-code")
    assert done.out.endswith("19 weights, 40 steps on 45 examples.\n")
    assert sorted(path.name for path in toy.parent.iterdir()) == ["curve.csv", "toy.yaml"]


def test_named_parameters_are_not_called_weights(tmp_path, command, no_figures):
    config = Path(__file__).parents[2] / "configs" / "pde_inverse.yaml"
    result = command("train", config, "train.steps=2", "--out", tmp_path / "run")
    assert "Fitting 2 parameters and " in result.err


@pytest.mark.parametrize(
    ("task", "data"),
    [
        ("regression", {"file": "builtin:projectiles", "target": "distance"}),
        ("dynamics", {"file": "builtin:pendulum", "time": "t", "outputs": ["angle"], "rows": "0:60"}),
    ],
)
def test_a_loss_without_a_gradient_is_refused(tmp_path, task, data):
    train = {"loss": lambda prediction, target: (prediction.detach() - target).square().mean()}
    with pytest.raises(ConfigError, match=r"train\.loss has no gradient"):
        nnode.train({"task": task, "data": data, "train": train}, out=tmp_path / "run")
