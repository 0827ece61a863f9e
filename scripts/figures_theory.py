"""The figures of the theory and density pages. All are on simulated data, so any DATA_FOLDER will do."""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from measuring import ROOT, command, main, train

sys.path.insert(0, str(ROOT))

import nnode
from nnode.nn import MLP, ODEBlock
from nnode.theory import measure_convergence

ENDS = torch.tensor([[-1.0], [1.0]])


def reflected(augment):
    """A flow trained to map ±1 to ∓1 in its first coordinate."""
    torch.manual_seed(0)
    block = ODEBlock(MLP([1 + augment, 16, 1 + augment]), augment=augment)
    trainer = nnode.Trainer(steps=300, lr=0.03, progress=False)
    trainer.fit(block, (ENDS, -ENDS), loss=lambda state, target: (state[:, :1] - target).square().mean())
    return block


def rates():
    torch.manual_seed(0)
    x = torch.randn(100, 3)
    return measure_convergence(x, x.sum(1) + torch.randn(100) / 2, runs=256)


def reflection(_):
    for label, augment in (("plain", 0), ("augmented", 1)):
        start = time.perf_counter()
        error = (reflected(augment)(ENDS)[:, :1] + ENDS).square().mean().item()
        yield f"x to −x, {label} flow, MSE", error, time.perf_counter() - start


def convergence(_):
    start, found = time.perf_counter(), rates()
    seconds = time.perf_counter() - start
    for name in ("predicted_linear_rate", "linear_rate", "plateau_ratio", "decay_exponent"):
        yield f"Convergence, {name.replace('_', ' ')}", getattr(found, name), seconds


def gaussians(_):
    """20,000 points with deviation 0.3536 around eight centres on a circle of radius 2.829."""
    rng = np.random.default_rng(0)
    angles = rng.integers(8, size=20_000) * np.pi / 4
    points = 2.829 * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.3536, (len(angles), 2))
    axis = np.linspace(-6, 6, 201)
    with tempfile.TemporaryDirectory() as folder:
        file, grid = Path(folder, "points.csv"), Path(folder, "grid.csv")
        pd.DataFrame(points, columns=["x", "y"]).to_csv(file, index=False)
        pd.DataFrame({"x": np.tile(axis, len(axis)), "y": axis.repeat(len(axis))}).to_csv(grid, index=False)
        run = train({"task": "density", "data": {"file": file}, "model": {"kind": "neural_ode"}})
        yield f"Eight Gaussians, test NLL ({run.about['executor']})", run.metrics["test"]["nll"], run.seconds
        for name, scores in run.metrics["baselines"].items():
            yield f"Eight Gaussians, test NLL of the {name} baseline", scores["nll"], 0.0
        output, seconds = command("predict", run.path, grid)
    mass = np.exp(pd.read_csv(io.StringIO(output))["log_density"]).sum() * (axis[1] - axis[0]) ** 2
    yield "Eight Gaussians, integral over [−6, 6]²", f"{mass:.5f}", seconds


if __name__ == "__main__":
    main({"reflection": reflection, "convergence": convergence, "gaussians": gaussians})
