"""Says why a row failed."""

import numpy as np
import torch

from nnode.errors import SolverError
from nnode.ode.clock import EXHAUSTED, NOT_FINITE
from nnode.ode.problem import Outcome, Problem


def failure(problem: Problem, outcome: Outcome) -> SolverError:
    """The error for the first row that failed."""
    index = int(np.flatnonzero(outcome.clocks["status"] >= NOT_FINITE)[0])
    clock, rows = outcome.clocks[index], problem.packing.rows
    start, final = (y.detach().reshape(rows, -1).abs().amax(1) for y in (problem.y0, outcome.final))
    shared = len(outcome.clocks) < rows
    if shared:
        index = int((final / (1 + start)).nan_to_num(torch.inf).argmax())
    sample, when = f"sample {index}", f"t = {problem.schedule.sign * clock['reached']:.6g}"
    someone = "The solve" if shared else f"The solve of {sample}"
    exploded = final[index] > 1e4 * (1 + start[index])
    if not start[index].isfinite():
        return SolverError(f"y0 is not finite in {sample}.")
    if clock["status"] == EXHAUSTED and problem.event and np.isinf(problem.schedule.stops).any():
        return SolverError(f"No event was found in {clock['spent']} steps, up to {when}.")
    if clock["status"] == EXHAUSTED:
        budget = problem.settings.max_steps
        cure = "Loosen the tolerances, or raise the budget."
        if not problem.scheme.tableau.diagonal:
            verdict = "The field is stiff" if clock["stiff"] else "The field may be stiff"
            cure = f'{verdict}: use method="stiff", or else raise the budget.'
        return SolverError(
            f"{someone} reached {when}, and needs more than its budget of {budget} steps to the next output "
            f"(max_steps, or max_num_steps in options). {cure}"
        )
    if exploded:
        cure = "Shorten the span or bound the field" + ("" if problem.scheme.tableau.adaptive else _SHORTER)
        return SolverError(f"The solution of {sample} grows without bound (blow-up) near {when}. {cure}.")
    if clock["status"] == NOT_FINITE and not clock["accepted"]:
        return SolverError(
            f"The field is not finite at the start, {when}{'' if shared else f', in {sample}'}. "
            "Look for NaN in its weights and inputs."
        )
    if clock["status"] == NOT_FINITE:
        return SolverError(f"{someone} stopped at {when}: the field is not finite beyond it.")
    return SolverError(
        f"{someone} stopped at {when}: the step size underflowed, so the field is singular there, "
        "or the tolerances are too tight for the dtype."
    )


_SHORTER = ", or take shorter steps"
