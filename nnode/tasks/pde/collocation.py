"""The residual form: least squares at collocation points, which move to where the residual is large."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from numpy.random import Generator
from torch import Tensor

from nnode.contract import Draw, Loss
from nnode.tasks.pde.fit import Batch, Fit, residual_blocks, sharded
from nnode.tasks.pde.jets import closure
from nnode.tasks.pde.marching import Front, March
from nnode.tasks.pde.places import Sample
from nnode.tasks.pde.solution import CHUNK, flat
from nnode.tasks.pde.terms import Term

CANDIDATES = 5
"""Even points from which each collocation point is chosen."""
SLOPE_SHARE = 2.0
"""Points that follow the slope, for each that follows the residual and each that is spread evenly."""
FINISH, FINISH_POINTS = 0.12, 3
"""The last part of the steps has this many times the points. What barely changes the residual, such as the
place of a front, follows the chance of each draw, and only more points hold it still."""


class Collocation(Fit):
    march: March | None = None
    period = 4
    """Steps of a second-order optimiser on the same points."""

    def batch(self, draw: Draw) -> Batch:
        if not draw.second_order:
            return self.fresh(draw)
        stamp = [draw.stage, draw.step // self.period]
        if "drawn" not in self.scratch or self.scratch["drawn"].tolist() != stamp:
            self.scratch["drawn"] = torch.tensor(stamp)
            self._redraw(draw)
        return sharded({term: self._kept(term) for term in self.terms}, draw)

    @torch.no_grad()
    def _redraw(self, draw: Draw) -> None:
        rng, front, horizon = draw.rng(), None, float(self.scratch.get("horizon", 0.0))
        if self.march is not None and horizon < 1:
            front = self._front(self.march, draw.step / draw.steps, horizon, rng)
            self.scratch["horizon"] = torch.tensor(front.horizon, dtype=torch.float64)
        points = self.points * (FINISH_POINTS if draw.step >= (1 - FINISH) * draw.steps else 1)
        for term in self.terms:
            if term.role != "data":
                tensors = self.weighted(term, self._adapted(term, points, front, rng)).tensors()
                self.scratch |= {f"{term.name}.{name}": tensor for name, tensor in tensors.items()}

    def _kept(self, term: Term) -> Sample:
        if isinstance(term.place, Sample):
            return self.weighted(term, term.place)
        keys = {field.name: f"{term.name}.{field.name}" for field in fields(Sample)}
        return Sample(**{name: self.scratch[key] for name, key in keys.items() if key in self.scratch})

    def _residuals(self, term: Term, sample: Sample) -> Tensor:
        return self.solution.columns(term, sample.to(self.solution.network.low)).norm(dim=1).double().cpu()

    def _front(self, march: March, spent: float, horizon: float, rng: Generator) -> Front:
        initial = 0.0
        for term in self.terms[1:]:
            sample = term.sample(self.count(term, self.points), rng)
            if not march.progress(sample.points).any():
                initial += self._residuals(term, sample).square().mean().item()
        sample = self.terms[0].sample(2 * self.points, rng)
        return march.front(sample.points, self._residuals(self.terms[0], sample), initial, spent, horizon)

    def _slopes(self, points: Tensor) -> Tensor:
        network = self.solution.network
        first = closure((axis,) for axis in range(points.shape[1]))
        units = network.radius[:, None, None] / network.scale
        parts = [network.jet(part.to(units), first)[1:] * units for part in points.split(CHUNK)]
        return torch.cat(parts, 1).square().sum((0, 2)).sqrt().double().cpu()

    def _adapted(self, term: Term, points: int, front: Front | None, rng: Generator) -> Sample:
        """Points drawn with a density that rises with the residual and with the solution's slope."""
        count = self.count(term, points)
        pool = term.sample(CANDIDATES * count, rng)
        pool = replace(pool, weights=torch.ones_like(pool.weights))
        if front is not None and (early := pool[front.reaches(pool.points)]):
            pool, count = early.times(front.weights(early.points)), round(count * max(front.horizon, 0.5))
        if len(pool) <= count:
            return pool
        density = (
            1 + _relative(self._residuals(term, pool)) + SLOPE_SHARE * _relative(self._slopes(pool.points))
        )
        # Systematic sampling along the Sobol sequence. A point that is hit twice counts twice.
        edges = (density.cumsum(0) * (count / density.sum()) + rng.random()).floor()
        hits = edges.diff(prepend=edges.new_zeros(1))
        # Dividing by the density itself would undo the emphasis; not dividing would starve the quiet parts.
        return pool.times(hits / density.sqrt())[hits > 0]

    def loss(self, batch: Batch) -> Loss:
        residuals = {
            term.name: self.solution.columns(term, sample) * sample.weights.sqrt()[:, None]
            for term, sample in batch.items()
        }
        whole = flat(residuals.values())
        terms = {name: residual.detach().square().sum() for name, residual in residuals.items()}
        return Loss(whole.square().sum(), terms, whole, count=1)

    def jacobian(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        for term, sample in batch.items():
            yield from residual_blocks(self.solution, term, sample)

    def validate(self) -> dict[str, float]:
        if self.march is not None and (horizon := float(self.scratch.get("horizon", 1.0))) < 1:
            return {"loss": math.inf, "horizon": horizon}
        return {"loss": self.loss(self.unseen()).total.item()}


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.mean()).nan_to_num(0, 0)
