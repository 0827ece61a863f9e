"""Reads torchdiffeq's `method`, `options` and callbacks into a problem."""

import math
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.methods import METHODS
from nnode.ode.packing import Packing, packing_of
from nnode.ode.problem import Problem, Settings, choice
from nnode.ode.schedule import as_times, by_row, make_schedule, values_of
from nnode.ode.stepping.scheme import Y, scheme_named, tableau_named
from nnode.ode.terms import Term
from nnode.ode.time_gradients import MAPPED_TIMES, with_times_as_input

DELEGATED = ("explicit_adams", "implicit_adams", "fixed_adams", "scipy_solver")
NAMES = (*METHODS, "dopri8", *DELEGATED)
CALLBACKS = ("step", "accept_step", "reject_step")
MAX_GRID = 10**8
_NUMBERS = {
    "first_step": "first_step",
    "min_step": "min_step",
    "max_step": "max_step",
    "safety": "safety",
    "ifactor": "max_growth",
    "dfactor": "min_shrinkage",
}
_ADAPTIVE = {*_NUMBERS, "step_t", "jump_t", "max_num_steps", "dtype", "norm"}
_TIMELESS = {"safety", "ifactor", "dfactor", "max_num_steps", "dtype", "norm", "interp"}
_FIXED = {"step_size", "grid_constructor", "interp", "perturb", "norm"}


def checked_t(t: Any) -> Tensor:
    """The output times as a floating-point tensor with one axis."""
    t = as_times("t", t)
    if t.ndim != 1:
        raise UsageError("t must have one axis. nnode.solve takes separate times for each sample.")
    return t


@lru_cache(256)
def _callback_names(kind: type, suffix: str) -> list[tuple[str, str, bool]]:
    attributes = {name: f"callback_{name}{suffix}" for name in CALLBACKS}
    return [(name, attribute, hasattr(kind, attribute)) for name, attribute in attributes.items()]


def callbacks_of(func: Any, suffix: str = "") -> dict[str, Callable[..., Any]]:
    """The field's callbacks by name, for the forward solve or, with the suffix "_adjoint", the backward
    one."""
    # A module's failed attribute lookups are slow, so look where a callback could be.
    func = internals.uncompiled(func)
    kind: Any = type(func)
    own = getattr(func, "__dict__", ())
    return {
        name: getattr(func, attribute)
        for name, attribute, inherited in _callback_names(kind, suffix)
        if inherited or attribute in own
    }


def _observer(callbacks: dict[str, Any], packing: Packing) -> Callable[[str, Any], None]:
    def observe(name: str, executor: Any) -> None:
        if name in callbacks:
            t, h = executor.problem.schedule.direction * executor.row.t, executor.row.dt
            t0, dt = torch.tensor([t, h], dtype=executor.problem.schedule.dtype, device=executor.y0.device)
            callbacks[name](t0, packing.unpack(executor.slots[Y]), dt)

    return observe


def _step_size(options: dict[str, Any]) -> float:
    size = float(options["step_size"])
    if not size > 0:
        raise UsageError(f"step_size must be positive, not {size}.")
    return size


def _grid(func: Any, y0: Any, t: Tensor, options: dict[str, Any]) -> Tensor | None:
    if options.get("grid_constructor") is not None:
        if options.get("step_size") is not None:
            raise UsageError("step_size and grid_constructor are mutually exclusive. Give one of them.")
        grid = options["grid_constructor"](func, y0, t)
        if grid[0] != t[0] or grid[-1] != t[-1]:
            raise UsageError("The grid from grid_constructor must start and end where t does.")
        return grid
    if options.get("step_size") is None:
        return None
    size = _step_size(options)
    span = float(t.detach()[-1] - t.detach()[0])
    if not abs(span) / size <= MAX_GRID:
        raise UsageError(f"step_size={size:g} would take more than {MAX_GRID:,} steps.")
    # A last step that only rounding leaves over is not taken.
    count = max(math.ceil(abs(span) / size * (1 - 2 * torch.finfo(t.dtype).eps * (t.dtype.itemsize > 2))), 1)
    inner = torch.arange(count, dtype=torch.float64, device=t.device) * math.copysign(size, span)
    return torch.cat([t[0] + inner, t[-1:]])


