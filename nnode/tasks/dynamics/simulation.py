"""Running a system over windows, and the exact derivatives of such a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnode import ode
from nnode.errors import SolverError
from nnode.leastsq import RowCopies
from nnode.tasks.dynamics.systems.base import Field, System, Weights, shared
from nnode.tasks.dynamics.windows import Windows

DIFFERENCE_TOLERANCE, DIFFERENCE_STEP = 1e-8, 1e-4
"""A solver's tolerance at which differences of this step give a Jacobian to about four digits or better."""
SMALLEST_NODE = 0.01
"""A node's step is relative to its size, down to this."""
PREDICTION_STEPS_FACTOR = 100
"""How many times more solver steps a prediction may take than a trial in training."""


@dataclass(frozen=True)
class Trajectory:
    """Each tensor is [points, windows, ...]. States and outputs are NaN past the end or a failure."""

    states: Tensor
    outputs: Tensor
    features: Tensor
    """What the field read beside the state."""
    stiff: Tensor
    """[1, windows, 1]: whether stability held an explicit method's steps back."""

    def take(self, windows: slice) -> Trajectory:
        """Return the trajectories of some windows."""
        return Trajectory(*(part[:, windows] for part in vars(self).values()))

    def between(self, start: int, stop: int) -> Trajectory:
        """Return the points from `start` up to `stop` of every trajectory."""
        return Trajectory(
            self.states[start:stop], self.outputs[start:stop], self.features[start:stop], self.stiff
        )


class RowWeights:
    """The `Weights` with which each row has its own `values` [rows, weights] of the `parameters`."""

    def __init__(self, parameters: list[Tensor], values: Tensor) -> None:
        self.parameters, self.values = parameters, values
        parts = zip(parameters, values.split([one.numel() for one in parameters] or 1, 1), strict=False)
        self._copies = {id(one): part.unflatten(1, one.shape) for one, part in parts}

    def __call__(self, parameter: Tensor) -> Tensor:
        return self._copies.get(id(parameter), parameter)

    def take(self, rows: Tensor) -> RowWeights:
        """Return the weights of the rows with these indices."""
        return RowWeights(self.parameters, self.values[rows])


def observe_rows(system: System, w: Weights, states: Tensor, signal: Tensor) -> Tensor:
    """Return the outputs [points, windows, outputs] at `states` and `signal`, each [points, windows, ...]."""
    if isinstance(w, RowWeights):
        w = RowWeights(w.parameters, w.values.repeat(len(states), 1))
    return system.observe(w, states.flatten(0, 1), signal.flatten(0, 1)).unflatten(0, states.shape[:2])


def window_features(system: System, windows: Windows) -> Tensor:
    """Return [points, windows, features]: what the field reads beside the state."""
    time = windows.time
    gap = torch.diff(time, dim=0, append=time[-1:] * torch.nan).nan_to_num(system.scales.gap)
    return system.features(windows.given, torch.where(time.isnan(), time[:1], time), gap)


