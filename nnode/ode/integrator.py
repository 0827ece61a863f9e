"""Solves a field with settings in torchdiffeq's form: to output times, to an event, or backwards."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.ode.continuous import Adjoint, widened
from nnode.ode.engine import run
from nnode.ode.events import event_function, with_event_gradient
from nnode.ode.options import DELEGATED, NAMES, problem_from
from nnode.ode.packing import State, members
from nnode.ode.problem import ROW, Problem, choice
from nnode.ode.schedule import needs_derivative, values_of
from nnode.ode.stats import Stats
from nnode.ode.stepping.scheme import tableau_named
from nnode.ode.time_gradients import MAPPED_TIMES, delayed

GRADIENTS = ("checkpoint", "backprop", "continuous")
Field = Callable[..., Any]


class Integrator:
    """The settings of one call, with which it can solve any field."""

    def __init__(self, method: str | None, rtol: Any, atol: Any, options: Any, gradient: str, executor: str):
        choice("gradient method", gradient, GRADIENTS)
        choice("kind of executor", executor, ("auto", "torch"))
        self.method = method or "dopri5"
        self.rtol = rtol
        self.atol = atol
        self.options = options
        self.gradient, self.executor = gradient, executor
        self.callbacks: dict[str, Any] = {}

    def problem(self, func: Field, y0: State, t: Tensor, kinks: Tensor | None = None) -> Problem:
        problem = problem_from(
            func, y0, t, self.method, self.rtol, self.atol, self.options, self.callbacks, kinks
        )
        problem.settings.gradient = self.gradient
        problem.settings.executor = self.executor
        return problem

    def delegated(self, func: Field, y0: State, t: Tensor, stats: Stats, **more: Any) -> Any:
        import torchdiffeq

        stats.reason = f"torchdiffeq runs the method {self.method}"
        settings = {"rtol": self.rtol, "atol": self.atol, "method": self.method, "options": self.options}
        field = partial(func)
        vars(field).update({f"callback_{name}": call for name, call in self.callbacks.items()})
        return torchdiffeq.odeint(field, y0, t, **settings, **more)

    def integrate(self, func: Field, y0: State, t: Tensor, stats: Stats) -> State:
        if self.method in DELEGATED:
            return self.delegated(func, y0, t, stats)
        problem = self.problem(func, y0, t)
        if not math.isfinite(problem.schedule.outputs.item(-1)):
            raise UsageError("t must be finite. odeint_event solves until an event.")
        is_plain = not (self.options or self.callbacks or needs_derivative(t) or internals.is_mapped(t))
        if self.method == "euler" and len(t) == 2 and is_plain and self.executor == "auto":
            return problem.packing.unpack(_one_euler_step(problem, stats))
        return problem.packing.unpack(run(problem, stats).ys)

    def until_event(
        self, func: Field, y0: State, t: Tensor, event: Field, stats: Stats, again: Any = None
    ) -> Any:
        """`again(times)` solves anew up to the event, for its gradient."""
        if len(t) != 2:
            raise UsageError(f"With event_fn, t holds the start and a direction, not {len(t)} times.")
        if internals.is_mapped(t):
            raise UsageError(MAPPED_TIMES)
        start, towards = values_of(t)
        endless = t.new_tensor([start, math.inf if towards >= start else -math.inf])
        delay = (t - t.detach())[0]  # zero, with the gradient of the starting time
        stand_in = Integrator(None, self.rtol, self.atol, None, self.gradient, self.executor)
        problem = (stand_in if self.method in DELEGATED else self).problem(func, y0, endless)
        problem.term = replace(problem.term, event=event_function(problem, event, 1))
        packing, unrounded = problem.packing, None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not again):
            if self.method in DELEGATED:
                time, ys = self.delegated(func, y0, t, stats, event_fn=event)
                time = time.reshape(1)
                y = packing.pack(tuple(x[-1] for x in ys) if packing.is_tuple else ys[-1])
            else:
                outcome = run(delayed(problem, delay) if needs_derivative(t) else problem, stats)
                reached = problem.schedule.direction * outcome.rows["t_reached"][0]
                time = t.new_tensor([reached], dtype=torch.float64) + delay
                y, unrounded = outcome.final, outcome.unrounded_final
        if again:
            ys = again(torch.cat([t[:1].double(), time]))
            y = packing.pack(tuple(x[-1] for x in ys) if packing.is_tuple else ys[-1])
        time, y = with_event_gradient(
            problem, time.to(y.device), y, unrounded, torch.ones(1, dtype=torch.bool, device=y.device)
        )
        return time[0].to(t), packing.unpack(torch.stack([problem.y0, y]))

    def solve(self, func: Field, y0: State, t: Tensor, event: Field | None, stats: Stats) -> Any:
        return (
            self.integrate(func, y0, t, stats)
            if event is None
            else self.until_event(func, y0, t, event, stats)
        )

    def is_adaptive(self) -> bool:
        choice("solver method", self.method, NAMES)
        return (
            self.method == "scipy_solver" if self.method in DELEGATED else tableau_named(self.method).adaptive
        )

    def adjoint(self, func: Field, y0: State, back: Integrator, stats: Stats) -> Adjoint:
        """The continuous adjoint for states like y0, with `back` for its backward solve."""
        self.executor = "torch"
        count, is_tuple = len(members(y0)), not isinstance(y0, Tensor)
        options = dict(back.options or {})
        seminorm = options.get("norm") == "seminorm"
        norm = (self.options or {}).get("norm")

        def backward(field: Field, state: tuple[Tensor, ...], times: Tensor) -> State:
            rtol = widened(back.rtol, state, count)
            atol = widened(back.atol, state, count, seminorm)
            chosen = options | {"norm": None} if seminorm else options
            if not chosen.get("norm") and (norm or back.method not in DELEGATED):
                chosen = chosen | {"norm": _adjoint_norm(norm, count, is_tuple)}
            if back.method in DELEGATED:
                rtol = rtol[0]
                atol = atol[0]
                chosen = {k: v for k, v in chosen.items() if v is not None}
            call = Integrator(back.method, rtol, atol, chosen, "backprop", "torch")
            call.callbacks = back.callbacks
            return call.integrate(field, state, times, Stats(1))

        def forward(field: Field, y0: State, times: Tensor) -> State:
            ys = self.integrate(field, y0, times, stats)
            stats.reason = "the continuous adjoint runs on torch"
            return ys

        loosest = tuple(_largest(pair) for pair in ((self.rtol, back.rtol), (self.atol, back.atol)))
        checked: Any = loosest if back.is_adaptive() and self.is_adaptive() else None
        return Adjoint(func, forward, backward, checked, stats)


def _one_euler_step(problem: Problem, stats: Stats) -> Tensor:
    """The outputs of a solve that is one call of the field, as an ODE-RNN makes between its observations.

    Either executor would spend longer on inspecting that call than on making it.
    """
    y0, t = problem.first_arguments()
    start, end = problem.schedule.direction * problem.schedule.outputs[0]
    ys = torch.stack([problem.y0, y0.add(problem.term.field(t, y0), alpha=float(end - start))])
    stats.reason, stats.evaluations, stats.rows = "it is a single Euler step", 1, np.zeros(1, ROW)
    stats.rows["accepted"] = 1
    if ys.requires_grad:
        ys.register_hook(lambda _: stats.count_backward(1))
    return ys


def _largest(tolerances: Any) -> float:
    if isinstance(tolerances, tuple | list):
        return max(map(_largest, tolerances))
    return float(torch.as_tensor(tolerances).max())


def _adjoint_norm(
    norm: Callable[[Any], Tensor] | None, count: int, is_tuple: bool
) -> Callable[[Any], Tensor]:
    """The largest root mean square of a member, with the user's norm, if any, for the state and its adjoint.

    A norm for each row would make all rows step around every kink that any of them meets.
    """

    def combined(state: tuple[Tensor, ...]) -> Tensor:
        halves = state[1 : 1 + count], state[1 + count : 1 + 2 * count]
        sizes = [torch.as_tensor(norm(half if is_tuple else half[0])) for half in halves] if norm else []
        others = state[1 + 2 * count :] if norm else state
        sizes += [torch.linalg.vector_norm(x) / math.sqrt(x.numel()) for x in others if x.numel()]
        return torch.stack([size.to(state[0]).reshape(()) for size in sizes]).max()

    return combined