def problem_from(
    func: Any,
    y0: Any,
    t: Tensor,
    method: str,
    rtol: Any,
    atol: Any,
    options: Any,
    callbacks: dict[str, Any],
    kinks: Tensor | None = None,
) -> Problem:
    """The problem for torchdiffeq's arguments.

    A last time that is infinite asks for a solve that only an event ends. `kinks` are more times at which the
    field may jump, and steps of any method stop there.
    """
    choice("solver method", method, NAMES)
    if internals.is_mapped(t):
        if kinks is not None or any(
            value is not None for key, value in (options or {}).items() if key not in _TIMELESS
        ):
            raise UsageError(MAPPED_TIMES)
        indices = torch.arange(len(t), dtype=t.dtype)
        return with_times_as_input(problem_from(func, y0, indices, method, rtol, atol, options, {}), t)
    packing, adaptive = packing_of(y0), tableau_named(method).adaptive
    y = packing.pack(y0)
    settings = Settings(packing.tolerance("rtol", rtol, y), packing.tolerance("atol", atol, y))
    options = {key: value for key, value in options.items() if value is not None} if options else {}
    if options and (unknown := options.keys() - (_ADAPTIVE if adaptive else _FIXED)):
        warnings.warn(f"{method}: Unexpected arguments {sorted(unknown)}, which are ignored.", stacklevel=4)
    if not adaptive and (unused := callbacks.keys() - {"step"}):
        warnings.warn(f"Solver {method} does not support the callbacks {sorted(unused)}.", stacklevel=4)
        callbacks = {name: call for name, call in callbacks.items() if name == "step"}
    settings.observer = _observer(callbacks, packing) if callbacks else None
    if adaptive:
        scheme = scheme_named(method)
        _read_adaptive(options, settings, packing)
        extra = [by_row(as_times("step_t", options["step_t"]).flatten())] if "step_t" in options else []
        jump_times = as_times("jump_t", options["jump_t"]).flatten() if "jump_t" in options else None
        if kinks is not None:
            jump_times = kinks if jump_times is None else torch.cat([jump_times.to(kinks.device), kinks])
        schedule = make_schedule(
            t, at_outputs=scheme.tableau.dense is None, extra=extra, jump_times=jump_times
        )
        settings.jumps_at_stops = jump_times is not None
    else:
        choice("kind of interpolation", options.get("interp", "linear"), ("linear", "cubic"))
        endless = t.numel() > 0 and math.isinf(values_of(t)[-1])
        if endless and "step_size" not in options:
            raise UsageError("Events with a fixed-step method need a step_size in options.")
        settings.first_step = _step_size(options) if endless else 0.0
        settings.perturbs = bool(options.get("perturb"))
        grid = None if endless else _grid(func, y0, t, options)
        scheme = scheme_named(method, endless or (grid is not None and options.get("interp") == "cubic"))
        schedule = make_schedule(t, at_outputs=True, grid=grid, jump_times=kinks)
        settings.jumps_at_stops = settings.perturbs or kinks is not None
    time_dtype = schedule.field_dtype(packing.given_dtype)
    return Problem(Term(packing.field(func), time_dtype), y, packing, schedule, scheme, settings)


def _read_adaptive(options: dict[str, Any], settings: Settings, packing: Packing) -> None:
    if not options:
        return
    for key in options.keys() & _NUMBERS.keys():
        if not float(options[key]) >= 0 or (key == "max_step" and not options[key]):
            raise UsageError(f"{key} must be positive, not {options[key]}.")
        setattr(settings, _NUMBERS[key], float(options[key]))
    settings.max_steps = int(min(options.get("max_num_steps", settings.max_steps), 2**62))
    if norm := options.get("norm"):
        if not callable(norm):
            raise UsageError(f"The norm must be a function of the state, not {norm!r}.")
        settings.norm = lambda ratio: norm(packing.unpack(ratio))
