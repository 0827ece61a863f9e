"""The result of an approximation, and the helpers that evaluate a user's function and check arguments."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from nnode.errors import ModelError
from nnode.nn import MLP

EPSILON = torch.finfo(torch.float64).eps

Function = Callable[..., Any]


@dataclass(frozen=True)
class Approximation:
    """A network built to approximate a function, with its proven and its measured error."""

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
    """Return `network` as an `Approximation`, with its errors against y [points] at x [points, inputs]."""
    with torch.no_grad():
        errors = torch.cat([network(part)[:, 0] for part in x.split(1 + 2**20 // network.width)]) - y
    return Approximation(
        network, bound, errors.abs().max().item(), errors.square().mean().sqrt().item(), estimated
    )


def checked_error(error: float) -> float:
    """Return `error`. Raise `ModelError` unless it is positive and finite."""
    if not (error > 0 and isfinite(error)):
        raise ModelError(f"The error must be a positive number, not {error}.")
    return error


def checked_interval(interval: Sequence[float]) -> tuple[float, float]:
    """Return the interval's two ends. Raise `ModelError` unless they are finite and increase."""
    ends = torch.as_tensor(interval, dtype=torch.float64)
    if ends.shape != (2,) or not ends.isfinite().all() or ends[0] >= ends[1]:
        raise ModelError(f"An interval is two finite numbers, the smaller first, not {interval}.")
    return ends[0].item(), ends[1].item()


def grid(low: float, high: float, points: int) -> Tensor:
    """Return equally spaced float64 points from `low` to `high`, both included."""
    return torch.linspace(low, high, points, dtype=torch.float64)


def _call_any_signature(function: Function, x: Tensor) -> Any:
    """Call the function on all of x, else with an argument for each input, else on one point at a time."""
    if isinstance(function, nn.Module):
        with torch.no_grad():
            return function(x.reshape(len(x), -1).to(next(function.parameters(), x), copy=True))
    columns = x.reshape(len(x), -1).T
    forms = [
        lambda: function(x.clone()),
        lambda: function(*columns.clone()),
        lambda: [function(*point) for point in columns.T.tolist()],
    ]
    causes = []
    for form in forms:
        try:
            # NumPy warns when its functions are given tensors, but its results are right.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return form()
        except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
            causes.append(error)
    # A TypeError usually means only that the function has another signature, so report any other error.
    cause = next((error for error in reversed(causes) if not isinstance(error, TypeError)), causes[0])
    raise ModelError(f"The function cannot be evaluated on its domain: {cause}.") from cause


def values_of(function: Function, x: Tensor) -> Tensor:
    """Return the function's values [points] at x, which is [points] or [points, inputs].

    It may take all of x, an argument for each input, or one point at a time, as `math.sin` does. Raise
    `ModelError` if none of these works, or if a value is not finite.
    """
    values = _call_any_signature(function, x)
    y = torch.as_tensor(values, dtype=torch.float64).detach()
    if y.ndim and y.numel() != len(x):
        raise ModelError(
            f"The function must give one value for each of {len(x)} points, not {list(y.shape)}."
        )
    y = y.reshape(-1).expand(len(x))
    if not y.isfinite().all():
        raise ModelError(f"The function is not finite at {x[~y.isfinite()][0].tolist()}.")
    return y
