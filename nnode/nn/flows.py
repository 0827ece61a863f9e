"""A flow x' = f(t, x) as a layer: discretised in `ResNet`, and handed to the solver in `ODEBlock`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from math import floor, isfinite
from typing import Any

import torch
from torch import Tensor, nn

from nnode import ode
from nnode.errors import ModelError, not_one_of
from nnode.methods import METHODS
from nnode.nn.fields import (
    Fields,
    as_list,
    checked_depth,
    checked_shape,
    column_shape,
    feature_axis,
    pad_with_zeros,
    takes_time,
    with_time_input,
)
from nnode.nn.probing import needs_scalar_time

Field = Callable[[Tensor, Tensor], Tensor]

_OPTIONS = (
    "method",
    "rtol",
    "atol",
    "steps",
    "gradient",
    "backend",
    "executor",
    "independent",
    "max_steps",
    "on_failure",
)


def checked_options(solver: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for `nnode.solve`. A wrong one raises `ModelError` now, not at the first call."""
    for key in solver:
        if key not in _OPTIONS:
            raise ModelError(not_one_of(key, "a solver option", _OPTIONS))
    return solver


class Flow(nn.Module):
    """The base of `ResNet` and `ODEBlock`: fields that each apply on an equal part of [0, duration]."""

    def __init__(self, field: Fields, duration: float, time_dependent: bool | None, augment: int) -> None:
        super().__init__()
        if not (isfinite(duration) and duration > 0) or augment < 0:
            raise ModelError(f"A flow needs duration > 0 and augment ≥ 0, not {duration} and {augment}.")
        given = as_list(field)
        if time_dependent is None:
            time_dependent = any(map(takes_time, given))
        self.duration, self.time_dependent, self.augment = duration, time_dependent, augment
        self.fields = nn.ModuleList(with_time_input(module, time_dependent) for module in given)

    def velocity(self, t: float, x: Tensor) -> Tensor:
        """Return f(t, x) for states x [batch, ...], from the field that applies at the time t."""
        count = len(self.fields)
        # The 1e-9 keeps a field's own start time from rounding down into the span before.
        index = min(max(floor(t / self.duration * count + 1e-9), 0), count - 1)
        field, _ = self._field_function(index, x)
        return field(self._time_column(t, x), x)

    def _field_function(self, index: int, x: Tensor) -> tuple[Field, bool]:
        """Return field `index` as f(times [batch, 1, ...], x), and whether rows may differ in t."""
        field = self.fields[index]
        if not self.time_dependent:
            return lambda _, y: checked_shape(field(y), y), True
        if needs_scalar_time(field, x, (self._start_time(index), self._start_time(index + 1))):
            return lambda t, y: checked_shape(field(t.flatten()[0], y), y), False
        return lambda t, y: checked_shape(field(t, y), y), True

    def _start_time(self, index: int) -> float:
        """Return the time from which field `index` applies."""
        return self.duration * (index / len(self.fields))

    def _augmented(self, x: Tensor) -> Tensor:
        return pad_with_zeros(x, self.augment, feature_axis(self.fields[0], x))

    @staticmethod
    def _time_column(t: float, x: Tensor) -> Tensor:
        """Return the time as the solver gives it to a field: [batch, 1, ...], which broadcasts against x."""
        return x.new_full(column_shape(x), t)

    def _flow_arguments(self) -> dict[str, Any]:
        return {"duration": self.duration, "time_dependent": self.time_dependent, "augment": self.augment}


