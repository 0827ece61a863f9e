"""Hands one problem and its executable to the compiled solver, forwards and then backwards."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.backend.lowering import DTYPE_NAMES, Executable, native
from nnode.compiler.backend.unrolling import count_runs
from nnode.compiler.native import threads
from nnode.compiler.native.library import address_of
from nnode.compiler.transfer import HOST, on_host, transferred
from nnode.compiler.verification import flat_constants
from nnode.ode.failures import gradient_over_budget
from nnode.ode.fused import arenas
from nnode.ode.fused.job import Job
from nnode.ode.fused.layout import TIME_INPUT, PathArrays
from nnode.ode.problem import EPSILON, ROW, Outcome, Problem
from nnode.ode.stepping.clock import BINS
from nnode.ode.stepping.controller import Controller
from nnode.ode.stepping.rows import NOT_FINITE
from nnode.ode.stepping.scheme import Scheme

_HUGE_PAGE_BYTES = 2**22


class _Template:
    """The part of a job that follows from the executable and the method, and the arrays that it points to."""

    def __init__(
        self,
        executable: Executable,
        scheme: Scheme,
        groups: tuple[int, ...],
        path_count: int,
        has_event: bool,
    ) -> None:
        tableau, self.native = scheme.tableau, native(Job, executable.dtype)
        self.tables = np.array(executable.input_sizes, np.int64), np.cumsum(groups, dtype=np.int64)
        bounds, slots, weights = scheme.arrays
        self.team = threads.Team(**threads.host_functions())
        self.job = Job(
            program=ctypes.addressof(executable.program),
            size=executable.input_sizes[0],
            input_count=len(executable.input_sizes),
            input_sizes=self.tables[0].ctypes.data,
            path_count=path_count,
            guard_output=(1 + has_event) * (len(executable.output_sizes) > 1 + has_event),
            group_count=len(groups),
            group_ends=self.tables[1].ctypes.data,
            term_bounds=bounds.ctypes.data,
            term_slots=slots.ctypes.data,
            term_weights=weights.ctypes.data,
            residual_weights=scheme.residual_weights.ctypes.data,
            diagonal=tableau.diagonal,
            solution_weight_sum=sum(map(abs, tableau.b)),
            error_weight_sum=sum(map(abs, tableau.error or ())),
            smallest_normal=torch.finfo(executable.dtype).tiny,
            worker=address_of(self.native.work),
        )
        sizes = (0, *executable.input_sizes, self.job.size)
        self.sample_ends = list(accumulate(executable.program.rows * size for size in sizes))
        self.steps = 0
        """In the last solve. It sizes the next one's tape, and changes no result beyond rounding."""


_template = lru_cache(256)(_Template)


