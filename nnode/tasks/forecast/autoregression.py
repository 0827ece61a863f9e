"""The linear forecast: ridge regressions of the horizon on the window, averaged by validation likelihood.

The candidates differ in the naive forecast that they shrink towards, in what they read (the targets, the
calendar too, or everything) and in their penalty. All are linear in the window, so one matrix of second
moments fits them all, and their average is linear too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.forecast.shape import WindowShape
from nnode.tasks.forecast.windows import Inputs, Windows

PENALTIES = (1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, math.inf)
"""Ridge penalties on standardised regressors, from least squares to no regression at all."""
FIT_MULTIPLICATIONS = 2e9
"""The budget for the second moments. A longer series is subsampled to meet it."""
SCORE_MULTIPLICATIONS = 1e8
"""The same for scoring one candidate."""
DRIFT_DISCOUNTS = (0.5, 1.0)
"""A seasonal forecast's drift is a mean of the changes over a season, in which each row counts this many
times as much as the next: mostly the latest few, or all alike."""

Offset = Callable[[Inputs], Tensor]


class Candidate(NamedTuple):
    """One ridge regression, without its penalty."""

    level: Tensor
    """`[lags]`: weighs a target's lags into a level, which is subtracted from each of them."""
    naive: Tensor
    """`[lags, horizon]`: weighs them into the forecast that an infinite penalty gives, but for a constant."""
    used_inputs: int
    """The number of leading regressors that it reads."""


class RidgePath(NamedTuple):
    """One ridge regression at every penalty, in the eigenbasis of its regressors' correlation matrix."""

    prior: Tensor
    """`[inputs, outputs]`: the coefficients at an infinite penalty."""
    basis: Tensor
    eigenvalues: Tensor
    projected: Tensor

    def average(self, shares: Tensor) -> Tensor:
        """Return the sum of the coefficients at the `PENALTIES`, each times its entry of `shares`."""
        gains = (shares / (self.eigenvalues[:, None] + self.prior.new_tensor(PENALTIES))).sum(1, keepdim=True)
        return shares.sum() * self.prior + self.basis @ (self.projected * gains)


