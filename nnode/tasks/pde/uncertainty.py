"""Standard errors of fitted constants."""

import math

import numpy as np
import torch

from nnode.tasks.pde.defaults import MAX_LM_WEIGHTS
from nnode.tasks.pde.solution import flat
from nnode.tasks.pde.stage import ProblemStage, residual_blocks

RIDGE = 1e-13
"""Relative to the largest curvature. It settles the weights that change nothing."""


@torch.enable_grad()
def standard_errors(stage: ProblemStage) -> dict[str, float]:
    """How far the measurements' scatter moves each constant, with the network free to follow.

    To first order, noise ε in the residuals moves the weights by (JᵀJ)⁻¹Jᵀε. NaN where that is not known.
    """
    solution, batch = stage.solution, stage.uniform_batch(stage.points, np.random.default_rng(2))
    values, trained = solution.constants(), solution.trained()
    measured = [term for term in batch if term.role == "data"]
    size, count = len(flat(trained)), sum(len(batch[term]) for term in measured)
    if not solution.network.supports_jets or size > MAX_LM_WEIGHTS or count <= len(values):
        return dict.fromkeys(values, math.nan)
    curvature = solution.network.low.new_zeros(size, size, dtype=torch.float64)
    for term, sample in batch.items():
        for _, rows in residual_blocks(solution, term, sample):
            curvature.addmm_(rows.double().T, rows.double())
    curvature.diagonal().add_(RIDGE * curvature.diagonal().max())
    gradients = [
        torch.autograd.grad(one.sum(), trained, retain_graph=True, materialize_grads=True)
        for one in values.values()
    ]
    responses = torch.linalg.solve_ex(curvature, torch.stack([flat(one) for one in gradients], 1).double())[0]
    variances = responses.new_zeros(len(values))
    for term in measured:
        blocks = [(r, rows.double() @ responses) for r, rows in residual_blocks(solution, term, batch[term])]
        residuals, moves = map(torch.cat, zip(*blocks, strict=True))
        variances += residuals.square().mean() * moves.square().sum(0)
    return dict(zip(values, (variances * count / (count - len(values))).sqrt().tolist(), strict=True))
