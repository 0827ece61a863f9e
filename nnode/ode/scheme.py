"""A tableau as one matrix. Each row is a weighted sum of the stages that the loop asks an executor for."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from nnode.methods import METHODS, Tableau, hermite

# These rows stand for h·Σ w·k.
ERROR = 0
SLOPE = 1
BEND = 2  # the second slope less the first
SPREAD = 3  # the difference of the last two slopes, and
GAP = 4  # of the states that they were taken at: their ratio estimates h·|λ|
# These stand for y + h·Σ w·k.
PROBE = 5  # an Euler step to the second stage's time
STAGE = 6  # one row for each stage, and then one for the solution
# Last come the coefficients of x, x², x³ and x⁴ in the solution at the fraction x of the step.
DEGREE = 4


@dataclass(frozen=True, eq=False)
class Scheme:
    tableau: Tableau
    stages: int
    weights: np.ndarray
    counts: np.ndarray
    """How many stages each row reads."""
    fractions: np.ndarray
    terms: list[list[tuple[int, float]]]
    """Each row's nonzero weights, with their stages."""

    @cached_property
    def addresses(self) -> list[int]:
        return [array.ctypes.data for array in (self.weights, self.counts, self.fractions)]

    @property
    def dense(self) -> np.ndarray:
        return self.weights[-DEGREE:]


@cache
def tableau_named(name: str) -> Tableau:
    if name != "dopri8":
        return METHODS[name]
    from torchdiffeq._impl.dopri8 import _DOPRI8_TABLEAU as table

    rows = tuple(tuple(row.tolist()) for row in table.beta)
    return Tableau(8, rows, tuple(table.c_sol.tolist()), tuple(table.c_error.tolist()))


@cache
def scheme_named(name: str, end_slope: bool = False) -> Scheme:
    """With `end_slope`, a fixed-step method also takes the slope at each step's end, for cubic output."""
    tableau = tableau_named(name)
    if end_slope and not tableau.adaptive:
        b = (*tableau.b, 0.0)
        tableau = replace(tableau, a=(*tableau.a, tableau.b), b=b, dense=hermite(b))
    stages, c = len(tableau.b), tableau.c
    weights = np.zeros((STAGE + stages + 1 + DEGREE, stages))
    for stage, row in enumerate(tableau.a, 1):
        weights[STAGE + stage, : stage + 1] = (*row, tableau.diagonal)
    weights[STAGE + stages] = tableau.b
    weights[-DEGREE:] = np.transpose(tableau.dense or [(weight, 0, 0, 0) for weight in tableau.b])
    if tableau.error:
        weights[ERROR] = tableau.error
        weights[[SLOPE, BEND, BEND, PROBE], [0, 0, 1, 0]] = 1, -1, 1, c[1]
    if tableau.error and c[-1] == c[-2] and tableau.order == 5:
        weights[SPREAD, -2:] = -1, 1
        weights[GAP] = weights[STAGE + stages - 1] - weights[STAGE + stages - 2]
    terms = [[(stage, weight) for stage, weight in enumerate(row) if weight] for row in weights.tolist()]
    counts = np.array([row[-1][0] + 1 if row else 0 for row in terms])
    return Scheme(tableau, stages, weights, counts, np.array(c), terms)
