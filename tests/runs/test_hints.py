"""What a run says when it cannot start or ends early. A command that it suggests must run."""

import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

import nnode
from nnode.errors import ConfigError
from nnode.runs import hints

pytestmark = pytest.mark.usefixtures("no_figures")


def suggested(message):
    return shlex.split(message.splitlines()[-1].partition(": nnode ")[2])


def test_resume_is_suggested_only_for_a_folder_that_holds_a_run(toy, command):
    nnode.train(toy, out="run", allow_code=True)
    for folder, is_run in (("run", True), ("run/tensorboard", False)):
        done = command("train", toy, "--out", folder, "--allow-code")
        assert (done.code, "never overwritten" in done.err, "nnode resume" in done.err) == (2, True, is_run)


def test_the_command_after_an_interruption_runs(toy, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", "SIGINT:5")
        done = command(
            "train", toy, "train.callbacks=tests.toy:signal_at_step", "--out", "a b", "--allow-code"
        )
    assert command(*suggested(done.err.removesuffix("Interrupted.\n"))).code == 0
    assert nnode.load("a b", allow_code=True).about["status"] == "finished"


def test_windows_gets_double_quotes_and_only_where_needed(monkeypatch):
    monkeypatch.setattr(hints, "sys", SimpleNamespace(platform="win32"))
    words = [r"runs\first", r"C:\My runs\a", "R&D", "train.steps=5"]
    assert list(map(hints.quoted, words)) == [r"runs\first", r'"C:\My runs\a"', '"R&D"', "train.steps=5"]


@pytest.mark.parametrize("deletable", [True, False])
def test_a_failed_start_unlocks_before_it_deletes_and_reports_its_own_error(toy, monkeypatch, deletable):
    rmtree = shutil.rmtree

    def as_on_windows(path, **options):
        if Path(path) == Path("run"):
            FileLock("run/checkpoint/lock").acquire(blocking=False).lock.release()
            if not deletable:
                raise PermissionError("The file is being used by another process")
        rmtree(path, **options)

    def refuse(*_):
        raise ConfigError("The real error.")

    monkeypatch.setattr(shutil, "rmtree", as_on_windows)
    monkeypatch.setattr("tests.toy.Fit.loss", refuse)
    with pytest.raises(ConfigError, match="The real error"):
        nnode.train(toy, out="run", allow_code=True)
    assert Path("run").exists() != deletable


def test_an_early_stop_keeps_the_planned_total_and_gives_its_reason(toy, command, monkeypatch):
    monkeypatch.setattr("tests.toy.Fit.validate", lambda _: {"loss": 1.0})
    monkeypatch.setattr("tests.toy.Fit.converged", lambda stage, _: stage.name == "coarse")
    lines = command(
        "train", toy, "train.steps=100", "train.patience=3", "train.validate_every=5", "--allow-code"
    ).err.splitlines()
    assert {line.split("/")[1][:4] for line in lines if ": step " in line} == {"100,"}
    assert lines[-1] == (
        "Stopped early, after 15 of 100 steps: in 1 stage, the fit converged; "
        "in 1 stage, the validation loss did not improve in 3 validations (train.patience)."
    )


def test_a_run_that_takes_all_its_steps_says_nothing_of_stopping(toy, command):
    assert command("train", toy, "--allow-code").err.splitlines()[-1].startswith("fine: step 40/40")
