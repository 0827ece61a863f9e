"""Simulated tables, so that examples run with no download. `data.file: builtin:pendulum` names one.

Each simulation takes a random generator, and returns the table's columns by name.
"""

from collections.abc import Callable
from string import ascii_lowercase

import numpy as np
import pandas as pd
from numpy.random import Generator

from nnode.errors import DataError, not_one_of


def _integrate(
    field: Callable[[np.ndarray, int], list[float]], start: list[float], dt: float, rows: int
) -> np.ndarray:
    """Return the states at `rows` times `dt` apart, by the midpoint rule on `field(state, row)`."""
    substeps = 10
    states, state, h = [], np.array(start), dt / substeps
    for row in range(rows):
        states.append(state)
        for _ in range(substeps):
            state = state + h * np.array(field(state + h / 2 * np.array(field(state, row)), row))
    return np.array(states)


def pendulum(rng: Generator) -> dict:
    """angle'' = -sin(angle) - 0.05 angle', released from 2 radians, with some samples lost."""
    states = _integrate(lambda y, _: [y[1], -np.sin(y[0]) - 0.05 * y[1]], [2.0, 0.0], 0.1, 500)
    kept = rng.random(500) > 0.1
    angle, velocity = (states + rng.normal(0, 0.005, states.shape))[kept].T
    return {"t": np.arange(500)[kept] / 10, "angle": angle, "velocity": velocity}


def tanks(rng: Generator) -> dict:
    """A pump fills a tank that drains into a second one. Only the second level is measured."""
    pump = np.repeat(rng.uniform(0.3, 1.7, 50), 16)

    def field(levels: np.ndarray, row: int) -> list[float]:
        upper, lower = np.sqrt(np.maximum(levels, 0))
        return [0.3 * (pump[row] - upper), 0.3 * upper - 0.25 * lower]

    level = _integrate(field, [1.0, 1.44], 1.0, len(pump))[:, 1]
    return {"t": np.arange(len(pump)), "pump": pump, "level": level + rng.normal(0, 0.01, len(pump))}


def predator_prey(rng: Generator) -> dict:
    """Lotka-Volterra with rates 0.6, 0.03, 0.8 and 0.025, counted yearly with 5% error."""

    def field(y: np.ndarray, _: int) -> list[float]:
        return [0.6 * y[0] - 0.03 * y[0] * y[1], 0.025 * y[0] * y[1] - 0.8 * y[1]]

    counts = _integrate(field, [30.0, 6.0], 0.25, 120)[::4]
    prey, predators = (counts * rng.lognormal(0, 0.05, counts.shape)).T
    return {"year": np.arange(2000, 2030), "prey": prey, "predators": predators}


def double_well(rng: Generator) -> dict:
    """dx = (x - x³)dt + 0.7 dW, which hops between the wells at ±1, with noise of 0.05 on each sample."""
    x, path, dt = 1.0, [], 0.01
    for kick in rng.normal(0, 0.7 * dt**0.5, 40_000):
        path.append(x := x + dt * (x - x**3) + kick)
    return {"t": np.arange(2000) / 5, "x": np.array(path[::20]) + rng.normal(0, 0.05, 2000)}


def doses(rng: Generator) -> dict:
    """Injections into 24 subjects: one compartment, clearance 0.1 and volume 0.8 per unit of weight."""
    records = []
    for subject in range(1, 25):
        weight = round(rng.uniform(50, 100))
        given = np.array([0.0, 12.0, 24.0])
        amounts = rng.choice([200.0, 300.0, 400.0], 3)
        sampled = np.sort(rng.choice(np.arange(0.25, 40, 0.5), 8, replace=False))
        elapsed = sampled[:, None] - given
        body = (amounts * np.exp(-0.1 / 0.8 * elapsed) * (elapsed > 0)).sum(1)
        conc = body / (0.8 * weight) * rng.lognormal(0, 0.05, 8)
        rows = [pd.DataFrame({"time": given, "dose": amounts}), pd.DataFrame({"time": sampled, "conc": conc})]
        records.append(pd.concat(rows).sort_values("time").assign(subject=subject, weight=weight))
    return dict(pd.concat(records, ignore_index=True)[["subject", "weight", "time", "dose", "conc"]])


def spirals(rng: Generator) -> dict:
    """200 decaying spirals that turn either way, each seen with noise at 40 times of its own."""
    t = np.sort(rng.random((200, 1000)).argsort(1)[:, :40], 1) / 100
    start = rng.uniform(1, 2, (200, 1)) * np.exp(2j * np.pi * rng.random((200, 1)))
    point = (start * np.exp((-0.1 + 1j * rng.choice([-1, 1], (200, 1))) * t)).ravel()
    x, y = np.array([point.real, point.imag]) + rng.normal(0, 0.03, (2, point.size))
    return {"spiral": np.repeat(np.arange(200), 40), "t": t.ravel(), "x": x, "y": y}


def projectiles(rng: Generator) -> dict:
    """A regression table: how far a ball flies from its speed, angle, height and kind."""
    speed, angle, height = rng.uniform([5, 5, 0], [30, 80, 10], (1000, 3)).T
    ball = rng.integers(0, 3, 1000)
    forward, upward = speed * np.cos(np.radians(angle)), speed * np.sin(np.radians(angle))
    flight = (upward + np.sqrt(upward**2 + 2 * 9.81 * height)) / 9.81
    drag = np.array([0.02, 0.15, 0.6])[ball]
    distance = forward * (1 - np.exp(-drag * flight)) / drag + rng.normal(0, 0.3, 1000)
    kind = np.array(["steel", "rubber", "foam"])[ball]
    return {"speed": speed, "angle": angle, "height": height, "ball": kind, "distance": distance}


