import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nnode
from nnode.errors import ConfigError, DataError, RunError
from nnode.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_figures")

CHAIN = {
    "train.optimizer": [
        {"name": name, "steps": steps} for name, steps in (("adam", 30), ("lbfgs", 8), ("lm", 8))
    ],
    "train.average": 0.9,
    "train.checkpoint_every": 3,
    "train.callbacks": "tests.toy:signal_at_step",
    "model.dropout": 0.1,
}


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


def curve(run):
    events = EventAccumulator(f"{run}/tensorboard", purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars("train/loss")]


def files(run):
    return {
        path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file() and path.name != "lock"
    }


@pytest.fixture
def stopped(toy, monkeypatch):
    """Trains into `run` until Ctrl-C at a step."""

    def stop(step, overrides=CHAIN):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("TOY_SIGNAL", f"SIGINT:{step}")
            nnode.train(toy, overrides, out="run", allow_code=True)

    return stop


UNBROKEN = {}


@pytest.fixture
def unbroken(toy):
    """The weights, the curve and the metrics of `CHAIN` without an interruption. It is trained once."""
    if not UNBROKEN:
        run = nnode.train(toy, CHAIN, out="unbroken", allow_code=True)
        UNBROKEN["result"] = weights("unbroken"), curve("unbroken"), run.metrics
    return UNBROKEN["result"]


def resumed():
    run = nnode.resume("run", allow_code=True)
    assert run.about["status"] == "finished"
    return weights("run"), curve("run"), run.metrics


@pytest.mark.parametrize("step", [1, 14, 15, 16, 30, 34, 38, 41, 46])
def test_ctrl_c_then_resume_is_the_unbroken_run_across_stages_and_optimisers(unbroken, stopped, step):
    stopped(step)
    assert RunFolder("run").read_about()["status"] == "interrupted"
    assert resumed() == unbroken
    assert RunFolder("run").read_about()["resumes"][0]["step"] == step


def test_a_killed_process_resumes_exactly(toy, unbroken):
    line = ["train", toy, "--allow-code", *(f"{key}={json.dumps(value)}" for key, value in CHAIN.items())]
    env = os.environ | {"TOY_SIGNAL": "SIGKILL:35"}
    killed = subprocess.run([sys.executable, "-m", "nnode", *line, "--out", "run"], env=env)
    assert killed.returncode == -signal.SIGKILL
    assert resumed() == unbroken


def test_sigterm_exits_with_its_code_after_a_checkpoint(toy, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setenv("TOY_SIGNAL", "SIGTERM:35")
        nnode.train(toy, CHAIN, out="run", allow_code=True)
    assert caught.value.code == 128 + signal.SIGTERM
    assert resumed() == unbroken
    assert RunFolder("run").read_about()["resumes"][0]["step"] == 35


def test_a_signal_does_not_wait_for_a_long_step(toy, unbroken, monkeypatch):
    def stall(progress):
        signal.raise_signal(signal.SIGTERM)
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr("nnode.runs.session.SIGNAL_GRACE_SECONDS", 0.05)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr("tests.toy.signal_at_step", stall)
        nnode.train(toy, CHAIN, out="run", allow_code=True)
    assert caught.value.code == 128 + signal.SIGTERM
    assert "stall" in [entry.name for entry in caught.traceback]
    assert resumed() == unbroken


@pytest.mark.parametrize("writes", [2, 5, 18, 20, 22])
def test_a_full_disk_at_any_write_loses_nothing(toy, unbroken, monkeypatch, writes):
    budget = iter(range(writes))

    def fsync(_):
        if next(budget, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        nnode.train(toy, CHAIN, out="run", allow_code=True)
    assert resumed() == unbroken


def test_a_finished_run_is_left_alone_or_trained_for_longer(toy, command):
    first = nnode.train(toy, out="run", allow_code=True).metrics
    before = files("run")
    assert command("resume", "run", "--allow-code").code == 0
    assert files("run") == before
    longer = nnode.resume("run", {"train.steps": 400}, allow_code=True)
    steps = [step for step, _ in curve("run")]
    assert steps == sorted(set(steps))
    assert longer.about["steps"] == steps[-1] == 400
    assert longer.metrics["validation"]["rmse"] < first["validation"]["rmse"] / 2


def test_an_override_is_applied(stopped):
    stopped(10, {"train.callbacks": "tests.toy:signal_at_step", "train.schedule": "constant"})
    run = nnode.resume("run", {"train.lr": 0.5}, allow_code=True)
    rates = EventAccumulator("run/tensorboard").Reload().Scalars("train/learning_rate")
    assert [rate.value for rate in rates[9:11]] == pytest.approx([0.03, 0.5])
    assert run.about["resumes"] == [{"step": 10, "overrides": {"train.lr": 0.5}}]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ({"model.width": 9}, "cannot change on resume"),
        ({"seed": 1}, "cannot change on resume"),
        ({"train.steps": 10}, "can only grow"),
        ({"train.lrr": 1}, "Did you mean lr"),
        ({"train.lr": 0.5}, "would change nothing"),
    ],
)
def test_an_override_that_cannot_be_applied_is_refused(stopped, override, words):
    stopped(34)
    before = files("run")
    with pytest.raises(ConfigError, match=words):
        nnode.resume("run", override, allow_code=True)
    assert files("run") == before


def test_moved_data_is_taken_and_changed_data_is_refused(stopped):
    stopped(5)
    before, text = files("run"), Path("curve.csv").read_text()
    Path("curve.csv").write_text(text.replace("-2.0", "-2.1", 1))
    with pytest.raises(DataError, match="data has changed"):
        nnode.resume("run", allow_code=True)
    assert files("run") == before
    Path("moved.csv").write_text(text)
    assert nnode.resume("run", {"data.file": "moved.csv"}, allow_code=True).about["status"] == "finished"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("checkpoint/state.safetensors", lambda content: content[:-9], "damaged"),
        ("checkpoint/state.safetensors", lambda content: content[:-1] + b"?", "checksum"),
        ("run.json", lambda content: content[:20], "damaged"),
        ("run.json", lambda content: content.replace(b'"format": 1', b'"format": 99'), "Upgrade nnode"),
        ("config.yaml", lambda content: content.replace(b"width: 6", b"width: 7"), "edited"),
        ("config.yaml", lambda content: content.replace(b"seed: 0", b"seed: 1"), "edited"),
        ("config.yaml", lambda content: content[: content.index(b"train:")], "edited"),
    ],
)
def test_a_damaged_run_is_refused_and_left_as_it_is(stopped, command, name, damage, words):
    stopped(5)
    path = Path("run", name)
    path.write_bytes(damage(path.read_bytes()))
    before = files("run")
    done = command("resume", "run", "--allow-code")
    assert (done.code, words in done.err, files("run")) == (2, True, before)


def test_a_run_that_is_held_is_refused(stopped):
    stopped(5)
    with RunFolder("run").locked(), pytest.raises(RunError, match="Another process"):
        nnode.resume("run", allow_code=True)


def test_a_diverged_run_goes_on_with_a_lower_rate(toy, command):
    line = ["train.optimizer=sgd", "train.lr=1e9", "train.checkpoint_every=2", "--allow-code"]
    assert command("train", toy, "--out", "run", *line).code == 2
    assert command("resume", "run", "train.lr=0.05", "--allow-code").code == 0
    assert nnode.load("run", allow_code=True).metrics["test"]["rmse"] < 1
