"""The convergence rates of gradient descent and of one-sample SGD, measured on least squares."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnode.errors import ModelError
from nnode.theory.plotting import loglog_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class Convergence:
    """The result of `measure_convergence`. A gap is the cost less its minimum."""

    gaps: dict[str, NDArray]
    """The gap before each step, by method.

    The keys are `gradient descent`, and for SGD `constant step`, `half the step` and `falling step`.
    """
    lr: float
    """The constant learning rate, from which the falling one starts."""
    linear_rate: float
    """The factor by which a step of gradient descent shrinks the gap, late in the run."""
    predicted_linear_rate: float
    """The theory's bound on that factor, (1 − lr·μ)², where μ is the Hessian's least eigenvalue."""
    plateau_ratio: float
    """The gap at which SGD levels off, divided by that at half the step. It tends to 2 for small steps."""
    decay_exponent: float
    """The slope of ln(gap) against ln(k) under the falling step. It tends to −1."""

    def plot(self, path: str | Path | None = None) -> Figure:
        """Return a figure of the gaps against the step, and save it to `path` if one is given."""
        curves = {label: (np.arange(1, len(gaps) + 1), gaps) for label, gaps in self.gaps.items()}
        falling = self.gaps["falling step"]
        limits = (falling.min() / 30, falling.max() * 3)
        return loglog_figure(curves, "-", path, xlabel="step", ylabel="cost above its minimum", ylim=limits)


def _sgd(
    features: NDArray, noise: NDArray, start: NDArray, rates: NDArray, runs: int, rng: np.random.Generator
) -> NDArray:
    """Return the gaps [schedules, steps], averaged over `runs`, for learning rates [steps, schedules].

    `start` is the initial weights less the minimiser, and `noise` the residuals at the minimiser.
    """
    hessian = features.T @ features / len(features)
    weights = np.tile(start, (rates.shape[1], runs, 1))
    gaps = np.empty_like(rates)
    for step, rate in enumerate(rates):
        gaps[step] = (weights @ hessian * weights).sum((1, 2)) / (2 * runs)
        rows = rng.integers(len(features), size=runs)
        delta = (weights * features[rows]).sum(-1) - noise[rows]
        weights -= (rate[:, None] * delta)[..., None] * features[rows]
    return gaps.T


def measure_convergence(
    x: Tensor, y: Tensor, *, lr: float | None = None, steps: int | None = None, runs: int = 64, seed: int = 0
) -> Convergence:
    """Fit an affine map by gradient descent and three schedules of SGD, and measure their convergence.

    Each starts from zero weights. SGD draws one sample a step, uniformly and with replacement. Its learning
    rates at step k are lr, lr/2 and lr/(1 + lr·μ·k/2), where μ is the Hessian's least eigenvalue.

    Args:
        x: the inputs, [samples, inputs], with linearly independent columns.
        y: the targets, [samples], which must not be exactly affine in x.
        lr: the learning rate. By default 1/(2·max(‖x‖² + 1)), which is stable for every sample.
        steps: the length of each run, 100/(lr·μ) by default.
        runs: the number of SGD runs whose gaps are averaged, 64 by default.
        seed: for the order of the samples, 0 by default.
    """
    inputs, target = (torch.as_tensor(data).detach().cpu().double().numpy() for data in (x, y))
    if inputs.ndim != 2 or target.size != len(inputs) or not np.isfinite(inputs.sum() + target.sum()):
        raise ModelError("This needs finite x of shape [samples, inputs], and one y for each sample.")
    features, target = np.column_stack([inputs, np.ones(len(inputs))]), target.ravel()
    curvatures, directions = np.linalg.eigh(features.T @ features / len(features))
    mu = curvatures[0]
    if mu <= 1e-10 * curvatures[-1]:
        raise ModelError("The inputs are linearly dependent or constant, so the cost is not strongly convex.")
    stable_lr = 1 / np.square(features).sum(1).max()
    lr = stable_lr / 2 if lr is None else lr
    if not 0 < lr < 2 * stable_lr:
        raise ModelError(
            f"lr must lie between 0 and {2 * stable_lr:.3g}, or the step on some sample is unstable."
        )
    steps = round(100 / (lr * mu)) if steps is None else steps
    if not 20 <= steps <= MAX_STEPS or runs < 1:
        raise ModelError(
            f"This takes 20 to {MAX_STEPS:,} steps and at least one run, not {steps:,} and {runs}. "
            "Standardised inputs need fewer steps."
        )
    minimiser = np.linalg.lstsq(features, target)[0]
    noise = target - features @ minimiser
    if not np.abs(noise).max() > 1e-6 * np.abs(target).max() or not minimiser.any():
        raise ModelError("The rates need both a trend and noise in y: on an exact fit, SGD never stalls.")

    k = np.arange(steps)
    # In the Hessian's eigenbasis, gradient descent scales each coordinate of the error separately.
    descent, offset = np.empty(steps), -minimiser @ directions
    for step in k:
        descent[step] = curvatures @ offset**2 / 2
        offset -= lr * curvatures * offset
    rates = np.column_stack([np.full(steps, lr), np.full(steps, lr / 2), lr / (1 + lr * mu * k / 2)])
    constant, halved, falling = _sgd(features, noise, -minimiser, rates, runs, np.random.default_rng(seed))

    # The rate is read at the last step before the gap underflows.
    last = max(int(np.count_nonzero(descent > 1e-250)) - 1, 1)
    late, tail = k[steps // 2 :], k[steps // 5 :]
    return Convergence(
        gaps={
            "gradient descent": descent,
            "constant step": constant,
            "half the step": halved,
            "falling step": falling,
        },
        lr=float(lr),
        linear_rate=float(descent[last] / descent[last - 1]),
        predicted_linear_rate=float((1 - lr * mu) ** 2),
        plateau_ratio=float(constant[late].mean() / halved[late].mean()),
        decay_exponent=float(np.polyfit(np.log(tail), np.log(falling[tail]), 1)[0]),
    )
