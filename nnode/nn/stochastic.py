"""A stochastic differential equation as a layer."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from nnode import ode
from nnode.errors import ModelError, not_one_of
from nnode.nn.fields import checked_shape, takes_time, with_time_input
from nnode.nn.flows import checked_options
from nnode.nn.probing import needs_scalar_time
from nnode.ode import stochastic


class SDEBlock(nn.Module):
    """A Neural SDE layer: maps x(0) to a sample of x(duration), where dx = f(t, x)·dt + g(t, x)·dW (Itô).

    The input and the output are [batch, ...], or one vector. Each row has its own noise, in training and in
    eval mode alike. The gradient is the exact one of the sampled path.

    Args:
        drift: f, a module with `forward(x)` or `forward(t, x)` that keeps the shape of the state.
        diffusion: g, a module of the same kind, which gives each state its own Brownian motion. If it returns
            [batch, states, channels], the states share that many Brownian motions.
        method: `"euler"` by default, or `"milstein"` or `"srk"`, which need diagonal noise or one channel.
        steps: the number of equal steps, 10 by default.
        duration: the final time, 1 by default.
        time_dependent: True appends t to the input of each `forward(x)` module. False by default.
        **solver: passed to `nnode.solve`: `gradient`, `executor` and `on_failure`.

    Example:
        >>> SDEBlock(MLP([2, 16, 2]), MLP([2, 16, 2]))(torch.zeros(5, 2), seed=0).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        drift: nn.Module,
        diffusion: nn.Module,
        *,
        method: str = "euler",
        steps: int = 10,
        duration: float = 1.0,
        time_dependent: bool = False,
        **solver: Any,
    ) -> None:
        super().__init__()
        if not (isinstance(drift, nn.Module) and isinstance(diffusion, nn.Module)):
            raise ModelError("The drift and the diffusion must be torch modules.")
        if method not in stochastic.METHODS["ito"]:
            raise ModelError(not_one_of(method, "a method for Itô equations", stochastic.METHODS["ito"]))
        if not (isfinite(duration) and duration > 0) or steps < 1:
            raise ModelError(f"An SDEBlock needs duration > 0 and steps ≥ 1, not {duration} and {steps}.")
        self.drift = with_time_input(drift, time_dependent or takes_time(drift))
        self.diffusion = with_time_input(diffusion, time_dependent or takes_time(diffusion))
        self.method, self.steps, self.duration, self.solver = method, steps, duration, checked_options(solver)

    def forward(self, x: Tensor, seed: int | None = None) -> Tensor:
        """Return a sample of the state at t = duration, with the shape of x.

        `seed` decides the noise. By default it is drawn from torch's generator.
        """
        if x.ndim == 1:
            return self.forward(x[None], seed)[0]
        return self.trajectory(x, [self.duration], seed)[0]

    def trajectory(self, x: Tensor, times: Sequence[float] | Tensor, seed: int | None = None) -> Tensor:
        """Return one sampled path of each row at the increasing `times` from 0 on, as [times, batch, ...].

        The method takes `steps` steps from each time to the next. `seed` is as in `forward`.
        """
        wanted = [float(t) for t in times]
        if not wanted or not wanted[0] >= 0 or not all(early < late for early, late in pairwise(wanted)):
            raise ModelError("The times must increase from 0 or later.")
        grid = torch.tensor(wanted if wanted[0] == 0 else [0, *wanted], dtype=torch.float64, device=x.device)
        drift, diffusion = self._function(self.drift, x), self._function(self.diffusion, x)
        options = {"method": self.method, "steps": self.steps, "seed": seed} | self.solver
        solution = ode.solve(
            lambda t, y: checked_shape(drift(t, y), y), x, grid, diffusion=diffusion, **options
        )
        return solution.ys[-len(wanted) :]

    def _function(self, module: nn.Module, x: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the module as a function of the solver's times [batch, 1, ...] and states like x."""
        if not takes_time(module):
            return lambda _, y: module(y)
        if needs_scalar_time(module, x, (0, self.duration)):
            return lambda t, y: module(t.flatten()[0], y)
        return module

    def extra_repr(self) -> str:
        return f"method={self.method}, steps={self.steps}, duration={self.duration:g}"
