"""A whole solve on the torch executor."""

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.errors import MixesRows, Unsupported
from nnode.compiler.specialising import Cache
from nnode.compiler.translation.function import Rows
from nnode.errors import UsageError
from nnode.ode.ambient import set_random_state
from nnode.ode.eager import linear
from nnode.ode.eager.executor import Eager
from nnode.ode.eager.swept import Swept
from nnode.ode.eager.unrolled import Unrolled
from nnode.ode.inspection import Inspection, agree
from nnode.ode.problem import Outcome, Problem
from nnode.ode.resting import denser_sample_times
from nnode.ode.stats import Stats
from nnode.ode.stepping.scheme import Y

_FEW_EVALUATIONS = 32
"""So many fixed steps' worth need no checkpoints, and autograd's own backward pass is then faster."""


def _replay_shows_mixing(problem: Problem, inspection: Inspection) -> bool | None:
    """Whether changing half of the rows changes the others' slope, in a replay of the first call's ops.

    NaN shows a dependence that a weight of zero would hide, and large numbers one through a comparison. The
    user's function is not called, since these are no states of the solve. None if a replay is not possible.
    """
    call, rows = inspection.call, problem.packing.rows
    if call.read or call.opaque or internals.func_transform_is_active():
        return None
    moved = torch.from_numpy(np.random.default_rng(0).permutation(rows) % 2 == 0).to(problem.y0.device)

    def slope(value: float | None) -> Tensor:
        arguments = [x.detach().clone() for x in call.arguments]
        for x in arguments:
            if value is not None and x.shape[:1] == (rows,):
                x[moved] = value
        with inspection.again():
            return call.replay(arguments, {})[0].detach()[~moved]

    try:
        usual = slope(None).nan_to_num(1e30)
        return not all(agree(slope(value).nan_to_num(1e30), usual) for value in (torch.nan, 1e3, -1e3))
    except RuntimeError, IndexError, ValueError:
        return None


_mixing = Cache()


def _mixes_rows(problem: Problem, inspection: Inspection) -> bool | None:
    """Whether one row's slope depends on another row. None if that cannot be found out."""
    key, specialiser = inspection.call.key, inspection.specialiser
    if key not in _mixing:
        separates = None
        if problem.y0.is_cpu and inspection.only_counts() and not internals.func_transform_is_active():
            rows = Rows(problem.packing.rows, inspection.shared_arguments(), problem.y0.dtype)
            try:
                separates = specialiser.separates_rows(
                    specialiser.bind(inspection.call, inspection.differentiated()), rows
                )
            except Unsupported as refusal:
                separates = False if isinstance(refusal, MixesRows) else None
            inspection.counters.set_to(1)
        _mixing.remember(
            key, _replay_shows_mixing(problem, inspection) if separates is None else not separates
        )
    return _mixing.get(key)


def _controller_rows(problem: Problem, inspection: Inspection) -> int:
    """The number of rows if they take their own steps, and else 1."""
    rows = problem.packing.rows
    needed = problem.needs_own_steps()
    tableau = problem.scheme.tableau
    flags = problem.settings.flags_failures
    if not (needed or (problem.independent and rows > 1 and (tableau.adaptive or flags))):
        return 1
    mixes = _mixes_rows(problem, inspection)
    if needed and mixes:
        raise UsageError(
            "The field mixes the rows of the batch, so they cannot have their own times or events."
        )
    # Shared steps are right for any field. Where they will not do, the caller's word is taken.
    too_large = tableau.diagonal and problem.y0.numel() > linear.MAX_COUPLED
    return rows if mixes is False or (mixes is None and (needed or flags or too_large)) else 1


def _needs_unrolling(problem: Problem, inspection: Inspection) -> bool:
    """Whether autograd should record every step, in place of the solver's own reverse sweep."""
    settings, scheme = problem.settings, problem.scheme
    if settings.unrolls or internals.func_transform_is_active() or torch.jit.is_tracing():
        return True
    evaluations = problem.schedule.stops.shape[1] * settings.substeps * scheme.stages
    is_short = settings.gradient == "backprop" or (evaluations <= _FEW_EVALUATIONS and not problem.term.event)
    return (
        (is_short and not scheme.tableau.adaptive)
        or inspection.keeps_tensors()
        or inspection.writes_into_state
        or any(change.is_draw() for change in inspection.call.changes)  # no call of it can be repeated
        # The solver's own sweep would hand the field a state that requires a gradient.
        or (not inspection.has_gradient and inspection.reads_numbers())
    )


def solve_on_torch(problem: Problem, inspection: Inspection, stats: Stats) -> tuple[Outcome, Swept | None]:
    """Returns the outcome, and the executor that can pull it back if autograd's own graph does not.

    If a row at rest may have stepped over an input, solve again with more times at which it must
    evaluate the field.
    """
    count = _controller_rows(problem, inspection)
    if problem.scheme.tableau.diagonal:
        linear.check_size(problem.y0.numel() // count)
    sample_times = problem.schedule.outputs if inspection.reads_time() else None
    executor, outcome = _solve(problem, inspection, count, sample_times, stats, is_first=True)
    if (
        count > 1
        and (sample_times := denser_sample_times(executor.step_profile, problem.schedule.outputs)) is not None
    ):
        executor, outcome = _solve(problem, inspection, count, sample_times, stats, is_first=False)
    if isinstance(executor, Unrolled) and outcome.ys.requires_grad:
        pullbacks = executor.evaluations + 1
        outcome.ys.register_hook(lambda _: stats.count_backward(pullbacks))
    return outcome, executor if isinstance(executor, Swept) else None


def _solve(
    problem: Problem,
    inspection: Inspection,
    count: int,
    sample_times: np.ndarray | None,
    stats: Stats,
    is_first: bool,
) -> tuple[Eager, Outcome]:
    """Run one forward solve with `count` step size controllers.

    Rows at rest step to each of `sample_times`. Only the first solve accounts for the inspection's call
    of the field.
    """
    needs_graph = inspection.needs_gradient or internals.func_transform_is_active()
    executor: Eager
    if needs_graph and not _needs_unrolling(problem, inspection):
        inspection.is_random = inspection.ambient.has_drawn()
        executor = Swept(problem, count, sample_times, inspection)
        # It evaluates the first slope again, for a graph of its own. That call takes the place of the first.
        if is_first and inspection.is_random:
            set_random_state(problem.y0.device, inspection.ambient.random)
        if is_first:
            for change in inspection.call.changes:
                change.undo()
            stats.evaluations -= 1
    else:
        executor = (Unrolled if needs_graph else Eager)(problem, count, sample_times)
        if is_first and not problem.scheme.tableau.diagonal:
            executor.known_slope = inspection.first_slope
            executor.slots[Y] = inspection.first_state if needs_graph else executor.slots[Y]
    with torch.set_grad_enabled(isinstance(executor, Unrolled) and torch.is_grad_enabled()):
        outcome = executor.run()
    stats.evaluations += executor.evaluations
    return executor, outcome
