"""Follows docs/tutorial.md command by command, and holds its text to what happens."""

import re
import runpy
import shlex
from pathlib import Path

import pandas as pd
import pytest
import yaml

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def test_the_commands_do_what_the_page_says(tmp_path, monkeypatch, command, no_figures):
    monkeypatch.chdir(tmp_path)
    Path("make_files.py").write_text(blocks("python")[0])
    printed = ""
    for line in "".join(blocks("sh")).splitlines():
        (program, *arguments), redirect = shlex.split(line.partition(" > ")[0]), line.partition(" > ")[2]
        if program == "python":
            runpy.run_path(*arguments)
            continue
        if {"runs/ode", "runs/search"} & set(arguments):  # four more default fits would take over a minute
            arguments.insert(2, "train.steps=600")
        result = command(*arguments)
        assert result.code == 0, result.err
        printed += result.out + result.err
        if redirect:
            Path(redirect).write_text(result.out, "utf-8")

    comments, verdict, warning = blocks("text")
    assert comments in printed
    assert warning.strip() in printed
    assert re.sub(r"[\d.]+", "", verdict) in re.sub(r"[\d.]+", "", printed)
    assert float(re.search(r"test RMSE is (\d+\.\d+)", printed)[1]) == pytest.approx(0.7, abs=0.25)
    written = Path("config.yaml").read_text("utf-8").replace(str(Path("throws.csv").absolute()), "throws.csv")
    assert yaml.safe_load(written) == yaml.safe_load(blocks("yaml")[0])
    assert pd.read_csv("predicted.csv").distance[:2].tolist() == pytest.approx([41, 20], abs=1.5)
