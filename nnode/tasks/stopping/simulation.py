"""The training paths, a date at a time from the last, in bounded memory."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from nnode.tasks.stopping.processes import Process
from nnode.tasks.stopping.rule import Rule

WINDOW_CELLS = 2**26
TRAINING, BASELINE, VALIDATION, LOWER, UPPER, SAMPLE = range(6)


def stream(seed: int, purpose: int, block: int = 0) -> np.random.Generator:
    """Random numbers that are independent of those for every other purpose and block."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(purpose, block))))


class Replay:
    """The states of `count` paths at any date. It keeps a window of dates, and simulates anew for others."""

    def __init__(self, process: Process, count: int, seed: int, purpose: int) -> None:
        self.process, self.count, self.seed, self.purpose = process, count, seed, purpose
        self.window: dict[int, np.ndarray] = {}

    def __call__(self, date: int) -> np.ndarray:
        if date not in self.window:
            self._simulate(date)
        return self.window[date]

    def _simulate(self, last: int) -> None:
        process, start = self.process, self.process.start
        first = max(last + 1 - max(WINDOW_CELLS // (self.count * len(start)), 1), 0)
        self.window.clear()
        for date in range(first, last + 1):
            self.window[date] = np.empty((self.count, len(start)), start.dtype)
        for block, at in enumerate(range(0, self.count, process.block)):
            rng = stream(self.seed, self.purpose, block)
            walk = process.walk(process.training_starts(min(process.block, self.count - at), rng), rng)
            for date, states in islice(enumerate(walk), first, last + 1):
                self.window[date][at : at + process.block] = states


class Pool:
    """What a rule earns on a set of paths from a date on. It is worked out backwards, once for each date."""

    BLOCK = 2**15

    def __init__(self, states: Callable[[int], np.ndarray], rule: Rule) -> None:
        self.states, self.rule = states, rule
        self.date = rule.last + 1
        self.earned = np.empty(0)

    def decisions(self, date: int) -> tuple[np.ndarray, np.ndarray]:
        """The rule's inputs on the paths with a choice, and what stopping gains over deciding later."""
        while self.date > date + 1:
            self._step_back()
        rule, states = self.rule, self.states(date)
        inputs = np.empty((len(states), states.shape[1] + 1), np.float32)
        gains, count = np.empty(len(states), np.float32), 0
        for at in range(0, len(states), self.BLOCK):
            block = states[at : at + self.BLOCK]
            rewards = rule.payoff(date, block)
            rows = rule.features.open(rewards)
            filled, count = slice(count, count + len(rows)), count + len(rows)
            inputs[filled] = rule.features(block[rows], rewards[rows])
            gains[filled] = rewards[rows] * rule.payoff.discounts[date] - self.earned[at + rows]
        return inputs[:count], gains[:count]

    def _step_back(self) -> None:
        self.date -= 1
        states = self.states(self.date)
        if self.date == self.rule.last:
            self.earned = np.empty(len(states))
        for at in range(0, len(states), self.BLOCK):
            stops, rewards = self.rule.decide(self.date, states[at : at + self.BLOCK])
            np.copyto(self.earned[at : at + self.BLOCK], rewards, where=stops)
