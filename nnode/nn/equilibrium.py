"""Layers whose output is a fixed point, differentiated implicitly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnode.errors import ModelError, SolverError
from nnode.nn.fields import checked_shape
from nnode.nn.variants import apply_kernel, random_kernel

Map = Callable[[Tensor], Tensor]

CONTRACTION = 0.8
"""The largest norm of `ContractiveEquilibrium`'s W. Each iteration shrinks the error by this factor."""


def _max_norm(z: Tensor) -> Tensor:
    """Return each sample's largest absolute entry, [batch]."""
    return z.abs().reshape(len(z), -1).amax(1)


def _iterate(update: Map, start: Tensor, tolerance: float, max_iterations: int, what: str) -> Tensor:
    """Iterate z ← update(z) from `start` until each sample's change is within `tolerance` of its size.

    Raise `SolverError` otherwise. Its message calls z `what`: "state" or "gradient".
    """
    z = checked_shape(update(start), start)
    if not z.numel():
        return z
    first = _max_norm(z)
    for _ in range(max_iterations):
        z, before = update(z), z
        change = _max_norm(z - before)
        if not change.isfinite().all():
            break
        if (change <= tolerance * torch.maximum(first, _max_norm(z))).all():
            return z
    raise SolverError(
        f"The equilibrium's {what} did not converge within {max_iterations} iterations. "
        "Make f a contraction in z, for example with smaller weights, or raise max_iterations."
    )


class _ImplicitGradient(torch.autograd.Function):
    """The identity, whose backward pass turns a cotangent g into the fixed point of u = g + uᵀ∂f/∂z."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, f: Map, tolerance: float, max_iterations: int) -> Tensor:
        ctx.tolerance, ctx.max_iterations = tolerance, max_iterations
        with torch.enable_grad():
            ctx.z = z.detach().requires_grad_()
            ctx.image = f(ctx.z)
        return z.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ModelError("An equilibrium layer has first derivatives only. Leave create_graph off.")

        def update(u: Tensor) -> Tensor:
            (vjp,) = torch.autograd.grad(ctx.image, ctx.z, u, retain_graph=True, materialize_grads=True)
            return cotangent + vjp

        return _iterate(update, cotangent, ctx.tolerance, ctx.max_iterations, "gradient"), None, None, None


def _fixed_point(f: Map, start: Tensor, tolerance: float | None = None, max_iterations: int = 1000) -> Tensor:
    """Return the z with z = f(z). Only one last call of f is in the autograd graph."""
    tolerance = tolerance or torch.finfo(start.dtype).eps ** 0.75
    with torch.no_grad():
        z = _iterate(f, start, tolerance, max_iterations, "state")
    z = f(z)
    return _ImplicitGradient.apply(z, f, tolerance, max_iterations) if z.requires_grad else z


class Equilibrium(nn.Module):
    """A deep equilibrium layer: maps x [batch, ...] to the z with z = cell(z, x), by iteration from zero.

    The gradient is found by a second fixed-point iteration, so memory does not grow with the iterations.
    Second derivatives are refused. An iteration that does not converge raises `SolverError`.

    Args:
        cell: a deterministic module called as `cell(z, x)`, which is a contraction in z.
        size: the features or channels of z. By default z has the shape of x.
        tolerance: the relative change at which to stop; by default 6e-6 in float32 and 2e-12 in float64.
        max_iterations: the most iterations of each pass, 1000 by default.
    """

    def __init__(
        self,
        cell: nn.Module,
        size: int | None = None,
        *,
        tolerance: float | None = None,
        max_iterations: int = 1000,
    ) -> None:
        super().__init__()
        self.cell, self.size, self.tolerance, self.max_iterations = cell, size, tolerance, max_iterations

    def forward(self, x: Tensor) -> Tensor:
        """Return the fixed point z for x [batch, ...]."""
        start = torch.zeros_like(x) if self.size is None else x.new_zeros(len(x), self.size, *x.shape[2:])
        return _fixed_point(lambda z: self.cell(z, x), start, self.tolerance, self.max_iterations)


class ContractiveEquilibrium(nn.Module):
    """Maps x to the z with z = tanh(Wz + injection(x)). W is scaled to norm ≤ 0.8, so z always exists.

    Args:
        injection: a module from x [batch, ...] to [batch, size, ...].
        size: the features or channels of z.
        window: a kernel size such as (3, 3), which makes W a convolution. By default W is a matrix.
    """

    def __init__(self, injection: nn.Module, size: int, window: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.injection = injection
        self.kernel = random_kernel(size, size, window)

    def forward(self, x: Tensor) -> Tensor:
        """Return the fixed point z [batch, size, ...] for x [batch, ...]."""
        # A convolution is a sum of shifted matrices, so the sum of their norms bounds its own.
        taps = self.kernel.reshape(*self.kernel.shape[:2], -1).movedim(2, 0)
        if not taps.isfinite().all():
            raise SolverError("The equilibrium's weights are not finite.")
        kernel = self.kernel * (CONTRACTION / torch.linalg.matrix_norm(taps, 2).sum().clamp(min=CONTRACTION))
        # Under autocast the iterates would be too coarse to converge.
        injected = self.injection(x).to(kernel.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return _fixed_point(
                lambda z: torch.tanh(apply_kernel(kernel, z) + injected), torch.zeros_like(injected)
            )
