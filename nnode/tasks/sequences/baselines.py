"""Summary statistics of each record, from which the linear baseline predicts."""

import numpy as np
import torch

from nnode.data import Scaler
from nnode.nn.irregular import interpolated
from nnode.tasks.sequences.records import Records

RESAMPLED_TIMES = 5
BLOCK_ROWS = 16_384
"""How many rows, padding included, are summarised at once."""


def summaries(records: Records) -> np.ndarray:
    """Return [records, statistics]: the duration and the number of rows, then for each channel its mean,
    standard deviation and extremes, and its values at `RESAMPLED_TIMES` evenly spaced times."""
    blocks = records.blocks(BLOCK_ROWS)
    statistics = np.concatenate([_statistics(records.padded(block)) for block in blocks])
    return np.column_stack(
        [records.durations, records.lengths, statistics[np.argsort(np.concatenate(blocks))]]
    )


def _statistics(batch: np.ndarray) -> np.ndarray:
    """Return the channels' statistics for padded records [records, rows, 1 + channels]."""
    t = batch[..., 0]
    x = interpolated(torch.from_numpy(batch[..., 1:]), torch.from_numpy(t)).numpy()
    is_real = ~np.isnan(t)
    wanted = np.nanmax(t, 1, keepdims=True) * np.linspace(0, 1, RESAMPLED_TIMES)
    nearest = np.nanargmin(np.abs(t[:, None] - wanted[..., None]), 2)
    resampled = np.take_along_axis(x, nearest[..., None], 1).reshape(len(x), -1)
    # The padding repeats the last row, which changes no extreme.
    moments = [x.mean(1, where=is_real[..., None]), x.std(1, where=is_real[..., None])]
    return np.hstack([*moments, x.min(1), x.max(1), resampled])


def standardised_summaries(train: Records, other: Records) -> tuple[np.ndarray, np.ndarray]:
    """Return the `summaries` of both, standardised as those of `train`."""
    fitted = summaries(train)
    scaler = Scaler.fit(fitted)
    return scaler.transform(fitted), scaler.transform(summaries(other))
