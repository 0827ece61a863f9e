"""Standard errors of `problem.parameters`, the numbers in an equation that are fitted to measurements."""

import math

import numpy as np
import torch

from nnode.leastsq import Covariance, flat_gradients
from nnode.tasks.pde.defaults import MAX_LM_WEIGHTS
from nnode.tasks.pde.solution import flat
from nnode.tasks.pde.stage import ProblemStage, residual_blocks


@torch.enable_grad()
def standard_errors(stage: ProblemStage) -> dict[str, float]:
    """Return each parameter's standard error, by name. It allows for the network's weights being fitted too.

    Only the measurements are noisy, each measured unknown with the variance of its own residuals. The result
    is NaN for a parameter that the data do not determine. It is NaN for all if there are no more measurements
    than parameters, or if the network is too large or of a kind whose Jacobian cannot be computed by point.
    """
    solution, batch = stage.solution, stage.uniform_batch(stage.points, np.random.default_rng(2))
    parameters, trained = solution.constants(), solution.trained()
    measured = [term for term in batch if term.role == "data"]
    count = sum(len(batch[term]) for term in measured)
    if not solution.network.has_jacobian or len(flat(trained)) > MAX_LM_WEIGHTS or count <= len(parameters):
        return dict.fromkeys(parameters, math.nan)
    covariance = Covariance(
        jacobian for term in batch for _, jacobian in residual_blocks(solution, term, batch[term])
    )
    # Each fitted parameter takes one degree of freedom from the residuals, which makes them too small.
    correction, variances_and_jacobians = count / (count - len(parameters)), []
    for term in measured:
        residuals, jacobian = map(torch.cat, zip(*residual_blocks(solution, term, batch[term]), strict=True))
        variances_and_jacobians.append((residuals.square().mean().item() * correction, jacobian))
    gradients = torch.stack([flat_gradients(value.sum(), trained) for value in parameters.values()])
    errors = covariance.sandwich_errors(gradients, variances_and_jacobians)
    errors[((gradients != 0) & covariance.undetermined).any(1)] = math.nan
    return dict(zip(parameters, errors.tolist(), strict=True))
