"""A problem's coordinates with their ranges, its unknowns, and its other names."""

import math
from collections.abc import Iterator

import torch

from nnode.errors import ConfigError, did_you_mean
from nnode.formula import parse
from nnode.tasks.pde.expressions import FUNCTIONS, Expression, located
from nnode.tasks.pde.settings import Condition, Number, Problem


def _declared(problem: Problem) -> Iterator[tuple[str, str]]:
    """Yield each name that the problem declares, with the setting that declares it."""
    for section in ("domain", "family", "unknowns", "constants", "parameters", "define"):
        for name in getattr(problem, section):
            yield name, f"problem.{section}"


class Variables:
    """The names of a problem, checked and numbered. Building this calls none of the user's code.

    Attributes:
        axes: the coordinates' names, those of `domain` and then those of `family`.
        low, high: the ends of their ranges, [coordinates].
        time: the number of the time coordinate, or None.
        spatial: the indices of the coordinates of `domain` other than time.
        periodic: the indices of the periodic coordinates.
        unknowns: the names of the functions to solve for.
        constants, definitions: `problem.constants` as numbers and `problem.define` as expressions, by name.
        ansatz: the expressions of `problem.ansatz`, by the unknown's number.

    Each method's `key` is the setting that a `ConfigError` blames.
    """

    def __init__(self, problem: Problem) -> None:
        self._check_names(problem)
        self.constants: dict[str, float] = {}
        for name, value in problem.constants.items():
            self.constants[name] = self.number(value, f"problem.constants.{name}")
        self.axes = [*problem.domain, *problem.family]
        self.family = list(problem.family)
        self.unknowns = problem.unknowns
        ends = [
            self.interval(low, high, f"problem.{section}.{name}")
            for section in ("domain", "family")
            for name, (low, high) in getattr(problem, section).items()
        ]
        self.low, self.high = torch.tensor(ends, dtype=torch.float64).T.contiguous()
        self.time: int | None = None
        if problem.time is not None and (problem.time != "t" or "t" in problem.domain):
            self.time = self.axis(problem.time, "problem.time")
        self.spatial = [axis for axis in range(len(problem.domain)) if axis != self.time]
        self.evolution_axis = 0 if len(problem.domain) == 1 else self.time
        """The axis along which the equation may be an initial-value problem."""
        self.periodic = sorted(
            {
                self.axis(name, f"problem.conditions.{number}.periodic")
                for number, condition in enumerate(problem.conditions)
                for name in condition.periodic
            }
        )
        self.definitions = {
            name: Expression(source, f"problem.define.{name}") for name, source in problem.define.items()
        }
        self.ansatz = self.by_unknown(problem.ansatz, "problem.ansatz")

    @staticmethod
    def _check_names(problem: Problem) -> None:
        seen: dict[str, str] = {}
        for name, key in _declared(problem):
            if name in seen:
                raise ConfigError(f"{name} stands in {seen[name]} and again in {key}. Rename one.", key)
            if name == "net" or (key == "problem.unknowns" and name in Condition.model_fields):
                raise ConfigError(f"{name} has a meaning of its own, so rename it in {key}.", key)
            seen[name] = key

    def number(self, value: Number, key: str) -> float:
        """Evaluate a number, or a formula of constants such as `2*pi`, which must be finite."""
        with located(key):
            number = parse(value).evaluate(self.constants, FUNCTIONS)
        if not math.isfinite(number):
            raise ConfigError(f"{key} must be finite, but {value} is {number}.", key)
        return number

    def interval(self, start: Number, end: Number, key: str) -> tuple[float, float]:
        """Evaluate the two ends of an interval, which must increase."""
        low, high = self.number(start, key), self.number(end, key)
        if not 0 < high - low < math.inf:
            raise ConfigError(f"{key} must go from a lower to a higher number, not {low:g} to {high:g}.", key)
        return low, high

    def axis(self, name: str, key: str) -> int:
        """Return the number of the coordinate `name`."""
        if name not in self.axes:
            raise ConfigError(f"{key}: {name} is not a coordinate. {did_you_mean(name, self.axes)}", key)
        return self.axes.index(name)

    def unknown(self, name: str, key: str) -> int:
        """Return the number of the unknown `name`."""
        if name not in self.unknowns:
            raise ConfigError(f"{key}: {name} is not an unknown. {did_you_mean(name, self.unknowns)}", key)
        return self.unknowns.index(name)

    def by_unknown(self, given: object, key: str) -> dict[int, Expression]:
        """Return expressions by the unknown's number, from a mapping by name, a single formula, or None."""
        if given is None:
            return {}
        if isinstance(given, dict):
            return {self.unknown(name, key): Expression(one, f"{key}.{name}") for name, one in given.items()}
        if len(self.unknowns) > 1:
            raise ConfigError(f"{key} must name its unknowns, as in {{{self.unknowns[0]}: ...}}.", key)
        return {0: Expression(given, key)}
