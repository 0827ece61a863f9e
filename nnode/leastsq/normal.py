"""The damped normal equations (JᵀJ + λI)δ = −Jᵀr, summed from parts so that J is never held whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import torch
from torch import Tensor

BLOCK_ROWS = 2048
"""Rows of J that are converted to float64 at once."""
PANEL_COLUMNS = 192
"""JᵀJ is symmetric, so it is summed in panels of this many rows, each only up to the diagonal."""


@dataclass(frozen=True)
class Quadratic:
    """A part of the loss that is no sum of squares, given by its gradient and its curvature.

    Attributes:
        gradient: [weights], the gradient of this part. None stands for zero.
        hessian_factor: [rows, weights], a matrix F whose FᵀF approximates its Hessian. None stands for zero.
    """

    gradient: Tensor | None = None
    hessian_factor: Tensor | None = None


@dataclass(frozen=True)
class StepLimit:
    """A trust region.

    Attributes:
        max_step: [weights], the most that one step may change each weight by.
        initial_damping: That of the first step, relative to the largest curvature. Default: the optimiser's.
    """

    max_step: Tensor
    initial_damping: float | None = None


LocalModel = Iterable[tuple[Tensor, Tensor] | Quadratic | StepLimit]
"""A loss near the present weights. A pair (residuals [n], Jacobian [n, weights]) adds its squares to it."""


class NormalEquations:
    """The Gauss-Newton model of a loss, L + 2gᵀδ + δᵀHδ with g = Jᵀr and H = JᵀJ, in float64.

    With far fewer residuals than weights, the step lies in the span of J's rows, so the equations are set up
    in an orthonormal basis of that span. `to_weights` and `from_weights` convert to and from that basis.

    Args:
        parts: The residuals, Jacobians and other parts of the loss. They are read once.
        weights: [weights], for its length and its device.
        reduce: Combines a tensor in place over the processes that each hold some of the parts.
            The default, None, is for a single process.

    Attributes:
        gradient: g, half of the loss's gradient.
        largest_curvature: The largest diagonal entry of JᵀJ, to which damping is relative.
        max_step: That of the `StepLimit` among the parts, or None.
        initial_damping: The same.
    """

    def __init__(
        self, parts: LocalModel, weights: Tensor, reduce: Callable[[Tensor], object] | None = None
    ) -> None:
        self.max_step: Tensor | None = None
        self.initial_damping: float | None = None
        self._basis: Tensor | None = None
        self._extra_gradients: list[Tensor] = []
        blocks, size = self._row_blocks(parts), len(weights)
        first, rows = [], 0
        for block in blocks:
            first.append(block)
            if 4 * (rows := rows + len(block[0])) > size:
                break
        else:
            if rows and reduce is None and not self._extra_gradients:
                residuals, jacobian = map(torch.cat, zip(*first, strict=True))
                self._basis, triangle = torch.linalg.qr(jacobian.T)
                first, size = [(residuals, triangle.T)], rows
        sums = weights.new_zeros(size + 1, size, dtype=torch.float64)
        self._lower, self.gradient = sums[:size], sums[size]
        for part, matrix in chain(first, blocks):
            for low, high in pairwise([*range(0, size, PANEL_COLUMNS), size]):
                self._lower[low:high, :high].addmm_(matrix[:, low:high].T, matrix[:, :high])
            self.gradient.addmv_(matrix.T, part)
        self.gradient += sum(self._extra_gradients) / 2
        if reduce is not None:
            reduce(sums)
        self._diagonal = self._lower.diagonal().clone()
        diagonal = self._diagonal if self._basis is None else jacobian.square().sum(0)
        self.largest_curvature = diagonal.max().item()

    def _row_blocks(self, parts: LocalModel) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield residuals with their rows of J, and keep the gradients and the step limit on the way."""
        for part in parts:
            if isinstance(part, StepLimit):
                self.max_step, self.initial_damping = part.max_step, part.initial_damping
                continue
            if isinstance(part, Quadratic):
                self._extra_gradients += [] if part.gradient is None else [part.gradient.detach().double()]
                if part.hessian_factor is None:
                    continue
                # The Hessian of a sum of squares is 2JᵀJ, so these rows add FᵀF to it, and no gradient.
                part = part.hessian_factor.new_zeros(len(part.hessian_factor)), part.hessian_factor / 2**0.5
            for residuals, rows in zip(*(tensor.detach().split(BLOCK_ROWS) for tensor in part), strict=True):
                yield residuals.double(), rows.double()

    def factor(self, damping: float) -> bool:
        """Factor H + damping·I for `solve`. Return False if rounding has left it indefinite."""
        self._lower.diagonal().copy_(self._diagonal + damping)
        self._cholesky, indefinite = torch.linalg.cholesky_ex(self._lower)
        return not indefinite

    def solve(self, right: Tensor) -> Tensor:
        """Return (H + damping·I)⁻¹ `right`, at the damping that was last factored."""
        half = torch.linalg.solve_triangular(self._cholesky, right[:, None], upper=False)
        return torch.linalg.solve_triangular(self._cholesky.T, half, upper=True)[:, 0]

    def to_weights(self, vector: Tensor) -> Tensor:
        """Convert a vector from the basis of the equations to one entry for each weight."""
        return vector if self._basis is None else self._basis @ vector

    def from_weights(self, vector: Tensor) -> Tensor:
        """Project a vector with one entry for each weight onto the basis of the equations."""
        return vector if self._basis is None else vector @ self._basis
