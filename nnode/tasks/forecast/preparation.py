"""From the file to training, validation and test windows. Test rows affect nothing that is learned."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from nnode.config.data import Selection
from nnode.data import Encoder, Parts, Scaler, Table, read_table, split
from nnode.data.timestamps import find_hours, is_serial, may_be_serial
from nnode.errors import ConfigError, DataError, counted
from nnode.tasks.forecast.derive import DerivedColumns
from nnode.tasks.forecast.frequency import Frequency, find_season
from nnode.tasks.forecast.gaps import is_regular, with_skipped_times
from nnode.tasks.forecast.levels import MIN_TRAINING_VALUES, Level, fit_levels, runs_of_labels
from nnode.tasks.forecast.reading import sources_of, target_sources, windows_of, with_derived
from nnode.tasks.forecast.series import Preprocessing, Series, positions_in_runs, sorted_by_series
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.timeline import completed
from nnode.tasks.forecast.windows import Windows

log = logging.getLogger(__name__)

UNUSED, TRAIN, VALIDATION, TEST = range(4)
MIN_WINDOWS = 4
MAX_WINDOW_CELLS = 200_000
MAX_DEFAULT_LAGS, MAX_DEFAULT_FEATURE_CELLS = 512, 4096
"""Bound a default window, and so the network's first layer: its lags, and its lags times other features."""
MAX_LAGGED_SEASON = 200
"""A longer season, such as a year of days, is left to the calendar inputs. A week of hours is shorter."""


@dataclass(frozen=True)
class Fold:
    """The windows of one fit: the first (`number` 0), or a refit in walk-forward validation."""

    train: Windows
    validation: Windows
    test: Windows
    fitted: Windows
    """Those over the training and validation rows together. A separate validation file is not among them."""
    number: int = 0


def prepare(
    data: ForecastData, dtype: str, pooled: bool = False
) -> tuple[ForecastData, Preprocessing, list[Fold]]:
    """Read and split the data.

    Return its settings with defaults filled in, the preprocessing and the folds. If `pooled`, all series
    share one scale, times are in UTC and no gap is filled, as in a run of release 0.1.0.
    """
    table = read_table(data.file, data)
    data = _with_column_defaults(table, data.model_copy(update=table.reading))
    assert data.features is not None
    dated = _is_dated(table, data)
    table = completed(table, data, dated)
    derivation = DerivedColumns.plan(data.derive, table.names, [*data.target, *data.features])
    _check_known_sources(data, derivation)
    table = table.only(
        [*derivation.sources, *filter(None, [data.time, data.hour, data.group]), *_held_out_columns(data)]
    )
    # Parallel series are correlated, so holding out whole ones would leak their test period into training.
    by_group = data.time is None or any(
        isinstance(holdout, Selection) and holdout.groups for holdout in (data.test, data.validation)
    )
    parts = split(table, data, time=data.time, ordered=True, group=data.group if by_group else None)
    table, starts, roles, separate_tables = _sorted_with_roles(table, parts, data, dated)
    del parts
    clock, fills_gaps = _fit_clock(table, starts, roles == TRAIN, data.time)
    if fills_gaps := fills_gaps and not pooled:
        assert data.time
        emptied = target_sources(data, derivation)
        table, starts, sources = with_skipped_times(table, starts, data.time, clock, emptied)
        roles = roles[sources]
        del sources

    # Where a test row precedes a training or validation row, it must not become that row's history. The
    # fitted rows then form a series of their own, which starts afresh after each gap.
    fitted = (roles == TRAIN) | (roles == VALIDATION)
    resumes = fitted & ~starts & ~np.roll(fitted, 1)
    rows = fitted if resumes.any() else slice(None)
    positions = positions_in_runs((starts | resumes)[rows])
    derived = derivation.apply(table.take(rows), positions)
    preprocessing = _fit_preprocessing(derived, positions, roles[rows] == TRAIN, data, derivation, clock)
    preprocessing = preprocessing.model_copy(update={"fills_gaps": fills_gaps})
    if pooled:
        preprocessing = preprocessing.model_copy(update={"levels": None, "offsets": None})
    whole = with_derived(table, starts, preprocessing) if resumes.any() else None
    del table
    # A series that is new after training is measured on its first window, whose length is chosen below.
    has_new_series = len(runs_of_labels(derived, data.group)) > len(preprocessing.levels or {})
    spare = derived.only(derived.names) if has_new_series else None
    series = Series.build(derived, positions, data, preprocessing, dtype, MIN_TRAINING_VALUES)
    data = _with_window_defaults(series, roles[rows] == TRAIN, data, preprocessing)
    # Gaps are filled by whichever naive forecast is the better on the training rows.
    season, is_train = 0 if pooled else data.season, roles[rows] == TRAIN
    if season and series.change_over(season, is_train) < series.change_over(1, is_train):
        preprocessing = preprocessing.model_copy(update={"fill_season": season})
        series.fill_by_season(season)
    reach = preprocessing.derivation.reach
    history = reach + (data.lags or 0)
    if spare is not None:
        series = Series.build(spare, positions, data, preprocessing, dtype, history)
    test_series = None if whole is None else Series.build(*whole, data, preprocessing, dtype, history)

    def windows(role: int) -> Windows:
        if role in separate_tables:
            return windows_of(separate_tables[role], data, preprocessing, dtype)
        if role == TEST and test_series is not None:
            return Windows.over(test_series, roles == TEST, data, reach)
        return Windows.over(series, roles[rows] == role, data, reach)

    first = Fold(
        windows(TRAIN), windows(VALIDATION), windows(TEST), Windows.over(series, fitted[rows], data, reach)
    )
    _check_sizes(first, data, reach, int((roles == TRAIN).sum()))
    return data, preprocessing, _walk_forward(first, data, reach) if data.refits else [first]


