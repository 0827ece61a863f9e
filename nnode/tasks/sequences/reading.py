"""Which columns are features, and checks of a table against the training data."""

import logging

import numpy as np

from nnode.data import Encoder, Table
from nnode.data.encoding import NumberFeature
from nnode.data.sequences import MAX_NUMBERED_CLASSES
from nnode.data.survey import holds_labels, is_named_as_id
from nnode.data.table import normalized
from nnode.errors import DataError
from nnode.tasks.extrapolation import note_outside
from nnode.tasks.sequences.records import Records, observed_rows
from nnode.tasks.sequences.settings import SequenceData

log = logging.getLogger(__name__)

MAX_DEVIATIONS = 1e6
"""A value this many standard deviations from the training mean is refused: it is no measurement."""
MAX_DURATION_RATIO = 10
"""Records that are typically this many times longer or shorter than in training suggest another unit."""


def target_kind(record_rows: Table, data: SequenceData) -> str:
    """Return `data.target_kind`, or else what the target looks like in a table with a row for each record."""
    if data.target_kind:
        return data.target_kind
    if not holds_labels(record_rows, data.target, MAX_NUMBERED_CLASSES):
        return "number"
    if record_rows.kind(data.target) == "number" and (count := len(record_rows.codes(data.target)[1])) > 2:
        log.warning(
            f"The {count} values of {data.target} are read as labels. To predict a number instead, set "
            "data.target_kind: number."
        )
    return "label"


def fit_encoder(train: Table, data: SequenceData) -> Encoder:
    """Fit the encoding of the features to the training rows."""
    roles = (data.group, data.time, data.target)
    names = data.features or [name for name in train.names if name not in roles]
    # In a file that is sorted by its target, an ID would give the answer away.
    ids = (
        [] if data.features else [name for name in names if is_named_as_id(name) or _counts_rows(train, name)]
    )
    if ids:
        log.warning(f"Left out as IDs: {', '.join(ids)}. To use one, list it in data.features.")
    names = [name for name in names if name not in ids]
    encoder = Encoder.fit(train.take(observed_rows(train, names)), names) if names else Encoder()
    if not encoder.width:
        raise DataError(
            f"{train.source} has nothing to predict from: no feature varies in the training rows."
        )
    if unused := [name for name in names if name not in encoder.names]:
        log.warning(f"Left out, being constant or labels that never repeat: {', '.join(unused[:30])}.")
    return encoder


def _counts_rows(table: Table, name: str) -> bool:
    """Return whether a column rises by 1 from each row of the file to the next."""
    return bool((np.diff(table.whole().unchecked_values(name)) == 1).all())


def is_dated(table: Table, data: SequenceData) -> bool:
    """Return whether the time column holds dates."""
    return data.time is not None and table.kind(data.time) == "date"


def checked_records(table: Table, data: SequenceData, encoder: Encoder, *, dated: bool) -> Records:
    """Return the encoded records of `table`, whose times must be dates if `dated`, and else numbers."""
    if data.time and table.kind(data.time) != "text" and is_dated(table, data) != dated:
        wanted = "dates" if dated else "numbers"
        raise DataError(f"{table.source}, column {data.time} must hold {wanted}, as in training.")
    for feature in encoder.features:
        if isinstance(feature, NumberFeature) and feature.scale > 0:
            values = table.values(feature.name, missing=True)
            if len(rows := np.flatnonzero(abs(values - feature.mean) > MAX_DEVIATIONS * feature.scale)):
                raise DataError(
                    f"{table.where(rows[0], feature.name)}: {values[rows[0]]:g} is over a million standard "
                    "deviations from the training data. Correct it, or add it to data.missing."
                )
    return Records.encode(table, data, encoder)


def warn_if_unlike_training(table: Table, records: Records, encoder: Encoder, duration: float) -> None:
    """Warn if the `records` of `table` are unlike those of training, whose median duration is `duration`."""
    found = records.typical_duration()
    if found and not 1 / MAX_DURATION_RATIO < found / duration < MAX_DURATION_RATIO:
        log.warning(
            f"The records of {table.source} typically last {found:g}, and those of training {duration:g}. "
            "Check that the times have the same unit."
        )
    for feature in encoder.features:
        if not isinstance(feature, NumberFeature):
            labels = table.codes(feature.name, missing=True)[1]
            if unseen := [label for label in labels if normalized(label) not in feature.categories]:
                shown = ", ".join(repr(label[:40]) for label in unseen[:5])
                log.warning(
                    f"Column {feature.name} has labels that training lacked, read as missing: {shown}."
                )
        elif feature.scale > 0:
            # A record has many rows, so one of them often passes the range by the usual margin.
            note_outside(table, feature, margin=0.5)
