"""The Kalman filter of a linear model as a parallel scan (Särkkä and García-Fernández 2021).

A loop over the points would cost a dozen torch calls for each. The scan needs that many for each doubling of
their number. Vectors are columns here, [..., size, 1].
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Stretch(NamedTuple):
    """What the observations of some successive points say, as a function of the state x just before them.

    The state at their end is N(transition·x + mean, covariance). Their likelihood is, up to a factor,
    exp(informationᵀx − ½ xᵀ·precision·x). Each tensor is [stretches, rows, states, states or 1].
    """

    transition: Tensor
    mean: Tensor
    covariance: Tensor
    information: Tensor
    precision: Tensor

    def take(self, stretches: slice) -> Stretch:
        """Return some of the stretches."""
        return Stretch(*(part[stretches] for part in self))


def _inverse(matrices: Tensor) -> Tensor:
    return 1 / matrices if matrices.shape[-1] == 1 else torch.linalg.inv_ex(matrices)[0]


def _join(first: Stretch, second: Stretch) -> Stretch:
    """Return the stretch that consists of `first` and then `second`."""
    identity = torch.eye(first.mean.shape[-2]).to(first.mean)
    shrinkage = _inverse(identity + first.covariance @ second.precision)
    forward, backward = second.transition @ shrinkage, (shrinkage @ first.transition).mT
    return Stretch(
        forward @ first.transition,
        forward @ (first.mean + first.covariance @ second.information) + second.mean,
        forward @ first.covariance @ second.transition.mT + second.covariance,
        backward @ (second.information - second.precision @ first.mean) + first.information,
        backward @ second.precision @ first.transition + first.precision,
    )


def _prefixes(stretches: Stretch) -> Stretch:
    """Return, for each stretch, the join of all up to it."""
    count = len(stretches.mean)
    if count == 1:
        return stretches
    odd = _prefixes(_join(stretches.take(slice(0, -1, 2)), stretches.take(slice(1, None, 2))))
    even = _join(odd.take(slice((count - 1) // 2)), stretches.take(slice(2, None, 2)))
    result = Stretch(*(part.clone() for part in stretches))
    for whole, at_odd, at_even in zip(result, odd, even, strict=True):
        whole[1::2], whole[2::2] = at_odd, at_even
    return result


def kalman_filter(
    transition: Tensor, offset: Tensor, process: Tensor, sensor: Tensor, observed: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Filter xₖ = transition·xₖ₋₁ + offset + N(0, process), given observed = sensor·xₖ + N(0, noise).

    `points` counts the times, `rows` the independent series, and `cells` the components of one observation.

    Args:
        transition: [points, rows, states, states]. The first is zero, so that the first `offset` and
            `process` are the prior.
        offset: [points, rows, states, 1].
        process: [points, rows, states, states].
        sensor: [points, rows, cells, states], zero for a cell that was not observed.
        observed: [points, rows, cells, 1].
        noise: [points, rows, cells, cells], positive definite.

    Returns:
        The mean, shaped like `offset`, and the covariance of each state, given the observations up to it.
    """
    weighted = sensor.mT @ _inverse(sensor @ process @ sensor.mT + noise)
    gain, innovation = process @ weighted, observed - sensor @ offset
    kept = torch.eye(offset.shape[-2]).to(offset) - gain @ sensor
    # Joseph's form keeps its digits where an observation is far more precise than the prior.
    covariance = kept @ process @ kept.mT + gain @ noise @ gain.mT
    back = transition.mT @ weighted
    filtered = _prefixes(
        Stretch(
            kept @ transition,
            offset + gain @ innovation,
            covariance,
            back @ innovation,
            back @ sensor @ transition,
        )
    )
    return filtered.mean, filtered.covariance
