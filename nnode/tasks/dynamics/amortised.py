"""Amortised fitting: an encoder learns to give the start of any window from its warm-up."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.config.train import OptimizerSpec, Train
from nnode.contract import Draw, Loss, Stage
from nnode.tasks.dynamics.fit import Fit
from nnode.tasks.dynamics.free_run import free_run, free_run_error
from nnode.tasks.dynamics.schedule import growing_horizons
from nnode.tasks.dynamics.simulation import simulate
from nnode.tasks.dynamics.systems.encoded import EncodedSystem, LatentSystem
from nnode.tasks.dynamics.windows import Windows

HORIZON = 64
"""The default `model.horizon`, unless eight time scales are longer."""
ALL_WINDOWS = 256
"""The windows of a batch of `all`."""
STEPS = 2000


class AmortisedFit(Fit):
    """The fit of an `rnn` or a `latent_ode`, by stochastic gradients on random windows that grow."""

    system: EncodedSystem

    def defaults(self) -> dict[str, Any]:
        given = self.config.train
        elbo = isinstance(self.system, LatentSystem) and "lm" not in [entry.name for entry in given.chain]
        return {
            "loss": "elbo" if elbo else "nmse",
            "steps": STEPS,
            "batch_size": 32,
            "lr": 1e-2,
            "clip": 1.0,
        }

    def stages(self, train: Train) -> list[Stage]:
        """Return a stage for each horizon, under the final settings `train`."""
        self.choose_loss(train, *["elbo"] * isinstance(self.system, LatentSystem))
        beyond = max(int(np.diff(self.train.edges).max()) - self.config.data.warmup, 2)
        top = min(self.config.model.horizon or max(HORIZON, 8 * self.system.scales.rows), beyond)
        horizons = growing_horizons(max(2 * self.system.scales.rows, 4), top)
        return [EncoderStage(self, horizon, horizons, train.loss == "elbo") for horizon in horizons]


@dataclass(frozen=True)
class Batch:
    """Random `windows`, the `warmup` at the start of each, and standard normal `noise` [windows, states]."""

    warmup: Windows
    windows: Windows
    noise: Tensor


class EncoderStage(Stage):
    """Windows of `horizon` points after the warm-up, one of `horizons`. With `elbo` the loss is −ELBO."""

    def __init__(self, fit: AmortisedFit, horizon: int, horizons: list[int], elbo: bool) -> None:
        self.fit, self.system, self.elbo = fit, fit.system, elbo
        self.first, self.last = horizon == horizons[0], horizon == horizons[-1]
        self.name, self.share = f"horizon {horizon}", 2.0 if self.last else 1.0
        self.least_squares = fit.loss_function is None and not elbo
        self.length = fit.config.data.warmup + horizon

    def optimizers(self, chain: list[OptimizerSpec]) -> list[OptimizerSpec]:
        return [entry.scaled(1.0 if self.first else 0.5) for entry in (chain if self.last else chain[:1])]

    def parameters(self) -> list[Tensor]:
        return list(self.system.parameters())

    def begin(self) -> None:
        if self.first:
            self.fit.fit_baseline()

    def batch(self, draw: Draw) -> Batch:
        """Draw windows from random records, each record in proportion to its length."""
        records, like = self.fit.train, self.system.centre
        rng = draw.rng(0 if draw.second_order else None)
        lengths = np.diff(records.edges)
        count = draw.batch_size or ALL_WINDOWS
        chosen = records.record[rng.integers(len(records.time), size=count)]
        # With doses, windows start at the record's first row, since only there are all earlier doses known.
        slack = np.maximum(lengths[chosen] - self.length, 0) * (
            not self.system.data.impulses or len(records) == 1
        )
        starts = records.edges[chosen] + rng.integers(slack + 1)
        noise = torch.from_numpy(rng.standard_normal((count, self.system.size))).to(like)
        mine = draw.shard(torch.arange(count)).numpy()
        starts, ends = starts[mine], records.edges[chosen[mine] + 1]
        warmup, windows = (
            Windows.cut(records, starts, np.minimum(starts + length, ends), like)
            for length in (self.system.data.warmup, self.length)
        )
        return Batch(warmup, windows, noise[mine])

    def loss(self, batch: Batch) -> Loss:
        """Simulate each window from its encoded start, which is sampled under the ELBO, and compare."""
        summary, size, observed = self.system.encode(batch.warmup), self.system.size, batch.windows.outputs
        mean, log_deviation = summary[:, :size], summary[:, size:]
        nodes = mean + log_deviation.exp() * batch.noise if self.elbo else mean
        outputs = simulate(self.system, batch.windows, nodes).outputs
        counts = (~observed.isnan()).sum((0, 1, 2))
        count = max(int(counts.sum()), 1)
        if self.fit.loss_function:
            return Loss(self.fit.apply_loss_function(outputs, observed), count=count)
        errors = self.fit.error_model(outputs, observed)[0]
        if not self.elbo:
            return Loss(errors.square().sum() / count, residuals=errors / count**0.5, count=count)
        # Each output's noise is at its most likely size, the mean squared error.
        variances = errors.square().sum((0, 1, 2)) / counts.clamp(min=1)
        nll = (counts * (torch.log(2 * torch.pi * variances + 1e-10) + 1)).sum() / (2 * count)
        divergence = ((mean**2 + (2 * log_deviation).exp() - 1) / 2 - log_deviation).sum() / count
        return Loss(nll + divergence, {"kl": divergence, "nmse": variances.mean()}, count=count)

    def validate(self) -> dict[str, float]:
        """Return the error of the validation run. Only the last stage chooses its weights by it."""
        fit = self.fit
        if not fit.has_validation:
            return {}
        records = fit.validation()
        error = free_run_error(fit.error_model, records, free_run(self.system, fit.error_model, records))
        return {"loss" if self.last else "free_run": error}
