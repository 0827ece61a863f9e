"""The linear forecast: ridge regressions of the horizon on the window, averaged by validation likelihood.

The candidates differ in their penalty, in what they read (the targets, the calendar too, or everything), and
in their *prior*: the forecast that an infinite penalty gives, which is the training mean or that of a
structural model. All are linear in the window, so one matrix of second moments fits them all, and their
average is linear too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.forecast.shape import WindowShape
from nnode.tasks.forecast.structural import fit_structural, likelihood_shares
from nnode.tasks.forecast.windows import Inputs, Windows

PENALTIES = (1e-9, 1e-5, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, math.inf)
"""Ridge penalties on standardised regressors, from least squares to no regression at all."""
FIT_MULTIPLICATIONS = 2e9
"""The budget for the second moments. A longer series is subsampled to meet it."""
SCORE_MULTIPLICATIONS = 1e8
"""The same for scoring one candidate."""
STRUCTURAL_CELLS = 300_000
"""Bounds the numbers in the windows that the structural model is fitted to."""
MEAN_PRIOR_WINDOWS = 1000
"""A short series cannot show whether it reverts to its mean, and wrongly assuming so costs most. With fewer
training windows than this, the prior probability of the candidates that shrink to the mean falls as their
square."""
ADDED_VOLATILITY = 0.03
"""Added to a window's mean squared change, so that a flat window does not get an unbounded weight."""

Offset = Callable[[Inputs], Tensor]


class Candidate(NamedTuple):
    """One ridge regression, without its penalty."""

    prior: Tensor
    """`[lags, horizon]`: weighs a target's lags into the forecast that an infinite penalty gives."""
    used_inputs: int
    """The number of leading regressors that it reads."""


class RidgePath(NamedTuple):
    """One ridge regression at every penalty, in the eigenbasis of its regressors' correlation matrix."""

    prior: Tensor
    """`[inputs, outputs]`: the coefficients at an infinite penalty."""
    basis: Tensor
    """`[inputs, k]`: maps the regressors to their k principal components."""
    eigenvalues: Tensor
    """`[k]`: the mean square of each component."""
    projected: Tensor
    """`[k, outputs]`: the mean product of each component with the residuals of `prior`."""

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
        observations: The number of independent errors that this amounts to.
        is_stationary: Whether the most probable candidate shrinks to the training mean.
    """

    def __init__(
        self, shape: WindowShape, train: Windows, validation: Windows, offset: Offset | None = None
    ) -> None:
        self.shape, self.offset, self.candidates = shape, offset, _candidates(shape, train.complete(), offset)
        samples, inputs = shape.targets if shape.separate else 1, shape.linear_inputs + 1
        self.max_windows = max(FIT_MULTIPLICATIONS / (inputs * (inputs + shape.outputs)), 30 * inputs)
        scored = min(
            max(SCORE_MULTIPLICATIONS / (inputs * shape.outputs), 2000) / samples, 5e6 / validation.cells
        )
        held_out = validation.sample(scored)
        x, y, mask = (part.float() for part in _design_matrix(shape, held_out, offset))
        zeros = held_out.zeros().float()
        moments = _moments(shape, train.complete().sample(self.max_windows), offset)
        paths = [_ridge_path(shape, moments, candidate) for candidate in self.candidates]
        each_penalty = torch.eye(len(PENALTIES), dtype=torch.float64)
        fits = (path.average(shares).float() for path in paths for shares in each_penalty)
        y, mask = shape.from_roots(shape.join(y), zeros), shape.join(mask)
        forecasts = (shape.from_roots(shape.join(x @ weights), zeros) for weights in fits)
        errors = torch.stack([((one - y) * mask).square().sum() for one in forecasts])
        errors = (errors.double() / mask.sum()).nan_to_num(1e100, 1e100)
        self.observations = _observations(validation)
        shares = likelihood_shares(errors, self.observations).view(len(paths), -1)
        is_mean = torch.tensor([not candidate.prior.any() for candidate in self.candidates])
        shares[is_mean] *= min(train.distinct_times / MEAN_PRIOR_WINDOWS, 1) ** 2
        self.shares = shares / shares.sum()
        self.is_stationary = bool(is_mean[shares.amax(1).argmax()])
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
    x = shape.regressors(*shape.samples(shape.to_roots(inputs.past, inputs.zeros), inputs.calendar))
    if offset is not None:
        future = future - offset(inputs)
    y = shape.split(shape.to_roots(future, inputs.zeros))
    return torch.cat([x, x.new_ones(len(x), 1)], 1), y, shape.split(mask)


def _moments(shape: WindowShape, windows: Windows, offset: Offset | None) -> Tensor:
    """Return the sums of xᵀ[x y], where x ends in a 1: over the complete samples, and over the others.

    Each sample is divided by its `_volatility`, which makes the regressions weighted least squares.
    """
    inputs = shape.linear_inputs + 1
    sums = torch.zeros(2, inputs, inputs + shape.outputs, dtype=torch.float64)
    for block in windows.blocks():
        x, y, mask = _design_matrix(shape, block, offset)
        rows, is_complete = torch.cat([x, y], 1).double(), mask.all(1)
        rows /= _volatility(shape, x)
        for total, part in zip(sums, (rows[is_complete], rows[~is_complete]), strict=True):
            total.addmm_(part[:, :inputs].T, part)
    return sums


def _target_past(shape: WindowShape, x: Tensor) -> Tensor:
    """Return the part of the regressors `x` that is the targets' past, as `[samples, lags, read_targets]`."""
    lags = shape.linear_lags[0]
    return x[:, : lags * shape.read_targets].unflatten(1, (lags, shape.read_targets))


