"""Warnings about a simulation that should not be taken at face value."""

import logging

import numpy as np

from nnode.methods import METHODS
from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.records import ColumnEncoding, Records
from nnode.tasks.dynamics.systems.base import BlackBox, System

log = logging.getLogger(__name__)

MARGIN = 0.01
"""The part of a range by which a value may pass it unremarked."""
OUTPUT_MARGIN = 0.1
"""The same for an output, which has noise."""
RUNAWAY_MARGIN = 2.0
"""A black box's simulation has run away once it passes an output's training range by so many ranges."""
GAP_MARGIN = 1.2
"""The factor by which the time between rows may pass its training range unremarked."""


def warn_of_ranges(system: System, encoding: ColumnEncoding, records: Records) -> None:
    """Warn where `records` leave the training range of an input, covariate, dose, start or fixed step."""
    scales, data, source = system.scales, system.data, records.table.source
    columns = [*records.inputs.T, *records.covariates.T, *records.doses.T]
    names = [*data.inputs, *encoding.covariates, *data.impulses.values()]
    for name, values, (low, high) in zip(names, columns, scales.ranges + scales.dose_ranges, strict=True):
        slack = MARGIN * (high - low)
        if values.min() < low - slack or values.max() > high + slack:
            log.warning(
                f"{source}: {name} runs from {values.min():.4g} to {values.max():.4g}, outside the training "
                f"range of {low:.4g} to {high:.4g}. The model extrapolates there."
            )
    if isinstance(system, BlackBox):
        _warn_of_starts(system, records)
    gaps = np.diff(records.time)[np.diff(records.record) == 0]
    stepped = system.discrete or not METHODS[system.options["method"]].adaptive
    low, high = scales.gaps
    if stepped and len(gaps) and (gaps.max() > GAP_MARGIN * high or GAP_MARGIN * gaps.min() < low):
        log.warning(
            f"{source}: the time between rows runs from {gaps.min():.4g} to {gaps.max():.4g}, and this model "
            f"takes fixed steps that were trained on {low:.4g} to {high:.4g}. Expect errors."
        )


def _warn_of_starts(system: System, records: Records) -> None:
    """Warn of a warm-up whose outputs lie beyond those of training, where a black box has learned nothing."""
    seen = records.mean_outputs[~records.scored].T
    for name, values, (low, high) in zip(
        system.data.outputs, seen, system.scales.output_ranges, strict=False
    ):
        slack = OUTPUT_MARGIN * (high - low)
        for value in values[(values < low - slack) | (values > high + slack)][:1]:
            log.warning(
                f"{records.table.source}: {name} starts at {value:.4g}, outside the training range of "
                f"{low:.4g} to {high:.4g}. The model extrapolates there."
            )


def warn_of_warmup(system: System, records: Records) -> None:
    """Warn of records whose warm-up is empty or short, if the model needs one to find its start."""
    if system.start_is_known:
        return
    source, warmup = records.table.source, system.data.warmup
    seen = np.bincount(records.record, records.observed & ~records.scored, len(records))
    if warmup and not seen.all():
        log.warning(
            f"{source}: {int((seen == 0).sum())} of {len(records)} records have no output in their first "
            f"{warmup} rows, so they start as the training records typically did."
        )
    if short := int((records.warmup < warmup).sum()):
        log.warning(
            f"{source}: {short} of {len(records)} records are shorter than the warm-up of {warmup} rows."
        )


def _place(records: Records, point: int) -> str:
    """Return the file and the line of a point's first row."""
    return records.table.where(int(np.argmax(records.point == point)))


def warn_of_failures(system: System, records: Records, run: FreeRun) -> None:
    """Warn of the first row at which `run` has no value, or at which a black box runs away from its data."""
    ranges = system.scales.output_ranges if isinstance(system, BlackBox) else []
    for name, values, (low, high) in zip(system.data.outputs, run.outputs.T, ranges, strict=False):
        slack = RUNAWAY_MARGIN * (high - low)
        for point in np.flatnonzero((values < low - slack) | (values > high + slack))[: int(slack > 0)]:
            log.warning(
                f"{_place(records, point)}: the simulated {name} is far outside the training range of "
                f"{low:.4g} to {high:.4g}. The model may be unstable there."
            )
    for point in np.flatnonzero(~np.isfinite(run.outputs).all(1))[:1]:
        log.warning(
            f"{_place(records, point)}: the simulation blows up or is "
            "not a number from here on, so the rest of this record has no values and no score."
        )
