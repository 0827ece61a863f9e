"""The settings of a parameter of a formula, such as a rate constant, that is fitted to data."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from nnode.config.base import Settings


class Unknown(Settings):
    """A number to fit. A bare number is its `init`."""

    init: float
    """The first guess."""
    min: float | None = None
    """A lower bound."""
    max: float | None = None
    """An upper bound."""

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError("needs min below max. A fixed number belongs under constants")
        if (self.min is not None and self.init < self.min) or (self.max is not None and self.init > self.max):
            raise ValueError(f"has init {self.init:g} outside its bounds")
        return self


def bare_number(value: object) -> object:
    """Read a plain number as a parameter's first guess, `{init: number}`."""
    return {"init": value} if type(value) in (int, float) else value


UnknownOrNumber = Annotated[Unknown, BeforeValidator(bare_number, json_schema_input_type=Unknown | float)]
