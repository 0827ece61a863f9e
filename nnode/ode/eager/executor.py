"""The stepper's operations as torch calls. See `nnode.ode.stepping.executor` for what each must do."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.native.library import load
from nnode.compiler.native.struct import interpreted
from nnode.ode.eager.linear import NewtonMatrix
from nnode.ode.eager.outputs import Outputs
from nnode.ode.problem import ROW, Outcome, Problem
from nnode.ode.stepping import formulas
from nnode.ode.stepping.clock import BINS, EVENT_VALUE, MEASUREMENTS
from nnode.ode.stepping.controller import Controller
from nnode.ode.stepping.rows import Row
from nnode.ode.stepping.scheme import ATOL, PHASE_LIMIT, POINT, RTOL, TOTAL, ZERO, Y, point_cotangent
from nnode.ode.stepping.stepper import advance, start

_LEAST_IMPLICIT_RTOL = 10
"""In units of the dtype's precision."""


class Evaluation(NamedTuple):
    """One call of the field, with its graph."""

    t: Tensor
    point: Tensor
    inputs: list[Tensor]
    slope: Tensor


@cache
def _compiled_controller() -> type | None:
    """A `Controller` whose entry methods are the compiled ones, if this host can run them."""
    functions = load(Controller)

    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *arguments: function(ctypes.addressof(self), *arguments)

    if functions is None:
        return None
    return type("Compiled", (Controller,), {name: method(f) for name, f in vars(functions).items()})


