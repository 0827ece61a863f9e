"""Inputs that are images, and the default network and training for them."""

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.config.model import FlowSettings
from nnode.contract import Draw
from nnode.data import Scaler, Table
from nnode.errors import ConfigError, DataError
from nnode.nn.families import build_map
from nnode.nn.standardize import Standardize
from nnode.tasks.classification.images import sources
from nnode.tasks.classification.images.network import convolutional, warp
from nnode.tasks.supervised.columns import feature_candidates
from nnode.tasks.supervised.inputs import EXAMPLE_ROWS, Examples, Inputs, Prepared, TrainingDefaults

SIZES: dict[str, dict[str, int]] = {
    "mlp": {"width": 256, "depth": 3},
    "resnet": {"width": 32, "depth": 3},
    "neural_ode": {"width": 32, "depth": 2},
}
SOLVER = {"method": "rk4", "steps": 1, "rtol": 1e-3, "atol": 1e-3}
JITTER = 0.15
"""The default `data.jitter`: the size of the random affine transforms of the training images."""
TRANSFORMS = 1021
"""The random transforms that are drawn in each step. Row i gets number i modulo this prime."""
UNTRANSFORMED_SHARE = 0.25
"""The share of each batch that is left as it is, so that the model still learns classes that only an exact
position or size tells apart."""
SAMPLE_CELLS = 5_000_000
"""About this many pixel values are used to fit the scaler."""
RANGE_MISMATCH = 50
"""A ratio of largest pixels above this is a wrong scale, such as 0 to 1 against 0 to 255."""


class ImageInputs(Inputs):
    """Images, standardised by channel. `fitted["pixels"]` holds their shape, columns and statistics."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.pixels = fitted["pixels"]
        self.shape: list[int] = self.pixels["shape"]
        self.block_rows = int(np.clip(2**16 // math.prod(self.shape[1:]), 8, 512))

    @classmethod
    def prepare(cls, config: Any, table: Table | None) -> Prepared:
        """Split the images of `table`, or of a file of arrays, and learn the training part's scale."""
        data, model = config.data, config.model
        if data.ranks:
            raise ConfigError("data.ranks is for the columns of a table, not for pixels.", "data.ranks")
        if isinstance(model, FlowSettings) and model.augment is not None:
            raise ConfigError("An image's state has model.width channels, and no augment.", "model.augment")
        if table is None:
            columns, whole = [], sources.from_arrays(data.file, data, "train")
            data = data.model_copy(update={"image": data.image or list(whole.x.shape[1:])})
        else:
            columns = feature_candidates(table, data)
            whole = sources.from_table(table, data, columns)
        parts = sources.split_images(whole, data, columns)
        train = parts["train"].x
        sample = train[:: -(-train.size // SAMPLE_CELLS)].astype(np.float64)
        pixels = {
            "shape": list(train.shape[1:]),
            "columns": columns,
            **Scaler.fit(np.moveaxis(sample, 1, -1)).model_dump(),
            "largest": float(np.abs(sample).max()),
        }
        for examples in parts.values():
            _check(examples, pixels)
        data = data.model_copy(update={"jitter": JITTER if data.jitter is None else data.jitter})
        model = model.with_defaults(**SIZES.get(model.kind, {}), activation="relu", solver=SOLVER)
        return Prepared(config.model_copy(update={"data": data, "model": model}), {"pixels": pixels}, parts)

    def read(self, source: Any, *, labelled: bool) -> Examples:
        """Read images of the training shape and scale. With `labelled`, only those that have a label."""
        data = self.config.data
        examples = sources.read(source, data, self.pixels["columns"], "test")
        _check(examples, self.pixels)
        return sources.labelled(examples, data.target, "given") if labelled else examples

    def network(self, outputs: int) -> nn.Sequential:
        """Return a standardising layer and the model, which is convolutional for a ResNet or Neural ODE."""
        model = self.config.model
        mean, scale = np.reshape([self.pixels["mean"], self.pixels["scale"]], (2, -1, 1, 1))
        layers: dict[str, nn.Module] = {"standardise": Standardize(mean, scale)}
        if isinstance(model, FlowSettings):
            layers["model"] = convolutional(model, self.shape, outputs)
        else:
            layers |= {"flatten": nn.Flatten(), "model": build_map(model, math.prod(self.shape), outputs)}
        return nn.Sequential(OrderedDict(layers))

    def training_defaults(self, rows: int) -> TrainingDefaults:
        steps = np.clip(2000 * (rows / 4000) ** 0.5, 600, 10_000)
        return TrainingDefaults(
            steps=int(round(steps, -2)),
            batch_size=64,
            lr=5e-3 if isinstance(self.config.model, FlowSettings) else 2e-3,
            weight_decay=0.1,
        )

    def augment(self, x: Tensor, rows: Tensor, draw: Draw) -> Tensor:
        """Return the images `x[rows]`, most under a random affine transform of the size `data.jitter`."""
        if not self.config.data.jitter or draw.second_order:
            return x[rows]
        # The transform depends on the row and the step alone, not on how processes share the batch.
        generator = draw.generator()
        transforms = torch.rand(TRANSFORMS, 2, 3, generator=generator) * 2 - 1
        transforms[torch.rand(TRANSFORMS, generator=generator) < UNTRANSFORMED_SHARE] = 0
        images = x[rows].to(getattr(torch, self.config.train.dtype))
        return warp(images, self.config.data.jitter * transforms[rows.cpu() % TRANSFORMS])

    def portable(self, dtype: torch.dtype) -> tuple[nn.Module, Tensor, list[str]]:
        """Return for export the input encoding (none), random example images, and the input's name."""
        noise = torch.rand(EXAMPLE_ROWS, *self.shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
        name = f"images of shape {self.shape} (channels, height, width), with pixels as in training"
        return nn.Identity(), noise * self.pixels["largest"], [name]


def _check(examples: Examples, pixels: dict[str, Any]) -> None:
    """Refuse images whose shape or scale is not that of the training images."""
    images, source = examples.x, examples.table.source
    if list(images.shape[1:]) != pixels["shape"]:
        raise DataError(
            f"{source} has images of shape {list(images.shape[1:])} (channels, height, width), "
            f"and the training images have {pixels['shape']}."
        )
    largest, trained = max(float(images.max()), -float(images.min())), pixels["largest"]
    if largest and max(largest, trained) > RANGE_MISMATCH * min(largest, trained):
        raise DataError(
            f"{source} has pixels up to {largest:.3g}, and the training images up to {trained:.3g}. "
            "Bring them to the same scale."
        )
