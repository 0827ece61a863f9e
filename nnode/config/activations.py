"""Every activation, with its parameters and its derivative. A new one is one entry of `ACTIVATIONS`.

The formulas are written with tensor methods, so that a config is checked without importing torch.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from math import comb, inf, isfinite, pi, sqrt
from typing import TYPE_CHECKING, Any, NamedTuple

from nnode.errors import ModelError, not_one_of

if TYPE_CHECKING:
    from torch import Tensor


class Definition(NamedTuple):
    """An entry of `ACTIVATIONS`: an elementwise function φ, with what is known of its derivatives."""

    value: Callable[..., Tensor]
    """Takes z and the parameters by keyword, and returns φ(z)."""
    derivative: Callable[..., Tensor]
    """Takes z, φ(z) and the parameters, and returns φ'(z)."""
    defaults: Mapping[str, float] = {}
    """The parameters' names and default values."""
    signed: tuple[str, ...] = ()
    """The parameters that may be zero or negative. The others must be positive."""
    smoothness: float = inf
    """How many of its derivatives are continuous at the default parameters; −1 if φ itself jumps."""
    next_derivative: Callable[..., Tensor] | None = None
    """A recurrence: takes [φ, φ', ..., φ⁽ⁿ⁾] for n ≥ 1 and the parameters, and returns φ⁽ⁿ⁺¹⁾.

    It only saves time. Without it, derivatives past the first come from autograd.
    """


def _functional() -> Any:
    """Import `torch.nn.functional` on first use."""
    return import_module("torch.nn.functional")


def _times(factor: float, z: Tensor) -> Tensor:
    """Return factor·z, with no operation if the factor is 1."""
    return z if factor == 1 else factor * z


def _positive(z: Tensor) -> Tensor:
    return (z > 0).to(z.dtype)


def _heaviside(z: Tensor, surrogate_slope: float) -> Tensor:
    """Exactly 0 or 1, with the gradient of a sigmoid of slope `surrogate_slope`."""
    smooth = (surrogate_slope * z).sigmoid()
    zero = smooth - smooth.detach()
    return zero.where(z < 0, zero + 1)


def _heaviside_surrogate(z: Tensor, _: Tensor, surrogate_slope: float) -> Tensor:
    smooth = (surrogate_slope * z).sigmoid()
    return surrogate_slope * smooth * (1 - smooth)


def _next_tanh_derivative(lower: list[Tensor]) -> Tensor:
    """Leibniz's rule on φ' = 1 − φ² gives φ⁽ⁿ⁺¹⁾ = −Σₖ C(n, k) φ⁽ᵏ⁾ φ⁽ⁿ⁻ᵏ⁾. Terms k and n − k are equal."""
    n = len(lower) - 1
    first, *rest = (-comb(n, k) * (2 - (2 * k == n)) * lower[k] * lower[n - k] for k in range(n // 2 + 1))
    return sum(rest, first)


ACTIVATIONS = {
    "identity": Definition(lambda z: z, lambda z, _: 0 * z + 1),
    "relu": Definition(lambda z: z.relu(), lambda z, _: _positive(z), smoothness=0),
    "leaky_relu": Definition(
        lambda z, slope: _functional().leaky_relu(z, slope),
        lambda z, _, slope: slope + (1 - slope) * _positive(z),
        {"slope": 0.01},
        signed=("slope",),
        smoothness=0,
    ),
    "tanh": Definition(
        lambda z: z.tanh(), lambda _, value: 1 - value * value, next_derivative=_next_tanh_derivative
    ),
    "sigmoid": Definition(
        lambda z, slope: _times(slope, z).sigmoid(),
        lambda _, value, slope: _times(slope, value * (1 - value)),
        {"slope": 1.0},
    ),
    "heaviside": Definition(_heaviside, _heaviside_surrogate, {"surrogate_slope": 4.0}, smoothness=-1),
    "piecewise_linear": Definition(
        lambda z, alpha: (z / alpha).clamp(-1.0, 1.0),
        lambda z, _, alpha: (z.abs() <= alpha).to(z.dtype) / alpha,
        {"alpha": 1.0},
        smoothness=0,
    ),
    # At torch's own threshold of 20, sp(z) − sp(−z) = z would hold to only 2e-9.
    "softplus": Definition(lambda z: _functional().softplus(z, threshold=40), lambda z, _: z.sigmoid()),
    "gaussian": Definition(
        lambda z, a, b, c: _times(a, (-b * (z - c) ** 2).exp()),
        lambda z, value, a, b, c: -2 * b * (z - c) * value,
        {"a": 1.0, "b": 1.0, "c": 0.0},
        signed=("a", "c"),
    ),
    "silu": Definition(lambda z: _functional().silu(z), lambda z, value: value + z.sigmoid() * (1 - value)),
    "gelu": Definition(
        lambda z: _functional().gelu(z),
        lambda z, _: (1 + (z / sqrt(2)).erf()) / 2 + z * (z * z / -2).exp() / sqrt(2 * pi),
    ),
    "elu": Definition(
        lambda z, alpha: _functional().elu(z, alpha),
        lambda z, value, alpha: (value + alpha).where(z <= 0, 1.0),
        {"alpha": 1.0},
        smoothness=1,
    ),
    "sine": Definition(
        lambda z, frequency: _times(frequency, z).sin(),
        lambda z, _, frequency: _times(frequency, _times(frequency, z).cos()),
        {"frequency": 1.0},
        next_derivative=lambda lower, frequency: -(frequency**2) * lower[-2],
    ),
    "relu3": Definition(lambda z: z.relu() ** 3, lambda z, _: 3 * z.relu() ** 2, smoothness=2),
}


def parse_activation(spec: object) -> tuple[str, dict[str, float]]:
    """Return the name and all parameters of an activation given as `tanh` or `{name: sigmoid, slope: 2}`.

    Raise `ModelError` for an unknown name or parameter, or a value out of range.
    """
    given: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    if "name" not in given:
        raise ModelError("An activation with parameters needs a name, as in {name: sigmoid, slope: 2}.")
    name = given.pop("name")
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ModelError(not_one_of(name, "an activation", ACTIVATIONS))
    definition = ACTIVATIONS[name]
    for key, value in given.items():
        if key not in definition.defaults:
            known = ", ".join(definition.defaults) or "none"
            raise ModelError(f"{name} has no parameter {key!r}. It has {known}.")
        if isinstance(value, bool) or not isinstance(value, int | float) or not isfinite(value):
            raise ModelError(f"The {key} of {name} must be a finite number, not {value!r}.")
        if value <= 0 and key not in definition.signed:
            raise ModelError(f"The {key} of {name} must be positive, not {value}.")
    return name, {**definition.defaults} | {key: float(value) for key, value in given.items()}
