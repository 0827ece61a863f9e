"""One solve as the executors see it, and what they hand back."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError, not_one_of
from nnode.ode.packing import Packing
from nnode.ode.schedule import Schedule
from nnode.ode.stepping.controller import DERIVATIVE_SLACK
from nnode.ode.stepping.rows import Row
from nnode.ode.stepping.scheme import LAST_SLOPES, Scheme
from nnode.ode.terms import Term

ROW = np.dtype([(name, kind) for base in Row.__mro__[1::-1] for name, kind in base._fields_])  # type: ignore[attr-defined]
"""A `Row` as a NumPy record."""
MAX_STEPS = 100_000
EPSILON = {x: torch.finfo(x).eps for x in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}

_KINK_FACTOR = 0.3
"""Across a kink of the field, a step's solution has an error of order h² and its derivative one of order h.
So for such a field the derivative's tolerance is at least this times the square root of the solution's."""
_LOOSEST_DERIVATIVE = 0.05
_MAX_PHASE_CORRECTION = 0.5


def choice(name: str, value: Any, allowed: Collection[str]) -> None:
    """Raise a `UsageError` unless the value is one of those allowed."""
    if not isinstance(value, str) or value not in allowed:
        raise UsageError(not_one_of(value, f"a {name}", allowed))


class DerivativeTolerances(NamedTuple):
    """The error that a step's derivative may have."""

    rtol: float
    """Relative to its size."""
    atol: float
    """Relative to its largest size so far."""
    floor: float
    """The relative error that rounding or a kink of the field leaves in any case."""


@dataclass(slots=True)
class Settings:
    """See `Controller` for those that it shares."""

    rtol: float | Tensor
    atol: float | Tensor
    gradient: str = "checkpoint"
    executor: str = "auto"
    substeps: int = 1
    first_step: float = 0.0
    min_step: float = 0.0
    max_step: float = math.inf
    safety: float = 0.9
    max_growth: float = 10.0
    min_shrinkage: float = 0.2
    max_steps: int = MAX_STEPS
    checks_finiteness: bool = False
    flags_failures: bool = False
    perturbs: bool = False
    jumps_at_stops: bool = False
    norm: Callable[[Tensor], Tensor] | None = None
    """In place of the root mean square of the error, on the torch executor."""
    observer: Callable[[str, Any], None] | None = None
    """Called with "step", "accept_step" or "reject_step", and the torch executor."""
    unrolls: bool = False
    """Whether the states that the observer sees must be part of autograd's graph."""

    def check_tolerances(self) -> None:
        """Raise a `UsageError` if no adaptive step could meet them."""
        if type(self.rtol) is type(self.atol) is float and self.rtol == self.atol == 0:
            raise UsageError("rtol and atol cannot both be 0.")

    def least_tolerances(self) -> tuple[float, float]:
        """rtol and atol as numbers."""
        rtol, atol = (x if isinstance(x, float) else float(x.min()) for x in (self.rtol, self.atol))
        return rtol, atol

    def derivative_tolerances(self, dtype: torch.dtype, smooth: bool) -> DerivativeTolerances:
        """Those that follow from rtol and atol. `smooth` says if the field has two continuous derivatives."""
        rtol, atol = self.least_tolerances()
        atol = min(atol, 100 * rtol) if rtol else atol  # a larger one comes from the state's units
        floor = max(
            DERIVATIVE_SLACK * EPSILON[dtype], 0.0 if smooth else _KINK_FACTOR * math.sqrt(rtol + atol)
        )
        tolerances = max(DERIVATIVE_SLACK * rtol, floor), DERIVATIVE_SLACK * atol, floor
        return DerivativeTolerances(*[min(x, _LOOSEST_DERIVATIVE) for x in tolerances])

    def rest_motion(self) -> float:
        """The tolerances by which a step may move a row that rests: ten, but no more than 1% of its state."""
        return 0.01 / max(self.least_tolerances()[0], 0.001)

    def phase_limit(self) -> float:
        """The largest relative change by which the reverse sweep may restore a stiff step's phase."""
        return min(1000 * sum(self.least_tolerances()), _MAX_PHASE_CORRECTION)


