"""Standard errors at a least-squares minimum. To first order, noise ε moves the weights by −(JᵀJ)⁻¹Jᵀε."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nnode.leastsq.blocks import BlockJacobian

CUTOFF = 1e-6
"""A combination of weights whose effect is this small, next to that of each weight alone, has none."""
MIN_COMPONENT = 1e-3
"""A weight is undetermined if its axis reaches this far into the combinations that have no effect."""
CORRELATED = 2.0
"""Residuals count as correlated if their lag-1 autocorrelation is this many standard errors above 0."""


def are_correlated(products: np.ndarray) -> bool:
    """Return whether the `products` [pairs] of neighbouring residuals are larger than chance would make them.

    The products give their own standard error, so noise of uneven size does not pass for correlation.
    """
    return bool(products.sum() > CORRELATED * np.linalg.norm(products))


class Covariance:
    """The pseudo-inverse of JᵀJ, taken with J's columns scaled alike so that units do not matter.

    Args:
        jacobians: The rows of J in blocks [n, weights], the rows of any prior included. They are read once.
            The local unknowns of a `BlockJacobian` are eliminated, so the errors allow for them.
        cutoff: Singular values of the scaled J count as zero below this, or below the rounding error of J.

    Attributes:
        undetermined: [weights], whether each weight can change, with others, and leave the fit as it is.
        root: [weights, k], a matrix R such that RRᵀ is the pseudo-inverse.
    """

    def __init__(self, jacobians: Iterable[Tensor | BlockJacobian], cutoff: float = CUTOFF) -> None:
        curvature = uneliminated = torch.zeros((), dtype=torch.float64)
        for rows in jacobians:
            if isinstance(rows, BlockJacobian):
                # If local unknowns can stand in for a weight, rounding is all that is left of its column.
                # Scaled by its length before the elimination, it stays small.
                uneliminated = uneliminated + rows.shared.double().square().sum((0, 1))
                rows = rows.eliminate().jacobian
            cutoff, rows = max(cutoff, 100 * torch.finfo(rows.dtype).eps), rows.detach().double()
            curvature = curvature + rows.T @ rows
        norms = (curvature.diagonal() + uneliminated).sqrt().clamp(min=1e-150)
        eigenvalues, directions = torch.linalg.eigh(curvature / norms / norms[:, None])
        null = eigenvalues < cutoff**2
        self.undetermined = directions[:, null].norm(dim=1) > MIN_COMPONENT
        self.root = directions[:, ~null] / eigenvalues[~null].sqrt() / norms[:, None]

    def standard_errors(self, gradients: Tensor, variance: float) -> Tensor:
        """Return the standard errors [k] of k functions of the weights, if every residual has one variance.

        `gradients` is [k, weights]. Directions without effect are left out, so check `undetermined` too.
        """
        return (gradients.double() @ self.root).norm(dim=1) * variance**0.5

    def sandwich_errors(self, gradients: Tensor, noisy: Iterable[tuple[float, Tensor]]) -> Tensor:
        """The same, if only some residuals are noisy, or some more than others.

        `noisy` has pairs of a variance and the rows [n, weights] of J that have it. Other rows are exact.
        """
        responses = self.root @ (gradients.double() @ self.root).T
        parts = [variance * (rows.double() @ responses).square().sum(0) for variance, rows in noisy]
        return torch.stack(parts).sum(0).sqrt()


def jackknife_root(
    blocks: Iterable[tuple[BlockJacobian, Tensor]],
    count: int,
    root: Tensor,
    prior: Tensor,
    conservative: bool,
) -> tuple[Tensor, Tensor]:
    """Return a root of the cluster jackknife covariance, raised to root·rootᵀ in directions where it is less.

    Each group of residuals is left out in turn, and all unknowns take one Gauss-Newton step. The spread of
    those steps needs no assumption about the errors within a group. They are taken with the square root of
    the remaining curvature, which makes the result unbiased for independent errors, where the plain
    jackknife is too large (Bell and McCaffrey 2002).

    Args:
        blocks: The linearised residuals at the minimum, each with the groups of its rows, [blocks, rows].
        count: The groups are numbered from 0 up to this. A row of any other number is never left out.
        root: [weights, k], a root of the covariance under independent errors.
        prior: [rows, weights], the Jacobian of any further residuals, which are never left out either.
        conservative: Whether to take the plain jackknife's larger steps, as groups that are few, unequal in
            their influence or not quite independent call for.

    Returns:
        The root [weights, k], and the degrees of freedom [weights] of each weight's variance. By
        Satterthwaite's rule they are few if a few groups hold most of the information on that weight.
    """
    # All is in the coordinates of `root`, in which the covariance under independent errors is the identity.
    # `curvature` and `gradient` are JᵀJ and Jᵀr without each group in turn, and last those of all rows.
    known = prior.double() @ root
    curvature, gradient = (known.T @ known).repeat(count + 1, 1, 1), root.new_zeros(count + 1, root.shape[1])
    for block, groups in blocks:
        shared, local = block.shared.double() @ root, block.local.double()
        for group in range(count + 1):
            kept = (groups != group)[..., None]
            part = BlockJacobian(
                block.blocks, block.residuals.double(), local * kept, shared * kept
            ).eliminate()
            curvature[group] += part.jacobian.T @ part.jacobian
            gradient[group] += part.jacobian.T @ part.residuals
    sizes, axes = torch.linalg.eigh(curvature)
    # The inverse square root of each curvature, without the directions that only the missing group fixed.
    inverse_roots = axes * sizes.where(sizes > CUTOFF * sizes[-1, -1:], torch.inf).rsqrt()[:, None] @ axes.mT
    steps = (
        (inverse_roots[:-1] if conservative else inverse_roots[-1])
        @ inverse_roots[:-1]
        @ (gradient[:-1] - gradient[-1])[..., None]
    )[..., 0]
    variances, directions = torch.linalg.eigh(steps.T @ steps)
    # [groups, weights]: each group's contribution to each weight's variance.
    shares = ((root @ (curvature[-1] - curvature[:-1])) * root).sum(2)
    freedom = (shares.sum(0).square() / shares.square().sum(0)).nan_to_num(count).clamp(1, count - 1)
    # No direction becomes more certain than it is under independent errors.
    return root @ directions * variances.clamp(min=1).sqrt(), freedom
