"""The residual form: least squares at collocation points, which are resampled adaptively."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from numpy.random import Generator
from torch import Tensor

from nnode.contract import Draw, Loss
from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.jets import with_lower_orders
from nnode.tasks.pde.marching import TimeMarching, TimeWindow
from nnode.tasks.pde.solution import CHUNK_POINTS, flat
from nnode.tasks.pde.stage import Batch, ProblemStage, residual_blocks, sharded
from nnode.tasks.pde.terms import Term

CANDIDATES = 5
"""Uniform candidate points for each collocation point that is chosen among them."""
GRADIENT_WEIGHT = 2.0
"""The weight of the solution's gradient norm in the sampling density, where the residual's is 1.

It keeps points on a steep front once the residual there is small, which makes the front more accurate.
"""
MIN_WINDOW_POINTS = 0.5
"""A time window gets points in proportion to its length, which saves time, but at least this part."""
FINAL_FRACTION = 0.12
"""The part of the steps, at the end, that has more points."""
FINAL_POINT_FACTOR = 3
"""How many times more points those steps have.

The position of a steep front barely changes the residual, so it drifts with the sampling noise, and only more
points reduce that drift.
"""


class Collocation(ProblemStage):
    """Minimises the weighted mean squared residuals of all terms. The arguments are `ProblemStage`'s.

    A first-order optimiser gets new uniform points at each step. A second-order one gets adaptive points,
    which stay for `resample_every` steps. They are kept in `scratch`, so that a resumed run finds them.
    """

    marching: TimeMarching | None = None
    """For an initial-value problem, what limits the points to a growing window of time."""
    resample_every = 4
    """Steps of a second-order optimiser on the same points."""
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
        rng, window, horizon = draw.rng(), None, float(self.scratch.get("horizon", 0.0))
        if self.marching is not None and horizon < 1:
            window = self._time_window(self.marching, draw.step / draw.steps, horizon, rng)
            self.scratch["horizon"] = torch.tensor(window.horizon, dtype=torch.float64)
        points = self.points * (FINAL_POINT_FACTOR if draw.step >= (1 - FINAL_FRACTION) * draw.steps else 1)
        for term in self.terms:
            if term.role != "data":
                tensors = self.weighted(term, self._adaptive_sample(term, points, window, rng)).tensors()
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

    def _time_window(
        self, marching: TimeMarching, progress: float, horizon: float, rng: Generator
    ) -> TimeWindow:
        """Measure the residuals at uniform points, and return the time window that they allow."""
        initial = 0.0
        for term in self.terms[1:]:
            sample = term.sample(self.point_count(term, self.points), rng)
            if not marching.relative_time(sample.points).any():
                initial += self._residual_norms(term, sample).square().mean().item()
        sample = self.terms[0].sample(2 * self.points, rng)
        return marching.window(
            sample.points, self._residual_norms(self.terms[0], sample), initial, progress, horizon
        )

    def _gradient_norms(self, points: Tensor) -> Tensor:
        """Return the norm of the network's gradient at each point, in scaled coordinates and unknowns."""
        network = self.solution.network
        first = with_lower_orders((axis,) for axis in range(points.shape[1]))
        units = network.radius[:, None, None] / network.scale
        parts = [network.jet(part.to(units), first)[1:] * units for part in points.split(CHUNK_POINTS)]
        return torch.cat(parts, 1).square().sum((0, 2)).sqrt().double().cpu()

    def _adaptive_sample(self, term: Term, points: int, window: TimeWindow | None, rng: Generator) -> Sample:
        """Draw the term's points within `window`, more densely where the residual or gradient is large."""
        count = self.point_count(term, points)
        candidates = term.sample(CANDIDATES * count, rng)
        candidates = replace(candidates, weights=torch.ones_like(candidates.weights))
        if window is not None and (early := candidates[window.contains(candidates.points)]):
            candidates = early.reweighted(window.weights(early.points))
            count = round(count * max(window.horizon, MIN_WINDOW_POINTS))
        if len(candidates) <= count:
            return candidates
        density = (
            1
            + _over_mean(self._residual_norms(term, candidates))
            + GRADIENT_WEIGHT * _over_mean(self._gradient_norms(candidates.points))
        )
        # Systematic sampling along the Sobol sequence. A point that is hit twice counts twice.
        edges = (density.cumsum(0) * (count / density.sum()) + rng.random()).floor()
        hits = edges.diff(prepend=edges.new_zeros(1))
        # Importance weights 1/density would give back the uniform loss, and weights of 1 would neglect the
        # smooth parts of the solution. The square root lies between the two.
        return candidates.reweighted(hits / density.sqrt())[hits > 0]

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


def _over_mean(sizes: Tensor) -> Tensor:
    """Return `sizes` divided by their mean, with 0 wherever that is not finite."""
    return (sizes / sizes.mean()).nan_to_num(0, 0)
