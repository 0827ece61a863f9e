"""Fields, the modules that residual blocks and flows are made of, and the checks that they share."""

from collections.abc import Sequence
from inspect import signature

import torch
from torch import Tensor, nn

from nnode.errors import ModelError
from nnode.nn.mlp import MLP

Fields = nn.Module | Sequence[nn.Module]


def feature_axis(module: nn.Module, x: Tensor) -> int:
    """A dense layer acts on the last axis. Anything else has its channels on the axis after the batch."""
    while isinstance(module, TimeInput | nn.Sequential) and list(module.children()):
        module = next(module.children())
    return x.ndim - 1 if isinstance(module, MLP | nn.Linear) else 1


def column_shape(x: Tensor) -> tuple[int, ...]:
    """The shape of one number for each sample that broadcasts against x."""
    return (x.shape[0], *[1] * (x.ndim - 1))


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
        axis = feature_axis(self.network, x)
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if t.shape != shape or t.dtype != x.dtype:
            t = t.to(x.dtype).expand(shape)
        return self.network(torch.cat([x, t], axis))


def takes_time(field: nn.Module) -> bool:
    """Whether the module is written as `forward(t, x)`."""
    if isinstance(field, torch.jit.ScriptModule):
        return len(field.forward.schema.arguments) > 2  # type: ignore[attr-defined]
    required = [
        argument
        for argument in signature(field.forward).parameters.values()
        if argument.default is argument.empty and argument.kind <= argument.POSITIONAL_OR_KEYWORD
    ]
    return len(required) > 1


def timed(field: nn.Module, time_dependent: bool) -> nn.Module:
    """The field as f(t, x) if it is `time_dependent`, once its sizes are known to allow that."""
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
