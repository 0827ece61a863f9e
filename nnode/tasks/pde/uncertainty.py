"""Standard errors of `problem.parameters`, the numbers in an equation that are fitted to measurements."""

import math

import numpy as np
import torch
from torch import Tensor

from nnode.leastsq import Covariance, flat_gradients
from nnode.leastsq.covariance import are_correlated
from nnode.tasks.pde.defaults import MAX_LM_WEIGHTS
from nnode.tasks.pde.solution import flat
from nnode.tasks.pde.stage import ProblemStage, residual_blocks


def _autocorrelation(residuals: np.ndarray) -> float:
    """Return the lag-1 autocorrelation of `residuals` [n], or 0 if chance could explain it."""
    products, count = residuals[1:] * residuals[:-1], len(residuals)
    if not are_correlated(products):
        return 0.0
    correlation = products.sum() / residuals.dot(residuals)
    # A fit absorbs part of a slow drift, so the residuals understate it (Kendall 1954).
    return min(correlation + (1 + 3 * correlation) / count, 1 - 1 / count)


def _for_independent_noise(jacobian: Tensor, residuals: Tensor, points: Tensor) -> Tensor:
    """Return LᵀJ, where the measurements' noise is L times independent noise of the same variance.

    The noise is taken as a first-order autoregression along the coordinate in which neighbouring `residuals`
    [n] are most alike, as when a sensor drifts in time. `points` [n, coordinates] says where they lie, and
    `jacobian` [n, weights] has their rows of J.
    """
    from scipy.signal import lfilter

    coordinates, values = points.cpu().numpy().T, residuals.cpu().numpy()
    # In each order one coordinate changes fastest.
    orders = [np.lexsort(np.roll(coordinates, -axis, 0)) for axis in range(len(coordinates))]
    order = max(orders, key=lambda order: _autocorrelation(values[order]))
    correlation = _autocorrelation(values[order])
    # A disturbance acts on its own measurement, and less and less on all later ones.
    rows = lfilter([1], [1, -correlation], jacobian.cpu().numpy()[order[::-1]], axis=0)
    rows[:-1] *= (1 - correlation**2) ** 0.5
    return torch.from_numpy(rows).to(jacobian)


@torch.enable_grad()
def standard_errors(stage: ProblemStage) -> dict[str, float]:
    """Return each parameter's standard error, by name. It allows for the network's weights being fitted too.

    Only the measurements are noisy, each measured unknown with the variance and the autocorrelation of its
    own residuals. The result is NaN for a parameter that the data do not determine. It is NaN for all if
    there are no more measurements than parameters, or if the network is too large or of a kind whose Jacobian
    cannot be computed by point.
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
        jacobian = _for_independent_noise(jacobian, residuals, batch[term].points)
        variances_and_jacobians.append((residuals.square().mean().item() * correction, jacobian))
    gradients = torch.stack([flat_gradients(value.sum(), trained) for value in parameters.values()])
    errors = covariance.sandwich_errors(gradients, variances_and_jacobians)
    errors[((gradients != 0) & covariance.undetermined).any(1)] = math.nan
    return dict(zip(parameters, errors.tolist(), strict=True))
