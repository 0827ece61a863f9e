"""From a table to points with mean 0 and covariance I, with all of it learned from the training rows."""

import logging
from typing import Self

import numpy as np
from pydantic import BaseModel

from nnode.data import Scaler, Table
from nnode.errors import DataError
from nnode.tasks.supervised.columns import is_id

log = logging.getLogger(__name__)

MAX_COLUMNS = 1000
LEAST_OWN_SPREAD = 1e-5
"""The part of a column's deviation that the others must leave unexplained. Less is rounding."""


def chosen_columns(train: Table, roles: list[str | None]) -> list[str]:
    """The columns of numbers that vary, and that are neither IDs nor among the `roles`."""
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


def telling_columns(table: Table, names: list[str]) -> list[str]:
    """The columns in which agreeing rows are copies, which a split keeps together.

    There are none if rows often agree by chance, as counts do. The test would hold only unseen values.
    """
    names = [name for name in names if table.kind(name) == "number" and not is_id(table, name)]
    twins = float(len(table))
    for name in names:
        counts = np.unique(table.values(name, missing=True), return_counts=True)[1]
        twins *= np.square(counts / len(table)).sum()
    return names if twins < 0.05 else []


def complete_rows(table: Table, names: list[str], part: str) -> Table:
    """The rows that have a value in each column."""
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


def _spacing(values: np.ndarray) -> float:
    """The step of a column of counts or rounded numbers, and 0 for one whose values seldom repeat."""
    distinct, counts = np.unique(values, return_counts=True)
    repeated = counts[counts > 1].sum() > len(values) / 2
    return float(np.quantile(np.diff(distinct), 0.25, method="lower")) if repeated else 0.0


class Whitening(BaseModel, frozen=True):
    """The affine map under which the Gaussian that fits the training points is the standard normal."""

    names: list[str]
    scaler: Scaler
    root: list[list[float]]
    """The symmetric square root of the correlation matrix, which keeps each axis close to its column."""
    spacing: list[float]
    """Each column's rounding step. Training spreads a point over it, or the density would grow spikes."""

    @classmethod
    def fit(cls, train: Table, names: list[str]) -> Self:
        if len(names) > MAX_COLUMNS or len(train) <= len(names) + 1:
            raise DataError(
                f"A density takes at most {MAX_COLUMNS:,} columns, and at least two more training rows than "
                f"columns. {train.source} gives {len(names):,} columns and {len(train):,} rows."
            )
        points = train.numbers(names)
        scaler = Scaler.fit(points)
        standard = scaler.transform(points)
        own_spread = np.abs(np.diagonal(np.linalg.qr(standard, "r"))) / len(points) ** 0.5
        if own_spread.min() < LEAST_OWN_SPREAD:
            name = names[int(np.argmax(own_spread < LEAST_OWN_SPREAD))]
            raise DataError(
                f"{train.source}, column {name} is constant or a linear function of the columns before it, "
                "so the points have no density. Leave it out with data.drop or data.features."
            )
        spacing = np.array([_spacing(column) for column in points.T])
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
        """What a log-density of whitened points gains in the user's units."""
        return -float(np.linalg.slogdet(self.root)[1] + np.log(self.scaler.scale).sum())

    def transform(self, points: np.ndarray) -> np.ndarray:
        return (points - self.scaler.mean) @ self.matrix

    def inverse(self, whitened: np.ndarray) -> np.ndarray:
        return self.scaler.inverse(whitened @ np.array(self.root))
