"""A whole solve on the fused executor: compile the field, follow its branches, and check the result
against it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from nnode.compiler.backend.program import Program
from nnode.compiler.errors import MixesRows, Unsupported
from nnode.compiler.native import threads
from nnode.compiler.specialising import Binding, Cache
from nnode.compiler.translation.function import Rows
from nnode.ode.fused.checking import check_against_field
from nnode.ode.fused.launch import Launch
from nnode.ode.inspection import Inspection
from nnode.ode.problem import Outcome, Problem
from nnode.ode.resting import denser_sample_times
from nnode.ode.stats import Stats
from nnode.ode.widening import needs_float64

_MAX_COUPLED = 2048
"""Rows that mix become one row, up to so many numbers. Past that, torch is as fast."""
_MAX_STIFF_STATES = 128
_MAX_RATES = 64
"""A parameter of up to so many numbers is taken to hold rate constants."""
_MAX_BRANCHES = 8
_ENOUGH_ROWS = 16
_MAX_TRANSFERRED = 2**18
"""A larger state stays on its device, whatever the field."""
_WORK_OF_A_LAUNCH = 30_000
"""The vector operations that a host thread does in the time that torch takes to launch a kernel on a GPU."""
_LAUNCHES_OF_A_STAGE = 10
"""The stepper's own, beside the field's."""
_FASTER_ON_DEVICE = "it is so large that its own device is faster"


def obstacle(problem: Problem) -> str | None:
    """What rules out the fused executor, whatever the field."""
    settings, y0 = problem.settings, problem.y0
    if settings.executor == "torch":
        return 'executor="torch" was asked for'
    if y0.is_meta or type(y0) not in (Tensor, torch.nn.Parameter):
        return f"the state is a {type(y0).__name__} on {y0.device.type}"
    if not y0.is_cpu and y0.numel() > _MAX_TRANSFERRED:
        return _FASTER_ON_DEVICE
    if not problem.packing.plain and any(x != y0.dtype for x in problem.packing.dtypes):
        return "the state is not all float32 or all float64"
    if settings.observer or settings.norm:
        return "it has callbacks or a norm of its own"
    if torch.is_autocast_enabled(y0.device.type):
        return "autocast is on"
    return "it is being traced" if torch.jit.is_tracing() else None


def _divisions(problem: Problem) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the ways to split the state into rows, best first, as (rows, group sizes).

    A row's error is the largest among its groups of features.
    """
    packing, term, y0 = problem.packing, problem.term, problem.y0
    groups = tuple(width for count, width in packing.groups for _ in range(count))
    if not (term.event and not term.time_shape and packing.rows > 1):  # one event for all rows couples them
        if packing.plain and not term.time_shape and packing.rows < _ENOUGH_ROWS and y0.ndim > 2:
            # In a state such as [samples, batch, features], the rows may lie along several axes.
            counts = list(accumulate(y0.shape[:-1], mul))
            rows = next((count for count in counts if count >= _ENOUGH_ROWS), counts[-1])
            if rows > packing.rows and not (
                term.event or problem.independent or any(not p.shared for p in term.paths)
            ):
                yield rows, (y0.numel() // rows,)
        yield packing.rows, groups
    if packing.rows > 1 and not problem.needs_own_steps() and y0.numel() <= _MAX_COUPLED:
        yield 1, groups * packing.rows


def _host_is_faster(program: Program, launches: int) -> bool:
    """Whether the host evaluates the program in less time than so many kernels take to launch.

    A field that small leaves a GPU idle, so the time there does not depend on its size.
    """
    tiles = -(-program.rows // program.lanes)
    work = program.cost * -(-tiles // threads.available())
    return work <= _WORK_OF_A_LAUNCH * (launches + _LAUNCHES_OF_A_STAGE)


def _rows(problem: Problem, inspection: Inspection, count: int) -> Rows:
    widens = needs_float64(problem)
    return Rows(count, inspection.shared_arguments(), torch.float64 if widens else problem.y0.dtype, widens)


def _launch(problem: Problem, inspection: Inspection, bindings: list[Binding]) -> Launch:
    """Compile the field for the first split whose rows it does not mix, and return the solve, not yet run."""
    is_implicit = bool(problem.scheme.tableau.diagonal)
    differentiated = inspection.differentiated()
    for count, groups in _divisions(problem):
        if is_implicit and sum(groups) > _MAX_STIFF_STATES:
            raise Unsupported("its Jacobian is so large that torch is faster")
        rows = _rows(problem, inspection, count)
        try:
            compiled = inspection.specialiser.executable(bindings, rows, differentiated, is_implicit)
        except MixesRows:
            continue
        if not (problem.y0.is_cpu or _host_is_faster(compiled[0].program, len(inspection.call.records))):
            raise Unsupported(_FASTER_ON_DEVICE)
        may_alias = inspection.needs_gradient and problem.scheme.tableau.adaptive and inspection.may_alias()
        return Launch(problem, *compiled, groups, inspection.needs_gradient, may_alias)
    raise MixesRows


def _solve_all_branches(
    launch: Launch, inspection: Inspection, bindings: list[Binding]
) -> tuple[Launch, Outcome]:
    """Solve. If a guard fails, trace the field at that state, add that branch to `bindings`, and begin
    again.

    It also begins again, once, if a row at rest may have stepped over an input.
    """
    problem = launch.problem
    sample_times = launch.problem.schedule.outputs
    is_dense = False
    while True:
        outcome = launch.forward(sample_times if launch.reads_time else None)
        if launch.missed_branch():
            arguments = launch.sampled_arguments(inspection.call.arguments, inspection.shared_arguments())
            bindings.append(inspection.specialiser.trace(arguments, inspection.differentiated()))
            if len(bindings) > _MAX_BRANCHES or any(
                x.interned is bindings[-1].interned for x in bindings[:-1]
            ):
                raise Unsupported("it takes too many branches on values that it reads into Python")
        elif is_dense or (denser := denser_sample_times(launch.step_profile, sample_times)) is None:
            return launch, outcome
        else:
            sample_times, is_dense = denser, True
        launch = _launch(problem, inspection, bindings)


@dataclass
class _Failure:
    """A field that keeps failing after it was traced is tried ever less often, so as to waste few solves."""

    reason: str
    solves_to_skip: int = 0
    next_pause: int = 0


_failures = Cache()
"""By the key of the field's first call."""


def solve_fused(problem: Problem, inspection: Inspection, stats: Stats) -> tuple[Outcome, Launch]:
    """Raises `Unsupported` if the field must run on torch.

    Its counters are then as its first call left them.
    """
    if not inspection.only_counts():
        raise Unsupported("it has a side effect on Python objects, other than counting its calls")
    failure = _failures.get(inspection.call.key) if _failures else None
    if failure and failure.solves_to_skip:
        failure.solves_to_skip -= 1
        raise Unsupported(failure.reason)
    if needs_float64(problem):
        # Arithmetic on rate constants is then compiled too, and not left to torch in float32.
        inspection.specialiser.variables = [x for x in inspection.parameters if x.numel() <= _MAX_RATES]
    calls, is_launched = 1, False
    try:
        bindings = [inspection.specialiser.bind(inspection.call, inspection.differentiated())]
        launch, is_launched = _launch(problem, inspection, bindings), True
        launch, outcome = _solve_all_branches(launch, inspection, bindings)
        if launch.evaluations > 1:  # else the first call was the only one
            check_against_field(
                inspection, launch, bindings, _rows(problem, inspection, launch.executable.program.rows)
            )
        calls = launch.evaluations
    except Unsupported as refusal:
        if is_launched:
            pause = failure.next_pause if failure else 0
            _failures.remember(inspection.call.key, _Failure(str(refusal), pause, 2 * pause + 1))
        raise
    finally:
        inspection.counters.set_to(calls)
    bindings[0].count(calls - 1)
    stats.evaluations += calls
    stats.scratch_bytes = launch.scratch_bytes
    if not problem.y0.is_cpu:
        outcome.ys, outcome.final = outcome.ys.to(problem.y0.device), outcome.final.to(problem.y0.device)
    return outcome, launch
