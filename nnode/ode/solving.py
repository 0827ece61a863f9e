"""`solve`: a batch of independent initial value problems."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import index
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.methods import METHODS
from nnode.ode import piecewise
from nnode.ode.clock import EVENT, NOT_FINITE
from nnode.ode.dropin import GRADIENTS
from nnode.ode.engine import run
from nnode.ode.events import level_function, moving_with_event
from nnode.ode.imposed import IMPOSED
from nnode.ode.packing import members, packing_of
from nnode.ode.problem import MAX_STEPS, Outcome, Problem, Settings, choice
from nnode.ode.schedule import as_times, make_schedule
from nnode.ode.scheme import scheme_named, tableau_named
from nnode.ode.signals import Forcing, Impulses, SampledImpulses, SampledInput, Signal
from nnode.ode.stats import Stats

_METHODS = (*METHODS, "dopri8")


@dataclass(slots=True)
class Solution:
    ys: Any
    """[times, batch, ...]. At padded times and after an event or failure, it is NaN with no gradient."""
    stats: Stats
    failed: Tensor
    """[batch]"""
    event_t: Tensor | None = None
    """[batch], NaN for a sample without an event."""
    event_y: Any = None


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= index(value) <= 2**62:
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")
    return index(value)


def solve(
    f: Callable[..., Any],
    y0: Any,
    t: Any,
    *,
    method: str = "tsit5",
    rtol: Any = 1e-5,
    atol: Any = 1e-7,
    steps: int | None = None,
    inputs: Signal | None = None,
    impulses: Impulses | None = None,
    event: Callable[[Tensor, Any], Tensor] | None = None,
    gradient: Literal["checkpoint", "backprop", "continuous"] = "checkpoint",
    backend: Literal["nnode", "torchdiffeq"] = "nnode",
    executor: Literal["auto", "torch"] = "auto",
    independent: bool = True,
    on_failure: Literal["raise", "flag"] = "raise",
    max_steps: int = MAX_STEPS,
) -> Solution:
    """Solves y' = f(t, y), or f(t, y, u) with `inputs`, for each row of y0 with its own step sizes.

    `t` is [times], or [times, batch] padded with NaN, and f gets it as [batch, 1, ...]. A fixed-step method
    takes `steps` equal steps between each two outputs, input samples or impulses. A sample ends early where
    `event(t, y)`, of shape [batch] or [batch, conditions], changes sign. `max_steps` bounds the adaptive
    steps between two outputs. `independent=False` makes all rows share one step.
    """
    given: dict[str, Any] = dict(locals())
    if imposed := IMPOSED.get():
        method, gradient, backend, steps = imposed.method(method), imposed.gradient, "nnode", None  # type: ignore[assignment]
        rtol = atol = imposed.tolerance
    choice("solver method", method, _METHODS)
    choice("gradient method", gradient, GRADIENTS)
    choice("backend", backend, ("nnode", "torchdiffeq"))
    choice("kind of executor", executor, ("auto", "torch"))
    choice("way to treat a failure", on_failure, ("raise", "flag"))
    packing, t, tableau = packing_of(y0), as_times("t", t), tableau_named(method)
    device = members(y0)[0].device.type
    if tableau.adaptive and torch.is_autocast_enabled(device):
        # The error estimate would take the rounding of half precision for error, and shrink the steps.
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in members(y0)]
        with torch.autocast(device, enabled=False):
            given["y0"] = tuple(wide) if packing.is_tuple else wide[0]
            return solve(**given)
    rows, y = packing.rows, packing.pack(y0)
    if not packing.aligned:
        raise UsageError("The members of a tuple state must have the same first axis, which is the batch.")
    if t.ndim not in (1, 2) or t.shape[1:] not in ((), (1,), (rows,)):
        raise UsageError(f"t must be [times] or [times, {rows}], one column a sample, not {list(t.shape)}.")
    if steps is not None and tableau.adaptive:
        raise UsageError(f"{method} chooses its own steps. Leave out steps, or use a method such as rk4.")
    settings = Settings(
        packing.tolerance("rtol", rtol, y), packing.tolerance("atol", atol, y), gradient, executor
    )
    settings.substeps = 1 if steps is None else _count("steps", steps)
    settings.max_steps = _count("max_steps", max_steps)
    settings.checked, settings.persists = True, on_failure == "flag"

    signal = None if inputs is None else SampledInput(inputs, y, rows)
    jumps = None if impulses is None else SampledImpulses(impulses, y, packing)
    delegated = backend == "torchdiffeq" or gradient == "continuous"
    extra = [source.times for source in (signal, jumps) if source]
    schedule = make_schedule(t, at_outputs=delegated or tableau.dense is None, extra=extra)
    if event is None and np.isinf(schedule.outputs).any():
        raise UsageError("t must be finite, unless an event ends the solve.")
    if not tableau.adaptive and np.isinf(schedule.outputs).any():
        raise UsageError("A fixed-step method needs finite times.")
    forcing = Forcing()
    if signal:
        forcing.levels, forcing.slopes = signal.leaving(schedule.sign * schedule.stops, schedule.sign)
    if jumps:
        forcing.kicks = jumps.kicks(schedule)
        y = y + forcing.kicks[0].view(y.shape)
    # A repeated time lets even an interpolated input jump.
    settings.jumps = bool(jumps or (signal and (not signal.linear or (np.diff(signal.times) == 0).any())))
    shape, scheme = packing.shapes[0], scheme_named(method, event is not None)
    time_dtype, time_shape = schedule.field_dtype(packing.given_dtype), (*shape[:1], *[1] * (len(shape) - 1))
    problem = Problem(
        f, packing.field(f), y, packing, schedule, scheme, settings, forcing, time_dtype, time_shape
    )
    problem.independent = independent
    stats = Stats(rows)
    if delegated:
        if event is not None:
            raise UsageError('An event needs backend="nnode" and gradient="checkpoint" or "backprop".')
        solution = _delegate(problem, t, method, backend, stats)
    else:
        if event is not None:
            problem.event = level_function(problem, event, rows)
        solution = _solution(problem, _run_flagging(problem, stats), signal, stats)
    stats.finish()
    return solution


def _delegate(problem: Problem, t: Tensor, method: str, backend: str, stats: Stats) -> Solution:
    if backend == "torchdiffeq" and problem.settings.gradient == "continuous":
        raise UsageError('gradient="continuous" needs backend="nnode".')
    make = piecewise.on_torchdiffeq if backend == "torchdiffeq" else piecewise.with_continuous_adjoint
    integrate, forcing = make(problem, method, stats), problem.forcing
    if piecewise.is_simple(t, forcing.levels, forcing.kicks):
        ys = piecewise.in_one_piece(problem, t, integrate)
    else:
        ys = piecewise.in_pieces(problem, integrate)
    return Solution(problem.packing.unpack(ys), stats, ys.new_zeros(problem.packing.rows, dtype=torch.bool))


def _run_flagging(problem: Problem, stats: Stats) -> Outcome:
    """A row that is not finite from the start would spoil shared gradients, so a sound row stands in."""
    outcome = run(problem, stats)
    if not problem.settings.persists or not outcome.ys.requires_grad:
        return outcome
    clocks, y0, forcing = outcome.clocks, problem.y0, problem.forcing
    hopeless = (clocks["status"] >= NOT_FINITE) & (clocks["accepted"] == 0)
    if not hopeless.any():
        return outcome
    mask = torch.from_numpy(hopeless).to(y0.device).view(-1, *[1] * (y0.ndim - 1)).squeeze(0)
    if hopeless.all():
        return Outcome(
            outcome.ys.detach() + 0 * y0.nan_to_num(), outcome.final.detach(), clocks, outcome.status
        )
    donor = np.where(hopeless, np.argmin(hopeless), np.arange(len(hopeless)))
    sound = Forcing(
        *(None if x is None else x[:, donor] for x in (forcing.levels, forcing.slopes, forcing.kicks))
    )
    again = run(replace(problem, y0=y0[donor], forcing=sound), stats)
    stats.clocks = clocks
    ys = torch.where(mask, outcome.ys.detach(), again.ys)
    return Outcome(ys, torch.where(mask, y0.detach(), again.final), clocks, outcome.status)


def _solution(problem: Problem, outcome: Outcome, signal: SampledInput | None, stats: Stats) -> Solution:
    packing, clocks, device = problem.packing, outcome.clocks, problem.y0.device
    failed = torch.from_numpy(clocks["status"] >= NOT_FINITE).to(device).expand(packing.rows)
    solution = Solution(packing.unpack(outcome.ys), stats, failed)
    if problem.event:
        schedule, found = problem.schedule, torch.from_numpy(clocks["status"] == EVENT).to(device)
        times = torch.tensor(clocks["reached"].copy(), device=device)
        if schedule.stop_shifts is not None:
            before = (np.count_nonzero(schedule.stops < clocks["reached"][:, None], 1) - 1).clip(0)
            times = times + schedule.shift_at(clocks["reached"], before).to(device)
        # Seen from the other direction, the input is the one that led up to the event.
        reached = schedule.sign * clocks["reached"][:, None]
        inputs = [signal.leaving(reached, -schedule.sign)[0][0]] if signal else []
        column = found.view(-1, *[1] * (problem.y0.ndim - 1)).squeeze(0)
        y = torch.where(column, outcome.final, problem.y0.detach())
        times, y = moving_with_event(problem, schedule.sign * times, y, found, *inputs)
        solution.event_t = times.masked_fill(~found, torch.nan).to(problem.time_dtype)
        solution.event_y = packing.unpack(y.masked_fill(~column, torch.nan))
    return solution


def step(f: Callable[[Tensor, Tensor], Tensor], t: Any, y: Tensor, h: float, method: str = "euler") -> Tensor:
    """One step of size h of an explicit method, in plain torch ops: a residual block."""
    tableau = tableau_named(method)
    if tableau.diagonal:
        raise UsageError("step takes explicit methods only.")

    def total(weights: tuple[float, ...]) -> Tensor:
        result = y
        for weight, slope in zip(weights, slopes, strict=False):
            result = result.add(slope, alpha=h * weight) if weight else result
        return result

    slopes = [f(t, y)]
    for fraction, weights in list(zip(tableau.c[1:], tableau.a, strict=True))[
        : -1 if tableau.reuses_last_stage else None
    ]:
        slopes.append(f(t + fraction * h, total(weights)))
    return total(tableau.b)
