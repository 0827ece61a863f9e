"""The linear algebra of an implicit stage k = f(z + h·γ·k), on the torch executor."""

from contextlib import suppress

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError

MAX_COUPLED = 4096
_LEAST_BATCHED = 6
"""For fewer states, separate backward passes are as fast as a batched one."""


def check_size(states: int) -> None:
    """Refuse a dense Jacobian of more than `MAX_COUPLED` states."""
    if states > MAX_COUPLED:
        raise UsageError(
            f"The stiff method takes at most {MAX_COUPLED} coupled states, not {states}. "
            "nnode.solve treats the rows of y0 as separate systems."
        )


def _pull_back_each(slope: Tensor, seeds: Tensor, point: Tensor) -> Tensor:
    """The cotangents of `point`, one for each of `seeds` [count, *slope.shape]."""
    if not slope.requires_grad:
        return torch.zeros_like(seeds)
    if len(seeds) >= _LEAST_BATCHED:
        # A backward function that leaves torch, or branches on a value, cannot take a batch.
        with suppress(RuntimeError):
            (rows,) = torch.autograd.grad(
                slope, point, seeds, retain_graph=True, allow_unused=True, is_grads_batched=True
            )
            return torch.zeros_like(seeds) if rows is None else rows
    each = [internals.pull_back([slope], [seed], [point])[0] for seed in seeds]
    return torch.stack([torch.zeros_like(point) if row is None else row for row in each])


class NewtonMatrix:
    """The LU factors of I − h·γ·J.

    Args:
        slope: The field's value, with its graph.
        point: The state that it was evaluated at.
        h: The step size, as a number or as a column with one for each row.
        diagonal: γ.
        count: The number of blocks of J: the rows if they take their own steps, and else 1.
    """

    def __init__(self, slope: Tensor, point: Tensor, h: Tensor | float, diagonal: float, count: int) -> None:
        size = point.numel() // count
        with torch.inference_mode(False):
            identity = torch.eye(size, dtype=point.dtype, device=point.device)
            seeds = identity[:, None].expand(-1, count, -1).reshape(size, *point.shape)
            jacobian = _pull_back_each(slope, seeds, point)
        # An infinite derivative, as of √y at 0, is left to the iteration.
        jacobian = jacobian.view(size, count, size).transpose(0, 1).nan_to_num(0, 0, 0)
        self.scaled_jacobian = jacobian * (h if isinstance(h, float) else h.view(-1, 1, 1))
        self.factors = torch.linalg.lu_factor_ex(identity - diagonal * self.scaled_jacobian)[:2]
        self.count = count

    def solve(self, right: Tensor, transposed: bool) -> Tensor:
        """The inverse of the matrix, or of its transpose, times a tensor like the state."""
        column = right.reshape(self.count, -1, 1)
        return torch.linalg.lu_solve(*self.factors, column, adjoint=transposed).view(right.shape)

    def propagate(self, cotangent: Tensor) -> Tensor:
        """The transpose of exp(h·J), times a tensor like the state."""
        row = cotangent.reshape(self.count, 1, -1)
        return (row @ torch.linalg.matrix_exp(self.scaled_jacobian)).view(cotangent.shape)
