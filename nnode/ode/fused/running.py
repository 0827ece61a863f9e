"""A whole solve on the fused executor, as one node of autograd's graph."""

import ctypes
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.ode.eager.running import run_eagerly
from nnode.ode.fused import arenas, threads
from nnode.ode.fused.job import Job
from nnode.ode.fused.layout import Layout
from nnode.ode.fused.program import DTYPE_NAMES, Program
from nnode.ode.fused.recording import Recording, play
from nnode.ode.native.library import library
from nnode.ode.problem import CLOCK, Outcome, Problem, address
from nnode.ode.signals import Forcing
from nnode.ode.stats import Stats

_WORTH_A_THREAD = 30_000
"""Vector operations in a solve."""
_PAIR = ctypes.c_double * 2
_TYPECODES = {torch.float32: "f", torch.float64: "d"}
_flatten, _unflatten = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if x is None else x.data_ptr() for x in tensors]


def _outputs(count: int, y0: Tensor) -> Tensor:
    """NumPy asks for huge pages, and faults on small ones would take longer than a large solve."""
    if count * y0.nbytes < 2**22:
        return y0.new_empty(count, *y0.shape)
    return torch.from_numpy(np.empty((count, *y0.shape), DTYPE_NAMES[y0.dtype]))


class _Run:
    """The native state of one solve. It keeps alive all that its layout points to, apart from the outputs."""

    arena = None

    def __init__(self, program: Program, problem: Problem, recording: Recording, stats: Stats) -> None:
        self.program, self.problem, self.stats = program, problem, stats
        self.calls, self.results, self.numbers = recording.calls, recording.results, recording.numbers
        self.native = library(Job, DTYPE_NAMES[program.dtype])

    def forward(
        self, data: Sequence[Tensor | None], captured: Sequence[Tensor], taping: bool
    ) -> tuple[Tensor, Tensor]:
        program, problem, native = self.program, self.problem, self.native
        settings, scheme, y0, dtype = problem.settings, problem.scheme, problem.y0, program.dtype
        self.layout = layout = Layout.from_buffer_copy(program.layout)
        self.control = problem.control()
        self.control.timed, self.control.guarded = program.timed, taping and scheme.tableau.adaptive
        self.data: list[Any] = [None if x is None else x.contiguous().data for x in data]
        layout.y0, layout.levels, layout.slopes, layout.kicks = _addresses(self.data)
        numbers = torch.frombuffer(array(_TYPECODES[dtype], self.numbers + program.literals), dtype=dtype)
        flat = _flatten([*captured, numbers])
        self.flat = flat if flat.dtype == dtype else flat.to(dtype)
        if type(settings.rtol) is float and type(settings.atol) is float:
            tolerances: Any = _PAIR(settings.rtol, settings.atol)
        else:
            each = [
                torch.as_tensor(x, dtype=dtype).expand(y0.shape).reshape(-1)
                for x in (settings.rtol, settings.atol)
            ]
            tolerances = (ctypes.c_double * (2 * layout.size))(
                *torch.cat([x[: layout.size] for x in each]).tolist()
            )
            layout.tolerance_stride = 1
        layout.rtol = ctypes.addressof(tolerances)
        layout.atol = layout.rtol + ctypes.sizeof(tolerances) // 2
        ys, final = _outputs(self.control.output_count, y0), torch.empty_like(self.data[0])
        self.clocks = np.empty(layout.rows, CLOCK)
        layout.control, layout.scheme, layout.terms = ctypes.addressof(self.control), *scheme.addresses[:2]
        layout.flat, layout.ys, layout.final = self.flat.data_ptr(), ys.data_ptr(), final.data_ptr()
        layout.clocks, layout.taping = address(self.clocks), taping
        steps = program.steps.get(scheme, 0)
        work = (steps or 8) * scheme.stages * program.cost * layout.rows // layout.lanes
        self.job = job = Job(
            ctypes.addressof(layout), min(threads.available(), 1 + work // _WORTH_A_THREAD), steps
        )
        self.address = ctypes.addressof(job)
        self.stats.scratch_bytes = native["plan"](self.address)
        arena = arenas.take(self.stats.scratch_bytes)
        job.arena = arena[1]
        native["prepare"](self.address)
        self.arena = arena
        self.status = self._pass()
        program.steps[scheme] = job.steps
        self.stats.evaluations += job.evaluations
        return ys, final

    def _pass(self) -> int:
        threads.run_on(min(self.job.threads, threads.available()), self.native["work"], self.address)
        return self.native["gather"](self.address)

    def backward(
        self, cotangents: Sequence[Tensor | None], needs: Sequence[bool], captured: Sequence[Tensor]
    ) -> list[Any]:
        layout = self.layout
        cotangents = [None if x is None else x.contiguous() for x in cotangents]
        layout.ys_bar, layout.final_bar = _addresses(cotangents)
        wanted = needs[0], needs[1] or needs[2], needs[2], needs[3]
        bars = [
            torch.zeros_like(x) if x is not None and need else None
            for x, need in zip(self.data, wanted, strict=True)
        ]
        layout.y0_bar, layout.levels_bar, layout.slopes_bar, layout.kicks_bar = _addresses(bars)
        flat_bar = torch.zeros_like(self.flat)
        layout.flat_bar = flat_bar.data_ptr()
        self._pass()
        self.stats.count_backward(self.job.evaluations)
        return [*bars, *_unflatten(flat_bar, list(captured))]

    def backward_with_graph(
        self, cotangents: Sequence[Tensor | None], needs: Sequence[bool], saved: Any
    ) -> list[Any]:
        """For second derivatives, the torch executor solves again, with the recording as its field."""
        # New objects keep a tensor that was derived from another from being counted twice.
        inputs = [x.view(x.shape) if need else x for x, need in zip(saved, needs, strict=True)]

        def results(*arguments: Tensor) -> list[Tensor]:
            tables = list(arguments), inputs[4:], self.numbers
            return play(
                self.calls, self.results, tables, lambda func, args, keywords: func(*args, **keywords)
            )

        problem = self.problem
        settings = replace(problem.settings, gradient="backprop")
        problem = replace(
            problem,
            field=lambda *x: results(*x)[0],
            y0=inputs[0],
            forcing=Forcing(*inputs[1:4]),
            settings=settings,
        )
        outcome = run_eagerly(problem, self.layout.rows if problem.time_shape else 1, Stats(1))
        pairs = zip((outcome.ys, outcome.final), cotangents, strict=True)
        outputs, seeds = zip(*((x, bar) for x, bar in pairs if bar is not None), strict=True)
        wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
        found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=True, allow_unused=True))
        return [next(found) if need else None for need in needs]

    def __del__(self, give_back: Any = arenas.give_back) -> None:
        if self.arena:
            self.native["forget"](self.address)
            give_back(self.arena)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.run = run
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return run.forward(inputs[:4], inputs[4:], True)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved, run, needs = ctx.saved_tensors, ctx.run, ctx.needs_input_grad[1:]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.run = None  # the tape goes now, though the outputs may keep this node
        if cotangents[0] is None and cotangents[1] is None:
            return (None,) * (1 + len(needs))
        if torch.is_grad_enabled() or not torch._C._has_storage(cotangents[cotangents[0] is None]):
            with torch.enable_grad():
                return None, *run.backward_with_graph(cotangents, needs, saved)
        return None, *run.backward(cotangents, needs, saved[4:])


# Function.apply first looks for torch.func's wrappers, which never get here.
_apply = super(torch.autograd.Function, _Solve).apply


def run_fused(program: Program, problem: Problem, recording: Recording, stats: Stats) -> Outcome:
    run, forcing = _Run(program, problem, recording, stats), problem.forcing
    inputs = (problem.y0, forcing.levels, forcing.slopes, forcing.kicks, *recording.captured)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
        ys, final = _apply(run, *inputs)
    else:
        ys, final = run.forward(inputs[:4], recording.captured, False)
    return Outcome(ys, final, run.clocks, run.status)
