"""−2 ln L with the random effects integrated out, by first-order conditional estimation with interaction.

A block adds ℓ(û) + ln|Ω| + ln|H|. Here û are its most likely locals, Ω is the covariance of the effects, and
H is their Fisher information at û, the prior's included. A fitted start is maximised over, not integrated.

A block's *locals* are its random effects, followed by its initial state if that is fitted. ℓ is −2 ln of the
density of its observations given the locals, plus uᵀΩ⁻¹u of the effects u. The *shared* unknowns are those of
all blocks: first the `common` ones (weights and noise), then the log standard deviation of each effect.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nnode.leastsq import BlockJacobian
from nnode.tasks.dynamics.likelihood.conditional import (
    Conditional,
    deviance_derivatives,
    prior_precision,
    solve,
    whitened,
)
from nnode.tasks.dynamics.likelihood.differences import Expansion, expand
from nnode.tasks.dynamics.likelihood.innovations import Innovations, precision
from nnode.tasks.dynamics.likelihood.recursion import expand_filter
from nnode.tasks.dynamics.systems.stochastic import StochasticNeural

CHUNK_CELLS = 2**22
"""Second derivatives that are held at once."""


class Linearisation(NamedTuple):
    """−2 ln L near the present shared unknowns."""

    gradient: Tensor
    """[blocks, shared], of each block's term."""
    information: Tensor
    """[shared, shared]: the Fisher information, which is half of the expected Hessian."""
    sensitivity: Tensor
    """[blocks, locals, shared]: how the most likely locals change with the shared unknowns."""


def minus_2_log_likelihood(innovations: Innovations, conditional: Conditional) -> float:
    """Return −2 ln L with all of its constants, or infinity if a block cannot be simulated."""
    effects, variability = innovations.effects, innovations.variability
    volume = (
        conditional.information[:, :effects, :effects].logdet() + 2 * variability.log_spread.detach().sum()
    )
    total = float((conditional.value + volume).sum().nan_to_num(torch.inf, torch.inf, torch.inf))
    return total + variability.log_jacobian(innovations.windows.outputs)


