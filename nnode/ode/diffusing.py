"""What `solve` does with a `diffusion`: finer stops, and noise as one more input."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import UsageError
from nnode.ode import noise, stochastic
from nnode.ode.problem import Problem
from nnode.ode.schedule import Schedule

DEFAULT_STEPS = 10


def subdivided(schedule: Schedule, steps: int) -> Schedule:
    """The schedule with a stop after every step, given so many equal steps between two of its stops."""
    if schedule.direction < 0 or schedule.stop_shifts is not None:
        raise UsageError("With diffusion, the times must increase, and cannot have a gradient.")
    stops = schedule.stops
    starts, lengths = stops[:, :-1, None], np.diff(stops)[..., None]
    inner = starts + lengths * (np.arange(steps) / steps)
    inner[..., 0] = stops[:, :-1]  # a row's last stop, whose length is NaN
    return replace(schedule, stops=np.concatenate([inner.reshape(len(stops), -1), stops[:, -1:]], 1))


def with_diffusion(problem: Problem, diffusion: Callable[..., Any], name: str, seed: int | None) -> Problem:
    """The problem of the Itô equation whose drift is this problem's field.

    Args:
        problem: One with a stop after every step.
        diffusion: The user's, which takes what the field does.
        name: That of the method.
        seed: Decides the noise. None takes one from torch's generator.
    """
    term, y0, packing, method = problem.term, problem.y0, problem.packing, stochastic.METHODS["ito"][name]
    if not callable(diffusion) or not (seed is None or isinstance(seed, int | np.integer)):
        raise UsageError("diffusion must be a function like f, and seed a whole number.")
    y, t, *inputs = problem.first_arguments()
    with torch.no_grad():
        first = diffusion(t, packing.unpack(y), *inputs)
    is_matrix = packing.plain and y0.ndim == 2 and isinstance(first, Tensor) and first.ndim == 3
    noise_type = "diagonal" if not is_matrix else "scalar" if first.shape[2] == 1 else "general"
    if noise_type == "general" and not method.takes_general_noise:
        raise UsageError(f"{name} needs diagonal noise, or one channel. Use euler.")
    count, diagonal = len(term.paths), packing.field(diffusion)

    def field(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
        def f(t: Tensor, y: Tensor) -> Tensor:
            return term.field(t, y, *inputs[:count])

        def g(t: Tensor, y: Tensor) -> Tensor:
            if is_matrix:
                return diffusion(t, y, *inputs[:count]).to(y.dtype).expand(*y.shape, -1)
            return diagonal(t, y, *inputs[:count])

        return method.field(stochastic.Equation(noise_type, f, g), t, y, *inputs[count:])

    stops = problem.schedule.stops
    seed = noise.new_seed() if seed is None else seed
    shape = (packing.rows, first.shape[2]) if is_matrix else y0.shape
    with internals.func_transforms_suspended():  # the noise is a constant, and is made in place
        h = stochastic.step_sizes(np.broadcast_to(stops, (packing.rows, stops.shape[1])), y0)
        samples = stochastic.draw(method, seed, stops, shape, h)
    return replace(problem, term=replace(term, field=field, paths=(*term.paths, *method.paths(samples, h))))
