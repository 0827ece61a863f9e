"""Random changes to a training batch, which keep a model from memorising a few hundred records."""

import numpy as np

MAX_NOISE, MAX_DROPOUT = 0.5, 0.3
RECORDS_PER_FEATURE = 16
"""With up to this many training records for each feature, the default augmentation is at its strongest."""


def default_augmentation(records: int, features: int) -> dict[str, float]:
    """Return the default `data.noise` and `data.dropout` for classifying records.

    `records` and `features` are the numbers of training records and of feature columns.

    Noise on the inputs acts like a ridge penalty of its variance, and the best such penalty is proportional
    to features/records. So the noise follows the square root of that ratio, and so does the dropout.
    """
    strength = min((RECORDS_PER_FEATURE * features / records) ** 0.5, 1.0)
    return {"noise": round(MAX_NOISE * strength, 3), "dropout": round(MAX_DROPOUT * strength, 3)}


def augmented(
    batch: np.ndarray, is_number: np.ndarray, noise: float, dropout: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a copy of `batch` with some rows left out, and with noise on the numbers of the others.

    Args:
        batch: [records, rows, 1 + channels], padded with NaN. The first column is the time.
        is_number: [1 + channels], true for the columns that get noise.
        noise: The standard deviation of two terms: one for each cell, and one that a record's rows share.
            A model that averages over the rows would not notice the first alone.
        dropout: The probability that a row is left out. A record always keeps one.
        rng: The source of both.
    """
    if dropout:
        is_real = ~np.isnan(batch[..., 0])
        keys = np.where(is_real, rng.random(is_real.shape), -1)
        kept = (keys >= dropout) | (keys == keys.max(1, keepdims=True))
        order = np.argsort(~kept, axis=1, kind="stable")[:, : kept.sum(1).max()]
        batch = np.take_along_axis(np.where(kept[..., None], batch, np.nan), order[..., None], 1)
    if noise:
        shifts = rng.standard_normal(batch.shape) + rng.standard_normal(batch[:, :1].shape)
        batch = batch + noise * is_number * shifts
    return batch
