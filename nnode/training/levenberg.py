"""The `lm` optimiser: Levenberg-Marquardt steps of `nnode.leastsq` on a stage's residuals."""

import math
from functools import cache

import torch
from torch import Tensor

from nnode.leastsq import levenberg_marquardt_step
from nnode.training.optimizer import Optimizer


class LevenbergMarquardt(Optimizer):
    """Levenberg-Marquardt on the whole batch. Its state is the `damping` and `stalled`.

    `stalled` is the loss at which the last search found no lower one. Both are NaN until they are known.
    """

    def initial_state(self) -> dict[str, Tensor]:
        return {name: torch.tensor(math.nan, dtype=torch.float64) for name in ("damping", "stalled")}

    def step(self, lr: float) -> float:
        """Take one step and return the loss before it, or infinity if that is not finite. `lr` is unused."""
        objective, start = self.objective, self.values.clone()
        value = objective.value()
        # At a minimum, further steps cost one evaluation each until the batch changes.
        if value in (math.inf, self.state["stalled"].item()):
            return value
        terms, equations = objective.terms, objective.normal_equations()
        objective.gradient_norm = 2 * equations.gradient.norm().item()
        if not math.isfinite(equations.largest_curvature + objective.gradient_norm):
            return math.inf
        transposed_jacobian = cache(objective.transposed_jacobian)

        def loss_after(step: Tensor) -> float:
            self.values.copy_(start + step)
            return objective.value()

        def project_residuals() -> Tensor:
            """Return Jᵀr, with J at the starting weights and r from the latest `loss_after`."""
            self.values.copy_(start)
            return transposed_jacobian()(objective.residuals)

        found = levenberg_marquardt_step(
            equations,
            value,
            loss_after,
            self.state["damping"].item(),
            project_residuals=None if objective.residuals is None else project_residuals,
            dtype=start.dtype,
        )
        self.values.copy_(start + found[0] if found else start)
        self.state["damping"].fill_(found[1] if found else math.nan)
        if not found:
            self.state["stalled"].fill_(value)
        objective.terms = terms
        return value
