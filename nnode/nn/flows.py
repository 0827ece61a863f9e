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
    column_shape,
    feature_axis,
    pad_with_zeros,
    same_shape,
    takes_time,
    timed,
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
    """Keywords for `nnode.solve`. A misspelt one is refused here, not at the first call."""
    for key in solver:
        if key not in _OPTIONS:
            raise ModelError(not_one_of(key, "a solver option", _OPTIONS))
    return solver


class Flow(nn.Module):
    """What `ResNet` and `ODEBlock` share: fields that each rule an equal span of [0, duration]."""

    def __init__(self, field: Fields, duration: float, time_dependent: bool | None, augment: int) -> None:
        super().__init__()
        if not (isfinite(duration) and duration > 0) or augment < 0:
            raise ModelError(f"A flow needs duration > 0 and augment ≥ 0, not {duration} and {augment}.")
        given = as_list(field)
        if time_dependent is None:
            time_dependent = any(map(takes_time, given))
        self.duration, self.time_dependent, self.augment = duration, time_dependent, augment
        self.fields = nn.ModuleList(timed(module, time_dependent) for module in given)

    def velocity(self, t: float, x: Tensor) -> Tensor:
        """f(t, x): the field that rules at time t, applied to a batch of states."""
        count = len(self.fields)
        # The slack keeps a layer's own starting time from rounding down into the layer before.
        index = min(max(floor(t / self.duration * count + 1e-9), 0), count - 1)
        field, _ = self._piece(index, x)
        return field(self._column(t, x), x)

    def _piece(self, index: int, x: Tensor) -> tuple[Field, bool]:
        """One field as f(t, x) with a column of times, and whether those may differ from row to row."""
        field = self.fields[index]
        if not self.time_dependent:
            return lambda _, y: same_shape(field(y), y), True
        if needs_scalar_time(field, x, (self._edge(index), self._edge(index + 1))):
            return lambda t, y: same_shape(field(t.flatten()[0], y), y), False
        return lambda t, y: same_shape(field(t, y), y), True

    def _edge(self, index: int) -> float:
        return self.duration * (index / len(self.fields))

    def _start(self, x: Tensor) -> Tensor:
        return pad_with_zeros(x, self.augment, feature_axis(self.fields[0], x))

    @staticmethod
    def _column(t: float, x: Tensor) -> Tensor:
        """The time as the solver hands it to a field: one for each sample, broadcasting against x."""
        return x.new_full(column_shape(x), t)

    def _shared(self) -> dict[str, Any]:
        return {"duration": self.duration, "time_dependent": self.time_dependent, "augment": self.augment}


class ResNet(Flow):
    """`depth` steps of a fixed-step method across [0, duration]. With Euler, a block is x + h·f(x).

    One field gives a weight-tied network, and a list gives each block its own. A field is any module that
    keeps the shape of the state. It is written as `forward(x)` or `forward(t, x)`. With `time_dependent`, one
    of the first form gets t as one more input. `augment` pads the state with that many zero features, which
    stay in the output.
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
        field, _ = self._piece(index * len(self.fields) // self.depth, x)
        return ode.step(field, self._column(index * h, x), x, h, self.method)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return self.forward(x[None])[0]
        x = self._start(x)
        for index in range(self.depth):
            x = self._block(index, x)
        return x

    def trajectory(self, x: Tensor) -> Tensor:
        """The state before the first block and after each: [depth + 1, batch, ...]."""
        states = [self._start(x)]
        for index in range(self.depth):
            states.append(self._block(index, states[-1]))
        return torch.stack(states)

    def to_ode(self, method: str | None = None, **solver: Any) -> "ODEBlock":
        """The flow of the same fields, sharing their weights.

        By default it keeps this network's method and steps, and so its values. An adaptive `method` gives the
        flow that the network tends to as it is refined.
        """
        method = method or self.method
        if method in METHODS and not METHODS[method].adaptive:
            solver.setdefault("steps", self.depth // len(self.fields))
        return ODEBlock(self.fields, method=method, **self._shared(), **solver).train(self.training)

    def refine(self) -> "ResNet":
        """An independent copy with twice the depth and half the step, closer to the same flow.

        Tied weights stay tied. Otherwise each field becomes two, which training can then move apart.
        """
        copies = 1 if len(self.fields) == 1 else 2
        fields = [deepcopy(field) for field in self.fields for _ in range(copies)]
        return ResNet(fields, 2 * self.depth, method=self.method, **self._shared()).train(self.training)

    def extra_repr(self) -> str:
        return f"depth={self.depth}, method={self.method}, duration={self.duration:g}"


class ODEBlock(Flow):
    """The solution at t = duration of x' = f(t, x), started from the input.

    `field`, `time_dependent` and `augment` are as in `ResNet`. Several fields rule one after another. The
    other keywords (`rtol`, `atol`, `steps`, `gradient`, `backend`, ...) go to `nnode.solve`, for each field.
    Each row has its own steps, unless the field mixes rows, as BatchNorm does, or needs t as one number.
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
        if x.ndim == 1:
            return self.forward(x[None])[0]
        x = self._start(x)
        for index in range(len(self.fields)):
            x = self._solve(index, x, [])[-1]
        return x

    def trajectory(self, x: Tensor, times: Sequence[float] | Tensor) -> Tensor:
        """The state at each of the increasing `times` within [0, duration]: [times, batch, ...].

        A fixed-step method takes its `steps` between each two of them.
        """
        wanted = [float(t) for t in times]
        # The slack admits a last time that is the duration rounded to float32.
        if not wanted or wanted != sorted(wanted) or wanted[0] < 0 or wanted[-1] > self.duration * (1 + 1e-6):
            raise ModelError(f"The times must increase within [0, {self.duration:g}].")
        wanted = [min(t, self.duration) for t in wanted]
        x = self._start(x)
        pieces = []
        for index in range(len(self.fields)):
            inside = [t for t in wanted if t <= self._edge(index + 1)]
            wanted = wanted[len(inside) :]
            states = self._solve(index, x, inside)
            pieces.append(states[1:-1])
            x = states[-1]
        return torch.cat(pieces)

    def _solve(self, index: int, x: Tensor, inside: list[float]) -> Tensor:
        """The states at the field's first time, at the times `inside`, and at its last time."""
        wanted = [self._edge(index), *inside, self._edge(index + 1)]
        times, places = torch.tensor(wanted, dtype=torch.float64, device=x.device), slice(None)
        if inside:
            times, places = times.unique(return_inverse=True)
        field, independent = self._piece(index, x)
        options: dict[str, Any] = {"method": self.method, "independent": independent} | self.solver
        return ode.solve(field, x, times, **options).ys[places]

    def to_resnet(self, depth: int | None = None, method: str | None = None) -> ResNet:
        """`depth` steps of `method` on the same fields, sharing their weights.

        A fixed-step block gives its own method and steps by default. An adaptive one needs a depth, and
        gives Euler steps by default.
        """
        if not METHODS[self.method].adaptive:
            method = method or self.method
            depth = (self.solver.get("steps") or 1) * len(self.fields) if depth is None else depth
        elif depth is None:
            raise ModelError(f"{self.method} chooses its own steps, so give the ResNet a depth.")
        return ResNet(self.fields, depth, method=method or "euler", **self._shared()).train(self.training)

    def extra_repr(self) -> str:
        options = {"method": self.method, "duration": self.duration, **self.solver}
        return ", ".join(f"{key}={value}" for key, value in options.items())
