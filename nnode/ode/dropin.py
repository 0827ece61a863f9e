"""torchdiffeq's four functions, with its signatures, defaults and shapes."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode.adjoint_arguments import (
    asks_for_continuous_adjoint,
    listed_parameters,
    with_zero_gradients,
    without_norm,
)
from nnode.ode.engine import never_traced, run
from nnode.ode.imposed import IMPOSED
from nnode.ode.integrator import Field, Integrator
from nnode.ode.options import DELEGATED, callbacks_of, checked_t
from nnode.ode.stats import Stats
from nnode.ode.stepping.formulas import dense_basis
from nnode.ode.stepping.scheme import DEGREE, Y, slope, tableau_named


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
        gradient: "backprop" (default) and "checkpoint" differentiate the solver's steps, the second in
            bounded memory. "continuous" solves the adjoint equation backwards.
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
    """`odeint` in bounded memory, by the discrete adjoint unless a setting asks for the continuous one.

    It takes the arguments of `odeint`, and these. One of the first four that differs from its forward
    counterpart asks for the continuous adjoint, apart from the options "seminorm" and "max_num_steps".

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
            without_norm(options) if adjoint_options is None else adjoint_options,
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
