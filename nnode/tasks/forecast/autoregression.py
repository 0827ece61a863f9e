"""The linear forecast: ridge regressions of the horizon on the window, averaged by validation likelihood.

The candidates differ in what they shrink towards (the training mean, the last value or the window's mean), in
what they read (the targets, the calendar too, or everything) and in their penalty. All are linear in the
window, so one matrix of second moments fits them all, and their average is linear too.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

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

Offset = Callable[[Inputs], Tensor]


def fit_autoregression(
    shape: WindowShape, train: Windows, validation: Windows, offset: Offset | None = None
) -> tuple[Tensor, float]:
    """Return the coefficients `[linear_inputs + 1, outputs]` and the best candidate's validation MSE.

    The constant is the last row. Without `validation` windows, the last fifth of `train` weighs the
    candidates. `offset` gives what is already explained of the future, `[windows, horizon, targets]`.
    """
    samples, inputs = shape.targets if shape.separate else 1, shape.linear_inputs + 1
    train = train.complete().sample(
        max(FIT_MULTIPLICATIONS / (inputs * (inputs + shape.outputs)), 30 * inputs)
    )
    fitted = train
    if not len(validation):
        cut = len(train) - max(len(train) // 5, 1)
        fitted, validation = train.take(slice(cut)), train.take(slice(cut, None))
    # The errors of overlapping forecasts are correlated, so a horizon's worth counts as one observation.
    effective_size = max(len(validation) / shape.horizon, 2)
    max_windows = min(
        max(SCORE_MULTIPLICATIONS / (inputs * shape.outputs), 2000) / samples, 5e6 / validation.cells
    )
    x, y, mask = (part.float() for part in _design_matrix(shape, validation.sample(max_windows), offset))
    moments = _moments(shape, fitted, offset)
    errors = torch.stack(
        [((x @ weights.float() - y) * mask).square().sum() for weights in _candidates(shape, moments)]
    )
    errors = (errors.double() / mask.sum()).nan_to_num(1e100, 1e100).clamp(min=1e-100)
    # Each candidate's Gaussian likelihood on the validation windows, with the variance profiled out.
    model_weights = torch.softmax(-effective_size / 2 * errors.log(), 0)
    candidates = _candidates(shape, moments if fitted is train else _moments(shape, train, offset))
    mean = sum(share * weights for share, weights in zip(model_weights, candidates, strict=True))
    return torch.as_tensor(mean), float(errors.min())


def _design_matrix(
    shape: WindowShape, windows: Windows, offset: Offset | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the regressors with a last column of ones, the targets and their mask, a row for each sample."""
    inputs, (future, mask) = windows.inputs(), windows.future()
    x = shape.regressors(*shape.samples(inputs.past, inputs.calendar))
    if offset is not None:
        future = future - offset(inputs)
    return torch.cat([x, x.new_ones(len(x), 1)], 1), shape.split(future), shape.split(mask)


def _moments(shape: WindowShape, windows: Windows, offset: Offset | None) -> Tensor:
    """Return the mean of xᵀ[x y] over the samples, where x ends in a 1."""
    inputs = shape.linear_inputs + 1
    sums = torch.zeros(2, inputs, inputs + shape.outputs, dtype=torch.float64)
    for block in windows.blocks():
        x, y, mask = _design_matrix(shape, block, offset)
        rows, is_complete = torch.cat([x, y], 1).double(), mask.all(1)
        for total, part in zip(sums, (rows[is_complete], rows[~is_complete]), strict=True):
            total.addmm_(part[:, :inputs].T, part)
    # Forward-filled targets are poor labels, so they are used only if under a fifth of windows is complete.
    complete_count, gapped_count = sums[:, -1, inputs - 1]
    total = sums[0] if 4 * complete_count >= gapped_count else sums.sum(0)
    return total / total[-1, inputs - 1]


def _candidates(shape: WindowShape, moments: Tensor) -> Iterator[Tensor]:
    """Yield the coefficients of each candidate regression, from what `_moments` returns."""
    inputs, lags = shape.linear_inputs + 1, shape.linear_lags[0]
    target_inputs = lags * shape.read_targets
    xx, xy = moments[:, :inputs], moments[:, inputs:]
    newest = torch.eye(lags, dtype=torch.float64)[-1]
    # An anchor weighs a target's lags into the forecast to shrink towards: zero, the last value or the mean.
    anchors = [0 * newest, newest, torch.full_like(newest, 1 / lags)]
    distinct_anchors = anchors[: min(lags + 1, 3) if target_inputs else 1]
    for anchor, used_inputs in product(
        distinct_anchors, sorted({target_inputs, target_inputs + shape.calendar, inputs - 1})
    ):
        # `level` maps a window to each target's anchor, which is then taken off inputs and outputs alike.
        level = torch.zeros(inputs, shape.read_targets, dtype=torch.float64)
        level[:target_inputs] = torch.kron(anchor[:, None], torch.eye(shape.read_targets))
        prior = torch.zeros(inputs, shape.outputs // shape.horizon, dtype=torch.float64)
        prior[:, [0] if shape.separate else list(shape.seen)] = level
        prior = prior.repeat(1, shape.horizon)
        basis = torch.eye(inputs, dtype=torch.float64)[:, :used_inputs].clone()
        basis[:, :target_inputs] -= level.repeat(1, lags)
        basis[-1] -= xx[-1] @ basis
        prior[-1] += xy[-1] - xx[-1] @ prior
        # `basis` maps a window to its centred regressors, and `prior` is the fit at an infinite penalty.
        # In the eigenbasis of the regressors' correlation matrix, each penalty is then one division.
        covariance = basis.T @ xx @ basis
        variances = covariance.diagonal()
        scale = torch.where(variances > 1e-13, variances, math.inf).rsqrt()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance * scale * scale[:, None])
        basis = (basis * scale) @ eigenvectors
        projected = basis.T @ (xy - xx @ prior)
        for penalty in PENALTIES:
            yield prior + basis @ (projected / (eigenvalues.clamp(min=0) + penalty)[:, None])
