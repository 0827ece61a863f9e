"""torchdiffeq's four functions, with its signatures, defaults and shapes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode.continuous import Adjoint, widened
from nnode.ode.eager.outputs import dense_weights
from nnode.ode.engine import run
from nnode.ode.events import level_function, moving_with_event
from nnode.ode.imposed import IMPOSED
from nnode.ode.options import DELEGATED, NAMES, callbacks_of, checked_t, problem_from
from nnode.ode.packing import State, members
from nnode.ode.problem import Problem, choice
from nnode.ode.scheme import tableau_named
from nnode.ode.stats import Stats

GRADIENTS = ("checkpoint", "backprop", "continuous")
Field = Callable[[Tensor, Any], Any]


class Call:
    """The settings of one call, which can solve any field."""

    def __init__(self, method: str | None, rtol: Any, atol: Any, options: Any, gradient: str, executor: str):
        choice("gradient method", gradient, GRADIENTS)
        choice("kind of executor", executor, ("auto", "torch"))
        self.method, self.rtol, self.atol, self.options = method or "dopri5", rtol, atol, options
        self.gradient, self.executor = gradient, executor
        self.callbacks: dict[str, Any] = {}

    def problem(self, func: Field, y0: State, t: Tensor) -> Problem:
        problem = problem_from(func, y0, t, self.method, self.rtol, self.atol, self.options, self.callbacks)
        problem.settings.gradient, problem.settings.executor = self.gradient, self.executor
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
        if math.isinf(problem.schedule.outputs.item(-1)):
            raise UsageError("t must be finite. odeint_event solves until an event.")
        return problem.packing.unpack(run(problem, stats).ys)

    def until_event(
        self, func: Field, y0: State, t: Tensor, event: Field, stats: Stats, again: Any = None
    ) -> Any:
        """`again(times)` solves anew up to the event, for its gradient."""
        if len(t) != 2:
            raise UsageError(f"With event_fn, t holds the start and a direction, not {len(t)} times.")
        endless = torch.stack([t[0], t.new_tensor(math.inf if t[1] >= t[0] else -math.inf)])
        stand_in = Call(None, self.rtol, self.atol, None, self.gradient, self.executor)
        problem = (stand_in if self.method in DELEGATED else self).problem(func, y0, endless)
        problem.event, packing = level_function(problem, event, 1), problem.packing
        with torch.set_grad_enabled(torch.is_grad_enabled() and not again):
            if self.method in DELEGATED:
                time, ys = self.delegated(func, y0, t, stats, event_fn=event)
                time, y = (
                    time.reshape(1),
                    packing.pack(tuple(x[-1] for x in ys) if packing.is_tuple else ys[-1]),
                )
            else:
                outcome = run(problem, stats)
                reached = problem.schedule.sign * outcome.clocks["reached"][0]
                time, y = t.new_tensor([reached], dtype=torch.float64) + (t[0] - t[0].detach()), outcome.final
        if again:
            ys = again(torch.cat([t[:1].double(), time]))
            y = packing.pack(tuple(x[-1] for x in ys) if packing.is_tuple else ys[-1])
        time, y = moving_with_event(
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

    def adjoint(self, func: Field, y0: State, back: "Call", stats: Stats) -> Adjoint:
        """The continuous adjoint for states like y0, with `back` for its backward solve."""
        self.executor = "torch"
        count, is_tuple = len(members(y0)), not isinstance(y0, Tensor)
        options = dict(back.options or {})
        seminorm, norm = options.get("norm") == "seminorm", (self.options or {}).get("norm")

        def backward(field: Field, state: tuple[Tensor, ...], times: Tensor) -> State:
            rtol, atol = widened(back.rtol, state, count), widened(back.atol, state, count, seminorm)
            chosen = options | {"norm": None} if seminorm else options
            if norm and not chosen.get("norm"):
                chosen = chosen | {"norm": _adjoint_norm(norm, count, is_tuple)}
            if back.method in DELEGATED:
                rtol, atol, chosen = rtol[0], atol[0], {k: v for k, v in chosen.items() if v is not None}
            call = Call(back.method, rtol, atol, chosen, "backprop", "torch")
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


def _adjoint_norm(norm: Callable[[Any], Tensor], count: int, is_tuple: bool) -> Callable[[Any], Tensor]:
    """The user's norm for the state and its adjoint, and the root mean square for each parameter."""

    def combined(state: tuple[Tensor, ...]) -> Tensor:
        halves = state[1 : 1 + count], state[1 + count : 1 + 2 * count]
        sizes = [norm(half if is_tuple else half[0]) for half in halves]
        return max(*sizes, *(x.abs().square().mean().sqrt() for x in state[1 + 2 * count :]))

    return combined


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
    """Solves y' = func(t, y) from y(t[0]) = y0, and returns y at each of the times: [len(t), *y0.shape].

    With `event_fn`, it solves until that changes sign, and returns the time and the two end states.
    """
    if gradient == "continuous" or IMPOSED.get():
        settings = {"rtol": rtol, "atol": atol, "method": method, "options": options, "event_fn": event_fn}
        return odeint_adjoint(func, y0, t, **settings, gradient=gradient)
    call, t, stats = Call(method, rtol, atol, options, gradient, executor), checked_t(t), Stats(1)
    call.callbacks = callbacks_of(func)
    result = call.solve(func, y0, t, event_fn, stats)
    stats.finish()
    return result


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

    Every tensor that `func` uses gets its gradient, whether or not `adjoint_params` lists it.
    """
    if imposed := IMPOSED.get():
        kept = {key: value for key, value in (options or {}).items() if key in ("step_t", "jump_t")}
        method, options, gradient = imposed.method(method or "dopri5"), kept, imposed.gradient
        rtol = atol = imposed.tolerance
        adjoint_rtol = adjoint_atol = adjoint_method = adjoint_options = None
    callbacks = callbacks_of(func, "_adjoint")
    asked = callbacks or any(
        x is not None for x in (adjoint_rtol, adjoint_atol, adjoint_method, adjoint_options)
    )
    gradient = gradient or ("continuous" if asked or method == "scipy_solver" else "checkpoint")
    call, t, stats = Call(method, rtol, atol, options, gradient, executor), checked_t(t), Stats(1)
    call.callbacks = callbacks_of(func)
    if adjoint_params is None:
        adjoint_params = func.parameters() if isinstance(func, torch.nn.Module) else ()
    listed = [x for x in adjoint_params if x.requires_grad] if torch.is_grad_enabled() else []
    if gradient != "continuous":
        result = _reaching(call.solve(func, y0, t, event_fn, stats), listed)
    else:
        if adjoint_options is None and options and adjoint_method not in (None, call.method):
            raise UsageError(
                "If adjoint_method differs from method, options needs adjoint_options beside it."
            )
        inherited = {key: value for key, value in (options or {}).items() if key != "norm"}
        back = Call(
            adjoint_method or method,
            rtol if adjoint_rtol is None else adjoint_rtol,
            atol if adjoint_atol is None else adjoint_atol,
            inherited if adjoint_options is None else adjoint_options,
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


class _Reaching(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ys: Tensor, *parameters: Tensor) -> Tensor:
        ctx.zeros = [(x.shape, x.dtype, x.device) for x in parameters]
        return ys.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return cotangent, *(torch.zeros(shape, dtype=dtype, device=at) for shape, dtype, at in ctx.zeros)


def _reaching(result: Any, parameters: list[Tensor]) -> Any:
    """The same result, giving zeros and not None to the parameters that it does not depend on."""
    if isinstance(result, tuple):
        return tuple(_reaching(part, parameters) for part in result)
    direct = {
        id(getattr(node, "variable", None)) for node, _ in getattr(result.grad_fn, "next_functions", ())
    }
    unsure = [x for x in parameters if id(x) not in direct]
    return _Reaching.apply(result, *unsure) if unsure else result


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
    """Solves until `event_fn(t, y)` changes sign. Returns that time and the states at t0 and then."""
    if getattr(odeint_interface, "__module__", "").startswith("torchdiffeq"):
        raise UsageError("odeint_interface must be nnode's odeint or odeint_adjoint, not torchdiffeq's.")
    start = checked_t(t0.reshape(1) if isinstance(t0, Tensor) else [t0])
    ahead = start.detach() + (-1 if reverse_time else 1) * (1 + start.detach().abs())
    return odeint_interface(func, y0, torch.cat([start, ahead]), event_fn=event_fn, **kwargs)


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
    """Solves from t0 to t1, and returns the solution as a function of any time between them."""
    call, stats = Call(method, rtol, atol, options, "backprop", "torch"), Stats(1)
    if call.method in DELEGATED or (call.is_adaptive() and tableau_named(call.method).dense is None):
        raise UsageError(f"{method} has no dense output. Use dopri5 or tsit5.")
    problem = call.problem(
        func, y0, checked_t([torch.as_tensor(x, dtype=torch.float64).item() for x in (t0, t1)])
    )
    sign, (low, high) = problem.schedule.sign, problem.schedule.outputs[0]
    steps: list[tuple[float, float, Tensor, Tensor]] = []

    def keep(name: str, executor: Any) -> None:
        if name == "accept_step":
            steps.append((executor.clock.t, executor.clock.h, executor.y, torch.stack(executor.k, -1)))

    problem.settings.observer = keep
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
        weights = sign * h * dense_weights(problem.scheme, ((sign * time - start) / h)[None])
        return y + (slopes * weights[0].to(y)).sum(-1)

    return lambda time: problem.packing.unpack(packed(torch.as_tensor(time, dtype=torch.float64)))
