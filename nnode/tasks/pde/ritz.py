"""The energy form (Deep Ritz): the integral of a density, with a penalty on the conditions.

An energy is no sum of squares, but Levenberg-Marquardt needs only a gradient and a curvature JᵀJ. The
curvature here is the density's Hessian in the network's outputs and their derivatives, which makes the step
a Newton step in function space (Müller and Zeinhofer's energy natural gradient). Each step has new points,
since on fixed ones a network lowers the sum without bound by hiding its slopes between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nnode.contract import Draw, Loss
from nnode.tasks.pde.geometry import Sample, Subdomain
from nnode.tasks.pde.solution import PointwiseJacobian, flat
from nnode.tasks.pde.stage import Batch, ProblemStage, residual_blocks, sharded
from nnode.tasks.pde.terms import Term, gradients

PENALTY = (10.0, 1000.0)
"""At the first and the last step. The error is of order 1/penalty, but a high one early stalls the fit."""
LAST_STEP = 0.02
"""The last step's part of a Newton step. Short steps average the noise of the quadrature away."""
QUADRATURE = 8
"""Points for the energy and its gradient, for each point of the costlier curvature."""
GRADIENT_POINTS = 2048
NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Quadrature:
    samples: Batch
    penalty: float
    step: float = 1.0
    seed: int = 0


class Ritz(ProblemStage):
    def weighted(self, term: Term, sample: Sample) -> Sample:
        """Energies keep their measure, relative to the domain's."""
        if not term.is_energy:
            return super().weighted(term, sample)
        interior = self.terms[0].subdomain
        assert isinstance(interior, Subdomain)
        return sample.reweighted(term.weight / interior.volume).to(self.solution.network.low)

    def batch(self, draw: Draw) -> Quadrature:
        progress = draw.step / max(draw.steps - 1, 1)
        penalty = PENALTY[0] * (PENALTY[1] / PENALTY[0]) ** progress
        if not draw.second_order:
            return Quadrature(self.minibatch(draw), penalty)
        rng, samples = draw.rng(), {}
        for term in self.terms:
            count = self.point_count(term, self.points) * (QUADRATURE if term.is_energy else 1)
            samples[term] = self.weighted(term, term.sample(count, rng))
        return Quadrature(sharded(samples, draw), penalty, LAST_STEP**progress, int(rng.integers(2**63)))

    def loss(self, batch: Quadrature) -> Loss:
        terms = {}
        for term, sample in batch.samples.items():
            columns = self.solution.scaled_values(term, sample)
            density = columns[:, 0] if term.is_energy else batch.penalty * columns.square().sum(1)
            terms[term.name] = (sample.weights * density).sum()
        total = torch.stack(list(terms.values())).sum()
        return Loss(
            total, {name: value.detach() for name, value in terms.items()}, total.new_zeros(0), count=1
        )

    def jacobian(self, batch: Quadrature) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks whose Jᵀr is half of the gradient, and whose JᵀJ is half of the curvature over `step`."""
        generator, weights = torch.Generator().manual_seed(batch.seed), self.parameters()
        gradient = torch.zeros_like(flat(weights))
        for term, sample in batch.samples.items():
            if not term.is_energy:
                yield from residual_blocks(self.solution, term, sample.reweighted(batch.penalty))
                continue
            for part in sample.split(GRADIENT_POINTS):
                energy = part.weights @ self.solution.scaled_values(term, part)[:, 0]
                gradient += flat(torch.autograd.grad(energy, weights, materialize_grads=True))
            few = sample[: -(-len(sample) // QUADRATURE)]
            for block in self.solution.jacobian_blocks(
                term, few.reweighted(len(sample) / len(few) / batch.step)
            ):
                yield (
                    torch.zeros_like(block.sample.weights),
                    block.jacobian(_root_of_curvature(block, generator)),
                )
        # One row carries the gradient, and is too small to add any curvature.
        yield gradient.new_full((1,), 1 / NEGLIGIBLE), gradient[None] * (NEGLIGIBLE / 2)

    def validate(self) -> dict[str, float]:
        """The last weights are the best: the penalty has risen, and the noise has been averaged out."""
        return {"energy": self.loss(Quadrature(self.validation_batch(), 0.0)).total.item()}


def _root_of_curvature(block: PointwiseJacobian, generator: torch.Generator) -> Tensor:
    """At each point, v·symbols for a random v whose vvᵀ is on average half of the weighted |Hessian|."""
    symbols = [value for symbol, value in block.scope.symbols.items() if not symbol.previous]
    weights = block.sample.weights

    def gradient(value: Tensor) -> list[Tensor]:
        found = gradients(value, symbols, create_graph=True)
        return [torch.zeros_like(weights) if gradient is None else gradient for gradient in found]

    hessian = torch.stack([torch.stack(gradient(partial), 1) for partial in gradient(block.values[0])], 1)
    values, vectors = torch.linalg.eigh(hessian.detach().nan_to_num(0, 0, 0))
    signs = 2 * torch.randint(2, values.shape, generator=generator).to(values) - 1
    lengths = signs * (values.abs() * weights[:, None] / 2).sqrt()
    return ((vectors * lengths[:, None]).sum(2) * torch.stack(symbols, 1)).sum(1)
