"""Runs a problem on the executor that suits it."""

from dataclasses import replace

import numpy as np

from nnode.errors import UsageError
from nnode.ode.clock import NOT_FINITE
from nnode.ode.eager.running import mixes_rows, run_eagerly
from nnode.ode.failures import failure
from nnode.ode.fused.choice import choose, obstacle, shows_mixing
from nnode.ode.fused.running import run_fused
from nnode.ode.problem import CLOCK, Outcome, Problem
from nnode.ode.stats import Stats


def run(problem: Problem, stats: Stats) -> Outcome:
    outcome = _execute(problem, stats)
    stats.clocks = outcome.clocks
    if outcome.status >= NOT_FINITE and not problem.settings.persists:
        stats.finish()
        raise failure(problem, outcome)
    return outcome


def _execute(problem: Problem, stats: Stats) -> Outcome:
    y0, settings = problem.y0, problem.settings
    if not y0.numel():
        return Outcome(y0.expand(problem.schedule.outputs.shape[1], *y0.shape), y0, np.zeros(1, CLOCK), 0)
    stats.reason = obstacle(problem)
    if stats.reason and not (problem.time_shape or problem.scheme.tableau.diagonal):
        return run_eagerly(problem, 1, stats)
    try:
        verdict, recording, slope = choose(problem, stats)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if not problem.time_shape or problem.needs_own_steps():
            raise
        # The field may have been written for a scalar t.
        try:
            return _execute(replace(problem, time_shape=(), independent=False), stats)
        except (RuntimeError, ValueError, TypeError, IndexError) as second:
            raise (second if isinstance(second, AssertionError) else error) from None
    if verdict.program and not stats.reason:
        stats.executor = "fused"
        return run_fused(verdict.program, problem, recording, stats)
    rows, needed = problem.packing.rows, problem.needs_own_steps()
    useful = problem.independent and rows > 1 and (problem.scheme.tableau.adaptive or settings.persists)
    if (needed or useful) and verdict.mixes_rows is None:
        slope = slope.clone()
        verdict.mixes_rows = shows_mixing(problem, recording) or mixes_rows(problem, stats)
    del recording
    if needed and verdict.mixes_rows:
        raise UsageError(
            "The field mixes the rows of the batch, so they cannot have their own times or events."
        )
    return run_eagerly(problem, rows if (needed or useful) and not verdict.mixes_rows else 1, stats, slope)
