"""`cdeint`: dz = f(t, z)·dX, as the ODE whose input is the slope of the path X."""

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.cde.controls import PiecewisePolynomial
from nnode.errors import UsageError
from nnode.ode import odeint, odeint_adjoint
from nnode.ode.adjoint_arguments import asks_for_continuous_adjoint
from nnode.ode.engine import never_traced, run
from nnode.ode.imposed import IMPOSED
from nnode.ode.integrator import Integrator
from nnode.ode.options import DELEGATED, checked_t
from nnode.ode.packing import members
from nnode.ode.problem import choice
from nnode.ode.schedule import Schedule, by_row, needs_derivative
from nnode.ode.stats import Stats
from nnode.ode.terms import Path
from nnode.sde import sdeint, sdeint_adjoint

_SETTINGS = {"rtol", "atol", "method", "options", "gradient", "executor"}


def _product(matrix: Any, z: Tensor, slope: Tensor) -> Tensor:
    wanted = (*z.shape, slope.shape[-1])
    if not isinstance(matrix, Tensor) or matrix.shape != wanted:
        found = list(matrix.shape) if isinstance(matrix, Tensor) else type(matrix).__name__
        raise UsageError(f"func must return {list(wanted)}, which is [..., hidden, channels], not {found}.")
    return (matrix * slope[..., None, :]).sum(-1)


def _controlled(func: Any) -> Callable[[Tensor, Any, Any], Any]:
    """(t, z, dX/dt) ↦ dz/dt"""

    def field(t: Tensor, z: Any, slope: Any) -> Any:
        if isinstance(z, Tensor):
            return _product(func(t, z), z, slope)
        return tuple(map(_product, func(t, z), z, slope, strict=True))

    return getattr(func, "prod", field)


def _slope_path(control: PiecewisePolynomial, schedule: Schedule, y0: Tensor) -> Path:
    """The control's slope as a polynomial from each stop on, for the rows of y0."""
    knots, direction = control.knots, schedule.direction
    stops = direction * schedule.stops[0]
    times = by_row(knots)[0]
    pieces = np.searchsorted(times[1:-1], stops, "right" if direction > 0 else "left")
    index = torch.from_numpy(pieces).to(y0.device)
    # [stops, powers, rows, channels]
    slopes = control.slopes.to(y0).reshape(len(y0), *control.slopes.shape[-3:]).permute(1, 2, 0, 3)
    slopes = slopes.index_select(0, index)
    if direction > 0 and not needs_derivative(knots) and (stops == times[pieces])[:-1].all():
        return Path(slopes)
    offsets = (torch.tensor(stops, device=y0.device) - knots.to(y0.device)[index]).to(y0)
    return Path(slopes).reparametrised(offsets[:, None, None], direction)


def _along_path(
    control: PiecewisePolynomial, func: Any, z0: Tensor, t: Tensor, settings: dict[str, Any]
) -> Tensor:
    """The solution [times, ..., hidden], with the control as an input of the solver."""
    batch, stats, controlled = z0.shape[:-1], Stats(1), _controlled(func)
    y0 = z0.reshape(math.prod(batch), z0.shape[-1])

    def field(t: Tensor, y: Tensor, slope: Tensor) -> Tensor:
        if len(batch) == 1:
            return controlled(t, y, slope)
        return controlled(t, y.view(z0.shape), slope.view(*batch, -1)).reshape(y.shape)

    problem = Integrator(**settings).problem(field, y0, checked_t(t), kinks=control.knots)
    if np.isinf(problem.schedule.outputs).any():
        raise UsageError("t must be finite.")
    problem.term = replace(problem.term, paths=(_slope_path(control, problem.schedule, problem.y0),))
    zs = problem.packing.unpack(run(problem, stats).ys)
    stats.finish()
    return zs.reshape(len(zs), *z0.shape)


def _is_polynomial(control: Any) -> bool:
    """Whether the solver may read the control's coefficients in place of calling it."""
    return getattr(control.derivative, "__func__", None) is PiecewisePolynomial.derivative


@never_traced
def cdeint(
    X: Any, func: Any, z0: Any, t: Tensor, adjoint: bool = True, backend: str = "torchdiffeq", **kwargs: Any
) -> Any:
    """Solve dz = func(t, z)·dX(t) from z(t[0]) = z0, and return z as [..., len(t), hidden].

    Steps stop at the knots of X. The gradient is exact, and reaches the path as well as the weights.

    Args:
        X: The control, such as a `CubicSpline`: any object whose `derivative(t)` is [..., channels].
        func: `func(t, z)`, which returns [..., hidden, channels]. If it has a method `prod(t, z, dXdt)`, that
            is called for the product instead.
        z0: [..., hidden], or a tuple of such tensors if X is a `TupleControl`.
        t: [times], those of the outputs.
        adjoint: Whether to bound the memory that the gradient needs. Default True.
        backend: "torchdiffeq" (default) or "torchsde", which says whose arguments `kwargs` are.
        **kwargs: Those of `nnode.odeint_adjoint` or `nnode.sde.sdeint`. rtol is 1e-4 and atol 1e-6 by
        default.
    """
    choice("backend", backend, ("torchdiffeq", "torchsde"))
    if not hasattr(X, "derivative"):
        raise UsageError("X must be a path, such as a CubicSpline, with the method derivative(t).")
    kwargs = {"rtol": 1e-4, "atol": 1e-6} | kwargs
    is_polynomial = _is_polynomial(X)
    if is_polynomial and not (isinstance(z0, Tensor) and z0.shape[:-1] == X.values.shape[:-2]):
        raise UsageError(f"z0 must be a tensor with the batch axes of X, {list(X.values.shape[:-2])}.")
    forward = {name: value for name, value in kwargs.items() if not name.startswith("adjoint_")}
    needs_odeint = (
        forward.keys() - _SETTINGS
        or kwargs.get("method") in DELEGATED
        or kwargs.get("gradient") == "continuous"
        or asks_for_continuous_adjoint(kwargs)
        or IMPOSED.get()
    )
    if backend == "torchdiffeq" and is_polynomial and not needs_odeint:
        defaults = {"method": None, "options": None, "gradient": "checkpoint" if adjoint else "backprop"}
        zs = _along_path(X, func, z0, t, {"executor": "auto"} | defaults | forward)
    else:
        zs = _by_calling(X, func, z0, t, adjoint, backend, kwargs)
    moved = tuple(z.movedim(0, -2) for z in members(zs))
    return moved[0] if isinstance(z0, Tensor) else moved


def _by_calling(
    X: Any, func: Any, z0: Any, t: Tensor, adjoint: bool, backend: str, settings: dict[str, Any]
) -> Any:
    """The solution [times, ..., hidden], with a field that calls `X.derivative` itself."""
    controlled = _controlled(func)

    def field(t: Tensor, z: Any) -> Any:
        return controlled(t, z, X.derivative(t))

    if backend == "torchsde":
        types = {"sde_type": getattr(func, "sde_type", "stratonovich"), "noise_type": "additive"}
        sde = SimpleNamespace(f=field, g=lambda t, z: torch.zeros_like(z)[..., None], **types)
        return (sdeint_adjoint if adjoint else sdeint)(sde, z0, t, **settings)
    method = settings.get("method")
    is_adaptive = method not in DELEGATED and Integrator(method, 0, 0, None, "backprop", "auto").is_adaptive()
    if is_adaptive and hasattr(X, "grid_points"):
        settings["options"] = {"jump_t": X.grid_points} | (settings.get("options") or {})
    return (odeint_adjoint if adjoint else odeint)(field, z0, t, **settings)
