"""The `sweep.*` settings."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from nnode.config.base import Count, Positive, Settings

Pair = Field(min_length=2, max_length=2)


class Range(Settings):
    """An interval to search. Give one of the three."""

    log: Annotated[list[Positive], Pair] | None = None
    """Numbers between two bounds, uniform in their logarithm. They are integers if the setting is one."""
    uniform: Annotated[list[float], Pair] | None = None
    """Numbers between two bounds."""
    integers: Annotated[list[int], Pair] | None = None
    """Whole numbers between two bounds, both included."""

    @model_validator(mode="after")
    def _one_interval(self) -> Self:
        given = [bounds for bounds in (self.log, self.uniform, self.integers) if bounds]
        if len(given) != 1:
            raise ValueError("needs exactly one of log, uniform and integers")
        if given[0][0] >= given[0][1]:
            raise ValueError("needs its lower bound first")
        return self

    @property
    def bounds(self) -> list[Any]:
        """The lower and the upper bound."""
        return self.log or self.uniform or self.integers or []


class Sweep(Settings):
    """What `nnode sweep` searches. `nnode train` ignores it."""

    space: dict[str, Annotated[list[Any], Field(min_length=1)] | Range] = Field(default_factory=dict)
    """Dotted config keys, each with a list of choices or an interval."""
    trials: Count | None = None
    """Settings to try. By default every combination of the lists, or 20 where there is an interval."""
    seeds: Count = 1
    """Runs of each setting, on consecutive seeds. Their mean validation score decides."""