@dataclass(slots=True)
class Problem:
    term: Term
    y0: Tensor
    """Packed."""
    packing: Packing
    schedule: Schedule
    scheme: Scheme
    settings: Settings
    impulses: Tensor | None = None
    """[stops, rows, features]: the state's jump at each stop. That of the first is in y0 already."""
    independent: bool = False
    """Whether the caller says that rows may take their own steps."""
    output_orders: int = 1
    """With 3, each output comes with its first and second derivative by time, along a new second axis."""

    def needs_own_steps(self) -> bool:
        """Whether the rows could not share their steps."""
        return self.packing.rows > 1 and (
            self.schedule.ragged or bool(self.term.event and self.term.time_shape)
        )

    def inputs(self) -> list[Tensor]:
        """The tensors beside the field's own that the solution has a gradient for."""
        impulses = [] if self.impulses is None else [self.impulses]
        return [self.y0, *impulses, *(path.coefficients for path in self.term.paths)]

    def output_shape(self) -> tuple[int, ...]:
        orders = (self.output_orders,) if self.output_orders > 1 else ()
        return self.schedule.outputs.shape[1], *orders, *self.y0.shape

    def first_arguments(self) -> list[Tensor]:
        """Those of the term's first call, each a new tensor object."""
        term, y0, start = self.term, self.y0, self.schedule.outputs[:, 0]
        time = (
            start + EPSILON[term.time_dtype] * np.maximum(abs(start), 1e-30)
            if self.settings.perturbs
            else start
        )
        # A view that is made without gradients would claim to have a graph.
        arguments = [y0.view(y0.shape) if torch.is_grad_enabled() else y0.detach()]
        arguments.append(term.time(self.schedule.direction * time, y0.device))
        arguments += [path.coefficients[0, 0] for path in term.paths]
        return (
            [*arguments, term.time(self.schedule.direction * start, y0.device)] if term.event else arguments
        )

    def controller_fields(self, sample_times: np.ndarray | None) -> dict[str, Any]:
        """The fields of a `Controller` that follow from the problem, with arrays for its pointers.

        `sample_times` is [1 or rows, count], or None if the field does not read t.
        """
        tableau, schedule, settings = self.scheme.tableau, self.schedule, self.settings
        fields = {
            "stages": self.scheme.stages,
            "order": tableau.order,
            "adaptive": tableau.adaptive,
            "implicit": bool(tableau.diagonal),
            "reuses_last_stage": tableau.reuses_last_stage,
            "detects_stiffness": bool(self.scheme.combinations[LAST_SLOPES]),
            "fractions": self.scheme.fractions,
            "residual_power": self.scheme.residual_power,
            "direction": schedule.direction,
            "max_steps": settings.max_steps if tableau.adaptive or self.term.event else 2**62,
            "has_event": self.term.event is not None,
            "inner_event_stage": self.scheme.middle_stage if self.term.event and tableau.adaptive else 0,
            "needs_stage_times": True,
            "stop_margin": EPSILON[self.term.time_dtype] if tableau.adaptive or settings.perturbs else 0.0,
            "epsilon": EPSILON[self.y0.dtype],
            "conserves_phase": bool(tableau.diagonal)
            and sample_times is None
            and self._has_constant_inputs(),
        }
        tables = [("stop", "stops", schedule.stops), ("output", "outputs", schedule.outputs)]
        if sample_times is not None and tableau.adaptive:
            tables.append(("sample", "sample_times", sample_times))
            fields["rest_motion"] = settings.rest_motion()
        for prefix, name, times in tables:
            fields |= {
                name: times,
                f"{prefix}_count": times.shape[1],
                f"{prefix}_stride": times.shape[1] * (len(times) > 1),
            }
        return fields | {name: getattr(settings, name) for name in _CONTROLLER_SETTINGS}

    def _has_constant_inputs(self) -> bool:
        return all(path.coefficients.shape[1] == 1 for path in self.term.paths)


_CONTROLLER_SETTINGS = """substeps first_step min_step max_step safety max_growth min_shrinkage
    checks_finiteness flags_failures perturbs jumps_at_stops""".split()


@dataclass(slots=True)
class Outcome:
    ys: Tensor
    """Packed, and NaN where a row gave no output."""
    final: Tensor
    """The last state of each row."""
    rows: np.ndarray
    """The controller's records: one for each row, or one for all."""
    status: int
    """The worst of the rows'."""
    unrounded_final: Tensor | None = None
    """`final` in float64 and without a graph, if a float32 problem was computed in that."""
