"""Gaussian noise as a function of a seed, a time, a row and a channel.

Each number is a hash of those four, so it does not depend on the other rows, the threads or the order in
which numbers are drawn. The hash is the output function of SplitMix64 (Steele, Lea and Flood, 2014).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.ode.schedule import values_of

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 2**15
"""So many numbers are hashed at a time, which then stay within a core's cache."""

INCREMENT, SPACE_TIME_AREA, LEVY_AREA = range(3)
"""The independent streams of one seed."""


def new_seed() -> int:
    """A seed from torch's generator, so that `torch.manual_seed` decides it."""
    seed = torch.randint(2**62, (), device="cpu")
    if internals.is_mapped(seed):
        raise UsageError(
            'vmap cannot give each entry its own noise. Make them rows, or use randomness="same".'
        )
    return values_of(seed)


def _mix(x: np.ndarray) -> np.ndarray:
    """Scramble unsigned 64-bit integers in place."""
    x ^= x >> 30
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> 27
    x *= np.uint64(0x94D049BB133111EB)
    return x


def keys(seed: int, stream: int, *labels: np.ndarray) -> np.ndarray:
    """A key for each entry of the labels, which are arrays of one shape, of float64 times or of int64."""
    key = _mix(np.array([int(seed) % 2**64], np.uint64) + _GOLDEN_RATIO) + np.uint64(stream)
    for label in labels:
        key = _mix(_mix(key) ^ _mix(np.ascontiguousarray(label).view(np.uint64) + _GOLDEN_RATIO))
    return key


def standard_normal(keys: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Independent standard normal numbers [len(keys), *shape], on the CPU.

    Args:
        keys: [count], or [count, rows] if each row has its own.
        shape: Of one sample, with the rows along its first axis.
        dtype: float32 or float64. Both give the same numbers, up to rounding.
    """
    rows, channels = shape[0] if shape else 1, math.prod(shape[1:])
    counters = (np.arange(rows, dtype=np.uint64)[:, None] << 32) + np.arange(channels, dtype=np.uint64)
    counters *= _GOLDEN_RATIO
    # NumPy asks for huge pages, and faults on small ones would take as long as the hash.
    uniform = np.empty((len(keys), rows, channels), np.float32 if dtype == torch.float32 else np.float64)
    block = max(_BLOCK // max(counters.size, 1), 1)
    scale = 2.0**-63 * (1 - torch.finfo(dtype).eps)  # to just within (-1, 1)
    for first in range(0, len(keys), block):
        own = keys[first : first + block]
        bits = _mix(own.reshape(len(own), -1, 1) + counters)
        uniform[first : first + block] = bits.view(np.int64)
        uniform[first : first + block] *= scale
    return torch.from_numpy(uniform).erfinv_().mul_(math.sqrt(2)).view(len(keys), *shape)


def levy_area(increment: Tensor, space_time: Tensor, h: Tensor, noise: Tensor, kind: str) -> Tensor:
    """An approximation [..., m, m] of the Lévy area with its mean and variance (Foster, 2020).

    Args:
        increment: [..., m], that of the Brownian motion over an interval.
        space_time: [..., m], its space-time Lévy area: the mean of its distance from the straight line.
        h: [..., 1], the interval's length.
        noise: [..., m, m], standard normal.
        kind: "foster" matches the variance given the space-time area, and "davie" only the overall one.
    """
    mean = space_time[..., None] * increment[..., None, :]
    h, squares = h[..., None], space_time.square()
    variance = h * h / 12
    if kind == "foster":
        variance = h * h / 20 + h / 5 * (squares[..., None] + squares[..., None, :])
    return mean - mean.mT + (variance / 2).sqrt() * (noise - noise.mT)
