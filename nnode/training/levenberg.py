"""Levenberg-Marquardt: solve (JᵀJ + λI)δ = −Jᵀr, with λ steered by the gain ratio as in Nielsen (1999)."""

import math

import torch
from torch import Tensor

from nnode.errors import SolverError
from nnode.training.optimizer import Optimizer

MAX_TRIALS = 10
FIRST_DAMPING, LEAST_DAMPING = 1e-3, 1e-16
"""Relative to the largest curvature."""
BLOCK_ROWS = 1024


class LevenbergMarquardt(Optimizer):
    def initial_state(self) -> dict[str, Tensor]:
        return {name: torch.tensor(math.nan, dtype=torch.float64) for name in ("damping", "stalled")}

    def step(self, lr: float) -> float:
        objective = self.objective
        value = objective.value()
        # At a minimum, further steps cost one evaluation each until the batch changes.
        if value in (math.inf, self.state["stalled"].item()):
            return value
        terms = objective.terms
        curvature, slope = self._normal_equations()
        scale = curvature.diagonal().max().item()
        objective.gradient_norm = 2 * slope.norm().item()
        if not math.isfinite(scale + objective.gradient_norm):
            return math.inf
        if not (scale and self._descend(value, curvature, slope, scale)):
            self.state["stalled"].fill_(value)
            self.state["damping"].fill_(math.nan)
        objective.terms = terms
        return value

    def _normal_equations(self) -> tuple[Tensor, Tensor]:
        """JᵀJ and Jᵀr in float64. Only a block of J is held at a time."""
        objective, size = self.objective, len(self.values)
        system = self.values.new_zeros(size + 1, size, dtype=torch.float64)
        curvature, slope = system[:size], system[size]
        objective.cause = "The Jacobian is not finite."
        try:
            for residuals, jacobian in objective.jacobian():
                for part, rows in zip(residuals.split(BLOCK_ROWS), jacobian.split(BLOCK_ROWS), strict=True):
                    rows = rows.detach().double()
                    curvature.addmm_(rows.T, rows)
                    slope.addmv_(rows.T, part.detach().double())
        except SolverError as error:
            objective.cause = str(error)
            system.fill_(math.nan)
        objective.processes.sum(system.mul_(objective.share))
        return curvature, slope

    def _descend(self, value: float, curvature: Tensor, slope: Tensor, scale: float) -> bool:
        damping = self.state["damping"].item()
        damping = FIRST_DAMPING * scale if math.isnan(damping) else max(damping, LEAST_DAMPING * scale)
        start, diagonal = self.values.clone(), curvature.diagonal().clone()
        for trial in range(1, MAX_TRIALS + 1):
            curvature.diagonal().copy_(diagonal + damping)
            factor, singular = torch.linalg.cholesky_ex(curvature)
            if not singular:
                move = -torch.cholesky_solve(slope[:, None], factor)[:, 0]
                self.values.copy_(start + move)
                fall = value - self.objective.value()
                if fall > 0:
                    gain = min(fall / move.dot(damping * move - slope).item(), 1.0)
                    self.state["damping"].fill_(damping * max(1 / 3, 1 - (2 * gain - 1) ** 3))
                    return True
            damping *= 2**trial
        self.values.copy_(start)
        return False
