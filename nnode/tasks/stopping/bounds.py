"""Monte Carlo bounds on the optimal expected reward, from a stopping rule and new paths.

The rule's own mean reward is a lower bound. The upper bound is the dual of Andersen and Broadie (2004): the
mean of max_n (g_n − M_n), where g is the discounted reward and M the martingale part of the rule's value
process. That equals the rule's value plus a gap that is zero on most paths, so only the gap is estimated,
which takes few paths.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.random import Generator

from nnode.tasks.stopping.processes import Process
from nnode.tasks.stopping.rule import Rule
from nnode.tasks.stopping.simulation import UPPER, random_stream

FIRST_INNER = 64
"""The inner paths that each continuation value starts with. Their number then doubles."""
SIGNIFICANCE = 4.0
"""Inner paths are added until the continuation value is this many standard errors from the reward."""
OUTER_ENTRIES = 4096
"""Outer paths are simulated in blocks of about this many numbers at each date, to bound the memory."""


def mean_and_error(blocks: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return the mean of the values in all `blocks` and its standard error, which is NaN for one value."""
    count, total, squares, origin = 0, 0.0, 0.0, 0.0
    for block in blocks:
        # Sums are taken about the first value, so that a large mean costs the variance no digits.
        origin = origin if count else float(block[0])
        shifted = block - origin
        count, total, squares = count + len(block), total + shifted.sum(), squares + shifted @ shifted
    variance = max(squares - total**2 / count, 0) / (count - 1) if count > 1 else math.nan
    return float(origin + total / count), math.sqrt(variance / count)


def simulate_rewards(
    rule: Rule, process: Process, date: int, states: np.ndarray, rng: Generator
) -> np.ndarray:
    """Simulate a path from each of `states` [paths, size] at `date`, until the rule stops it.

    Return the rewards [paths], discounted to time 0.
    """
    earned, alive = np.empty(len(states)), np.arange(len(states))
    while True:
        stops, earned[alive] = rule.decide(date, states)
        if stops.all():
            return earned
        kept = np.flatnonzero(~stops)
        alive, states, date = alive[kept], process.step(date, states.take(kept, 0), rng), date + 1


def lower_bound(rule: Rule, process: Process, count: int, seed: int, purpose: int) -> tuple[float, float]:
    """Return the rule's mean reward on `count` new paths, and its standard error.

    `seed` and `purpose` select the random numbers, as in `random_stream`.
    """

    def blocks() -> Iterator[np.ndarray]:
        for block, at in enumerate(range(0, count, process.block)):
            starts = process.starts(min(process.block, count - at))
            yield simulate_rewards(rule, process, 0, starts, random_stream(seed, purpose, block))

    return mean_and_error(blocks())


def _stopping_advantages(
    rule: Rule,
    process: Process,
    date: int,
    states: np.ndarray,
    rewards: np.ndarray,
    most: int,
    rng: Generator,
) -> np.ndarray:
    """Return the discounted reward less the rule's continuation value, in each of `states`.

    The continuation value is the mean of at most `most` inner paths. Its precision matters only where the
    result is small or the rule decides wrongly, so paths are added only while the result's sign is uncertain.
    """
    counts, totals, squares = np.zeros((3, len(states)))
    undecided, count = np.arange(len(states)), 0
    while len(undecided) and count < most:
        more = min(max(count, FIRST_INNER), most - count)
        for at in range(0, len(undecided) * more, process.block):
            state_rows = undecided[np.arange(at, min(at + process.block, len(undecided) * more)) // more]
            later = simulate_rewards(
                rule, process, date + 1, process.step(date, states.take(state_rows, 0), rng), rng
            )
            totals += np.bincount(state_rows, rewards[state_rows] - later, len(states))
            squares += np.bincount(state_rows, (rewards[state_rows] - later) ** 2, len(states))
        counts[undecided] = count = count + more
        means = totals[undecided] / count
        undecided = undecided[count * means**2 < SIGNIFICANCE**2 * (squares[undecided] / count - means**2)]
    return totals / counts


def _path_gaps(rule: Rule, process: Process, count: int, inner: int, rng: Generator) -> np.ndarray:
    """Return max_n (g_n − M_n) less the rule's value, on each of `count` new paths."""
    gaps, forgone = np.zeros((2, count))
    for date, states in enumerate(process.simulate(process.starts(count), rng)):
        stops, rewards = rule.decide(date, states)
        if date == rule.last:
            return np.maximum(gaps, forgone)
        rows = rule.features.decision_rows(rewards)
        advantages = _stopping_advantages(rule, process, date, states[rows], rewards[rows], inner, rng)
        gaps[rows] = np.maximum(gaps[rows], forgone[rows] + np.where(stops[rows], 0, advantages))
        # `forgone` is the rule's value process less M, relative to time 0. It changes only where the rule
        # stops, by the continuation value less the reward.
        forgone[rows] -= np.where(stops[rows], advantages, 0)
    return gaps


def duality_gap(rule: Rule, process: Process, outer: int, inner: int, seed: int) -> tuple[float, float]:
    """Return how far the upper bound lies above the rule's value, and the standard error of that.

    It is the mean over `outer` new paths, from each date of which at most `inner` paths branch off.
    """
    size = max(OUTER_ENTRIES // len(process.start), 1)
    return mean_and_error(
        _path_gaps(rule, process, min(size, outer - at), inner, random_stream(seed, UPPER, block))
        for block, at in enumerate(range(0, outer, size))
    )
