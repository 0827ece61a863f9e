"""Markov processes that can be simulated from any state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from nnode.errors import ConfigError
from nnode.tasks.stopping.settings import GBMSettings, SimulatorSettings

BLOCK_ENTRIES = 2**18
"""About how many numbers, paths times states, are simulated at once."""
START_DISPERSION = 0.1
"""Training paths start as widely spread as they would be after this share of the whole time."""


class Process(ABC):
    """A Markov process with the initial state `start` [size], observed at `times` [dates]."""

    exchangeable = False
    """Whether permuting the state permutes its future in the same way."""

    def __init__(self, start: np.ndarray, times: np.ndarray) -> None:
        self.start, self.times = start, times
        self.block = min(max(BLOCK_ENTRIES // len(start), 256), 2**15)
        """How many paths are simulated at once."""

    @abstractmethod
    def step(self, date: int, states: np.ndarray, rng: Generator) -> np.ndarray:
        """Return the states [paths, size] one date after `states` at `date`."""

    def starts(self, count: int) -> np.ndarray:
        """Return `count` copies of the initial state, [count, size]."""
        return np.tile(self.start, (count, 1))

    def training_starts(self, count: int, rng: Generator) -> np.ndarray:
        """Return the initial states of training paths, which a subclass may spread around `start`."""
        return self.starts(count)

    def simulate(self, states: np.ndarray, rng: Generator) -> Iterator[np.ndarray]:
        """Yield the states [paths, size] at each date, beginning with the initial `states`."""
        yield states
        for date in range(len(self.times) - 1):
            states = self.step(date, states, rng)
            yield states


def correlation_matrix(settings: GBMSettings) -> np.ndarray:
    """Return the assets' correlation matrix. Raise `ConfigError` if the setting does not give a valid one."""
    size, given = settings.size, settings.correlation

    def refuse(reason: str) -> ConfigError:
        key = "problem.process.correlation"
        return ConfigError(f"{key} is not a correlation matrix of {size} assets: {reason}.", key)

    if isinstance(given, list) and [len(row) for row in given] != [size] * size:
        raise refuse(f"it needs {size} rows of {size} numbers")
    matrix = np.array(given) if isinstance(given, list) else given + (1 - given) * np.eye(size)
    if not np.allclose(matrix, matrix.T, rtol=0, atol=1e-9):
        raise refuse("it is not symmetric")
    if not np.allclose(np.diag(matrix), 1, rtol=0, atol=1e-9):
        raise refuse("its diagonal must be all 1")
    if (least := np.linalg.eigvalsh(matrix)[0]) < -1e-9:
        raise refuse(f"it has the negative eigenvalue {least:.3g}")
    return matrix


class GBM(Process):
    """Correlated geometric Brownian motions, sampled from their exact transition law.

    They are in single precision, which halves the time and errs far less than the Monte Carlo sampling.
    """

    def __init__(self, settings: GBMSettings, times: np.ndarray) -> None:
        spot, dividend, volatility = (
            np.broadcast_to(values, settings.size)
            for values in (settings.spot, settings.dividend, settings.volatility)
        )
        super().__init__(spot.astype(np.float32), times)
        correlation = correlation_matrix(settings)
        # Unlike Cholesky's factor, this one exists for perfectly correlated assets too.
        values, vectors = np.linalg.eigh(correlation)
        self.loadings = (vectors * np.sqrt(values.clip(0))).T * volatility
        self.drift = settings.rate - dividend - volatility**2 / 2
        pairs = correlation[np.triu_indices(settings.size, 1)]
        self.exchangeable = settings.size > 1 and not any(map(np.ptp, (dividend, volatility, pairs)))

    def _evolve(self, states: np.ndarray, drift: np.ndarray, duration: float, rng: Generator) -> np.ndarray:
        """Multiply the states by exp(`drift` + the correlated Brownian increment over `duration`)."""
        growth = rng.standard_normal(states.shape, np.float32) @ (self.loadings * duration**0.5).astype("f4")
        growth += drift.astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.multiply(np.exp(growth, out=growth), states, out=growth)

    def step(self, date: int, states: np.ndarray, rng: Generator) -> np.ndarray:
        duration = self.times[date + 1] - self.times[date]
        return self._evolve(states, self.drift * duration, duration, rng)

    def training_starts(self, count: int, rng: Generator) -> np.ndarray:
        """Return prices spread around the spot, so that the first dates' rules see other prices too."""
        return self._evolve(self.starts(count), np.zeros(1), START_DISPERSION * self.times[-1], rng)


class Simulator(Process):
    """A process stepped by the user's function `step(t, dt, states, rng)`, whose results are checked."""

    def __init__(self, settings: SimulatorSettings, times: np.ndarray) -> None:
        super().__init__(np.array(settings.start, np.float64), times)
        self.function = settings.step

    def step(self, date: int, states: np.ndarray, rng: Generator) -> np.ndarray:
        now, later = self.times[date : date + 2].tolist()
        key = "problem.process.step"
        try:
            moved = np.asarray(self.function(now, later - now, states.copy(), rng), np.float64)
        except TypeError as error:
            raise ConfigError(f"{self.function}(t, dt, states, rng) failed: {error}.", key) from error
        if moved.shape != states.shape:
            raise ConfigError(f"{key} must return shape {list(states.shape)}, not {list(moved.shape)}.", key)
        if not np.isfinite(moved).all():
            raise ConfigError(f"{key} returned a state that is not finite, from t = {now:g}.", key)
        return moved
