"""The loop's operations as torch calls."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.ode.clock import CLOCK_DOUBLES, ERROR_SLOT, LEVEL_SLOT, RATE_SLOT, Clock
from nnode.ode.control import RELATIVE_DISTURBANCE, disturbance
from nnode.ode.eager.implicit import ImplicitStages, keep_phase
from nnode.ode.eager.outputs import Outputs
from nnode.ode.problem import CLOCK, Problem, address
from nnode.ode.scheme import PROBE, STAGE


class Eager:
    """With one clock all rows share a step, and the worst row sets it."""

    def __init__(self, problem: Problem, count: int) -> None:
        self.problem, self.count, self.scheme = problem, count, problem.scheme
        self.clocks = np.zeros(count, CLOCK)
        self.clock = Clock.from_buffer(self.clocks.data)
        self.slots = self.clocks.view(np.float64).reshape(count, CLOCK_DOUBLES)
        self.moments = np.zeros((self.scheme.stages, count))
        self.moment_tensor = torch.from_numpy(self.moments if problem.time_shape else self.moments[:, 0])
        self.control = control = problem.control()
        control.clocks, control.count, control.moments = address(self.clocks), count, address(self.moments)
        self.y = self.point = problem.first_state()
        self.final = problem.y0
        self.k: list[Any] = [None] * self.scheme.stages
        self.column = (count, *[1] * (self.y.ndim - 1)) if count > 1 else ()
        self.first_solution_row = STAGE + self.scheme.stages - control.reuses
        self.outputs = Outputs(problem, count)
        self.observer = problem.settings.observer
        self.known_slope: Tensor | None = None
        """The first slope, if choosing the executor already took it."""
        self.evaluations = self.pullbacks = 0
        self.pending: list[tuple[int, Tensor]] = []
        self.log: list[np.ndarray] | None = None
        """The measurements of a stretch that may be repeated."""
        self.replaying = False
        self.stages = ImplicitStages(problem, count) if self.scheme.tableau.diagonal else None

    def mask(self, name: str) -> Tensor:
        return torch.from_numpy(self.clocks[name] != 0).to(self.y.device).view(self.column)

    def by_row(self, values: Tensor, stops: np.ndarray) -> Tensor:
        """Each row's entry of [stops, batch, ...]."""
        return values[int(stops[0])] if self.count == 1 else values[stops.copy(), np.arange(self.count)]

    def begin(self) -> None:
        problem, clocks, schedule = self.problem, self.clocks, self.problem.schedule
        times = self.moment_tensor.to(self.y.device, problem.time_dtype, copy=True)
        self.h: Any = schedule.sign * self.clock.h
        if self.count > 1:
            self.h = self.y.new_tensor(schedule.sign * clocks["h"]).view(self.column)
        if self.control.phase_slack and self.control.fresh:
            self.y = self.y.view(self.y.shape)  # its cotangent is this step's alone
        self.shifts: Any = None
        if schedule.stop_shifts is not None:
            early, late = (schedule.shift_at(clocks[name], clocks["stop"]) for name in ("t", "end"))
            self.shifts = early + (late - early) * early.new_tensor(self.scheme.fractions[:, None])
            self.stretch = early, late - early
            self.h = self.h + (schedule.sign * (late - early)).to(self.y).view(self.column)
            times = times + (schedule.sign * self.shifts).to(times).view(times.shape)
        shape = problem.time_shape
        self.times = (times.expand(-1, math.prod(shape)).reshape(-1, *shape) if shape else times).unbind()
        if problem.forcing.levels is not None:
            self._read_inputs(problem.forcing.levels, problem.forcing.slopes)
        if self.observer and self.control.trials:
            self.observer("step", self)

    def _read_inputs(self, levels: Tensor, slopes: Tensor | None) -> None:
        clocks, stops = self.clocks, self.problem.schedule.stops
        level = self.by_row(levels, clocks["stop"])
        self.inputs: Any = [level] * self.scheme.stages
        if slopes is not None:
            since = clocks["t"] - stops[np.arange(self.count) % len(stops), clocks["stop"]]
            elapsed = level.new_tensor(since + self.scheme.fractions[:, None] * clocks["h"])
            elapsed = elapsed if self.shifts is None else elapsed + self.shifts.to(elapsed)
            self.inputs = torch.addcmul(
                level, elapsed[..., None], self.by_row(slopes, clocks["stop"])
            ).unbind()

    def total(self, row: int) -> Tensor:
        h, k, terms = self.h, self.k, self.scheme.terms[row]
        if not terms:
            return self.y
        (stage, weight), *rest = terms
        # The solution is rounded once, so its terms are summed first. A stage's point saves that op.
        late = row >= self.first_solution_row and rest
        early = row >= PROBE and not late
        if type(h) is float:
            total = self.y.add(k[stage], alpha=h * weight) if early else k[stage] * (h * weight)
            for stage, weight in rest:
                total.add_(k[stage], alpha=h * weight)
        else:
            total = torch.addcmul(self.y, h, k[stage], value=weight) if early else k[stage] * (h * weight)
            for stage, weight in rest:
                total.addcmul_(h, k[stage], value=weight)
        return total.add_(self.y) if late else total

    def combine(self, row: int) -> None:
        self.point = self.total(row)

    def field(self, stage: int, y: Tensor) -> Tensor:
        self.evaluations += 1
        if self.problem.forcing.levels is None:
            return self.problem.field(self.times[stage], y)
        return self.problem.field(self.times[stage], y, self.inputs[stage])

    def evaluate(self, stage: int) -> None:
        slope, self.known_slope = self.known_slope, None
        slope = self.field(stage, self.point) if slope is None else slope
        # A field may return the same buffer from every call. Only a new result of autograd surely is none.
        self.k[stage] = slope if slope.grad_fn and not slope._version else slope.clone()

    def measure(self, row: int, slot: int) -> None:
        if not self.replaying:
            with torch.no_grad():
                self.pending.append((slot, self._size(self.total(row))))

    def _size(self, error: Tensor) -> Tensor:
        settings, packing = self.problem.settings, self.problem.packing
        scale = self.y.abs() if self.point is self.y else torch.maximum(self.y.abs(), self.point.abs())
        ratio = error / scale.mul_(settings.rtol).add_(settings.atol + 1e-37)
        if settings.norm:
            return torch.as_tensor(settings.norm(ratio)).abs().to(ratio)
        ratio, sizes, start = ratio.reshape(packing.rows, -1), [], 0
        for (count, width), parts in zip(packing.groups, packing.parts_of_a_number, strict=True):
            runs = ratio if width == ratio.shape[1] else ratio[:, start : start + count * width]
            runs = runs if count == 1 else runs.reshape(count, width)
            size = torch.linalg.vector_norm(runs, dim=1)
            sizes.append((size.max() if self.count == 1 else size) / math.sqrt(width / parts))
            start += count * width
        return sizes[0] if len(sizes) == 1 else torch.stack(sizes).amax(0)

    def watch(self, stage: int) -> None:
        assert self.problem.event
        if not self.replaying:
            with torch.no_grad():
                level = self.problem.event(self.times[stage], self.point).to(self.y.dtype)
            self.pending.append((LEVEL_SLOT, level.reshape(-1) if self.count > 1 else level.min()))

    def disturb(self) -> None:
        y, slope = (x.detach().reshape(self.problem.packing.rows, -1) for x in (self.y, self.k[0]))
        size = (RELATIVE_DISTURBANCE * y.abs().amax(1, True)).clamp(min=self.control.least_disturbance)
        v, rate = y.new_tensor(disturbance(np.arange(y.shape[1]))), torch.ones_like(size)
        for _ in range(2):
            v = self.field(0, (y + size * v).view(self.y.shape)).detach().reshape(y.shape) - slope
            largest = v.nan_to_num(0, 0, 0).abs().amax(1, True)
            v, rate = v / (largest + 1e-37), rate * (largest / size).sqrt()
        if not self.replaying:
            self.pending.append((RATE_SLOT, rate[:, 0] if self.count > 1 else rate.max()))

    def report(self) -> None:
        if self.replaying and self.log:
            self.slots[:, ERROR_SLOT : LEVEL_SLOT + 1] = self.log.pop()
        elif self.pending:
            slots, sizes = zip(*self.pending, strict=True)
            self.pending.clear()
            # The step's one wait for the device.
            measured = [sizes[0].tolist()] if len(sizes) == 1 else torch.stack(sizes).tolist()
            for slot, size in zip(slots, measured, strict=True):
                self.slots[:, slot] = size
        if self.log is not None and not self.replaying:
            self.log.append(self.slots[:, ERROR_SLOT : LEVEL_SLOT + 1].copy())

    def factor(self) -> None:
        assert self.stages
        self.stages.factor(lambda y: self.field(0, y), self.y, self.h)

    def guess(self, stage: int) -> None:
        self.k[stage] = self.k[stage - 1].detach()

    def correct(self, stage: int) -> None:
        assert self.stages
        change = self.stages.correction(self.field(stage, self.point).detach() - self.k[stage])
        self.k[stage] = self.k[stage] + change
        if not self.replaying:
            with torch.no_grad():
                self.pending.append((ERROR_SLOT, self._size(change * self.h * self.scheme.tableau.diagonal)))

    def settle(self, stage: int) -> None:
        assert self.stages
        if torch.is_grad_enabled():
            self.k[stage] = self.stages.settled(lambda y: self.field(stage, y), self.point, self.k[stage])

    def commit(self) -> None:
        clocks, kicks, after = self.clocks, self.problem.forcing.kicks, self.point
        if self.observer:
            self.observer("accept_step", self)
        if kicks is not None and clocks["landed"].any():
            kick = self.by_row(kicks, clocks["stop"] + clocks["landed"]).view(after.shape)
            after = after + (kick if self.count == 1 else torch.where(self.mask("landed"), kick, 0))
        if self.stages and self.control.phase_slack and self.y.requires_grad and self.point.requires_grad:
            slopes = self.k[0].detach(), self.stages.last_slope
            slack = self.y.new_tensor(self.control.phase_slack * clocks["taken"])
            keep_phase(self.y, self.point, slopes, slack[:, None])
        self.outputs.write(self, after)
        first = self.k[-1] if self.control.reuses else self.k[0]
        if self.count > 1 and not clocks["taken"].all():
            taken = self.mask("taken")
            after, first = torch.where(taken, after, self.y), torch.where(taken, first, self.k[0])
        self.y, self.k[0] = after, first
        self.pullbacks += self.scheme.stages - self.control.reuses

    def discard(self) -> None:
        if self.observer:
            self.observer("reject_step", self)

    def retire(self) -> None:
        if self.count == 1:
            self.final = self.y
            return
        ending = self.mask("ending")
        self.final = torch.where(ending, self.y, self.final)
        if self.control.running:
            self.y = torch.where(ending, self.problem.y0.detach(), self.y)
