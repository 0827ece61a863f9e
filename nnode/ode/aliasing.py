"""Tells whether a field may have a fast term that the solution does not show, since its amplitude is zero.

Steps that suit the solution can span whole periods or pulses of such a term, and the gradient by the
amplitude is an integral of it. The reverse sweep is then cautious, which takes several times as long: see
`Controller.first_substep`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnode.compiler.tracing.calls import Call, Slot, name_of
from nnode.compiler.transfer import on_host

_PERIODIC = {"sin", "sin_", "cos", "cos_", "tan", "sinc", "polar", "fmod", "remainder", "__mod__", "frac"}
_SUMS = {"add", "sub", "__radd__", "__rsub__"}
_LAYERS = {"linear", "conv1d", "conv2d", "conv3d"}
_FAINT = 1e-4
"""An amplitude below this may leave no mark on the steps."""
_FEW_CONSTANTS = 8
"""A tensor up to this size may hold separate constants, of which any can be an amplitude."""


def _offsets(call: Call) -> set[int]:
    """The ids of the tensors that the call uses as a bias or as a term of a sum. Those scale nothing."""
    slots: list[Any] = []
    for func, arguments, keywords, *_ in call.records:
        name = name_of(func)
        slots += arguments if name in _SUMS else arguments[2:3] if name in _LAYERS else ()
        slots += [value for key, value in keywords if key == "bias"]
    return {id(call.tensors[slot.index]) for slot in slots if type(slot) is Slot}


def has_hidden_term(call: Call, parameters: Sequence[Tensor], reads_time: bool) -> bool:
    """Whether the field reads t or uses a periodic function, and a parameter is a faint amplitude."""
    if not (reads_time or any(name_of(record[0]) in _PERIODIC for record in call.records)):
        return False
    offsets = _offsets(call)
    dense = [x for x in parameters if id(x) not in offsets and x.numel() and x.layout == torch.strided]
    # Two numbers of a large tensor mostly show that it is not faint, and cost less than its maximum.
    samples = [x.detach() if x.numel() <= _FEW_CONSTANTS else x.detach().reshape(-1)[:2] for x in dense]
    for x, sample in zip(dense, on_host(samples), strict=True):
        is_faint = [abs(number) < _FAINT for number in sample.reshape(-1).tolist()]
        if (
            any(is_faint)
            if x.numel() <= _FEW_CONSTANTS
            else all(is_faint) and x.detach().abs().max() < _FAINT
        ):
            return True
    return False
