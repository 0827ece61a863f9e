"""What the residual and the energy form share: points for each term, and the iterates of Picard's method."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nnode.contract import Draw, Stage
from nnode.tasks.pde.places import Sample
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.terms import Term

Batch = dict[Term, Sample]
"""Each term's points, weighted as in the loss."""

LEAST_POINTS = 16
BOUNDARY_DENSITY = 3
"""Points of a condition for each one that the interior's spacing would put there."""
CHECK_POINTS = 4
"""Validation points for each training point."""


class Fit(Stage):
    def __init__(
        self, solution: Solution, terms: list[Term], points: int, scratch: dict[str, Tensor]
    ) -> None:
        self.solution, self.terms, self.points, self.scratch = solution, terms, points, scratch
        self.least_squares = solution.network.carries_jets
        self.iterates = False
        """Whether this stage is one iterate of Picard's method."""

    def parameters(self) -> list[Tensor]:
        return self.solution.trained()

    def count(self, term: Term, points: int) -> int:
        """A term's points when the interior has `points`."""
        if isinstance(term.place, Sample):
            return len(term.place)
        missing = 1 - term.place.dimension / len(self.solution.space.axes)
        share = min(BOUNDARY_DENSITY * term.place.size / points**missing, 0.5) if missing else 1.0
        return max(round(points * share), LEAST_POINTS)

    def weighted(self, term: Term, sample: Sample) -> Sample:
        """The sample on the network's device, with weights that sum to the term's."""
        return sample.times(term.weight / sample.weights.sum()).to(self.solution.network.low)

    def even(self, points: int, rng: Generator) -> Batch:
        return {term: self.weighted(term, term.sample(self.count(term, points), rng)) for term in self.terms}

    def unseen(self) -> Batch:
        """The same validation points on every call, with the held-out measurements where there are some."""
        batch = self.even(CHECK_POINTS * self.points, np.random.default_rng(1))
        return batch | {term: self.weighted(term, term.held_out) for term in batch if term.held_out}

    def fresh(self, draw: Draw) -> Batch:
        """New points for a first-order step, with a part of the measurements."""
        size, rng, batch = draw.batch_size or self.points, draw.rng(), {}
        for term in self.terms:
            sample = term.sample(self.count(term, size), rng)
            if term.role == "data" and draw.batch_size and len(sample) > size:
                sample = sample[torch.from_numpy(rng.choice(len(sample), size, replace=False))]
            batch[term] = self.weighted(term, sample)
        return sharded(batch, draw)

    def begin(self) -> None:
        if self.iterates:
            self.solution.freeze()

    def end(self) -> None:
        if self.iterates:
            points = self.terms[0].sample(self.points, np.random.default_rng(1)).points
            change = self.solution.change(points)[None]
            self.scratch["changes"] = torch.cat([self.scratch.get("changes", change[:0]), change])
            self.solution.freeze()


def sharded(batch: Batch, draw: Draw) -> Batch:
    """This process's points, weighted so that the mean of the processes' losses is the whole loss."""
    if draw.processes == 1:
        return batch
    parts = {term: sample[draw.shard(torch.arange(len(sample)))] for term, sample in batch.items()}
    return {
        term: part.times(draw.processes) if len(part) < len(batch[term]) else part
        for term, part in parts.items()
    }


def residual_blocks(solution: Solution, term: Term, sample: Sample) -> Iterator[tuple[Tensor, Tensor]]:
    """The term's weighted residuals and their Jacobian, a block of points at a time."""
    for block in solution.linearised(term, sample):
        for column in block.columns:
            residuals = column * block.sample.weights.sqrt()
            yield residuals.detach(), block.jacobian(residuals)
