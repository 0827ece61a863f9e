"""Baseline densities of whitened points, and the sentence that compares the model with them."""

from math import log

import numpy as np
import torch
from torch import Tensor

from nnode.nn.normalizing import log_normal
from nnode.tasks.verdict import verdict

MAX_CENTRES = 4096
"""The most training rows on which the kernel estimate centres a Gaussian."""
BLOCK_ROWS = 512


def _kernel_log_density(centres: Tensor, x: Tensor, bandwidths: Tensor) -> Tensor:
    """Return the log-density [bandwidths, rows] at x of Gaussian kernel estimates on these centres."""
    sums = x.new_empty(len(bandwidths), len(x))
    for start in range(0, len(x), BLOCK_ROWS):
        squares = torch.cdist(x[start : start + BLOCK_ROWS], centres).square()
        for index, bandwidth in enumerate(bandwidths):
            sums[index, start : start + BLOCK_ROWS] = (squares / (-2 * bandwidth**2)).logsumexp(1)
    return (
        sums
        + log_normal(x.new_zeros(1, x.shape[1]))
        - log(len(centres))
        - x.shape[1] * bandwidths.log()[:, None]
    )


def baselines(train: Tensor, x: Tensor) -> dict[str, np.ndarray]:
    """Return the log-densities [rows] at x of the `gaussian` and the `kernel` estimate, fitted to `train`.

    Both arguments are whitened points, [rows, columns]. Held-out training rows choose the bandwidth.
    """
    train, x = train.cpu().double(), x.cpu().double()
    centres = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:MAX_CENTRES]]
    held = min(max(len(centres) // 5, 1), BLOCK_ROWS)
    bandwidths = torch.logspace(-2, 0.3, 16, dtype=torch.float64)
    best = bandwidths[_kernel_log_density(centres[held:], centres[:held], bandwidths).mean(1).argmax()]
    return {
        "gaussian": log_normal(x).numpy(),
        "kernel": _kernel_log_density(centres, x, best[None])[0].numpy(),
    }


def likelihood_verdict(model_logs: np.ndarray, baseline_logs: dict[str, np.ndarray], part: str) -> str:
    """Return the report's summary, from the model's and each baseline's log-densities on the rows of `part`.

    The model differs from the best baseline if the mean difference by row is above two standard errors and
    0.005 nats. An NLL shifts with the units, so only differences are compared.
    """
    gains = model_logs - max(baseline_logs.values(), key=np.mean)
    margin = max(2 * gains.std() / len(gains) ** 0.5, 0.005)
    rivals = {name: {"nll": -logs.mean()} for name, logs in baseline_logs.items()}
    return verdict({"nll": -model_logs.mean()}, rivals, "nll", part, margin)
