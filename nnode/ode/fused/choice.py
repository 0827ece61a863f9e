"""Decides, by a fixed rule, whether a field runs fused. What a recording cannot prove stays on torch."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from nnode.ode.fused.builder import MixesRows, Unfusable
from nnode.ode.fused.program import Program, translate
from nnode.ode.fused.recording import OffScript, Recording
from nnode.ode.fused.running import run_fused
from nnode.ode.problem import Problem, Settings
from nnode.ode.reach import Reach
from nnode.ode.schedule import Schedule
from nnode.ode.scheme import scheme_named
from nnode.ode.signals import Forcing
from nnode.ode.stats import Stats

_MOST_VERDICTS = 256
_MOST_STIFF_STATES = 128


@dataclass(slots=True)
class Verdict:
    """What is known of all fields with one key."""

    program: Program | None = None
    reason: str | None = None
    mixes_rows: bool | None = None
    autonomous: bool = False
    script: Recording | None = None


_verdicts: dict[Any, Verdict] = {}
_last_fused: dict[Any, tuple[Recording, Any, Verdict]] = {}


def obstacle(problem: Problem) -> str | None:
    """What rules out the fused executor, whatever the field."""
    settings, y0 = problem.settings, problem.y0
    if settings.executor == "torch":
        return 'executor="torch" was asked for'
    if not y0.is_cpu or type(y0) not in (Tensor, torch.nn.Parameter):
        return f"the state is a {type(y0).__name__} on {y0.device.type}"
    if not problem.packing.plain and any(x != y0.dtype for x in problem.packing.dtypes):
        return "the state is not all float32 or all float64"
    if settings.observer or settings.norm:
        return "it has callbacks or a norm of its own"
    if problem.schedule.stop_shifts is not None:
        return "t needs a gradient"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    ):
        return "it is being transformed or traced"
    for tolerance in (settings.rtol, settings.atol):
        if isinstance(tolerance, Tensor) and (tolerance != tolerance[:1] if y0.ndim else tolerance < 0).any():
            return "its tolerances differ from row to row"
    return None


def _record(
    problem: Problem, arguments: Sequence[Tensor], script: Recording | None = None
) -> tuple[Recording, Tensor]:
    with Recording(arguments, script) as recording:
        results = [problem.field(*arguments)]
        if problem.event:
            results.append(problem.event(*arguments[:2]))
    recording.finish(results)
    return recording, results[0]


def _remember(memory: dict[Any, Any], key: Any, value: Any) -> None:
    memory[key] = value
    if len(memory) > _MOST_VERDICTS:
        memory.pop(next(iter(memory.copy())), None)


def _situation(problem: Problem, reach: Reach) -> Any:
    """All that a verdict depends on, apart from the recording."""
    levels = problem.forcing.levels
    arguments = problem.packing, problem.time_shape, problem.time_dtype, levels is None or levels.shape[1:]
    demands = problem.needs_own_steps(), problem.event is None, problem.scheme.tableau.diagonal
    return tuple(reach.code), arguments, demands


def choose(problem: Problem, stats: Stats) -> tuple[Verdict, Recording, Tensor]:
    """Calls the field. Sets `stats.reason` if it must stay on torch, and then returns the first slope too.

    A field that fused the last time is called on hollow tensors, since all that is needed is to see that it
    does the same, and which tensors it now uses.
    """
    reach = Reach(problem.f, problem.event)
    situation = _situation(problem, reach)
    known, rehearsal = None if stats.reason or reach.hooked else _last_fused.get(situation), None
    if known:
        script, key, verdict = known
        stats.evaluations += 1
        with suppress(OffScript, Exception):  # the real call will raise what is to be raised
            rehearsal, slope = _record(
                problem, script.values[: 2 + (problem.forcing.levels is not None)], script
            )
        if rehearsal and rehearsal.key() == key and not (rehearsal.reason or reach.obstacle()):
            problem.autonomous = verdict.autonomous
            return verdict, rehearsal, slope
        _last_fused.pop(situation, None)
    arguments = problem.arguments()
    recording, slope = _record(problem, arguments)
    stats.evaluations += 1
    stats.reason = stats.reason or reach.obstacle() or recording.reason
    if known and rehearsal and stats.reason:
        # The field may have kept a hollow tensor, so fill those in and retire them.
        known[2].script = None
        for hollow, value in zip(rehearsal.values, recording.values, strict=False):
            hollow.data = value.detach()
    key = recording.key()
    verdict = _verdicts.pop((key, situation), Verdict())
    _remember(_verdicts, (key, situation), verdict)
    if problem.scheme.tableau.diagonal:
        verdict.autonomous = not (reach.hooked or reach.scripted) and recording.ignores_time()
        problem.autonomous = verdict.autonomous
    if not (stats.reason or verdict.program or verdict.reason):
        slope = slope.clone()  # the field may return the same buffer when it is verified
        try:
            verdict.program = _program(problem, recording, len(arguments))
        except Unfusable as refusal:
            verdict.reason = str(refusal)
    stats.reason = stats.reason or verdict.reason
    if not stats.reason:
        verdict.script = verdict.script or recording.as_script()
        _remember(_last_fused, situation, (verdict.script, key, verdict))
    return verdict, recording, slope


def _program(problem: Problem, recording: Recording, inputs: int) -> Program:
    packing = problem.packing
    program = translate(recording, inputs, packing.rows, packing.groups, problem.needs_own_steps())
    if problem.scheme.tableau.diagonal and program.layout.size > _MOST_STIFF_STATES:
        raise Unfusable("its Jacobian is so large that torch is faster")
    if problem.event and not problem.time_shape and program.layout.rows > 1:
        raise Unfusable("one event ends all rows")
    _verify(program, problem, recording)
    return program


def shows_mixing(problem: Problem, recording: Recording) -> bool:
    """Whether the recorded ops mix rows, which values need not show at any one point."""
    if recording.reason or not problem.y0.is_cpu:
        return False
    try:
        translate(recording, len(problem.arguments()), problem.packing.rows, problem.packing.groups, True)
    except Unfusable as refusal:
        return isinstance(refusal, MixesRows)
    return False


def _generators() -> Any:
    return random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]


def _verify(program: Program, problem: Problem, recording: Recording) -> None:
    """At a second point, the field must do just the same, and the program must give its value.

    This catches what leaves no trace in a recording, such as a number from `random` or TorchScript.
    """
    schedule, y0 = problem.schedule, problem.y0.detach()
    start = schedule.inside[:, None]
    # One long Euler step, in which the slope drowns the state.
    times = np.concatenate([start, start + 2.0**40], 1)
    noise = torch.rand(2, *y0.shape, generator=torch.Generator().manual_seed(0), dtype=y0.dtype)
    levels = problem.forcing.levels
    trial = replace(
        problem,
        y0=y0 * (1 + 0.1 * noise[0]) + 0.01 * noise[1],
        schedule=Schedule(times, times, schedule.sign, schedule.dtype),
        scheme=scheme_named("euler"),
        settings=Settings(0.0, 0.0),
        forcing=Forcing(None if levels is None else 1.01 * levels.detach()[:1] + 0.01),
    )
    generators = _generators()
    again, slope = _record(trial, trial.arguments())
    if _generators() != generators:
        raise Unfusable("it draws random numbers")
    pairs = zip(again.captured, recording.captured, strict=False)
    if (
        again.key() != recording.key()
        or not np.array_equal(again.numbers, recording.numbers, equal_nan=True)
        or not all(a is b or torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)
    ):
        raise Unfusable("it depends on t, y or chance in a way that torch does not show")
    with torch.no_grad():
        end = run_fused(program, replace(trial, event=None), again, Stats(1)).ys[1]
        fused, slope = (end - trial.y0) * (schedule.sign * 2.0**-40), slope.detach()
        scale = slope.nan_to_num(0, 0, 0).abs().max() + 2.0**-40 * trial.y0.nan_to_num(0, 0, 0).abs().max()
        wrong = (fused - slope).abs() > torch.finfo(y0.dtype).eps ** 0.4 * scale
        if ((wrong | (fused.isnan() != slope.isnan())) & (slope.abs() < 1e20) & trial.y0.isfinite()).any():
            raise Unfusable("its program does not give the value that torch does")
