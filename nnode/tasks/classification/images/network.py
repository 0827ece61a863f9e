"""Convolutional ResNets and ODE-Nets, and the affine warp that augments their training images."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.nn.activations import Activation
from nnode.nn.families import build_block, lifted

LARGEST_STATE_SIDE = 8
"""Images are downsampled to this size before the residual blocks, where nearly all the work is."""
GROUPS = 8
"""The groups of a group normalisation, if that divides the channels."""
WINDOW = (3, 3)
"""The kernel size of the convolutions in the vector field."""


def _normalised(channels: int, activation: Any) -> list[nn.Module]:
    """Return a group normalisation of this many channels, and the activation that follows it."""
    # BatchNorm would make an image's flow depend on the others in its batch.
    return [nn.GroupNorm(math.gcd(channels, GROUPS), channels), Activation(activation)]


def _field(model: Any, activations: list[Any], inputs: int, outputs: int) -> nn.Module:
    """Return a convolutional vector field from `inputs` to `outputs` channels, of the same image size."""
    sizes = [*[model.width] * len(activations), outputs]
    layers: list[nn.Module] = [nn.Conv2d(inputs, sizes[0], WINDOW, padding=1)]
    for activation, size in zip(activations, sizes[1:], strict=True):
        layers += [*_normalised(model.width, activation), nn.Conv2d(model.width, size, WINDOW, padding=1)]
    return nn.Sequential(*layers)


def convolutional(model: Any, shape: Sequence[int], outputs: int) -> nn.Sequential:
    """Build strided convolutions, then the ResNet or ODE block of `model`, then a linear readout.

    `shape` is an image's `[channels, height, width]`, and `model.width` the number of channels of the state.
    """
    channels, *sides = shape
    listed = isinstance(model.activation, list)
    activations = model.activation if listed else [model.activation] * (model.affine_maps - 1)
    activation = (model.activation or ["identity"])[0] if listed else model.activation
    lift: list[nn.Module] = []
    while not lift or max(sides) > LARGEST_STATE_SIDE:
        stride = 2 if max(sides) > LARGEST_STATE_SIDE else 1
        size = 5 if stride == 2 and not lift else 3
        lift += [nn.Conv2d(channels, model.width, size, stride, size // 2)]
        lift += _normalised(model.width, activation)
        channels, sides = model.width, [-(-side // stride) for side in sides]
    pool = [min(side, 2) for side in sides]
    cells = math.prod(-(-side // 2) for side in sides)
    readout = [
        *_normalised(channels, activation),
        nn.AvgPool2d((pool[0], pool[1]), ceil_mode=True),
        nn.Flatten(),
        nn.Linear(channels * cells, outputs),
    ]
    flow = build_block(model, channels, partial(_field, model, activations), WINDOW)
    return lifted(nn.Sequential(*lift), flow, nn.Sequential(*readout), model.output_activation)


def warp(images: Tensor, offsets: Tensor) -> Tensor:
    """Warp `[rows, channels, height, width]` by the affine maps identity + `offsets`, `[rows, 2, 3]`.

    Coordinates run from −1 to 1 across an image.
    """
    maps = torch.eye(2, 3, dtype=images.dtype, device=images.device) + offsets.to(images)
    grid = F.affine_grid(maps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
