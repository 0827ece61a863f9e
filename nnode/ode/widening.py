"""Runs a stiff float32 problem in float64.

Its fast rates multiply the rounding of the state, and their gradients are differences of nearly equal
cotangents, so in float32 both can lose every digit. The fused executor simply compiles the field for float64.
On the torch executor, the field is called with each float32 tensor that it uses cast on the way into torch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnode.compiler import internals
from nnode.compiler.tracing.calls import METADATA, Call, are_equal, name_of
from nnode.ode.inspection import Inspection
from nnode.ode.problem import Problem

_Copies = dict[int, tuple[Tensor, Tensor]]
"""By the `id` of a float32 tensor: that tensor, and its copy in float64."""


def needs_float64(problem: Problem) -> bool:
    """Whether the method is implicit and the state is float32."""
    return problem.y0.dtype == torch.float32 and bool(problem.scheme.tableau.diagonal)


class _InFloat64(TorchFunctionMode):
    """Within the block, torch's functions get float64 wherever they would have got float32.

    `copies` has those that were made beforehand. The block adds its own.
    """

    def __init__(self, copies: _Copies) -> None:
        self.copies = dict(copies)

    def _widened(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.dtype == torch.float32:
            if id(item) not in self.copies:
                self.copies[id(item)] = item, item.double()
            return self.copies[id(item)][1]
        if type(item) in (tuple, list):
            return type(item)(map(self._widened, item))
        return torch.float64 if item is torch.float32 else item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in METADATA:
            return func(*args, **(kwargs or {}))
        keywords = {key: self._widened(item) for key, item in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*self._widened(args), **keywords)

    def write_back(self) -> None:
        """Pass on what was written into a copy, such as a counter or running statistics."""
        with internals.function_modes_disabled(), torch.no_grad():
            for original, copy in self.copies.values():
                if not (original.requires_grad or are_equal(original, narrow := copy.float())):
                    original.copy_(narrow)


def _in_float64(function: Callable[..., Tensor], copies: _Copies) -> Callable[..., Tensor]:
    def widened(*arguments: Tensor) -> Tensor:
        with _InFloat64(copies) as mode:
            result = function(*arguments).double()
        mode.write_back()
        return result

    return widened


def _as_float64(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) else x


def widened_for_torch(problem: Problem, inspection: Inspection) -> Problem | None:
    """The same problem in float64, or None if it needs none or its field cannot run so.

    TorchScript, and the backward pass of a custom autograd function, use their tensors out of the cast's
    reach. A trial call and its pullback show whether they mind.
    """
    term, settings = problem.term, problem.settings
    is_possible = problem.y0.device.type != "mps" and set(problem.packing.dtypes) == {torch.float32}
    if not (needs_float64(problem) and is_possible) or internals.func_transform_is_active():
        return None
    # All calls share one copy of each parameter, so that its gradient is also summed in float64.
    copies = {id(x): (x, x.double()) for x in inspection.parameters}
    wide = replace(
        problem,
        term=replace(
            term,
            field=_in_float64(term.field, copies),
            event=term.event and _in_float64(term.event, copies),
            paths=tuple(replace(path, coefficients=path.coefficients.double()) for path in term.paths),
        ),
        y0=problem.y0.double(),
        impulses=_as_float64(problem.impulses),
        settings=replace(
            settings, rtol=_as_float64(settings.rtol), atol=_as_float64(settings.atol), executor="torch"
        ),
    )
    try:
        with inspection.again(), torch.inference_mode(False):  # that enables gradients
            y, *others = (x.detach().clone() for x in wide.first_arguments())
            slope = Call(wide.term, [y.requires_grad_().clone(), *others], undoes=True).results[0]
            if slope.requires_grad:
                internals.pull_back([slope], [torch.ones_like(slope)], [y])
    except RuntimeError:
        return None
    return wide
