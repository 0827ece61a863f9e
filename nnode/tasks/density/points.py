"""Choosing a table's columns and rows for a density, and whitening them."""

import logging
from typing import Self

import numpy as np
from pydantic import BaseModel

from nnode.data import Scaler, Table
from nnode.errors import DataError
from nnode.tasks.supervised.identifiers import is_id

log = logging.getLogger(__name__)

MAX_COLUMNS = 1000
MIN_RESIDUAL_SPREAD = 1e-5
"""A column is a linear function of others if they leave less of its standard deviation unexplained."""


def chosen_columns(train: Table, roles: list[str | None]) -> list[str]:
    """Return the numeric columns that vary and are not IDs, and warn of those left out.

    `roles` names the group and time columns, which are left out without a warning.
    """
    names, reasons = [], []
    for name in (name for name in train.names if name not in roles):
        if train.kind(name) != "number":
            reasons.append(f"{name} (not numbers)")
        elif is_id(train, name):
            reasons.append(f"{name} (an ID)")
        elif len(np.unique(train.values(name, missing=True)[train.present(name)])) < 2:
            reasons.append(f"{name} (constant)")
        else:
            names.append(name)
    left_out = ", ".join(reasons[:30])
    if not names:
        raise DataError(f"{train.source} has no column that can have a density: {left_out}.")
    if reasons:
        log.warning(f"Left out of the density: {left_out}.")
    return names


def identifying_columns(table: Table, names: list[str]) -> list[str]:
    """Return the columns by which the split is to recognise duplicate rows: the numeric ones among `names`.

    The split keeps duplicates in one part. If rows may agree by chance, as counts do, return no columns: the
    test part would otherwise hold only values that training never saw.
    """
    names = [name for name in names if table.kind(name) == "number" and not is_id(table, name)]
    # The expected number of other rows that equal a given one, if the columns were independent.
    chance_matches = float(len(table))
    for name in names:
        counts = np.unique(table.values(name, missing=True), return_counts=True)[1]
        chance_matches *= np.square(counts / len(table)).sum()
    return names if chance_matches < 0.05 else []


def complete_rows(table: Table, names: list[str], part: str) -> Table:
    """Return the rows with a value in each of `names`, and note how many rows of this `part` were skipped."""
    complete = ~np.isnan(table.numbers(names, missing=True)).any(1)
    if not complete.any():
        raise DataError(
            f"None of the {part} rows of {table.source} has a value in each of {', '.join(names)}."
        )
    if not complete.all():
        log.warning(
            f"Skipped {np.count_nonzero(~complete):,} {part} rows with an empty cell, "
            f"the first at {table.where(int(complete.argmin()))}."
        )
    return table.take(complete)


def _rounding_step(values: np.ndarray) -> float:
    """Return the spacing of a column of counts or rounded numbers, or 0 if its values seldom repeat."""
    distinct, counts = np.unique(values, return_counts=True)
    repeated = counts[counts > 1].sum() > len(values) / 2
    return float(np.quantile(np.diff(distinct), 0.25, method="lower")) if repeated else 0.0


class Whitening(BaseModel, frozen=True):
    """The affine map that gives the training points mean 0 and covariance I."""

    names: list[str]
    scaler: Scaler
    root: list[list[float]]
    """The symmetric square root of the correlation matrix, which keeps each axis close to its column."""
    spacing: list[float]
    """Each column's rounding step. Training adds uniform noise of that width, or the density would spike."""

    @classmethod
    def fit(cls, train: Table, names: list[str]) -> Self:
        """Fit to the columns `names`. Raise `DataError` for too few rows, or linearly dependent columns."""
        if len(names) > MAX_COLUMNS or len(train) <= len(names) + 1:
            raise DataError(
                f"A density takes at most {MAX_COLUMNS:,} columns, and at least two more training rows than "
                f"columns. {train.source} gives {len(names):,} columns and {len(train):,} rows."
            )
        points = train.numbers(names)
        scaler = Scaler.fit(points)
        standard = scaler.transform(points)
        residual_spread = np.abs(np.diagonal(np.linalg.qr(standard, "r"))) / len(points) ** 0.5
        if residual_spread.min() < MIN_RESIDUAL_SPREAD:
            name = names[int(np.argmax(residual_spread < MIN_RESIDUAL_SPREAD))]
            raise DataError(
                f"{train.source}, column {name} is constant or a linear function of the columns before it, "
                "so the points have no density. Leave it out with data.drop or data.features."
            )
        spacing = np.array([_rounding_step(column) for column in points.T])
        # Uniform noise of width s has variance s²/12.
        covariance = standard.T @ standard / len(points) + np.diag((spacing / scaler.scale) ** 2 / 12)
        variances, axes = np.linalg.eigh(covariance)
        root = axes * np.sqrt(variances) @ axes.T
        return cls(names=names, scaler=scaler, root=root.tolist(), spacing=spacing.tolist())

    @property
    def matrix(self) -> np.ndarray:
        """The linear part of `transform`, which multiplies rows from the right."""
        return np.linalg.inv(self.root) / np.array(self.scaler.scale)[:, None]

    @property
    def log_determinant(self) -> float:
        """ln|det| of `transform`. Adding it takes a log-density of whitened points to the user's units."""
        return -float(np.linalg.slogdet(self.root)[1] + np.log(self.scaler.scale).sum())

    def transform(self, points: np.ndarray) -> np.ndarray:
        """Return the whitened points, for [rows, columns] in the user's units."""
        return (points - self.scaler.mean) @ self.matrix

    def inverse(self, whitened: np.ndarray) -> np.ndarray:
        """Return the points in the user's units."""
        return self.scaler.inverse(whitened @ np.array(self.root))
