"""Finding out whether a user's field can take one time for each row."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nnode.nn.fields import TimeInput, column_shape
from nnode.ode.ambient import Ambient

_found: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()


def needs_scalar_time(field: nn.Module, x: Tensor, span: tuple[float, float]) -> bool:
    """Whether field(t, x) works with one number t, and fails or answers otherwise with a column of them."""
    if isinstance(field, TimeInput):
        return False
    known = _found.setdefault(field, {})
    # Tracing for export has no numbers to try.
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
            except Exception:  # The solve meets a true fault again, and reports it.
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
