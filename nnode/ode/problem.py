"""One solve as the executors see it, and what they hand back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode.clock import Clock
from nnode.ode.control import Control
from nnode.ode.packing import Packing
from nnode.ode.schedule import Schedule
from nnode.ode.scheme import SPREAD, Scheme
from nnode.ode.signals import Forcing

CLOCK = np.dtype(Clock)
MAX_STEPS = 100_000


def choice(name: str, value: Any, allowed: Any) -> None:
    if not isinstance(value, str) or value not in allowed:
        close = get_close_matches(str(value).lower(), list(allowed), 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(allowed)}."
        raise UsageError(f"{value!r} is not a {name}. {hint}")


@dataclass(slots=True)
class Settings:
    rtol: float | Tensor
    atol: float | Tensor
    gradient: str = "checkpoint"
    executor: str = "auto"
    substeps: int = 1
    first_step: float = 0.0
    min_step: float = 0.0
    max_step: float = math.inf
    safety: float = 0.9
    growth: float = 10.0
    shrinkage: float = 0.2
    max_steps: int = MAX_STEPS
    checked: bool = False
    persists: bool = False
    perturbed: bool = False
    jumps: bool = False
    """Whether the slope may jump at a stop."""
    norm: Callable[[Tensor], Tensor] | None = None
    observer: Callable[[str, Any], None] | None = None
    """Called with "step", "accept_step" or "reject_step", and the torch executor."""


@dataclass(slots=True)
class Problem:
    f: Callable[..., Any]
    """The user's field. `field` is the same on packed states."""
    field: Callable[..., Tensor]
    y0: Tensor
    packing: Packing
    schedule: Schedule
    scheme: Scheme
    settings: Settings
    forcing: Forcing
    time_dtype: torch.dtype
    time_shape: tuple[int, ...] = ()
    """Of the t that the field gets."""
    independent: bool = False
    """Whether the caller says that rows may take their own steps."""
    event: Callable[[Tensor, Tensor], Tensor] | None = None
    """Gives one level for each row, or one for all, which is positive before the event."""

    autonomous: bool = False
    """Whether the field is known not to depend on t."""

    def needs_own_steps(self) -> bool:
        """Whether the rows could not share one clock."""
        return self.packing.rows > 1 and (self.schedule.ragged or bool(self.event and self.time_shape))

    def time(self, times: np.ndarray) -> Tensor:
        """One time, or one for each row, as the field gets it."""
        if len(times) == 1:
            return torch.full(self.time_shape, times[0], dtype=self.time_dtype, device=self.y0.device)
        return torch.tensor(times, dtype=self.time_dtype, device=self.y0.device).view(self.time_shape)

    def first_state(self) -> Tensor:
        """y0 as a new tensor object. A view made without gradients would claim to have a graph."""
        return self.y0.view(self.y0.shape) if torch.is_grad_enabled() else self.y0.detach()

    def arguments(self) -> tuple[Tensor, ...]:
        """Those of the field's first call, each a new tensor object."""
        start = self.schedule.outputs[:, 0]
        if self.settings.perturbed:
            start = start + _EPSILON[self.time_dtype] * np.maximum(abs(start), 1e-30)
        t = self.time(self.schedule.sign * start)
        y, levels = self.first_state(), self.forcing.levels
        return (t, y) if levels is None else (t, y, levels[0])

    def phase_slack(self) -> float:
        if not (self.autonomous and self.scheme.tableau.diagonal and self.forcing.slopes is None):
            return 0.0
        return min(1000 * float(torch.as_tensor(self.settings.rtol + self.settings.atol).min()), 0.01)

    def control(self) -> Control:
        """The controller, still without clocks. It points into this problem's arrays."""
        tableau, schedule, settings = self.scheme.tableau, self.schedule, self.settings
        stops, outputs = schedule.stops, schedule.outputs
        rtol, atol = (x if type(x) is float else float(x.min()) for x in (settings.rtol, settings.atol))  # type: ignore[union-attr]
        return Control(
            stages=self.scheme.stages,
            order=tableau.order,
            adaptive=tableau.adaptive,
            implicit=bool(tableau.diagonal),
            reuses=tableau.reuses_last_stage,
            senses_stiffness=bool(self.scheme.terms[SPREAD]),
            fractions=self.scheme.addresses[2],
            stops=schedule.addresses[1],
            stop_count=stops.shape[1],
            stop_stride=stops.shape[1] * (len(stops) > 1),
            outputs=schedule.addresses[0],
            output_count=outputs.shape[1],
            output_stride=outputs.shape[1] * (len(outputs) > 1),
            sign=schedule.sign,
            jumps=settings.jumps,
            substeps=settings.substeps,
            first_step=settings.first_step,
            min_step=settings.min_step,
            max_step=settings.max_step,
            safety=settings.safety,
            growth=settings.growth,
            shrinkage=settings.shrinkage,
            max_steps=settings.max_steps if tableau.adaptive or self.event else 2**62,
            checked=settings.checked,
            persists=settings.persists,
            watching=self.event is not None,
            timed=True,
            phase_slack=self.phase_slack(),
            nudge=_EPSILON[self.time_dtype] if tableau.adaptive or settings.perturbed else 0.0,
            perturbed=settings.perturbed,
            guarded=tableau.adaptive and torch.is_grad_enabled(),
            tolerance=rtol or atol,
            least_disturbance=min(1e3 * atol, 1e-3) or 1e-12,
            precision=_EPSILON[self.y0.dtype],
        )


_EPSILON = {x: torch.finfo(x).eps for x in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def address(array: np.ndarray) -> int:
    return array.ctypes.data


@dataclass(slots=True)
class Outcome:
    ys: Tensor
    """Packed, and NaN where a row gave no output."""
    final: Tensor
    """The last state of each row."""
    clocks: np.ndarray
    """One for each row, or one for all."""
    status: int
    """The worst of the clocks'."""
