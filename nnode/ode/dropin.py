"""torchdiffeq's four functions, with its signatures, defaults and shapes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.ode.continuous import Adjoint, widened
from nnode.ode.engine import never_traced, run
from nnode.ode.events import event_function, with_event_gradient
from nnode.ode.imposed import IMPOSED
from nnode.ode.options import DELEGATED, NAMES, callbacks_of, checked_t, problem_from
from nnode.ode.packing import State, members
from nnode.ode.problem import Problem, choice
from nnode.ode.schedule import needs_derivative, values_of
from nnode.ode.stats import Stats
from nnode.ode.stepping.formulas import dense_basis
from nnode.ode.stepping.scheme import DEGREE, Y, slope, tableau_named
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
        packing = problem.packing
        with torch.set_grad_enabled(torch.is_grad_enabled() and not again):
            if self.method in DELEGATED:
                time, ys = self.delegated(func, y0, t, stats, event_fn=event)
                time = time.reshape(1)
                y = packing.pack(tuple(x[-1] for x in ys) if packing.is_tuple else ys[-1])
            else:
                outcome = run(delayed(problem, delay) if needs_derivative(t) else problem, stats)
                reached = problem.schedule.direction * outcome.rows["t_reached"][0]
                time = t.new_tensor([reached], dtype=torch.float64) + delay
                y = outcome.final
        if again:
            ys = again(torch.cat([t[:1].double(), time]))
            y = packing.pack(tuple(x[-1] for x in ys) if packing.is_tuple else ys[-1])
        time, y = with_event_gradient(
            problem, time.to(y.device), y, torch.ones(1, dtype=torch.bool, device=y.device)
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


def _largest(tolerances: Any) -> float:
    if isinstance(tolerances, tuple | list):
        return max(map(_largest, tolerances))
    return float(torch.as_tensor(tolerances).max())


def _is_same(a: Any, b: Any) -> bool:
    """Whether two settings are equal. They may hold tensors, within lists and dictionaries."""
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_is_same(a.get(key), b.get(key)) for key in a.keys() | b.keys())
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_is_same, a, b, strict=True))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b)
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)


def _without_norm(options: dict[str, Any] | None) -> dict[str, Any]:
    """The options that the backward solve inherits."""
    return {key: value for key, value in (options or {}).items() if key != "norm"}


def asks_for_continuous_adjoint(settings: dict[str, Any]) -> bool:
    """Whether one of these arguments of `odeint_adjoint` makes the backward solve differ."""
    forward = settings | {"method": settings.get("method") or "dopri5"}
    forward["options"] = _without_norm(settings.get("options"))
    backward = {name: settings.get(f"adjoint_{name}") for name in ("rtol", "atol", "method", "options")}
    return any(x is not None and not _is_same(x, forward[name]) for name, x in backward.items())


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


@never_traced
def odeint(
    func: Field,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Field | None = None,
    gradient: str = "backprop",
    executor: str = "auto",
) -> Any:
    """Solve y' = func(t, y) from y(t[0]) = y0, and return y at each time as [len(t), *y0.shape].

    Args:
        func: `func(t, y)`, which gets a scalar t and returns a slope like y.
        y0: A tensor of any shape, or a tuple of them, for which the result is a tuple too.
        t: [times], increasing or decreasing.
        rtol: The relative tolerance of an adaptive method: a number, a tensor like y0, or a tuple with one
            for each member of the state. Default 1e-7.
        atol: The absolute tolerance, in the same forms. Default 1e-9.
        method: One of torchdiffeq's methods, "tsit5" or "stiff". Default "dopri5".
        options: torchdiffeq's options for that method, such as {"step_size": 0.1}. Default None.
        event_fn: `event_fn(t, y)`. If given, t holds the start and a time that tells the direction. The solve
            ends where the function changes sign, and returns that time and the two end states. Default None.
        gradient: "backprop" (default) and "checkpoint" give the exact gradient, the second in bounded memory.
            "continuous" solves the adjoint equation backwards.
        executor: "auto" (default) compiles the field if it can, and "torch" never does.
    """
    if gradient == "continuous" or IMPOSED.get():
        settings = {"rtol": rtol, "atol": atol, "method": method, "options": options, "event_fn": event_fn}
        return odeint_adjoint(func, y0, t, **settings, gradient=gradient)
    call = Integrator(method, rtol, atol, options, gradient, executor)
    t = checked_t(t)
    stats = Stats(1)
    call.callbacks = callbacks_of(func)
    result = call.solve(func, y0, t, event_fn, stats)
    stats.finish()
    return result


@never_traced
def odeint_adjoint(
    func: Field,
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Field | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: dict[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
    gradient: str | None = None,
    executor: str = "auto",
) -> Any:
    """`odeint` in bounded memory, with the exact gradient unless a setting asks for the continuous one.

    It takes the arguments of `odeint`, and these. One of the first four that differs from its forward
    counterpart asks for the continuous adjoint.

    Args:
        adjoint_rtol: Of the continuous adjoint's backward solve. Default `rtol`.
        adjoint_atol: Likewise. Default `atol`.
        adjoint_method: Likewise. Default `method`.
        adjoint_options: Likewise, where "norm" may be "seminorm". Default `options` without its norm.
        adjoint_params: Tensors that get a gradient of zero, and not None, if `func` does not use them. Those
            that it uses get their gradient in any case. Default: the parameters of `func`.
        gradient: As in `odeint`. Default "checkpoint", unless the continuous adjoint is asked for.
    """
    if imposed := IMPOSED.get():
        kept = {key: value for key, value in (options or {}).items() if key in ("step_t", "jump_t")}
        method = imposed.method(method or "dopri5")
        options = kept
        gradient = imposed.gradient
        rtol = atol = imposed.tolerance
        adjoint_rtol = adjoint_atol = adjoint_method = adjoint_options = None
    callbacks = callbacks_of(func, "_adjoint")
    given = {"rtol": rtol, "atol": atol, "method": method, "options": options}
    given |= {"adjoint_rtol": adjoint_rtol, "adjoint_atol": adjoint_atol}
    given |= {"adjoint_method": adjoint_method, "adjoint_options": adjoint_options}
    asked = callbacks or asks_for_continuous_adjoint(given)
    gradient = gradient or ("continuous" if asked or method == "scipy_solver" else "checkpoint")
    call = Integrator(method, rtol, atol, options, gradient, executor)
    t = checked_t(t)
    stats = Stats(1)
    call.callbacks = callbacks_of(func)
    listed = listed_parameters(func, adjoint_params)
    if gradient != "continuous":
        result = with_zero_gradients(call.solve(func, y0, t, event_fn, stats), listed)
    else:
        if adjoint_options is None and options and adjoint_method not in (None, call.method):
            raise UsageError(
                "If adjoint_method differs from method, options needs adjoint_options beside it."
            )
        back = Integrator(
            adjoint_method or method,
            rtol if adjoint_rtol is None else adjoint_rtol,
            atol if adjoint_atol is None else adjoint_atol,
            _without_norm(options) if adjoint_options is None else adjoint_options,
            gradient,
            executor,
        )
        back.callbacks = callbacks
        adjoint = call.adjoint(func, y0, back, stats)
        if event_fn is None:
            result = adjoint.solve(y0, t, listed)
        else:
            result = call.until_event(func, y0, t, event_fn, stats, lambda ts: adjoint.solve(y0, ts, listed))
    stats.finish()
    return result


def listed_parameters(func: Any, adjoint_params: Iterable[Tensor] | None) -> list[Tensor]:
    """Those of `adjoint_params`, or by default of the module's parameters, that need a gradient now."""
    if adjoint_params is None:
        adjoint_params = func.parameters() if isinstance(func, torch.nn.Module) else ()
    return [x for x in adjoint_params if x.requires_grad] if torch.is_grad_enabled() else []


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ys: Tensor, *parameters: Tensor) -> Tensor:
        ctx.zeros = [(x.shape, x.dtype, x.device) for x in parameters]
        return ys.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent, *(torch.zeros(shape, dtype=dtype, device=at) for shape, dtype, at in ctx.zeros)


