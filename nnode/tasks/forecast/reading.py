"""Reading a file other than the training file, to score a model on it or to forecast from its end."""

import logging
from typing import Any

import numpy as np

from nnode.data import Table, read_table
from nnode.data.encoding import NumberFeature
from nnode.errors import DataError, counted
from nnode.tasks.extrapolation import note_outside
from nnode.tasks.forecast.derive import DerivedColumns
from nnode.tasks.forecast.gaps import with_skipped_times
from nnode.tasks.forecast.series import Preprocessing, Series, positions_in_runs, sorted_by_series
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.timeline import completed
from nnode.tasks.forecast.windows import Windows

log = logging.getLogger(__name__)


def read_series(source: Any, data: ForecastData, preprocessing: Preprocessing) -> Table:
    """Read a file or DataFrame with the model's columns, and make its column of times whole.

    That adds any column of hours to the days, and turns spreadsheet serial numbers into dates.
    """
    names = [*preprocessing.derivation.sources, *filter(None, [data.time, data.hour, data.group])]
    table = read_table(source, data, original=False).matching(names)
    return completed(table, data, preprocessing.clock.dated)


def windows_of(table: Table, data: ForecastData, preprocessing: Preprocessing, dtype: str) -> Windows:
    """Return every window in a table from `read_series`.

    Derived columns look back `reach` rows, so the first `reach` rows of a series lie in no window. A series
    that training lacked is standardised by its rows up to the end of its first window.
    """
    assert data.lags
    reach = preprocessing.derivation.reach
    derived, positions = with_derived(*_sorted(table, data, preprocessing), preprocessing)
    series = Series.build(derived, positions, data, preprocessing, dtype, history=reach + data.lags)
    return Windows.over(series, np.ones(len(series), bool), data, reach)


def last_windows(table: Table, data: ForecastData, preprocessing: Preprocessing, dtype: str) -> Windows:
    """Return for each series in a table from `read_series` the window that ends at its last target value.

    That row is the forecast's origin. The rows after it are the rows to forecast, and the result's
    `scored_steps` holds their number, up to the horizon. A series that training lacked is standardised by
    all its rows.
    """
    assert data.lags
    derived, positions = with_derived(*_sorted(table, data, preprocessing), preprocessing)
    starts = np.flatnonzero(positions == 0)
    ends = np.append(starts[1:], len(positions)) - 1
    # A derived target such as a moving average goes on for a while after the columns that it is made of.
    sources = target_sources(data, preprocessing.derivation)
    has_target = np.any([derived.present(name) for name in data.target], axis=0)
    if sources:
        has_target &= np.any([derived.present(name) for name in sources], axis=0)
    origins = np.maximum.accumulate(np.where(has_target, np.arange(len(positions)), -1))[ends]
    lengths, history = np.maximum(origins + 1 - starts, 0), data.lags + preprocessing.derivation.reach
    if lengths.min() < history:
        raise DataError(
            f"{derived.where(np.maximum(origins, starts)[lengths.argmin()])}: the series ends after "
            f"{counted(lengths.min(), 'row')}, and a forecast needs {history:,}."
        )
    if (excess := ends - origins > data.horizon).any():
        log.warning(
            f"{derived.where(origins[excess][0] + data.horizon + 1)} is past the horizon of "
            f"{counted(data.horizon, 'row')}, so it and the rows after it are not forecast."
        )
    steps = np.minimum(ends - origins, data.horizon)
    _check_known(derived, origins, steps, data, preprocessing)
    _check_gaps(derived, origins, steps, data, preprocessing)
    return Windows.at(
        Series.build(derived, positions, data, preprocessing, dtype, history=None), origins, steps, data
    )


def sources_of(names: list[str], derivation: DerivedColumns) -> list[str]:
    """Return the columns of the file that the columns `names` are, or are derived from."""
    return DerivedColumns.plan(derivation.formulas, derivation.sources, names).sources


