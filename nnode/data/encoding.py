"""Turning columns into a network's inputs, with everything learned from training rows alone.

These are pydantic models: `model_dump()` gives JSON, and `model_validate()` restores them.
"""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from numpy.typing import DTypeLike
from pydantic import BaseModel, Field

from nnode.data.table import Table, normalized
from nnode.errors import DataError

MAX_CATEGORIES = 100
"""A column's one-hot encoding has only its commonest labels, up to this many."""
WILD_WIDTHS = 20
"""A value is wild if it lies so many times their width from the middle 98% of a column's values."""
ROUNDING_ERROR = 1e-14
"""A standard deviation below this share of the largest value, 50 times float64's precision, counts as 0."""


def mean_and_std(values: np.ndarray) -> np.ndarray:
    """Return the mean and standard deviation of each column of `[..., columns]`, as `[2, columns]`.

    NaN is ignored. A deviation that is only rounding error is 0, as are both for an empty column.
    """
    moments = np.zeros((2, values.shape[-1]))
    for position, column in enumerate(np.moveaxis(values, -1, 0)):
        known = column[~np.isnan(column)].astype(np.float64, copy=False)
        if largest := np.abs(known).max(initial=0):
            known /= largest  # Squares of 1e200 or 1e-200 would leave the range of float64.
            std = known.std()
            moments[:, position] = known.mean() * largest, std * largest * (std > ROUNDING_ERROR)
    return moments


class Scaler(BaseModel, frozen=True):
    """Standardises the columns of an array: `(values - mean) / scale`, with one entry for each column.

    `nnode.nn.standardize.Standardize(scaler.mean, scaler.scale)` does the same inside a torch model.
    """

    mean: list[float]
    scale: list[float]

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Fit to `[..., columns]`, ignoring NaN. The scale is the standard deviation, or 1 if that is 0."""
        mean, std = mean_and_std(values)
        return cls(mean=mean.tolist(), scale=np.where(std > 0, std, 1.0).tolist())

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return `[..., columns]` standardised, in float64."""
        return (values - np.array(self.mean)) / np.array(self.scale)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """Return standardised `[..., columns]` in their original units, in float64."""
        return values * np.array(self.scale) + np.array(self.mean)


def _span(values: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest of `values`, without any that lie far beyond their middle 98%."""
    low, high = np.quantile(values, 0.01, method="higher"), np.quantile(values, 0.99, method="lower")
    if high > low:
        values = values[np.abs(values - (low + high) / 2) < WILD_WIDTHS * (high - low)]
    return float(values.min()), float(values.max())


class NumberFeature(BaseModel, frozen=True):
    """A standardised number or date. A missing cell gets the median, and an indicator if training had any."""

    kind: Literal["number", "date"]
    name: str
    mean: float
    scale: float
    median: float
    flagged: bool
    """Whether the encoding has a further column that is 1 where the cell is missing."""
    span: tuple[float, float] | None = None
    """The least and the greatest value in training, but for isolated wild ones."""

    @classmethod
    def fit(cls, table: Table, name: str) -> Self:
        """Fit to the column `name` of the training rows."""
        values = table.values(name, missing=True)
        empty = np.isnan(values)
        mean, scale = mean_and_std(values[:, None])[:, 0].tolist()
        return cls(
            kind="date" if table.kind(name) == "date" else "number",
            name=name,
            mean=mean,
            scale=scale,
            median=0.0 if empty.all() else float(np.median(values[~empty])),
            span=None if empty.all() else _span(values[~empty]),
            flagged=bool(empty.any() and not empty.all()),
        )

    @property
    def outputs(self) -> list[str]:
        """The names of the encoded columns. A constant has no standardised value."""
        return [self.name] * (self.scale > 0) + [f"{self.name} is missing"] * self.flagged

    def write(self, table: Table, out: np.ndarray) -> None:
        """Write the encoding of this column of `table` into `out`, `[rows, len(outputs)]`."""
        values = table.values(self.name, missing=True)
        empty = np.isnan(values)
        if (table.kind(self.name) == "date") != (self.kind == "date") and not empty.all():
            raise DataError(f"{table.source}, column {self.name} must hold {self.kind}s, as in training.")
        if self.scale > 0:
            values[empty] = self.median
            out[:, 0] = (values - self.mean) / self.scale
        if self.flagged:
            out[:, -1] = empty


class CategoryFeature(BaseModel, frozen=True):
    """A one-hot encoding of labels. A missing, rare or unseen label is all zeros."""

    kind: Literal["category"] = "category"
    name: str
    categories: list[str]

    @classmethod
    def fit(cls, table: Table, name: str) -> Self:
        """Keep the `MAX_CATEGORIES` commonest labels in the column `name` of the training rows."""
        codes, labels = table.codes(name, missing=True)
        counts: dict[str, int] = {}
        for label, count in zip(labels, np.bincount(codes[codes >= 0]), strict=True):
            counts[normalized(label)] = counts.get(normalized(label), 0) + int(count)
        # A label seen once can only be memorised, and one seen in every row is constant.
        useful = sorted((-count, label) for label, count in counts.items() if 1 < count < len(table))
        return cls(name=name, categories=sorted(label for _, label in useful[:MAX_CATEGORIES]))

    @property
    def outputs(self) -> list[str]:
        """The names of the encoded columns."""
        return [f"{self.name} = {category}" for category in self.categories]

    def write(self, table: Table, out: np.ndarray) -> None:
        """Write the encoding of this column of `table` into `out`, `[rows, len(outputs)]`, which is zero."""
        codes, labels = table.codes(self.name, missing=True)
        known = {category: position for position, category in enumerate(self.categories)}
        positions = np.array([known.get(normalized(label), -1) for label in labels] + [-1])[codes]
        rows = np.flatnonzero(positions >= 0)
        out[rows, positions[rows]] = 1


class Encoder(BaseModel, frozen=True):
    """Turns columns of any kind into a matrix: numbers and dates standardised, and labels one-hot."""

    features: list[NumberFeature | CategoryFeature] = Field(default_factory=list)

    @classmethod
    def fit(cls, table: Table, names: Sequence[str]) -> Self:
        """Fit to the columns `names` of the training rows. Columns that are constant there are left out."""
        features = [
            (CategoryFeature if table.kind(name) == "text" else NumberFeature).fit(table, name)
            for name in names
        ]
        return cls(features=[feature for feature in features if feature.outputs])

    @property
    def names(self) -> list[str]:
        """The columns that `transform` reads."""
        return [feature.name for feature in self.features]

    @property
    def outputs(self) -> list[str]:
        """A name for each column of the matrix."""
        return [output for feature in self.features for output in feature.outputs]

    @property
    def width(self) -> int:
        """The number of columns of the matrix."""
        return len(self.outputs)

    def transform(self, table: Table, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Return the `[rows, width]` matrix of a table that has these columns, in any order."""
        table = table.matching(self.names)
        matrix = np.zeros((len(table), self.width), dtype)
        start = 0
        for feature in self.features:
            stop = start + len(feature.outputs)
            feature.write(table, matrix[:, start:stop])
            start = stop
        return matrix
