"""The distribution of a new observation along a free run, and the intervals that follow from it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from scipy.special import ndtri, stdtrit
from torch import Tensor

from nnode.tasks.dynamics.free_run import FreeRun, start_nodes
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import ErrorModel
from nnode.tasks.dynamics.shooting import CHUNK_CELLS, Shooting
from nnode.tasks.dynamics.simulation import output_sensitivities, simulate, state_sensitivities
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.windows import Windows, batches_by_length

COVERAGE_LEVEL = 0.9
"""The level of the interval that `coverage` scores, that the report draws, and that is calibrated."""
BISECTIONS = 24
MAX_DEVIATION = 10.0
"""In standard deviations of the output. A chaotic run's first-order uncertainty grows without limit."""


class Calibration(BaseModel, frozen=True):
    """What intervals need beside the covariance of the weights. A run stores it in model.json."""

    root_shape: tuple[int, int]
    """Of the square root of that covariance. It is (0, 0) if the model has none."""
    noise_freedom: float
    """The degrees of freedom with which the noise was estimated."""
    freedom: float
    """The same for the covariance, and for the spreads of random effects."""
    noise: list[float] = []
    """Under least squares, the standard deviation of each output's noise, or of its logarithm."""
    factors: list[float] = []
    """Under least squares, the factor on each output's standard deviation that covers held-out errors."""


class Mixture(NamedTuple):
    """For some points, an equal mixture of Gaussians. A component that is not finite is left out."""

    points: np.ndarray
    means: Tensor
    """[components, points, outputs]"""
    deviations: Tensor
    logarithmic: list[bool]
    """For each output, whether the mixture is that of its logarithm."""

    def _in_units(self, values: Tensor) -> np.ndarray:
        return torch.where(values.new_tensor(self.logarithmic) > 0, values.exp(), values).cpu().numpy()

    def quantile(self, chance: float) -> np.ndarray:
        """Return [points, outputs]: the value that an observation stays below with this chance."""
        own = self.means + ndtri(chance) * self.deviations
        failed = ~own.isfinite()
        # The mixture's quantile lies among those of its components.
        low, high = own.masked_fill(failed, torch.inf).amin(0), own.masked_fill(failed, -torch.inf).amax(0)
        for _ in range(BISECTIONS if len(own) > 1 else 0):
            middle = (low + high) / 2
            shares = torch.special.ndtr((middle - self.means) / self.deviations)
            below = shares.masked_fill(failed, torch.nan).nanmean(0) < chance
            low, high = middle.where(below, low), high.where(below, middle)
        return self._in_units((low + high) / 2)

    def sample(self, count: int) -> np.ndarray:
        """Return [count, points, outputs]: independent draws from it, the same on every call."""
        rng = np.random.default_rng(self.points[0])
        size = len(self.points)
        chosen = torch.from_numpy(rng.integers(len(self.means), size=(count, size))), torch.arange(size)
        noise = self.means.new_tensor(rng.standard_normal((count, *self.means.shape[1:])))
        return self._in_units(self.means[chosen] + self.deviations[chosen] * noise)


def bounds(mixtures: Iterable[Mixture], records: Records, level: float) -> np.ndarray:
    """Return [2, points, outputs]: the limits between which an observation falls with the chance `level`."""
    limits = np.full((2, len(records.time), records.outputs.shape[2]), np.nan)
    for mixture in mixtures:
        limits[:, mixture.points] = [mixture.quantile((1 + sign * level) / 2) for sign in (-1, 1)]
    return limits


def coverage(records: Records, limits: np.ndarray, names: list[str]) -> tuple[float, dict[str, float]]:
    """Return the share of the scored observations that lie within `limits`, in all and for each output."""
    observed, (low, high) = records.outputs[records.scored], limits[:, records.scored, None]
    inside, count = ((low <= observed) & (observed <= high)).sum((0, 1)), (~np.isnan(observed)).sum((0, 1))
    return inside.sum() / max(count.sum(), 1), dict(zip(names, inside / np.maximum(count, 1), strict=True))


def student_widening(level: float, freedom: float) -> float:
    """Return how much wider an interval must be if its variance was estimated with so much `freedom`."""
    return float(stdtrit(max(freedom, 1), (1 + level) / 2) / ndtri((1 + level) / 2))


