"""A picture of the records themselves."""

import numpy as np

from nnode.contract import Plot, Series
from nnode.data import Encoder
from nnode.data.encoding import NumberFeature
from nnode.tasks.sequences.records import Records

MAX_GROUPS = 6
RECORDS_PER_GROUP = 4


def record_plots(records: Records, groups: np.ndarray, encoder: Encoder, time_label: str) -> list[Plot]:
    """Plot the first numeric feature against the time, for a few records of each of the first `groups`.

    `groups` [records] holds the text of each record's entry in the legend.
    """
    numbers = [one for one in encoder.features if isinstance(one, NumberFeature) and one.scale > 0]
    if not numbers:
        return []
    feature, layers = numbers[0], []
    channel = 1 + encoder.outputs.index(feature.name)
    for group in np.unique(groups)[:MAX_GROUPS]:
        for record in records.padded(np.flatnonzero(groups == group)[:RECORDS_PER_GROUP]):
            t, x = record[~np.isnan(record[:, channel])][:, [0, channel]].T
            layers.append(Series(str(group), t, x * feature.scale + feature.mean))
    return [Plot(f"{feature.name} in some records", time_label, feature.name, [*layers])]
