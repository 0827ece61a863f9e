"""Derivatives of the extended Kalman filter's innovations, for a model with many weights.

Finite differences would run the filter twice for each weight. Here it runs once. Each of its steps is a
function of the weights and of the moments z after the step before, which are then known, so all steps are
differentiated at once, as the rows of one batch. The chain rule then runs along each window.
z holds the mean and the upper triangle of the covariance.
"""

import math

import torch
from torch import Tensor

from nnode.leastsq import RowCopies
from nnode.tasks.dynamics.likelihood.differences import Expansion
from nnode.tasks.dynamics.likelihood.filtering import MIN_NOISE, extended_filter, linearised, prior, propagate
from nnode.tasks.dynamics.likelihood.innovations import Innovations, as_innovations
from nnode.tasks.dynamics.simulation import chain_rule_along, window_features


def _pack(mean: Tensor, covariance: Tensor) -> Tensor:
    return torch.cat([mean, covariance[..., *torch.triu_indices(*covariance.shape[-2:])]], -1)


def _unpack(z: Tensor, size: int) -> tuple[Tensor, Tensor]:
    row, column = torch.triu_indices(size, size)
    places = torch.empty(size, size, dtype=torch.long)
    places[row, column] = places[column, row] = size + torch.arange(len(row))
    return z[:, :size], z[:, places]


def _update(innovations: Innovations, w: RowCopies, signal: Tensor, observed: Tensor) -> Tensor:
    """Take in the observations [rows, cells] one by one, starting from the predicted z in `w.inputs`.

    Returns:
        [rows, z + 2·cells]: the new z, then the residuals, then the logarithms of their variances.
    """
    system, variability = innovations.system, innovations.variability
    predicted, covariance = _unpack(w.inputs, system.size)
    outputs, sensor = linearised(system, variability, w, predicted[None], signal[None])
    noise = variability.variance(outputs, w(variability.log_noise))[0]
    noise = noise + MIN_NOISE * system.constant(system.scales.outputs.scale).square()
    mean, residuals, variances = predicted, [], []
    for cell, values in enumerate(observed.T):
        k, seen = cell % noise.shape[1], ~values.isnan()
        row = sensor[0, :, k] * seen[:, None]
        cross = (covariance * row[:, None]).sum(2)
        variance = (row * cross).sum(1) + noise[:, k].where(seen, 1 / (2 * math.pi))
        residual = (values.nan_to_num(0.0) - outputs[0, :, k] - (row * (mean - predicted)).sum(1)) * seen
        gain = cross / variance[:, None]
        mean, covariance = mean + gain * residual[:, None], covariance - gain[..., None] * cross[:, None]
        residuals.append(residual)
        variances.append(variance)
    return torch.cat([_pack(mean, covariance), torch.stack(residuals, 1), torch.stack(variances, 1).log()], 1)


@torch.enable_grad()
def expand_filter(innovations: Innovations, blocks: Tensor) -> Expansion:
    """Return the innovations of some windows, with their derivatives in the system's weights and `log_noise`.

    `blocks` [blocks] holds the indices of those windows. The model must have process noise and no random
    effects. The result has no second derivatives.
    """
    system, variability, windows = (
        innovations.system,
        innovations.variability,
        innovations.windows.take(blocks),
    )
    with torch.no_grad():
        present = innovations.split(innovations.coordinates(innovations.first_locals()[blocks]))
        filtered = extended_filter(system, variability, windows, *present[:2])
    value = as_innovations(windows, filtered.residual, filtered.variance)
    z, signal = _pack(filtered.mean, filtered.covariance).nan_to_num(0.0), window_features(system, windows)
    unknowns, ends, width = [*innovations.weights, variability.log_noise], windows.inside[1:], z.shape[2]

    # The prediction of each point: by the prior for the first, and else from the point before.
    predicted, by_earlier = z.clone(), z.new_zeros(*z.shape, width + innovations.common)
    w = RowCopies(unknowns, z[0])
    first = _pack(*prior(system, w, windows, signal)[:2])
    predicted[0], by_earlier[0] = first.detach(), w.jacobian(first)
    if ends.any():
        w = RowCopies(unknowns, z[:-1][ends])
        pairs = (
            torch.stack([part[:-1][ends], part[1:][ends]]) for part in (windows.time, signal, windows.doses)
        )
        later = _pack(*propagate(system, w, _unpack(w.inputs, system.size), *pairs))[1]
        predicted[1:][ends], by_earlier[1:][ends] = later.detach(), w.jacobian(later)

    w = RowCopies(unknowns, predicted.flatten(0, 1))
    observed = variability.transform(windows.outputs).flatten(2).flatten(0, 1)
    direct = w.jacobian(_update(innovations, w, signal.flatten(0, 1), observed)).unflatten(0, z.shape[:2])
    whole = direct[..., :width] @ by_earlier
    total = whole[..., width:] + direct[..., width:]
    chain_rule_along(total, whole[..., :width])
    # From [points, blocks, 2·cells, unknowns] to the layout of `value`. Missing cells get the derivative 0.
    derivatives = total[:, :, width:].unflatten(2, (2, -1)).permute(1, 2, 0, 3, 4).flatten(2, 3)
    derivatives = derivatives.nan_to_num(0.0, 0.0, 0.0) * (value[:, 1:] != 0)[..., None]
    return Expansion(value, derivatives, derivatives[..., None, :][..., :0, :])
