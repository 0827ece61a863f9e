"""The base of the training stages: how many points each term gets, and the iterates of Picard's method."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nnode.contract import Draw, Stage
from nnode.tasks.pde.geometry import Sample
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.terms import Term

Batch = dict[Term, Sample]
"""Each term's points, weighted as in the loss."""

MIN_POINTS = 16
"""The fewest points that a term gets."""
BOUNDARY_DENSITY = 3
"""How many times denser a condition's points are than a grid with the interior's spacing would be."""
VALIDATION_FACTOR = 4
"""Validation points for each training point."""


class ProblemStage(Stage):
    """A training stage on a list of terms. Subclasses define the batch and the loss.

    Args:
        solution: the model to train.
        terms: the terms of the loss, with the equation first.
        points: the number of points in the interior. The other terms get theirs in proportion.
        scratch: the task's training state, which checkpoints store.
    """

    def __init__(
        self, solution: Solution, terms: list[Term], points: int, scratch: dict[str, Tensor]
    ) -> None:
        self.solution, self.terms, self.points, self.scratch = solution, terms, points, scratch
        self.least_squares = solution.network.has_jacobian
        self.is_picard_iterate = False
        """Whether this stage is one iterate of Picard's method."""

    def parameters(self) -> list[Tensor]:
        """Return the network's weights and the fitted parameters."""
        return self.solution.trained()

    def point_count(self, term: Term, points: int) -> int:
        """Return how many points `term` gets when the interior gets `points`.

        A grid of n points in D dimensions puts n^(d/D) on a unit face of d dimensions. A condition gets
        `BOUNDARY_DENSITY` times that, and at most half of n.
        """
        if isinstance(term.subdomain, Sample):
            return len(term.subdomain)
        codimension_share = 1 - term.subdomain.dimension / len(self.solution.variables.axes)
        share = (
            min(BOUNDARY_DENSITY * term.subdomain.relative_size / points**codimension_share, 0.5)
            if codimension_share
            else 1.0
        )
        return max(round(points * share), MIN_POINTS)

    def weighted(self, term: Term, sample: Sample) -> Sample:
        """Return the sample in the network's dtype and device, with weights that sum to the term's weight.

        That of measurements is multiplied by `scratch["data_factor"]`, if training has set one.
        """
        factor = float(self.scratch.get("data_factor", 1.0)) if term.role == "data" else 1.0
        return sample.reweighted(factor * term.weight / sample.weights.sum()).to(self.solution.network.low)

    def uniform_batch(self, points: int, rng: Generator) -> Batch:
        """Return uniform points for each term, `points` of them in the interior, and all measurements."""
        return {
            term: self.weighted(term, term.sample(self.point_count(term, points), rng)) for term in self.terms
        }

    def validation_batch(self) -> Batch:
        """Return the same uniform points on every call, with the validation measurements if there are any."""
        batch = self.uniform_batch(VALIDATION_FACTOR * self.points, np.random.default_rng(1))
        return batch | {term: self.weighted(term, term.validation) for term in batch if term.validation}

    def minibatch(self, draw: Draw) -> Batch:
        """Return new uniform points for a first-order step, and at most a batch of the measurements."""
        size, rng, batch = draw.batch_size or self.points, draw.rng(), {}
        for term in self.terms:
            sample = term.sample(self.point_count(term, size), rng)
            if term.role == "data" and draw.batch_size and len(sample) > size:
                sample = sample[torch.from_numpy(rng.choice(len(sample), size, replace=False))]
            batch[term] = self.weighted(term, sample)
        return sharded(batch, draw)

    def begin(self) -> None:
        """In a Picard iteration, make the present network the previous iterate."""
        if self.is_picard_iterate:
            self.solution.store_iterate()

    def end(self) -> None:
        """In a Picard iteration, append this iterate's largest change to `scratch["changes"]`."""
        if self.is_picard_iterate:
            points = self.terms[0].sample(self.points, np.random.default_rng(1)).points
            change = self.solution.change(points)[None]
            self.scratch["changes"] = torch.cat([self.scratch.get("changes", change[:0]), change])
            self.solution.store_iterate()


def sharded(batch: Batch, draw: Draw) -> Batch:
    """Return this process's points, weighted so that the mean of the processes' losses is the whole loss."""
    if draw.processes == 1:
        return batch
    parts = {term: sample[draw.shard(torch.arange(len(sample)))] for term, sample in batch.items()}
    return {
        term: part.reweighted(draw.processes) if len(part) < len(batch[term]) else part
        for term, part in parts.items()
    }


def residual_blocks(solution: Solution, term: Term, sample: Sample) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the term's weighted residuals [n] and their Jacobian [n, weights], a block at a time."""
    for block in solution.jacobian_blocks(term, sample):
        for column in block.values:
            residuals = column * block.sample.weights.sqrt()
            yield residuals.detach(), block.jacobian(residuals)
