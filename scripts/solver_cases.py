"""The problems of the solver's benchmarks. A field takes torch's or JAX's functions as `xp`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class Case:
    field: Callable
    weights: list
    y0: np.ndarray
    times: np.ndarray
    goal: float = 1e-3
    """The relative error of the gradient at which a library is timed."""
    stiff: bool = False
    """A stiff case runs in float64 with each library's implicit method."""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def layers(*sizes, gain=1.3, kernel=()):
    shapes = [(b, a, *kernel) for a, b in pairwise(sizes)]
    return [x for n in shapes for x in (gain * normal(*n) / np.sqrt(np.prod(n[1:])), 0.1 * normal(n[0]))]


def network(activation, layer="linear"):
    def field(xp, weights, t, y):
        for index in range(0, len(weights), 2):
            y = getattr(xp, layer)(getattr(xp, activation)(y) if index else y, *weights[index : index + 2])
        return y

    return field


def spiral(xp, weights, t, y):
    return network("tanh")(xp, weights, t, y**3) - 0.1 * y


def gated(xp, weights, t, y):
    hidden = xp.linear(xp.concatenate([y, t * xp.ones_like(y[:, :1])], 1), *weights[:2])
    return xp.linear(xp.tanh(hidden) * xp.sigmoid(xp.linear(y, *weights[2:4])), *weights[4:])


def epidemic(xp, weights, t, y):
    contact = xp.softplus(network("tanh")(xp, weights[1:], t, y)[:, 0])
    infected, recovered = (weights[0][0] + contact) * y[:, 0] * y[:, 1], weights[0][1] * y[:, 1]
    return xp.stack([-infected, infected - recovered, recovered], 1)


def forced(xp, weights, t, y):
    return network("silu")(xp, weights, t, y) - y + xp.sin(2 * t)


def robertson(xp, weights, t, y):
    slow, middle, fast = (weights[0][n] * rate for n, rate in enumerate((0.04, 1e4, 3e7)))
    made, lost = slow * y[0] - middle * y[1] * y[2], fast * y[1] ** 2
    return xp.stack([-made, made - lost, lost], 0)


def crowd(rows, outputs=5, end=2):
    return Case(network("tanh"), layers(3, 32, 3), normal(rows, 3), np.linspace(0, end, outputs))


def cases():
    grid, sick = np.linspace, np.linspace(0.01, 0.2, 12)
    return {
        "spiral": Case(spiral, layers(2, 40, 2), normal(24, 2), grid(0, 3, 20)),
        "gated": Case(gated, layers(7, 48) + layers(6, 48, 6), normal(48, 6), grid(0, 5, 40)),
        "epidemic": Case(
            epidemic,
            [np.array([0.4, 0.2]), *layers(3, 12, 1)],
            np.stack([1 - sick, sick, 0 * sick], 1),
            grid(0, 30, 60),
            1e-4,
        ),
        "one row": Case(forced, layers(3, 24, 24, 3), normal(1, 3), grid(0, 30, 1000)),
        "latent": Case(network("softplus"), layers(16, 100, 100, 16), normal(100, 16), grid(0, 2, 30)),
        "layer": Case(network("tanh"), layers(48, 96, 48, gain=1.8), normal(512, 48), grid(0, 1, 2)),
        "crowd": crowd(10_000),
        "wide": Case(
            network("tanh"), layers(96, 640, 384, 96, gain=1.8), normal(192, 96), grid(0, 1, 2), 1e-2
        ),
        "convolution": Case(
            network("tanh", "conv"),
            layers(24, 40, 24, gain=1.8, kernel=(3, 3)),
            normal(48, 24, 8, 8),
            grid(0, 1, 2),
            1e-2,
        ),
        "robertson": Case(robertson, [np.ones(3)], np.array([1.0, 0, 0]), grid(0, 40, 2), 1e-5, stiff=True),
    }
