"""The linear algebra of an implicit stage k = f(z + h·γ·k), on the torch executor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnode.errors import SolverError, UsageError
from nnode.ode.problem import Problem

MAX_COUPLED = 4096


class _Implicit(torch.autograd.Function):
    """Has the value of the solved stage, and turns its cotangent into that of one evaluation there."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, solved: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return solved.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise SolverError("The stiff method has no second derivatives. Use an explicit method for them.")
        (matrix,) = ctx.saved_tensors
        solved = torch.linalg.solve_ex(matrix.mT, cotangent.reshape(len(matrix), -1, 1)).result
        return solved.view(cotangent.shape), None, None


def keep_phase(before: Tensor, after: Tensor, slopes: tuple[Tensor, Tensor], slack: Tensor) -> None:
    """Scales the cotangent of `before` so that its product with the slope is the same as that of `after`.

    For a field that ignores t, the product is the gradient for a delay, which the flow conserves. A step
    conserves it only to within the tolerance of terms that, in a relaxation oscillator's jump, are a million
    times their sum. Uncorrected, that spoils the whole gradient.
    """
    count = len(slack)
    delay: list[Tensor] = []

    def note(cotangent: Tensor | None) -> None:
        delay[:] = (
            [] if cotangent is None else [(cotangent * slopes[1]).reshape(count, -1).sum(1, keepdim=True)]
        )

    def restore(cotangent: Tensor | None) -> Tensor | None:
        if cotangent is None or not delay:
            return None
        terms = (cotangent * slopes[0]).reshape(count, -1)
        change = (delay.pop() - terms.sum(1, keepdim=True)) / terms.abs().sum(1, keepdim=True)
        return cotangent * (1 + torch.where(change.abs() < slack, change * terms.sign(), 0)).view(
            cotangent.shape
        )

    after.register_hook(note)
    before.register_hook(restore)


class ImplicitStages:
    """Rows with their own clocks have a block of the Jacobian each. Otherwise it is one dense matrix."""

    def __init__(self, problem: Problem, count: int) -> None:
        self.count, self.diagonal = count, problem.scheme.tableau.diagonal
        if problem.y0.numel() // count > MAX_COUPLED:
            raise UsageError(
                f"The stiff method takes at most {MAX_COUPLED} coupled states, not "
                f"{problem.y0.numel() // count}. nnode.solve treats the rows of y0 as separate systems."
            )

    def _matrix(self, slope: Tensor, y: Tensor) -> Tensor:
        """I − h·γ·J"""
        size = y.numel() // self.count
        identity = torch.eye(size, dtype=y.dtype, device=y.device)
        if not slope.requires_grad:
            return identity.expand(self.count, -1, -1)
        seeds = identity[:, None].expand(-1, self.count, -1).reshape(size, *y.shape)
        rows = [
            torch.autograd.grad(slope, y, seed, retain_graph=True, materialize_grads=True)[0]
            for seed in seeds
        ]
        jacobian = torch.stack(rows).view(size, self.count, size).transpose(0, 1)
        # An infinite derivative, as of √y at 0, is left to the iteration.
        return identity - self.step * jacobian.nan_to_num(0, 0, 0)

    def factor(self, field: Callable[[Tensor], Tensor], y: Tensor, h: Any) -> None:
        self.step = self.diagonal * torch.as_tensor(h, dtype=y.dtype, device=y.device).detach().view(-1, 1, 1)
        with torch.inference_mode(False), torch.enable_grad():
            y = y.detach().clone().requires_grad_()
            self.factors = torch.linalg.lu_factor_ex(self._matrix(field(y), y))[:2]

    def correction(self, residual: Tensor) -> Tensor:
        return torch.linalg.lu_solve(*self.factors, residual.reshape(self.count, -1, 1)).view(residual.shape)

    def settled(self, field: Callable[[Tensor], Tensor], point: Tensor, solved: Tensor) -> Tensor:
        if not point.requires_grad:
            slope = field(point)
            if not slope.requires_grad:
                return solved
        y = point.view(point.shape) if point.requires_grad else point.detach().requires_grad_()
        slope = field(y)
        self.last_slope = slope.detach().clone()
        return _Implicit.apply(slope, solved, self._matrix(slope, y))
