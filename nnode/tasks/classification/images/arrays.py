"""Images that are stored as arrays, in IDX or NumPy files, and the labels that go with them."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from nnode.data.limits import check_archive, check_unpacked_size
from nnode.errors import DataError

IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
LABEL_WORDS = {
    "images": "labels",
    "image": "label",
    "imgs": "labels",
    "idx3": "idx1",
    "idx4": "idx1",
    "x": "y",
}
"""The word in the name of a file or array of labels, for each word in the name of its images."""
PART_WORDS = {"train": "train", "validation": "val", "test": "test"}

Shape = tuple[int, ...]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn the errors of reading a damaged file into a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path.name} cannot be read: {str(error).rstrip('.')}.") from error


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _idx_header(file: IO[bytes] | gzip.GzipFile) -> tuple[str, Shape] | None:
    """Read an IDX header, and return the array's dtype and shape. Return None if the file is not IDX."""
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES or not 1 <= magic[3] <= 4:
        return None
    return IDX_TYPES[magic[2]], tuple(np.frombuffer(file.read(4 * magic[3]), ">u4").tolist())


def _npy_shape(file: IO[bytes]) -> Shape:
    old = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)[0]


def shapes(source: object) -> dict[str, Shape]:
    """Return the shape of each array in a file, from its header. A .npy or IDX file's array is named "".

    The result is empty for anything but a file of arrays.
    """
    if not isinstance(source, Path) or not source.is_file():
        return {}
    with _reading(source):
        if source.suffix.lower() == ".npz":
            check_archive(source)
            with zipfile.ZipFile(source) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                return {name.removesuffix(".npy"): _npy_shape(archive.open(name)) for name in names}
        if source.suffix.lower() == ".npy":
            with source.open("rb") as plain:
                return {"": _npy_shape(plain)}
        with _open(source) as file:
            header = _idx_header(file)
    return {} if header is None else {"": header[1]}


def image_arrays(source: object) -> list[str]:
    """Return the names of the arrays in `source` that are stacks of images. A table has none."""
    return [name for name, shape in shapes(source).items() if len(shape) in (3, 4)]


def load(path: Path, name: str) -> np.ndarray:
    """Return the array `name` of an IDX, .npy or .npz file."""
    shape = shapes(path)[name]
    if min(shape) < 1:
        raise DataError(f"{path.name} holds an empty array.")
    check_unpacked_size(math.prod(shape), path)
    with _reading(path):
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                return archive[name]
        if path.suffix.lower() == ".npy":
            return np.load(path)
        with _open(path) as file:
            dtype = np.dtype((_idx_header(file) or "u1")[0])
            size = math.prod(shape) * dtype.itemsize
            content = file.read(size + 1)
    if len(content) != size:
        raise DataError(
            f"{path.name} is damaged: it does not hold the {list(shape)} values that it announces."
        )
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def named_for(source: object, part: str) -> list[str]:
    """Return the image arrays whose names say that they are `part`: train, validation or test."""
    return [name for name in image_arrays(source) if PART_WORDS[part] in name.lower()]


def choose(path: Path, part: str, wanted: object) -> str:
    """Return the name of the array of images to use as `part`: train, validation or test.

    `wanted` is `data.sheet`, or None. It decides for training. For the other parts, an array that is named
    for the part, such as `x_test`, goes first.
    """
    names = image_arrays(path)
    if part == "train" and wanted is not None and wanted not in names:
        raise DataError(f"{path.name} has no images named {wanted}. It has: {', '.join(names)}.")
    matching = [name for name in names if name == wanted]
    fitting = (matching if part == "train" else []) or named_for(path, part) or matching or names
    if len(fitting) > 1:
        raise DataError(
            f"{path.name} has several arrays of images: {', '.join(names)}. Name one in data.sheet."
        )
    return fitting[0]


def _as_labels(name: str) -> str:
    """Return the usual name of the labels of the images `name`, in lower case: `y_test` for `x_test`."""
    return re.sub(r"[^\W_]+", lambda word: LABEL_WORDS.get(word[0].lower(), word[0]), name).lower()


def labels_beside(path: Path) -> Path | None:
    """Return the file in the same folder whose name says that it labels these images, or None."""
    wanted = _as_labels(path.name).removesuffix(".gz")
    others = (
        other for other in sorted(path.parent.iterdir()) if other.name.lower().removesuffix(".gz") == wanted
    )
    return next((other for other in others if other != path and not image_arrays(other)), None)


def load_labels(path: Path, images: str, count: int) -> np.ndarray | None:
    """Return the labels in `path` of the `count` images of the array `images`, or None if it has none."""
    arrays = {name: shape for name, shape in shapes(path).items() if len(shape) in (1, 2)}
    names = [name for name in arrays if name.lower() == _as_labels(images)]
    if not names and len(image_arrays(path)) < 2:
        names = [name for name, shape in arrays.items() if shape[0] == count or len(arrays) == 1]
    if len(names) > 1:
        names = [
            name for name in names if name.lower() in ("y", "label", "labels", "target", "targets")
        ] or names
    if len(names) > 1:
        raise DataError(
            f"Any of {', '.join(names)} in {path.name} may be the labels. Name their array labels."
        )
    if not names:
        return None
    labels = load(path, names[0])
    if len(labels) != count:
        raise DataError(f"{path.name} has {len(labels):,} labels for {count:,} images.")
    if labels.ndim == 1 or labels.shape[1] == 1:
        return labels.ravel().astype(str) if labels.dtype.kind == "S" else labels.ravel()
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
        raise DataError(f"{path.name} must have one label or one one-hot row for each image.")
    return labels.argmax(axis=1)
