"""Standard errors of fitted parameters, from the curvature of the least-squares fit."""

import math
from typing import Any

import torch
from torch import Tensor

from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.systems.equations import EquationSystem

FLAT = 1e-6
"""A combination of parameters whose effect is this small, next to that of each alone, has none."""
INVOLVED = 1e-3
RUNAWAY = 1e3
"""A standard error this many times the value, and the first guess, says that the data set no limit."""


def describe(system: EquationSystem, shooting: Shooting, nodes: Tensor, penalty: float) -> dict[str, Any]:
    """Each parameter's value and standard error, allowing for the fitted starts and the networks.

    The errors assume independent noise of one size in the residuals.
    """
    raw = system.unknowns.raw
    if not raw.numel():
        return {}
    weights = [raw, *system.penalised()]
    size = sum(map(torch.numel, weights))
    triangle, norms = raw.new_zeros(size, size).double(), raw.new_zeros(size).double()
    spare = shooting.count - shooting.fitted_states - len(raw)
    variance = float(shooting.residuals(nodes).square().sum()) / spare if spare > 0 else math.inf
    triangle.diagonal()[len(raw) :] = penalty**0.5
    for part in shooting.linearise(nodes, weights):
        norms += part.by_weight.double().square().sum((0, 1))
        triangle = torch.linalg.qr(torch.cat([triangle, part.projected().jacobian.double()]), "r")[1]
    norms = (norms + triangle.square().sum(0)).sqrt().clamp(min=1e-150)
    _, singular, directions = torch.linalg.svd(triangle / norms)
    flat = singular < max(FLAT, 100 * torch.finfo(raw.dtype).eps)
    errors = (directions[~flat] / singular[~flat, None]).norm(dim=0) / norms * variance**0.5
    free = directions[flat].norm(dim=0) > INVOLVED

    with torch.enable_grad():
        values = torch.cat(list(system.unknowns().values()))
        (slopes,) = torch.autograd.grad(values.sum(), raw)
    described = {}
    for place, (name, unknown) in enumerate(system.unknowns.unknowns.items()):
        value, error = values[place].item(), abs(float(errors[place] * slopes[place]))
        known = not free[place] and error < RUNAWAY * (max(abs(value), abs(unknown.init)) or 1)
        described[name] = {"value": value, "std_error": error if known else None, "determined": bool(known)}
        bounds = [bound for bound in (unknown.min, unknown.max) if bound is not None]
        if any(abs(value - bound) <= 1e-4 * abs(unknown.init - bound) for bound in bounds) and error > min(
            abs(value - bound) for bound in bounds
        ):
            described[name]["at_bound"] = True
    return described


def remarks(parameters: dict[str, Any]) -> list[str]:
    """Sentences that name the parameters whose values should not be trusted."""
    groups = {
        "The data cannot determine {}: other values fit as well.": lambda one: not one["determined"],
        "The standard error exceeds the value of {}.": lambda one: (
            (one["std_error"] or 0) > abs(one["value"])
        ),
        "The fit ended on a bound of {}.": lambda one: one.get("at_bound"),
    }
    named = {text: [name for name, one in parameters.items() if holds(one)] for text, holds in groups.items()}
    return [text.format(", ".join(names)) for text, names in named.items() if names]
