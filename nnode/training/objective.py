"""A stage's loss on one batch, as a function of the flat weights, averaged over the processes."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from nnode.contract import Draw, Loss, NetworkStage, Stage
from nnode.errors import SolverError
from nnode.training import jacobian
from nnode.training.fusing import Fusing
from nnode.training.processes import Processes
from nnode.training.weights import FlatWeights


class Objective:
    """A failed solve is an infinite value here, on every process, and `cause` says why."""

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
        self.share = 1.0
        """This process's part in the mean over all."""
        self.terms: dict[str, Tensor] = {}
        self.residuals: Tensor | None = None
        self.gradient_norm = 0.0
        self.cause = ""

    def draw(self, draw: Draw) -> None:
        self.batch = self.stage.batch(draw)
        self._rows = draw.weight

    def value(self) -> float:
        with torch.no_grad():
            return self._evaluate(backward=False)

    def differentiate(self) -> float:
        """The value, with its gradient left in `weights.gradient`. Infinite if either is not finite."""
        gradient = self.weights.gradient.zero_()
        value = self._evaluate(backward=True)
        if value == math.inf:
            return value
        if self.processes.count > 1:
            self.processes.sum(gradient.mul_(self.share))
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
        count, cause = self._rows, "The loss is not finite."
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

    def jacobian(self) -> Iterable[tuple[Tensor, Tensor]]:
        """This process's blocks of residuals and their Jacobian."""
        blocks = self.stage.jacobian(self.batch)
        return jacobian.blocks(self.stage, self.batch, self.weights.parameters) if blocks is None else blocks

    def transposed(self) -> Callable[[Tensor], Tensor]:
        """The product of Jᵀ with a vector like the residuals, summed over the processes; NaN after a failure.

        It may be called only while the weights have the values that they have now.
        """
        residuals = torch.empty(0)
        with suppress(SolverError):
            residuals = jacobian.residuals_of(self.stage, self.batch)

        def multiply(vector: Tensor) -> Tensor:
            product = torch.full_like(self.weights.values, math.nan, dtype=torch.float64)
            with suppress(SolverError):
                if residuals.requires_grad and vector.numel() == len(residuals):
                    product[:] = jacobian.pull_back(residuals.dot(vector.flatten()), self.weights.parameters)[
                        0
                    ]
            return self.processes.sum(product.mul_(self.share))

        return multiply
