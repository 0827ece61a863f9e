"""Training paths, served one date at a time from the last, in bounded memory."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from nnode.tasks.stopping.processes import Process
from nnode.tasks.stopping.rule import Rule

WINDOW_ENTRIES = 2**26
"""The most numbers that `SimulatedPaths` holds at once."""
TRAINING, BASELINE, VALIDATION, LOWER, UPPER, SAMPLE = range(6)
"""The purposes for which paths are simulated. Each has its own random numbers."""


def random_stream(seed: int, purpose: int, block: int = 0) -> np.random.Generator:
    """Return a generator that is independent of those for every other seed, purpose and block of paths."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(purpose, block))))


class SimulatedPaths:
    """`count` paths of `process`, from the random numbers of `seed` and `purpose`.

    Only a window of dates is held. For an earlier date, the same paths are simulated again.
    """

    def __init__(self, process: Process, count: int, seed: int, purpose: int) -> None:
        self.process, self.count, self.seed, self.purpose = process, count, seed, purpose
        self.window: dict[int, np.ndarray] = {}

    def __call__(self, date: int) -> np.ndarray:
        """Return the states at `date`, [count, size]."""
        if date not in self.window:
            self._simulate(date)
        return self.window[date]

    def _simulate(self, last: int) -> None:
        """Fill the window with as many dates as fit, up to `last`."""
        process, start = self.process, self.process.start
        first = max(last + 1 - max(WINDOW_ENTRIES // (self.count * len(start)), 1), 0)
        self.window.clear()
        for date in range(first, last + 1):
            self.window[date] = np.empty((self.count, len(start)), start.dtype)
        for block, at in enumerate(range(0, self.count, process.block)):
            rng = random_stream(self.seed, self.purpose, block)
            starts = process.training_starts(min(process.block, self.count - at), rng)
            for date, states in islice(enumerate(process.simulate(starts, rng)), first, last + 1):
                self.window[date][at : at + process.block] = states


class BackwardInduction:
    """Computes the reward that `rule` earns on each path from a date on, one date at a time from the last.

    `states(date)` returns the paths' states, [paths, size]. Dates must be asked for in decreasing order, each
    once the rule is final at all later ones.
    """

    BLOCK = 2**15

    def __init__(self, states: Callable[[int], np.ndarray], rule: Rule) -> None:
        self.states, self.rule = states, rule
        self.date = rule.last + 1
        self.earned = np.empty(0)

    def training_rows(self, date: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rule's inputs [rows, size + 1] at `date`, and the gain [rows] from stopping there.

        The gain is the discounted reward now, less what the rule earns later. Only the rows at which
        the rule has a choice, its `decision_rows`, are returned.
        """
        while self.date > date + 1:
            self._step_back()
        rule, states = self.rule, self.states(date)
        inputs = np.empty((len(states), states.shape[1] + 1), np.float32)
        gains, count = np.empty(len(states), np.float32), 0
        for at in range(0, len(states), self.BLOCK):
            block = states[at : at + self.BLOCK]
            rewards = rule.payoff(date, block)
            rows = rule.features.decision_rows(rewards)
            filled, count = slice(count, count + len(rows)), count + len(rows)
            inputs[filled] = rule.features(block[rows], rewards[rows])
            gains[filled] = rewards[rows] * rule.payoff.discounts[date] - self.earned[at + rows]
        return inputs[:count], gains[:count]

    def _step_back(self) -> None:
        """Move `earned` one date earlier: paths on which the rule stops there get that date's reward."""
        self.date -= 1
        states = self.states(self.date)
        if self.date == self.rule.last:
            self.earned = np.empty(len(states))  # the rule stops every path at the last date
        for at in range(0, len(states), self.BLOCK):
            stops, discounted = self.rule.decide(self.date, states[at : at + self.BLOCK])
            np.copyto(self.earned[at : at + self.BLOCK], discounted, where=stops)
