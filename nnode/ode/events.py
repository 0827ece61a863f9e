"""Events: their signs before the solve, and the gradient of their times after it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import SolverError, UsageError
from nnode.ode.problem import Problem
from nnode.ode.schedule import last_of, needs_derivative
from nnode.ode.widening import in_float64

_PROBE_RATIO = 8.0
"""Between the times at which `_departures` looks at the event function."""


def event_function(problem: Problem, event: Callable[..., Any], rows: int) -> Callable[..., Tensor]:
    """One value for each of the rows, which is positive until one of the event's components changes sign."""
    unpack = problem.packing.unpack

    def components(t: Tensor, y: Tensor) -> Tensor:
        values = event(t, unpack(y))
        if not isinstance(values, Tensor) or (rows > 1 and values.shape[:1] != (rows,)):
            raise UsageError("The event function must return a tensor, with a row for each sample in solve.")
        if values.dtype == torch.bool:  # it changes sign where it changes at all
            values = values.to(y.dtype) - 0.5
        return values.reshape(rows, -1)

    y, t, *_ = problem.first_arguments()
    with torch.no_grad():
        signs = components(t, y).sign()
    if signs.all():
        return lambda t, y, *_: _least(components(t, y) * signs)
    first_values, delays = _departures(problem, components, signs == 0)
    signs = torch.where(signs != 0, signs, torch.where(first_values < 0, -1, 1))
    # Until a component has left zero, rounding can hold it there or push it across, so it is not looked at.
    start, direction = t.reshape(-1, 1)[:rows], problem.schedule.direction
    placeholders = first_values.abs()

    def value(t: Tensor, y: Tensor, *_: Tensor) -> Tensor:
        is_leaving = direction * (t.reshape(-1, 1)[:rows] - start) < delays
        return _least(torch.where(is_leaving, placeholders, components(t, y) * signs))

    return value


def _least(values: Tensor) -> Tensor:
    return values[:, 0] if values.shape[1] == 1 else values.amin(1)


def _departures(
    problem: Problem, components: Callable[[Tensor, Tensor], Tensor], at_zero: Tensor
) -> tuple[Tensor, Tensor]:
    """For the components that start `at_zero`, their first values that are not rounding, and after how long.

    The solution is extrapolated by a parabola over ever longer times. A value counts once the next one has
    its sign and is well larger. One probe at a fixed time would not do, since the event may come before it.
    All tensors are [rows, components]. The other components, and those that stay zero, get a time of 0.
    """
    term, schedule = problem.term, problem.schedule
    y, t, *inputs = problem.first_arguments()
    epsilon = torch.finfo(y.dtype).eps
    span = np.nan_to_num(last_of(schedule.outputs) - schedule.outputs[:, :1], posinf=1.0)[:, 0]
    longest = schedule.direction * span * epsilon ** (1 / 3)
    step = y.new_tensor(longest).view(-1, *[1] * (y.ndim - 1)).squeeze(0)
    slope = term.field(t, y, *inputs).detach().clone()
    change = term.field(t + term.time(longest, y.device), y + step * slope, *inputs).detach() - slope
    values = y.new_zeros(at_zero.shape).real
    delays, is_open = torch.zeros_like(values), at_zero
    with torch.no_grad():
        for power in range(math.floor(math.log(epsilon ** (5 / 3), _PROBE_RATIO)), 1):
            share = _PROBE_RATIO**power
            later = t + term.time(share * longest, y.device)
            ahead = components(later, y + share * step * (slope + share / 2 * change)).detach().to(values)
            is_open = is_open & ~((ahead * values.sign() > 2 * values.abs()) & (values != 0))
            if not is_open.any():
                break
            elapsed = values.new_tensor(share * abs(longest))[:, None]
            values, delays = ahead.where(is_open, values), elapsed.where(is_open, delays)
    return values, delays * (values != 0)


class _Last(torch.autograd.Function):
    """The identity on a first derivative of the event's time.

    Differentiating it raises, since `delay`, the Newton correction −event/(d event/dt), is right only
    to first order.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Tensor, delay: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise SolverError("An event's time has no second derivatives here.")

    jvp = backward


class _FirstOrder(torch.autograd.Function):
    """Zero, with the first derivatives of its argument."""

    generate_vmap_rule = True

    @staticmethod
    def forward(delay: Tensor) -> Tensor:
        return torch.zeros_like(delay)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return _Last.apply(cotangent, *ctx.saved_tensors) if torch.is_grad_enabled() else cotangent

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return _Last.apply(tangent, *ctx.saved_tensors)


def _gradient(function: Callable[..., Tensor], *arguments: Tensor) -> Sequence[Tensor]:
    """That of a scalar function by its arguments, as constants."""
    if internals.func_transform_is_active():
        return [x.detach() for x in torch.func.grad(function, tuple(range(len(arguments))))(*arguments)]
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in arguments]
        return [x.detach() for x in torch.autograd.grad(function(*leaves), leaves, materialize_grads=True)]


def _slope(
    field: Callable[..., Tensor], t: Tensor, y: Tensor, unrounded: Tensor | None, inputs: Sequence[Tensor]
) -> Tensor:
    """The field at y, in float64 if that is at hand: a stiff field's rates would multiply y's rounding."""
    if unrounded is not None:
        with suppress(RuntimeError):  # as from TorchScript with float32 weights
            return in_float64(field)(t, unrounded.to(y.device), *inputs).to(y.dtype)
    return field(t, y, *inputs)


def with_event_gradient(
    problem: Problem, times: Tensor, y: Tensor, unrounded: Tensor | None, found: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds to the events' times [rows] and states the gradient that keeps the event function at zero.

    `unrounded` is `Outcome.unrounded_final`.
    """
    term: Any = problem.term
    if not (torch.is_grad_enabled() or internals.forward_ad_is_active()):
        return times, y

    def as_given(times: Tensor) -> Tensor:
        shape = term.time_shape
        return times.to(term.time_dtype).view(shape) if len(times) > 1 or not shape else times.expand(shape)

    value = term.event(as_given(times), y)
    if not (needs_derivative(value) or internals.func_transform_is_active()):
        return times, y
    slope = _slope(term.field, as_given(times.detach()), y.detach(), unrounded, inputs).detach()
    by_time, by_state = _gradient(lambda t, y: term.event(as_given(t), y).sum(), times, y)
    column = (len(times), *[1] * (y.ndim - 1)) if len(times) > 1 else ()
    slope = torch.where(found.view(column), slope, 0)
    rate = by_time + (by_state * slope).reshape(len(times), -1).sum(1)
    delay = _FirstOrder.apply(value * torch.where(found & (rate != 0), -1 / rate, 0))
    return times + delay, y + slope * delay.to(y.dtype).view(column)
