"""What every construction returns, and the checks that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP

EPSILON = torch.finfo(torch.float64).eps

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Approximation:
    network: MLP
    """In float64, which the smaller errors need."""
    bound: float | None
    """The theorem's bound on the supremum error, if the construction has one."""
    error: float
    """The largest error that the network made on a grid or a fresh sample."""
    rmse: float
    """The root mean squared error there."""
    estimated: bool = False
    """Whether the bound rests on a Lipschitz constant or curvature that was estimated from samples."""


def measured(
    network: MLP, x: Tensor, y: Tensor, bound: float | None, estimated: bool = False
) -> Approximation:
    """The network with its errors against y [points] at x [points, inputs]."""
    with torch.no_grad():
        errors = torch.cat([network(part)[:, 0] for part in x.split(1 + 2**20 // network.width)]) - y
    return Approximation(
        network, bound, errors.abs().max().item(), errors.square().mean().sqrt().item(), estimated
    )


def checked_error(error: float) -> float:
    if not (error > 0 and isfinite(error)):
        raise ModelError(f"The error must be a positive number, not {error}.")
    return error


def checked_interval(interval: Sequence[float]) -> tuple[float, float]:
    ends = torch.as_tensor(interval, dtype=torch.float64)
    if ends.shape != (2,) or not ends.isfinite().all() or ends[0] >= ends[1]:
        raise ModelError(f"An interval is two finite numbers, the smaller first, not {interval}.")
    return ends[0].item(), ends[1].item()


def grid(low: float, high: float, points: int) -> Tensor:
    return torch.linspace(low, high, points, dtype=torch.float64)


def values_of(function: Function, x: Tensor) -> Tensor:
    """The function at each point of x, which is [points] or [points, inputs].

    A function written for one number at a time, such as `math.sin`, is called so.
    """
    try:
        values = function(x.clone())
    except (TypeError, ValueError, RuntimeError):
        if x.ndim > 1:
            raise
        values = [function(point) for point in x.tolist()]
    y = torch.as_tensor(values, dtype=torch.float64).detach()
    if y.ndim and y.numel() != len(x):
        raise ModelError(
            f"The function must give one value for each of {len(x)} points, not {list(y.shape)}."
        )
    y = y.reshape(-1).expand(len(x))
    if not y.isfinite().all():
        raise ModelError(f"The function is not finite at {x[~y.isfinite()][0].tolist()}.")
    return y
