"""Layers whose output is a fixed point, differentiated implicitly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnode.errors import ModelError, SolverError
from nnode.nn.fields import same_shape
from nnode.nn.variants import apply_kernel, random_kernel

Map = Callable[[Tensor], Tensor]


def _largest(z: Tensor) -> Tensor:
    return z.abs().reshape(len(z), -1).amax(1)


def _iterate(update: Map, start: Tensor, tolerance: float, limit: int, what: str) -> Tensor:
    """Repeat `update` until every sample has settled, each relative to its own size."""
    z = same_shape(update(start), start)
    if not z.numel():
        return z
    first = _largest(z)
    for _ in range(limit):
        z, before = update(z), z
        change = _largest(z - before)
        if not change.isfinite().all():
            break
        if (change <= tolerance * torch.maximum(first, _largest(z))).all():
            return z
    raise SolverError(
        f"The equilibrium's {what} did not settle within {limit} iterations. "
        "Make f a contraction in z, for example with smaller weights, or raise max_iterations."
    )


class _Implicit(torch.autograd.Function):
    """The identity, whose backward pass turns a cotangent g into the fixed point of u = g + uᵀ∂f/∂z."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, f: Map, tolerance: float, limit: int) -> Tensor:
        ctx.tolerance, ctx.limit = tolerance, limit
        with torch.enable_grad():
            ctx.z = z.detach().requires_grad_()
            ctx.image = f(ctx.z)
        return z.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ModelError("An equilibrium layer has first derivatives only. Leave create_graph off.")

        def update(u: Tensor) -> Tensor:
            (pulled,) = torch.autograd.grad(ctx.image, ctx.z, u, retain_graph=True, materialize_grads=True)
            return cotangent + pulled

        return _iterate(update, cotangent, ctx.tolerance, ctx.limit, "gradient"), None, None, None


def _fixed_point(f: Map, start: Tensor, tolerance: float | None = None, limit: int = 1000) -> Tensor:
    tolerance = tolerance or torch.finfo(start.dtype).eps ** 0.75
    with torch.no_grad():
        z = _iterate(f, start, tolerance, limit, "state")
    z = f(z)
    return _Implicit.apply(z, f, tolerance, limit) if z.requires_grad else z


class Equilibrium(nn.Module):
    """The z with z = cell(z, x), found by iteration from zero. The first axis is the batch.

    The gradient is a second fixed point, so memory does not grow with the iterations. z has the shape of x,
    or `size` features. The cell must be deterministic. If it is no contraction in z, expect `SolverError`.
    `tolerance` bounds the last relative change, by default at 6e-6 in float32 and 2e-12 in float64.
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
        start = torch.zeros_like(x) if self.size is None else x.new_zeros(len(x), self.size, *x.shape[2:])
        return _fixed_point(lambda z: self.cell(z, x), start, self.tolerance, self.max_iterations)


class ContractiveEquilibrium(nn.Module):
    """The z with z = tanh(Wz + injection(x)). W is held to norm 0.8, so that z exists whatever training does.

    `injection` returns `size` features or channels. A `window` such as (3, 3) makes W a convolution.
    """

    def __init__(self, injection: nn.Module, size: int, window: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.injection = injection
        self.kernel = random_kernel(size, size, window)

    def forward(self, x: Tensor) -> Tensor:
        # A convolution is a sum of shifted matrices, so the sum of their norms bounds its own.
        taps = self.kernel.reshape(*self.kernel.shape[:2], -1).movedim(2, 0)
        if not taps.isfinite().all():
            raise SolverError("The equilibrium's weights are not finite.")
        kernel = self.kernel * (0.8 / torch.linalg.matrix_norm(taps, 2).sum().clamp(min=0.8))
        # Under autocast the iterates would be too coarse to settle.
        injected = self.injection(x).to(kernel.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return _fixed_point(
                lambda z: torch.tanh(apply_kernel(kernel, z) + injected), torch.zeros_like(injected)
            )
