"""Standard errors of a problem's fitted constants."""

import math

import numpy as np
import torch

from nnode.leastsq import Covariance, flat_gradients
from nnode.tasks.pde.defaults import MAX_LM_WEIGHTS
from nnode.tasks.pde.solution import flat
from nnode.tasks.pde.stage import ProblemStage, residual_blocks


@torch.enable_grad()
def standard_errors(stage: ProblemStage) -> dict[str, float]:
    """Return each fitted constant's standard error, by name, with the network's weights as free unknowns.

    Only the measurements are noisy, each term with the variance of its own residuals. The result is NaN for a
    constant that the data do not determine, and for all if the network has no Jacobian or too many weights.
    """
    solution, batch = stage.solution, stage.uniform_batch(stage.points, np.random.default_rng(2))
    values, trained = solution.constants(), solution.trained()
    measured = [term for term in batch if term.role == "data"]
    count = sum(len(batch[term]) for term in measured)
    if not solution.network.has_jacobian or len(flat(trained)) > MAX_LM_WEIGHTS or count <= len(values):
        return dict.fromkeys(values, math.nan)
    covariance = Covariance(
        rows for term in batch for _, rows in residual_blocks(solution, term, batch[term])
    )
    noisy = []
    for term in measured:
        residuals, rows = map(torch.cat, zip(*residual_blocks(solution, term, batch[term]), strict=True))
        noisy.append((residuals.square().mean().item() * count / (count - len(values)), rows))
    gradients = torch.stack([flat_gradients(value.sum(), trained) for value in values.values()])
    errors = covariance.sandwich_errors(gradients, noisy)
    errors[((gradients != 0) & covariance.undetermined).any(1)] = math.nan
    return dict(zip(values, errors.tolist(), strict=True))
