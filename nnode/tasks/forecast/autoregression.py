"""The linear forecast: ridge regressions of the horizon on the window, weighed on validation windows.

The candidates differ in what they shrink towards (the training mean, the newest value or the window's
mean), in what they read (the targets, the calendar too, or everything) and in their penalty. All are
linear in the window, so one matrix of products fits them all, and their weighted mean is one more.
"""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from nnode.tasks.forecast.model import Shape
from nnode.tasks.forecast.windows import Windows

PENALTIES = (1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, math.inf)
FIT_PRODUCTS = 2e9
SCORE_PRODUCTS = 1e8
"""The multiplications spent on one candidate's score. With `FIT_PRODUCTS`, it thins out a long series."""


def fit_autoregression(shape: Shape, train: Windows, validation: Windows) -> tuple[Tensor, float]:
    """The weights, with the constant in the last row, and the best candidate's validation error."""
    streams, inputs = shape.targets if shape.separate else 1, shape.linear_inputs + 1
    train = train.complete().sample(max(FIT_PRODUCTS / (inputs * (inputs + shape.outputs)), 30 * inputs))
    judged = train
    if not len(validation):
        cut = len(train) - max(len(train) // 5, 1)
        judged, validation = train.take(slice(cut)), train.take(slice(cut, None))
    # Forecasts that overlap are far from independent evidence.
    evidence = max(len(validation) / shape.horizon, 2)
    most = min(max(SCORE_PRODUCTS / (inputs * shape.outputs), 2000) / streams, 5e6 / validation.cells)
    x, y, counted = (part.float() for part in _rows(shape, validation.sample(most)))
    products = _products(shape, judged)
    errors = torch.stack(
        [((x @ weights.float() - y) * counted).square().sum() for weights in _candidates(shape, products)]
    )
    errors = (errors.double() / counted.sum()).nan_to_num(1e100, 1e100).clamp(min=1e-100)
    shares = torch.softmax(-evidence / 2 * errors.log(), 0)
    candidates = _candidates(shape, products if judged is train else _products(shape, train))
    mean = sum(share * weights for share, weights in zip(shares, candidates, strict=True))
    return torch.as_tensor(mean), float(errors.min())


def _rows(shape: Shape, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
    x = shape.regressors(*shape.streams(*windows.inputs()))
    answers, counted = windows.answers()
    return torch.cat([x, x.new_ones(len(x), 1)], 1), shape.split(answers), shape.split(counted)


def _products(shape: Shape, windows: Windows) -> Tensor:
    """The mean of xᵀ[x y], where x ends in a 1."""
    inputs = shape.linear_inputs + 1
    sums = torch.zeros(2, inputs, inputs + shape.outputs, dtype=torch.float64)
    for block in windows.blocks():
        x, y, counted = _rows(shape, block)
        rows, whole = torch.cat([x, y], 1).double(), counted.all(1)
        for total, part in zip(sums, (rows[whole], rows[~whole]), strict=True):
            total.addmm_(part[:, :inputs].T, part)
    # Answers that were carried over a gap are poor, so they count only where few windows are whole.
    whole_count, gapped_count = sums[:, -1, inputs - 1]
    total = sums[0] if 4 * whole_count >= gapped_count else sums.sum(0)
    return total / total[-1, inputs - 1]


def _candidates(shape: Shape, products: Tensor) -> Iterator[Tensor]:
    inputs, lags = shape.linear_inputs + 1, shape.linear_lags[0]
    own = lags * shape.own
    xx, xy = products[:, :inputs], products[:, inputs:]
    newest = torch.eye(lags, dtype=torch.float64)[-1]
    anchors = [0 * newest, newest, torch.full_like(newest, 1 / lags)][
        : 1 if not own else 2 if lags == 1 else 3
    ]
    for anchor, read in product(anchors, sorted({own, own + shape.calendar, inputs - 1})):
        # `level` maps a window to each target's anchor, which is then taken off inputs and outputs alike.
        level = torch.zeros(inputs, shape.own, dtype=torch.float64)
        level[:own] = torch.kron(anchor[:, None], torch.eye(shape.own))
        start = torch.zeros(inputs, shape.outputs // shape.horizon, dtype=torch.float64)
        start[:, [0] if shape.separate else list(shape.seen)] = level
        start = start.repeat(1, shape.horizon)
        basis = torch.eye(inputs, dtype=torch.float64)[:, :read].clone()
        basis[:, :own] -= level.repeat(1, lags)
        basis[-1] -= xx[-1] @ basis
        start[-1] += xy[-1] - xx[-1] @ start
        covariance = basis.T @ xx @ basis
        variances = covariance.diagonal()
        scale = torch.where(variances > 1e-13, variances, math.inf).rsqrt()
        strengths, directions = torch.linalg.eigh(covariance * scale * scale[:, None])
        basis = (basis * scale) @ directions
        pull = basis.T @ (xy - xx @ start)
        for penalty in PENALTIES:
            yield start + basis @ (pull / (strengths.clamp(min=0) + penalty)[:, None])
