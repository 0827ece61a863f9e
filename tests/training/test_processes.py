"""Each test starts processes on loopback, as `torchrun` does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nnode
from tests.conftest import free_port, torchrun

pytestmark = pytest.mark.usefixtures("no_figures")

CHAIN = [{"name": "adam", "steps": 12}, {"name": "lbfgs", "steps": 4}, {"name": "lm", "steps": 3}]
FLOW = {
    "task": "regression",
    "data": {"file": "builtin:projectiles", "target": "distance", "rows": "0:41"},
    "model": {"kind": "neural_ode", "width": 4, "solver": {"method": "dopri5", "rtol": 1e-7, "atol": 1e-9}},
    "train": {"optimizer": CHAIN, "batch_size": 9, "dtype": "float64", "lr": 0.1},
}


def test_two_processes_give_the_weights_of_one(toy):
    """The shards are of unequal size, and their adaptive solves of unequal length."""
    Path("flow.yaml").write_text(json.dumps(FLOW))
    alone = nnode.train("flow.yaml")
    line = torchrun("-m", "nnode", "train", "flow.yaml", "--out", "two")
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout.count("Run folder")) == (0, 1), done.stderr
    assert nnode.load("two").about["processes"] == 2
    torch.testing.assert_close(
        load_file("two/model.safetensors"), load_file(alone.path / "model.safetensors"), rtol=0, atol=1e-5
    )


def test_a_dead_process_ends_the_job_and_one_process_resumes_it(toy):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    line = [
        sys.executable,
        "-m",
        "nnode",
        "train",
        toy,
        "--out",
        "run",
        "--allow-code",
        "train.checkpoint_every=5",
    ]
    ranks = [
        subprocess.Popen(
            [*line, "train.callbacks=tests.toy:signal_at_step"],
            env=os.environ | group | {"RANK": str(rank), "TOY_SIGNAL": "SIGKILL:22"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        messages = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert (ranks[1].returncode, "another one has gone" in messages[1]) == (2, True)
    resumed, alone = nnode.resume("run", allow_code=True), nnode.train(toy, allow_code=True)
    torch.testing.assert_close(resumed.model.state_dict(), alone.model.state_dict())