def _with_column_defaults(table: Table, data: ForecastData) -> ForecastData:
    """Return `data` with `time`, `hour` and `features` filled in. Known columns are features too."""
    dated = [name for name in table.names if table.kind(name) == "date" and name not in data.target]
    if data.time is None and len(dated) > 1:
        raise ConfigError(f"Set data.time to one of the columns of dates: {', '.join(dated)}.", "data")
    time, hour = data.time or next(iter(dated), None), data.hour
    if time is None and hour is not None:
        raise ConfigError("data.hour needs data.time, the column of dates.", "data.hour")
    if time is not None and hour is None and data.group is None:
        hour = find_hours(table, time)
    numbers = [name for name in table.names if table.kind(name) == "number"]
    taken = {time, hour, data.group, *_held_out_columns(data)}
    features = [name for name in [*data.target, *data.derive, *numbers] if name not in taken]
    features = list(dict.fromkeys([*(features if data.features is None else data.features), *data.known]))
    return data.model_copy(update={"time": time, "hour": hour, "features": features})


def _is_dated(table: Table, data: ForecastData) -> bool:
    """Return whether `data.time` holds dates, or spreadsheet serial numbers under the name of a date."""
    if data.time is None or table.kind(data.time) == "date":
        return data.time is not None
    starts = [part.start for part in (data.test, data.validation) if isinstance(part, Selection)]
    if not may_be_serial(table, data.time) or any(isinstance(start, int | float) for start in starts):
        return False
    if not is_serial(table, data.time):
        log.warning(
            f"{table.source}: column {data.time} is read as numbers. If they are spreadsheet dates, name the "
            "column date, or save it in a date format."
        )
    return is_serial(table, data.time)


def _check_known_sources(data: ForecastData, derivation: DerivedColumns) -> None:
    """Refuse a known column that is derived from a target, since its future would give the target away."""
    unknown = target_sources(data, derivation)
    for name in data.known:
        if leaked := unknown.intersection(sources_of([name], derivation)):
            raise ConfigError(
                f"data.known: {name} is derived from {min(leaked)}, whose future is not known. "
                "List it in data.features instead.",
                "data.known",
            )


def _held_out_columns(data: ForecastData) -> list[str]:
    """Return the columns that hold a test or validation series beside the training series."""
    selections = [holdout for holdout in (data.test, data.validation) if isinstance(holdout, Selection)]
    return [name for selection in selections for name in (selection.columns or {}).values()]


