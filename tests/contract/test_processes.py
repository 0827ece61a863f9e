"""Every task gives the weights of one process on two. `torchrun` runs this file as their script."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

import nnode
from tests.conftest import PIXEL, ROOT, torchrun
from tests.contract.examples import ONE_OF_EACH_TASK, Example


def train_each(folder):
    with patch("nnode.runs.figures.draw", lambda plot: PIXEL):
        for name in ONE_OF_EACH_TASK:
            example = Example(name)
            settings = example.settings(example.frame) | {"train.dtype": "float64", "train.steps": 15}
            nnode.train(example.path, settings, out=folder / name)


def test_two_processes_give_the_weights_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run(torchrun(__file__, tmp_path / "two"), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    train_each(tmp_path / "one")
    one, two = (
        {name: load_file(tmp_path / count / name / "model.safetensors") for name in ONE_OF_EACH_TASK}
        for count in ("one", "two")
    )
    torch.testing.assert_close(one, two, rtol=0, atol=1e-5, equal_nan=True)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    train_each(Path(sys.argv[1]))
    torch.distributed.destroy_process_group()