def integrate(
    system: System,
    field: Field,
    x: Tensor,
    time: Tensor,
    signal: Tensor,
    jumps: Tensor | None = None,
    effort: int = 1,
    noise: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """Solve the system's equation for several rows, each with its own times.

    Args:
        system: Gives the solver's options and the scales.
        field: From `system.field`.
        x: [rows, states], the state at the first time.
        time: [points, rows] in the user's units, NaN past a row's end.
        signal: [points, rows, features], what the field reads beside the state.
        jumps: [points, rows, states], added to the state at each time but the first. Default: none.
        effort: A factor on the steps that a solve in training may take. Default: 1.
        noise: To draw a path, the `diffusion`, a map like `field`, with the `method`, `steps` and `seed` of
            `nnode.solve`. Default: none.

    Returns:
        The states [points, rows, states], NaN after a failure, and a mask [rows] of the stiff rows.
    """
    if len(time) == 1:
        return x[None], x.new_zeros(len(x), dtype=torch.bool)
    if system.discrete:
        solver_times = torch.arange(len(time), device=time.device)[:, None] + 0 * time
    else:
        # Each row counts from its own start, so that late times lose no precision.
        solver_times = (time - time[:1]) / system.scales.time
    extras: dict[str, Any] = {}
    if system.time_dependent:
        # The time feature is kept at its first value here, and `f` adds the time that has passed.
        signal = torch.cat([signal[..., :-1], signal[:1, :, -1:].expand(len(signal), -1, -1)], 2)
    if signal.shape[2]:
        holds = system.discrete or bool(system.holds)
        extras["inputs"] = ode.Signal(solver_times, signal, "hold" if holds else "linear")
    if jumps is not None:
        extras["impulses"] = ode.Impulses(solver_times[1:], jumps[1:])

    # The solver inspects all that `f` can reach on every call, so `f` holds no reference to the system.
    reads_time, rate = system.time_dependent, system.time_feature_rate

    def of_time(function: Field) -> Callable[..., Tensor]:
        def f(t: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
            if u is None:
                return function(x)
            if not reads_time:
                return function(torch.cat([x, u], 1))
            now = u[:, -1:] + rate * t.to(u.dtype)
            return function(torch.cat([x, u[:, :-1], now] if u.shape[1] > 1 else [x, now], 1))

        return f

    extras |= noise | {"diffusion": of_time(noise["diffusion"])} if noise else system.options
    longest = 1 + int(system.scales.gaps[1] / system.scales.time)
    limit = system.steps_per_time_scale * longest * (effort if system.training else PREDICTION_STEPS_FACTOR)
    try:
        solution = ode.solve(of_time(field), x, solver_times, on_failure="flag", max_steps=limit, **extras)
    except SolverError:
        if system.options.get("backend") != "torchdiffeq":
            raise
        # Its rows share their steps, so they fail together.
        return x.expand(len(time), -1, -1) * torch.nan, x.new_zeros(len(x), dtype=torch.bool)
    return solution.ys, solution.stats.stiff.to(x.device)


def first_state(system: System, w: Weights, windows: Windows, nodes: Tensor, signal: Tensor) -> Tensor:
    """Return [windows, states]: the state at each window's first point, after any dose there."""
    x = system.start(w, nodes, signal[0], windows.at_origin[0])
    return x + system.jump(w, windows.doses[0]) if system.data.impulses else x


def simulate(
    system: System, windows: Windows, nodes: Tensor, w: Weights = shared, effort: int = 1
) -> Trajectory:
    """Simulate the windows from `nodes` [windows, states], their states before any dose.

    `w` gives the weights, and `effort` is as in `integrate`.
    """
    signal = window_features(system, windows)
    jumps = system.jump(shared, windows.doses) if system.data.impulses else None
    x = first_state(system, w, windows, nodes, signal)
    # A start that is not finite fails alone, like any other row.
    finite = x.isfinite().all(1, keepdim=True)
    states, stiff = integrate(
        system, system.field(w), x.where(finite, 0.0), windows.time, signal, jumps, effort
    )
    alive = states.isfinite().all(2, keepdim=True) & finite & windows.inside[..., None]
    outputs = observe_rows(system, w, states.where(alive, system.centre), signal)
    states, outputs = states.where(alive, torch.nan), outputs.where(alive, torch.nan)
    return Trajectory(states, outputs, signal, stiff[None, :, None])


def _off_manifold_offset(system: System) -> Tensor:
    """Return [states]: a small offset that moves a stiff system's state off its slow manifold.

    On the manifold, step control sees no fast motion, and its steps keep or magnify a change of the start
    that truly dies out. Off it, the decay is resolved, and the gradients are right to about the offset's
    size.
    """
    size = system.options.get("rtol", 0.0) ** 0.5
    return size * torch.linspace(1, 2, system.size).to(system.centre)


def uses_differences(system: System) -> bool:
    """Return whether the system's Jacobians come from finite differences, and not from autograd.

    That needs accurate solves. It is then faster for a few parameters, and it is right across a jump.
    """
    # On torchdiffeq the rows would fail together.
    tolerance = system.options.get("rtol", 1.0) if system.options.get("backend") != "torchdiffeq" else 1.0
    is_accurate = tolerance <= DIFFERENCE_TOLERANCE and system.centre.dtype == torch.float64
    return is_accurate and (system.has_jumps or not system.penalised())


def sensitivities(
    system: System, windows: Windows, nodes: Tensor, run: Trajectory, parameters: list[Tensor]
) -> Tensor:
    """Return [points, windows, outputs, states + weights]: the Jacobian of `run` in nodes and parameters."""
    if uses_differences(system):
        return _differences(system, windows, nodes, run, parameters)
    return output_sensitivities(
        system, run, parameters, state_sensitivities(system, windows, nodes, run, parameters)
    )


def _differences(
    system: System, windows: Windows, nodes: Tensor, run: Trajectory, parameters: list[Tensor]
) -> Tensor:
    """Return what `sensitivities` does, by central differences that are rows of one solve.

    For equations with a few parameters this is several times faster than a backward pass for each state, and
    a fast mode at rest costs it nothing extra. Where one side fails, the difference is one-sided. So are
    those of the optimiser's steps if formulas give every start, which halves the work. Fitted nodes keep
    both sides, since a chaotic window magnifies their step beyond the linear range.
    """
    size, weights = system.size, [parameter.detach().flatten() for parameter in parameters]
    centre = torch.cat([nodes, *(weight.expand(len(nodes), -1) for weight in weights)], 1)
    steps = torch.full_like(centre, DIFFERENCE_STEP)
    steps[:, :size] *= nodes.abs().clamp(min=SMALLEST_NODE)
    (fitted,) = system.fitted_entries(windows).any(0).nonzero(as_tuple=True)
    axes = [*fitted.tolist(), *range(size, centre.shape[1])]
    jacobian = centre.new_zeros(*run.outputs.shape, centre.shape[1])
    if not axes:
        return jacobian
    moves = torch.eye(centre.shape[1]).to(centre)[axes, None] * steps
    signs = system.constant([1] if system.training and not len(fitted) else [1, -1])
    moved = (centre + signs[:, None, None, None] * moves).flatten(0, 2)
    copies = windows.take(torch.arange(len(nodes), device=nodes.device).repeat(len(signs) * len(axes)))
    outputs = simulate(system, copies, moved[:, :size], RowWeights(parameters, moved[:, size:])).outputs
    changes = (
        outputs.unflatten(1, (len(signs), len(axes), -1)).permute(1, 0, 3, 4, 2) - run.outputs[..., None]
    )
    sides = signs[:, None, None, None, None] * changes
    jacobian[..., axes] = (sides.nanmean(0) / steps[:, None, axes]).nan_to_num(0.0, 0.0, 0.0)
    return jacobian


@torch.enable_grad()
def state_sensitivities(
    system: System,
    windows: Windows,
    nodes: Tensor,
    run: Trajectory,
    parameters: list[Tensor],
    first: Tensor | None = None,
) -> Tensor:
    """Return [points, windows, states, states + weights]: the states' Jacobian in nodes and parameters.

    To differentiate a long run piece by piece, pass as `first` [windows, states, states + weights] the result
    at the last point of the piece before, which is this one's first. By default the run starts at `nodes`.

    Every interval between two points is one row of a single short solve, which gives its Jacobians A and B in
    its own start and in the parameters. The chain rule S ← AS + B then runs along each window.
    """
    size, shape = system.size, run.states.shape[:2]
    alive = ~run.states[..., 0].isnan()
    states, signal = run.states.where(alive[..., None], system.centre), run.features

    if first is None:
        w = RowCopies(parameters, nodes)
        first = w.jacobian(first_state(system, w, windows, w.inputs, signal))
    total = first.new_zeros(*shape, *first.shape[1:])
    total[0] = first
    if (ends := alive[1:]).any():
        w = RowCopies(parameters, (states + run.stiff * _off_manifold_offset(system))[:-1][ends])
        time, inputs = (torch.stack([part[:-1][ends], part[1:][ends]]) for part in (windows.time, signal))
        after = integrate(system, system.field(w), w.inputs, time, inputs)[0][1]
        if system.data.impulses:
            after = after + system.jump(w, windows.doses[1:][ends])
        total[1:][ends] = w.jacobian(after)
        by_state = total[..., :size].clone()
        total[1:, ..., :size] = 0
        chain_rule_along(total, by_state)
    return total


def chain_rule_along(total: Tensor, by_state: Tensor) -> None:
    """Run S ← AS + B along the first axis, in place.

    `total` [points, windows, rows, unknowns] holds each point's B, and gets its S. `by_state` [points,
    windows, rows, states] holds each point's A, which multiplies the first `states` rows of the previous S.
    """
    states = total[:, :, : by_state.shape[3]]
    for earlier, later, matrix in zip(states, total[1:], by_state[1:], strict=False):
        later.baddbmm_(matrix, earlier)


@torch.enable_grad()
def output_sensitivities(system: System, run: Trajectory, parameters: list[Tensor], total: Tensor) -> Tensor:
    """Return the Jacobian of the outputs of `run`, given `total`, that of its states."""
    size, shape = system.size, run.states.shape[:2]
    w = RowCopies(parameters, run.states.where(~run.states.isnan(), system.centre).flatten(0, 1))
    direct = w.jacobian(system.observe(w, w.inputs, run.features.flatten(0, 1)))
    by_state = direct[..., :size].clone()
    direct[..., :size] = 0
    return direct.baddbmm_(by_state, total.flatten(0, 1)).unflatten(0, shape)