class ResNet(Flow):
    """A residual network: `depth` fixed steps of x' = f(t, x) across [0, duration].

    With Euler's method a block is x + h·f(x), where h = duration/depth. The input and the output are [batch,
    ...], or one vector.

    Args:
        field: a module that keeps the shape of the state, with `forward(x)` or `forward(t, x)`. One module
            ties the weights of all blocks. The modules of a list each serve an equal share of the blocks.
        depth: the number of blocks, a multiple of the number of fields. By default, one for each field.
        method: `"euler"` by default, or another fixed-step method such as `"midpoint"` or `"rk4"`.
        duration: the final time, 1 by default.
        time_dependent: True appends t to the input of a `forward(x)` field, as in `MLP([3, 16, 2])` for two
            states. By default it is True only if a field has `forward(t, x)`.
        augment: how many zero features are appended to the input, 0 by default. They stay in the output.

    Example:
        >>> ResNet(MLP([2, 16, 2]), depth=8)(torch.zeros(5, 2)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        field: Fields,
        depth: int | None = None,
        *,
        method: str = "euler",
        duration: float = 1.0,
        time_dependent: bool | None = None,
        augment: int = 0,
    ) -> None:
        super().__init__(field, duration, time_dependent, augment)
        fixed = [name for name, tableau in METHODS.items() if not tableau.adaptive]
        if method not in fixed:
            raise ModelError(not_one_of(method, "a fixed-step method, which a ResNet needs", fixed))
        self.depth, self.method = checked_depth(depth, len(self.fields)), method

    def _block(self, index: int, x: Tensor) -> Tensor:
        h = self.duration / self.depth
        field, _ = self._field_function(index * len(self.fields) // self.depth, x)
        return ode.step(field, self._time_column(index * h, x), x, h, self.method)

    def forward(self, x: Tensor) -> Tensor:
        """Return the state after the last block. It has the shape of x, with `augment` more features."""
        if x.ndim == 1:
            return self.forward(x[None])[0]
        x = self._augmented(x)
        for index in range(self.depth):
            x = self._block(index, x)
        return x

    def trajectory(self, x: Tensor) -> Tensor:
        """Return the state before the first block and after each, [depth + 1, batch, ...]."""
        states = [self._augmented(x)]
        for index in range(self.depth):
            states.append(self._block(index, states[-1]))
        return torch.stack(states)

    def to_ode(self, method: str | None = None, **solver: Any) -> ODEBlock:
        """Return an `ODEBlock` on the same fields, sharing their weights.

        Args:
            method: by default this network's method and steps, which give the same values. An adaptive one,
                such as `"tsit5"`, gives the limit of the network as its depth grows.
            **solver: further options of `ODEBlock`.
        """
        method = method or self.method
        if method in METHODS and not METHODS[method].adaptive:
            solver.setdefault("steps", self.depth // len(self.fields))
        return ODEBlock(self.fields, method=method, **self._flow_arguments(), **solver).train(self.training)

    def refine(self) -> ResNet:
        """Return an independent copy with twice the depth and half the step, which is closer to the flow.

        Tied weights stay tied. Otherwise each field becomes two equal ones, which are trained separately.
        """
        copies = 1 if len(self.fields) == 1 else 2
        fields = [deepcopy(field) for field in self.fields for _ in range(copies)]
        return ResNet(fields, 2 * self.depth, method=self.method, **self._flow_arguments()).train(
            self.training
        )

    def extra_repr(self) -> str:
        return f"depth={self.depth}, method={self.method}, duration={self.duration:g}"


class ODEBlock(Flow):
    """A Neural ODE layer: maps x(0) to x(duration), where x' = f(t, x).

    The input and the output are [batch, ...], or one vector. Each row has its own step sizes, unless the
    field mixes rows, as BatchNorm does in training, or needs t as one number.

    Args:
        field: a module that keeps the shape of the state, with `forward(x)` or `forward(t, x)`. The modules
            of a list apply one after another, each for an equal time.
        method: the solver's method, `"tsit5"` by default.
        duration: the final time, 1 by default.
        time_dependent: True appends t to the input of a `forward(x)` field. By default it is True only if a
            field has `forward(t, x)`.
        augment: how many zero features are appended to the input, 0 by default. They stay in the output.
        **solver: passed to `nnode.solve` for each field: `rtol`, `atol`, `steps`, `gradient`, `backend`,
            `executor`, `independent`, `max_steps` and `on_failure`.

    Example:
        >>> ODEBlock(MLP([2, 16, 2]), rtol=1e-4)(torch.zeros(5, 2)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        field: Fields,
        *,
        method: str = "tsit5",
        duration: float = 1.0,
        time_dependent: bool | None = None,
        augment: int = 0,
        **solver: Any,
    ) -> None:
        super().__init__(field, duration, time_dependent, augment)
        if method not in METHODS:
            raise ModelError(not_one_of(method, "a solver method", METHODS))
        self.method, self.solver = method, checked_options(solver)

    def forward(self, x: Tensor) -> Tensor:
        """Return the state at t = duration. It has the shape of x, with `augment` more features."""
        if x.ndim == 1:
            return self.forward(x[None])[0]
        x = self._augmented(x)
        for index in range(len(self.fields)):
            x = self._solve(index, x, [])[-1]
        return x

    def trajectory(self, x: Tensor, times: Sequence[float] | Tensor) -> Tensor:
        """Return the state at each of the increasing `times` within [0, duration], [times, batch, ...].

        A fixed-step method takes `steps` steps between each two of them.
        """
        wanted = [float(t) for t in times]
        # The 1e-6 admits a last time that is the duration rounded to float32.
        if not wanted or wanted != sorted(wanted) or wanted[0] < 0 or wanted[-1] > self.duration * (1 + 1e-6):
            raise ModelError(f"The times must increase within [0, {self.duration:g}].")
        wanted = [min(t, self.duration) for t in wanted]
        x = self._augmented(x)
        pieces = []
        for index in range(len(self.fields)):
            inside = [t for t in wanted if t <= self._start_time(index + 1)]
            wanted = wanted[len(inside) :]
            states = self._solve(index, x, inside)
            pieces.append(states[1:-1])
            x = states[-1]
        return torch.cat(pieces)

    def _solve(self, index: int, x: Tensor, inside: list[float]) -> Tensor:
        """Solve field `index`. Return the states at its start, at the times `inside`, and at its end."""
        wanted = [self._start_time(index), *inside, self._start_time(index + 1)]
        times, positions = torch.tensor(wanted, dtype=torch.float64, device=x.device), slice(None)
        if inside:
            times, positions = times.unique(return_inverse=True)
        field, independent = self._field_function(index, x)
        options: dict[str, Any] = {"method": self.method, "independent": independent} | self.solver
        return ode.solve(field, x, times, **options).ys[positions]

    def to_resnet(self, depth: int | None = None, method: str | None = None) -> ResNet:
        """Return a `ResNet` of `depth` steps of `method` on the same fields, sharing their weights.

        For a fixed-step block, both default to the block's own. An adaptive block needs a `depth`, and
        `method` defaults to `"euler"`.
        """
        if not METHODS[self.method].adaptive:
            method = method or self.method
            depth = (self.solver.get("steps") or 1) * len(self.fields) if depth is None else depth
        elif depth is None:
            raise ModelError(f"{self.method} chooses its own steps, so give the ResNet a depth.")
        return ResNet(self.fields, depth, method=method or "euler", **self._flow_arguments()).train(
            self.training
        )

    def extra_repr(self) -> str:
        options = {"method": self.method, "duration": self.duration, **self.solver}
        return ", ".join(f"{key}={value}" for key, value in options.items())