def with_zero_gradients(result: Any, parameters: list[Tensor]) -> Any:
    """The same result, giving zeros and not None to the parameters that it does not depend on."""
    if isinstance(result, tuple):
        return tuple(with_zero_gradients(part, parameters) for part in result)
    direct = {
        id(getattr(node, "variable", None)) for node, _ in getattr(result.grad_fn, "next_functions", ())
    }
    unsure = [x for x in parameters if id(x) not in direct]
    return _ZeroGradients.apply(result, *unsure) if unsure else result


@never_traced
def odeint_event(
    func: Field,
    y0: Any,
    t0: Tensor,
    *,
    event_fn: Field,
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """Solve until an event. Return its time, and the states at t0 and then as [2, *y0.shape].

    Args:
        func: `func(t, y)`, which gets a scalar t and returns a slope like y.
        y0: A tensor of any shape, or a tuple of them.
        t0: The scalar time of y0.
        event_fn: `event_fn(t, y)`. The event is where any element of its result first changes sign.
        reverse_time: Whether to solve backwards from t0. Default False.
        odeint_interface: `odeint` (default) or `odeint_adjoint`.
        **kwargs: Further arguments of that function.
    """
    if getattr(odeint_interface, "__module__", "").startswith("torchdiffeq"):
        raise UsageError("odeint_interface must be nnode's odeint or odeint_adjoint, not torchdiffeq's.")
    start = checked_t(t0.reshape(1) if isinstance(t0, Tensor) else [t0])
    ahead = start.detach() + (-1 if reverse_time else 1) * (1 + start.detach().abs())
    return odeint_interface(func, y0, torch.cat([start, ahead]), event_fn=event_fn, **kwargs)


@never_traced
def odeint_dense(
    func: Field,
    y0: Any,
    t0: Any,
    t1: Any,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[[Any], Any]:
    """Solve from t0 to t1, and return the solution as a function of any time, or times, between them.

    Args:
        func: `func(t, y)`, which gets a scalar t and returns a slope like y.
        y0: A tensor of any shape, or a tuple of them.
        t0: The scalar time of y0.
        t1: The scalar time at the other end.
        rtol: As in `odeint`. Default 1e-7.
        atol: As in `odeint`. Default 1e-9.
        method: One that has dense output. Default "dopri5".
        options: As in `odeint`. Default None.
    """
    call = Integrator(method, rtol, atol, options, "backprop", "torch")
    stats = Stats(1)
    if call.method in DELEGATED or (call.is_adaptive() and tableau_named(call.method).dense is None):
        raise UsageError(f"{method} has no dense output. Use dopri5 or tsit5.")
    problem = call.problem(
        func, y0, checked_t([torch.as_tensor(x, dtype=torch.float64).item() for x in (t0, t1)])
    )
    sign, (low, high) = problem.schedule.direction, problem.schedule.outputs[0]
    steps: list[tuple[float, float, Tensor, Tensor]] = []

    def keep(name: str, executor: Any) -> None:
        if name == "accept_step":
            slopes = [executor.slots[slope(stage)] for stage in range(problem.scheme.stages)]
            steps.append((executor.row.t, executor.row.dt, executor.slots[Y], torch.stack(slopes, -1)))

    problem.settings.observer, problem.settings.unrolls = keep, True
    run(problem, stats)
    stats.finish()
    slack = 1e-6 * (high - low) + 1.2e-7 * max(abs(low), abs(high))

    def packed(time: Tensor) -> Tensor:
        if time.ndim:
            return torch.stack([packed(each) for each in time])
        if not low - slack <= sign * time.item() <= high + slack:
            raise UsageError(
                f"t = {time.item():g} is outside the solved span, {sign * low:g} to {sign * high:g}."
            )
        if not steps:
            return problem.y0
        start, h, y, slopes = steps[
            max(bisect_right(steps, sign * time.item(), key=lambda step: step[0]) - 1, 0)
        ]
        basis = torch.stack(
            [dense_basis((sign * time - start) / h, h, power, 0) for power in range(1, DEGREE + 1)]
        )
        return y + (slopes * (sign * h * basis @ basis.new_tensor(problem.scheme.polynomial)).to(y)).sum(-1)

    return lambda time: problem.packing.unpack(packed(torch.as_tensor(time, dtype=torch.float64)))
