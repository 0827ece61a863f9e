import shutil

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nnode
from nnode.errors import ConfigError, DataError, RunError

pytestmark = pytest.mark.usefixtures("no_figures")

SEARCH = {"sweep": {"trials": 5, "space": {"model.width": [2, 6], "train.lr": {"log": [1e-3, 1e-1]}}}}
TABLE = {"task": "regression", "data": {"file": "builtin:projectiles", "target": "distance", "rows": "0:60"}}


def sweep(toy, overrides, out="sweep"):
    return nnode.sweep(toy, overrides, out=out, allow_code=True)


def test_the_winner_is_the_ordinary_run_with_the_best_validation_score(toy, command):
    toy.write_text(toy.read_text() + "sweep: {space: {model.width: [1, 6], train.lr: [1e-4, 0.05]}}\n")
    done = command("sweep", toy, "--out", "sweep", "--allow-code")
    runs = [nnode.load(path, allow_code=True) for path in sorted(toy.parent.glob("sweep/trial-*"))]
    assert len({(run.config.model.width, run.config.train.lr) for run in runs}) == len(runs) == 4
    scores = sorted(run.metrics["validation"]["rmse"] for run in runs)
    best = nnode.load("sweep/best", allow_code=True)
    assert best.metrics["validation"]["rmse"] == scores[0]
    assert pd.read_csv("sweep/trials.csv").validation_rmse.tolist() == pytest.approx(scores)
    assert best.metrics == nnode.train(best.path / "config.yaml", allow_code=True).metrics
    assert done.out.splitlines()[-1] == "Run folder: sweep/best"
    columns = EventAccumulator("sweep/tensorboard").Reload().PluginTagToContent("hparams")
    assert b"train.lr" in columns["_hparams_/experiment"]
    assert b"train.steps" not in columns["_hparams_/experiment"]


def test_test_rows_do_not_steer_the_search(toy):
    first = sweep(toy, SEARCH)
    frame = pd.read_csv("curve.csv")
    frame.loc[3::4, "y"] = 100.0
    second = sweep(toy, SEARCH | {"data.file": frame}, "other")
    pd.testing.assert_frame_equal(first.table, second.table)
    assert second.best.metrics["test"]["rmse"] > 50


def test_an_interval_gives_whole_numbers_to_a_count(toy):
    table = sweep(toy, {"sweep.space.model.width": {"log": [2, 4]}, "train.steps": 2}).table
    assert sorted(table["model.width"]) == [2, 3, 4]


def test_seeds_are_averaged(toy):
    result = sweep(toy, {"sweep": {"seeds": 2, "space": {"model.width": [3]}}, "seed": 5})
    runs = [nnode.load(f"sweep/trial-001-seed-{seed}", allow_code=True) for seed in (5, 6)]
    scores = [run.metrics["validation"]["rmse"] for run in runs]
    assert result.table.validation_rmse[0] == pytest.approx(sum(scores) / 2)
    assert result.best.metrics["validation"]["rmse"] == min(scores) < max(scores)


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_interrupted_sweep_ends_as_an_unbroken_one(toy, in_memory):
    calls = []

    def stop(progress):
        calls.append(progress.step)
        if len(calls) == 150:
            raise KeyboardInterrupt

    search = SEARCH | {"train.checkpoint_every": 7, "train.callbacks": stop}
    search |= {"data.file": pd.read_csv("curve.csv")} if in_memory else {}
    with pytest.raises(KeyboardInterrupt):
        sweep(toy, search)
    continued = sweep(toy, search)
    assert len(calls) < 5 * 40 + 7
    pd.testing.assert_frame_equal(continued.table, sweep(toy, search, "unbroken").table)


@pytest.mark.parametrize(
    "tear",
    [
        lambda text: text[:-20],
        lambda text: text[:-1],
        lambda text: text[:-20] + b"\n",
        lambda text: text + b"\0" * 9,
        lambda text: text + text[:30] + text[: text.index(b"\n") + 1],
    ],
    ids=["half a line", "no line end", "half a line with its end", "zeros", "appended after half a line"],
)
def test_a_sweep_goes_on_after_a_write_to_its_journal_was_cut_off(toy, tear):
    search, journal = SEARCH | {"train.steps": 2, "sweep.trials": 2}, toy.parent / "sweep/optuna/journal.log"
    sweep(toy, search | {"sweep.trials": 1})
    journal.write_bytes(tear(journal.read_bytes()))
    unbroken = sweep(toy, search, "unbroken").table
    for _ in range(2):
        pd.testing.assert_frame_equal(sweep(toy, search).table, unbroken)


def test_a_journal_that_is_damaged_in_the_middle_is_refused(toy):
    search, journal = SEARCH | {"train.steps": 2, "sweep.trials": 1}, toy.parent / "sweep/optuna/journal.log"
    sweep(toy, search)
    journal.write_bytes(journal.read_bytes().replace(b"\n{", b"\n?", 1))
    with pytest.raises(RunError, match=r"journal\.log is damaged"):
        sweep(toy, search)


