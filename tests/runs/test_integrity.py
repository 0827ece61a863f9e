"""A stored run gives its own predictions or none, and a failed write loses nothing."""

import errno
import gzip
import os
import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest
import yaml

import nnode
from nnode.errors import RunError

pytestmark = pytest.mark.usefixtures("no_figures")

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def run(toy):
    return nnode.train(toy, out="run", allow_code=True)


@pytest.fixture
def predict(run, command):
    return lambda *options: command("predict", "run", "curve.csv", "--allow-code", *options)


def test_an_edited_config_is_refused_by_every_command_even_in_an_old_run(tmp_path, command):
    run = shutil.copytree(STORED / "regression", tmp_path / "run")
    edit(run / "config.yaml", "activation: relu", "activation: tanh")
    rows, out = run / "rows.csv", tmp_path / "model.pt2"
    for verb, *rest in (
        ("predict", rows),
        ("evaluate", rows),
        ("sample", 1),
        ("export", "--out", out),
        ["resume"],
    ):
        done = command(verb, run, *rest)
        assert (done.code, done.out, "config.yaml was edited" in done.err) == (2, "", True), verb


def test_reordering_the_inputs_of_a_network_is_an_edit(tmp_path):
    problem = {"domain": {"y": [0, 1], "x": [0, 1]}, "residual": "u - x", "points": 16}
    config = {"task": "pde", "problem": problem, "model": {"width": 2}, "train": {"steps": 1}}
    path = nnode.train(config, out=tmp_path).path / "config.yaml"
    nnode.load(tmp_path)
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()), sort_keys=True))
    with pytest.raises(RunError, match=r"problem\.domain had the keys y, x"):
        nnode.load(tmp_path)


def test_changes_that_keep_the_model_are_no_edits(predict):
    before, config = predict().out, Path("run/config.yaml")
    config.write_text("# Mine\n" + yaml.safe_dump(yaml.safe_load(config.read_text()), sort_keys=True))
    edit(config, "device: auto", "device: cpu")
    for path in map(Path, ("run/config.yaml", "run/model.json", "run/run.json")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert predict().out == before != ""


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_model_file_of_another_run_is_refused(toy, predict, name):
    frame = pd.read_csv("curve.csv").assign(z=lambda rows: -rows.y)
    other = nnode.train(toy, {"data.file": frame, "data.target": "z"}, allow_code=True)
    shutil.copy(other.path / name, "run")
    done = predict()
    assert (done.code, done.out, f"{name} is not the file" in done.err) == (2, "", True)


def test_the_checkpoint_of_another_run_is_refused(toy):
    mine, other = (
        nnode.train(toy, {"train.lr": lr, "train.steps": 4}, allow_code=True) for lr in (0.01, 0.02)
    )
    weights = (mine.path / "model.safetensors").read_bytes()
    shutil.copytree(other.path / "checkpoint", mine.path / "checkpoint", dirs_exist_ok=True)
    with pytest.raises(RunError, match="belong to different runs"):
        nnode.resume(mine.path, {"train.steps": 5}, allow_code=True)
    assert (mine.path / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("writes", range(2, 8))
def test_a_finished_run_still_predicts_after_a_resume_on_a_full_disk(predict, monkeypatch, writes):
    budget = iter(range(writes))

    def fsync(_):
        if next(budget, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        nnode.resume("run", {"train.steps": 50}, allow_code=True)
    assert predict().code == 0


def test_a_full_disk_leaves_the_earlier_predictions_whole(predict, monkeypatch):
    def cut_off(frame, path, **_):
        Path(path).write_text("y\n0.")
        raise OSError(errno.ENOSPC, "No space left on device")

    assert predict("--out", "out/y.csv").code == 0
    before = Path("out/y.csv").read_bytes()
    monkeypatch.setattr(pd.DataFrame, "to_csv", cut_off)
    done = predict("--out", "out/y.csv")
    assert (done.code, done.err) == (2, f"{Path('out/y.csv')} cannot be written: No space left on device.\n")
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {"y.csv": before}


def test_out_keeps_links_permissions_compression_and_pipes(predict):
    expected, private = predict().out, Path("private.csv")
    private.touch(0o600)
    Path("link.csv").symlink_to(private)
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert [predict("--out", name).code for name in ("link.csv", "y.csv.gz", "pipe")] == [0, 0, 0]
    assert (private.read_text(), stat.S_IMODE(private.stat().st_mode)) == (expected, 0o600)
    assert gzip.decompress(Path("y.csv.gz").read_bytes()).decode() == expected
    assert os.read(reader, 10_000).decode() == expected
    os.close(reader)
