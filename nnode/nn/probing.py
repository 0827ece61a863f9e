"""Finding out whether a user's field can take one time for each row."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nnode.nn.fields import TimeInput, column_shape
from nnode.ode.ambient import Ambient

_cache: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()
"""Each field's answers, by whether the batch had several rows."""


def needs_scalar_time(field: nn.Module, x: Tensor, span: tuple[float, float]) -> bool:
    """Return whether field(t, x) needs t as one number, and fails or is wrong with one for each row.

    The field is tried on x [batch, ...] at times within `span`, and the answer is cached.
    """
    if isinstance(field, TimeInput):
        return False
    known = _cache.setdefault(field, {})
    # While tracing for export, tensors have no values to compare.
    if torch.compiler.is_exporting():
        return any(known.values())
    # A column of one row passes for a number, and so says nothing about longer ones.
    several = len(x) > 1
    if several not in known:
        known[several] = bool(len(x)) and _probe(field, x.detach(), span)
    return known[several]


def _probe(field: nn.Module, x: Tensor, span: tuple[float, float]) -> bool:
    """Return whether the field's answer for a column of times differs from that for each time alone."""

    def evaluate(t: Tensor) -> Tensor | None:
        with Ambient(x.device).restored(field.buffers()):
            try:
                result = field(t.clone(), x.clone())
            except Exception:  # If the field is faulty, the solve itself will raise the same error.
                return None
        return result if isinstance(result, Tensor) and result.shape == x.shape else None

    # Inner times, since a periodic field may be the same at both ends.
    times = span[0] + (span[1] - span[0]) * torch.linspace(0.13, 0.71, len(x)).to(x)
    by_row = evaluate(times.reshape(column_shape(x)))
    for row in (0, -1):
        shared = evaluate(times[row])
        if shared is not None and (by_row is None or not shared[row].allclose(by_row[row], 1e-4, 1e-7)):
            return True
    return False
