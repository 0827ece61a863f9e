"""The training, validation and test rows as records. A split may start in the middle of an experiment."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from nnode.data import Parts, Table
from nnode.errors import DataError
from nnode.tasks.dynamics.records import (
    ColumnEncoding,
    Records,
    group_codes,
    read_records,
    times,
    warmup_points,
)
from nnode.tasks.dynamics.settings import Data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """Makes records of the three tables in `parts`, with the columns that `data` and `encoding` describe."""

    parts: Parts
    data: Data
    encoding: ColumnEncoding
    _validation: dict[int, Records] = field(default_factory=dict)

    def validation(self, lead: int) -> Records:
        """Return the validation records. Up to `lead` training points before each count as its warm-up."""
        if lead not in self._validation:
            self._validation[lead] = self.records(
                self.parts.validation, self.parts.train, lead, replaces=True
            )
        return self._validation[lead]

    def test(self, lead: int = 0) -> Records:
        """Return the test records. Up to `lead` earlier points are added in front of each one's warm-up."""
        return self.records(self.parts.test, self.before_test(), lead)

    def before_test(self) -> Table:
        """Return the training rows, with the validation rows if those come from the same file and columns."""
        return self._joined(self.parts.train, self.parts.validation)

    def _joined(self, *tables: Table) -> Table:
        """Return the rows of those tables that come from the same file and columns as the first."""
        rows = [table.rows for table in tables if table.columns is tables[0].columns]
        return replace(tables[0], rows=np.unique(np.concatenate(rows)))

    def records(
        self, table: Table, before: Table | None = None, lead: int = 0, *, replaces: bool = False
    ) -> Records:
        """Return a record for each unbroken stretch of one group in `table`.

        Args:
            table: The rows of a split.
            before: Rows that may be put in front of a record that continues them. Default: none.
            lead: The most rows of `before` in front of each record. Default: 0.
            replaces: Whether those rows count towards `data.warmup`. By default they add to it.
        """
        # The masks below run over all rows of the file, sorted by group and time.
        whole = table.whole()
        groups, row_times = group_codes(whole, self.data), times(whole, self.data, self.encoding)
        order = np.lexsort((row_times, groups))
        place = np.arange(len(order))
        group_starts = np.append(True, np.diff(groups[order]) != 0)
        own = np.isin(order, table.rows)
        chosen = own.copy()
        if lead and before is not None and before.columns is table.columns:
            # Keep a row of `before` if one of `table` follows within `lead`, in its group and with no gap.
            chosen |= np.isin(order, before.rows)
            following = _next_true(own)
            unbroken = following < np.minimum(
                _next_true(~chosen), _next_true(np.append(group_starts[1:], True)) + 1
            )
            chosen &= own | (unbroken & (following - place <= lead))
        begins = chosen & (group_starts | ~np.roll(chosen, 1) | (~own & np.roll(own, 1)))
        records = read_records(
            replace(table, rows=order[chosen]), self.data, self.encoding, np.cumsum(begins)[chosen]
        )

        # A record is at its origin if no split has an earlier row of its group.
        used = self._joined(table, self.parts.train, self.parts.validation, self.parts.test)
        earliest = np.full(groups.max() + 1, np.inf)
        np.minimum.at(earliest, groups[used.rows], row_times[used.rows])
        at_origin = row_times[order][begins] <= earliest[groups[order][begins]]
        borrowed = np.unique(records.point[~own[chosen]])
        leads = np.bincount(records.record[borrowed], minlength=len(records))
        if replaces:
            warmup = np.maximum(leads, records.warmup)
        else:
            warmup = warmup_points(records.table, records.point, records.edges, self.data.warmup, leads)
        return replace(records, at_origin=at_origin, warmup=warmup)


def _next_true(mask: np.ndarray) -> np.ndarray:
    """For each index, return the first one from there on where `mask` holds, or one beyond the end."""
    places = np.where(mask, np.arange(len(mask)), 2 * len(mask))
    return np.minimum.accumulate(places[::-1])[::-1]


def check_scorable(records: Records, data: Data, what: str, advice: str) -> None:
    """Refuse records with nothing to score, and warn of short ones. `what` begins the message."""
    counts = np.bincount(records.record, records.scored & records.observed, len(records))
    if not counts.any():
        longest = np.diff(records.edges).max()
        raise DataError(
            f"{what} no observation after the warm-up: data.warmup is {data.warmup}, "
            f"and the longest record has {longest} rows. {advice}"
        )
    if short := int((np.diff(records.edges) <= records.warmup).sum()):
        log.warning(f"{what} {short} records that end within their warm-up, and are not scored.")


def check_training(records: Records, data: Data) -> None:
    """Refuse training records with nothing to fit, and warn of repeated times and of a dose on every row."""
    source = records.table.source
    for name, values in zip(data.outputs, np.moveaxis(records.outputs, -1, 0), strict=True):
        if np.isnan(values).all():
            raise DataError(f"{source}, column {name} has no value in the training rows.")
    if not (records.observed & (np.arange(len(records.time)) > records.edges[records.record])).any():
        raise DataError(f"{source} has no training record with an observation after its first time.")
    repeated = int(((~np.isnan(records.outputs)).sum(1) > 1).any(1).sum())
    if repeated:
        hint = "" if data.group else " If they are separate records, set data.group."
        log.warning(f"{source} has several observations at {repeated:,} times. Each of them is fitted.{hint}")
    for name, doses in zip(data.impulses.values(), records.doses.T, strict=True):
        if doses.all() and (doses == doses[records.edges[records.record]]).all():
            log.warning(
                f"Column {name} repeats on every row, so it is added at every row. If it is given once, "
                "list it under data.covariates and use it in model.initial."
            )
