"""`solve`: a batch of independent initial value problems."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import index
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.methods import METHODS
from nnode.ode import diffusing, piecewise, stochastic
from nnode.ode.engine import never_traced, run
from nnode.ode.events import event_function, with_event_gradient
from nnode.ode.imposed import IMPOSED
from nnode.ode.integrator import GRADIENTS
from nnode.ode.packing import members, packing_of
from nnode.ode.problem import MAX_STEPS, Outcome, Problem, Settings, choice
from nnode.ode.schedule import as_times, make_schedule
from nnode.ode.signals import Impulses, SampledImpulses, SampledInput, Signal
from nnode.ode.stats import Stats
from nnode.ode.stepping.rows import EVENT, NOT_FINITE
from nnode.ode.stepping.scheme import scheme_named, tableau_named
from nnode.ode.terms import Path, Term
from nnode.ode.time_gradients import MAPPED_TIMES, shift_at, with_times_as_input

_METHODS = (*METHODS, "dopri8")


@dataclass(slots=True)
class Solution:
    """What `solve` returns."""

    ys: Any
    """[times, batch, ...]. At padded times and after an event or failure, it is NaN with no gradient."""
    stats: Stats
    failed: Tensor
    """[batch]"""
    event_t: Tensor | None = None
    """[batch], NaN for a sample without an event."""
    event_y: Any = None
    """[batch, ...]: the state at that time."""


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= index(value) <= 2**62:
        raise UsageError(f"{name} must be a positive whole number, not {value!r}.")
    return index(value)


@never_traced
def solve(
    f: Callable[..., Any],
    y0: Any,
    t: Any,
    *,
    method: str | None = None,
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
    diffusion: Callable[..., Any] | None = None,
    seed: int | None = None,
) -> Solution:
    """Solve y' = f(t, y) for each row of y0, with step sizes of its own.

    The result is differentiable by the states, the times, the inputs and every tensor that `f` uses.

    Args:
        f: `f(t, y)`, or `f(t, y, u)` with `inputs`. It gets t as [batch, 1, ...], and returns a slope like y.
        y0: [batch, ...], real or complex, or a tuple of such tensors.
        t: [times], or [times, batch] padded with NaN. The first is the time of y0. They may run backwards.
        method: The name of a Runge-Kutta method, such as "dopri5", "rk4" or "stiff". Default "tsit5". With
            `diffusion` it is "euler" (default), "milstein" or "srk".
        rtol: The relative tolerance of an adaptive method: a number, a tensor like y0, or a tuple with one
            for each member of the state. Default 1e-5.
        atol: The absolute tolerance, in the same forms. Default 1e-7.
        steps: How many equal steps a fixed-step method takes between two outputs, input samples or impulses.
            Default 1, or 10 with `diffusion`.
        inputs: A `Signal`, whose value [batch, channels] at t is passed to `f`. Default None.
        impulses: `Impulses`, which are added to the state at their times. Default None.
        event: `event(t, y)`, of shape [batch] or [batch, conditions]. A row ends where a condition changes
            sign. Default None.
        gradient: "checkpoint" (default) and "backprop" differentiate the solver's steps, the first in bounded
            memory. "continuous" solves the adjoint equation backwards.
        backend: "nnode" (default), or "torchdiffeq" to run the same problem there.
        executor: "auto" (default) compiles the field if it can, and "torch" never does.
        independent: False makes all rows share their steps. Default True.
        on_failure: "raise" (default) raises a `SolverError`. "flag" marks the row and goes on with the rest.
        max_steps: The most adaptive steps between two outputs. Default 100,000.
        diffusion: g, for the Itô equation dy = f·dt + g·dW. It takes what `f` does. If it returns the shape
            of y, each state has noise of its own. If it returns [batch, states, channels], they share so many
            Brownian motions. Default None.
        seed: Decides that noise. Default: one from torch's generator.
    """
    given: dict[str, Any] = dict(locals())
    method = method or ("euler" if diffusion else "tsit5")
    if diffusion:
        choice("method for an equation with diffusion", method, stochastic.METHODS["ito"])
        if backend == "torchdiffeq" or gradient == "continuous" or event is not None:
            raise UsageError(
                'diffusion cannot go with an event, backend="torchdiffeq" or gradient="continuous".'
            )
        # The stochastic method becomes part of the field, which then takes Euler steps.
        stochastic_method, method = method, "euler"
    elif imposed := IMPOSED.get():
        method, gradient, backend, steps = imposed.method(method), imposed.gradient, "nnode", None  # type: ignore[assignment]
        rtol = atol = imposed.tolerance
    choice("solver method", method, _METHODS)
    choice("gradient method", gradient, GRADIENTS)
    choice("backend", backend, ("nnode", "torchdiffeq"))
    choice("kind of executor", executor, ("auto", "torch"))
    choice("way to treat a failure", on_failure, ("raise", "flag"))
    packing = packing_of(y0)
    t = as_times("t", t)
    tableau = tableau_named(method)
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
    settings.checks_finiteness, settings.flags_failures = True, on_failure == "flag"

    signal = None if inputs is None else SampledInput(inputs, y, rows)
    jumps = None if impulses is None else SampledImpulses(impulses, y, packing)
    delegated = backend == "torchdiffeq" or gradient == "continuous"
    extra = [source.times for source in (signal, jumps) if source]
    is_mapped = internals.is_mapped(t)
    readable = torch.arange(len(t), dtype=t.dtype) if is_mapped else t
    schedule = make_schedule(readable, at_outputs=delegated or tableau.dense is None, extra=extra)
    if event is None and np.isinf(schedule.outputs).any():
        raise UsageError("t must be finite, unless an event ends the solve.")
    if not tableau.adaptive and np.isinf(schedule.outputs).any():
        raise UsageError("A fixed-step method needs finite times.")
    if diffusion:
        schedule = diffusing.subdivided(schedule, steps or diffusing.DEFAULT_STEPS)
        settings.substeps = 1
    paths = (signal.path_from(schedule.direction * schedule.stops, schedule.direction),) if signal else ()
    at_stops = jumps.at_stops(schedule) if jumps else None
    y = y if at_stops is None else y + at_stops[0].view(y.shape)
    # A repeated time lets even an interpolated input jump.
    settings.jumps_at_stops = bool(
        jumps or (signal and (not signal.linear or (np.diff(signal.times) == 0).any()))
    )
    shape, scheme = packing.shapes[0], scheme_named(method, event is not None)
    time_dtype = schedule.field_dtype(packing.given_dtype)
    time_shape = (*shape[:1], *[1] * (len(shape) - 1))
    term = Term(packing.field(f), time_dtype, time_shape, paths)
    problem = Problem(term, y, packing, schedule, scheme, settings, at_stops, independent)
    if diffusion:
        problem = diffusing.with_diffusion(problem, diffusion, stochastic_method, seed)
    if is_mapped:
        if delegated or event is not None:
            raise UsageError(MAPPED_TIMES)
        problem = with_times_as_input(problem, t)
    stats = Stats(rows)
    if delegated:
        if event is not None:
            raise UsageError('An event needs backend="nnode" and gradient="checkpoint" or "backprop".')
        solution = _delegate(problem, t, method, backend, stats)
    else:
        if event is not None:
            problem.term = replace(term, event=event_function(problem, event, rows))
        solution = _solution(problem, _run_flagging(problem, stats), signal, stats)
    stats.finish()
    return solution


def _delegate(problem: Problem, t: Tensor, method: str, backend: str, stats: Stats) -> Solution:
    if backend == "torchdiffeq" and problem.settings.gradient == "continuous":
        raise UsageError('gradient="continuous" needs backend="nnode".')
    make = piecewise.on_torchdiffeq if backend == "torchdiffeq" else piecewise.with_continuous_adjoint
    integrate = make(problem, method, stats)
    if piecewise.is_simple(problem, t):
        ys = piecewise.in_one_piece(problem, t, integrate)
    else:
        ys = piecewise.in_pieces(problem, integrate)
    return Solution(problem.packing.unpack(ys), stats, ys.new_zeros(problem.packing.rows, dtype=torch.bool))


def _run_flagging(problem: Problem, stats: Stats) -> Outcome:
    """A row that is not finite from the start would spoil shared gradients, so a sound row stands in."""
    outcome = run(problem, stats)
    if not problem.settings.flags_failures or not outcome.ys.requires_grad:
        return outcome
    rows, y0, term = outcome.rows, problem.y0, problem.term
    hopeless = (rows["status"] >= NOT_FINITE) & (rows["accepted"] == 0)
    if not hopeless.any():
        return outcome
    mask = torch.from_numpy(hopeless).to(y0.device).view(-1, *[1] * (y0.ndim - 1)).squeeze(0)
    if hopeless.all():
        return Outcome(
            outcome.ys.detach() + 0 * y0.nan_to_num(), outcome.final.detach(), rows, outcome.status
        )
    donor = np.where(hopeless, np.argmin(hopeless), np.arange(len(hopeless)))
    sound = replace(term, paths=tuple(Path(path.coefficients[:, :, donor]) for path in term.paths))
    impulses = None if problem.impulses is None else problem.impulses[:, donor]
    again = run(replace(problem, y0=y0[donor], term=sound, impulses=impulses), stats)
    stats.rows = rows
    ys = torch.where(mask, outcome.ys.detach(), again.ys)
    return Outcome(
        ys, torch.where(mask, y0.detach(), again.final), rows, outcome.status, again.unrounded_final
    )


def _solution(problem: Problem, outcome: Outcome, signal: SampledInput | None, stats: Stats) -> Solution:
    packing, rows, device = problem.packing, outcome.rows, problem.y0.device
    failed = torch.from_numpy(rows["status"] >= NOT_FINITE).to(device).expand(packing.rows)
    solution = Solution(packing.unpack(outcome.ys), stats, failed)
    if problem.term.event:
        schedule = problem.schedule
        found = torch.from_numpy(rows["status"] == EVENT).to(device)
        times = torch.tensor(rows["t_reached"].copy(), device=device)
        if schedule.stop_shifts is not None:
            times = times + shift_at(schedule, rows["t_reached"][:, None])[0][:, 0].to(device)
        # Seen from the other direction, the input is the one that led up to the event.
        reached = schedule.direction * rows["t_reached"][:, None]
        inputs = [signal.path_from(reached, -schedule.direction).coefficients[0, 0]] if signal else []
        column = found.view(-1, *[1] * (problem.y0.ndim - 1)).squeeze(0)
        y = torch.where(column, outcome.final, problem.y0.detach())
        times, y = with_event_gradient(
            problem, schedule.direction * times, y, outcome.unrounded_final, found, *inputs
        )
        solution.event_t = times.masked_fill(~found, torch.nan).to(problem.term.time_dtype)
        solution.event_y = packing.unpack(y.masked_fill(~column, torch.nan))
    return solution


def step(f: Callable[[Tensor, Tensor], Tensor], t: Any, y: Tensor, h: float, method: str = "euler") -> Tensor:
    """Take one step of an explicit method in plain torch ops, as a residual block does.

    Args:
        f: `f(t, y)`, which returns a slope like y.
        t: The time at the start, a number or a tensor.
        y: The state there, of any shape.
        h: The step size.
        method: The name of the method. Default "euler".
    """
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
