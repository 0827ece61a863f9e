"""Images with their labels, from arrays or from the columns of a table, and their split."""

import logging
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnode.config.data import Selection
from nnode.data import Table, read_table, split
from nnode.data.table import Column
from nnode.errors import DataError
from nnode.tasks.classification.images import arrays, shapes
from nnode.tasks.supervised.columns import feature_candidates
from nnode.tasks.supervised.inputs import Examples, labelled_rows

log = logging.getLogger(__name__)

LABEL = "label"
CHECKSUM = "checksum of the image"


def for_arrays(data: Any) -> Any:
    """Return the `data` settings with what a file of arrays implies: target, labels and held-out parts."""
    if data.features or data.group or data.time or len(data.target or []) > 1:
        raise DataError(f"{data.file.name} holds only images and one label each, so no columns can be named.")
    update: dict[str, Any] = {"target": data.target or [LABEL]}
    if data.labels is None and data.file.suffix.lower() != ".npz":
        update["labels"] = arrays.labels_beside(data.file)
    training = arrays.choose(data.file, "train", data.sheet)
    for part in ("validation", "test"):
        if part not in data.model_fields_set and set(arrays.named_for(data.file, part)) - {training}:
            update[part] = Selection.model_construct(file=data.file)
    return data.model_copy(update=update)


def for_table(table: Table, data: Any) -> Any | None:
    """Return the `data` settings with `image` and `target` filled in, or None if the rows are not images."""
    if data.image is False:
        return None
    if data.target is None:
        names = _free_columns(table, data)
        fits = data.image or shapes.square_shapes(len(names) - 1)
        if not fits or (label := shapes.label_column(table, names)) is None:
            return None
        data = data.model_copy(update={"target": [label]})
    shape = data.image or shapes.recognised_shape(table, feature_candidates(table, data))
    if shape and not data.image:
        log.warning(
            f"{table.source}: each row is read as an image of shape {shape}, labelled by {data.target[0]}. "
            "If it is not one, set data.image: false."
        )
    return data.model_copy(update={"image": shape}) if shape else None


def _free_columns(table: Table, data: Any) -> list[str]:
    """Return the columns that may be pixels or labels: all but those of group and time."""
    return [name for name in table.names if name not in (data.group, data.time)]


def from_arrays(path: Path, data: Any, part: str) -> Examples:
    """Read the images of `part` from an IDX or NumPy file.

    Their table has no column if there are no labels.
    """
    name = arrays.choose(path, part, data.sheet)
    images = arrays.load(path, name)
    if images.dtype.kind not in "buif" or not np.isfinite([images.min(), images.max()]).all():
        raise DataError(f"{path.name} has pixels that are not finite numbers.")
    labels = None
    if data.labels is not None and path == data.file and (part == "train" or not name):
        if (labels := arrays.load_labels(data.labels, name, len(images))) is None:
            raise DataError(f"data.labels: {data.labels} is not an IDX or NumPy file of labels.")
    elif source := path if name else arrays.labels_beside(path):
        labels = arrays.load_labels(source, name, len(images))
    rows = np.arange(len(images))
    columns = {} if labels is None else read_table(pd.DataFrame({data.target[0]: labels})).columns
    images = images if images.dtype == np.uint8 else images.astype(np.float32, copy=False)
    return Examples(Table(path.name, columns, rows + 1, rows, "image"), shapes.channels_first(images))


def from_table(table: Table, data: Any, columns: list[str]) -> Examples:
    """Return the images in the rows of `table`, with their labels if it has any.

    `columns` are the training table's pixel columns. If that is empty, or if `table` has the right number of
    columns under other names, every column but the label is a pixel.
    """
    table = table.matching([*columns, *data.target])
    names, pixels = _free_columns(table, data), math.prod(data.image)
    if columns and not set(columns) <= set(names) and len(names) in (pixels, pixels + 1):
        columns = []
    if not columns:
        label = None
        if len(names) > pixels:
            label = data.target[0] if data.target[0] in table else shapes.label_column(table, names)
        columns = [name for name in names if name != label]
        images = shapes.pixels_of(table, columns, data.image)
        return Examples(
            replace(table, columns={data.target[0]: table.column(label)} if label else {}), images
        )
    return Examples(table, shapes.pixels_of(table, columns, data.image))


def read(source: Any, data: Any, columns: list[str], part: str) -> Examples:
    """Read images from another file than the training one, which may have another format.

    `columns` are the training table's pixel columns, or empty if training used arrays.
    """
    if arrays.image_arrays(source):
        return from_arrays(source, data, part)
    reading = data if columns else data.model_copy(update={"sheet": None})
    table = read_table(source, reading, original=False)
    if table.names[0] == "column_1" and len(table.names) == math.prod(data.image) + 1:
        # Two files without headers need not have their labels at the same end.
        label = shapes.label_column(table, table.names)
        if label not in (None, data.target[0]):
            renamed = {f"pixel {name}": table.column(name) for name in table.names if name != label}
            table = replace(table, columns=renamed | {data.target[0]: table.column(str(label))})
    return from_table(table, data, columns)


def labelled(examples: Examples, targets: list[str], part: str) -> Examples:
    """Return the images that have a label. `examples.x` has an image for each row of the table's file."""
    table = labelled_rows(_check_has_labels(examples.table, targets), targets, part)
    return Examples(table, np.ascontiguousarray(examples.x[table.rows]))


def _check_has_labels(table: Table, targets: list[str]) -> Table:
    """Return `table` unchanged, or raise `DataError` if it lacks a column of `targets`."""
    if not all(name in table for name in targets):
        raise DataError(
            f"{table.source} has no labels. They belong in a column {targets[0]}, in the same .npz file, "
            "or in a file beside it whose name has labels in place of images."
        )
    return table


def split_images(whole: Examples, data: Any, columns: list[str]) -> dict[str, Examples]:
    """Split `whole` as `data` says. Return those of train, validation and test that have images."""
    files = {name: getattr(getattr(data, name), "file", None) for name in ("validation", "test")}
    files = {name: file for name, file in files.items() if file is not None}
    # Copies of an image stay on one side of the split.
    sums = np.array([zlib.crc32(image.tobytes()) for image in whole.x], np.float64)
    table = _check_has_labels(whole.table, data.target)
    table = replace(table, columns={**table.columns, CHECKSUM: Column("number", sums)})
    within = data.model_copy(update=dict.fromkeys(files, 0))
    tables = split(
        table, within, time=data.time, group=data.group, stratify=data.target[0], features=[CHECKSUM]
    )
    parts = {}
    for name, part in vars(tables).items():
        examples = read(files[name], data, columns, name) if name in files else Examples(part, whole.x)
        if len(examples.table):
            parts[name] = labelled(examples, data.target, name)
    return parts
