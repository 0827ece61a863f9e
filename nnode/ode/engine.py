"""Runs a problem on the executor that suits it."""

from nnode.errors import UsageError
from nnode.ode.clock import NOT_FINITE
from nnode.ode.eager.running import mixes_rows, run_eagerly
from nnode.ode.failures import failure
from nnode.ode.problem import Outcome, Problem
from nnode.ode.stats import Stats


def run(problem: Problem, stats: Stats) -> Outcome:
    stats.reason = "the fused executor is not built yet"
    slope = problem.field(*problem.arguments())
    stats.evaluations += 1
    count = problem.packing.rows if problem.independent and not mixes_rows(problem, stats) else 1
    outcome = run_eagerly(problem, count, stats, slope)
    stats.clocks = outcome.clocks
    if not problem.settings.persists and outcome.clocks["status"].max() >= NOT_FINITE:
        stats.finish()
        raise failure(problem, outcome)
    return outcome
