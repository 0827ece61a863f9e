"""Forecasts keep to the file's time zone and calendar."""

import numpy as np
import pandas as pd
import pytest

import nnode
from nnode.data import read_table, write_csv
from nnode.tasks.forecast.frequency import Frequency
from nnode.tasks.forecast.gaps import with_skipped_times


def series(times):
    return pd.DataFrame({"when": times, "y": 10 + times.day_of_week + np.sin(times.hour)})


def test_working_days_stay_in_the_zone_of_the_file(fit, tmp_path, command):
    times = pd.bdate_range("2024-01-01 08:00+09:00", periods=105, normalize=False)
    write_csv(series(times[:100]), tmp_path / "a.csv")
    run = fit(tmp_path / "a.csv", horizon=5, test={"from": "2024-04-22"})
    assert "2024-01-01 08:00:00 to 2024-05-17 08:00:00" in nnode.init(tmp_path / "a.csv", "y")
    done = command("predict", run.path, tmp_path / "a.csv")
    assert "have a zone" not in done.err
    lines = done.out.splitlines()[1:]
    assert [line.split(",")[0] for line in lines] == [
        f"2024-05-{day} 08:00:00+09:00" for day in range(20, 25)
    ]
    assert pd.read_csv(run.path / "predictions.csv").when[0] == "2024-04-22 08:00:00+09:00"
    in_utc = run.predict(series(times[:100]).assign(when=times[:100].tz_convert("UTC")))
    assert in_utc.when.tolist() == times[100:].tolist()
    np.testing.assert_allclose(in_utc.y, series(times[100:]).y, atol=0.01)


@pytest.mark.parametrize("frequency", ["D", "h"])
def test_a_named_zone_carries_on_through_daylight_saving(fit, frequency):
    times = pd.date_range(end="2024-03-31 06:00", periods=200, freq=frequency, tz="Europe/Paris")
    forecast = fit(series(times[:-8]), horizon=8).predict(series(times[:-8]))
    assert forecast.when.astype(str).tolist() == times[-8:].astype(str).tolist()


def test_changing_offsets_are_written_as_they_were_read(fit, tmp_path):
    times = pd.date_range(end="2024-04-10 08:00", periods=200, freq="D", tz="Europe/Paris")
    write_csv(series(times), tmp_path / "a.csv")
    written = pd.read_csv(fit(tmp_path / "a.csv").path / "predictions.csv")
    assert written.when.tolist() == times[150:].astype(str).tolist()


@pytest.mark.parametrize("frequency", ["bh", pd.offsets.CDay(weekmask="Sun Mon Tue Wed Thu")])
def test_opening_hours_and_other_working_weeks_go_on(fit, frequency):
    times = pd.date_range("2024-01-01 09:00", periods=330, freq=frequency)
    run = fit(series(times[:318]), horizon=12)
    assert run.predict(series(times[:318])).when.tolist() == times[318:].tolist()
    assert not run.about["notes"]


def test_spreadsheet_serial_numbers_are_dates_or_get_a_message(fit):
    frame = pd.DataFrame({"Date": 45292 + np.arange(100), "y": np.arange(100) % 7})
    run = fit(frame, time="Date")
    assert run.predict(frame).Date.tolist() == [pd.Timestamp("2024-01-01") + pd.Timedelta(days=100)]
    assert "spreadsheet dates" in fit(frame.rename(columns={"Date": "t"}), time="t").about["notes"][0]


def test_a_column_of_hours_completes_the_days(fit):
    times = pd.date_range("2024-01-01", periods=202, freq="h")
    frame = series(times).assign(when=times.normalize(), hr=times.hour)[:200]
    assert fit(frame, horizon=2).predict(frame).when.tolist() == times[200:].tolist()


def test_a_skipped_month_is_added_by_the_local_calendar_and_pointed_out(caplog):
    months = pd.date_range("2024-05-01 01:00", periods=4, freq="MS", tz="Europe/Berlin")
    table = read_table(pd.DataFrame({"t": months.delete(1), "y": [1.0, 2, 3]}))
    clock = Frequency(unit="month", step=1)
    filled = with_skipped_times(table, np.array([True, False, False]), "t", clock, {"y"})[0]
    assert filled.values("t").tolist() == [month.timestamp() for month in months]
    assert "skips 1 time" in caplog.text
