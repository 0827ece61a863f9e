"""Monte Carlo bounds on the best expected reward, from a rule and fresh paths.

The rule's own mean reward is a lower bound. The upper bound is the dual of Andersen and Broadie (2004): the
mean of max_n (g_n − M_n), where M is the martingale part of the rule's value. That equals the rule's value
plus a gap that is zero on most paths, so the gap alone is estimated, and from few paths.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.random import Generator

from nnode.tasks.stopping.pool import UPPER, stream
from nnode.tasks.stopping.processes import Process
from nnode.tasks.stopping.rule import Rule

FIRST_INNER = 64
CLEAR = 4.0
"""A continuation value is refined until it lies this many standard errors from the reward."""
OUTER_CELLS = 2**20


def mean_and_error(blocks: Iterable[np.ndarray]) -> tuple[float, float]:
    """The mean of all values and its standard error, which is NaN for a single value."""
    count, total, squares, origin = 0, 0.0, 0.0, 0.0
    for block in blocks:
        origin = origin if count else float(block[0])
        shifted = block - origin
        count, total, squares = count + len(block), total + shifted.sum(), squares + shifted @ shifted
    variance = max(squares - total**2 / count, 0) / (count - 1) if count > 1 else math.nan
    return float(origin + total / count), math.sqrt(variance / count)


def follow(rule: Rule, process: Process, date: int, states: np.ndarray, rng: Generator) -> np.ndarray:
    """The discounted reward of one new path from each state, on which the rule decides from `date` on."""
    earned, alive = np.empty(len(states)), np.arange(len(states))
    while True:
        stops, earned[alive] = rule.decide(date, states)
        if stops.all():
            return earned
        kept = np.flatnonzero(~stops)
        alive, states, date = alive[kept], process.step(date, states.take(kept, 0), rng), date + 1


def lower_bound(rule: Rule, process: Process, count: int, seed: int, purpose: int) -> tuple[float, float]:
    def blocks() -> Iterator[np.ndarray]:
        for block, at in enumerate(range(0, count, process.block)):
            starts = process.starts(min(process.block, count - at))
            yield follow(rule, process, 0, starts, stream(seed, purpose, block))

    return mean_and_error(blocks())


def _margins(
    rule: Rule,
    process: Process,
    date: int,
    states: np.ndarray,
    rewards: np.ndarray,
    most: int,
    rng: Generator,
) -> np.ndarray:
    """The reward less the rule's continuation value, in each state.

    The size of a margin matters only where it is small or the rule has it wrong, so inner paths are added
    only while its sign is in doubt.
    """
    counts, totals, squares = np.zeros((3, len(states)))
    doubtful, count = np.arange(len(states)), 0
    while len(doubtful) and count < most:
        more = min(max(count, FIRST_INNER), most - count)
        for at in range(0, len(doubtful) * more, process.block):
            owners = doubtful[np.arange(at, min(at + process.block, len(doubtful) * more)) // more]
            later = follow(rule, process, date + 1, process.step(date, states.take(owners, 0), rng), rng)
            totals += np.bincount(owners, rewards[owners] - later, len(states))
            squares += np.bincount(owners, (rewards[owners] - later) ** 2, len(states))
        counts[doubtful] = count = count + more
        means = totals[doubtful] / count
        doubtful = doubtful[count * means**2 < CLEAR**2 * (squares[doubtful] / count - means**2)]
    return totals / counts


def _gaps(rule: Rule, process: Process, count: int, inner: int, rng: Generator) -> np.ndarray:
    """max_n (g_n − M_n) less the rule's value, on each of `count` new paths."""
    gaps, forgone = np.zeros((2, count))
    for date, states in enumerate(process.walk(process.starts(count), rng)):
        stops, rewards = rule.decide(date, states)
        if date == rule.last:
            return np.maximum(gaps, forgone)
        rows = rule.features.open(rewards)
        margins = _margins(rule, process, date, states[rows], rewards[rows], inner, rng)
        gaps[rows] = np.maximum(gaps[rows], forgone[rows] + np.where(stops[rows], 0, margins))
        # Each time that the rule would have stopped, M jumps by what continuing was worth beyond the reward.
        forgone[rows] -= np.where(stops[rows], margins, 0)
    return gaps


def duality_gap(rule: Rule, process: Process, outer: int, inner: int, seed: int) -> tuple[float, float]:
    """How far the upper bound lies above the rule's value, and the standard error of that."""
    size = max(OUTER_CELLS // len(process.start) // 256, 1)
    return mean_and_error(
        _gaps(rule, process, min(size, outer - at), inner, stream(seed, UPPER, block))
        for block, at in enumerate(range(0, outer, size))
    )
