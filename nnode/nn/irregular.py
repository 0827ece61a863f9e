"""Batches of irregular sequences: values x [batch, length, channels] at times t [batch, length].

A missing value is NaN in x. A sequence that is shorter than the batch is padded at its end with NaN in t.
"""

import torch
from torch import Tensor

from nnode.errors import ModelError


def checked_times(x: Tensor, t: Tensor | None, channels: int) -> Tensor:
    """Return the time since each sequence's first sample, [batch, length], in the dtype of x.

    `t` is [batch, length], [length], or None for 0, 1, 2, ... Raise `ModelError` if it does not fit x, or if
    x has another number of `channels`.
    """
    if x.ndim != 3 or x.shape[2] != channels or not x.shape[1] or not x.is_floating_point():
        raise ModelError(
            f"x must be real numbers [batch, length, {channels}], not {x.dtype} {list(x.shape)}."
        )
    t = torch.arange(x.shape[1], device=x.device) if t is None else t
    if t.shape not in (x.shape[:2], x.shape[1:2]):
        raise ModelError(f"t must be {list(x.shape[:2])} or [{x.shape[1]}], not {list(t.shape)}.")
    # The subtraction comes before the cast, so that timestamps keep their digits.
    elapsed = (t - t[..., :1]).to(x).expand(x.shape[:2])
    if not torch.compiler.is_exporting():
        in_order = (elapsed.diff() >= 0) | elapsed[:, 1:].isnan()
        if not in_order.all() or elapsed[:, 0].isnan().any() or elapsed.isinf().any():
            raise ModelError("Each sequence's times must be finite and never fall. Pad its end with NaN.")
    return elapsed


def gaps(t: Tensor) -> Tensor:
    """Return each sample's time since the one before, [batch, length]: 0 at the first and in padding."""
    return torch.cat([torch.zeros_like(t[:, :1]), (t[:, 1:] - t[:, :-1]).nan_to_num(0)], 1)


def interpolated(x: Tensor, t: Tensor) -> Tensor:
    """Return x with its missing values and its padding filled in, each channel linearly in time.

    Before a channel's first value and after its last, that value is held. A channel with no value is 0.
    """
    times = t.nan_to_num(0)[..., None].expand(x.shape)
    known = ~(x.isnan() | t.isnan()[..., None])
    # `order` lists the positions of each channel's known samples first, and `count` says how many of them lie
    # at or before each sample. Together they give its known neighbours, in operations that ONNX has too.
    length = x.shape[1]
    positions = torch.arange(length, device=x.device)[:, None]
    order = torch.where(known, positions, positions + length).argsort(1)
    count = known.long().cumsum(1)
    before = order.gather(1, (count - 1).clamp(min=0))
    after = order.gather(1, torch.minimum(count - known.long(), count[:, -1:] - 1).clamp(min=0))
    values, start = torch.where(known, x, 0), times.gather(1, before)
    span = times.gather(1, after) - start
    share = torch.where(span > 0, times - start, 0) / torch.where(span > 0, span, 1)
    first = values.gather(1, before)
    return first + share * (values.gather(1, after) - first)
