"""The residual form: least squares at collocation points, which are resampled adaptively."""

import math
from collections.abc import Iterator
from dataclasses import fields

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nnode.config.train import OptimizerSpec
from nnode.contract import Draw, Loss
from nnode.tasks.pde.geometry import Sample, Subdomain
from nnode.tasks.pde.jets import with_lower_orders
from nnode.tasks.pde.marching import TimeMarching
from nnode.tasks.pde.sampling import POOL_FACTOR, adaptive_sample
from nnode.tasks.pde.singularities import Singularities
from nnode.tasks.pde.solution import CHUNK_POINTS, flat
from nnode.tasks.pde.stage import Batch, ProblemStage, residual_blocks, sharded
from nnode.tasks.pde.terms import Term

MIN_WINDOW_POINTS = 0.5
"""A time window gets points in proportion to its length, which saves time, but at least this part."""
FINAL_FRACTION = 0.12
"""The part of the steps, at the end, that has more points."""
FINAL_POINT_FACTOR = 3
"""How many times more points those steps have.

The position of a steep front barely changes the residual, so it drifts with the sampling noise, and only more
points reduce that drift.
"""
FINAL_DATA_FACTOR, RELAXATION = 0.01, (0.3, 0.7)
"""Between these two parts of the steps, the weight of the measurements falls geometrically to this factor.

A large weight draws the network to the right solution. It also lets the network break the equation to follow
the noise, which biases the fitted parameters. As it falls, the fit becomes least squares among the solutions
of the equation, as in a penalty method for a constraint.
"""