def rings(rng: Generator) -> dict:
    """A classification table: three nested rings, which no line separates."""
    ring = rng.integers(0, 3, 900)
    point = (0.5 + ring + rng.normal(0, 0.17, 900)) * np.exp(2j * np.pi * rng.random(900))
    return {"x": point.real, "y": point.imag, "ring": np.array(["inner", "middle", "outer"])[ring]}


def demand(rng: Generator) -> dict:
    """Four years of daily demand: a trend, a weekly pattern, and a response to yesterday's temperature."""
    day = np.arange(1461)
    weather = np.convolve(rng.normal(0, 2, len(day) + 29), 0.8 ** np.arange(30), "valid")
    temperature = 12 - 9 * np.cos(2 * np.pi * (day - 20) / 365.25) + weather
    weekly = np.array([4, 5, 5, 4, 2, -8, -12])[day % 7]
    response = 1.5 * np.abs(np.append(temperature[0], temperature[:-1]) - 15)
    return {
        "date": pd.date_range("2018-01-01", periods=len(day)),
        "temperature": temperature,
        "demand": 100 + 0.01 * day + weekly + response + rng.normal(0, 1.5, len(day)),
    }


def gaussians(rng: Generator) -> dict:
    """Eight Gaussians of standard deviation 0.25 on a circle of radius 2."""
    centre = 2 * np.exp(2j * np.pi * rng.integers(0, 8, 8000) / 8)
    x, y = np.array([centre.real, centre.imag]) + rng.normal(0, 0.25, (2, 8000))
    return {"x": x, "y": y}


def shapes(rng: Generator) -> dict:
    """Noisy 16 × 16 pictures of a ring, a frame or a cross, of any size and place, with a row for each."""
    shape = rng.integers(0, 3, 600)
    x, y = np.abs(np.indices((16, 16))[:, None] - rng.uniform(5.5, 9.5, (2, 600, 1, 1)))
    size = rng.uniform(3, 5.5, (600, 1, 1))
    outlines = [
        np.hypot(x, y) - size,
        np.maximum(x, y) - size,
        np.maximum(np.minimum(x, y), np.maximum(x, y) - size),
    ]
    ink = np.exp(-(np.choose(shape[:, None, None], outlines) ** 2) / 2) + rng.normal(0, 0.05, x.shape)
    pixels = ink.clip(0, 1).reshape(600, -1).T
    return {
        "label": np.array(["ring", "frame", "cross"])[shape],
        **{f"pixel{k}": p for k, p in enumerate(pixels)},
    }


def gray_scott(rng: Generator, points: int = 1200) -> dict:
    """The steady states of u' = -uv² + f(1 - u), v' = uv² - (f + k)v, other than (1, 0): two, or none."""
    f, k = np.repeat(rng.uniform([0, 0], [0.3, 0.08], (points, 2)), 2, axis=0).T
    square, sign = f**2 - 4 * f * (f + k) ** 2, np.tile([1, -1], points)
    root = sign * np.sqrt(np.where(square > 0, square, np.nan))
    stable = np.where(square > 0, (sign > 0) & (f * root + f**2 > 2 * (f + k) ** 3), np.nan)
    columns = {"f": f, "k": k, "u": (f - root) / (2 * f), "v": (f + root) / (2 * (f + k)), "stable": stable}
    return {name: values[(square > 0) | (sign > 0)] for name, values in columns.items()}


def strokes(rng: Generator, records: int = 400, samples: int = 24, shapes: int = 4) -> dict:
    """Pen strokes of a few shapes, each drawn at its own size, angle and pace, and seen at its own times.

    A shape is a sum of three harmonics. A stroke has from half of `samples` rows to all of them, and a tenth
    of the cells are empty.
    """
    harmonics = np.arange(1, 4)
    amplitudes = (rng.normal(size=(shapes, 3)) + 1j * rng.normal(size=(shapes, 3))) / harmonics
    shape = rng.integers(0, shapes, records)
    placing = rng.uniform(0.5, 1.5, records) * np.exp(2j * np.pi * rng.random(records))
    own = amplitudes[shape] + 0.1 * (rng.normal(size=(records, 3)) + 1j * rng.normal(size=(records, 3)))
    stroke = np.repeat(np.arange(records), rng.integers(samples // 2, samples + 1, records))
    progress = np.sort(stroke + rng.random(len(stroke))) - stroke
    t = progress ** rng.uniform(0.7, 1.4, records)[stroke] * rng.uniform(1, 2, records)[stroke]
    point = placing[stroke] * (own[stroke] * np.exp(1j * np.pi * harmonics * progress[:, None])).sum(1)
    seen = np.array([point.real, point.imag]) + rng.normal(0, 0.03, (2, len(stroke)))
    x, y = np.where(rng.random(seen.shape) < 0.1, np.nan, seen)
    letters = np.array(list(ascii_lowercase))
    return {"stroke": stroke, "t": t, "x": x, "y": y, "shape": letters[shape][stroke]}


SIMULATIONS = {
    simulation.__name__: simulation
    for simulation in (
        pendulum,
        tanks,
        predator_prey,
        double_well,
        doses,
        spirals,
        projectiles,
        rings,
        demand,
        gaussians,
        shapes,
        gray_scott,
        strokes,
    )
}


def simulate(name: str) -> pd.DataFrame:
    """Return the built-in table `name`, such as `pendulum`. It is the same on every call."""
    if name not in SIMULATIONS:
        raise DataError(not_one_of(name, "a built-in table", SIMULATIONS))
    frame = pd.DataFrame(SIMULATIONS[name](np.random.default_rng(0)))
    return frame.round(dict.fromkeys(frame.select_dtypes("float"), 5))