def _sorted_with_roles(
    table: Table, parts: Parts, data: ForecastData, dated: bool
) -> tuple[Table, np.ndarray, np.ndarray, dict[int, Table]]:
    """Return the sorted rows, a mask of series starts, each row's role, and the separate tables.

    A role is one of UNUSED, TRAIN, VALIDATION and TEST. A held-out file that continues the training file is
    appended to it. Any other is returned among the separate tables, under its role.
    """
    roles, separate_tables = np.zeros(len(table), np.int8), {}
    roles[parts.train.rows] = TRAIN
    for role, part in ((VALIDATION, parts.validation), (TEST, parts.test)):
        if part.columns is parts.train.columns:
            roles[part.rows] = role
            continue
        part = completed(part, data, dated)
        if _continues(table, part, data.time):
            table, roles = table.followed_by(part), np.append(roles, np.full(len(part), role, np.int8))
        else:
            separate_tables[role] = part
    table, starts = sorted_by_series(table, data)
    used = np.flatnonzero(roles[table.rows])
    span = slice(used[0], used[-1] + 1)
    starts[span.start] = True
    return table.take(span), starts[span], roles[table.rows[span]], separate_tables


def _continues(table: Table, other: Table, time: str | None) -> bool:
    """Return whether `other` starts one step after `table` ends, so that `table` is its history."""
    if time is None or table.kind(time) != other.kind(time):
        return False
    times = np.unique(table.values(time))
    return 0 < other.values(time).min() - times[-1] <= 1.5 * np.diff(times).max(initial=0)


def _fit_clock(
    table: Table, starts: np.ndarray, is_train: np.ndarray, time: str | None
) -> tuple[Frequency, bool]:
    """Return the frequency of the training rows among the sorted `table`, and whether they keep to it."""
    if time is None:
        return Frequency(unit="number", step=1), False
    times = table.values(time)
    distances = np.diff(times, prepend=0)[is_train & np.roll(is_train, 1) & ~starts]
    clock = Frequency.fit((times + table.offsets(time))[is_train], distances, table.kind(time) == "date")
    return clock, is_regular(clock, distances)


def _fit_preprocessing(
    table: Table,
    positions: np.ndarray,
    is_train: np.ndarray,
    data: ForecastData,
    derivation: DerivedColumns,
    clock: Frequency,
) -> Preprocessing:
    """Fit the scalers to the training rows, and warn of gaps in time."""
    assert data.features is not None
    train = table.take(is_train & (positions >= derivation.reach))
    if len(train) < 2:
        raise DataError(
            f"{table.source} has {counted(int(is_train.sum()), 'training row')}, "
            f"too few to forecast from. It takes at least {derivation.reach + MIN_WINDOWS + 1:,}."
        )
    for name in data.target:
        if not train.present(name).any():
            raise DataError(f"{train.source} has no value of {name} in any of the training rows.")
    pooled = Level.fit(train, data.target)
    others = Encoder.fit(train, [name for name in data.features if name not in data.target])
    offsets, has_gaps = [], False
    if data.time is not None:
        times = table.values(data.time)
        if table.column(data.time).offsets is not None:
            offsets = np.unique(train.offsets(data.time)).tolist()
        distances = np.where(positions > 0, np.diff(times, prepend=0), 0)
        if (gaps := clock.gaps(distances)).any():
            log.warning(
                "%s: the first of %s in time. Lags and the horizon count rows, whatever lies between them.",
                table.where(int(gaps.argmax())),
                counted(int(gaps.sum()), "gap"),
            )
        has_gaps = bool(gaps[is_train].any())
    # Columns that are constant in training need not be in a file to predict from.
    derivation = DerivedColumns.plan(derivation.formulas, derivation.sources, [*data.target, *others.names])
    return Preprocessing(
        derivation=derivation,
        scaler=Scaler(mean=pooled.mean, scale=pooled.scale),
        levels=fit_levels(train, data.target, data.group) if data.group else {"": pooled},
        others=others,
        clock=clock,
        offsets=offsets,
        has_gaps=has_gaps,
    )


