"""The shape of images: the order of an array's axes, and recognising an image in a table's row."""

import math
from collections.abc import Sequence

import numpy as np

from nnode.data import Table
from nnode.errors import DataError

SMALLEST_RECOGNISED_SIDE = 12
"""A table with fewer columns may have a square number of them by chance."""
SAMPLE_ROWS = 200
"""The rows that are looked at to recognise an image."""
MAX_ROUGHNESS = 0.75
"""In a picture, neighbours differ by less than this share of what distant pixels do."""
LABEL_NAMES = ("label", "labels", "class", "target", "y")


def channels_first(images: np.ndarray) -> np.ndarray:
    """Return `images` as `[rows, channels, height, width]`.

    A last axis that is the shortest is the channels.
    """
    if images.ndim == 3:
        return images[:, None]
    _, first, second, last = images.shape
    return images.transpose(0, 3, 1, 2) if last < first and last <= second else images


def square_shapes(pixels: int) -> list[list[int]]:
    """Return the shapes of the grey and RGB square images that have this many values."""
    grey, colour = math.isqrt(pixels), math.isqrt(pixels // 3)
    shapes = [[grey, grey], [3, colour, colour], [colour, colour, 3]]
    return [shape for shape in shapes if math.prod(shape) == pixels and shape[1] >= SMALLEST_RECOGNISED_SIDE]


def _roughness(images: np.ndarray) -> float:
    """Return how much neighbouring pixels differ, relative to pixels half a row apart.

    The rougher direction counts, since a spectrum or time series reshaped to a square is smooth along rows
    only.
    """

    def change(shift: int, axis: int) -> np.ndarray:
        return np.abs(images - np.roll(images, shift, axis)).sum(axis=(1, 2, 3))

    distant = change(images.shape[3] // 2, 3)
    ratios = np.maximum(change(1, 2), change(1, 3))[distant > 0] / distant[distant > 0]
    return float(np.median(ratios)) if len(ratios) else math.inf


def recognised_shape(table: Table, names: Sequence[str]) -> list[int] | None:
    """Return the shape of the square image that the columns `names` hold, or None if they look like none."""
    shapes = square_shapes(len(names))
    if not shapes or any(table.kind(name) != "number" for name in names):
        return None
    sample = table.take(slice(None, None, -(-len(table) // SAMPLE_ROWS))).numbers(names, missing=True)
    roughness = [_roughness(channels_first(sample.reshape(-1, *shape))) for shape in shapes]
    return shapes[int(np.argmin(roughness))] if min(roughness) < MAX_ROUGHNESS else None


def label_column(table: Table, names: Sequence[str]) -> str | None:
    """Return the column of labels among `names`, found by its name or as the first or last, or None."""
    if named := [name for name in names if name.lower() in LABEL_NAMES]:
        return named[0] if len(named) == 1 else None

    def looks_like_classes(name: str) -> bool:
        # The alternative is a corner pixel, which is either nearly constant or has many values.
        counts = np.bincount(table.codes(name, missing=True)[0] + 1)
        return bool(counts.max() < 0.9 * len(table) and np.count_nonzero(counts) <= min(100, len(table) / 5))

    ends = [name for name in (names[0], names[-1]) if looks_like_classes(name)]
    return ends[0] if len(ends) == 1 else None


def pixels_of(table: Table, names: Sequence[str], shape: Sequence[int]) -> np.ndarray:
    """Return the images of this `shape` in the columns `names`, as `[rows, channels, height, width]`."""
    if len(names) != math.prod(shape):
        raise DataError(
            f"{table.source} has {len(names):,} columns of pixels, "
            f"but an image of shape {list(shape)} has {math.prod(shape):,}."
        )
    return channels_first(table.numbers(names, dtype=np.float32).reshape(-1, *shape))
