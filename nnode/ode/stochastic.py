"""Methods for dy = f·dt + g·dW, as fields that the fixed-step Runge-Kutta methods can take.

Within a step of size h, the Brownian motion is an input that holds the rate ξ = ΔW/h. Euler-Maruyama,
and the Stratonovich midpoint and Heun methods, are then the ordinary methods for the field f + g·ξ. Any
other method is Euler's for the field Δy/h. So the stepper, both executors and the exact adjoint serve
them all unchanged.

A stop is a time at which a step begins or ends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode import noise
from nnode.ode.systems import jvp
from nnode.ode.terms import Path

Function = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Equation:
    """The drift f(t, y), like y, and the diffusion g(t, y).

    Attributes:
        noise_type: With "diagonal", g is like y, and each state has a Brownian motion of its own. With
            "general", g is [rows, states, channels]. So it is with "additive", where it does not depend on y,
            and with "scalar", where there is one channel.
        f_and_g, g_prod, f_and_g_prod: Optional shortcuts that give (f, g), g·v and (f, g·v).
    """

    noise_type: str
    f: Function
    g: Function
    f_and_g: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    g_prod: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    f_and_g_prod: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def both(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """(f, g)"""
        return self.f_and_g(t, y) if self.f_and_g else (self.f(t, y), self.g(t, y))

    def product(self, g: Tensor, v: Tensor) -> Tensor:
        """g·v, for a value of g and a v like the Brownian motion."""
        is_diagonal = self.noise_type == "diagonal"
        fits = g.shape == v.shape if is_diagonal else g.ndim == 3 and g.shape[::2] == v.shape
        if not fits:
            wanted = list(v.shape) if is_diagonal else "[batch, states, channels]"
            raise UsageError(f"With {self.noise_type} noise, g must be {wanted}, not {list(g.shape)}.")
        return g * v if is_diagonal else (g * v[:, None]).sum(2)

    def noise_term(self, t: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """g(t, y)·v"""
        return self.g_prod(t, y, v) if self.g_prod else self.product(self.g(t, y), v)

    def terms(self, t: Tensor, y: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """(f, g·v)"""
        if self.f_and_g_prod:
            return self.f_and_g_prod(t, y, v)
        if self.g_prod and not self.f_and_g:
            return self.f(t, y), self.g_prod(t, y, v)
        f, g = self.both(t, y)
        return f, self.product(g, v)

    def column(self, g: Tensor) -> Tensor:
        """A value of g for diagonal or scalar noise, in the shape of y."""
        return g if self.noise_type == "diagonal" else g[..., 0]


def _later(t: Tensor, h: Tensor, fraction: float) -> Tensor:
    return t + fraction * h.view(t.shape)


def _slope(equation: Equation, t: Tensor, y: Tensor, rate: Tensor) -> Tensor:
    f, kick = equation.terms(t, y, rate)
    return f + kick


def _euler_heun(equation: Equation, t: Tensor, y: Tensor, rate: Tensor, h: Tensor) -> Tensor:
    f, kick = equation.terms(t, y, rate)
    return f + (kick + equation.noise_term(_later(t, h, 1), y + h * kick, rate)) / 2


def _milstein(
    equation: Equation, t: Tensor, y: Tensor, rate: Tensor, h: Tensor, is_ito: bool, grad_free: bool = False
) -> Tensor:
    """Euler's method, plus the derivative of g along itself times the double integral of the noise."""
    if equation.noise_type == "additive":
        return _slope(equation, t, y, rate)
    integral = (rate * rate * h - 1 if is_ito else rate * rate * h) / 2
    if grad_free:
        (f, g), root = equation.both(t, y), h.sqrt()
        ahead = y + equation.column(g) * root + (h * f if is_ito else 0)
        correction = equation.product(equation.g(t, ahead) - g, integral) / root
        return f + equation.product(g, rate) + correction
    f = equation.f(t, y)
    if equation.noise_type == "scalar":
        g = equation.g(t, y)
        _, correction = jvp(lambda x: equation.g(t, x)[..., 0], [y], [equation.product(g, integral)])
        return f + equation.product(g, rate) + correction
    # Each number of g depends on its own state alone, so the Jacobian is diagonal, and a pullback will do.
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = y.clone().requires_grad_()
        g = equation.g(t, x)
    slope = f + equation.product(g, rate)
    if not g.requires_grad:
        return slope
    (pulled,) = torch.autograd.grad(g, x, g * integral, create_graph=keeps_graph, allow_unused=True)
    return slope if pulled is None else slope + pulled


