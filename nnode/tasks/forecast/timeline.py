"""The times of a series' rows: completing the column that holds them, and keeping to its time zone."""

import datetime
import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from nnode.data import Table
from nnode.data.dates import DAY, to_seconds
from nnode.data.table import to_dates
from nnode.data.timestamps import may_be_serial, with_hours, with_serial_dates
from nnode.tasks.forecast.frequency import Frequency
from nnode.tasks.forecast.settings import ForecastData

log = logging.getLogger(__name__)

DAYLIGHT_SAVING = 3600


def completed(table: Table, data: ForecastData, dated: bool) -> Table:
    """Return `table` with `data.hour` added to its dates. If `dated`, serial numbers are read as dates."""
    if data.time is None:
        return table
    if dated and may_be_serial(table, data.time):
        table = with_serial_dates(table, data.time)
        first = to_dates(table.values(data.time)[:1])[0]
        log.warning(
            f"{table.source}: column {data.time} was read as spreadsheet dates, from {first:%Y-%m-%d}."
        )
    return table if data.hour is None else with_hours(table, data.time, data.hour)


@dataclass(frozen=True)
class Timeline:
    """The time of each row, as a number or as seconds since 1970. With a zone, those are in UTC."""

    times: np.ndarray
    clock: Frequency
    offsets: np.ndarray | None = None
    """With a zone, each row's UTC offset in the file."""
    calendar_offsets: np.ndarray | None = None
    """The same in the zone of the training rows, whose hours and weekdays the model has learned."""
    zone: str | None = None
    """The zone's name, if the source gives one. Only then are future changes of the offset known."""

    @classmethod
    def read(cls, table: Table, time: str, clock: Frequency, trained_offsets: list[float] | None) -> Self:
        """Read the column `time`. `trained_offsets` are those of the training rows; None ignores zones."""
        column = table.column(time)
        if column.offsets is None or trained_offsets is None:
            return cls(table.values(time), clock)
        offsets = calendar_offsets = table.offsets(time)
        if trained_offsets and np.abs(offsets[0] - np.array(trained_offsets)).min() > DAYLIGHT_SAVING:
            calendar_offsets = np.broadcast_to(trained_offsets[-1], len(table))
        return cls(table.values(time), clock, offsets, calendar_offsets, column.zone)

    def local(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the times of these `rows` as the wall clock shows them."""
        return self.times[rows] + (0 if self.calendar_offsets is None else self.calendar_offsets[rows])

    def after(self, row: int, count: int) -> np.ndarray:
        """Return the `count` times that follow the time of `row`."""
        if self.calendar_offsets is None or (self.clock.length < DAY and not self.clock.slots):
            return self.clock.after(self.times[row], count)
        # Days and opening hours follow the wall clock, whatever daylight saving does to it.
        offset = self.calendar_offsets[row]
        local = self.clock.after(self.times[row] + offset, count)
        if self.zone is None or self.calendar_offsets is not self.offsets:
            return local - offset
        return to_seconds(to_dates(local).tz_localize(self.zone, np.ones(count, bool), "shift_forward"))

    def as_in_file(self, times: np.ndarray, rows: np.ndarray) -> pd.Index | np.ndarray:
        """Return `times` as numbers or dates, in the zone's name or else with the offsets of `rows`."""
        if self.offsets is None:
            return self.clock.as_in_file(times)
        instants = to_dates(times).tz_localize("UTC")
        if self.zone is not None:
            return instants.tz_convert(self.zone)
        offsets = self.offsets[rows]
        zones = {one: datetime.timezone(datetime.timedelta(seconds=one)) for one in np.unique(offsets)}
        if len(zones) == 1:
            return instants.tz_convert(*zones.values())
        stamps = np.empty(len(times), object)
        for offset, zone in zones.items():
            stamps[offsets == offset] = instants[offsets == offset].tz_convert(zone).astype(object)
        return stamps
