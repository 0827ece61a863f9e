"""A task from outside the package that uses every part of the seam: stages, scratch, dropout, residuals."""

import os
import signal

import pandas as pd
import torch
from torch import nn

from nnode.config.base import Count, Settings, Source
from nnode.config.run import RunConfig
from nnode.contract import Loss, Plot, Results, Series, Stage, Task


class Data(Settings):
    file: Source
    target: str = "y"


class Model(Settings):
    width: Count = 6
    dropout: float = 0.0


class Config(RunConfig):
    data: Data
    model: Model = Model()


def table(source):
    return source if isinstance(source, pd.DataFrame) else pd.read_csv(source)


class Fit(Stage):
    least_squares = True

    def __init__(self, task, name):
        self.task, self.name = task, name

    def optimizers(self, chain):
        return chain[:1] if self.name == "coarse" else chain

    def parameters(self):
        return self.task.parameters()

    def begin(self):
        self.task.scratch["begun"] = self.task.scratch.get("begun", torch.zeros(())) + 1
        self.task.net[0].bias.add_(0.01 * torch.randn_like(self.task.net[0].bias))

    def batch(self, draw):
        self.task.net[2].train(not draw.second_order)
        return self.task.parts["train"][draw.rows(self.task.rows)]

    def loss(self, batch):
        error = self.task.net(batch[:, :1]) - batch[:, 1:]
        return Loss(error.square().mean(), {"bias": error.mean()}, error / len(error) ** 0.5)

    def validate(self):
        return {"loss": self.loss(self.task.parts["validation"]).total}

    def end(self):
        self.task.ended += self.task.scratch["begun"]


class Curve(Task):
    Config = Config

    def __init__(self, config, fitted):
        super().__init__(config, fitted, "float64")
        width = config.model.width
        layers = nn.Linear(1, width), nn.Tanh(), nn.Dropout(config.model.dropout), nn.Linear(width, 1)
        self.net = nn.Sequential(*layers).to(self.dtype)
        self.register_buffer("ended", torch.zeros(()))

    @classmethod
    def from_data(cls, config):
        task = cls(config, {"target": config.data.target})
        rows = torch.tensor(table(config.data.file)[["x", config.data.target]].to_numpy(), dtype=task.dtype)
        task.parts = {"train": rows[::2], "validation": rows[1::4], "test": rows[3::4]}
        task.rows = len(task.parts["train"])
        return task

    def defaults(self):
        return {"steps": 40, "batch_size": 7, "lr": 0.03}

    def stages(self, train):
        return [Fit(self, "coarse"), Fit(self, "fine")]

    def scores(self, rows):
        return {"rmse": (self.net(rows[:, :1]) - rows[:, 1:]).square().mean().sqrt().item()}

    def results(self):
        name, test = self.fitted["target"], self.parts["test"]
        metrics = {part: self.scores(rows) for part, rows in self.parts.items()}
        metrics["baselines"] = {"mean": {"rmse": test[:, 1].std().item()}}
        metrics["parameters"] = {name: {"value": 1.5, "std_error": float("nan")}}
        plot = Plot(name, "x", name, [Series(name, test[:, 0], test[:, 1], "points")])
        return Results(metrics, f"{name} was fitted.", pd.DataFrame({name: test[:, 1]}), [plot])

    def predict(self, source):
        x = torch.tensor(table(source)[["x"]].to_numpy(), dtype=self.dtype)
        return pd.DataFrame({self.fitted["target"]: self.net(x)[:, 0]})

    def evaluate(self, source):
        rows = table(source)[["x", self.fitted["target"]]].to_numpy()
        return self.scores(torch.tensor(rows, dtype=self.dtype))


def signal_at_step(progress):
    """A callback that sends this process the signal in TOY_SIGNAL, written as NAME:STEP."""
    name, _, step = os.environ.get("TOY_SIGNAL", ":").partition(":")
    if name and progress.step >= int(step):
        signal.raise_signal(getattr(signal, name))
