import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import nnode

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "task", "roles"),
    [
        ("projectiles", "regression", {"target": "distance"}),
        ("rings", "classification", {"target": "ring"}),
        ("demand", "forecast", {"time": "date", "target": "demand"}),
        ("pendulum", "dynamics", {"time": "t", "outputs": ["angle", "velocity"]}),
        ("doses", "dynamics", {"time": "time", "group": "subject", "outputs": ["conc"]}),
    ],
)
def test_the_config_suits_the_table_and_passes_the_check(tmp_path, command, name, task, roles):
    text = command("init", f"builtin:{name}").out
    config = yaml.safe_load(text)
    assert config["task"] == task
    assert roles.items() <= config["data"].items()
    (tmp_path / "config.yaml").write_text(text)
    assert command("check", tmp_path / "config.yaml").code == 0


def test_it_points_out_what_would_spoil_a_run_and_its_config_trains(tmp_path, command, no_figures):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"no": range(60), "PatientId": rng.integers(0, 999, 60), "site": "A"})
    frame["y\u2028task: pde"], frame["x"] = rng.normal(size=(2, 60)).round(2)
    frame["1e3"] = np.where(np.arange(60) % 9 == 4, -200, rng.integers(0, 50, 60))
    frame.iloc[59, 3:] = frame.iloc[58, 3:]
    lines = frame.to_csv(index=False, sep=";", decimal=",").split("\n")
    lines[3] += "x"
    (tmp_path / "a.csv").write_text("# made up\n" + "\n".join(lines), encoding="utf-8")
    text = command("init", tmp_path / "a.csv", "--target", "X").out
    for words in (
        "60 rows",
        "semicolons",
        "1 comment line",
        "-200 in 8 rows",
        "1 duplicate row",
        "line 5, column 1e3",
    ):
        assert words in text
    data = yaml.safe_load(text)["data"]
    assert (data["drop"], data["missing"][1]) == (["no", "PatientId", "site"], -200)
    (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
    assert (
        "rmse"
        in nnode.train(tmp_path / "config.yaml", {"train.steps": 2}, out=tmp_path / "run").metrics["test"]
    )


def test_a_measurement_called_an_index_is_no_id():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"uv_index": rng.integers(0, 11, 60), "Row index": rng.permutation(60)})
    frame["y"] = rng.normal(size=60)
    assert yaml.safe_load(nnode.init(frame))["data"]["drop"] == ["Row index"]


def test_a_mark_that_is_a_real_value_elsewhere_stays_in_its_column():
    frame = pd.DataFrame({"a": [-200, *range(5, 24)], "b": np.arange(-300, 700, 50) + 0.0})
    assert yaml.safe_load(nnode.init(frame))["data"]["missing"] == {"a": [-200]}


def test_an_ambiguity_or_a_wrong_target_is_one_message(tmp_path, command):
    (tmp_path / "a.csv").write_text("day,y\n03/04/2026,1\n04/04/2026,2\n")
    for arguments, message in (((), "line 2, column day"), (("--target", "z"), "no column z")):
        done = command("init", tmp_path / "a.csv", *arguments)
        assert (done.code, done.out) == (2, "")
        assert message in done.err


def test_a_dosing_file_gets_its_impulses_and_covariates():
    rows = [
        (patient, time, 100 if index == 0 else None, None if index == 0 else 5 - time / patient, 60 + patient)
        for patient in range(1, 6)
        for index, time in enumerate([0, 0, 0.5, 1, 2, 3, 4, 6, 8])
    ]
    frame = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "CP", "WT"])
    data = yaml.safe_load(nnode.init(frame.assign(SEX=np.where(frame.ID % 2, "f", "m"))))["data"]
    assert (data["outputs"], data["covariates"], data["impulses"]) == (["CP"], ["WT", "SEX"], {"CP": "AMT"})
    assert "inputs" not in data


@pytest.mark.parametrize(
    ("header", "line", "task"),
    [
        ("Year,Month,Sales", lambda n: f"{2020 + n // 12},{n % 12 + 1},{n * n % 97}", "forecast"),
        ("timestamp,temp", lambda n: f"08:{n:02}:00,{n * n % 97}", "dynamics"),
        ("Date,Sales", lambda n: f'{2020 + n // 12}-{n % 12 + 1:02},"${9000 + n * n:,}"', "forecast"),
    ],
)
def test_a_series_is_never_split_at_random(tmp_path, header, line, task):
    (tmp_path / "a.csv").write_text("\n".join([header, *map(line, range(60))]))
    config = yaml.safe_load(nnode.init(tmp_path / "a.csv"))
    assert config["task"] == nnode.check(config)["task"] == task


def test_a_setting_settles_an_ambiguity(tmp_path, command):
    (tmp_path / "a.csv").write_text("\n".join(["x;y", *(f"{n * n % 7};1,{100 + n}" for n in range(30))]))
    assert "data.decimal" in command("init", tmp_path / "a.csv").err
    text = command("init", tmp_path / "a.csv", "data.decimal=,").out
    assert "1.1 to 1.129" in text
    assert yaml.safe_load(text)["data"]["decimal"] == ","


def test_any_space_may_stand_in_a_date_and_any_locale_gets_utf_8(tmp_path):
    lines = ["month,größe", *(f"Jan\xa0{year},{year % 7}" for year in range(1990, 2020))]
    (tmp_path / "a.csv").write_text("\n".join(lines), encoding="utf-8")
    line = [sys.executable, "-m", "nnode", "init", tmp_path / "a.csv"]
    text = subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "ascii"}, cwd=ROOT).decode()
    assert "dates, 1990-01-01 to 2019-01-01" in text
    assert yaml.safe_load(text)["data"]["target"] == "größe"


def test_days_with_a_column_of_hours_are_one_series():
    times = pd.date_range("2021-01-01", periods=480, freq="h")
    frame = pd.DataFrame({"day": times.normalize(), "hr": times.hour, "count": np.arange(480) % 17})
    config = yaml.safe_load(nnode.init(frame))
    assert config["task"] == "forecast"
    assert config["data"] == {"file": "<in memory>", "time": "day", "target": "count", "hour": "hr"}


@pytest.mark.parametrize(
    ("name", "key", "targets"),
    [("projectiles", "target", ["distance", "speed"]), ("pendulum", "outputs", ["velocity", "angle"])],
)
def test_each_target_that_is_named_is_predicted(command, name, key, targets):
    config = yaml.safe_load(
        command("init", f"builtin:{name}", "--target", targets[0], "--target", targets[1]).out
    )
    assert config["data"][key] == targets and "inputs" not in config["data"]
    assert nnode.check(config)["rows"]


def test_targets_of_different_kinds_are_refused(command):
    result = command("init", "builtin:rings", "--target", "ring", "--target", "x")
    assert result.code == 2 and "column x holds no labels" in result.err
