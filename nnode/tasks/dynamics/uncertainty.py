"""Standard errors of fitted parameters, from the curvature of the least-squares fit."""

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from nnode.leastsq import Covariance, flat_gradients
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.systems.equations import EquationSystem

MAX_RELATIVE_ERROR = 1e3
"""A standard error this many times the value, and the first guess, says that the data set no limit."""


def parameter_estimates(
    system: EquationSystem, shooting: Shooting, nodes: Tensor, precision: float
) -> dict[str, Any]:
    """Return the `value`, `std_error`, `determined` and perhaps `at_bound` of each parameter, by name.

    The errors allow for the fitted nodes and networks, and assume independent residuals of one variance.

    Args:
        system: The fitted equations.
        shooting: Their least-squares problem.
        nodes: [windows, states], the fitted nodes.
        precision: The factor on the squared network weights in the sum of squares.
    """
    raw = system.unknowns.raw
    if not raw.numel():
        return {}
    weights = [raw, *system.penalised()]
    freedom = shooting.count - shooting.fitted_states - len(raw)
    variance = float(shooting.residuals(nodes).square().sum()) / freedom if freedom > 0 else math.inf
    prior = precision**0.5 * torch.eye(sum(map(torch.numel, weights))).to(raw)[len(raw) :]
    covariance = Covariance(chain([prior], shooting.linearise(nodes, weights)))
    with torch.enable_grad():
        values = torch.cat(list(system.unknowns().values()))
        gradients = torch.stack([flat_gradients(value, weights) for value in values])
    errors, undetermined = covariance.standard_errors(gradients, variance), covariance.undetermined
    described = {}
    for place, (name, unknown) in enumerate(system.unknowns.unknowns.items()):
        value, error = values[place].item(), errors[place].item()
        known = not undetermined[place] and error < MAX_RELATIVE_ERROR * (
            max(abs(value), abs(unknown.init)) or 1
        )
        described[name] = {"value": value, "std_error": error if known else None, "determined": bool(known)}
        bounds = [bound for bound in (unknown.min, unknown.max) if bound is not None]
        # At a bound, the parameter has all but reached it, and lies within one standard error of it.
        if any(abs(value - bound) <= 1e-4 * abs(unknown.init - bound) for bound in bounds) and error > min(
            abs(value - bound) for bound in bounds
        ):
            described[name]["at_bound"] = True
    return described


def parameter_warnings(parameters: dict[str, Any]) -> list[str]:
    """Return sentences that name the parameters whose values should not be trusted."""
    groups = {
        "The data cannot determine {}: other values fit as well.": lambda one: not one["determined"],
        "The standard error exceeds the value of {}.": lambda one: (
            (one["std_error"] or 0) > abs(one["value"])
        ),
        "The fit ended on a bound of {}.": lambda one: one.get("at_bound"),
    }
    named = {text: [name for name, one in parameters.items() if holds(one)] for text, holds in groups.items()}
    return [text.format(", ".join(names)) for text, names in named.items() if names]
