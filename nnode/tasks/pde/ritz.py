"""The energy form (Deep Ritz): minimise the integral of a density, with a penalty on the conditions.

An energy is no sum of squares, so Levenberg-Marquardt gets its gradient and a positive approximation of its
Hessian. That is JᵀHJ, where H is the density's Hessian in the network's outputs and their derivatives, and J
their Jacobian in the weights. The step is then a Newton step in function space, which Müller and Zeinhofer
call the energy natural gradient. Each step has new points: on fixed ones, a network lowers the sum without
bound by changing steeply between them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnode.contract import Draw, Loss
from nnode.leastsq import LocalModel, Quadratic, flat_gradients
from nnode.tasks.pde.geometry import Sample, Subdomain
from nnode.tasks.pde.solution import PointwiseJacobian
from nnode.tasks.pde.stage import Batch, ProblemStage, residual_blocks, sharded
from nnode.tasks.pde.terms import Term, gradients

FIRST_PENALTY, LAST_PENALTY = 10.0, 1000.0
"""The conditions' weight grows geometrically. The error is of order 1/penalty, but a high start is slow."""
LAST_STEP_SIZE = 0.02
"""Steps shrink geometrically to this part of a Newton step, which averages out the quadrature's noise."""
GRADIENT_OVERSAMPLING = 8
"""Points for the energy and its gradient, for each point of the costlier Hessian."""
GRADIENT_BLOCK_POINTS = 2048


@dataclass(frozen=True)
class RitzBatch:
    """One step's quadrature points, with the values of the schedules at that step."""

    samples: Batch
    penalty: float
    step_size: float = 1.0
    seed: int = 0
    """For the random estimate of the Hessian."""


class Ritz(ProblemStage):
    """Minimises the energy terms plus a penalty times the squared conditions. See `ProblemStage`."""

    def weighted(self, term: Term, sample: Sample) -> Sample:
        """As in the base class, but an energy's weights sum to its subdomain's measure over the domain's."""
        if not term.is_energy:
            return super().weighted(term, sample)
        interior = self.terms[0].subdomain
        assert isinstance(interior, Subdomain)
        return sample.reweighted(term.weight / interior.volume).to(self.solution.network.low)

    def batch(self, draw: Draw) -> RitzBatch:
        """Return new uniform points, with this step's penalty and step size."""
        progress = draw.step / max(draw.steps - 1, 1)
        penalty = FIRST_PENALTY * (LAST_PENALTY / FIRST_PENALTY) ** progress
        if not draw.second_order:
            return RitzBatch(self.minibatch(draw), penalty)
        rng, samples = draw.rng(), {}
        for term in self.terms:
            count = self.point_count(term, self.points) * (GRADIENT_OVERSAMPLING if term.is_energy else 1)
            samples[term] = self.weighted(term, term.sample(count, rng))
        return RitzBatch(sharded(samples, draw), penalty, LAST_STEP_SIZE**progress, int(rng.integers(2**63)))

    def loss(self, batch: RitzBatch) -> Loss:
        """Return the scaled energy plus the penalised conditions."""
        terms = {}
        for term, sample in batch.samples.items():
            values = self.solution.scaled_values(term, sample)
            density = values[:, 0] if term.is_energy else batch.penalty * values.square().sum(1)
            terms[term.name] = (sample.weights * density).sum()
        total = torch.stack(list(terms.values())).sum()
        return Loss(total, {name: value.detach() for name, value in terms.items()}, count=1)

    def jacobian(self, batch: RitzBatch) -> LocalModel:
        """Yield the conditions as residuals with their Jacobian, and each energy's gradient and Hessian.

        The energy's Hessian is divided by the step size, which shortens the step by that factor.
        """
        generator = torch.Generator().manual_seed(batch.seed)
        for term, sample in batch.samples.items():
            if not term.is_energy:
                yield from residual_blocks(self.solution, term, sample.reweighted(batch.penalty))
                continue
            for part in sample.split(GRADIENT_BLOCK_POINTS):
                energy = part.weights @ self.solution.scaled_values(term, part)[:, 0]
                yield Quadratic(gradient=flat_gradients(energy, self.parameters()))
            subset = sample[: math.ceil(len(sample) / GRADIENT_OVERSAMPLING)]
            subset = subset.reweighted(len(sample) / len(subset) / batch.step_size)
            for block in self.solution.jacobian_blocks(term, subset):
                yield Quadratic(hessian_factor=_hessian_factor(block, generator))

    def validate(self) -> dict[str, float]:
        """Return the energy on the validation points, for the log.

        There is no `loss`, so the last weights are kept: they have the highest penalty and the least noise.
        """
        return {"energy": self.loss(RitzBatch(self.validation_batch(), 0.0)).total.item()}


def _hessian_factor(block: PointwiseJacobian, generator: torch.Generator) -> Tensor:
    """Return a matrix F [points, weights] whose FᵀF is an unbiased estimate of Σ w·Jᵀ|H|J over the points.

    At a point, w is the quadrature weight, H the density's Hessian in the symbols, and J the symbols'
    Jacobian in the weights. |H| has the absolute eigenvalues of H, so that the step descends. An exact factor
    would need a row for each symbol. The one row here is vᵀJ, where v is the sum of H's eigenvectors, each
    times √(w·|eigenvalue|) and a random sign, so that the mean of vvᵀ is w·|H|.
    """
    symbols = [value for symbol, value in block.scope.symbols.items() if not symbol.previous]
    weights = block.sample.weights

    def partials(value: Tensor) -> list[Tensor]:
        found = gradients(value, symbols, create_graph=True)
        return [torch.zeros_like(weights) if partial is None else partial for partial in found]

    hessian = torch.stack([torch.stack(partials(first), 1) for first in partials(block.values[0])], 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(hessian.detach().nan_to_num(0, 0, 0))
    signs = 2 * torch.randint(2, eigenvalues.shape, generator=generator).to(eigenvalues) - 1
    lengths = signs * (eigenvalues.abs() * weights[:, None]).sqrt()
    v = (eigenvectors * lengths[:, None]).sum(2)
    return block.jacobian((v * torch.stack(symbols, 1)).sum(1))