def _volatility(shape: WindowShape, x: Tensor) -> Tensor:
    """Return `[samples, 1]`: the targets' RMS change from row to row, which errors tend to follow."""
    changes = _target_past(shape, x).diff(dim=1).flatten(1)
    return (changes.square().mean(1, keepdim=True).nan_to_num() + ADDED_VOLATILITY).sqrt()


def _observations(windows: Windows) -> float:
    """Return the number of independent errors: those of overlapping forecasts are correlated."""
    return max(len(windows) / windows.horizon, 2)


def _candidates(shape: WindowShape, train: Windows, offset: Offset | None) -> list[Candidate]:
    """Return a regression for each prior and each set of regressors."""
    lags, targets = shape.linear_lags[0], shape.read_targets
    priors = [torch.zeros(lags, shape.horizon, dtype=torch.float64)]
    if targets:
        sample = train.sample(max(STRUCTURAL_CELLS / train.cells, 200))
        x, y, mask = _design_matrix(shape, sample, offset)
        own = [0] if shape.separate else list(shape.seen)
        ahead = (
            part.unflatten(1, (shape.horizon, -1))[..., own] for part in (y, mask / _volatility(shape, x))
        )
        past, future, scales = (one.transpose(1, 2).flatten(0, 1) for one in (_target_past(shape, x), *ahead))
        observations = min(_observations(train), len(sample))
        priors.append(fit_structural(past, future, scales, shape.season, observations))
    sizes = sorted({lags * targets, lags * targets + shape.calendar, shape.linear_inputs})
    return [Candidate(prior, size) for prior in priors for size in sizes]


def _ridge_path(shape: WindowShape, sums: Tensor, candidate: Candidate) -> RidgePath:
    """Return the ridge regression of the residuals of the candidate's prior forecast, at every penalty.

    `sums` is what `_moments` returns.
    """
    inputs, lags = shape.linear_inputs + 1, shape.linear_lags[0]
    target_inputs = lags * shape.read_targets
    # Forward-filled targets are poor labels, so they are used only if under a fifth of windows is complete.
    complete_count, gapped_count = sums[:, -1, inputs - 1]
    total = sums[0] if 4 * complete_count >= gapped_count else sums.sum(0)
    xx, xy = (total / total[-1, inputs - 1]).tensor_split([inputs], 1)
    # `prior` applies the candidate's weights to each target's own lags. `level` is its mean over the steps.
    identity = torch.eye(shape.read_targets)
    level = torch.zeros(inputs, shape.read_targets, dtype=torch.float64)
    level[:target_inputs] = torch.kron(candidate.prior.mean(1, keepdim=True), identity)
    own_outputs = torch.eye(1) if shape.separate else torch.eye(shape.targets)[list(shape.seen)]
    prior = torch.zeros(inputs, shape.outputs, dtype=torch.float64)
    prior[:target_inputs] = torch.kron(candidate.prior, own_outputs)
    # `basis` subtracts that level from each lag of the target, and then centres the regressors. The constant
    # is penalised like the others, so a drift is shrunk towards zero too.
    basis = torch.eye(inputs, dtype=torch.float64)[:, [*range(candidate.used_inputs), -1]]
    basis[:, :target_inputs] -= level.repeat(1, lags)
    basis[-1, :-1] -= xx[-1] @ basis[:, :-1]
    covariance = basis.T @ xx @ basis
    variances = covariance.diagonal()
    scale = torch.where(variances > 1e-13, variances, math.inf).rsqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance * scale * scale[:, None])
    basis = (basis * scale) @ eigenvectors
    return RidgePath(prior, basis, eigenvalues.clamp(min=0), basis.T @ (xy - xx @ prior))
