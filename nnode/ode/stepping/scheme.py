"""A Runge-Kutta method as a table of linear combinations.

An executor holds arrays like the state in numbered *slots*. Everything linear that a step or its transpose
does is one *combination* of slots: a list of weights, mostly to be multiplied by the step size h.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from nnode.compiler.internals import dopri8_coefficients
from nnode.methods import METHODS, Tableau, hermite

DEGREE = 4
"""Of the polynomial that gives the solution within a step."""
MAX_STAGES = 14

# The slots.
ZERO = 0
RTOL, ATOL, PHASE_LIMIT = 1, 2, 3
Y = 4  # the state at the start of the step
POINT = 5  # where the field is evaluated, and at last the state at the end of the step
TEMP, TEMP2, TEMP3 = 6, 7, 8
COTANGENT = 9  # of the state at the end of the step that is being pulled back
NEW_COTANGENT = 10  # of the state at its start
PHASE_SLOPE = 11  # the slope where that cotangent applies
HAS_PHASE = 12  # positive for the rows whose slope is accurate enough to match the phase by
# The cotangents that enter a step from later steps and from its outputs:
BY_START = 13  # of the state at its start, where it enters directly and not through a slope
BY_END = 14  # of the state at its end
BY_POLYNOMIAL = 15  # of the coefficients of x, x², ... in the solution at the fraction x of the step
SLOPES = BY_POLYNOMIAL + DEGREE
"""The first of two slots for each stage: see `slope` and `point_cotangent`."""

# The combinations. These are multiplied by h.
ERROR = 0  # the solution less that of the embedded method
SOLUTION = 1
FIRST_SLOPE = 2
EULER = 3  # an Euler step to the second stage's time
SLOPE_CHANGE = 4  # the second slope less the first
LAST_SLOPES = 5  # the difference of the last two slopes, and
LAST_POINTS = 6  # that of the states that they were taken at
DIAGONAL = 7  # γ·TEMP, for an implicit method
POLYNOMIAL = 8  # one for each of the coefficients of x, x², ...
STAGE = POLYNOMIAL + DEGREE  # one for each stage: its point
TRANSPOSED = STAGE + MAX_STAGES  # one for each stage: the cotangent of its slope
TRANSPOSED_ERROR = TRANSPOSED + MAX_STAGES  # the same, for BY_START as a cotangent of ERROR
# These are not.
TOTAL = TRANSPOSED_ERROR + MAX_STAGES  # the sum of the cotangents of all points
OVER_DIAGONAL = TOTAL + 1 - TRANSPOSED  # add this to a transposed combination to get it divided by h·γ
RESIDUAL = TOTAL + OVER_DIAGONAL  # a sum of the points' cotangents that is small if they vary smoothly


def slope(stage: int) -> int:
    """The slot of a stage's slope k."""
    return SLOPES + 2 * stage


def point_cotangent(stage: int) -> int:
    """The slot of the cotangent of the state that a stage's slope was taken at."""
    return SLOPES + 2 * stage + 1


