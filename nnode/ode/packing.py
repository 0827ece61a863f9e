"""The user's state, which may be a tuple, complex or in half precision, as one real tensor."""

from collections.abc import Callable
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError

State = Tensor | tuple[Tensor, ...]
_NATIVE = (torch.float32, torch.float64)


def members(state: Any) -> tuple[Tensor, ...]:
    """The tensors of a state, which is one of them or a tuple."""
    return tuple(state) if isinstance(state, tuple | list) else (state,)


def _kind(x: Tensor) -> tuple[torch.Size, torch.dtype]:
    """The shape and the dtype. While a call is recorded, reading each would take as long as an op."""
    with internals.function_modes_disabled():
        return x.shape, x.dtype


def _conformed(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """x in this shape and dtype. Every call of the field runs this, so it skips ops that do nothing."""
    given_shape, given_dtype = _kind(x)
    x = x if given_shape == shape else x.reshape(shape)
    return x if given_dtype == dtype else x.to(dtype)


def _fitted(slope: Any, like: Tensor, in_tuple: bool = False) -> Tensor:
    """What the field returned, in the shape of its state or, in a tuple, with as many numbers."""
    if type(slope) is Tensor and _kind(slope) == _kind(like):
        return slope
    if not isinstance(slope, Tensor):
        if not isinstance(slope, int | float | complex):
            raise UsageError(f"The field must return a tensor like its state, not {type(slope).__name__}.")
        slope = torch.full_like(like, slope)
    if slope.is_complex() and not like.is_complex():
        raise UsageError("The field returns complex numbers, so y0 must be complex too.")
    if in_tuple and slope.numel() == like.numel():  # torchdiffeq flattens the members of a tuple
        return slope
    try:
        return slope.expand(like.shape) if slope.ndim <= like.ndim else slope.view(like.shape)
    except RuntimeError:
        shapes = f"{list(like.shape)}, not {list(slope.shape)}"
        raise UsageError(f"The field must return the shape of its state, {shapes}.") from None


class Packing:
    """A float32 or float64 tensor stays as it is. Any other state becomes a matrix [rows, features].

    The rows are the first axis. Members whose first axes differ share one row.
    """

    def __init__(self, is_tuple: bool, *parts: tuple[torch.Size, torch.dtype]) -> None:
        self.is_tuple = is_tuple
        self.plain = not is_tuple and parts[0][1] in _NATIVE
        self.shapes = [shape for shape, _ in parts]
        self.dtypes = [dtype for _, dtype in parts]
        self.given_dtype = reduce(torch.promote_types, self.dtypes).to_real()
        self.dtype = self.given_dtype if self.given_dtype in _NATIVE else torch.float32
        lengths = [shape[0] if shape else 1 for shape in self.shapes]
        self.aligned = len(set(lengths)) == 1
        self.rows = lengths[0] if self.aligned else 1
        sizes = [shape.numel() * (1 + dtype.is_complex) for shape, dtype in parts]
        self.widths = [size // max(self.rows, 1) for size in sizes]
        runs = zip(lengths, sizes, strict=True)
        self.groups = tuple((n // self.rows, size // n) for n, size in runs if size)
        """(count, width) of the runs in a row. The error is that of the worst run."""
        self.parts_of_a_number = [1 + dtype.is_complex for shape, dtype in parts if shape.numel()]
        """For each group, 2 if it is complex and else 1."""

    def pack(self, state: Any) -> Tensor:
        """The state as one real tensor."""
        if self.plain:
            return state if state.dtype == self.dtype else state.to(self.dtype)
        flat = []
        for part, dtype, width in zip(members(state), self.dtypes, self.widths, strict=True):
            real = torch.view_as_real(part.to(dtype).resolve_conj()) if dtype.is_complex else part
            flat.append(_conformed(real, (self.rows, width), self.dtype))
        return torch.cat(flat, 1)

    def unpack(self, packed: Tensor) -> Any:
        """The inverse of `pack`. Leading axes, such as time, are kept."""
        if self.plain:
            return packed
        parts, edges, leading = [], pairwise(accumulate(self.widths, initial=0)), _kind(packed)[0][:-2]
        for (low, high), shape, dtype in zip(edges, self.shapes, self.dtypes, strict=True):
            part = (
                packed.select(-1, low)
                if shape == (self.rows,) and high == low + 1
                else packed.narrow(-1, low, high - low)
            )
            part = torch.complex(part[..., ::2], part[..., 1::2]) if dtype.is_complex else part
            parts.append(_conformed(part, leading + shape, dtype))
        return tuple(parts) if self.is_tuple else parts[0]

    def field(self, f: Callable[..., Any]) -> Callable[..., Tensor]:
        """f on packed states."""

        def plain(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
            slope = f(t, y, *inputs)
            if type(slope) is Tensor and _kind(slope) == kind:
                return slope
            return _fitted(slope, y).to(self.dtype)

        def packed(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
            state = self.unpack(y)
            slopes = members(f(t, state, *inputs))
            if len(slopes) != len(self.shapes):
                raise UsageError(
                    f"The field returned {len(slopes)} tensors for a state of {len(self.shapes)}."
                )
            return self.pack(
                [_fitted(*pair, self.is_tuple) for pair in zip(slopes, members(state), strict=True)]
            )

        kind = self.shapes[0], self.dtype
        return plain if self.plain else packed

    def tolerance(self, name: str, value: Any, y: Tensor) -> float | Tensor:
        """A number, or a tensor like the packed state y."""
        if isinstance(value, str):
            raise UsageError(f"{name} must be a number, not the text {value!r}.")
        if isinstance(value, (float, int)):
            if not value >= 0:
                raise UsageError(f"{name} must not be negative, but is {value}.")
            return float(value)
        each = isinstance(value, tuple | list) or (isinstance(value, Tensor) and value.ndim == 1)
        values = list(value) if self.is_tuple and each else [value] * len(self.shapes)
        if len(values) != len(self.shapes):
            raise UsageError(f"{name} must be one number, or one for each of the {len(self.shapes)} states.")
        parts = []
        for part, shape, dtype in zip(values, self.shapes, self.dtypes, strict=True):
            part = torch.as_tensor(part, dtype=y.dtype, device=y.device).detach()
            if not (part >= 0).all():
                raise UsageError(f"{name} must not be negative.")
            try:
                part = part.expand(shape)
            except RuntimeError:
                raise UsageError(f"{name} of shape {list(part.shape)} does not fit the state.") from None
            parts.append(part.reshape(self.rows, -1).repeat_interleave(1 + dtype.is_complex, 1))
        return torch.cat(parts, 1).view(y.shape)


_packing = lru_cache(256)(Packing)


def packing_of(y0: Any) -> Packing:
    """The packing for states like y0. Integers become the default dtype."""
    if type(y0) is Tensor and y0.dtype in _NATIVE:
        return _packing(False, (y0.shape, y0.dtype))
    parts = members(y0)
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise UsageError(f"y0 must be a tensor or a tuple of tensors, not {type(y0).__name__}.")
    dtypes = [
        x.dtype if x.is_floating_point() or x.is_complex() else torch.get_default_dtype() for x in parts
    ]
    return _packing(not isinstance(y0, Tensor), *zip([x.shape for x in parts], dtypes, strict=True))
