"""The conditional modes: the most likely locals of each block, with the weights and variances held fixed.

A *block* is one window of a record, and its *locals* u are its random effects, then its initial state if that
is fitted. They minimise ℓ(u) = Σ [ln(2πv) + r²/v] + Σ prior·(u − centre)², where each observation has the
residual r and the variance v. The first step is Fisher's scoring. Near the minimum BFGS updates correct that
curvature, which is far from the true one if a record has few observations.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnode.tasks.dynamics.likelihood.differences import Expansion, expand
from nnode.tasks.dynamics.likelihood.innovations import Innovations, deviance, precision

MAX_ITERATIONS = 40
TOLERANCE = 1e-8
"""A block has converged once a Newton step promises less. ln L depends on its effects to first order."""
SOLVER_NOISE = 1e-7
"""A step may raise ℓ by this much, or the solver's error would stop the search short of `TOLERANCE`."""
QUADRATIC_REGION = 1.0
"""Where a step promises less than this, ℓ is taken to be quadratic, and BFGS updates begin."""
MAX_STEP, BACKTRACK, MIN_STEP = 1.5, 0.25, 1e-3
"""The longest step of any local, what a rejected step is multiplied by, and the part at which to give up."""
RIDGE = 1e-10
"""Relative to a block's largest curvature. It keeps a start in place if no observation depends on it."""


class Conditional(NamedTuple):
    """The locals of each block at their most likely values."""

    local: Tensor
    """[blocks, locals]"""
    value: Tensor
    """[blocks]: ℓ there, which is infinite if the block cannot be simulated."""
    information: Tensor
    """[blocks, locals, locals]: half of ℓ's expected Hessian, the precision of the locals given the data."""


def prior_precision(innovations: Innovations, start: float = 0.0) -> Tensor:
    """Return [locals]: 1/spread² for each effect, and `start` for each fitted state."""
    effects = (-2 * innovations.variability.log_spread.detach()).exp()
    return torch.cat([effects, effects.new_full((len(innovations.local) - len(effects),), start)])


def whitened(expansion: Expansion) -> Tensor:
    """Return [blocks, 2, cells, axes]: rows whose Gram matrix is the observations' Fisher information."""
    weights = precision(expansion.value[:, 1]).sqrt()
    return expansion.first * torch.stack([weights, torch.full_like(weights, 0.5**0.5)], 1)[..., None]


def deviance_derivatives(value: Tensor) -> Tensor:
    """Return [blocks, 2, cells]: the derivatives of the deviance in the innovations `value`."""
    weighted = value[:, 0] * precision(value[:, 1])
    return torch.stack([2 * weighted, 1 - value[:, 0] * weighted], 1)


def solve(curvature: Tensor, right: Tensor) -> Tensor:
    """Return curvature⁻¹·right for [blocks, locals, locals] and [blocks, locals, k], or 0 if that fails."""
    if not curvature.shape[1]:
        return right
    diagonal = curvature.diagonal(dim1=1, dim2=2)
    ridge = RIDGE * diagonal + RIDGE**2 * diagonal.amax(1, keepdim=True) + RIDGE**4
    return torch.linalg.solve_ex(curvature + ridge.diag_embed(), right)[0].nan_to_num(0.0, 0.0, 0.0)


@torch.no_grad()
def fit_locals(innovations: Innovations, guess: Tensor, start_precision: float = 0.0) -> Conditional:
    """Minimise ℓ in each block.

    Args:
        innovations: The model and its data.
        guess: [blocks, locals], where to start.
        start_precision: That of a prior which draws each hidden state to its typical start. Default: none.
    """
    system, effects = innovations.system, innovations.effects
    prior = prior_precision(innovations, start_precision)
    prior[effects:][[state for state in system.measured if len(prior) > effects]] = 0
    centre = innovations.first_locals(system.centre[None])

    def evaluate(blocks: Tensor, local: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ℓ, half of its gradient and half of its expected Hessian."""
        near = expand(innovations, blocks, innovations.coordinates(local), innovations.local, [])
        rows, prior_gradient = whitened(near).flatten(1, 2), prior * (local - centre)
        data_gradient = torch.einsum("bkc,bkcl->bl", deviance_derivatives(near.value), near.first) / 2
        return (
            deviance(near.value) + (prior_gradient * (local - centre)).sum(1),
            data_gradient + prior_gradient,
            rows.mT @ rows + prior.diag(),
        )

    local = guess.clone()
    value, gradient, information = evaluate(torch.arange(len(local), device=local.device), local)
    curvature, length = information.clone(), torch.ones_like(value)
    for _ in range(MAX_ITERATIONS if innovations.local else 0):
        step = -solve(curvature, gradient[..., None])[..., 0]
        promise = -(step * gradient).sum(1)
        (active,) = ((promise > TOLERANCE) & (length > MIN_STEP) & (value < math.inf)).nonzero(as_tuple=True)
        if not len(active):
            break
        step = (step * (length * (MAX_STEP / step.abs().amax(1)).clamp(max=1))[:, None])[active]
        trial = evaluate(active, local[active] + step)
        better = trial[0] <= value[active] + SOLVER_NOISE
        length[active] = torch.where(better, (2 * length[active]).clamp(max=1), BACKTRACK * length[active])
        moved, step = active[better], step[better]
        new_value, new_gradient, new_information = (part[better] for part in trial)
        change = new_gradient - gradient[moved]
        updates = (promise[moved] < QUADRATIC_REGION) & ((change * step).sum(1) > 0)
        curvature[moved] = torch.where(
            updates[:, None, None], bfgs_update(curvature[moved], step, change), new_information
        )
        local[moved] += step
        value[moved], gradient[moved], information[moved] = new_value, new_gradient, new_information
    return Conditional(local, value, information)


def bfgs_update(curvature: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """Return the curvature that agrees with the gradient's `change` over `step`, both [..., unknowns]."""
    step, change = step[..., None], change[..., None]
    expected = curvature @ step
    return curvature + change @ change.mT / (change.mT @ step) - expected @ expected.mT / (expected.mT @ step)
