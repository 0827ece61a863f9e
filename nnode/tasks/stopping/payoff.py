"""The reward for stopping: a formula or a function of the time and the state."""

import math
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from nnode.config.code import Code
from nnode.errors import ConfigError, FormulaError
from nnode.formula import Function, elementwise, parse

KEY = "problem.payoff"


def _reduce(reduction: Callable[..., Any], vector: Any) -> Any:
    """Reduce [paths, states] to [paths, 1]. A plain number stays as it is."""
    return vector if isinstance(vector, float) else reduction(vector, 1)[:, None]


@cache
def _functions(library: ModuleType) -> dict[str, Function]:
    """Return the standard functions, and reductions over the states: `max(S)` beside `max(a, b)`."""
    table = elementwise(library)

    def reducing_or_pairwise(reduction: Callable[..., Any], pairwise: Function) -> Function:
        def apply(*values: Any) -> Any:
            return _reduce(reduction, *values) if len(values) == 1 else pairwise.apply(*values)

        return Function(apply, 1, math.inf)

    return (
        table
        | {name: Function(partial(_reduce, getattr(library, name))) for name in ("sum", "mean")}
        # The product of twenty prices leaves the range of single precision.
        | {"prod": Function(partial(_reduce, partial(library.prod, dtype=library.float64)))}
        | {
            "max": reducing_or_pairwise(library.amax, table["max"]),
            "min": reducing_or_pairwise(library.amin, table["min"]),
        }
    )


class Payoff:
    """The reward for stopping. A formula with an unknown name raises `ConfigError`.

    Args:
        source: a formula in `t`, `S` and the states' names, or a function `payoff(t, states)`.
        names: the names of the states.
        times: the time of each date, from 0.
        rate: the continuous rate from which `discounts`, a factor for each date, is computed.
    """

    def __init__(self, source: Code | str, names: list[str], times: np.ndarray, rate: float) -> None:
        self.source, self.names, self.times = source, names, times
        self.discounts = np.exp(-rate * times)
        self.formula = None
        if isinstance(source, str):
            try:
                self.formula = parse(source)
                self.formula.check(["t", "S", *names], _functions(np))
            except FormulaError as error:
                hint = f"\nA single state goes by its name, such as {names[0]}." if "S[" in source else ""
                raise ConfigError(f"{KEY}: {error}{hint}", KEY) from None

    def evaluate(self, library: ModuleType, time: Any, states: Any) -> Any:
        """Return the formula's value [paths, 1] at `states` [paths, size], which are arrays of `library`."""
        assert self.formula is not None
        columns = {
            name: states[:, k : k + 1] for k, name in enumerate(self.names) if name in self.formula.names
        }
        value = self.formula.evaluate({"t": time, "S": states, **columns}, _functions(library))
        return value + library.zeros_like(states[:, :1])

    def __call__(self, date: int, states: np.ndarray) -> np.ndarray:
        """Return the undiscounted reward [paths] of `states` [paths, size] at the date numbered `date`."""
        time = float(self.times[date])
        with np.errstate(all="ignore"):
            if isinstance(self.source, Code):
                try:
                    rewards = np.asarray(self.source(time, states.copy()), states.dtype)
                except TypeError as error:
                    raise ConfigError(f"{self.source}(t, states) failed: {error}.", KEY) from error
            else:
                # NumPy reduces a short last axis slowly unless it is the outer one in memory.
                rewards = self.evaluate(np, time, np.asfortranarray(states)).astype(states.dtype, copy=False)
        if rewards.shape not in ((len(states),), (len(states), 1)):
            raise ConfigError(
                f"{KEY} must give one number for each path. S is the vector of all {len(self.names)} states: "
                f"use max(S), min(S), mean(S), sum(S), prod(S) or a name such as {self.names[0]}.",
                KEY,
            )
        rewards = rewards.ravel()
        if not (finite := np.isfinite(rewards)).all():
            state = ", ".join(f"{value:.6g}" for value in states[finite.argmin(), :10])
            raise ConfigError(f"{KEY} is not finite at t = {time:g} and the state ({state}).", KEY)
        return rewards

    def is_symmetric(self, paths: np.ndarray) -> bool:
        """Return whether the reward seems not to depend on the order of the states.

        It tries two permutations, sorting and a cyclic shift, on `paths` [dates, paths, size].
        """
        return all(
            np.allclose(
                self(date, states), self(date, reordered), rtol=1e-4, atol=1e-5 * np.abs(states).mean()
            )
            for date, states in enumerate(paths)
            for reordered in (np.sort(states, axis=1), np.roll(states, 1, axis=1))
        )
