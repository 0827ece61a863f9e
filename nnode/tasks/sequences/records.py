"""From a long table to records: one target for each, a split that keeps them whole, and padded batches.

A record is one example: the rows that share a value in the column `data.group`.
"""

import logging
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nnode.config.data import Selection
from nnode.data import Encoder, Table, split
from nnode.data.encoding import NumberFeature
from nnode.data.splits import cut_rows
from nnode.errors import ConfigError, DataError, counted
from nnode.tasks.sequences.settings import SequenceData

log = logging.getLogger(__name__)


def first_rows(table: Table, group: str) -> Table:
    """Return the first row of each record, in the order in which the records appear."""
    return table.take(np.unique(table.codes(group)[0], return_index=True)[1])


def with_record_targets(table: Table, data: SequenceData) -> Table:
    """Return the rows of the records that have a target, with that target filled into each of their rows.

    Raises:
        DataError: A record has two different targets, or no record has any.
    """
    table = table.take(np.argsort(table.rows))
    records, names = table.codes(data.group)
    column = table.column(data.target)
    is_text = column.kind == "text"
    if column.kind == "date":
        raise DataError(f"{table.source}, column {data.target} holds dates. A target is a label or a number.")
    values = table.codes(data.target, missing=True)[0] if is_text else table.values(data.target, missing=True)
    given = np.flatnonzero(table.present(data.target))
    if not len(given):
        raise DataError(f"{table.source} has no value of {data.target}.")
    labelled, firsts = np.unique(records[given], return_index=True)
    # For each row, the first row of its record that has a target, or -1.
    source = np.full(len(names), -1)
    source[labelled] = given[firsts]
    source = source[records]
    if len(differing := given[values[given] != values[source[given]]]):
        row = differing[0]
        earlier, later = table.take([source[row], row]).labels(data.target)
        raise DataError(
            f"{table.where(row, data.target)}: the target varies within {data.group} {names[records[row]]}. "
            f"It is {later[:40]} here, and {earlier[:40]} in {table.line_word} "
            f"{table.lines[table.rows[source[row]]]}. task: sequences needs one target for each record, so "
            "check data.group and data.target. If it does change in time, use task: dynamics or forecast."
        )
    if len(labelled) < len(names):
        log.warning(
            f"Left out {counted(len(names) - len(labelled), 'record')} for having no {data.target}; "
            f"the first is at {table.where(int(source.argmin()))}."
        )
    table, origin = table.take(source >= 0), table.rows[source[source >= 0]]
    # For each row of the file, the row from which it takes its target.
    taken = np.arange(len(table.lines))
    taken[table.rows] = origin
    filled = replace(
        column, values=column.values[taken], cells=None if column.cells is None else column.cells[taken]
    )
    return table.with_columns({data.target: filled})


def split_records(table: Table, data: SequenceData) -> dict[str, Table]:
    """Return those of train, validation and test that have rows. `table` comes from `with_record_targets`."""
    if len(first_rows(table, data.group)) < 2:
        raise DataError(f"{table.source} has only one record in column {data.group}. Training needs several.")
    stratify = data.target if data.target_kind == "label" else None
    parts = split(table, data, time=data.time, group=data.group, stratify=stratify).nonempty()
    for name, part in parts.items():
        if isinstance(getattr(data, name, None), Selection) and len(cut := cut_rows(table, part, data.group)):
            raise ConfigError(
                f"data.{name} cuts {data.group} {part.labels(data.group)[cut[0]]} in two, so that the model "
                "would train on a record that it is scored on. Hold out whole records: a fraction, groups or "
                "a file.",
                f"data.{name}",
            )
    return {
        name: part.take(np.argsort(part.rows))
        if part.columns is table.columns
        else with_record_targets(part, data)
        for name, part in parts.items()
    }


def observed_rows(table: Table, features: list[str]) -> np.ndarray:
    """Return a mask of the rows that have a value of any of the `features`."""
    return np.any([table.present(name) for name in features], axis=0)


def without_imputation(encoder: Encoder) -> Encoder:
    """Return an encoder that leaves an empty cell of numbers as NaN, for the network to interpolate."""
    return Encoder(
        features=[
            feature.model_copy(update={"median": np.nan}) if isinstance(feature, NumberFeature) else feature
            for feature in encoder.features
        ]
    )


@dataclass(frozen=True)
class Records:
    """Encoded records, one after another. Only batches are padded, so one long record wastes no memory."""

    record_rows: Table
    """The first row of each record, which has its name and its target."""
    samples: np.ndarray
    """[all rows, 1 + channels]: the time since the record's first row, then the encoded features."""
    starts: np.ndarray
    """[records]: where each begins in `samples`."""
    lengths: np.ndarray
    """[records]"""

    @classmethod
    def encode(cls, table: Table, data: SequenceData, encoder: Encoder) -> Self:
        """Sort each record's rows by time, and encode them. Rows without any feature's value are left out."""
        records = table.codes(data.group)[0]
        times = table.values(data.time) if data.time else np.zeros(len(table))
        order = np.lexsort((times, records))
        record_rows, table, records = first_rows(table, data.group), table.take(order), records[order]
        times = times[order] if data.time else np.arange(len(table), dtype=float)
        kept = observed_rows(table, encoder.names)
        empty = np.flatnonzero(np.bincount(records, kept) == 0)
        if len(empty):
            log.warning(
                f"{record_rows.where(empty[0])}: this record has no value of any feature, and is read as an "
                f"average one. Such records: {len(empty):,}."
            )
            kept[np.searchsorted(records, empty)] = True
        table, records, times = table.take(kept), records[kept], times[kept]
        lengths = np.bincount(records)
        starts = np.cumsum(lengths) - lengths
        x = without_imputation(encoder).transform(table, np.float64)
        return cls(record_rows, np.column_stack([times - times[starts][records], x]), starts, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def durations(self) -> np.ndarray:
        """[records]: the time from each one's first row to its last."""
        return self.samples[self.starts + self.lengths - 1, 0]

    def typical_duration(self) -> float | None:
        """Return the median of the durations that are not zero, or None if all are."""
        durations = self.durations[self.durations > 0]
        return float(np.median(durations)) if len(durations) else None

    def padded(self, chosen: np.ndarray) -> np.ndarray:
        """Return the `chosen` records as [records, longest, 1 + channels], padded with NaN."""
        offsets = np.arange(self.lengths[chosen].max())
        is_real = offsets < self.lengths[chosen, None]
        batch = self.samples[np.where(is_real, self.starts[chosen, None] + offsets, 0)]
        batch[~is_real] = np.nan
        return batch

    def blocks(self, rows: int) -> list[np.ndarray]:
        """Divide the records' indices into blocks of like lengths, each of at most `rows` padded rows.

        A longer record is a block by itself.
        """
        order, blocks = np.argsort(-self.lengths, kind="stable"), []
        while len(order):
            count = max(rows // self.lengths[order[0]], 1)
            blocks.append(order[:count])
            order = order[count:]
        return blocks
