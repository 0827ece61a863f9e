"""Runs a problem on the executor that suits it, and gives the result its gradient."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.errors import Unsupported
from nnode.compiler.native import threads
from nnode.compiler.tracing.dispatcher import refuse_tracing
from nnode.ode import transforms
from nnode.ode.eager.running import solve_on_torch
from nnode.ode.eager.swept import Swept
from nnode.ode.failures import failure
from nnode.ode.fused.launch import Launch
from nnode.ode.fused.running import obstacle, solve_fused
from nnode.ode.inspection import Inspection
from nnode.ode.problem import ROW, Outcome, Problem
from nnode.ode.stats import Stats
from nnode.ode.stepping.rows import NOT_FINITE
from nnode.ode.time_gradients import shifted_outputs, with_shift_as_input
from nnode.ode.widening import widened_for_torch

_FIELD_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


def run(problem: Problem, stats: Stats) -> Outcome:
    """Solve, and raise a `SolverError` if a row fails, unless the settings say to flag it."""
    outcome = _isolated(_run, problem, stats)
    stats.rows = outcome.rows
    if outcome.status >= NOT_FINITE and not problem.settings.flags_failures:
        stats.finish()
        raise failure(problem, outcome)
    return outcome


def _isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function out of reach of what would upset a solve.

    `checkpoint` expects a repeated call to save the same tensors, and a first solve saves more. A forked
    child has lost its parent's threads, and torch would wait for them for ever.
    """
    hooks = internals.suspend_saved_tensor_hooks()
    thread_count = torch.get_num_threads() if threads.is_forked() else 1
    try:
        if thread_count > 1:
            torch.set_num_threads(1)
        return function(*arguments)
    finally:
        if thread_count > 1:
            torch.set_num_threads(thread_count)
        internals.resume_saved_tensor_hooks(hooks)


def never_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a public function, which neither `torch.compile` nor nnode's compiler then traces into."""
    disabled = cache(lambda: torch.compiler.disable(function))  # it would import the compiler, so not before

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        refuse_tracing("it holds a solve")
        return (disabled() if internals.dynamo_is_loaded() else function)(*arguments, **keywords)

    return call


def _run(problem: Problem, stats: Stats) -> Outcome:
    y0 = problem.y0
    if problem.scheme.tableau.adaptive:
        problem.settings.check_tolerances()
    if not y0.numel():
        return Outcome(y0.expand(problem.output_shape()), y0, np.zeros(1, ROW), 0)
    try:
        in_tau, inspection = _inspected(problem)
    except _FIELD_ERRORS as error:
        if not problem.term.time_shape or problem.needs_own_steps():
            raise
        # The field may have been written for a scalar t.
        problem = replace(problem, term=replace(problem.term, time_shape=()), independent=False)
        try:
            in_tau, inspection = _inspected(problem)
        except _FIELD_ERRORS as second:
            raise (second if isinstance(second, AssertionError) else error) from None
    outcome = _execute(in_tau, inspection, stats)
    if in_tau is not problem:
        outcome.ys = shifted_outputs(problem, outcome.ys)
    return outcome


def _inspected(problem: Problem) -> tuple[Problem, Inspection]:
    in_tau = problem if problem.schedule.stop_shifts is None else with_shift_as_input(problem)
    return in_tau, Inspection(in_tau)


def _execute(problem: Problem, inspection: Inspection, stats: Stats) -> Outcome:
    is_transformed = internals.func_transform_is_active()
    if (is_transformed or internals.forward_ad_is_active()) and transforms.applies(problem, inspection):
        return transforms.solve(problem, inspection, stats, run)
    sweep: Launch | Swept | None = None
    stats.reason = "it branches on a value, within torch.func" if is_transformed else obstacle(problem)
    if not stats.reason:
        try:
            outcome, sweep = solve_fused(problem, inspection, stats)
            stats.executor = "fused"
        except Unsupported as refusal:
            stats.reason = str(refusal)
    if stats.reason and (wide := widened_for_torch(problem, inspection)):
        return _execute_widened(wide, stats)
    if stats.reason:
        outcome, sweep = solve_on_torch(problem, inspection, stats)
    stats.evaluations += not isinstance(sweep, Launch)  # the first call, which a compiled solve repeats
    if sweep and inspection.needs_gradient:
        swept = sweep.captured if isinstance(sweep, Launch) else sweep.parameters.tensors
        # A second derivative is taken by what the field captures, and not by what it computes from that.
        known = set(map(id, inspection.parameters))
        inspection.parameters += [
            x
            for x in swept
            if x.requires_grad and id(x) not in known and (x.is_leaf or isinstance(sweep, Swept))
        ]
        known = set(map(id, swept))
        inputs = [*problem.inputs(), *swept, *(x for x in inspection.parameters if id(x) not in known)]
        outcome.ys, outcome.final = _attach(
            (problem, inspection, sweep, stats), [outcome.ys, outcome.final], *inputs
        )
    return outcome


def _execute_widened(problem: Problem, stats: Stats) -> Outcome:
    """Solve the float64 form of a float32 problem, and round the result."""
    reason = stats.reason
    stats.evaluations += 1  # the first call, in float32
    outcome = _execute(problem, Inspection(problem), stats)
    outcome.ys, outcome.final, stats.reason = outcome.ys.float(), outcome.final.float(), reason
    return outcome


class _Solve(torch.autograd.Function):
    """A finished solve as one node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, solve: tuple[Any, ...], results: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.solve = solve
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)  # so that autograd notices if one is changed in place
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        inputs = ctx.saved_tensors
        solve = ctx.solve
        retain = internals.graph_is_retained()
        if not retain:
            ctx.solve = None  # the tape goes now, though the outputs may keep this node
        if cotangents[0] is None and cotangents[1] is None:
            return (None,) * (2 + len(inputs))
        gradients = _isolated(_pull_back, *solve, inputs, cotangents, retain)
        return None, None, *gradients, *[None] * (len(inputs) - len(gradients))


_attach = internals.apply_unwrapped(_Solve)


def _pull_back(
    problem: Problem,
    inspection: Inspection,
    sweep: Launch | Swept,
    stats: Stats,
    inputs: Any,
    cotangents: Any,
    retain: bool,
) -> list[Tensor | None]:
    given = [x for x in cotangents if x is not None]
    has_tangent = internals.forward_ad_is_active() and any(map(transforms.is_dual, given))
    if torch.is_grad_enabled() or has_tangent or internals.func_transform_is_active():
        count = len(problem.inputs())
        gradients = transforms.differentiable_pullback(problem, inspection, cotangents, run)
        by_parameter = dict(zip(map(id, inspection.parameters), gradients[count:], strict=True))
        return [*gradients[:count], *(by_parameter.pop(id(x), None) for x in inputs[count:])]

    def first_order(
        by_outputs: Tensor | None, by_final: Tensor | None, retain: bool = True
    ) -> list[Tensor | None]:
        gradients = sweep.backward(by_outputs, by_final, retain)
        stats.count_backward(sweep.evaluations)
        return gradients

    if not any(map(internals.is_grads_batch, given)):
        return first_order(cotangents[0], cotangents[1], retain)
    return internals.map_batched(first_order, cotangents)