class Eager:
    """Solves without gradients. Its two subclasses add them.

    Args:
        problem: What to solve.
        count: How many rows the controller has: those of the state, or 1 if they share their steps, which the
            worst of them then sets.
        sample_times: See `Problem.controller_fields`.
    """

    def __init__(self, problem: Problem, count: int, sample_times: np.ndarray | None) -> None:
        self.problem = problem
        self.term = problem.term
        self.count = count
        self.scheme = problem.scheme
        settings, y0 = problem.settings, problem.y0
        self.rows = np.zeros(count, ROW)
        self.row = Row.from_buffer(self.rows.data)
        """The first, whose fields are quicker to read."""
        self.stage_times = np.zeros((self.scheme.stages, count))
        self.measured = np.zeros((MEASUREMENTS, count))
        self.step_profile = np.zeros(2 * BINS)
        # Python's loops over many rows would take longer than the field does.
        self.compiled = _compiled_controller() if count > 1 else None
        self.controller: Any = (self.compiled or interpreted(Controller))()
        self.configure(
            **problem.controller_fields(sample_times),
            count=count,
            rows=(Row * count).from_buffer(self.rows.data),
        )
        self.configure(stage_times=self.stage_times, measured=self.measured, step_profile=self.step_profile)
        self.slots: list[Any] = [None] * point_cotangent(self.scheme.stages)
        """None stands for zeros."""
        self.slots[RTOL] = settings.rtol
        if self.scheme.tableau.diagonal:  # Newton's method cannot converge to within the state's rounding
            least = _LEAST_IMPLICIT_RTOL * torch.finfo(y0.dtype).eps
            rtol = settings.rtol
            self.slots[RTOL] = max(rtol, least) if isinstance(rtol, float) else rtol.clamp(min=least)
        self.slots[ATOL] = settings.atol + torch.finfo(y0.dtype).tiny
        self.slots[PHASE_LIMIT] = settings.phase_limit() if self.scheme.tableau.diagonal else 0.0
        self.slots[Y] = self.final = self.y0 = y0.detach()
        self.impulses = None if problem.impulses is None else problem.impulses.detach()
        self.coefficients = [path.coefficients.detach() for path in self.term.paths]
        self.column = (count, *[1] * (y0.ndim - 1)) if count > 1 else ()
        self.observer = settings.observer
        self.known_slope: Tensor | None = None
        """The first slope, if the field's first call can serve for it."""
        self.kept: list[Any] = [None] * self.scheme.stages
        self.matrices: list[Any] = [None] * self.scheme.stages
        self.pending: list[tuple[int, Tensor]] = []
        self.evaluations = 0

    def configure(self, **fields: Any) -> None:
        """Set fields of the controller. The caller keeps the arrays among them alive."""
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                value = value.ctypes.data if self.compiled else value.reshape(-1).data
            elif isinstance(value, ctypes.Array) and self.compiled:
                value = ctypes.addressof(value)
            setattr(self.controller, name, value)

    def run(self) -> Outcome:
        """Solve the problem."""
        outputs = self.outputs = Outputs(self.problem, self.count)
        running = self.controller.initialise()
        outputs.write_start(self.slots[Y], self.rows)
        if running:
            start(self, self.controller)
            advance(self, self.controller, -1)
        del self.outputs
        return Outcome(
            outputs.assembled(), self.final.clone(), self.rows.copy(), int(self.rows["status"].max())
        )

    def mask(self, name: str) -> Tensor:
        """A column that is True for the rows in which a field of `Row` is set."""
        return torch.from_numpy(self.rows[name] != 0).to(self.y0.device).view(self.column)

    def begin_step(self) -> None:
        term, schedule, y0 = self.term, self.problem.schedule, self.y0
        self.h: Any = schedule.direction * self.row.dt
        if self.count > 1:
            self.h = y0.new_tensor(schedule.direction * self.rows["dt"]).view(self.column)
        times = torch.from_numpy(self.stage_times.flatten()).to(y0.device, term.time_dtype)
        if shape := term.time_shape:
            times = times.view(self.scheme.stages, -1).expand(-1, math.prod(shape)).reshape(-1, *shape)
        self.times = times.unbind()
        if term.paths:
            self._read_paths()
        if self.observer and self.controller.trials:
            self.observer("step", self)

    def _read_paths(self) -> None:
        rows, stops = self.rows, self.problem.schedule.stops
        since = rows["t"] - stops[np.arange(self.count) % len(stops), rows["interval"]]
        self.elapsed = since + self.scheme.fractions[:, None] * rows["dt"]
        """[stages, count]: the time since each row's last stop."""
        self.inputs = []
        for coefficients in self.coefficients:
            pieces = self.by_interval(coefficients.movedim(1, -1), rows["interval"])
            values = (pieces * self.path_weights(coefficients)).sum(-1)
            self.inputs.append(values.unbind())

    def path_weights(self, coefficients: Tensor) -> Tensor:
        """[stages, count or nothing, 1, powers]: what a path's coefficients are multiplied by at each
        stage."""
        weights = np.stack(
            [formulas.path_basis(self.elapsed, power) for power in range(coefficients.shape[1])], -1
        )
        return coefficients.new_tensor(weights).view(
            len(weights), -1, *[1] * (coefficients.ndim - 3), weights.shape[-1]
        )

    def by_interval(self, values: Tensor, intervals: np.ndarray) -> Tensor:
        """Each row's entry of `values` [stops, rows, ...]."""
        return (
            values[int(intervals[0])] if self.count == 1 else values[intervals.copy(), np.arange(self.count)]
        )

    def should_stop(self) -> bool:
        return False

    def copy(self, out: int, source: int) -> None:
        self.slots[out] = self.slots[source]

    def combine(self, out: int, base: int, combination: int) -> None:
        slots, h = self.slots, self.h if combination < TOTAL else 1.0
        factor, total = h if type(h) is float else 1.0, None
        terms = self.scheme.combinations[combination]
        if (
            len(terms) == 1
            and type(h) is float
            and slots[base] is not None
            and slots[terms[0][0]] is not None
        ):
            slots[out] = slots[base].add(slots[terms[0][0]], alpha=h * terms[0][1])
            return
        for slot, weight in terms:
            if (term := slots[slot]) is not None:
                total = term * (factor * weight) if total is None else total.add_(term, alpha=factor * weight)
        if total is not None and type(h) is not float:
            total = total * h
        # The base comes last, so that the sum is rounded to the state's precision only once.
        slots[out] = (
            slots[base] if total is None else total if slots[base] is None else total.add_(slots[base])
        )

    def apply(self, formula: Callable[..., Any], out: int, a: int, b: int, c: int, d: int) -> None:
        operands = a, b, c, d
        values = [self.slots[slot] for slot in operands]
        given = [
            torch.zeros_like(self.y0) if x is None and slot != ZERO else x
            for slot, x in zip(operands, values, strict=True)
        ]
        self.slots[out] = formula(*given)

    def sum_features(self, slot: int) -> None:
        self.slots[slot] = self.slots[slot].reshape(self.count, -1).sum(1).view(self.column)

    def call_field(self, stage: int, point: Tensor, inputs: list[Tensor]) -> Tensor:
        """The field at a stage's time. The result is safe to keep."""
        slope, self.known_slope = self.known_slope, None
        if slope is None:
            self.evaluations += 1
            slope = self.term.field(self.times[stage], point, *inputs)
        # A field may return the same buffer from every call. Only a new result of autograd surely is none.
        return slope if slope.grad_fn and not internals.version(slope) else slope.clone()

    def stage_inputs(self, stage: int) -> list[Tensor]:
        return [values[stage] for values in self.inputs] if self.coefficients else []

    def evaluate(self, out: int, stage: int, point: int, keep: bool) -> None:
        inputs = self.stage_inputs(stage)
        if keep and stage == 0 and self.scheme.tableau.diagonal:  # Newton's method needs the Jacobian
            with torch.inference_mode(False), torch.enable_grad():
                y = self.slots[point].detach().clone().requires_grad_()
                self.kept[0] = Evaluation(self.times[0], y, inputs, self.call_field(0, y, inputs))
            self.slots[out] = self.kept[0].slope.detach()
        else:
            self.slots[out] = self.call_field(stage, self.slots[point].detach(), inputs).detach()

    def measure_rms(self, slot: int, measurement: int) -> None:
        packing = self.problem.packing
        norm = self.problem.settings.norm
        ratio = self.slots[slot].detach()
        if norm:
            self.pending.append((measurement, torch.as_tensor(norm(ratio)).abs().to(ratio).reshape(())))
            return
        ratio, sizes, first = ratio.reshape(packing.rows, -1), [], 0
        for (count, width), parts in zip(packing.groups, packing.parts_of_a_number, strict=True):
            runs = ratio if width == ratio.shape[1] else ratio[:, first : first + count * width]
            size = torch.linalg.vector_norm(runs if count == 1 else runs.reshape(count, width), dim=1)
            sizes.append((size.max() if self.count == 1 else size) / math.sqrt(width / parts))
            first += count * width
        self.pending.append((measurement, sizes[0] if len(sizes) == 1 else torch.stack(sizes).amax(0)))

    def measure_largest(self, slot: int, measurement: int) -> None:
        if self.slots[slot] is None:
            self.measured[measurement] = 0
            return
        sizes = self.slots[slot].detach().abs()
        self.pending.append(
            (measurement, sizes.max() if self.count == 1 else sizes.reshape(self.count, -1).amax(1))
        )

    def measure_event(self, stage: int, point: int, measurement: int) -> None:
        assert self.term.event
        time = self.times[stage]
        if measurement == EVENT_VALUE:  # the field's time may have been moved off a stop
            time = self.term.time(self.problem.schedule.direction * self.rows["t_end"], self.y0.device)
        with torch.no_grad():
            value = self.term.event(time, self.slots[point], *self.stage_inputs(stage)).to(self.y0.dtype)
        self.pending.append((measurement, value.reshape(-1) if self.count > 1 else value.min()))

    def synchronise(self) -> None:
        if self.pending:
            measurements, sizes = zip(*self.pending, strict=True)
            self.pending.clear()
            # The step's one wait for the device.
            values = [sizes[0].tolist()] if len(sizes) == 1 else torch.stack(sizes).tolist()
            for measurement, value in zip(measurements, values, strict=True):
                self.measured[measurement] = value

    def factor(self, stage: int) -> None:
        _, point, _, slope = self.kept[stage]
        self.matrices[stage] = NewtonMatrix(slope, point, self.h, self.scheme.tableau.diagonal, self.count)

    def solve(self, stage: int, slot: int, transposed: bool) -> None:
        if self.slots[slot] is not None:
            self.slots[slot] = self.matrices[stage].solve(self.slots[slot], transposed)

    def state_after_step(self) -> Tensor:
        """The state at the step's end, with any impulse there, and `Y` in the rows that did not accept it."""
        rows, after = self.rows, self.slots[POINT]
        if self.impulses is not None and rows["ends_on_stop"].any():
            jump = self.by_interval(self.impulses, rows["interval"] + rows["ends_on_stop"]).view(after.shape)
            after = after + (jump if self.count == 1 else torch.where(self.mask("ends_on_stop"), jump, 0))
        all_accept = self.count == 1 or rows["accept"].all()
        return after if all_accept else torch.where(self.mask("accept"), after, self.slots[Y])

    def commit(self) -> None:
        if self.observer:
            self.observer("accept_step", self)
        after = self.state_after_step()
        self.outputs.write(self.rows, self.slots, after)
        self.slots[Y] = after

    def discard(self) -> None:
        if self.observer:
            self.observer("reject_step", self)

    def retire(self) -> None:
        if self.count == 1:
            self.final = self.slots[Y]
            return
        ending = self.mask("next_status")
        self.final = torch.where(ending, self.slots[Y], self.final)
        self.slots[Y] = torch.where(ending, self.y0.detach(), self.slots[Y])
