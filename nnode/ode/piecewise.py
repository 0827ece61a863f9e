"""`solve` on an integrator that knows only shared times: torchdiffeq, or the continuous adjoint."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import SolverError, UsageError
from nnode.ode.integrator import Integrator
from nnode.ode.problem import Problem
from nnode.ode.schedule import positions
from nnode.ode.stats import Stats
from nnode.ode.stepping.formulas import path_basis

Integrate = Callable[[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor], Any]


def _options(problem: Problem) -> dict[str, Any]:
    count = problem.settings.substeps

    def grid(_: Any, __: Any, t: Tensor) -> Tensor:
        shares = torch.arange(count, dtype=t.dtype, device=t.device) / count
        return torch.cat([(t[:-1, None] + t.diff()[:, None] * shares).flatten(), t[-1:]])

    if problem.scheme.tableau.adaptive:
        return {"max_num_steps": problem.settings.max_steps}
    return {"grid_constructor": grid}


def on_torchdiffeq(problem: Problem, method: str, stats: Stats) -> Integrate:
    """torchdiffeq's `odeint`, with the problem's settings."""
    import torchdiffeq

    if method == "stiff":
        raise UsageError('torchdiffeq has no stiff method with gradients. Use backend="nnode".')
    settings, stats.reason = problem.settings, "the backend is torchdiffeq"
    keywords: dict[str, Any] = {"rtol": settings.rtol, "atol": settings.atol, "options": _options(problem)}
    keywords["method"] = "dopri5" if method == "tsit5" else method

    def integrate(field: Any, y: Tensor, t: Tensor) -> Tensor:
        def counted(time: Tensor, state: Tensor) -> Tensor:
            stats.evaluations += 1
            return field(time, state)

        try:
            return torchdiffeq.odeint(counted, y, t, **keywords)
        except AssertionError as error:
            raise SolverError(f"torchdiffeq failed: {str(error).partition(':')[0]}.") from error

    return integrate


def with_continuous_adjoint(problem: Problem, method: str, stats: Stats) -> Integrate:
    """`odeint_adjoint` with the continuous adjoint, and the problem's settings."""
    settings = problem.settings
    call = Integrator(method, settings.rtol, settings.atol, _options(problem), "continuous", "torch")
    return lambda field, y, t: call.adjoint(field, y, call, stats).solve(y, t)


def is_simple(problem: Problem, t: Tensor) -> bool:
    """Whether one call of the integrator does the whole solve."""
    return t.ndim == 1 and len(problem.inputs()) == 1 and bool(t.isfinite().all())


def in_one_piece(problem: Problem, t: Tensor, integrate: Integrate) -> Tensor:
    """The outputs of a problem that `is_simple`."""

    def field(time: Tensor, y: Tensor) -> Tensor:
        return problem.term.field(time.to(problem.term.time_dtype).expand(problem.term.time_shape), y)

    new = torch.cat([t.new_ones(1, dtype=torch.bool), t.diff() != 0])
    ys = integrate(field, problem.y0, t[new].to(problem.y0.device))
    return ys if len(ys) == len(t) else ys[new.cumsum(0) - 1]


def in_pieces(problem: Problem, integrate: Integrate) -> Tensor:
    """From stop to stop, with each row's span mapped onto [0, 1]. Every output must be a stop."""
    schedule, impulses, y = problem.schedule, problem.impulses, problem.y0
    if schedule.stop_shifts is not None:
        raise UsageError('A gradient for such times needs backend="nnode" and gradient="checkpoint".')
    term, direction = problem.term, schedule.direction
    stops, rows = schedule.stops, problem.packing.rows
    spans = np.nan_to_num(np.diff(stops))
    states = [y]
    for index in range(spans.shape[1]):
        start = term.time(direction * np.where(spans[:, index] > 0, stops[:, index], stops[:, 0]), y.device)
        span = y.new_tensor(spans[:, index])

        def field(
            x: Tensor, state: Tensor, index: int = index, start: Tensor = start, span: Tensor = span
        ) -> Tensor:
            elapsed = x.to(span) * span
            pieces = [enumerate(path.coefficients[index]) for path in term.paths]
            inputs = [sum(x * path_basis(elapsed[:, None], power) for power, x in piece) for piece in pieces]
            time = start + direction * elapsed.view(-1, *[1] * (start.ndim - 1)).squeeze(0)
            return direction * span.view(-1, *[1] * (y.ndim - 1)) * term.field(time, state, *inputs)

        state = integrate(field, states[-1], y.new_tensor([0.0, 1.0]))[-1]
        states.append(state if impulses is None else state + impulses[index + 1].view(y.shape))
    found = torch.from_numpy(positions(stops, schedule.outputs).clip(max=len(states) - 1)).expand(rows, -1)
    ys = torch.stack(states)[found.T.to(y.device), torch.arange(rows, device=y.device)]
    missing = torch.from_numpy(np.isnan(schedule.outputs.T)).to(y.device)
    return ys.masked_fill(missing.view(*missing.shape, *[1] * (y.ndim - 1)), torch.nan)