def _address(array: np.ndarray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # quicker than `array.ctypes.data`


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _empty_outputs(shape: tuple[int, ...], y0: Tensor) -> Tensor:
    """NumPy asks for huge pages, and faults on small ones would take longer than a large solve."""
    if shape[0] * y0.nbytes < _HUGE_PAGE_BYTES:
        return y0.new_empty(shape)
    return torch.from_numpy(np.empty(shape, DTYPE_NAMES[y0.dtype]))


class Launch:
    """One fused solve, on the host wherever the problem's tensors are. It keeps alive all that its job points
    to, apart from the outputs.

    Args:
        problem: What to solve.
        executable, captured, numbers: The compiled term, as `Specialiser.executable` gives them.
        groups: The lengths of the runs of a row's features that the error norm takes one by one.
        keeps_stages: Whether `backward` may be called.
        may_alias: As in `Controller`.
    """

    arena = None

    def __init__(
        self,
        problem: Problem,
        executable: Executable,
        captured: list[Tensor],
        numbers: Sequence[float],
        groups: tuple[int, ...],
        keeps_stages: bool,
        may_alias: bool,
    ) -> None:
        self.problem = problem
        self.executable = executable
        self.captured = captured
        self.keeps_stages, self.may_alias = keeps_stages, may_alias
        self.template = _template(
            executable, problem.scheme, groups, len(problem.term.paths), problem.term.event is not None
        )
        self.job = job = Job.from_buffer_copy(self.template.job)
        self.team = threads.Team.from_buffer_copy(self.template.team)
        self.address, self.native = ctypes.addressof(job), self.template.native
        inputs = [x.detach() for x in problem.inputs()]
        tensors = on_host([*inputs, *captured])
        self.flat = flat_constants(tensors[len(inputs) :], numbers, executable.dtype)
        self.widens = executable.dtype != problem.y0.dtype
        tensors = [self._widened(x) for x in tensors[: len(inputs)]]
        self.y0 = tensors[0]
        self.impulses = None if problem.impulses is None else tensors[1]
        job.team = ctypes.addressof(self.team)
        job.flat = self.flat.data_ptr()
        job.y0 = self.y0.data_ptr()
        job.impulses, job.output_orders = _pointer(self.impulses), problem.output_orders
        self.reads_time = executable.used_inputs[TIME_INPUT]
        job.in_lockstep = not (
            problem.scheme.tableau.adaptive or problem.schedule.ragged or problem.term.event
        )
        self._set_tolerances()
        self.coefficients: list[Tensor] = []
        if problem.term.paths:
            self._set_paths(tensors[-len(problem.term.paths) :])

    def _widened(self, x: Tensor) -> Tensor:
        """Contiguous, and in the program's dtype."""
        return (x.to(self.executable.dtype) if self.widens else x).contiguous()

    def _set_tolerances(self) -> None:
        settings, job, y0 = self.problem.settings, self.job, self.y0
        job.phase_limit = settings.phase_limit() if job.diagonal else 0.0
        if type(settings.rtol) is float and type(settings.atol) is float:
            job.rtol, job.atol = settings.rtol, settings.atol
            return
        each = settings.rtol, settings.atol + job.smallest_normal
        self.tolerances = torch.stack(
            [torch.as_tensor(x, dtype=y0.dtype, device=HOST).expand(y0.shape) for x in each]
        )
        job.atol, job.tolerances = 1.0, self.tolerances.data_ptr()

    def _set_paths(self, coefficients: Sequence[Tensor]) -> None:
        """Each row gets a copy of a shared path, so that no two threads add to one gradient."""
        paths, rows = self.problem.term.paths, self.executable.program.rows
        self.paths = (PathArrays * len(paths))()
        for arrays, path, values in zip(self.paths, paths, coefficients, strict=True):
            values = values[:, :, None].expand(-1, -1, rows, -1) if path.shared else values
            self.coefficients.append(values.contiguous())
            arrays.coefficients = self.coefficients[-1].data_ptr()
            arrays.powers = values.shape[1]
            arrays.size = values[0, 0].numel() // rows
        self.job.paths = ctypes.addressof(self.paths)

    def forward(self, sample_times: np.ndarray | None) -> Outcome:
        """Solve. The outcome is on the host, and is whole only if `missed_branch` is False."""
        problem = self.problem
        job = self.job
        program = self.executable.program
        template = self.template
        self.fields = problem.controller_fields(sample_times)
        self.controller = controller = Controller(
            **{name: _address(x) if type(x) is np.ndarray else x for name, x in self.fields.items()}
        )
        controller.needs_stage_times = self.reads_time or controller.has_event
        controller.keeps_stages, controller.epsilon = self.keeps_stages, EPSILON[self.y0.dtype]
        if self.keeps_stages and controller.adaptive:
            tolerances = problem.settings.derivative_tolerances(self.y0.dtype, self.executable.smooth)
            controller.cotangent_rtol, controller.cotangent_atol, controller.cotangent_floor = tolerances
            controller.may_alias = self.may_alias
            controller.term_lanes = program.lanes
            controller.term_count = program.projection_count * program.lanes
        ys = _empty_outputs(problem.output_shape(), self.y0)
        final = torch.empty_like(self.y0)
        self.rows = np.empty(program.rows, ROW)
        self.samples = np.empty(template.sample_ends[-1], DTYPE_NAMES[self.y0.dtype])
        self.step_profile = np.zeros(2 * BINS) if controller.sample_count and program.rows > 1 else None
        job.controller = ctypes.addressof(controller)
        job.ys = ys.data_ptr()
        job.final = final.data_ptr()
        job.rows = _address(self.rows)
        job.samples = _address(self.samples)
        job.steps = template.steps
        job.step_profile = None if self.step_profile is None else _address(self.step_profile)
        work = (template.steps or 8) * controller.stages * program.cost * program.rows // program.lanes
        self.team.size = min(threads.available(), 1 + work // threads.WORK_FOR_A_THREAD)
        self.scratch_bytes = self.native.plan(self.address)
        self.arena = arenas.take(self.scratch_bytes)
        job.arena = self.arena[1]
        status = self.native.forward(self.address)
        if self.team.cancelled:
            self.native.free_snapshots(self.address)  # now, so that the handler has memory to work with
            raise MemoryError("The states that the gradient of this solve needs do not fit in memory.")
        if status >= NOT_FINITE and job.in_lockstep:  # only rows on their own show which of them fail
            self._release_memory()
            job.in_lockstep = False
            return self.forward(sample_times)
        template.steps = job.steps
        count_runs(self.executable, job.evaluations * job.tile_count)
        if self.widens:
            return Outcome(ys.float(), final.float(), self.rows, status, final)
        return Outcome(ys, final, self.rows, status)

    def missed_branch(self) -> bool:
        """Whether the solve came to a branch of the field that the executable does not have."""
        return self.job.missed_row < self.executable.program.rows

    def sampled_arguments(self, like: Sequence[Tensor], shared: Sequence[bool]) -> list[Tensor]:
        """The term's arguments at each row's last evaluation, in the shapes and dtypes of `like`.

        Those that are `shared` come from the row that missed a branch, or else from the last.
        """
        rows = self.executable.program.rows
        row, arguments = min(self.job.missed_row, rows - 1), []
        for (first, end), x, is_shared in zip(
            pairwise(self.template.sample_ends), like, shared, strict=False
        ):
            values = self.samples[first:end]
            values = values.reshape(rows, -1)[row] if is_shared else values
            values = values.astype(np.float32) if self.widens else values
            is_sampled = x.dtype == self.problem.y0.dtype
            arguments.append(torch.from_numpy(values.reshape(x.shape)) if is_sampled else x.detach())
        return arguments if self.problem.y0.is_cpu else transferred(arguments, [x.device for x in like])

    def sampled_slope_error(self, slope: Tensor) -> float:
        """The largest difference from the slopes of those evaluations, relative to the largest of `slope`."""
        values = self._widened(slope.detach().cpu())
        return self.native.sampled_slope_error(self.address, values.data_ptr())

    def backward(
        self, by_outputs: Tensor | None, by_final: Tensor | None, retain: bool
    ) -> list[Tensor | None]:
        """Pull back the cotangents of `ys` and `final`, to the problem's inputs and then the captured
        tensors."""
        job, inputs = self.job, self.problem.inputs()
        cotangents = [None if x is None else self._widened(x) for x in on_host([by_outputs, by_final])]
        job.ys_cotangent, job.final_cotangent = map(_pointer, cotangents)
        given = [self.y0, *([] if self.impulses is None else [self.impulses]), *self.coefficients]
        gradients: list[Any] = [
            torch.zeros_like(x) if real.requires_grad else None for x, real in zip(given, inputs, strict=True)
        ]
        job.y0_gradient = _pointer(gradients[0])
        job.impulse_gradient = (self.impulses is not None and _pointer(gradients[1])) or None
        first_path = len(given) - len(self.coefficients)
        for n, gradient in enumerate(gradients[first_path:]):
            self.paths[n].gradient = _pointer(gradient)
        flat_gradient = torch.zeros_like(self.flat)
        job.flat_gradient = flat_gradient.data_ptr()
        self.team.size = min(self.team.size, threads.available())
        self.native.backward(self.address)
        if job.exhausted:
            raise gradient_over_budget(self.problem)
        for n, path in enumerate(self.problem.term.paths, first_path):
            gradients[n] = gradients[n].sum(2) if path.shared and gradients[n] is not None else gradients[n]
        gradients += internals.split_like(flat_gradient, self.captured) if self.captured else ()
        sources = (*inputs, *self.captured)
        if self.widens:
            gradients = [g if g is None else g.to(x.dtype) for g, x in zip(gradients, sources, strict=True)]
        return transferred(gradients, [x.device for x in sources])

    @property
    def evaluations(self) -> int:
        """Of the slowest tile, in the last pass."""
        return self.job.evaluations

    def _release_memory(self, give_back: Any = arenas.give_back) -> None:
        if self.arena:
            self.native.free_snapshots(self.address)
            give_back(self.arena)
            self.arena = None

    __del__ = _release_memory
