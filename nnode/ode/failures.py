"""Says why a row failed."""

import numpy as np
import torch

from nnode.errors import SolverError
from nnode.ode.problem import Outcome, Problem
from nnode.ode.stepping.rows import EXHAUSTED, NOT_FINITE

_ENDLESS = 1e18
"""A solve that waits for an event, and fails after this time, has run out of numbers and not blown up."""


def failure(problem: Problem, outcome: Outcome) -> SolverError:
    """The error for the first row that failed."""
    index = int(np.flatnonzero(outcome.rows["status"] >= NOT_FINITE)[0])
    row, rows = outcome.rows[index], problem.packing.rows
    start, final = (y.detach().reshape(rows, -1).abs().amax(1) for y in (problem.y0, outcome.final))
    shared = len(outcome.rows) < rows
    index = index * rows // max(len(outcome.rows), rows)
    if shared:
        index = int((final / (1 + start)).nan_to_num(torch.inf).argmax())
    sample = f"sample {index}"
    when = f"t = {problem.schedule.direction * row['t_reached']:.6g}"
    someone = "The solve" if shared else f"The solve of {sample}"
    exploded = final[index] > 1e4 * (1 + start[index])
    if not start[index].isfinite():
        return SolverError(f"y0 is not finite in {sample}.")
    is_endless = problem.term.event and np.isinf(problem.schedule.stops).any()
    if is_endless and (row["status"] == EXHAUSTED or abs(row["t_reached"]) > _ENDLESS):
        return SolverError(f"No event was found in {row['steps_since_output']} steps, up to {when}.")
    if row["status"] == EXHAUSTED:
        budget = problem.settings.max_steps
        cure = "Loosen the tolerances, or raise the budget."
        if not problem.scheme.tableau.diagonal:
            verdict = "The field is stiff" if row["stiff"] else "The field may be stiff"
            cure = f'{verdict}: use method="stiff", or else raise the budget.'
        return SolverError(
            f"{someone} reached {when}, and needs more than its budget of {budget} steps to the next output "
            f"(max_steps, or max_num_steps in options). {cure}"
        )
    if exploded:
        cure = "Shorten the span or bound the field" + (
            "" if problem.scheme.tableau.adaptive else ", or take shorter steps"
        )
        return SolverError(f"The solution of {sample} grows without bound (blow-up) near {when}. {cure}.")
    if row["status"] == NOT_FINITE and not row["accepted"]:
        return SolverError(
            f"The field is not finite at the start, {when}{'' if shared else f', in {sample}'}. "
            "Look for NaN in its weights and inputs."
        )
    if row["status"] == NOT_FINITE:
        culprit = "the field or the event function" if problem.term.event else "the field"
        return SolverError(f"{someone} stopped at {when}: {culprit} is not finite beyond it.")
    return SolverError(
        f"{someone} stopped at {when}: the step size underflowed, so the field is singular there, "
        "or the tolerances are too tight for the dtype."
    )


def gradient_over_budget(problem: Problem) -> SolverError:
    """The error for a reverse sweep that needs too many substeps."""
    return SolverError(
        f"The gradient needs more than the budget of {problem.settings.max_steps} steps within one step of "
        'the solution: the field has a fast mode that is at rest. Use method="stiff", or else raise the '
        "budget (max_steps, or max_num_steps in options)."
    )
