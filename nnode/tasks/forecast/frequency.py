"""The sampling frequency of a series: its step, the times after its end, its calendar and its seasons."""

from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from nnode.data.dates import DAY
from nnode.data.table import to_dates
from nnode.tasks.forecast.settings import Cycle

YEAR = 365.25 * DAY
MONTH = YEAR / 12
WEEK = 7 * DAY
MONDAY = 4 * DAY
"""5 January 1970, from which times of the week are counted."""
CYCLE_INPUTS: dict[Cycle, int] = {"hour": 24, "weekday": 7, "day": 4, "month": 12, "year": 4}
"""The inputs that encode each calendar cycle."""


class Frequency(BaseModel, frozen=True):
    """The regular step in time between the rows of a series. Dates are seconds since 1970."""

    unit: Literal["number", "second", "workday", "month", "month_end"]
    step: float
    """The usual distance between two rows, in that unit."""
    slots: list[float] = []
    """If rows come only on some weekdays or at some hours: those times of the week, in seconds."""

    @classmethod
    def fit(cls, times: np.ndarray, gaps: np.ndarray, dated: bool) -> Self:
        """Infer the frequency from the rows' `times` and the `gaps` between neighbours, by their median.

        `dated` says whether the times are dates. If so, months, month ends, working days and other
        weekly schedules are recognised.
        """
        step = float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else 1.0
        if not dated:
            return cls(unit="number", step=step)
        dates, months = to_dates(times[-2000:]), round(step / MONTH)
        if months and abs(step - months * MONTH) < 3.5 * DAY and (step != 28 * DAY or (gaps != step).any()):
            return cls(unit="month_end" if (dates.day >= 26).all() else "month", step=months)
        if round(step / DAY, 1) == 1 and len(dates) > 7 and (dates.day_of_week < 5).all():
            return cls(unit="workday", step=1)
        return cls(unit="second", step=round(step, 6), slots=_weekly_slots(times, step))

    @property
    def dated(self) -> bool:
        """Whether times are dates."""
        return self.unit != "number"

    @property
    def length(self) -> float:
        """The mean length of a step, in seconds if there are dates."""
        if self.slots:
            return WEEK / len(self.slots)
        return self.step * {"workday": 1.4 * DAY, "month": MONTH, "month_end": MONTH}.get(self.unit, 1)

    def gaps(self, distances: np.ndarray) -> np.ndarray:
        """Return which `distances` between rows skip a step. A long weekend skips no working day."""
        if self.slots:
            return distances > 1.5 * np.diff(self.slots, append=self.slots[0] + WEEK).max()
        return distances > (5.5 * DAY if self.unit == "workday" else 1.5 * self.length)

    def after(self, time: float, count: int) -> np.ndarray:
        """Return the `count` times that follow `time`."""
        if self.slots:
            week, within = divmod(time - MONDAY, WEEK)
            places = np.searchsorted(self.slots, within, side="right") + np.arange(count)
            weeks, slots = np.divmod(places, len(self.slots))
            return MONDAY + (week + weeks) * WEEK + np.array(self.slots)[slots]
        ahead = np.arange(1, count + 1) * self.step
        if self.unit in ("number", "second"):
            return time + ahead
        day = np.datetime64(int(time // DAY), "D")
        if self.unit == "workday":
            days = np.busday_offset(day, ahead.astype(int), roll="backward")
        else:
            month = day.astype("datetime64[M]")
            months = month + ahead.astype(int).astype("timedelta64[M]")
            days = (months + np.timedelta64(1, "M")).astype("datetime64[D]") - np.timedelta64(1, "D")
            if self.unit == "month":
                days = np.minimum(days, months + (day - month))
        return days.astype(np.int64) * DAY + time % DAY

    def as_in_file(self, times: np.ndarray) -> pd.DatetimeIndex | np.ndarray:
        """Return `times` as dates, integers or rounded numbers, as the file had them."""
        if self.dated:
            return to_dates(times)
        # Sums of a step such as 0.1 leave the decimals of the file.
        times = times.round(max(9 - int(np.log10(self.step)), 0))
        return times.astype(np.int64) if (times % 1 == 0).all() and np.abs(times).max() < 2**53 else times

    def cycles(self, span: float) -> list[Cycle]:
        """Return the calendar cycles of two steps or more that `span` seconds hold three times."""
        yearly: Cycle = "month" if self.unit.startswith("month") else "year"
        lengths: dict[Cycle, float] = {"hour": DAY, "weekday": 7 * DAY, yearly: YEAR}
        return [
            name for name, length in lengths.items() if self.dated and 2 * self.length <= length <= span / 3
        ]

    def seasons(self) -> list[int]:
        """Return the number of rows in a day, a week and a year, where it is more than one."""
        rows = [round(length / self.length) for length in (DAY, 7 * DAY, YEAR)]
        if self.slots:
            rows[0] = round(len(self.slots) / len({slot // DAY for slot in self.slots}))
        return [count for count in rows if self.dated and count > 1]


def _weekly_slots(times: np.ndarray, step: float) -> list[float]:
    """Return the times of the week at which rows recur, if a tenth or more of the week's steps have none."""
    if not 60 <= step < WEEK or np.ptp(times) < 3 * WEEK:
        return []
    slots, counts = np.unique((np.unique(times) - MONDAY) % WEEK, return_counts=True)
    # An occasional extra shift is no part of the schedule. Irregular times recur in no slot.
    usual = counts > counts.max() / 4
    is_regular = counts[usual].sum() >= 0.95 * counts.sum() and counts[usual].mean() >= 2.5
    return slots[usual].tolist() if is_regular and usual.sum() <= 0.9 * WEEK / step else []


def calendar(times: np.ndarray, cycles: list[Cycle]) -> np.ndarray:
    """Return each time's place in the `cycles`, as `[times, inputs]`.

    Hours, weekdays and months are one-hot. The day of the month and the time of year are two harmonics.
    """
    inputs = [np.zeros((len(times), 0))]
    for cycle in cycles:
        days = (times // DAY).astype("datetime64[D]")
        months = days.astype("datetime64[M]")
        if cycle in ("day", "year"):
            turns = (days - months).astype(int) * DAY / MONTH if cycle == "day" else times / YEAR
            inputs += [wave(2 * np.pi * turns[:, None] * [1, 2]) for wave in (np.sin, np.cos)]
        else:
            # 1970 began on a Thursday.
            count = {"hour": times // 3600, "weekday": days.astype(int) + 3, "month": months.astype(int)}[
                cycle
            ]
            inputs.append((count % CYCLE_INPUTS[cycle])[:, None] == np.arange(CYCLE_INPUTS[cycle]))
    return np.hstack(inputs, dtype=np.float64)


def find_season(values: np.ndarray, frequency: Frequency) -> int:
    """Return the period of `[rows, targets]` in rows, or 0 if it has none.

    With dates it is the day, week or year with the least seasonal naive error. Otherwise it is the highest
    peak in the autocorrelation of the differences, if that exceeds both 0.25 and four standard errors.
    """
    candidates = [rows for rows in frequency.seasons() if 2 * rows <= len(values)]
    if candidates:
        errors = [np.square(values[rows:] - values[:-rows]).mean() for rows in candidates]
        return candidates[np.argmin(errors)]
    changes = np.diff(values, axis=0)
    if len(changes) < 12 or frequency.unit.startswith("month"):
        return 0
    power = np.abs(np.fft.rfft(changes - changes.mean(0), 2 * len(changes), axis=0)) ** 2
    covariance = np.fft.irfft(power.sum(1))[: len(changes) // 3]
    # The peak at zero is passed by waiting for the covariance to turn negative.
    covariance[1:] *= np.logical_or.accumulate(covariance[1:] < 0)
    rows = int(covariance[1:].argmax()) + 1
    return rows if covariance[rows] > max(0.25, 4 / len(changes) ** 0.5) * covariance[0] else 0
