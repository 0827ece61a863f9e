"""Helpers for vector fields: the modules f in a residual block x + f(x) or in a flow x' = f(t, x)."""

from collections.abc import Sequence
from inspect import signature

import torch
from torch import Tensor, nn

from nnode.errors import ModelError
from nnode.nn.mlp import MLP

Fields = nn.Module | Sequence[nn.Module]


def feature_axis(module: nn.Module, x: Tensor) -> int:
    """Return the axis of x that holds features: the last if `module` starts with a dense layer, else 1."""
    while isinstance(module, TimeInput | nn.Sequential) and list(module.children()):
        module = next(module.children())
    return x.ndim - 1 if isinstance(module, MLP | nn.Linear) else 1


def column_shape(x: Tensor) -> tuple[int, ...]:
    """Return (batch, 1, ...), the shape of one number for each sample that broadcasts against x."""
    return (x.shape[0], *[1] * (x.ndim - 1))


def pad_with_zeros(x: Tensor, count: int, axis: int = 1) -> Tensor:
    """Return x with `count` zeros appended along `axis`."""
    shape = list(x.shape)
    shape[axis] = count
    return torch.cat([x, x.new_zeros(shape)], axis) if count else x


def as_list(fields: Fields) -> nn.ModuleList:
    """Return one module, or a non-empty sequence of them, as a `ModuleList`."""
    listed = list(fields) if isinstance(fields, Sequence | nn.ModuleList) else [fields]
    if not listed or not all(isinstance(field, nn.Module) for field in listed):
        raise ModelError("A field must be a torch module, or a list of one or more.")
    return nn.ModuleList(listed)


def checked_depth(depth: int | None, fields: int) -> int:
    """Return the number of blocks: `depth`, which must be a multiple of `fields`, or by default `fields`."""
    if depth is None:
        return fields
    if depth < 1 or depth % fields:
        multiple = f" multiple of its {fields} fields" if fields > 1 else " number"
        raise ModelError(f"The depth of a ResNet must be a positive{multiple}, not {depth}.")
    return depth


def field_per_block(fields: nn.ModuleList, depth: int) -> list[nn.Module]:
    """Return the field of each of `depth` blocks. Each field serves an equal number of consecutive blocks."""
    return [field for field in fields for _ in range(depth // len(fields))]


def checked_shape(change: Tensor, x: Tensor) -> Tensor:
    """Return a field's output `change`. Raise `ModelError` unless it has the shape of the state x.

    Without this check, a field with one output would broadcast silently.
    """
    if change.shape != x.shape:
        raise ModelError(
            f"A field must return the shape of its state, {list(x.shape)}, not {list(change.shape)}."
        )
    return change


class TimeInput(nn.Module):
    """The field f(t, x) = network([x, t]): the time is appended to x as its last feature or channel.

    `network` has one more input than x has features.
    t is one number, or one for each sample as [batch, 1, ...].
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        """Return network([x, t])."""
        axis = feature_axis(self.network, x)
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if t.shape != shape or t.dtype != x.dtype:
            t = t.to(x.dtype).expand(shape)
        return self.network(torch.cat([x, t], axis))


def takes_time(field: nn.Module) -> bool:
    """Return whether the module's `forward` needs two arguments, (t, x), and not x alone."""
    if isinstance(field, torch.jit.ScriptModule):
        return len(field.forward.schema.arguments) > 2  # type: ignore[attr-defined]
    required = [
        argument
        for argument in signature(field.forward).parameters.values()
        if argument.default is argument.empty and argument.kind <= argument.POSITIONAL_OR_KEYWORD
    ]
    return len(required) > 1


def with_time_input(field: nn.Module, time_dependent: bool) -> nn.Module:
    """Return `field` as a module of (t, x) if `time_dependent`, and else unchanged.

    Raise `ModelError` if its signature, or an MLP's sizes, contradict `time_dependent`.
    """
    if isinstance(field, MLP) and field.sizes[0] != field.sizes[-1] + time_dependent:
        takes = "one input more than it has outputs" if time_dependent else "as many inputs as outputs"
        hint = " If its last input is the time, pass time_dependent=True."
        raise ModelError(
            f"This field needs {takes}, but its sizes are {field.sizes}."
            + hint * (field.sizes[0] == field.sizes[-1] + 1)
        )
    if takes_time(field) and not time_dependent:
        raise ModelError(f"{type(field).__name__} takes (t, x), so leave out time_dependent=False.")
    return TimeInput(field) if time_dependent and not takes_time(field) else field