def _srk(equation: Equation, t: Tensor, y: Tensor, rate: Tensor, mean: Tensor, h: Tensor) -> Tensor:
    """The methods SRA1, for additive noise, and SRI2W1 of Rößler (2010), of strong order 1.5.

    `mean` is the mean over the step of W − W(t).
    """
    f1, increment = equation.f(t, y), rate * h
    if equation.noise_type == "additive":
        end = _later(t, h, 1)
        f2 = equation.f(_later(t, h, 0.75), y + 0.75 * h * f1 + equation.noise_term(end, y, 1.5 * mean))
        kick = equation.noise_term(end, y, increment - mean) + equation.noise_term(t, y, mean)
        return (f1 + 2 * f2) / 3 + kick / h

    def g(fraction: float, x: Tensor) -> Tensor:
        return equation.column(equation.g(_later(t, h, fraction), x))

    root, first = h.sqrt(), equation.g(t, y)
    g1 = equation.column(first)
    g2 = g(0.25, y + h * f1 / 4 - root * g1 / 2)
    g3 = g(1, y + h * f1 + root * g1)
    f2 = equation.f(_later(t, h, 1), y + h * f1)
    f3 = equation.f(_later(t, h, 0.5), y + h * (f1 + f2) / 4 + mean * (g1 + g2 / 2))
    g4 = g(0.25, y + h * f3 / 4 + root * (2 * g1 - g2 + g3 / 2))
    # The weights of each iterated integral add up to 0, apart from the first, so they act on differences.
    d2, d3, d4 = g2 - g1, g3 - g1, g4 - g1
    double = (increment * increment - h) / (2 * root)
    triple = rate * (increment * increment - 3 * h) / 6
    change = (
        (increment - mean) * (4 * d2 + 2 * d3) + double * (d3 - 4 * d2) + triple * (5 * d2 - 2 * d3 + 3 * d4)
    )
    return (f1 + f2 + 4 * f3) / 6 + equation.product(first, rate) + change / (3 * h)


def _log_ode(equation: Equation, t: Tensor, y: Tensor, rate: Tensor, area: Tensor, h: Tensor) -> Tensor:
    """The midpoint method, plus the Lie brackets of the columns of g times the Lévy area [rows, m, m]."""
    t, y = _later(t, h, 0.5), y + h / 2 * _slope(equation, t, y, rate)
    slope = _slope(equation, t, y, rate)
    if equation.noise_type != "general":  # the brackets vanish
        return slope
    for channel, direction in enumerate((equation.g(t, y) @ area / h[..., None]).unbind(2)):
        slope = slope + jvp(lambda x, n=channel: equation.g(t, x)[..., n], [y], [direction])[1]
    return slope


def _reversible_heun(equation: Equation, t: Tensor, state: Any, rate: Tensor, h: Tensor) -> Any:
    """The method of Kidger et al. (2021). Its state is (y, f, g, z), with f and g taken at a copy z of y."""
    y, f, g, z = state
    z_rate = 2 * (y - z) / h + f + equation.product(g, rate)
    next_f, next_g = equation.both(_later(t, h, 1), z + h * z_rate)
    y_rate = (f + next_f + equation.product(g + next_g, rate)) / 2
    return y_rate, (next_f - f) / h, (next_g - g) / h, z_rate


@dataclass(frozen=True)
class Method:
    """A method for stochastic equations."""

    field: Callable[..., Any]
    """Takes the equation, t, the state, and the values of `paths`."""
    tableau: str = "euler"
    area: int | None = None
    """The stream of `noise` with the kind of area that it needs, if any."""
    takes_general_noise: bool = True

    def paths(self, samples: Sequence[Tensor], h: Tensor) -> tuple[Path, ...]:
        """The field's inputs, each constant within a step: the samples, then h unless the field is f + g·ξ.

        Args:
            samples: [stops, rows, ...]: the rate ΔW/h after each stop, and then the area if it needs one.
            h: [stops, 1 or rows, 1, ...]: the size of each step.
        """
        paths = tuple(Path(x[:, None]) for x in samples)
        if self.field is _slope:
            return paths
        return *paths, Path(h[:, None, 0], shared=True) if h.shape[1] == 1 else Path(h[:, None])


METHODS = {
    "ito": {
        "euler": Method(_slope),
        "milstein": Method(partial(_milstein, is_ito=True), takes_general_noise=False),
        "srk": Method(_srk, area=noise.SPACE_TIME_AREA, takes_general_noise=False),
    },
    "stratonovich": {
        "midpoint": Method(_slope, "midpoint"),
        "heun": Method(_slope, "heun2"),
        "euler_heun": Method(_euler_heun),
        "milstein": Method(partial(_milstein, is_ito=False), takes_general_noise=False),
        "log_ode": Method(_log_ode, area=noise.LEVY_AREA),
        "reversible_heun": Method(_reversible_heun),
    },
}


def step_sizes(stops: np.ndarray, y: Tensor) -> Tensor:
    """For stops [1 or rows, count], the step after each as [count, 1 or rows, 1, ...] like y. 1 if none."""
    sizes = np.nan_to_num(np.diff(stops, append=np.nan), nan=1.0)
    return torch.tensor(sizes.T, dtype=y.dtype, device=y.device).view(*sizes.T.shape, *[1] * (y.ndim - 1))


def draw(method: Method, seed: int, stops: np.ndarray, shape: Sequence[int], h: Tensor) -> list[Tensor]:
    """The samples for `Method.paths`, from independent increments of this shape after each of the stops."""

    def normal(stream: int, shape: Sequence[int]) -> Tensor:
        return noise.standard_normal(noise.keys(seed, stream, stops.T), shape, h.dtype).to(h.device)

    rate = normal(noise.INCREMENT, shape).mul_(h.rsqrt())
    if method.area is None:
        return [rate]
    space_time = normal(noise.SPACE_TIME_AREA, shape).mul_((h / 12).sqrt())
    if method.area == noise.SPACE_TIME_AREA:
        return [rate, space_time.addcmul_(rate, h / 2)]
    return [
        rate,
        noise.levy_area(rate * h, space_time, h, normal(noise.LEVY_AREA, (*shape, shape[-1])), "foster"),
    ]
