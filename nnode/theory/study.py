"""Error against size, for shallow networks beside deep ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial

from nnode.errors import ModelError
from nnode.theory.approximation import (
    Approximation,
    Function,
    checked_error,
    checked_interval,
    grid,
    measured,
    values_of,
)
from nnode.theory.deep import polynomial
from nnode.theory.plotting import loglog_figure
from nnode.theory.shallow import approximate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_DEGREE = 32
"""The highest degree of the Chebyshev interpolant that a deep network computes."""


@dataclass(frozen=True)
class Study:
    """The result of `error_against_size`: the networks of each kind, in the order of the errors asked for."""

    shallow: list[Approximation]
    deep: list[Approximation]
    skipped: list[str]
    """For each network that could not be built, the reason."""

    def plot(self, path: str | Path | None = None) -> Figure:
        """Return a figure of measured error against connectivity, and save it to `path` if one is given."""
        curves = {
            label: ([one.network.connectivity for one in results], [one.error for one in results])
            for label, results in (("shallow", self.shallow), ("deep", self.deep))
        }
        return loglog_figure(curves, "o-", path, xlabel="nonzero weights and biases", ylabel="supremum error")


def _deep(function: Function, error: float, interval: Sequence[float]) -> Approximation:
    """Return a deep ReLU network within `error` of `function` on `interval`.

    Half of the error goes to a Chebyshev interpolant, and half to the network for that polynomial.
    """
    x = grid(*checked_interval(interval), 4001)
    y = values_of(function, x)
    for degree in range(_MAX_DEGREE + 1):
        series = Chebyshev.interpolate(
            lambda nodes: values_of(function, torch.from_numpy(nodes)).numpy(), degree, interval
        )
        misfit = float(np.abs(series(x.numpy()) - y.numpy()).max())
        if misfit <= error / 2:
            break
    else:
        raise ModelError(f"No polynomial of degree {_MAX_DEGREE} comes within {error / 2:g} of the function.")
    # Powers of x itself would cancel badly on an interval far from zero, so the first map centres x.
    powers = Chebyshev(series.coef).convert(kind=Polynomial).coef
    built = polynomial(powers.astype(float).tolist(), error / 2, (-1, 1))
    assert built.bound is not None
    offset, scale = series.mapparms()
    with torch.no_grad():
        built.network.biases[0].add_(offset * built.network.weights[0][:, 0])
        built.network.weights[0].mul_(scale)
    return measured(built.network, x[:, None], y, built.bound + misfit, estimated=True)


def error_against_size(
    function: Function,
    interval: Sequence[float] = (0.0, 1.0),
    errors: Sequence[float] = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8),
) -> Study:
    """Build a shallow and a deep ReLU network for each error, to compare how their sizes grow.

    The shallow one interpolates linearly. The deep one computes a Chebyshev interpolant, so it needs a smooth
    function.

    Args:
        function: a function of one variable, written with torch, NumPy or `math`.
        interval: its two ends, (0, 1) by default.
        errors: the largest errors allowed; by default 1e-1, 1e-2, ..., 1e-8.
    """
    # A faulty function or interval raises here. In the loop it would only be listed under `skipped`.
    values_of(function, grid(*checked_interval(interval), 4001))
    study = Study([], [], [])
    for error in map(checked_error, errors):
        for label, build, results in (("shallow", approximate, study.shallow), ("deep", _deep, study.deep)):
            try:
                results.append(build(function, error, interval))
            except ModelError as refusal:
                study.skipped.append(f"{label}: {refusal}")
    return study
