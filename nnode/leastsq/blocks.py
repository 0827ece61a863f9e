"""Least squares in which each block of residuals has local unknowns of its own, beside shared weights.

The start of a window in multiple shooting is such an unknown, and so is a random effect of one record. A
prior on it is a few more residuals of its block. The normal equations are block diagonal in the local
unknowns, so these are eliminated block by block (variable projection, Golub and Pereyra 1973), and the
optimiser sees only the shared weights, however many blocks there are.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

RIDGE = 1e-11
"""Relative to a block's largest curvature. It keeps an unknown in place if no residual depends on it."""
MIN_PREDICTED_DECREASE = 1e-4
"""The part of its loss that some block must stand to lose, for `minimise_blocks` to go on."""
INITIAL_DAMPING, REJECTED_DAMPING = 1e-8, 1e-3
"""Blocks are nearly linear, so steps start almost undamped. After a rejected one, at least the second."""


class Eliminated(NamedTuple):
    """The problem in the shared weights alone. Their step δ moves the locals by `step + sensitivity @ δ`."""

    residuals: Tensor
    """[blocks · rows]"""
    jacobian: Tensor
    """[blocks · rows, weights], with the local unknowns following the weights."""
    step: Tensor
    """[blocks, locals]: the Gauss-Newton step of the local unknowns at fixed weights."""
    sensitivity: Tensor
    """[blocks, locals, weights]: how the best local unknowns change with the weights."""


@dataclass(frozen=True)
class BlockJacobian:
    """The residuals of some blocks, and their derivatives.

    Attributes:
        blocks: Which of all blocks these are.
        residuals: [blocks, rows]. Rows that pad a short block are zero, here and in the Jacobians.
        local: [blocks, rows, locals], the Jacobian in each block's own unknowns.
        shared: [blocks, rows, weights], the Jacobian in the shared weights.
    """

    blocks: slice
    residuals: Tensor
    local: Tensor
    shared: Tensor

    def cancel(self, targets: Tensor, damping: Tensor | float = 0.0) -> Tensor:
        """Return the x [blocks, locals, k] that minimises ‖local @ x + targets‖², for [blocks, rows, k].

        `damping`, a number or [blocks, 1], is relative to each block's largest curvature. A block whose
        equations cannot be solved gets zero.
        """
        local = self.local.double()
        if not local.shape[2]:
            return targets[:, :0]
        curvature = local.mT @ local
        diagonal = curvature.diagonal(dim1=1, dim2=2)
        diagonal += (damping + RIDGE) * diagonal.amax(1, keepdim=True) + RIDGE**2
        change = torch.linalg.solve_ex(curvature, -local.mT @ targets.double())[0]
        return change.to(targets).nan_to_num(0.0, 0.0, 0.0)

    def eliminate(self) -> Eliminated:
        """Project the local unknowns out of the Jacobian. Its JᵀJ is then the Schur complement."""
        change = self.cancel(torch.cat([self.residuals[..., None], self.shared], 2))
        step, sensitivity = change[..., 0], change[..., 1:]
        jacobian = torch.baddbmm(self.shared, self.local, sensitivity)
        return Eliminated(self.residuals.flatten(), jacobian.flatten(0, 1), step, sensitivity)


def minimise_blocks(
    unknowns: Tensor,
    linearise: Callable[[Tensor], Iterable[BlockJacobian]],
    try_step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    iterations: int,
) -> Tensor:
    """Fit the local unknowns at fixed weights. Each block has its own damping, and accepts its own steps.

    Args:
        unknowns: [blocks, locals], the first guess.
        linearise: Gives the Jacobians of all blocks, in order, at the given unknowns.
        try_step: Takes the unknowns and a step of the same shape. Gives the unknowns with the step taken in
            the blocks whose loss it lowers, and a mask [blocks] of those.
        iterations: The most steps to try. It stops early once no block stands to gain.

    Returns:
        The fitted unknowns, [blocks, locals].
    """
    damping = unknowns.new_full((len(unknowns), 1), INITIAL_DAMPING)
    for _ in range(iterations):
        steps, promising = [], False
        for part in linearise(unknowns):
            step = part.cancel(part.residuals[..., None], damping[part.blocks])
            predicted, loss = (part.local @ step).square().sum((1, 2)), part.residuals.square().sum(1)
            promising |= bool((predicted > MIN_PREDICTED_DECREASE * loss + RIDGE**2).any())
            steps.append(step[..., 0])
        if not promising:
            break
        unknowns, accepted = try_step(unknowns, torch.cat(steps))
        damping = torch.where(accepted[:, None], damping / 10, (damping * 30).clamp(min=REJECTED_DAMPING))
    return unknowns
