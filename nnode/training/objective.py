"""A stage's loss on one batch, as a function of the flat weights, averaged over the processes."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from nnode.contract import Draw, Loss, NetworkStage, Stage
from nnode.errors import SolverError
from nnode.leastsq import LocalModel, NormalEquations, Quadratic, flat_gradients
from nnode.training.fusing import Fusing
from nnode.training.jacobian import autograd_jacobian, residuals_of
from nnode.training.processes import Processes
from nnode.training.weights import FlatWeights

MAX_KEPT_JACOBIAN = 2**24
"""The most entries of a Jacobian that are kept for products with it. A larger one is left to autograd."""


class Objective:
    """What an optimiser minimises. After a failed solve it is infinite everywhere, and `cause` says why.

    Args:
        stage: Gives the batches and the loss.
        weights: The stage's parameters.
        processes: The processes to average over.
        autocast: Whether to compute the loss in bfloat16 where torch can.
        fuses: Whether the gradient of a `NetworkStage` may come from compiled code.
    """

    def __init__(
        self, stage: Stage, weights: FlatWeights, processes: Processes, autocast: bool, fuses: bool
    ) -> None:
        self.stage = stage
        self.weights = weights
        self.processes = processes
        self.autocast = autocast
        self.fusing = Fusing(stage, weights) if fuses and isinstance(stage, NetworkStage) else None
        self.fused = False
        """Whether any gradient came from the fused kernels."""
        self.batch: Any = None
        self._batch_fraction = 1.0
        self.share = 1.0
        """This process's part in the mean over all."""
        self.terms: dict[str, Tensor] = {}
        self.residuals: Tensor | None = None
        self.gradient_norm = 0.0
        self.cause = ""
        self._jacobian: list[Tensor] = []
        """The row blocks of the latest Jacobian, in the order of the residuals. Empty if it was not kept."""

    def draw(self, draw: Draw) -> None:
        """Take the next step's batch from the stage.

        Keep this process's fraction of the batch, which weights its loss if that has no `count`.
        """
        self.batch = self.stage.batch(draw)
        self._batch_fraction = draw.weight

    def value(self) -> float:
        """Return the loss without a gradient, and keep its `terms` and `residuals`."""
        with torch.no_grad():
            return self._evaluate(backward=False)

    def differentiate(self) -> float:
        """Return the loss, and leave its gradient in `weights.gradient`. Infinite if either is not finite."""
        gradient = self.weights.gradient.zero_()
        value = self._evaluate(backward=True)
        if value == math.inf:
            return value
        if self.processes.count > 1:
            self._mean(gradient)
        self.gradient_norm = math.sqrt(gradient.dot(gradient))
        if not math.isfinite(self.gradient_norm):
            self.cause = "The gradient is not finite."
            return math.inf
        return value

    def _loss(self) -> Loss:
        with (
            torch.autocast(self.weights.values.device.type, torch.bfloat16)
            if self.autocast
            else nullcontext()
        ):
            return self.stage.loss(self.batch)

    def _evaluate(self, backward: bool) -> float:
        """Return the batch's loss over all processes, and with `backward` accumulate its gradient.

        If the loss is not finite or a solve fails, return infinity and put the reason in `cause`.
        """
        count, cause = self._batch_fraction, "The loss is not finite."
        try:
            loss = self.fusing.differentiate(self.batch) if backward and self.fusing else None
            self.fused |= (fused := loss is not None)
            if isinstance(loss, float):
                value = loss
            else:
                loss = loss or self._loss()
                value, self.terms, self.residuals = loss.total.item(), loss.terms, loss.residuals
                count = count if loss.count is None else float(loss.count)
                if backward and not fused and math.isfinite(value) and loss.total.requires_grad:
                    self.weights.attach()  # the model or the loss may have called `zero_grad`
                    loss.total.backward(inputs=self.weights.parameters)
        except SolverError as error:
            value, cause = math.inf, str(error)
        if self.processes.count > 1:
            total, counts = self.processes.sum(
                torch.tensor([value * count, count], dtype=torch.float64)
            ).tolist()
            value, self.share = total / (counts or 1), count / (counts or 1)
        if math.isfinite(value):
            return value
        self.cause = cause
        return math.inf

    def normal_equations(self) -> NormalEquations:
        """Linearise the loss where `value` last evaluated it. After a failed solve that is not finite."""
        self._jacobian = []

        def parts() -> LocalModel:
            try:
                own = self.stage.jacobian(self.batch)
                yield from self._keeping_jacobian(
                    autograd_jacobian(self.stage, self.batch, self.weights.parameters) if own is None else own
                )
                self.cause = "The Jacobian is not finite."
            except SolverError as error:
                self.cause = str(error)
                yield Quadratic(torch.full_like(self.weights.values, math.nan))

        return NormalEquations(parts(), self.weights.values, self._mean if self.processes.count > 1 else None)

    def _keeping_jacobian(self, parts: LocalModel) -> LocalModel:
        """Yield `parts`, and keep a copy of their Jacobian if it is small and in the order of `residuals`."""
        whole, pairs = self.residuals, []
        small = whole is not None and whole.numel() * len(self.weights.values) <= MAX_KEPT_JACOBIAN
        for part in parts:
            if small and isinstance(part, tuple):
                # A stage may fill the same tensors again for its next part.
                pairs.append([tensor.detach().clone() for tensor in part])
            yield part
        if whole is not None and pairs:
            residuals, blocks = zip(*pairs, strict=True)
            joined, whole = torch.cat(residuals), whole.flatten()
            if joined.shape == whole.shape and (joined - whole).norm() <= 1e-4 * whole.norm():
                self._jacobian = list(blocks)

    def transposed_jacobian(self) -> Callable[[Tensor | None], Tensor]:
        """Return v ↦ Jᵀv for a v like the residuals, averaged over the processes; NaN after a failed solve.

        J is that of the latest `normal_equations`, and both calls need the weights at which that was made.
        """
        blocks, residuals = self._jacobian, torch.empty(0)
        if not blocks:
            with suppress(SolverError):
                residuals = residuals_of(self.stage, self.batch)
        heights = [len(block) for block in blocks] or [len(residuals)]

        def multiply(vector: Tensor | None) -> Tensor:
            product = torch.full_like(self.weights.values, math.nan, dtype=torch.float64)
            if vector is not None and vector.numel() == sum(heights):
                if blocks:
                    pairs = zip(vector.flatten().split(heights), blocks, strict=True)
                    product[:] = sum(part.to(block) @ block for part, block in pairs)
                elif residuals.requires_grad:
                    with suppress(SolverError):
                        product[:] = flat_gradients(residuals.dot(vector.flatten()), self.weights.parameters)
            return self._mean(product)

        return multiply

    def _mean(self, values: Tensor) -> Tensor:
        """Replace `values` by their mean over the processes, each weighted by its part of the batch."""
        return self.processes.sum(values.mul_(self.share))
