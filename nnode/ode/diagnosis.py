"""The errors of computation: what each gradient method and tolerance costs, and how wrong it is."""

import copy
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from nnode.compiler.internals import DispatchMode, convert_module, tree_leaves, tree_map_only
from nnode.errors import NnodeError, UsageError
from nnode.ode.imposed import Imposed, imposing
from nnode.ode.integrator import GRADIENTS
from nnode.ode.problem import choice
from nnode.ode.solving import solve
from nnode.ode.stats import tally

REFERENCE_TOLERANCE = 1e-10
_COLUMNS = "gradient tolerance executor solution_error gradient_error evaluations backward_evaluations"
_COLUMNS += " seconds megabytes refusal"


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64)) if _is_smooth(x) else x


def _is_smooth(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    """Padding, which is NaN, counts as zero."""
    return torch.cat([x.flatten().masked_fill(x.flatten().isnan(), 0) for x in tensors])


def _distance(found: Tensor, reference: Tensor) -> float:
    return float((found.to(reference) - reference).norm() / reference.norm().clamp(min=1e-300))


class _Allocations(DispatchMode):
    """The most bytes that tensors made within the block hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def _change(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result


def _storages(tree: Any) -> set[Any]:
    return {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor) and not x.is_sparse}


class _Subject:
    """A copy of the model and the batch, so that the user's keep their gradients and running statistics."""

    def __init__(self, model: Any, batch: Any, t: Any, loss: Any, wide: bool) -> None:
        def prepared(x: Tensor) -> Tensor:
            return _widened(x.detach()) if wide else x.detach()

        # A module's plain tensor attributes may hang on a graph, which cannot be copied.
        modules = model.modules() if isinstance(model, nn.Module) else ()
        copies = {
            id(x): prepared(x).clone() for m in modules for x in vars(m).values() if isinstance(x, Tensor)
        }
        self.model, self.t, self.loss = copy.deepcopy(model, copies), t, loss
        self.batch, self.wanted = tree_map_only(Tensor, prepared, batch), []
        if isinstance(model, nn.Module):
            convert_module(self.model, _widened if wide else lambda x: x)
            self.wanted = [x for x in self.model.parameters() if x.requires_grad]
        self.wanted = self.wanted or [x.requires_grad_() for x in tree_leaves(self.batch) if _is_smooth(x)]

    def run(self) -> tuple[Tensor, Tensor]:
        """The output and the gradient, each as a vector."""
        with torch.random.fork_rng(), torch.enable_grad():
            output = (
                self.model(*self.batch) if self.t is None else solve(self.model, self.batch[0], self.t).ys
            )
            values = _flat([x for x in tree_leaves(output) if _is_smooth(x)])
            loss = self.loss(output) if self.loss else values.abs().square().mean()
            return values.detach(), _flat(torch.autograd.grad(loss, self.wanted, materialize_grads=True))

    def seconds(self) -> float:
        samples: list[float] = []
        while sum(samples) < 0.1:
            start = time.perf_counter()
            self.run()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)

    def peak_bytes(self) -> int:
        with _Allocations() as allocations, tally() as counts:
            self.run()
        return allocations.peak + counts.scratch_bytes

    def row(self, reference: tuple[Tensor, Tensor]) -> list[Any]:
        with tally() as counts:
            errors = map(_distance, self.run(), reference, strict=True)
        costs = counts.evaluations, counts.backward_evaluations, self.seconds(), self.peak_bytes() / 1e6
        return ["+".join(sorted(counts.executors)), *errors, *costs, ""]


def diagnose(
    model: Callable[..., Any],
    *batch: Any,
    t: Any = None,
    loss: Callable[[Any], Tensor] | None = None,
    tolerances: Sequence[float] = (1e-2, 1e-4, 1e-6),
    gradients: Sequence[str] = GRADIENTS,
) -> Any:
    """A DataFrame with a row for the model as it is set, and one for each gradient method and tolerance.

    `model(*batch)` may solve in any way that nnode offers. With `t`, the model is a field and the batch is
    y0. The gradient is that of `loss(output)`, by default the mean square, for the model's parameters, or
    for the batch if it has none. Errors are relative, against a float64 solve at a tolerance of 1e-10.
    """
    import pandas as pd

    for gradient in gradients:
        choice("gradient method", gradient, GRADIENTS)
    with imposing(Imposed("checkpoint", REFERENCE_TOLERANCE)), tally() as counts:
        try:
            reference = _Subject(model, batch, t, loss, wide=True).run()
        except RuntimeError as error:
            if isinstance(error, NnodeError):
                raise
            raise UsageError(
                f"The model does not run in float64 ({error}). Give a module that holds all of its tensors."
            ) from error
    if not counts.solves:
        raise UsageError("The model makes no solve with nnode. For a bare field, give its times as t=.")
    subject, rows = _Subject(model, batch, t, loss, wide=False), []
    for imposed in (None, *(Imposed(*pair) for pair in product(gradients, tolerances))):
        labels = [imposed.gradient, imposed.tolerance] if imposed else ["as set", None]
        try:
            with imposing(imposed):
                rows.append(labels + subject.row(reference))
        except NnodeError as refusal:
            rows.append([*labels, "", *[None] * 6, str(refusal)])
    return pd.DataFrame(rows, columns=_COLUMNS.split())
