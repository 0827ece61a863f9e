"""A flow x' = f(t, x) as a layer: discretised in `ResNet`, and handed to the solver in `ODEBlock`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from math import floor, isfinite
from typing import Any

import torch
from torch import Tensor, nn

from nnode import ode
from nnode.config.model import not_one_of
from nnode.errors import ModelError
from nnode.methods import METHODS
from nnode.nn.mlp import MLP

Fields = nn.Module | Sequence[nn.Module]


def _step(f: Callable[[Tensor, Tensor], Tensor], t: Tensor, y: Tensor, h: float, method: str) -> Tensor:
    tableau = METHODS[method]
    slopes = [f(t, y)]
    for c, row in zip(tableau.c[1:], tableau.a, strict=True):
        slopes.append(f(t + c * h, y + h * sum(a * k for a, k in zip(row, slopes, strict=True))))
    for b, slope in zip(tableau.b, slopes, strict=True):
        y = y.add(slope, alpha=h * b)
    return y


def _feature_axis(module: nn.Module, x: Tensor) -> int:
    """An MLP acts on the last axis. Anything else has features or channels on the axis after the batch."""
    while isinstance(module, TimeInput):
        module = module.network
    return x.ndim - 1 if isinstance(module, MLP) else 1


def pad_with_zeros(x: Tensor, count: int, axis: int = 1) -> Tensor:
    """x with `count` more features, all zero."""
    shape = list(x.shape)
    shape[axis] = count
    return torch.cat([x, x.new_zeros(shape)], axis) if count else x


def as_list(fields: Fields) -> nn.ModuleList:
    """One field or several, as a list that is not empty."""
    listed = list(fields) if isinstance(fields, Sequence | nn.ModuleList) else [fields]
    if not listed or not all(isinstance(field, nn.Module) for field in listed):
        raise ModelError("A field must be a torch module, or a list of one or more.")
    return nn.ModuleList(listed)


def checked_depth(depth: int | None, fields: int) -> int:
    """The number of blocks, among which the fields must divide evenly."""
    if depth is None:
        return fields
    if depth < 1 or depth % fields:
        multiple = f" multiple of its {fields} fields" if fields > 1 else " number"
        raise ModelError(f"The depth of a ResNet must be a positive{multiple}, not {depth}.")
    return depth


def by_block(fields: nn.ModuleList, depth: int) -> list[nn.Module]:
    """The field of each block."""
    return [field for field in fields for _ in range(depth // len(fields))]


def same_shape(change: Tensor, x: Tensor) -> Tensor:
    """`change`, once it is known to fit the state x. A field with one output would broadcast silently."""
    if change.shape != x.shape:
        raise ModelError(
            f"A field must return the shape of its state, {list(x.shape)}, not {list(change.shape)}."
        )
    return change


class TimeInput(nn.Module):
    """The field f(t, x) = network(x with t as one more, last, feature or channel)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        axis = _feature_axis(self.network, x)
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if t.shape != shape or t.dtype != x.dtype:
            t = t.to(x.dtype).expand(shape)
        return self.network(torch.cat([x, t], axis))


class Flow(nn.Module):
    """What `ResNet` and `ODEBlock` share: fields that each rule an equal span of [0, duration]."""

    def __init__(self, field: Fields, duration: float, time_dependent: bool, augment: int) -> None:
        super().__init__()
        if not (isfinite(duration) and duration > 0) or augment < 0:
            raise ModelError(f"A flow needs duration > 0 and augment ≥ 0, not {duration} and {augment}.")
        self.duration, self.time_dependent, self.augment = duration, time_dependent, augment
        self.fields = nn.ModuleList()
        for module in as_list(field):
            if isinstance(module, MLP) and module.sizes[0] != module.sizes[-1] + time_dependent:
                takes = (
                    "one input more than it has outputs" if time_dependent else "as many inputs as outputs"
                )
                raise ModelError(f"This field needs {takes}, but its sizes are {module.sizes}.")
            takes_no_time = isinstance(module, MLP | nn.Sequential | nn.Linear)
            self.fields.append(TimeInput(module) if time_dependent and takes_no_time else module)

    def velocity(self, t: float, x: Tensor) -> Tensor:
        """f(t, x): the field that rules at time t, applied to a batch of states."""
        count = len(self.fields)
        # The slack keeps a layer's own starting time from rounding down into the layer before.
        index = min(max(floor(t / self.duration * count + 1e-9), 0), count - 1)
        return self._piece(index)(self._column(t, x), x)

    def _piece(self, index: int) -> Callable[[Tensor, Tensor], Tensor]:
        field = self.fields[index]
        return field if self.time_dependent else lambda _, x: field(x)

    def _start(self, x: Tensor) -> Tensor:
        return pad_with_zeros(x, self.augment, _feature_axis(self.fields[0], x))

    @staticmethod
    def _column(t: float, x: Tensor) -> Tensor:
        """The time as the solver hands it to a field: one for each sample, broadcasting against x."""
        return x.new_full((len(x), *[1] * (x.ndim - 1)), t)

    def _shared(self) -> dict[str, Any]:
        return {"duration": self.duration, "time_dependent": self.time_dependent, "augment": self.augment}


class ResNet(Flow):
    """`depth` steps of a fixed-step method across [0, duration]. With Euler, a block is x + h·f(x).

    One field gives a weight-tied network, and a list gives each block its own. A field is any module that
    keeps the shape of the state. It is called as `field(x)`, or as `field(t, x)` if `time_dependent`; an MLP
    or a `Sequential` then gets t as one more input. `augment` pads the state with that many zero features,
    which stay in the output.
    """

    def __init__(
        self,
        field: Fields,
        depth: int | None = None,
        *,
        method: str = "euler",
        duration: float = 1.0,
        time_dependent: bool = False,
        augment: int = 0,
    ) -> None:
        super().__init__(field, duration, time_dependent, augment)
        fixed = [name for name, tableau in METHODS.items() if not tableau.adaptive]
        if method not in fixed:
            raise ModelError(not_one_of(method, "a fixed-step method, which a ResNet needs", fixed))
        self.depth, self.method = checked_depth(depth, len(self.fields)), method

    def _block(self, index: int, x: Tensor) -> Tensor:
        h = self.duration / self.depth
        field = self._piece(index * len(self.fields) // self.depth)
        return _step(lambda t, y: same_shape(field(t, y), y), self._column(index * h, x), x, h, self.method)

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
    """

    def __init__(
        self,
        field: Fields,
        *,
        method: str = "tsit5",
        duration: float = 1.0,
        time_dependent: bool = False,
        augment: int = 0,
        **solver: Any,
    ) -> None:
        super().__init__(field, duration, time_dependent, augment)
        if method not in METHODS:
            raise ModelError(not_one_of(method, "a solver method", METHODS))
        self.method, self.solver = method, solver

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

    def _edge(self, index: int) -> float:
        return self.duration * (index / len(self.fields))

    def _solve(self, index: int, x: Tensor, inside: list[float]) -> Tensor:
        times = torch.tensor(
            [self._edge(index), *inside, self._edge(index + 1)], dtype=x.dtype, device=x.device
        )
        return ode.solve(self._piece(index), x, times, method=self.method, **self.solver).ys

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
