"""What a trace says about a call, without any tensor's values.

A tensor is recorded as a window into a storage. That is how torch itself knows views, so writes through any
alias need no rules of their own.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Window(NamedTuple):
    """A tensor that depends on the arguments."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    has_gradient: bool


class Captured(NamedTuple):
    """A tensor that does not. It is `views` applied in turn to the captured tensor at `position`."""

    position: int
    views: tuple[tuple[Any, Any, Any, int], ...]
    """(op, its other arguments, its keywords, which of its results)"""
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool


class Number(NamedTuple):
    """A Python float, by its position among the trace's numbers."""

    position: int
    kind: type = float
    """Keeps it from comparing equal to a list of one integer."""


class Indices(NamedTuple):
    """A captured tensor of integers or booleans, by value."""

    data: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        """The tensor itself."""
        data = torch.from_numpy(np.frombuffer(self.data, np.uint8).copy())
        return (
            data.view(self.dtype).view(self.shape) if self.data else torch.empty(self.shape, dtype=self.dtype)
        )


class Step(NamedTuple):
    """One op. Lists among its arguments are tuples here."""

    op: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[Window | None, ...]
    value: Any
    """What it returned to Python, if that was no tensor."""


class Signature(NamedTuple):
    """All that a program depends on. It holds no tensor."""

    arguments: tuple[Window, ...]
    steps: tuple[Step, ...]
    results: tuple[Window | Captured, ...]
    storage_sizes: tuple[int, ...]
    captured: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    number_count: int


def without_batch_size(item: Any, rows: int) -> Any:
    """A signature, or part of one, with each multiple of `rows` replaced by a pair that holds the factor."""
    if isinstance(item, tuple):
        return tuple([without_batch_size(each, rows) for each in item])
    return ("rows", item // rows) if type(item) is int and item % rows == 0 else item
