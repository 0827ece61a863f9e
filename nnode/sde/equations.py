"""From a user's SDE object, with its methods `f` and `g`, to an `Equation`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nnode.errors import UsageError
from nnode.ode.problem import choice
from nnode.ode.stochastic import Equation
from nnode.sde.settings import NOISE_TYPES, SDE_TYPES

_ROLES = {
    "drift": "f",
    "diffusion": "g",
    "prior_drift": "h",
    "drift_and_diffusion": "f_and_g",
    "diffusion_prod": "g_prod",
    "drift_and_diffusion_prod": "f_and_g_prod",
}
"""The keys of `names`, and the method that plays each role by default."""
_LEAST_DIFFUSION = 1e-7
"""A smaller one counts as this when the drifts' difference is divided by it."""


class BaseSDE(nn.Module):
    """An optional base class for an SDE, whose subclass defines `f(t, y)` and `g(t, y)`.

    Args:
        noise_type: "diagonal", "scalar", "additive" or "general".
        sde_type: "ito" or "stratonovich".
    """

    def __init__(self, noise_type: str, sde_type: str) -> None:
        super().__init__()
        self.noise_type, self.sde_type = noise_type, sde_type
        check_types(self)


class SDEIto(BaseSDE):
    """A `BaseSDE` in Itô's sense, with this `noise_type`."""

    def __init__(self, noise_type: str) -> None:
        super().__init__(noise_type, "ito")


class SDEStratonovich(BaseSDE):
    """A `BaseSDE` in Stratonovich's sense, with this `noise_type`."""

    def __init__(self, noise_type: str) -> None:
        super().__init__(noise_type, "stratonovich")


def check_types(sde: Any) -> None:
    """Raise a `UsageError` unless the object has a known `noise_type` and `sde_type`."""
    for name, allowed in (("noise_type", NOISE_TYPES), ("sde_type", SDE_TYPES)):
        known = [member.value for member in allowed]
        if not hasattr(sde, name):
            raise UsageError(f"The SDE needs the attribute {name}, which is one of {', '.join(known)}.")
        choice(name, getattr(sde, name), known)


def equation_of(sde: Any, names: Mapping[str, str] | None, logqp: bool) -> Equation:
    """The SDE's equation. With `logqp`, its state has a last column for the Kullback-Leibler divergence."""
    check_types(sde)
    names = names or {}
    for role in names:
        choice("role in names", role, _ROLES)
    methods = {name: getattr(sde, names.get(role, name), None) for role, name in _ROLES.items()}
    both, prior = methods["f_and_g"], methods.pop("h")

    def single(name: str, index: int) -> Callable[[Tensor, Tensor], Tensor]:
        def from_both(t: Tensor, y: Tensor) -> Tensor:
            if both is None:
                raise UsageError(f"The SDE needs the method {name}(t, y), or f_and_g(t, y).")
            return both(t, y)[index]

        return methods[name] or from_both

    equation = Equation(str(sde.noise_type), **methods | {"f": single("f", 0), "g": single("g", 1)})  # type: ignore[arg-type]
    if not logqp:
        return equation
    if prior is None:
        raise UsageError("With logqp, the SDE needs the drift of the prior as its method h(t, y).")
    return _with_divergence(equation, prior)


def _with_divergence(equation: Equation, prior: Callable[[Tensor, Tensor], Tensor]) -> Equation:
    """By Girsanov's theorem, the divergence from the prior grows at the rate ½‖u‖², where g·u = f − h."""
    is_diagonal = equation.noise_type == "diagonal"

    def padded(g: Tensor) -> Tensor:
        return pad(g, (0, 1) if is_diagonal else (0, 0, 0, 1))

    def both(t: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y = state[:, :-1]
        f, g = equation.both(t, y)
        difference = f - prior(t, y)
        if is_diagonal:
            u = difference / torch.where(g.abs() > _LEAST_DIFFUSION, g, _LEAST_DIFFUSION)
        else:
            u = (g.pinverse() @ difference[..., None])[..., 0]
        return torch.cat([f, u.square().sum(1, keepdim=True) / 2], 1), padded(g)

    return Equation(
        equation.noise_type, lambda t, y: both(t, y)[0], lambda t, y: padded(equation.g(t, y[:, :-1])), both
    )