def least_squares_mixture(
    system: System,
    error_model: ErrorModel,
    records: Records,
    run: FreeRun,
    root: Tensor,
    calibration: Calibration,
    level: float,
) -> Mixture:
    """Return a Gaussian around `run`, from the noise and the uncertainty of the weights and of the start.

    `root` is [weights, k], a square root of the covariance of the weights, or empty if there is none.
    """
    means, variance = system.constant(run.outputs), system.constant(np.zeros_like(run.outputs))
    for points, part in _simulation_variances(system, error_model, records, run, root) if len(root) else ():
        variance[points] = part
    scale = system.constant(system.scales.outputs.scale)
    limit = MAX_DEVIATION * (scale + (means - system.constant(system.scales.outputs.mean)).abs())
    variance = variance.nan_to_num(torch.inf).minimum(limit.square())
    if error_model.logarithmic:
        means, variance = means.log(), (variance / means.square()).clamp(max=MAX_DEVIATION)
    deviations = (variance + system.constant(calibration.noise).square()).sqrt()
    deviations *= system.constant(calibration.factors) * student_widening(level, calibration.noise_freedom)
    return Mixture(
        np.arange(len(means)), means[None], deviations[None], [error_model.logarithmic] * len(scale)
    )


def error_sizes(records: Records, mixture: Mixture) -> np.ndarray:
    """Return [scored observations, outputs]: each error in standard deviations of a one-part `mixture`."""
    with np.errstate(all="ignore"):
        observed = np.where(mixture.logarithmic, np.log(records.outputs), records.outputs)
        mean, deviation = (part[0, :, None].cpu().numpy() for part in (mixture.means, mixture.deviations))
        return (np.abs(observed - mean) / deviation)[records.scored].reshape(-1, observed.shape[2])


def _simulation_variances(
    system: System, error_model: ErrorModel, records: Records, run: FreeRun, root: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield points with the first-order variance [points, outputs] of the simulation there."""
    weights, size = list[Tensor](weight for weight in system.parameters() if weight.numel()), system.size
    budget = max(CHUNK_CELLS // ((size + len(root)) * max(size, len(system.data.outputs))), 2)
    noise, every_node = float(system.noise), start_nodes(system, records, run).nan_to_num(0.0)
    for members in batches_by_length(np.diff(records.edges), budget):
        starts, nodes = records.edges[members], every_node[members]
        warmup = Windows.cut(records, starts, starts + records.warmup[members], system.centre)
        # Build a square root of the joint covariance of each record's initial state and the weights. That
        # state is fitted to the warm-up, so it has an error at fixed weights (`inverse`), and it also moves
        # with the weights (`following`).
        roots = []
        for block in Shooting(system, warmup, error_model, noise).linearise(nodes, weights):
            local, shared = block.local.double() / noise, block.shared.double() @ root / noise
            inverse = inverse_root(local.mT @ local, local.new_ones(size))
            following = -inverse @ inverse.mT @ local.mT @ shared
            own = torch.nn.functional.pad(root, (size, 0)).expand(len(local), -1, -1)
            roots.append(torch.cat([torch.cat([inverse, following], 2), own], 1))
        joint = torch.cat(roots).to(nodes)

        windows = Windows.cut(records, starts, records.edges[members + 1], system.centre)
        whole, first, length = simulate(system, windows, nodes), None, max(budget // len(members), 2)
        for begin in range(0, max(len(windows.time) - 1, 1), length - 1):
            part, stretch = whole.between(begin, begin + length), windows.between(begin, begin + length)
            states = state_sensitivities(system, stretch, nodes, part, weights, first)
            jacobian, first = output_sensitivities(system, part, weights, states), states[-1]
            variance = torch.einsum("pwoa,wak->pwok", jacobian, joint).square().sum(3)
            yield stretch.points[stretch.inside], variance[stretch.inside]


def inverse_root(information: Tensor, least: Tensor) -> Tensor:
    """Return R with RRᵀ = information⁻¹, [blocks, n, n], once its diagonal is raised to `least` [n].

    That gives a start a finite variance where the warm-up does not show it.
    """
    information = information.nan_to_num(0.0, 0.0, 0.0)
    diagonal = information.diagonal(dim1=1, dim2=2)
    added = (least - diagonal).clamp(min=0) + 1e-6 * least + 1e-12 * diagonal
    factor = torch.linalg.cholesky_ex(information + added.diag_embed(), upper=True)[0]
    return torch.linalg.solve_triangular(factor, torch.eye(len(least)).to(factor), upper=True)