class Collocation(ProblemStage):
    """Minimises the weighted mean squared residuals of all terms. The arguments are `ProblemStage`'s.

    A first-order optimiser gets new uniform points at each step. A second-order one gets adaptive points,
    which stay for `resample_every` steps. They are kept in `scratch`, so that a resumed run finds them.
    """

    marching: TimeMarching | None = None
    """For an initial-value problem, what limits the points to a growing window of time."""
    singularities: Singularities | None = None
    """Where the conditions jump or have a kink, if they do."""
    resample_every = 4
    """Steps of a second-order optimiser on the same points."""
    relaxes_data = False
    """Whether the weight of the measurements falls during the stage. See `FINAL_DATA_FACTOR`."""
    goal = -1.0
    """The stage is over once its validation loss is this low."""

    def converged(self, validation_loss: float) -> bool:
        """Return whether the validation loss has reached `goal`."""
        return validation_loss <= self.goal

    def batch(self, draw: Draw) -> Batch:
        """Return this process's points for the step, resampling them first if that is due."""
        if not draw.second_order:
            return self.minibatch(draw)
        stamp = [draw.stage, draw.step // self.resample_every]
        if "drawn" not in self.scratch or self.scratch["drawn"].tolist() != stamp:
            self.scratch["drawn"] = torch.tensor(stamp)
            self._resample(draw)
        return sharded({term: self._stored(term) for term in self.terms}, draw)

    @torch.no_grad()
    def _resample(self, draw: Draw) -> None:
        """Advance the time window, and store new adaptive points for each term but the measurements."""
        rng, horizon = draw.rng(), 1.0 if self.marching is None else float(self.scratch.get("horizon", 0.0))
        if self.marching is not None and horizon < 1:
            sample = self.terms[0].sample(2 * self.points, rng)
            residuals = self._residual_norms(self.terms[0], sample)
            horizon = max(horizon, self.marching.horizon(sample.points, residuals, draw.step / draw.steps))
            self.scratch["horizon"] = torch.tensor(horizon, dtype=torch.float64)
        if self.relaxes_data:
            # Steps that are added on resume do not raise it again.
            factor = FINAL_DATA_FACTOR ** np.interp(draw.step / draw.steps, RELAXATION, (0, 1))
            self.scratch["data_factor"] = torch.tensor(
                min(factor, float(self.scratch.get("data_factor", 1))), dtype=torch.float64
            )
        points = self.points * (FINAL_POINT_FACTOR if draw.step >= (1 - FINAL_FRACTION) * draw.steps else 1)
        for term in self.terms:
            if term.role != "data":
                tensors = self.weighted(term, self._adaptive_sample(term, points, horizon, rng)).tensors()
                self.scratch |= {f"{term.name}.{name}": tensor for name, tensor in tensors.items()}

    def _stored(self, term: Term) -> Sample:
        """Return the term's measurements, or the points that `_resample` last stored for it."""
        if isinstance(term.subdomain, Sample):
            return self.weighted(term, term.subdomain)
        keys = {field.name: f"{term.name}.{field.name}" for field in fields(Sample)}
        return Sample(**{name: self.scratch[key] for name, key in keys.items() if key in self.scratch})

    def _residual_norms(self, term: Term, sample: Sample) -> Tensor:
        """Return the norm over the term's equations of the scaled residual at each point, [points]."""
        return (
            self.solution.scaled_values(term, sample.to(self.solution.network.low)).norm(dim=1).double().cpu()
        )

    def _gradient_norms(self, points: Tensor) -> Tensor:
        """Return the norm of the network's gradient at each point, in scaled coordinates and unknowns."""
        network = self.solution.network
        first = with_lower_orders((axis,) for axis in range(points.shape[1]))
        units = network.radius[:, None, None] / network.scale
        parts = [network.jet(part.to(units), first)[1:] * units for part in points.split(CHUNK_POINTS)]
        return torch.cat(parts, 1).square().sum((0, 2)).sqrt().double().cpu()

    def _adaptive_sample(self, term: Term, points: int, horizon: float, rng: Generator) -> Sample:
        """Draw the term's points up to `horizon`, more densely where the residual or gradient is large.

        The gradient keeps points on a steep front once the residual there is small. They are chosen from a
        pool that is denser towards the edges of the bounding box, since a network can otherwise hide a thin
        layer between a condition and the first points of the equation. The finest features lie at singular
        points, so a further share has the pool's density times 1/r, at the distance r from those.
        """
        assert isinstance(term.subdomain, Subdomain)
        count, variables = self.point_count(term, points), self.solution.variables
        pool = term.subdomain.sample(POOL_FACTOR * count, rng, graded=True)
        if self.marching and (early := pool[self.marching.relative_time(pool.points) <= horizon]):
            pool, count = early, round(count * max(horizon, MIN_WINDOW_POINTS))

        def indicators(probes: Sample) -> Tensor:
            sizes = [self._residual_norms(term, probes), self._gradient_norms(probes.points)]
            if self.singularities:
                sizes.append((1 / self.singularities.distances(probes.points) - 1) / probes.weights)
            return torch.stack(sizes, 1)

        return adaptive_sample(pool, count, indicators, variables.high - variables.low, rng)

    def loss(self, batch: Batch) -> Loss:
        """Return the sum over terms of the weighted squared residuals, with the residuals themselves."""
        residuals = {
            term.name: self.solution.scaled_values(term, sample) * sample.weights.sqrt()[:, None]
            for term, sample in batch.items()
        }
        whole = flat(residuals.values())
        terms = {name: residual.detach().square().sum() for name, residual in residuals.items()}
        return Loss(whole.square().sum(), terms, whole, count=1)

    def jacobian(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield blocks of (residuals [n], their Jacobian [n, weights]) that together cover the batch."""
        for term, sample in batch.items():
            yield from residual_blocks(self.solution, term, sample)

    def validate(self) -> dict[str, float]:
        """Return the loss on the validation points.

        It is infinite until the time window covers the domain, so that no earlier weights count as the best.
        """
        if self.marching is not None and (horizon := float(self.scratch.get("horizon", 1.0))) < 1:
            return {"loss": math.inf, "horizon": horizon}
        return {"loss": self.loss(self.validation_batch()).total.item()}


class GuessFit(Collocation):
    """Fits the network to the initial guess, which needs no more accuracy than the first optimiser gives."""

    def optimizers(self, chain: list[OptimizerSpec]) -> list[OptimizerSpec]:
        return chain[:1]
