"""The sizes and the time scale of the training records, which make every model independent of the units."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from nnode.data import Scaler
from nnode.tasks.dynamics.records import Records

IRREGULAR = 0.01
"""Sampling is regular if the times between points differ by less than this part of their median."""


class Scales(BaseModel, frozen=True):
    """A run stores these in model.json. Everything is in the user's units."""

    outputs: Scaler
    given: Scaler
    """The inputs, then the covariates."""
    ranges: list[tuple[float, float]]
    """The least and greatest of each of those."""
    output_ranges: list[tuple[float, float]] = []
    """The least and greatest of each output. Runs of release 0.1.0 have none."""
    doses: list[float]
    """The typical size of each kind of dose."""
    dose_ranges: list[tuple[float, float]]
    """The least and greatest of each kind of dose, with 0 in between."""
    time: float
    """The time scale: how long the fastest output takes to change by its standard deviation."""
    rows: int
    """The same, in observed rows."""
    gap: float
    """The median time between points."""
    gaps: tuple[float, float]
    """The shortest and the longest time between points."""
    span: tuple[float, float]
    """The earliest and the latest time."""

    @classmethod
    def fit(cls, records: Records) -> Self:
        """Measure the training records."""
        outputs = Scaler.fit(records.outputs)
        gaps = np.diff(records.time)[np.diff(records.record) == 0]
        time_scales = [
            _time_scale(records, values)
            for values in np.moveaxis(outputs.transform(records.mean_outputs), -1, 0)
        ]
        longest = float(np.max(records.time[records.edges[1:] - 1] - records.time[records.edges[:-1]]))
        time, rows = min(filter(None, time_scales), default=(longest / 2, 2))
        return cls(
            outputs=outputs,
            given=Scaler.fit(records.given),
            ranges=list(zip(records.given.min(0).tolist(), records.given.max(0).tolist(), strict=True)),
            output_ranges=[(np.nanmin(values), np.nanmax(values)) for values in records.outputs.T],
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
        """Whether the points are evenly spaced."""
        return self.gaps[1] - self.gaps[0] <= IRREGULAR * self.gap


def _time_scale(records: Records, values: np.ndarray) -> tuple[float, int] | None:
    """Return the lag, as a time and in rows, at which the variogram of standardised `values` reaches 1.

    Noise adds to the mean squared change at every lag alike, so that level is raised by half of the change
    from row to row. The result is None if the records are too short for any lag.
    """
    known = ~np.isnan(values)
    values, time, record = values[known], records.time[known], records.record[known]
    lag, level, time_scale = 1, None, None
    while lag < len(values) and (pairs := record[lag:] == record[:-lag]).sum() * 4 >= len(values):
        change = float(np.mean((values[lag:] - values[:-lag])[pairs] ** 2))
        time_scale = float(np.median((time[lag:] - time[:-lag])[pairs])), lag
        level = level or 1 + min(change, 1) / 2
        if change >= level:
            break
        lag = max(lag + 1, int(lag * 1.2))
    return time_scale


def inputs_are_switched(records: Records) -> bool:
    """Return whether the inputs keep their value from one point to the next at least half of the time."""
    steps = np.diff(records.inputs, axis=0)[np.diff(records.record) == 0]
    return not steps.size or bool((steps == 0).mean() >= 0.5)