class Autoregression:
    """The candidates, fitted to `train` and weighted on `validation`.

    Args:
        shape: The sizes of a window.
        train: The windows to fit.
        validation: The windows that weigh the candidates.
        offset: Gives what is already explained of the future, `[windows, horizon, targets]`. Default: none.

    Attributes:
        weights: The average's coefficients, `[linear_inputs + 1, outputs]`, with the constant last.
        error: The best candidate's validation MSE.
    """

    def __init__(
        self, shape: WindowShape, train: Windows, validation: Windows, offset: Offset | None = None
    ) -> None:
        self.shape, self.offset, self.candidates = shape, offset, _candidates(shape)
        samples, inputs = shape.targets if shape.separate else 1, shape.linear_inputs + 1
        self.max_windows = max(FIT_MULTIPLICATIONS / (inputs * (inputs + shape.outputs)), 30 * inputs)
        scored = min(
            max(SCORE_MULTIPLICATIONS / (inputs * shape.outputs), 2000) / samples, 5e6 / validation.cells
        )
        x, y, mask = (part.float() for part in _design_matrix(shape, validation.sample(scored), offset))
        moments = _moments(shape, train.complete().sample(self.max_windows), offset)
        paths = [_ridge_path(shape, moments, candidate) for candidate in self.candidates]
        each_penalty = torch.eye(len(PENALTIES), dtype=torch.float64)
        fits = (path.average(shares).float() for path in paths for shares in each_penalty)
        y, mask = shape.from_roots(shape.join(y)), shape.join(mask)
        forecasts = (shape.from_roots(shape.join(x @ weights)) for weights in fits)
        errors = torch.stack([((one - y) * mask).square().sum() for one in forecasts])
        errors = (errors.double() / mask.sum()).nan_to_num(1e100, 1e100).clamp(min=1e-100)
        # The errors of overlapping forecasts are correlated, so a horizon's worth counts as one observation.
        effective_size = max(len(validation) / shape.horizon, 2)
        # Each candidate's Gaussian likelihood on the validation windows, with the variance profiled out.
        self.shares = torch.softmax(-effective_size / 2 * errors.log(), 0).view(len(paths), -1)
        self.weights = sum(map(RidgePath.average, paths, self.shares, strict=True), torch.zeros(()))
        self.error = float(errors.min())

    def refit(
        self, windows: Windows, block_of: Callable[[Windows], np.ndarray]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the average's coefficients on all `windows`, and by block those that leave that block out.

        `block_of` gives the number of each window's block.
        """
        windows = windows.complete().sample(self.max_windows)
        blocks = block_of(windows)
        parts = {
            int(k): _moments(self.shape, windows.take(blocks == k), self.offset) for k in np.unique(blocks)
        }
        total = torch.stack(list(parts.values())).sum(0)
        paths = [_ridge_path(self.shape, total, candidate) for candidate in self.candidates]
        weights = sum(map(RidgePath.average, paths, self.shares, strict=True), torch.zeros(()))
        # A path costs the cube of the inputs, so the effect of leaving a block out is measured on the
        # likeliest one alone.
        best = int(self.shares.sum(1).argmax())
        shares = self.shares[best] / self.shares[best].sum()
        rest = weights - paths[best].average(shares)
        return weights, {
            k: rest + _ridge_path(self.shape, total - part, self.candidates[best]).average(shares)
            for k, part in parts.items()
            if len(parts) > 1
        }


def _design_matrix(
    shape: WindowShape, windows: Windows, offset: Offset | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the regressors with a last column of ones, the targets and their mask, a row for each sample."""
    inputs, (future, mask) = windows.inputs(), windows.future()
    x = shape.regressors(*shape.samples(shape.to_roots(inputs.past), inputs.calendar))
    if offset is not None:
        future = future - offset(inputs)
    return torch.cat([x, x.new_ones(len(x), 1)], 1), shape.split(shape.to_roots(future)), shape.split(mask)


def _moments(shape: WindowShape, windows: Windows, offset: Offset | None) -> Tensor:
    """Return the sums of xᵀ[x y], where x ends in a 1: over the complete samples, and over the others."""
    inputs = shape.linear_inputs + 1
    sums = torch.zeros(2, inputs, inputs + shape.outputs, dtype=torch.float64)
    for block in windows.blocks():
        x, y, mask = _design_matrix(shape, block, offset)
        rows, is_complete = torch.cat([x, y], 1).double(), mask.all(1)
        for total, part in zip(sums, (rows[is_complete], rows[~is_complete]), strict=True):
            total.addmm_(part[:, :inputs].T, part)
    return sums


def _candidates(shape: WindowShape) -> list[Candidate]:
    """Return a regression for each naive forecast and each set of regressors.

    The naive forecasts are the training mean, the last value, the window's mean, and the last season plus
    a drift. A short series cannot determine two seasons of coefficients, so it stays near one of them.
    """
    lags, season = shape.linear_lags[0], shape.season
    target_inputs, rows = lags * shape.read_targets, torch.eye(lags, dtype=torch.float64)
    levels = [0 * rows[-1], rows[-1], rows.mean(0)][: min(lags + 1, 3) if target_inputs else 1]
    naive = [(level, level[:, None].repeat(1, shape.horizon)) for level in levels]
    for discount in DRIFT_DISCOUNTS if target_inputs and 0 < season < lags else ():
        weights = discount ** torch.arange(lags - season - 1, -1, -1, dtype=torch.float64)
        drift = weights / weights.sum() @ (rows[season:] - rows[:-season])
        ahead = torch.arange(shape.horizon)
        repeated = rows[:, lags - season + ahead % season]
        naive.append((rows[-season:].mean(0), repeated + drift[:, None] * (ahead // season + 1)))
    sizes = sorted({target_inputs, target_inputs + shape.calendar, shape.linear_inputs})
    return [Candidate(*forecast, size) for forecast in naive for size in sizes]


def _ridge_path(shape: WindowShape, sums: Tensor, candidate: Candidate) -> RidgePath:
    """Fit one of the `_candidates` to what `_moments` returns."""
    inputs, lags = shape.linear_inputs + 1, shape.linear_lags[0]
    target_inputs = lags * shape.read_targets
    # Forward-filled targets are poor labels, so they are used only if under a fifth of windows is complete.
    complete_count, gapped_count = sums[:, -1, inputs - 1]
    total = sums[0] if 4 * complete_count >= gapped_count else sums.sum(0)
    xx, xy = (total / total[-1, inputs - 1]).tensor_split([inputs], 1)
    # `level` and `prior` apply the candidate's weights to each target's own lags.
    identity = torch.eye(shape.read_targets)
    level = torch.zeros(inputs, shape.read_targets, dtype=torch.float64)
    level[:target_inputs] = torch.kron(candidate.level[:, None], identity)
    own_outputs = torch.eye(1) if shape.separate else torch.eye(shape.targets)[list(shape.seen)]
    prior = torch.zeros(inputs, shape.outputs, dtype=torch.float64)
    prior[:target_inputs] = torch.kron(candidate.naive, own_outputs)
    # `basis` maps a window to its centred regressors.
    basis = torch.eye(inputs, dtype=torch.float64)[:, : candidate.used_inputs].clone()
    basis[:, :target_inputs] -= level.repeat(1, lags)
    basis[-1] -= xx[-1] @ basis
    prior[-1] += xy[-1] - xx[-1] @ prior
    covariance = basis.T @ xx @ basis
    variances = covariance.diagonal()
    scale = torch.where(variances > 1e-13, variances, math.inf).rsqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance * scale * scale[:, None])
    basis = (basis * scale) @ eigenvectors
    return RidgePath(prior, basis, eigenvalues.clamp(min=0), basis.T @ (xy - xx @ prior))
