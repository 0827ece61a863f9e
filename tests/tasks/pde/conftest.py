import pytest
import torch

import nnode
from nnode.config.loading import validated
from nnode.tasks.pde.settings import Config
from nnode.tasks.pde.task import PDE


@pytest.fixture
def build():
    """A task that is ready to train."""

    def make(problem, **rest):
        torch.manual_seed(0)
        return PDE.from_data(validated(Config, {"task": "pde", "problem": problem, **rest}))

    return make


@pytest.fixture
def solve(tmp_path, no_figures):
    """A short run of a small network."""

    def run(problem, steps=30, points=96, model=None, train=None, **rest):
        config = {
            "task": "pde",
            "problem": {"points": points, **problem},
            "model": model or {"kind": "mlp", "width": 8, "depth": 3},
            "train": {"steps": steps, **(train or {})},
        }
        return nnode.train(config | rest, out=tmp_path / str(len(list(tmp_path.iterdir()))))

    return run
