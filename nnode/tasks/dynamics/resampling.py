"""Records for drawing: the first few, with further points between their own so that a curve is smooth."""

from dataclasses import replace

import numpy as np

from nnode.tasks.dynamics.records import Records

CURVE_POINTS = 150
"""A record with fewer points gets so many more, evenly spaced."""
BEFORE_DOSE = 1e-6
"""A point is added this part of the record's length before each dose, so that its jump is upright."""


def first_records(records: Records, count: int) -> Records:
    """Return the first `count` records."""
    edges = records.edges[: count + 1]
    rows = records.point < edges[-1]
    by_point = {name: getattr(records, name)[: edges[-1]] for name in ("time", "inputs", "doses", "outputs")}
    by_record = {name: getattr(records, name)[:count] for name in ("covariates", "at_origin", "warmup")}
    return replace(
        records,
        table=records.table.take(rows),
        point=records.point[rows],
        edges=edges,
        **by_point,
        **by_record,
    )


def with_points_between(records: Records, holds: bool) -> Records:
    """Return the records with unobserved points added. The inputs are interpolated, unless `holds`."""
    grids, latest = [], []
    for start, stop in zip(records.edges, records.edges[1:], strict=False):
        time = grid = records.time[start:stop]
        if len(time) < CURVE_POINTS:
            before = time[records.doses[start:stop].any(1)] - BEFORE_DOSE * (time[-1] - time[0])
            grid = np.union1d(
                np.linspace(time[0], time[-1], CURVE_POINTS), np.append(time, before[before > time[0]])
            )
        grids.append(grid)
        latest.append(start + np.searchsorted(time, grid, "right") - 1)
    time, source = np.concatenate(grids), np.concatenate(latest)
    own, edges = time == records.time[source], np.cumsum([0, *map(len, grids)])
    inputs, place = records.inputs[source], np.flatnonzero(own)
    if not holds:
        before = source[~own]
        part = (time[~own] - records.time[before]) / (records.time[before + 1] - records.time[before])
        inputs[~own] += part[:, None] * (records.inputs[before + 1] - records.inputs[before])
    last = place[records.edges[:-1] + np.maximum(records.warmup, 1) - 1]
    return replace(
        records,
        point=place[records.point],
        edges=edges,
        time=time,
        inputs=inputs,
        doses=records.doses[source] * own[:, None],
        outputs=np.where(own[:, None, None], records.outputs[source], np.nan),
        warmup=(last + 1 - edges[:-1]) * (records.warmup > 0),
    )
