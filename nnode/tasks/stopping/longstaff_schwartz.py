"""The baseline of Longstaff and Schwartz: regress the gain of stopping on polynomials of the state."""

from collections.abc import Callable
from itertools import combinations_with_replacement

import numpy as np

from nnode.tasks.linear import BLOCK_ROWS, Linear, fit_linear_blocks
from nnode.tasks.stopping.payoff import Payoff
from nnode.tasks.stopping.rule import Features, Rule
from nnode.tasks.stopping.simulation import BackwardInduction

DEGREE = 3
POLYNOMIAL_INPUTS = 4
"""Products are formed of this many last inputs: the reward, and the largest states if they are sorted."""


def basis(inputs: np.ndarray) -> np.ndarray:
    """Return each of `inputs` [rows, inputs], and all products up to `DEGREE` of the last few."""
    leading = range(max(inputs.shape[1] - POLYNOMIAL_INPUTS, 0), inputs.shape[1])
    columns: dict[tuple[int, ...], np.ndarray]
    columns = {(k,): column for k, column in enumerate(inputs.T.astype(np.float64, order="C"))}
    for degree in range(2, DEGREE + 1):
        for factors in combinations_with_replacement(leading, degree):
            columns[factors] = columns[factors[:-1]] * columns[factors[-1:]]
    return np.array(list(columns.values())).T


class RegressionRule(Rule):
    """The rule that stops where a polynomial regression predicts a gain. The constructor fits it.

    `states(date)` returns the training paths' states, [paths, size].
    """

    def __init__(self, payoff: Payoff, features: Features, states: Callable[[int], np.ndarray]) -> None:
        super().__init__(payoff, features)
        self.fits: dict[int, Linear] = {}
        induction = BackwardInduction(states, self)
        for date in reversed(range(self.last)):
            inputs, gains = induction.training_rows(date)
            blocks = [slice(at, at + BLOCK_ROWS) for at in range(0, max(len(gains), 1), BLOCK_ROWS)]
            self.fits[date] = fit_linear_blocks((basis(inputs[rows]), gains[rows, None]) for rows in blocks)

    def scores(self, date: int, inputs: np.ndarray) -> np.ndarray:
        """Return the predicted gain [paths] from stopping at `date`, for `inputs` [paths, size + 1]."""
        return self.fits[date](basis(inputs))[:, 0]
