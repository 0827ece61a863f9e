"""Measurements of the solution: read, split, and turned into terms."""

import numpy as np
import torch
from torch import Tensor

from nnode.data import Table, read_table, split
from nnode.errors import DataError
from nnode.tasks.pde.geometry import Domain, Sample
from nnode.tasks.pde.settings import Measurements
from nnode.tasks.pde.terms import Equation, Term, named
from nnode.tasks.pde.variables import Variables

WEIGHT = 0.1
"""The weight of the measurements in the loss, where the equation's is 1. They are noisy, and it is not."""


def points_of(table: Table, variables: Variables) -> Tensor:
    """Return the table's coordinates as [rows, coordinates]."""
    return torch.from_numpy(table.numbers(variables.axes))


def measured_names(table: Table, names: list[str]) -> list[str]:
    """Return those of `names` that are columns of the table. Raise `DataError` if none is."""
    found = [name for name in names if name in table]
    if not found:
        columns = ", ".join(table.names[:30])
        raise DataError(f"{table.source} has no column {' or '.join(names)}. Its columns are: {columns}.")
    return found


class MeasuredData:
    """The table of `data`, split into `parts` by name. A training row outside `domain` is a `DataError`."""

    def __init__(self, settings: Measurements, domain: Domain) -> None:
        variables = domain.variables
        self.settings, self.variables = settings, variables
        table = read_table(settings.file, settings).matching([*variables.axes, *variables.unknowns])
        self.reading = dict(table.reading)
        self.names = measured_names(table, variables.unknowns)
        table.numbers(self.names, missing=True)
        parts = split(table, settings, features=variables.axes)
        self.parts = {name: part for name, part in vars(parts).items() if len(part)}
        outside = ~domain.contains(points_of(parts.train, variables), tolerance=1e-3)
        if outside.any():
            location = parts.train.where(int(outside.nonzero()[0]))
            raise DataError(
                f"{location}: this point is outside the domain ({int(outside.sum()):,} in all). "
                "Widen problem.domain, or remove such rows."
            )

    def terms(self) -> list[Term]:
        """Return a term for each measured unknown, on the training rows that have a value of it."""
        terms, weight = [], WEIGHT * self.settings.weight
        for unknown, name in enumerate(self.variables.unknowns):
            if sample := self._sample("train", unknown):
                terms.append(
                    Term(f"data_{name}", "data", "data", sample, [Equation(named(name, "data"))], weight)
                )
                terms[-1].validation = (
                    self._sample("validation", unknown) if "validation" in self.parts else None
                )
        if not terms:
            source = self.parts["train"].source
            raise DataError(f"The training rows of {source} hold no value of {' or '.join(self.names)}.")
        return terms

    def _sample(self, part: str, unknown: int) -> Sample:
        """Return the rows of a part in which `unknown` was measured, with the values as targets."""
        points, truth = self.observations(part)
        targets = torch.from_numpy(truth[:, unknown])
        return Sample(points, torch.ones_like(targets), targets=targets)[targets.isfinite()]

    def observations(self, part: str) -> tuple[Tensor, np.ndarray]:
        """Return `observed` of the part `train`, `validation` or `test`."""
        return observed(self.parts[part], self.variables)


def observed(table: Table, variables: Variables) -> tuple[Tensor, np.ndarray]:
    """Return the table's points [rows, coordinates] and values [rows, unknowns], NaN where unmeasured."""
    names = measured_names(table, variables.unknowns)
    truth = np.full((len(table), len(variables.unknowns)), np.nan)
    truth[:, [variables.unknowns.index(name) for name in names]] = table.numbers(names, missing=True)
    return points_of(table, variables), truth