def _with_window_defaults(
    series: Series, is_train: np.ndarray, data: ForecastData, preprocessing: Preprocessing
) -> ForecastData:
    """Return `data` with `season`, `lags` and `calendar` filled in."""
    if data.calendar and not preprocessing.clock.dated:
        raise ConfigError("data.calendar needs data.time to be a column of dates.", "data.calendar")
    positions, reach = np.where(is_train, series.positions, -1), preprocessing.derivation.reach
    # The season is found from the end of the longest series, and from its first targets.
    last, length = int(positions.argmax()), int(positions.max()) + 1 - reach
    recent = np.arange(last + 1 - min(length, 30_000), last + 1)
    values = series.channels[: min(len(data.target), 20)].numpy()[:, recent[is_train[recent]]].T
    season = find_season(values, preprocessing.clock) if data.season is None else data.season
    typical_length = int(np.median(positions[is_train])) * 2 + 1 - reach
    count = int((positions == 0).sum())
    lags = data.lags or _default_lags(season, data.horizon, typical_length, count, preprocessing)
    cycles = preprocessing.clock.cycles(float(np.ptp(series.times[is_train])))
    calendar = cycles if data.calendar is None else list(dict.fromkeys(data.calendar))
    return data.model_copy(update={"season": season, "lags": lags, "calendar": calendar})


def _default_lags(season: int, horizon: int, length: int, count: int, preprocessing: Preprocessing) -> int:
    """Return two seasons, three horizons or 12, as far as `count` series of `length` rows allow."""
    shortest_season = min([*preprocessing.clock.seasons(), season or 1])
    lagged_season = next((rows for rows in (season, shortest_season) if rows <= MAX_LAGGED_SEASON), 0)
    desired = max(2 * lagged_season, 3 * horizon, 12)
    # The lags are limited to a quarter of the series, so that enough windows remain. They may exceed that to
    # cover one season and the row before it, if all series together then give as many windows as lags.
    one_season = season + 1 if count * (length - horizon - season - 1) >= season + 1 else 1
    affordable = max(min(length // 4, (length - horizon) // 2), one_season)
    by_width = max(MAX_DEFAULT_FEATURE_CELLS // max(preprocessing.others.width, 1), 1)
    return min(desired, affordable, MAX_DEFAULT_LAGS, by_width)


def _check_sizes(first: Fold, data: ForecastData, reach: int, rows: int) -> None:
    """Refuse windows that are too large, and parts that have too few. `rows` counts the training rows."""
    assert data.lags
    source, history = first.train.series.table.source, reach + data.lags
    if first.train.cells > MAX_WINDOW_CELLS:
        raise ConfigError(
            f"A window and its horizon hold {first.train.cells:,} numbers, past the limit of "
            f"{MAX_WINDOW_CELLS:,}. Lower data.lags or data.horizon, or name fewer data.features.",
            "data",
        )
    if (first.train.scored_steps == data.horizon).sum() < MIN_WINDOWS:
        raise DataError(
            f"{source} has {counted(rows, 'training row')}. A history of {history:,} and a horizon "
            f"of {data.horizon:,} take {history + data.horizon + MIN_WINDOWS - 1:,} in one series. "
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


def _walk_forward(first: Fold, data: ForecastData, reach: int) -> list[Fold]:
    """Cut the test into `refits + 1` blocks in time. Each later one gets a fit on all rows before it."""
    series, test = first.train.series, first.test.complete()
    first_times = test.series.times[test.origins + 1]
    fitted = [part.series.times[part.origins + 1] for part in (first.train, first.validation)]
    start_times = np.unique(first_times)
    if (
        test.series is not series
        or len(start_times) <= data.refits
        or start_times[0] <= np.concatenate(fitted).max()
    ):
        raise ConfigError(
            "data.refits needs a test that follows the training rows, with a forecast for each refit.",
            "data.refits",
        )
    cuts = [block[0] for block in np.array_split(start_times, data.refits + 1)]
    test_block = np.searchsorted(cuts, first_times, side="right") - 1
    folds = [replace(first, test=test.take(test_block == 0))]
    for number, cut in enumerate(cuts[1:], 1):
        earlier = np.unique(series.times[series.times < cut])
        # Validation keeps its length as it moves on, so that it never holds a row that was trained on.
        is_train = series.times < np.append(earlier, cut)[-1 - len(np.unique(fitted[1]))]
        masks = (is_train, ~is_train & (series.times < cut), series.times < cut)
        train, validation, both = (Windows.over(series, mask, data, reach) for mask in masks)
        folds.append(Fold(train, validation, test.take(test_block == number), both, number))
    return folds