@dataclass(frozen=True, eq=False)
class Scheme:
    tableau: Tableau
    stages: int
    combinations: list[list[tuple[int, float]]]
    """Each as its (slot, weight) pairs."""
    fractions: np.ndarray
    """[stages]: where in the step each is taken."""
    polynomial: np.ndarray
    """[DEGREE, stages]: the weights of the combinations `POLYNOMIAL`."""
    residual_weights: np.ndarray
    """[stages]: those of `RESIDUAL`."""
    residual_power: float
    """Raised to this power, the relative size of `RESIDUAL` estimates that of the error. 0 if it does not."""

    @cached_property
    def middle_stage(self) -> int:
        """The stage nearest the middle of the step, or 0 if none lies within it.

        Stage 1 is an Euler step, which misses the solution's curvature, so it comes last.
        """
        inner = [stage for stage, fraction in enumerate(self.fractions) if 0 < fraction < 1]
        return min(inner, key=lambda stage: (stage == 1, abs(self.fractions[stage] - 0.5)), default=0)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The combinations in compressed sparse row form: bounds, slots and weights."""
        terms = [term for combination in self.combinations for term in combination]
        bounds = np.cumsum([0, *map(len, self.combinations)], dtype=np.int64)
        return (
            bounds,
            np.array([slot for slot, _ in terms], np.int64),
            np.array([weight for _, weight in terms]),
        )


@cache
def tableau_named(name: str) -> Tableau:
    """The tableau of a method of `METHODS`, or of "dopri8"."""
    return Tableau(8, *dopri8_coefficients()) if name == "dopri8" else METHODS[name]


def _residual(a: np.ndarray, b: np.ndarray, error: np.ndarray, order: int) -> tuple[np.ndarray, float]:
    """Weights that turn the reverse sweep's own products into an estimate of its error, and the power to
    apply.

    The reverse sweep through a Runge-Kutta step is a Runge-Kutta step for the cotangent (Hager, 2000). Its
    products Jᵀ·κ have a Taylor series in h whose terms, as vectors over the stages, come from b by
    multiplying by c and by Aᵀ. Weights that are orthogonal to those of the first q orders give a sum of size
    h^(q+1), as an embedded pair's do. Among those, the weights are chosen to be as sensitive as the embedded
    pair to two problems at hω = 1/2: the oscillation y' = iωy, and the integral of exp(iωt).
    """
    stages = int(np.flatnonzero(b)[-1]) + 1
    c = a.sum(1)
    z = 0.5j
    identity = np.eye(len(b))
    vectors, terms, null, cancelled = [b], [b], np.zeros((0, stages)), 0
    for q in range(1, min(order, 4)):
        _, sizes, directions = np.linalg.svd(np.array(vectors)[:, :stages])
        rank = np.count_nonzero(sizes > 1e-10)
        if stages - rank < (2 if cancelled else 1):  # it takes two free weights to suit both problems
            break
        null, cancelled = np.pad(directions[rank:], ((0, 0), (0, len(b) - stages))), q
        terms = [*(c * v for v in terms), *(a.T @ v for v in terms), *([(a @ c) * b] if q == 2 else [])]
        vectors += terms
    if not cancelled:
        return np.zeros(len(b)), 0.0
    power = order / (cancelled + 1)
    products = z * np.array([np.linalg.solve(identity - z * a.T, b), b * np.exp(z * (1 - c))])
    errors = z * np.array([error @ np.linalg.solve(identity - z * a, np.ones(len(b))), error @ np.exp(z * c)])
    wanted, leading = abs(errors) ** (1 / power), (products / z ** (cancelled + 1)).real
    weights = np.linalg.lstsq(leading @ null.T, wanted, rcond=1e-2)[0] @ null
    return weights * max(wanted / abs(products @ weights)), power


@cache
def scheme_named(name: str, end_slope: bool = False) -> Scheme:
    """With `end_slope`, a fixed-step method also takes the slope at each step's end, for cubic output."""
    tableau = tableau_named(name)
    if end_slope and not tableau.adaptive:
        weights = (*tableau.b, 0.0)
        tableau = replace(tableau, a=(*tableau.a, tableau.b), b=weights, dense=hermite(weights))
    stages, b, c = len(tableau.b), np.array(tableau.b), tableau.c
    a = np.zeros((stages, stages))
    unit = np.eye(stages)
    error = np.array(tableau.error or np.zeros(stages))
    for stage, row in enumerate(tableau.a, 1):
        a[stage, :stage] = row
    # The adaptive methods without dense output end a step at each output, where this gives the right slope.
    dense = tableau.dense or (hermite(tableau.b) if tableau.adaptive else [(weight, 0, 0, 0) for weight in b])
    polynomial = np.transpose(dense).astype(float)
    explicit_pair = tableau.adaptive and not tableau.diagonal
    residual, power = _residual(a, b, error, tableau.order) if explicit_pair else (np.zeros(stages), 0.0)

    def of_slopes(weights: np.ndarray) -> dict[int, float]:
        return {slope(stage): weight for stage, weight in enumerate(weights)}

    def of_cotangents(weights: np.ndarray) -> dict[int, float]:
        return {point_cotangent(stage): weight for stage, weight in enumerate(weights)}

    table = {ERROR: of_slopes(error), SOLUTION: of_slopes(b), FIRST_SLOPE: of_slopes(unit[0])}
    table |= {
        DIAGONAL: {TEMP: tableau.diagonal},
        TOTAL: of_cotangents(np.ones(stages)),
        RESIDUAL: of_cotangents(residual),
    }
    table |= {POLYNOMIAL + n: of_slopes(weights) for n, weights in enumerate(polynomial)}
    if tableau.adaptive:
        table |= {EULER: of_slopes(c[1] * unit[0]), SLOPE_CHANGE: of_slopes(unit[1] - unit[0])}
    if explicit_pair and c[-1] == c[-2] and tableau.order == 5:
        table |= {LAST_SLOPES: of_slopes(unit[-1] - unit[-2]), LAST_POINTS: of_slopes(a[-1] - a[-2])}
    for stage in range(stages):
        later = of_cotangents(a[:, stage])
        outputs = dict(enumerate(polynomial[:, stage], BY_POLYNOMIAL))
        table[STAGE + stage] = of_slopes(a[stage] + tableau.diagonal * unit[stage] * bool(stage))
        table[TRANSPOSED + stage] = later | {BY_END: b[stage]} | outputs
        table[TRANSPOSED_ERROR + stage] = later | {BY_START: error[stage]}
    for n in range(TRANSPOSED, TOTAL) if tableau.diagonal else ():
        table[n + OVER_DIAGONAL] = {slot: w / tableau.diagonal for slot, w in table.get(n, {}).items()}
    combinations = [
        [(slot, float(w)) for slot, w in table.get(n, {}).items() if w] for n in range(RESIDUAL + 1)
    ]
    return Scheme(tableau, stages, combinations, np.array(c), polynomial, residual, power)
