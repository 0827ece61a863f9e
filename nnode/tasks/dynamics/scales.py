"""The sizes and the pace of the training records, which make every model independent of the units."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from nnode.data import Scaler
from nnode.tasks.dynamics.records import Records

IRREGULAR = 0.01


class Scales(BaseModel, frozen=True):
    outputs: Scaler
    given: Scaler
    """The inputs, then the covariates."""
    ranges: list[tuple[float, float]]
    """The least and greatest of each of those."""
    doses: list[float]
    """The typical size of each kind of dose."""
    dose_ranges: list[tuple[float, float]]
    time: float
    """How long the outputs take to change by their own spread."""
    rows: int
    """The same, in observed rows."""
    gap: float
    """The median time between points."""
    gaps: tuple[float, float]
    span: tuple[float, float]

    @classmethod
    def fit(cls, records: Records) -> Self:
        outputs = Scaler.fit(records.outputs)
        given = np.hstack([records.inputs, records.covariates[records.record]])
        gaps = np.diff(records.time)[np.diff(records.record) == 0]
        paces = [_pace(records, values) for values in np.moveaxis(outputs.transform(means(records)), -1, 0)]
        longest = float(np.max(records.time[records.edges[1:] - 1] - records.time[records.edges[:-1]]))
        time, rows = min(filter(None, paces), default=(longest / 2, 2))
        return cls(
            outputs=outputs,
            given=Scaler.fit(given),
            ranges=list(zip(given.min(0).tolist(), given.max(0).tolist(), strict=True)),
            doses=[
                float(np.abs(doses[doses != 0]).mean()) if doses.any() else 1 for doses in records.doses.T
            ],
            dose_ranges=[(min(doses.min(), 0), max(doses.max(), 0)) for doses in records.doses.T],
            time=time,
            rows=rows,
            gap=float(np.median(gaps)),
            gaps=(float(gaps.min()), float(gaps.max())),
            span=(float(records.time.min()), float(records.time.max())),
        )

    @property
    def regular(self) -> bool:
        return self.gaps[1] - self.gaps[0] <= IRREGULAR * self.gap


def means(records: Records) -> np.ndarray:
    """[points, outputs]: the mean of the replicates."""
    with np.errstate(invalid="ignore"):
        return np.nansum(records.outputs, 1) / (~np.isnan(records.outputs)).sum(1)


def filled(records: Records, values: np.ndarray) -> np.ndarray:
    """Scaled values at every point: missing ones on a line within their record, or else zero."""
    values = values.copy()
    for record in np.unique(records.record[np.isnan(values).any(1)]):
        span = slice(records.edges[record], records.edges[record + 1])
        time = records.time[span]
        for column in values[span].T:
            known = ~np.isnan(column)
            column[:] = np.interp(time, time[known], column[known]) if known.any() else 0
    return values


def _pace(records: Records, values: np.ndarray) -> tuple[float, int] | None:
    """The time and the rows over which the mean squared change first reaches the variance.

    Noise adds to the change at every lag alike, so the level is set above the change from row to row.
    """
    known = ~np.isnan(values)
    values, time, record = values[known], records.time[known], records.record[known]
    lag, level, pace = 1, None, None
    while lag < len(values) and (pairs := record[lag:] == record[:-lag]).sum() * 4 >= len(values):
        change = float(np.mean((values[lag:] - values[:-lag])[pairs] ** 2))
        pace = float(np.median((time[lag:] - time[:-lag])[pairs])), lag
        level = level or 1 + min(change, 1) / 2
        if change >= level:
            break
        lag = max(lag + 1, int(lag * 1.2))
    return pace


def stays_level(records: Records) -> bool:
    """Whether most inputs mostly keep their value from row to row, as a switched input does."""
    steps = np.diff(records.inputs, axis=0)[np.diff(records.record) == 0]
    return not steps.size or bool((steps == 0).mean() >= 0.5)
