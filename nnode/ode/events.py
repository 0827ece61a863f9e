"""Events: their signs before the solve, and the gradient of their times after it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import SolverError, UsageError
from nnode.ode.problem import Problem
from nnode.ode.schedule import last_of


def event_function(problem: Problem, event: Callable[..., Any], rows: int) -> Callable[..., Tensor]:
    """One value for each of the rows, which is positive until one of the event's components changes sign."""
    unpack = problem.packing.unpack

    def components(t: Tensor, y: Tensor) -> Tensor:
        values = event(t, unpack(y))
        if not isinstance(values, Tensor) or (rows > 1 and values.shape[:1] != (rows,)):
            raise UsageError("The event function must return a tensor, with a row for each sample in solve.")
        return values.reshape(rows, -1)

    term = problem.term
    y, t, *inputs = problem.first_arguments()
    with torch.no_grad():
        signs = components(t, y).sign()
    if not signs.all():
        # A component that starts at zero has the sign that it takes first.
        schedule = problem.schedule
        span = np.nan_to_num(last_of(schedule.outputs) - schedule.outputs[:, :1], posinf=1.0)[:, 0]
        h = schedule.direction * span * torch.finfo(y.dtype).eps ** (1 / 3)
        step = y.new_tensor(h).view(-1, *[1] * (y.ndim - 1)).squeeze(0)
        later = t + term.time(h, y.device)
        slope = term.field(t, y, *inputs).detach().clone()
        slope += term.field(later, y + step * slope, *inputs).detach()
        with torch.no_grad():
            ahead = components(later, y + step / 2 * slope)
        signs = torch.where(signs != 0, signs, torch.where(ahead < 0, -1, 1))
    if signs.shape[1] == 1:
        return lambda t, y, *_: (components(t, y) * signs)[:, 0]
    return lambda t, y, *_: (components(t, y) * signs).amin(1)


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, delay: Tensor) -> Tensor:
        return torch.zeros_like(delay)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise SolverError("An event's time has no second derivatives here. Leave out create_graph.")
        return cotangent


def with_event_gradient(
    problem: Problem, times: Tensor, y: Tensor, found: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Adds to the events' times [rows] and states the gradient that keeps the event function at zero."""
    term = problem.term
    assert term.event
    if not torch.is_grad_enabled():
        return times, y

    def as_given(times: Tensor) -> Tensor:
        shape = term.time_shape
        return times.to(term.time_dtype).view(shape) if len(times) > 1 or not shape else times.expand(shape)

    value = term.event(as_given(times), y)
    if not value.requires_grad:
        return times, y
    t0 = times.detach().requires_grad_()
    y0 = y.detach().requires_grad_()
    slope = term.field(as_given(t0), y0, *inputs).detach()
    by_time, by_state = torch.autograd.grad(
        term.event(as_given(t0), y0).sum(), (t0, y0), materialize_grads=True
    )
    column = (len(times), *[1] * (y.ndim - 1)) if len(times) > 1 else ()
    slope = torch.where(found.view(column), slope, 0)
    rate = by_time + (by_state * slope).reshape(len(times), -1).sum(1)
    delay = _FirstOrder.apply(value * torch.where(found & (rate != 0), -1 / rate, 0))
    return times + delay, y + slope * delay.to(y.dtype).view(column)
