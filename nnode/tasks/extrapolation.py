"""Warning of inputs that lie far outside the training range."""

import logging

import numpy as np

from nnode.data import Table
from nnode.data.encoding import NumberFeature

log = logging.getLogger(__name__)


def note_outside(table: Table, feature: NumberFeature, margin: float = 0.1) -> None:
    """Warn of values of `feature` in `table` that lie outside its training range by over `margin` times it.

    New rows often pass the range a little by chance, but seldom by the default margin of a tenth.
    """
    if feature.span and feature.kind == "number":
        (low, high), values = feature.span, table.values(feature.name, missing=True)
        rows = np.flatnonzero(abs(values - (low + high) / 2) > (0.5 + margin) * (high - low))
        if len(rows):
            log.warning(
                f"{table.where(rows[0], feature.name)}: {values[rows[0]]:g} is far outside the training "
                f"range, {low:g} to {high:g}. Predictions for such rows ({len(rows):,}) are extrapolations."
            )