def target_sources(data: ForecastData, derivation: DerivedColumns) -> set[str]:
    """Return the columns of the file that the targets come from, and whose future is not known."""
    return {*sources_of(data.target, derivation)}.difference([data.time, data.group, *data.known])


def with_derived(
    table: Table, is_start: np.ndarray, preprocessing: Preprocessing
) -> tuple[Table, np.ndarray]:
    """Return sorted rows with their derived columns, and each row's position in its own series, from 0.

    `is_start` is a mask of the first row of each series.
    """
    positions = positions_in_runs(is_start)
    # `only` makes a new dict of the same columns, since `Series.build` removes columns from its table.
    return preprocessing.derivation.apply(table.only(table.names), positions), positions


def _sorted(table: Table, data: ForecastData, preprocessing: Preprocessing) -> tuple[Table, np.ndarray]:
    """Return the rows sorted by series and time, with gaps filled, and a mask of each series' first row."""
    if data.time is not None and (table.kind(data.time) == "date") != preprocessing.clock.dated:
        kind = "dates" if preprocessing.clock.dated else "numbers"
        raise DataError(f"{table.source}, column {data.time} must hold {kind}, as in training.")
    table, starts = sorted_by_series(table, data)
    if data.time is None or not preprocessing.fills_gaps:
        return table, starts
    emptied = target_sources(data, preprocessing.derivation)
    return with_skipped_times(table, starts, data.time, preprocessing.clock, emptied)[:2]


def _check_gaps(
    table: Table, origins: np.ndarray, steps: np.ndarray, data: ForecastData, preprocessing: Preprocessing
) -> None:
    """Refuse rows to forecast that skip a time, and warn of a history that does, unless training did too.

    The model counts rows, so the forecast for the skipped time would get the next row's date. This concerns
    only the gaps that were not filled.
    """
    if data.time is None or (preprocessing.has_gaps and not preprocessing.fills_gaps):
        return
    assert data.lags
    times = table.values(data.time)
    gaps = preprocessing.clock.gaps(np.diff(times, prepend=times[0]))
    future = np.concatenate([origin + 1 + np.arange(n) for origin, n in zip(origins, steps, strict=True)])
    past = (origins[:, None] - np.arange(data.lags - 1)).ravel()
    advice = f"Add a row for each missing time, with {', '.join(data.target)} empty."
    if len(skipping := future[gaps[future]]):
        raise DataError(f"{table.where(skipping[0])}: the rows to forecast skip a time. {advice}")
    if len(skipping := past[gaps[past]]):
        log.warning(f"{table.where(skipping[0])}: the history skips a time, which shifts its lags. {advice}")


def _check_known(
    table: Table, origins: np.ndarray, steps: np.ndarray, data: ForecastData, preprocessing: Preprocessing
) -> None:
    """Refuse series that lack their known future. Each has `steps` rows to forecast after its origin."""
    features = [feature for feature in preprocessing.others.features if feature.name in data.known]
    if not features:
        return
    if not steps.all():
        raise DataError(
            f"{table.where(origins[steps.argmin()])}: the series ends, but the model needs the future of "
            f"{', '.join(feature.name for feature in features)}. Append the rows to forecast, with those "
            f"columns filled in and {', '.join(data.target)} empty."
        )
    future = table.take(
        np.concatenate([origin + 1 + np.arange(n) for origin, n in zip(origins, steps, strict=True)])
    )
    for feature in features:
        # Labels need no check: an empty one is a label like any other, as in a column that names holidays.
        if not isinstance(feature, NumberFeature):
            continue
        note_outside(future, feature)
        if not (present := future.present(feature.name)).all():
            place = f"{future.where(present.argmin(), feature.name)}: a row to forecast has no value"
            if not feature.flagged:  # The column had no empty cell in training.
                raise DataError(f"{place}. Fill it in, since the column is in data.known.")
            log.warning(f"{place}, so the last one before it is used.")
