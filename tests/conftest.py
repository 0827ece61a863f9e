import io
import os
import socket
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, and idle OpenMP threads would spin on them.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    threadpool_limits(1)

ROOT = Path(__file__).parents[1]
PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010800000000"
    "3a7e9b550000000a49444154789c636000000002000148afa4710000000049454e44ae426082"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*arguments):
    """The command that starts two processes on loopback."""
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *place, *arguments]


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a tiny run's time."""
    monkeypatch.setattr("nnode.runs.figures.draw", lambda plot: PIXEL)


@pytest.fixture
def command():
    """Runs the command line in this process."""
    from nnode.cli import main

    def run(*arguments):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            code = main([str(argument) for argument in arguments])
        return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())

    return run


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The config file of a small outside task, with the working folder beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    x = np.linspace(-2, 2, 90)
    np.savetxt(tmp_path / "curve.csv", np.c_[x, np.sin(2 * x)], delimiter=",", header="x,y", comments="")
    config = tmp_path / "toy.yaml"
    config.write_text("task: tests.toy:Curve\ndata:\n  file: curve.csv\n")
    return config
