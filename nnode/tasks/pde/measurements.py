"""Measurements of the solution: read, split, and turned into terms."""

import numpy as np
import torch
from torch import Tensor

from nnode.data import Table, read_table, split
from nnode.errors import DataError
from nnode.tasks.pde.places import Domain, Sample
from nnode.tasks.pde.settings import Measurements
from nnode.tasks.pde.space import Space
from nnode.tasks.pde.terms import Equation, Term, named

WEIGHT = 0.1
"""Measurements are noisy and the equation is not, so it weighs more."""


def points_of(table: Table, space: Space) -> Tensor:
    return torch.from_numpy(table.numbers(space.axes))


def measured_names(table: Table, names: list[str]) -> list[str]:
    """Those of `names` that the table has columns for."""
    found = [name for name in names if name in table]
    if not found:
        columns = ", ".join(table.names[:30])
        raise DataError(f"{table.source} has no column {' or '.join(names)}. Its columns are: {columns}.")
    return found


class Measured:
    def __init__(self, settings: Measurements, domain: Domain) -> None:
        space = domain.space
        self.settings, self.space = settings, space
        table = read_table(settings.file, settings).matching([*space.axes, *space.unknowns])
        self.reading = dict(table.reading)
        self.names = measured_names(table, space.unknowns)
        table.numbers(self.names, missing=True)
        parts = split(table, settings, features=space.axes)
        self.parts = {name: part for name, part in vars(parts).items() if len(part)}
        outside = ~domain.contains(points_of(parts.train, space), slack=1e-3)
        if outside.any():
            place = parts.train.where(int(outside.nonzero()[0]))
            raise DataError(
                f"{place}: this point is outside the domain ({int(outside.sum()):,} in all). "
                "Widen problem.domain, or remove such rows."
            )

    def terms(self) -> list[Term]:
        """One for each measured unknown, on the training rows that have it."""
        terms, weight = [], WEIGHT * self.settings.weight
        for unknown, name in enumerate(self.space.unknowns):
            if sample := self._sample("train", unknown):
                terms.append(
                    Term(f"data_{name}", "data", "data", sample, [Equation(named(name, "data"))], weight)
                )
                terms[-1].held_out = (
                    self._sample("validation", unknown) if "validation" in self.parts else None
                )
        if not terms:
            source = self.parts["train"].source
            raise DataError(f"The training rows of {source} hold no value of {' or '.join(self.names)}.")
        return terms

    def _sample(self, part: str, unknown: int) -> Sample:
        points, truth = self.compared(part)
        targets = torch.from_numpy(truth[:, unknown])
        return Sample(points, torch.ones_like(targets), targets=targets)[targets.isfinite()]

    def compared(self, part: str) -> tuple[Tensor, np.ndarray]:
        """A part's points, and its values of all unknowns, NaN where there is none."""
        return observed(self.parts[part], self.space)


def observed(table: Table, space: Space) -> tuple[Tensor, np.ndarray]:
    names = measured_names(table, space.unknowns)
    truth = np.full((len(table), len(space.unknowns)), np.nan)
    truth[:, [space.unknowns.index(name) for name in names]] = table.numbers(names, missing=True)
    return points_of(table, space), truth
