"""Derivatives by the times of a solve, through a change of variable.

Let each stop move by a *shift*, which is zero but carries the gradient of its time, and let the times between
two stops keep their places. Then t = τ + shift(τ), with a shift that is linear between stops, and

    dy/dτ = (1 + shift′)·f(τ + shift, y).

The shift is thus one more input of the field, and the executors need know nothing of it. A Runge-Kutta step
of this equation is exactly the step of the original one between the shifted times.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode.problem import Problem
from nnode.ode.schedule import Schedule, make_schedule, positions
from nnode.ode.terms import Path

MAPPED_TIMES = (
    "vmap cannot map over times together with inputs, impulses, events or options such as step_size. "
    "Give nnode.solve the times of each sample as [times, batch] instead."
)


def _shift_rates(schedule: Schedule) -> Tensor:
    """[1 or rows, stops]: shift′ after each stop."""
    shifts = schedule.stop_shifts
    assert shifts is not None
    lengths = np.diff(schedule.stops, append=np.nan)
    inverse = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    return (shifts.roll(-1, 1) - shifts) * shifts.new_tensor(inverse)


def shift_at(schedule: Schedule, times: np.ndarray) -> tuple[Tensor, Tensor]:
    """The shift and its rate at times [1 or rows, count].

    A time on a stop belongs to the interval before it.
    """
    assert schedule.stop_shifts is not None
    intervals = (positions(schedule.stops, times) - 1).clip(0, schedule.stops.shape[1] - 1)
    elapsed = np.nan_to_num(times - np.take_along_axis(schedule.stops, intervals, 1), posinf=0)
    index = torch.from_numpy(intervals).to(schedule.stop_shifts.device)
    shifts, rates = (
        x.expand(len(index), -1).gather(1, index) for x in (schedule.stop_shifts, _shift_rates(schedule))
    )
    return shifts + rates * rates.new_tensor(elapsed), rates


def with_shift_as_input(problem: Problem) -> Problem:
    """The problem in τ. Its outputs come with their derivatives by time, for `shifted_outputs`."""
    schedule = problem.schedule
    term = problem.term
    y0 = problem.y0
    rows = problem.packing.rows
    assert schedule.stop_shifts is not None
    shifts, rates = (x.T.to(y0) for x in (schedule.stop_shifts, _shift_rates(schedule)))
    # [stops, powers, 1 or rows, (shift, shift′)]
    coefficients = torch.stack(
        [torch.stack([shifts, rates], -1), torch.stack([rates, 0 * rates.detach()], -1)], 1
    )
    shared = not term.time_shape
    shift_path = Path(coefficients[:, :, 0] if shared else coefficients.expand(-1, -1, rows, -1), shared)
    column = () if shared else (rows, *[1] * (y0.ndim - 1))

    def shifted(path: Path) -> Path:
        if path.coefficients.shape[1] == 1:
            return path
        return path.reparametrised(shifts[..., None], 1 + rates[..., None])

    def time(t: Tensor, shift: Tensor) -> Tensor:
        return t.add(shift[..., 0].view(t.shape).to(t.dtype), alpha=schedule.direction)

    def field(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
        slope = term.field(time(t, inputs[-1]), y, *inputs[:-1])
        return slope + slope * inputs[-1][..., 1].view(column)

    def event(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
        return term.event(time(t, inputs[-1]), y, *inputs[:-1])  # type: ignore[misc]

    paths = (*map(shifted, term.paths), shift_path)
    return replace(
        problem,
        term=replace(term, field=field, event=term.event and event, paths=paths),
        schedule=replace(schedule, stop_shifts=None, output_shifts=None),
        output_orders=3,
    )


def delayed(problem: Problem, delay: Tensor) -> Problem:
    """The problem with one scalar shift for all its times, which the field then captures like a weight."""
    term: Any = problem.term
    delay = delay.to(problem.y0.device, term.time_dtype)

    def field(t: Tensor, y: Tensor) -> Tensor:
        return term.field(t + delay, y)

    def event(t: Tensor, y: Tensor) -> Tensor:
        return term.event(t + delay, y)

    return replace(problem, term=replace(term, field=field, event=event))


def shifted_outputs(problem: Problem, derivatives: Tensor) -> Tensor:
    """The outputs as functions of their own times, to second order.

    Args:
        problem: The one in t.
        derivatives: [outputs, 3, ...], the solution in τ, with its first and second derivative.
    """
    schedule, y0 = problem.schedule, problem.y0
    assert schedule.output_shifts is not None

    def column(x: Tensor) -> Tensor:
        return x.T.to(y0).view(len(x.T), -1, *[1] * (y0.ndim - 1)) if y0.ndim else x[0].to(y0)

    shifts, rates = shift_at(schedule, schedule.outputs)
    move = column((schedule.output_shifts - shifts) / (1 + rates))
    ys = derivatives[:, 0]
    first, second = derivatives[:, 1:].nan_to_num(0.0).unbind(1)
    at_start = schedule.outputs == schedule.outputs[:, :1]
    if at_start[:, 1:].any():  # no step has led up to these outputs
        y, t, *inputs = problem.first_arguments()[: 2 + len(problem.term.paths)]
        slope = schedule.direction * problem.term.field(t, y, *inputs)
        first = torch.where(column(torch.from_numpy(at_start)) > 0, slope, first)
    return ys + move * (first + move / 2 * second)


def with_times_as_input(problem: Problem, t: Tensor) -> Problem:
    """The problem for output times whose values cannot be read, since `vmap` maps over them.

    Args:
        problem: One whose schedule stops at the times 0, 1, 2, ..., which are now the values of τ.
        t: [outputs] or [outputs, rows], the true times. Between two of them, t is linear in τ.
    """
    term, y0, rows = problem.term, problem.y0, problem.packing.rows
    if term.paths or term.event or problem.impulses is not None:
        raise UsageError(MAPPED_TIMES)
    times = t.to(y0).reshape(len(t), -1)
    spans = times.diff(dim=0, append=times[-1:])
    # [stops, powers, 1 or rows, (t, dt/dτ)]
    pieces = [torch.stack([times, spans], -1), torch.stack([spans, torch.zeros_like(spans)], -1)]
    coefficients, shared = torch.stack(pieces, 1), not term.time_shape
    path = Path(coefficients[:, :, 0] if shared else coefficients.expand(-1, -1, rows, -1), shared)
    column = () if shared else (rows, *[1] * (y0.ndim - 1))

    def field(tau: Tensor, y: Tensor, clock: Tensor) -> Tensor:
        return term.field(clock[..., 0].view(tau.shape), y) * clock[..., 1].view(column)

    return replace(
        problem,
        term=replace(term, field=field, paths=(path,)),
        schedule=make_schedule(torch.arange(len(t), dtype=y0.dtype), at_outputs=True),
        settings=replace(problem.settings, jumps_at_stops=True),
    )
