"""Training, validation and test records. Rows that were cut from a record remember where they stood."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from nnode.data import Parts, Table
from nnode.errors import DataError
from nnode.tasks.dynamics.records import Layout, Records, group_codes, read_records, times
from nnode.tasks.dynamics.settings import Data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cutter:
    parts: Parts
    data: Data
    layout: Layout

    def joined(self, *tables: Table) -> Table:
        """The rows of those tables that come from the same file and columns as the first."""
        rows = [table.rows for table in tables if table.columns is tables[0].columns]
        return replace(tables[0], rows=np.unique(np.concatenate(rows)))

    def records(
        self, table: Table, before: Table | None = None, lead: int = 0, *, replaces: bool = False
    ) -> Records:
        """The unbroken stretches of `table`.

        One that goes on from rows of `before` gets up to `lead` of them in front. They add to its
        warm-up or, with `replaces`, count towards it.
        """
        whole = table.whole()
        groups, clock = group_codes(whole, self.data), times(whole, self.data, self.layout)
        order = np.lexsort((clock, groups))
        place = np.arange(len(order))
        opens = np.append(True, np.diff(groups[order]) != 0)
        own = np.isin(order, table.rows)
        chosen = own.copy()
        if lead and before is not None and before.columns is table.columns:
            chosen |= np.isin(order, before.rows)
            following = _next(own)
            unbroken = following < np.minimum(_next(~chosen), _next(np.append(opens[1:], True)) + 1)
            chosen &= own | (unbroken & (following - place <= lead))
        begins = chosen & (opens | ~np.roll(chosen, 1) | (~own & np.roll(own, 1)))
        records = read_records(
            replace(table, rows=order[chosen]), self.data, self.layout, np.cumsum(begins)[chosen]
        )

        used = self.joined(table, self.parts.train, self.parts.validation, self.parts.test)
        earliest = np.full(groups.max() + 1, np.inf)
        np.minimum.at(earliest, groups[used.rows], clock[used.rows])
        fresh = clock[order][begins] <= earliest[groups[order][begins]]
        borrowed = np.unique(records.point[~own[chosen]])
        leads = np.bincount(records.record[borrowed], minlength=len(records))
        warmup = np.maximum(leads, self.data.warmup) if replaces else leads + self.data.warmup
        return replace(records, fresh=fresh, warmup=np.minimum(warmup, np.diff(records.edges)))


def _next(mask: np.ndarray) -> np.ndarray:
    """For each place, the nearest one from there on where the mask holds."""
    places = np.where(mask, np.arange(len(mask)), 2 * len(mask))
    return np.minimum.accumulate(places[::-1])[::-1]


def check_scorable(records: Records, data: Data, what: str, advice: str) -> None:
    """Refuse records that leave nothing to score, and name those among others that leave nothing."""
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
