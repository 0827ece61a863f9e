"""Levenberg-Marquardt: solve (JᵀJ + λI)δ = −Jᵀr, with λ steered by the gain ratio as in Nielsen (1999).

A step that falls short of its promise is bent along the valley, as in geodesic acceleration (Transtrum and
Sethna 2012). What the linear model missed at the trial point stands in for the second derivative.
"""

import math
from itertools import chain, pairwise

import torch
from torch import Tensor

from nnode.errors import SolverError
from nnode.training.objective import Objective
from nnode.training.optimizer import Optimizer

MAX_TRIALS = 10
FIRST_DAMPING, LEAST_DAMPING = 1e-3, 1e-16
"""Relative to the largest curvature."""
GOOD_GAIN = 0.9
MAX_BENDS, WORTHWHILE = 5, 0.03
MAX_BEND = 0.5
"""The longest correction, as a part of the step. Beyond it the expansion does not hold."""
BLOCK_ROWS, PANEL_COLUMNS = 2048, 192


class NormalEquations:
    """The lower triangle of JᵀJ, and Jᵀr, in float64. Only a block of J is held at a time.

    With far fewer residuals than weights, both are in an orthonormal basis of J's rows, where the step lies.
    """

    def __init__(self, objective: Objective) -> None:
        size = len(objective.weights.values)
        blocks = (
            (part.detach().double(), rows.detach().double())
            for residuals, jacobian in objective.jacobian()
            for part, rows in zip(residuals.split(BLOCK_ROWS), jacobian.split(BLOCK_ROWS), strict=True)
        )
        self.basis: Tensor | None = None
        first, count = [], 0
        try:
            for block in blocks:
                first.append(block)
                if 4 * (count := count + len(block[0])) > size:
                    break
            else:
                if count and objective.processes.count == 1:
                    residuals, jacobian = map(torch.cat, zip(*first, strict=True))
                    self.basis, triangle = torch.linalg.qr(jacobian.T)
                    first, size = [(residuals, triangle.T)], count
            system = objective.weights.values.new_zeros(size + 1, size, dtype=torch.float64)
            panels = list(pairwise([*range(0, size, PANEL_COLUMNS), size]))
            for part, rows in chain(first, blocks):
                for low, high in panels:
                    system[low:high, :high].addmm_(rows[:, low:high].T, rows[:, :high])
                system[size].addmv_(rows.T, part)
            objective.cause = "The Jacobian is not finite."
        except SolverError as error:
            objective.cause = str(error)
            system = objective.weights.values.new_full((size + 1, size), math.nan, dtype=torch.float64)
        objective.processes.sum(system.mul_(objective.share))
        self.curvature, self.slope = system[:size], system[size]
        self.diagonal = self.curvature.diagonal().clone()
        self.scale = (self.diagonal if self.basis is None else jacobian.square().sum(0)).max().item()

    def factor(self, damping: float) -> bool:
        """Factor the damped matrix. False if rounding has left it indefinite."""
        self.curvature.diagonal().copy_(self.diagonal + damping)
        self._factor, indefinite = torch.linalg.cholesky_ex(self.curvature)
        return not indefinite

    def solve(self, right: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._factor, right[:, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=True)[:, 0]

    def to_weights(self, vector: Tensor) -> Tensor:
        return vector if self.basis is None else self.basis @ vector

    def from_weights(self, vector: Tensor) -> Tensor:
        return vector if self.basis is None else vector @ self.basis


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
        system = NormalEquations(objective)
        objective.gradient_norm = 2 * system.slope.norm().item()
        if not math.isfinite(system.scale + objective.gradient_norm):
            return math.inf
        if not (system.scale and self._descend(value, system)):
            self.state["stalled"].fill_(value)
            self.state["damping"].fill_(math.nan)
        objective.terms = terms
        return value

    def _descend(self, value: float, system: NormalEquations) -> bool:
        damping, scale = self.state["damping"].item(), system.scale
        damping = FIRST_DAMPING * scale if math.isnan(damping) else max(damping, LEAST_DAMPING * scale)
        start = self.values.clone()
        for trial in range(1, MAX_TRIALS + 1):
            damping = self._within_strides(damping, system)
            if system.factor(damping):
                move = -system.solve(system.slope)
                promise = move.dot(damping * move - system.slope).item()
                if promise <= torch.finfo(start.dtype).eps * value and trial > 1:
                    break
                fall = value - self._value_at(start + system.to_weights(move))
                if -math.inf < fall < GOOD_GAIN * promise:
                    fall = value - self._bend(start, move, value - fall, damping, system)
                if fall > 0:
                    gain = fall / max(promise, fall)
                    self.state["damping"].fill_(damping * max(1 / 3, 1 - (2 * gain - 1) ** 3))
                    return True
            damping *= 2**trial
        self.values.copy_(start)
        return False

    def _within_strides(self, damping: float, system: NormalEquations) -> float:
        """A damping, from this one up, under which no weight moves further than the stage allows."""
        strides = self.objective.stage.strides
        while strides is not None and system.factor(damping):
            if not (system.to_weights(system.solve(system.slope)).abs() > strides).any():
                break
            damping *= 2
        return damping

    def _bend(
        self, start: Tensor, move: Tensor, loss: float, damping: float, system: NormalEquations
    ) -> float:
        """Correct the step just tried, for as long as that lowers its `loss`. Returns the new one."""
        reached, longest = self.objective.residuals, MAX_BEND * move.norm()
        self.values.copy_(start)
        transposed = self.objective.transposed()
        for _ in range(MAX_BENDS):
            assert reached is not None
            self.values.copy_(start)
            # Jᵀ(r(x + δ) − r − Jδ), in which Jᵀ(r + Jδ) = −λδ.
            bend = -system.solve(system.from_weights(transposed(reached)) + damping * move)
            if not bend.norm() <= longest:
                break
            bent, before = self._value_at(start + system.to_weights(move + bend)), loss
            if bent < loss:
                move, loss, reached = move + bend, bent, self.objective.residuals
            if bent > (1 - WORTHWHILE) * before:
                break
        self.values.copy_(start + system.to_weights(move))
        return loss

    def _value_at(self, values: Tensor) -> float:
        self.values.copy_(values)
        return self.objective.value()
