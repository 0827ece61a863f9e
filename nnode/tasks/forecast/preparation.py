"""From the file to the windows of each part. Test rows reach nothing that is learned."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnode.config.data import Selection
from nnode.data import Encoder, Parts, Scaler, Table, read_table, split
from nnode.errors import ConfigError, DataError, counted
from nnode.tasks.forecast.clock import Clock, find_season
from nnode.tasks.forecast.derive import Derivation
from nnode.tasks.forecast.series import Layout, Series, ages_of, in_order
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.windows import Windows

log = logging.getLogger(__name__)

UNUSED, TRAIN, VALIDATION, TEST = range(4)
LEAST_WINDOWS = 4
MOST_WINDOW_CELLS = 200_000
MOST_DEFAULT_LAGS = 512


@dataclass(frozen=True)
class Round:
    """One fit: the first, or a refit of a walk forward. Its test is what it answers for."""

    train: Windows
    validation: Windows
    test: Windows


def prepare(data: ForecastData, dtype: str) -> tuple[ForecastData, Layout, list[Round]]:
    """The settings with every choice made, what was learned about the columns, and the rounds."""
    table = read_table(data.file, data)
    data = data.model_copy(update={**table.reading, **_columns(table, data)})
    assert data.features is not None
    derivation = Derivation.plan(data.derive, table.names, [*data.target, *data.features])
    table = table.only([*derivation.sources, *filter(None, [data.time, data.group]), *_beside(data)])
    # Series side by side move together, so holding whole ones out would show their test period in training.
    by_group = data.time is None or any(
        isinstance(holdout, Selection) and holdout.groups for holdout in (data.test, data.validation)
    )
    parts = split(table, data, time=data.time, ordered=True, group=data.group if by_group else None)
    table, starts, roles, apart = _timeline(table, parts, data)
    del parts

    # Where a held-out row comes before a fitted one, the fitted rows get a series of their own.
    fitted = (roles == TRAIN) | (roles == VALIDATION)
    resumes = fitted & ~starts & ~np.roll(fitted, 1)
    rows = fitted if resumes.any() else slice(None)
    ages = ages_of((starts | resumes)[rows])
    derived = derivation.apply(table.take(rows), ages)
    layout = _layout(derived, ages, roles[rows] == TRAIN, data, derivation)
    whole = _series(table, starts, data, layout, dtype) if resumes.any() else None
    del table
    series = Series.build(derived, ages, data, layout, dtype)
    data = data.model_copy(update=_spans(series, roles[rows] == TRAIN, data, layout))

    reach = layout.derivation.reach

    def windows(role: int) -> Windows:
        if role in apart:
            return windows_of(apart[role], data, layout, dtype)
        if role == TEST and whole is not None:
            return Windows.over(whole, roles == TEST, data, reach)
        return Windows.over(series, roles[rows] == role, data, reach)

    first = Round(windows(TRAIN), windows(VALIDATION), windows(TEST))
    _check_sizes(first, data, reach, int((roles == TRAIN).sum()))
    return data, layout, _walk(first, data, reach) if data.refits else [first]


def read_series(source: Any, data: ForecastData, layout: Layout, trimmed: bool = False) -> Table:
    """Another file with the columns that the model reads. `trimmed` ends it at its last values."""
    sources = layout.derivation.sources
    table = read_table(source, data, original=False).matching(
        [*sources, *filter(None, [data.time, data.group])]
    )
    if not trimmed:
        return table
    # Rows that hold only a date are places for the forecasts, not a past to make them from.
    table, starts = in_order(table, data)
    is_filled = np.any([table.present(name) for name in sources if name != data.time], axis=0)
    ends = np.roll(starts, -1)
    next_stop = np.arange(len(table)) + ages_of((is_filled | ends)[::-1])[::-1]
    if not is_filled.any():
        raise DataError(f"{table.source} has no values of {', '.join(sources)} to forecast from.")
    return table.take(is_filled[next_stop])


def series_of(table: Table, data: ForecastData, layout: Layout, dtype: str) -> Series:
    if data.time is not None and (table.kind(data.time) == "date") != layout.clock.dated:
        kind = "dates" if layout.clock.dated else "numbers"
        raise DataError(f"{table.source}, column {data.time} must hold {kind}, as in training.")
    return _series(*in_order(table, data), data, layout, dtype)


def windows_of(table: Table, data: ForecastData, layout: Layout, dtype: str) -> Windows:
    """Every forecast that a table allows."""
    series = series_of(table, data, layout, dtype)
    return Windows.over(series, np.ones(len(series), bool), data, layout.derivation.reach)


def _series(table: Table, starts: np.ndarray, data: ForecastData, layout: Layout, dtype: str) -> Series:
    ages = ages_of(starts)
    return Series.build(layout.derivation.apply(table.only(table.names), ages), ages, data, layout, dtype)


def _columns(table: Table, data: ForecastData) -> dict[str, Any]:
    dated = [name for name in table.names if table.kind(name) == "date" and name not in data.target]
    if data.time is None and len(dated) > 1:
        raise ConfigError(f"Set data.time to one of the columns of dates: {', '.join(dated)}.", "data")
    time = data.time or next(iter(dated), None)
    numbers = [name for name in table.names if table.kind(name) == "number"]
    taken = {time, data.group, *_beside(data)}
    features = [name for name in dict.fromkeys([*data.target, *data.derive, *numbers]) if name not in taken]
    return {"time": time, "features": features if data.features is None else data.features}


def _beside(data: ForecastData) -> list[str]:
    """The columns that hold a test or validation record beside the training record."""
    selections = [holdout for holdout in (data.test, data.validation) if isinstance(holdout, Selection)]
    return [name for selection in selections for name in (selection.columns or {}).values()]


def _timeline(
    table: Table, parts: Parts, data: ForecastData
) -> tuple[Table, np.ndarray, np.ndarray, dict[int, Table]]:
    """The rows in order, those that start a series, the role of each, and the parts that stand apart."""
    roles, apart = np.zeros(len(table), np.int8), {}
    roles[parts.train.rows] = TRAIN
    for role, part in ((VALIDATION, parts.validation), (TEST, parts.test)):
        if part.columns is parts.train.columns:
            roles[part.rows] = role
        elif _follows(table, part, data.time):
            table, roles = table.followed_by(part), np.append(roles, np.full(len(part), role, np.int8))
        else:
            apart[role] = part
    table, starts = in_order(table, data)
    used = np.flatnonzero(roles[table.rows])
    span = slice(used[0], used[-1] + 1)
    starts[span.start] = True
    return table.take(span), starts[span], roles[table.rows[span]], apart


def _follows(table: Table, other: Table, time: str | None) -> bool:
    """Whether another file takes up where this one ends, so that its first rows have a history."""
    if time is None or table.kind(time) != other.kind(time):
        return False
    times = np.unique(table.values(time))
    return 0 < other.values(time).min() - times[-1] <= 1.5 * np.diff(times).max(initial=0)


def _layout(
    table: Table, ages: np.ndarray, is_train: np.ndarray, data: ForecastData, derivation: Derivation
) -> Layout:
    assert data.features is not None
    train = table.take(is_train & (ages >= derivation.reach))
    if len(train) < 2:
        raise DataError(
            f"{table.source} has {counted(int(is_train.sum()), 'training row')}, "
            f"too few to forecast from. It takes at least {derivation.reach + LEAST_WINDOWS + 1:,}."
        )
    scalers = []
    for name in data.target:
        if not train.present(name).any():
            raise DataError(f"{train.source} has no value of {name} in any of the training rows.")
        scalers.append(Scaler.fit(train.numbers([name], missing=True)))
    scaler = Scaler(mean=[one.mean[0] for one in scalers], scale=[one.scale[0] for one in scalers])
    others = Encoder.fit(train, [name for name in data.features if name not in data.target])
    clock = Clock(unit="number", step=1)
    if data.time is not None:
        times = table.values(data.time)
        distances = np.where(ages > 0, np.diff(times, prepend=0), 0)
        clock = Clock.fit(times[is_train], distances[is_train & (ages > 0)], table.kind(data.time) == "date")
        if (gaps := clock.gaps(distances)).any():
            log.warning(
                "%s: the first of %s in time. Lags and the horizon count rows, whatever lies between them.",
                table.where(int(gaps.argmax())),
                counted(int(gaps.sum()), "gap"),
            )
    # Columns that say nothing in training need not be in a file to predict from.
    derivation = Derivation.plan(derivation.formulas, derivation.sources, [*data.target, *others.names])
    return Layout(derivation=derivation, scaler=scaler, others=others, clock=clock)


def _spans(series: Series, is_train: np.ndarray, data: ForecastData, layout: Layout) -> dict[str, Any]:
    """The season, the lags and the calendar, where the user left them open."""
    if data.calendar and not layout.clock.dated:
        raise ConfigError("data.calendar needs data.time to be a column of dates.", "data.calendar")
    ages = np.where(is_train, series.ages, -1)
    last, length = int(ages.argmax()), int(ages.max()) + 1 - layout.derivation.reach
    recent = np.arange(last + 1 - min(length, 30_000), last + 1)
    values = series.channels[: min(len(data.target), 20)].numpy()[:, recent[is_train[recent]]].T
    season = find_season(values, layout.clock) if data.season is None else data.season
    short = min([*layout.clock.seasons(), season or 1])
    wanted = max(2 * (season if season <= 200 else short if short <= 200 else 0), 3 * data.horizon, 12)
    typical = int(np.median(ages[is_train])) * 2 + 1 - layout.derivation.reach
    room = min(typical // 4, (typical - data.horizon) // 2)
    # A whole season and the row before it are worth having, even from a short series.
    room = max(room, season + 1 if 2 * (season + 1) + data.horizon <= typical else 1)
    lags = min(wanted, room, MOST_DEFAULT_LAGS, max(4096 // max(layout.others.width, 1), 1))
    cycles = layout.clock.cycles(float(np.ptp(series.times[is_train])))
    return {
        "season": season,
        "lags": data.lags or lags,
        "calendar": cycles if data.calendar is None else list(dict.fromkeys(data.calendar)),
    }


def _check_sizes(first: Round, data: ForecastData, reach: int, rows: int) -> None:
    assert data.lags
    source, history = first.train.series.table.source, reach + data.lags
    if first.train.cells > MOST_WINDOW_CELLS:
        raise ConfigError(
            f"A window and its answers hold {first.train.cells:,} numbers, past the limit of "
            f"{MOST_WINDOW_CELLS:,}. Lower data.lags or data.horizon, or name fewer data.features.",
            "data",
        )
    if (first.train.room == data.horizon).sum() < LEAST_WINDOWS:
        raise DataError(
            f"{source} has {counted(rows, 'training row')}. A history of {history:,} and a horizon "
            f"of {data.horizon:,} take {history + data.horizon + LEAST_WINDOWS - 1:,} in one series. "
            "Lower data.lags or data.horizon, or hold fewer rows out."
        )
    if data.features == [] and not data.calendar:
        raise ConfigError(
            "data.features is empty and there is no calendar to forecast from.", "data.features"
        )
    for name, windows in (("validation", first.validation), ("test", first.test)):
        if getattr(data, name) != 0 and not len(windows):
            raise ConfigError(
                f"No {name} row has both a value of the target and {counted(history, 'row')} before it. "
                f"Choose other rows, lower data.lags, or set data.{name}: 0.",
                f"data.{name}",
            )


def _walk(first: Round, data: ForecastData, reach: int) -> list[Round]:
    """Cut the test into stretches. Each later one has a fit on all rows before it."""
    series, test = first.train.series, first.test.complete()
    begins = test.series.times[test.origins + 1]
    fitted = [part.series.times[part.origins + 1] for part in (first.train, first.validation)]
    moments = np.unique(begins)
    if test.series is not series or len(moments) <= data.refits or moments[0] <= np.concatenate(fitted).max():
        raise ConfigError(
            "data.refits needs a test that follows the training rows, with a forecast for each refit.",
            "data.refits",
        )
    cuts = [stretch[0] for stretch in np.array_split(moments, data.refits + 1)]
    stretches = np.searchsorted(cuts, begins, side="right") - 1
    rounds = [Round(first.train, first.validation, test.take(stretches == 0))]
    for number, cut in enumerate(cuts[1:], 1):
        earlier = np.unique(series.times[series.times < cut])
        # Validation keeps its length as it moves on, so that it never holds a row that was trained on.
        is_train = series.times < np.append(earlier, cut)[-1 - len(np.unique(fitted[1]))]
        masks = (is_train, ~is_train & (series.times < cut))
        train, validation = (Windows.over(series, mask, data, reach) for mask in masks)
        rounds.append(Round(train, validation, test.take(stretches == number)))
    return rounds
