"""Choosing the strength of Gaussian priors on the weights from the data, by MacKay's (1992) evidence.

The evidence is the likelihood with the weights integrated out, here by Laplace's approximation. Unlike the
likelihood at the best weights, it falls if a weak prior lets the weights fit noise, so it needs no held-out
data. Throughout, `information` [weights, weights] is the Fisher information of the data alone.
"""

import torch
from torch import Tensor

FLAT_PRECISION = 1e-2
"""Added for every weight, so that one which has neither a prior nor an effect keeps a finite variance."""
MAX_CHANGE = 3.0
"""The largest factor of one update. The update assumes that the weights are at their optimum already."""
PRECISIONS = (1e-4, 1e6)
"""For standardised weights, a prior outside this range is as good as none, or as fixing them at zero."""


def _posterior_precision(information: Tensor, precisions: Tensor) -> Tensor:
    return information + (precisions + FLAT_PRECISION).diag()


def update_precisions(information: Tensor, weights: Tensor, groups: Tensor, precisions: Tensor) -> Tensor:
    """Return [groups]: precisions that are closer to those with the greatest evidence.

    There, a group's precision is the number of its weights that the data determine, over their squared norm.
    A group that only fits noise gets an ever larger one, which removes it from the model.

    Args:
        information: That of the data at `weights`.
        weights: [weights], their present values.
        groups: [groups, weights], 1 for the weights that share a prior, and 0 elsewhere.
        precisions: [groups], the present reciprocal of each prior's variance.
    """
    each = precisions @ groups
    variances = torch.linalg.inv_ex(_posterior_precision(information, each))[0].diagonal()
    best = (groups @ (1 - each * variances)) / (groups @ weights.square())
    change = (best / precisions).nan_to_num(1.0).clamp(1 / MAX_CHANGE, MAX_CHANGE)
    return (precisions * change).clamp(*PRECISIONS)


def occam_penalty(information: Tensor, precisions: Tensor) -> float:
    """Return what −2 ln(evidence) adds to −2 ln L + Σ precision·weight², for `precisions` [weights]."""
    volume = _posterior_precision(information, precisions).logdet()
    return float(volume - (precisions + FLAT_PRECISION).log().sum())