def test_a_sweep_grows_and_refuses_any_other_change(toy):
    sweep(toy, SEARCH | {"sweep.trials": 1, "sweep.space.train.lr": {"log": [1e-3, 1e-1]}})
    nnode.resume("sweep/best", {"train.steps": 50}, allow_code=True)
    grown = sweep(toy, SEARCH)
    assert (len(grown.table), grown.table.trial[0] != 1) == (5, True)
    assert nnode.load("sweep/trial-001-resumed", allow_code=True).about["steps"] == 50
    for change in ({"train.steps": 9}, {"sweep.space.model.width": [2, 7]}, {"sweep.seeds": 2}):
        with pytest.raises(RunError, match="holds a sweep with other"):
            sweep(toy, SEARCH | change)
    with pytest.raises(RunError, match="never overwritten"):
        sweep(toy, SEARCH, "sweep/best")


def test_an_override_fixes_a_searched_key(toy):
    result = sweep(toy, {"sweep.space": {"model.width": [2, 3], "train.lr": [0.1, 0.2]}, "train.lr": 0.05})
    assert (len(result.table), result.best.config.train.lr) == (2, 0.05)


def test_a_diverging_trial_is_listed_and_passed_over(toy):
    result = sweep(toy, {"train.optimizer": "sgd", "sweep.space.train.lr": [1e9, 0.01]})
    assert result.best.config.train.lr == 0.01
    assert "diverged" in result.table.note[1]


def test_families_are_compared_each_with_its_own_keys(tmp_path):
    space = {"model.kind": ["mlp", "resnet"], "model.variant": ["plain", "highway"]}
    config = TABLE | {"model": {"tied": True}, "train": {"steps": 3}, "sweep": {"space": space}}
    table = nnode.sweep(config, out=tmp_path).table
    assert sorted(table["model.kind"]) == ["mlp", "resnet", "resnet"]


def test_a_short_sweep_tries_every_family(tmp_path):
    space = {"model.kind": ["mlp", "resnet", "neural_ode"], "train.lr": {"log": [1e-3, 1e-1]}}
    config = TABLE | {"model": {"width": 4}, "train": {"steps": 3}, "sweep": {"trials": 3, "space": space}}
    assert set(nnode.sweep(config, out=tmp_path).table["model.kind"]) == set(space["model.kind"])


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", "nothing to search"),
        ("sweep:\n  space:\n    model.widht: [1, 2]", "line 5: model.widht is not a setting"),
        ("sweep: {space: {model.kind: [mlp, resnet], model.widht: [1]}}", "Did you mean width"),
        ("model: {widht: 1}\nsweep: {space: {model.kind: [mlp, resnet]}}", "line 3: model.widht"),
        ("sweep: {space: {model.kind: [mlp, resnt]}}", "Did you mean resnet"),
        ("sweep: {space: {train.lr: [0.1, -1]}}", "train.lr must be greater than 0"),
        ("sweep: {space: {train.steps: {log: [1.5, 9.5]}}}", "whole number"),
        ("sweep: {space: {train.lr: {log: [1, 0.1]}}}", "lower bound first"),
        ("sweep: {space: {train.loss: ['os:getcwd']}}", "--allow-code"),
        ("sweep: {space: {seed: [1, 2], data.validation: [0]}}", "chooses on validation data"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(tmp_path, lines, words):
    path = tmp_path / "c.yaml"
    path.write_text(f"task: regression\ndata: {{file: builtin:projectiles, target: distance}}\n{lines}\n")
    with pytest.raises(ConfigError, match=words):
        nnode.sweep(path, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_mistake_in_the_data_leaves_no_folder(tmp_path):
    with pytest.raises((DataError, ConfigError), match="distanse"):
        nnode.sweep(TABLE, {"data.target": "distanse", "sweep.seeds": 2}, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_searched_path_is_relative_to_the_config(toy):
    folder = toy.with_name("project")
    folder.mkdir()
    shutil.move("curve.csv", folder)
    (folder / "c.yaml").write_text("task: tests.toy:Curve\nsweep: {space: {data.file: [curve.csv]}}\n")
    assert sweep(folder / "c.yaml", {}).best.config.data.file == folder / "curve.csv"


def test_a_second_worker_takes_the_trials_that_the_first_does_not_hold(toy, caplog):
    second = []

    def start_second(progress):
        if not second:
            second.append(None)
            second[0] = sweep(toy, search)

    search = {"sweep.space.seed": [1, 2, 3, 4], "train.callbacks": start_second, "train.steps": 4}
    with caplog.at_level("INFO", "nnode"):
        first = sweep(toy, search)
    assert caplog.text.count(" Trial ") == 4
    assert second[0].table.note.dropna().tolist() == ["In progress."]
    assert sorted(first.table.seed) == [1, 2, 3, 4]
    assert first.best.config.seed == first.table.seed[0]