@torch.no_grad()
def linearise(innovations: Innovations, local: Tensor) -> Linearisation:
    """Differentiate −2 ln L in the shared unknowns, given the most likely locals `local` [blocks, locals]."""
    system, coordinates = innovations.system, innovations.coordinates(local)
    axes = list(range(coordinates.shape[1]))
    # ln|H| is made of first derivatives in the locals, so its gradient needs second ones in a local.
    crossed = innovations.local if innovations.effects else []
    cells = innovations.windows.outputs[:, 0].numel() * len(axes) * (1 + len(crossed))
    parts = []
    for blocks in torch.arange(len(local), device=local.device).split(max(CHUNK_CELLS // cells, 1)):
        if isinstance(system, StochasticNeural):
            near = expand_filter(innovations, blocks)
        else:
            near = expand(innovations, blocks, coordinates[blocks], axes, crossed)
        parts.append((*_gradient(innovations, near, local[blocks]), _information(innovations, near)))
    gradient, sensitivity, information = map(torch.cat, zip(*parts, strict=True))
    return Linearisation(gradient, information.sum(0), sensitivity)


def _gradient(innovations: Innovations, near: Expansion, local: Tensor) -> tuple[Tensor, Tensor]:
    """Return `Linearisation.gradient` and `Linearisation.sensitivity` for some blocks.

    `near` holds their residuals and log variances, with derivatives, at their most likely locals `local`.

    The locals minimise ℓ but not ln|H|, so their response to the shared unknowns is part of the gradient. The
    implicit function theorem gives it from the exact Hessian of ℓ. The expected Hessian is used instead where
    the exact one is not positive definite, and in a model without effects.

    `near.value` is [b, k, c], `near.first` [b, k, c, d] and `near.second` [b, k, c, l, d]. Here and in the
    subscripts, b is the block, k = 0 the residual and k = 1 the log variance, c the observation, d a
    coordinate, l a local, and e a local that is an effect. `own` lists the coordinates that the locals are
    added to, and the first `common` coordinates are shared unknowns.
    """
    own, effects, common = innovations.local, innovations.effects, innovations.common
    prior, rows = prior_precision(innovations), whitened(near).flatten(1, 2)
    derivatives = deviance_derivatives(near.value)
    gradient = torch.einsum("bkc,bkcd->bd", derivatives, near.first)
    hessian = 2 * rows[..., own].mT @ rows
    by_spread = local.new_zeros(len(local), effects)
    if effects:
        # The derivative of ln|H| at fixed locals, tr(H⁻¹ ∂H), where `covariance` is H⁻¹.
        weight, (by_residual, by_variance) = precision(near.value[:, 1]), near.first.unbind(1)
        covariance = torch.linalg.inv_ex(hessian[:, :effects, own[:effects]] / 2 + prior[:effects].diag())[0]
        through = near.first[..., own[:effects]] @ covariance[:, None]
        leverage = weight * (through[:, 0] * by_residual[..., own[:effects]]).sum(2)
        through[:, 0] *= 2 * weight[..., None]
        gradient += torch.einsum("bkce,bkced->bd", through, near.second[..., :effects, :])
        gradient -= torch.einsum("bc,bcd->bd", leverage, by_variance)
        # The derivative of ℓ + ln|Ω| + ln|H| in each log standard deviation, at fixed locals.
        by_spread = 2 - 2 * prior[:effects] * (
            local[:, :effects].square() + covariance.diagonal(dim1=1, dim2=2)
        )

        # The rows of the exact Hessian of ℓ that belong to the locals, without the prior.
        residual = near.value[:, 0, :, None]
        net = by_residual - residual * by_variance
        exact = torch.einsum("bkc,bkcld->bld", derivatives, near.second)
        exact += 2 * (weight[..., None] * net[..., own]).mT @ net
        exact -= (weight[..., None] * residual.square() * by_variance[..., own]).mT @ by_variance
        definite = (
            torch.linalg.cholesky_ex(exact[..., own] + (2 * prior + _idle(hessian[..., own])).diag_embed())[1]
            == 0
        )
        hessian = torch.where(definite[:, None, None], exact, hessian)
    # ∂²ℓ/∂local∂shared. The prior term η²·exp(−2s) of an effect η gives −4η·exp(−2s) for its log spread s.
    mixed = torch.cat([hessian[..., :common], (-4 * prior * local).diag_embed()[..., :effects]], 2)
    sensitivity = -solve(hessian[..., own] + 2 * prior.diag(), mixed)
    # The chain rule adds the gradient in the locals, times their response, to that at fixed locals.
    by_local = gradient[:, own] + 2 * prior * local
    total = torch.cat([gradient[:, :common], by_spread], 1) + (by_local[:, None] @ sensitivity)[:, 0]
    return total, sensitivity


def _idle(curvature: Tensor) -> Tensor:
    """Return [blocks, locals]: 1 for each local that no observation depends on, and 0 for the others."""
    return (curvature.diagonal(dim1=1, dim2=2) == 0).to(curvature)


def _information(innovations: Innovations, near: Expansion) -> Tensor:
    """Return [blocks, shared, shared]: the Fisher information of the model linearised in the locals.

    A block's whitened observations then have the covariance C = I + ZΩZᵀ, where Z is their Jacobian in the
    effects. Their mean gives the Schur complement of the locals, and C gives ½ tr(C⁻¹ ∂C C⁻¹ ∂C).
    """
    own, effects, common = innovations.local, innovations.effects, innovations.common
    prior, rows = prior_precision(innovations), whitened(near)
    flat = rows.flatten(1, 2)
    response = -solve(
        flat[..., own].mT @ flat[..., own] + prior.diag(), flat[..., own].mT @ flat[..., :common]
    )
    mean, variance = (rows[..., :common] + rows[..., own] @ response[:, None]).unbind(1)
    information = mean.mT @ mean + response.mT @ (prior[:, None] * response) + variance.mT @ variance
    if not effects:
        return information
    # With the effects scaled to unit variance, C⁻¹ = I − Z·shrinkage·Zᵀ.
    z, identity = rows[:, 0][..., own[:effects]] * prior[:effects].rsqrt(), torch.eye(effects).to(rows)
    shrinkage = torch.linalg.inv_ex(z.mT @ z + identity)[0]
    shrunk = z @ shrinkage
    # For an unknown of the noise, ∂C is diagonal. With C⁻¹ = I − P, the trace has three terms: that of I is
    # in `information` already, and those of first and of second order in P follow.
    products = torch.einsum("bcd,bce,bcf->bdef", variance, shrunk, z)
    information -= 2 * variance.mT @ ((shrunk * z).sum(2, keepdim=True) * variance)
    information += torch.einsum("bdef,bgfe->bdg", products, products)
    # For the log spread of an effect, ∂C = 2zzᵀ, where z is that effect's column of Z.
    cross = 2**0.5 * variance.mT @ shrunk.square()
    spreads = 2 * (identity - shrinkage).square()
    return torch.cat([torch.cat([information, cross], 2), torch.cat([cross.mT, spreads], 2)], 1)


def scoring_rows(
    innovations: Innovations, local: Tensor, groups: Tensor
) -> Iterator[tuple[BlockJacobian, Tensor]]:
    """Yield a least-squares problem with the gradient and information of a likelihood without effects.

    Each observation has two rows, for its mean and its variance, so that a Gauss-Newton step on them is a
    step of Fisher scoring. Each chunk of blocks is yielded with the group of each of its rows.

    Args:
        innovations: The model and its data.
        local: [blocks, locals], where to linearise.
        groups: [blocks, cells], a label for each observation, which both of its rows get.
    """
    coordinates, common = innovations.coordinates(local), innovations.common
    axes = list(range(coordinates.shape[1]))
    for part in innovations.windows.chunks(
        CHUNK_CELLS // (len(axes) * innovations.windows.outputs[0, 0].numel())
    ):
        near = expand(
            innovations, torch.arange(len(local), device=local.device)[part], coordinates[part], axes, []
        )
        scaled, rows = near.value[:, 0] * precision(near.value[:, 1]).sqrt(), whitened(near).flatten(1, 2)
        residuals = torch.cat([scaled, (1 - scaled.square()) / 2**0.5], 1)
        yield BlockJacobian(part, residuals, rows[..., common:], rows[..., :common]), groups[part].tile(2)


def information_root(information: Tensor) -> Tensor:
    """Return R, of the same square shape, with RᵀR = `information`. Negative eigenvalues count as 0.

    The matrix is first scaled to a unit diagonal, so that its small entries keep their relative accuracy.
    """
    sizes = information.diagonal().clamp(min=torch.finfo(information.dtype).tiny).sqrt()
    values, vectors = torch.linalg.eigh((information / sizes / sizes[:, None]).nan_to_num(0.0, 0.0, 0.0))
    return values.clamp(min=0).sqrt()[:, None] * vectors.T * sizes
