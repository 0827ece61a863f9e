"""torchsde's two functions, with its signatures, defaults and shapes."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.ode import noise, stochastic
from nnode.ode.adjoint_arguments import listed_parameters, with_zero_gradients
from nnode.ode.ambient import Ambient
from nnode.ode.engine import never_traced, run
from nnode.ode.packing import members, packing_of
from nnode.ode.problem import Problem, Settings, choice
from nnode.ode.schedule import Schedule, as_times, needs_derivative, values_of
from nnode.ode.solving import step
from nnode.ode.stats import Stats
from nnode.ode.stepping.scheme import scheme_named
from nnode.ode.stochastic import Equation, Method
from nnode.ode.terms import Term
from nnode.sde.brownian import BrownianInterval
from nnode.sde.equations import equation_of
from nnode.sde.grids import adaptive_grid, fixed_grid

_MAX_NOISE = 2**24
"""Noise is drawn for a run of steps at a time, of at most so many numbers."""
_APPROXIMATIONS = {
    None: ("none",),
    noise.SPACE_TIME_AREA: ("space-time", "davie", "foster"),
    noise.LEVY_AREA: ("foster", "davie"),
}
"""For the area that a method needs, the Brownian motions that have it. The first is the default."""
_ADJOINT_SETTINGS = {f"adjoint_{name}" for name in "method adaptive rtol atol options params".split()}


@dataclass
class _Integrator:
    """An equation with its method and its noise, which is from `bm` if there is one and else from `seed`."""

    equation: Equation
    method: Method
    noise_shape: tuple[int, ...]
    bm: Any
    seed: int
    settings: Settings

    def samples(self, grid: np.ndarray, h: Tensor) -> list[Tensor]:
        """Return the noise of the step that starts at each time of `grid`, whose sizes are `h`.

        The first tensor is ΔW/h, [times, batch, channels]. If the method needs an area, a second follows:
        the integral of W − W(start) over the step, divided by h, or the Lévy area. No step starts at the last
        time, so its entry is unused.
        """
        if self.bm is None:
            return stochastic.draw(self.method, self.seed, grid[None], self.noise_shape, h)
        wants_integral = self.method.area == noise.SPACE_TIME_AREA
        wants_area = self.method.area == noise.LEVY_AREA
        if (
            isinstance(self.bm, BrownianInterval)
            and type(self.bm).__call__.__module__ == BrownianInterval.__module__
        ):
            results = self.bm.increments(grid, wants_integral, wants_area)
        else:
            asked = {"return_U": True} if wants_integral else {"return_A": True} if wants_area else {}
            times = torch.from_numpy(grid).unbind()
            calls = [members(self.bm(*times[n : n + 2], **asked)) for n in range(len(grid) - 1)]
            results = [torch.stack(parts) for parts in zip(*calls, strict=True)]
        # No step follows the last time, and `logqp` adds a channel that the motion may lack.
        missing = self.noise_shape[1] - results[0].shape[2]
        increment, *areas = (pad(x.to(h), (0, missing) * (x.ndim - 2) + (0, 0, 0, 1)) for x in results)
        return [increment / h, *(x / h if wants_integral else x for x in areas)]

    def _field_and_paths(self, state: Any, grid: np.ndarray) -> tuple[Any, Any]:
        """Return the SDE on `grid` as an ODE: its vector field on the packed state, and the field's inputs.

        Those inputs, the *paths*, hold the noise, and are constant within each step.
        """
        packing = packing_of(state)
        h = stochastic.step_sizes(grid[None], members(state)[0].to(packing.dtype))
        field = packing.field(partial(self.method.field, self.equation))
        with internals.func_transforms_suspended():  # the noise is a constant, and is made in place
            samples = self.samples(grid, internals.unwrapped(h))
        return field, self.method.paths(samples, h)

    def step(self, start: Any, end: Any, state: Any) -> Any:
        """One step in plain torch ops."""
        packing, (field, paths) = (
            packing_of(state),
            self._field_and_paths(state, np.array([start, end], float)),
        )
        y, inputs = packing.pack(state), [path.coefficients[0, 0] for path in paths]
        h = float(end) - float(start)
        return packing.unpack(
            step(lambda t, y: field(t, y, *inputs), y.new_tensor(start), y, h, self.method.tableau)
        )

    def integrate(self, state: Any, grid: np.ndarray, outputs: np.ndarray, dtype: torch.dtype) -> Any:
        """Step along `grid` from `state`, and return the states at the times `outputs`.

        Between two times of the grid, a state is interpolated linearly. `dtype` is that of the user's times.
        """
        packing, stats, pieces = packing_of(state), Stats(1), []
        y, scheme = packing.pack(state), scheme_named(self.method.tableau)
        size = math.prod(self.noise_shape) * (
            self.noise_shape[1] if self.method.area == noise.LEVY_AREA else 1
        )
        steps = max(_MAX_NOISE // max(size, 1), 1)
        for first in range(0, len(grid) - 1, steps):
            stops = grid[first : first + steps + 1]
            inner = outputs[(stops[0] < outputs) & (outputs <= stops[-1])]
            is_last = stops[-1] == grid[-1]
            times = np.concatenate([stops[:1], inner, [] if is_last else stops[-1:]])
            schedule = Schedule(times[None], stops[None], 1.0, dtype)
            field, paths = self._field_and_paths(state, stops)
            term = Term(field, schedule.field_dtype(packing.given_dtype), paths=paths)
            ys = run(Problem(term, y, packing, schedule, scheme, self.settings), stats).ys
            pieces.append(ys if is_last and not first else ys[bool(first) : 1 + len(inner)])
            y = y if is_last else ys[-1]
        stats.finish()
        return packing.unpack(pieces[0] if len(pieces) == 1 else torch.cat(pieces) if pieces else y[None])


def _method(sde: Any, name: str | None, options: Mapping[str, Any]) -> tuple[str, Method]:
    methods, is_general = stochastic.METHODS[sde.sde_type], sde.noise_type == "general"
    name = name or ("midpoint" if sde.sde_type == "stratonovich" else "euler" if is_general else "srk")
    choice(f"method for an SDE of the type {sde.sde_type}", name, methods)
    method = methods[name]
    if is_general and not method.takes_general_noise:
        raise UsageError(f"{name} cannot take general noise. Leave out method.")
    if name == "milstein" and options.get("grad_free"):
        method = replace(method, field=partial(method.field, grad_free=True))
    return name, method


def _channels(equation: Equation, t0: Tensor, y0: Tensor, bm: Any, logqp: bool) -> int:
    """How many Brownian motions drive each row."""
    rows, size = y0.shape
    if equation.noise_type == "general" or equation.noise_type == "additive":
        with torch.no_grad():
            channels = bm.shape[-1] if bm is not None else equation.g(t0.to(y0), y0).shape[-1]
    else:
        channels = size if equation.noise_type == "diagonal" else 1
    allowed = [(rows, channels), (rows, channels - (logqp and equation.noise_type == "diagonal"))]
    if bm is not None and tuple(bm.shape) not in allowed:
        raise UsageError(f"bm must have the shape {list(allowed[1])}, not {list(bm.shape)}.")
    return channels


def _interpolated(states: Tensor, grid: np.ndarray, times: np.ndarray) -> Tensor:
    """Linear interpolation in the states at the times of the grid."""
    after = np.searchsorted(grid, times).clip(1, len(grid) - 1)
    weights = states.new_tensor((times - grid[after - 1]) / (grid[after] - grid[after - 1]))
    return states[after - 1].lerp(states[after], weights.view(-1, *[1] * (states.ndim - 1)))


@never_traced
def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Any,
    bm: Any = None,
    method: str | None = None,
    dt: float = 1e-3,
    adaptive: bool = False,
    rtol: float = 1e-5,
    atol: float = 1e-4,
    dt_min: float = 1e-5,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    *,
    gradient: str = "backprop",
    executor: str = "auto",
    **unused: Any,
) -> Any:
    """Solve dy = f(t, y)·dt + g(t, y)·dW from y(ts[0]) = y0, and return y as [len(ts), batch, states].

    Args:
        sde: Has the methods `f` and `g`, and the attributes `noise_type` and `sde_type`. See `BaseSDE`. With
            diagonal noise g is like y, and else it is [batch, states, channels].
        y0: [batch, states].
        ts: The increasing times of the outputs. Between two steps, an output is interpolated linearly.
        bm: The Brownian motion, of shape (batch, channels). Default: new noise from torch's generator.
        method: For Itô, "euler", "milstein" or "srk". For Stratonovich, "midpoint", "heun", "euler_heun",
            "milstein", "log_ode" or "reversible_heun". Default "srk", or "euler" for general noise, or
            "midpoint" for Stratonovich.
        dt: The step size, or the first one if `adaptive`. Default 1e-3.
        adaptive: Whether to choose the steps so as to meet the tolerances. Default False.
        rtol: The relative tolerance. Default 1e-5.
        atol: The absolute tolerance. Default 1e-4.
        dt_min: The shortest adaptive step. Default 1e-5.
        options: {"grad_free": True} makes "milstein" take a difference for the derivative of g. Default None.
        names: Other names for the methods, by role, such as {"drift": "forward"}. Default None.
        logqp: Whether to return, second, the Kullback-Leibler divergence [len(ts) − 1, batch] within each
            interval from the prior whose drift is the method `h`. Default False.
        extra: Whether to return, last, the method's own final state. Default False.
        extra_solver_state: That state at the start, which "reversible_heun" alone has. Default: its own.
        gradient: "backprop" (default) or "checkpoint", which bounds the memory for activations. Both are
            exact.
        executor: "auto" (default) compiles the equation if it can, and "torch" never does.
        **unused: Ignored, with a warning.
    """
    if unused:
        warnings.warn(f"sdeint: Unexpected arguments {sorted(unused)}, which are ignored.", stacklevel=3)
    choice("gradient method", gradient, ("backprop", "checkpoint"))
    choice("kind of executor", executor, ("auto", "torch"))
    equation, ts = equation_of(sde, names, logqp), as_times("ts", ts)
    if adaptive and method == "euler" and sde.noise_type != "additive":
        warnings.warn("With adaptive steps, euler may converge to the wrong solution.", stacklevel=3)
    name, chosen = _method(sde, method, options or {})
    if not isinstance(y0, Tensor) or y0.ndim != 2:
        raise UsageError("y0 must be a tensor [batch, states].")
    if any(isinstance(x, Tensor) and needs_derivative(x) for x in (ts, dt)):
        raise UsageError("ts and dt cannot have a gradient. Detach them.")
    times = np.array(values_of(ts), np.float64 if ts.dtype == torch.float64 else np.float32)
    if times.ndim != 1 or not (len(times) and np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise UsageError("ts must be a list of finite times that increase strictly.")
    if not float(dt) > 0:
        raise UsageError(f"dt must be positive, not {dt}.")
    approximations = _APPROXIMATIONS[chosen.area]
    if bm is not None and chosen.area and bm.levy_area_approximation not in approximations:
        raise UsageError(f"{name} needs a bm with the levy_area_approximation {' or '.join(approximations)}.")

    state: Any = pad(y0, (0, 1)) if logqp else y0
    shape = len(y0), _channels(equation, ts[0], state, bm, logqp)
    if adaptive and bm is None:
        bm = BrownianInterval(
            ts[0], ts[-1], shape, y0.dtype, y0.device, levy_area_approximation=approximations[0]
        )
    if name == "reversible_heun":
        state = state, *(extra_solver_state or (*equation.both(ts[0].to(y0), state), state))
    seed = noise.new_seed() if bm is None else 0
    integrator = _Integrator(equation, chosen, shape, bm, seed, Settings(0.0, 0.0, gradient, executor))
    span, outputs = (times[0], times[-1]), times.astype(np.float64)
    if adaptive and len(times) > 1:
        # The steps are chosen first, without gradients, and then taken again as fixed ones.
        with torch.no_grad(), Ambient(y0.device).restored():
            grid = adaptive_grid(integrator.step, state, span, float(dt), float(dt_min), (rtol, atol))
        ends = grid[::2]
        after = np.searchsorted(ends, outputs)
        around = ends[np.union1d(after, (after - 1).clip(0))]
        results = [
            _interpolated(x, around, outputs)
            for x in members(integrator.integrate(state, grid, around, ts.dtype))
        ]
    else:
        grid = fixed_grid(*span, float(dt), accumulates=bm is not None) if len(times) > 1 else outputs
        results = list(members(integrator.integrate(state, grid, outputs, ts.dtype)))
    ys, *own = results
    returned: list[Any] = [ys[..., :-1], ys[..., -1].diff(dim=0)] if logqp else [ys]
    returned += [tuple(x[-1] for x in own)] * extra
    return tuple(returned) if logqp or extra else ys


def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Any,
    bm: Any = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: float = 1e-3,
    adaptive: bool = False,
    **settings: Any,
) -> Any:
    """`sdeint` with the exact gradient of its steps, in bounded memory for activations.

    It takes the arguments of `sdeint`. torchsde's `adjoint_method`, `adjoint_adaptive`, `adjoint_rtol`,
    `adjoint_atol` and `adjoint_options` change nothing, since no adjoint equation is solved. `adjoint_params`
    is as in `nnode.odeint_adjoint`.
    """
    kept = {name: value for name, value in settings.items() if name not in _ADJOINT_SETTINGS}
    result = sdeint(sde, y0, ts, bm, method, dt, adaptive, **{"gradient": "checkpoint"} | kept)
    return with_zero_gradients(result, listed_parameters(sde, settings.get("adjoint_params")))
