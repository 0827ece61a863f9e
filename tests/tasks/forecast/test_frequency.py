import numpy as np
import pandas as pd
import pytest

from nnode.tasks.forecast.frequency import Frequency, calendar, find_season


def seconds(dates):
    return pd.DatetimeIndex(dates).as_unit("s").asi8.astype(float)


@pytest.mark.parametrize("frequency", ["15min", "h", "D", "B", "W", "4W", "MS", "ME", "QS", "QE", "YS", "YE"])
def test_the_times_after_the_end_carry_the_rhythm_on(frequency):
    dates = pd.date_range("1999-12-01", periods=60, freq=frequency)
    times = seconds(dates[:40])
    clock = Frequency.fit(times, np.diff(times), dated=True)
    assert list(clock.as_in_file(clock.after(times[-1], 20))) == list(dates[40:])
    assert not clock.gaps(np.diff(times)).any()


def test_numbers_go_on_by_their_step():
    times = np.arange(30) / 10
    clock = Frequency.fit(times, np.diff(times), dated=False)
    assert clock.as_in_file(clock.after(times[-1], 2)).tolist() == [3.0, 3.1]


def test_the_calendar_agrees_with_pandas():
    dates = pd.date_range("1960-01-01", periods=200, freq="1013h")
    inputs = calendar(seconds(dates), ["hour", "weekday", "month"])
    places = [part.argmax(1).tolist() for part in np.split(inputs, [24, 31], axis=1)]
    assert places == [list(dates.hour), list(dates.day_of_week), list(dates.month - 1)]


def test_a_season_is_found_without_dates_and_only_if_there_is_one():
    noise, clock = np.random.default_rng(0).normal(size=(400, 1)), Frequency(unit="number", step=1)
    pattern = np.tile([0, 5, 1, 9, 3, 3, 7, 2, 0], 45)[:400, None]
    assert find_season(pattern + noise, clock) == 9
    assert find_season(noise, clock) == find_season(noise.cumsum(0), clock) == 0
