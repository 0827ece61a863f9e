"""Limited-memory BFGS with a line search for the Wolfe conditions (Nocedal and Wright, chapters 3 and 7)."""

import math

import torch
from torch import Tensor

from nnode.training.optimizer import Optimizer

MEMORY = 50
"""The pairs of a step and its change of gradient that are kept."""
MAX_TRIALS = 25
"""Evaluations in one line search."""
DECREASE, CURVATURE = 1e-4, 0.9
"""The constants c₁ and c₂ of the Wolfe conditions."""


class LBFGS(Optimizer):
    """L-BFGS on the whole batch. Its state is the latest steps (`moves`) and `changes` of the gradient.

    Both are [pairs, weights], and a failed line search clears them. If the search then fails along the
    gradient too, that loss is kept as `stalled`, and no step is tried until another batch changes the loss.
    """

    def initial_state(self) -> dict[str, Tensor]:
        none = self.values.new_zeros(0, len(self.values))
        return {
            "moves": none,
            "changes": none.clone(),
            "stalled": torch.tensor(math.nan, dtype=torch.float64),
        }

    def step(self, lr: float) -> float:
        """Take one step and return the loss before it, or infinity if that is not finite. `lr` is unused."""
        value = self.objective.differentiate()
        if value in (math.inf, self.state["stalled"].item()) or not self.objective.gradient_norm:
            return value
        start, gradient = self.values.clone(), self.gradient.clone()
        if self._line_search(start, value, self._direction(gradient)):
            self._remember(self.values - start, self.gradient - gradient)
            return value
        self.values.copy_(start)
        steepest = not len(self.state["moves"])
        self.state = self.initial_state()
        if steepest:
            self.state["stalled"].fill_(value)
        return value

    def _direction(self, gradient: Tensor) -> Tensor:
        """Return the search direction, by the two-loop recursion with each loop as a triangular solve."""
        moves, changes = self.state["moves"], self.state["changes"]
        if not len(moves):
            return -gradient / max(self.objective.gradient_norm, 1.0)
        products = moves @ changes.T
        alpha = torch.linalg.solve_triangular(products.triu(), (moves @ gradient)[:, None], upper=True)[:, 0]
        direction = (gradient - alpha @ changes) * (products[-1, -1] / changes[-1].dot(changes[-1]))
        right = products.diagonal() * alpha - changes @ direction
        correction = torch.linalg.solve_triangular(products.triu().T, right[:, None], upper=False)[:, 0]
        return -(direction + correction @ moves)

    def _line_search(self, start: Tensor, value: float, direction: Tensor) -> bool:
        """Move along `direction` to a point of lower loss, leaving its gradient. False if there is none."""
        derivative = self.gradient.dot(direction).item()
        if not derivative < 0:
            return False
        # Steps of length `low` are too short for the curvature condition, and of `high` decrease too little.
        low, high, length = 0.0, math.inf, 1.0
        for _ in range(MAX_TRIALS):
            torch.add(start, direction, alpha=length, out=self.values)
            trial = self.objective.differentiate()
            if not (trial < value and trial <= value + DECREASE * length * derivative):
                high = length
            elif self.gradient.dot(direction).item() < CURVATURE * derivative:
                low = length
            else:
                return True
            if high == math.inf:
                length *= 4
            elif low:
                length = (low + high) / 2
            else:
                # Backtrack to the minimum of the parabola through the two losses and the first derivative.
                parabola = -derivative * length / (2 * (trial - value - derivative * length) or 1)
                length *= min(max(parabola, 0.1), 0.5)
        torch.add(start, direction, alpha=low, out=self.values)
        return low > 0 and self.objective.differentiate() < value

    def _remember(self, move: Tensor, change: Tensor) -> None:
        """Keep the pair if its curvature is positive, which keeps the inverse Hessian positive definite."""
        if move.dot(change) > 1e-10 * move.norm() * change.norm():
            for name, row in (("moves", move), ("changes", change)):
                self.state[name] = torch.cat([self.state[name][1 - MEMORY :], row[None]])
