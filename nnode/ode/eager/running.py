"""A whole solve on the torch executor."""

import numpy as np
import torch
from torch import Tensor

from nnode.ode.eager.checkpoints import advance_within_budget
from nnode.ode.eager.executor import Eager
from nnode.ode.eager.surroundings import Surroundings
from nnode.ode.loop import advance, start
from nnode.ode.problem import Outcome, Problem
from nnode.ode.reach import Reach
from nnode.ode.stats import Stats


def mixes_rows(problem: Problem, stats: Stats) -> bool:
    """Whether moving about half of the rows changes the slope of the others."""
    t, y, *inputs = problem.arguments()
    moved = torch.from_numpy(np.random.default_rng(0).permutation(len(y)) % 2 == 0).to(y.device)
    other = torch.where(moved.view(-1, *[1] * (y.ndim - 1)), 1.5 * y + 0.3 * y.abs().max() + 0.1, y)
    surroundings, slopes = Surroundings(y.device), []
    later = (
        torch.where(moved.view(t.shape), problem.time(problem.schedule.sign * problem.schedule.inside), t)
        if t.ndim
        else t
    )
    for time, state in ((t, y), (later, other)):
        with surroundings.restored(), Reach(problem.f).keeping_buffers():
            slopes.append(problem.field(time, state, *inputs).detach()[~moved].nan_to_num())
    stats.evaluations += 2
    return not torch.equal(*slopes)


def run_eagerly(problem: Problem, count: int, stats: Stats, first_slope: Tensor | None = None) -> Outcome:
    """`count` is the number of clocks: one, or one for each row."""
    executor = Eager(problem, count)
    if problem.schedule.stop_shifts is None and not problem.autonomous:
        executor.known_slope = first_slope
    running = executor.control.wind()
    executor.outputs.open(executor.clocks)
    if running:
        start(executor, executor.control)
        executor.control.guarded &= executor.y.requires_grad or executor.k[0].requires_grad
        executor.clocks["wary"] *= executor.control.guarded
        # torch.func has its own graph, and allows no hooks on it.
        transformed = torch._C._are_functorch_transforms_active()
        if problem.settings.gradient == "checkpoint" and torch.is_grad_enabled() and not transformed:
            advance_within_budget(executor, stats)
        else:
            advance(executor, executor.control, -1)
    stats.evaluations += executor.evaluations
    ys, pullbacks = executor.outputs.assembled(), executor.pullbacks
    if ys.requires_grad:
        ys.register_hook(lambda _: stats.count_backward(pullbacks))
    return Outcome(ys, executor.final, executor.clocks, int(executor.clocks["status"].max()))
