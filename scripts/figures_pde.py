"""The figures of docs/pde-method.md, each from default settings. DATA_FOLDER is not read."""

import json
import math
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import yaml
from measuring import ROOT, command, main, train
from pde_problems import PROBLEMS, burgers

sys.path.insert(0, str(ROOT))
import nnode

VISCOSITY = 0.01 / math.pi
TARGET = 1e-3
PATIENCE = 10
"""The plain loop is stopped once it has taken this many times nnode's time."""


def example(name):
    return yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text("utf-8"))


def standard(name, *overrides):
    """Yield the error on one of the ten standard problems, and what the run itself says of its solution."""
    problem, reference = PROBLEMS[name]
    run = train({"task": "pde", "problem": problem}, *overrides)
    reference().to_csv(run.path / "truth.csv", index=False)
    scores = json.loads(command("evaluate", run.path, run.path / "truth.csv")[0])
    yield f"{name}, relative L² error", scores["relative_l2"], run.seconds
    yield f"{name}, scaled residual", run.metrics["test"]["scaled_residual"], run.seconds
    yield f"{name}, trusted by the verdict", "too large to trust" not in run.about["verdict"], run.seconds


def burgers_long(_):
    return standard("burgers", "train.steps=480")


def scored(label, config):
    run = train(config)
    return f"{label}, relative L² error", run.metrics["test"]["relative_l2"], run.seconds


def poisson(_):
    problem = {
        "domain": {"x": [-1, 1], "y": [-1, 1]},
        "residual": "laplace(u) + 5*pi^2*sin(pi*x)*sin(2*pi*y)",
        "conditions": [{"where": "boundary", "u": 0}],
        "exact": "sin(pi*x)*sin(2*pi*y)",
    }
    yield scored("Poisson", {"task": "pde", "problem": problem})


def slit(_):
    yield scored("Deep Ritz on the slit square", example("pde_ritz"))


def laplace(_):
    names = [f"x{number}" for number in range(1, 11)]
    exact = " + ".join(f"{a}*{b}" for a, b in zip(names[::2], names[1::2], strict=True))
    problem = {
        "domain": {name: [0, 1] for name in names},
        "energy": " + ".join(f"d(u, {name})^2/2" for name in names),
        "conditions": [{"where": "boundary", "u": exact}],
        "exact": exact,
    }
    yield scored("Deep Ritz in 10 dimensions", {"task": "pde", "problem": problem})


def picard(_):
    run = train(example("pde_picard"))
    yield "Picard, largest error", run.metrics["test"]["max_error"], run.seconds
    yield "Picard, contraction", run.metrics["picard"]["contraction"], run.seconds


class Finished(Exception):
    pass


class Race:
    """Ends a training at Burgers' target error or at a time limit. The clock stops while it scores."""

    def __init__(self, limit=math.inf):
        self.truth, self.limit, self.error = torch.tensor(burgers().to_numpy()), limit, math.inf
        self.seconds, self.resumed = 0.0, time.perf_counter()

    @torch.no_grad()
    def look(self, model):
        self.seconds += time.perf_counter() - self.resumed
        points, u = self.truth[:, :2], self.truth[:, 2]
        self.error = min(self.error, ((model(points)[:, 0] - u).norm() / u.norm()).item())
        if self.error <= TARGET or self.seconds > self.limit:
            raise Finished
        self.resumed = time.perf_counter()


def plain_loop(race):
    """The usual PINN: a 2-20-20-20-1 tanh network in float64 on fixed points, by Adam and then L-BFGS."""
    torch.manual_seed(0)
    sizes = [(2, 20), (20, 20), (20, 20), (20, 1)]
    layers = [torch.nn.Linear(*size, dtype=torch.float64) for size in sizes]
    for layer in layers:
        torch.nn.init.xavier_normal_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    model = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.Tanh())][:-1])
    points = torch.quasirandom.SobolEngine(2, scramble=True).draw(2540 + 240, dtype=torch.float64)
    points[:, 0] = 2 * points[:, 0] - 1
    inside, edge = points[:2540].clone().requires_grad_(), points[2540:]
    edge[:160, 1], edge[160:, 0] = 0, edge[160:, 0].sign()
    given = -torch.sin(math.pi * edge[:, :1])

    def closure():
        model.zero_grad()
        u = model(inside)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), inside, create_graph=True)[0].T
        u_xx = torch.autograd.grad(u_x.sum(), inside, create_graph=True)[0][:, 0]
        loss = (u_t + u * u_x - VISCOSITY * u_xx).square().mean() + (model(edge) - given).square().mean()
        loss.backward(inputs=list(model.parameters()))
        return loss

    adam = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(2000):
        adam.step(closure)
    settings = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=100, **settings)
    while True:
        lbfgs.step(closure)
        race.look(model)


def benchmark(_):
    """Seconds of training to Burgers' target error, in this process."""
    with tempfile.TemporaryDirectory() as folder, suppress(Finished):
        ours = Race()
        watch = {"train.callbacks": lambda progress: ours.look(progress.model.solution)}
        nnode.train(example("pde_mlp"), watch, out=Path(folder) / "run")
    yield "Burgers to 1e-3, nnode", ours.error, ours.seconds
    with suppress(Finished):
        plain_loop(plain := Race(PATIENCE * ours.seconds))
    yield "Burgers to 1e-3, Adam then L-BFGS", plain.error, plain.seconds
    bound = "" if plain.error <= TARGET else ", at least"
    yield f"Times sooner{bound}", plain.seconds / ours.seconds, ours.seconds


if __name__ == "__main__":
    others = {one.__name__: one for one in (burgers_long, poisson, slit, laplace, picard, benchmark)}
    main({name: lambda _, name=name: standard(name) for name in PROBLEMS} | others)
